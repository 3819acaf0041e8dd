"""A call's distinct prompts, and which rows continue each."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class Prompts(NamedTuple):
    """Distinct prompts in sorted order, so that those that begin alike are neighbours."""

    ids: Tensor  # `[prompts, longest]` on the host, with -1 after each one's end.
    lengths: Tensor
    of_row: Tensor  # `[rows]`, the prompt of each row.
    rows: list[list[int]]  # The rows of each prompt.

    @classmethod
    def of(cls, ids: Tensor, num_samples: int) -> "Prompts":
        """Each row of `ids`, which is -1 after its end, is continued by `num_samples` rows."""
        distinct, inverse = ids.unique(dim=0, return_inverse=True)
        lengths, of_row = (distinct >= 0).sum(1), inverse.repeat_interleave(num_samples)
        rows = of_row.argsort(stable=True).split(torch.bincount(of_row).tolist())
        return cls(distinct[:, : lengths.max()], lengths, of_row, [x.tolist() for x in rows])

    def continued(self, responses: Mapping[int, Tensor]) -> "Prompts":
        """The prompts of only these rows, each with its response so far."""
        own = (self.ids[self.of_row[row]] for row in responses)
        whole = [torch.cat([x[x >= 0], y]) for x, y in zip(own, responses.values(), strict=True)]
        found = Prompts.of(pad_sequence(whole, batch_first=True, padding_value=-1), 1)
        numbers = torch.tensor(list(responses))
        of_row = torch.zeros_like(self.of_row).index_put_((numbers,), found.of_row)
        return found._replace(of_row=of_row, rows=[numbers[x].tolist() for x in found.rows])
