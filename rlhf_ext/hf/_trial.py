"""The few short rows that the probe runs, and how it compares their results.

In 16 bits, rounding moves a result by several percent, which would hide most faults. So wherever
two runs have the same shapes, the probe asks whether they are equal to the bit.
"""

import contextlib
import dataclasses
import re

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf_ext.hf._layout import Layout
from rlhf_ext.hf._model import Model, hooked
from rlhf_ext.hf._rounding import agree, without_ruled_out
from rlhf_ext.hf._state import SavedState

# Sorted rows over two ids. All begin with the same `SHARED` tokens.
ROWS = ([0, 1, 1, 0, 0, 1], [0, 1, 1, 0, 1, 0, 1], [0, 1, 1, 1, 0], [0, 1, 1, 1, 1])
SHARED = 3
# What a model raises at a layout or a hook that it cannot take.
REFUSALS = (RuntimeError, ValueError, LookupError, AttributeError, TypeError, AssertionError)
_EXPERTS = re.compile("Moe|MoE|Expert|Router")


def trial_rows(model: Model) -> tuple[Tensor, Tensor]:
    """`ROWS` in ordinary ids of that model, with -1 after each one's end, and their lengths."""
    rows = [min(1000, (model.vocabulary - 1) // 2) + torch.tensor(row) for row in ROWS]
    return pad_sequence(rows, True, -1), torch.tensor(list(map(len, rows)))


class Trial:
    """Runs a model on `ROWS`, each time from the same state.

    Attributes:
        ids: the rows, with -1 after each one's end.
        expected: the model's own results for each row alone.
        dtype: the narrowest that the model computes in.
    """

    def __init__(self, model: Model, state: SavedState) -> None:
        self.model, self._state = model, state
        self.ids, self.lengths = trial_rows(model)
        self._first = int(self.ids[0, 0])
        dtypes: set[torch.dtype] = set()

        def note_dtype(_: object, output: object) -> None:
            if isinstance(output, Tensor) and output.is_floating_point():
                dtypes.add(output.dtype)

        with contextlib.ExitStack() as stack:
            for part in model.parts:
                stack.enter_context(hooked(part.register_forward_hook, note_dtype))
            first = self.alone(0)
        self.expected = [self.alone(row) for row in range(len(ROWS))]
        self.dtype = max(dtypes, key=lambda d: torch.finfo(d).eps, default=torch.float32)
        self.is_finite = all(without_ruled_out(x, x)[0].isfinite().all() for x in self.expected)
        self.denies_causality = {getattr(m, "is_causal", None) for m in model.parts} == {
            None,
            False,
        }

        is_coarse = self.dtype.itemsize < 4 or not first.is_cpu
        self._is_exact = is_coarse and torch.equal(first, self.expected[0])
        # An expert's product has a row for each token that it is sent, and quantisation may scale
        # by the largest of all activations.
        self.rounds_by_content = getattr(model.core, "is_quantized", False) or any(
            _EXPERTS.search(type(part).__name__) for part in model.parts
        )

    def flipped(self, ids: Tensor) -> Tensor:
        """Each of the rows' two ids in place of the other."""
        return 2 * self._first + 1 - ids

    def outputs(self, layout: Layout) -> Tensor:
        """The model's flattened outputs."""
        try:
            return layout.flattened(layout.run(self.model))
        finally:
            self._state.restore()

    def own(self, ids: Tensor) -> Layout:
        """The model's ordinary call on one row, with its own masks."""
        return dataclasses.replace(Layout.padded(self.model, ids[None]), maker=None)

    def alone(self, row: int) -> Tensor:
        return self.outputs(self.own(self.ids[row, : self.lengths[row]]))

    def agrees(self, layout: Layout) -> bool:
        """Whether that layout of `ids` gives each row's own results, but for rounding."""
        found = self.outputs(layout)[layout.index[self.ids >= 0]]
        return agree(found, torch.cat(self.expected), self.dtype)

    def same(self, found: Tensor, expected: Tensor, other_tokens: bool = False) -> bool:
        """Whether two runs of one shape gave the same. `other_tokens` says that some differed."""
        if self._is_exact and not (other_tokens and self.rounds_by_content):
            return torch.equal(found, expected)
        return agree(found, expected, self.dtype)

    def keeps_statistics(self) -> bool:
        """Whether a pass in the present mode leaves something of its tokens in a buffer."""
        buffers = []
        for ids in (self.ids[0, :SHARED], self.ids[0, :1].expand(SHARED)):
            self.own(ids).run(self.model)
            buffers.append(self._state.changed_buffers())
            self._state.restore()
            if not buffers[0]:
                return False
        return len(buffers[0]) != len(buffers[1]) or not all(map(torch.equal, *buffers))
