"""A batch of episodes as tensors, and its micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf_ext import hf


def padded(rows: Sequence[Sequence[int]], device: torch.device, side: str) -> tuple[Tensor, Tensor]:
    """Pads rows of token ids on `side`, and returns the tokens and their mask.

    The mask goes by position, never by id: padding may well be EOS.
    """
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    tokens = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side).to(device)
    return tokens.clamp(min=0), tokens >= 0


@dataclass(frozen=True)
class Episodes:
    """Prompts padded on the left, and their responses padded on the right."""

    prompt_tokens: Tensor
    prompt_mask: Tensor
    tokens: Tensor
    attended: Tensor
    mask: Tensor  # The tokens whose log-probs are wanted.

    def batch(self, with_ends: bool = False) -> hf.Batch:
        """The whole rows, in which the tokens under `mask` are scored."""
        tokens = torch.cat([self.prompt_tokens, self.tokens], -1)
        seen = torch.cat([self.prompt_mask, self.attended], -1)
        scored = torch.cat([torch.zeros_like(self.prompt_mask), self.mask], -1)
        return hf.Batch(tokens, seen, scored, with_ends)

    def split(
        self, size: int | None, only: Sequence[int] | None = None
    ) -> Iterator[tuple[tuple[Tensor, slice], "Episodes"]]:
        """Yields (index, micro-batch) pairs. The index selects it in per-token tensors.

        Columns that hold only padding are trimmed. With `only`, the other rows are left out.
        """
        before, after = self.prompt_mask.sum(-1).tolist(), self.attended.sum(-1).tolist()
        both = zip(self.prompt_tokens.tolist(), before, self.tokens.tolist(), after, strict=True)
        whole = [prompt[len(prompt) - a :] + response[:b] for prompt, a, response, b in both]
        taken = range(len(whole)) if only is None else only
        for places in hf.batches_of_rows([whole[row] for row in taken], size):
            group = [taken[place] for place in places]
            rows = torch.tensor(group, device=self.mask.device)
            prompt = rows, slice(-max(before[i] for i in group), None)
            at = rows, slice(max(after[i] for i in group))
            parts = self.prompt_tokens[prompt], self.prompt_mask[prompt]
            yield at, Episodes(*parts, self.tokens[at], self.attended[at], self.mask[at])
