"""The path that a model takes: how its rows are laid out, and how its output layer is run."""

import enum
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf_ext.hf._layout import Layout
from rlhf_ext.hf._model import Model
from rlhf_ext.hf._tree import tree_of

# Gathering for attention has a cost, so a flat row must be this much shorter than the batch.
_WORTHWHILE = 0.9


class Rows(enum.Enum):
    """How rows are given to the model, fastest first."""

    SHARED = "computes each distinct prefix once, and no padding"
    PACKED = "computes no padding, but shares no prefixes"
    PADDED = "runs the rows padded, and shares no prefixes"
    WHOLE = "runs each batch whole, and shares no prefixes"
    ALONE = "runs one row at a time"
    NOT_CAUSAL = "is not causal"


FLAT = Rows.SHARED, Rows.PACKED  # The model gets one row, with no padding.


class Logits(enum.Enum):
    """How the output layer is run, fastest first."""

    FUSED = "its output layer is fused"
    SCORED = "its own output layer makes the logits of the scored tokens"
    ALL = "its own forward pass makes the logits of all tokens"


class Numbering(enum.Enum):
    """How a model that is given no `position_ids` numbers the tokens of a padded row."""

    COLUMNS = "from the first column, padding included"
    ATTENDED = "by the attended tokens, as OPT does"

    def positions(self, attended: Tensor) -> Tensor:
        if self is Numbering.ATTENDED:
            return (attended.cumsum(1) - 1).clamp(min=0)
        return torch.arange(attended.shape[1]).expand_as(attended)


@dataclass(frozen=True)
class Path:
    """What the probe found. It holds no part of the model, so it also serves for a copy."""

    rows: Rows
    reason: str = ""  # Why `rows` is not faster.
    logits: Logits = Logits.ALL
    scale: float = 1.0  # These two follow a fused layer.
    softcap: float | None = None
    width: int | None = None  # Of the output layer's input, if that is called once.
    longest: float = math.inf  # A longer row runs alone.
    most_nodes: float = math.inf  # A larger tree runs padded.
    numbering: Numbering | None = None  # Of a backbone, if the probe could tell.
    is_recurrent: bool = False  # It has convolutions or scans, which run over the tree.

    def flat(
        self, model: Model, ids: Tensor, lengths: Tensor, share: bool, positions: Tensor | None
    ) -> Layout | None:
        """Lays out `ids[b, :lengths[b]]` as one row, if the model allows it and it saves work."""
        if self.rows not in FLAT:
            return None
        keys = ids if positions is None else ids + positions * model.vocabulary
        tree = tree_of(keys, lengths, share and self.rows is Rows.SHARED)
        if tree.size > min(_WORTHWHILE * ids.numel(), self.most_nodes):
            return None
        return Layout.flat(model, ids, tree, positions)

    def rows_described(self, name: str) -> str:
        """A clause about how the model `name` gets its rows."""
        text = f"{name} {self.rows.value}"
        if self.reason:
            text += f", as {self.reason}"
        if self.rows is not Rows.ALONE and self.longest < math.inf:
            text += f"; a row of over {self.longest} tokens runs alone, as its length then counts"
        if self.rows is Rows.SHARED and self.most_nodes < math.inf:
            text += f"; over {self.most_nodes} tokens run padded, as it counts them itself"
        return text

    def described(self, name: str) -> str:
        """A sentence about the language model `name`."""
        text = f"{self.rows_described(name)}; {self.logits.value}"
        if self.logits is Logits.SCORED:
            text += ", as they are not one linear layer's, at most scaled and capped"
        if self.scale != 1:
            text += f", with a scale of {self.scale:g}"
        if self.softcap:
            text += f", with a cap of {self.softcap:g}"
        return f"{text}."
