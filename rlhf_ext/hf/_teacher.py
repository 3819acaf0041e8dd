"""A teacher's outputs on a batch, from which a student's divergence is computed."""

from typing import Any

import torch
from torch import Tensor

from rlhf_ext.hf._batch import Batch
from rlhf_ext.hf._head import Head
from rlhf_ext.hf._model import Model, uncached_autocast
from rlhf_ext.hf._passes import read
from rlhf_ext.hf._probe import path_of_lm


class TeacherOutputs:
    """Runs the teacher once, and keeps its output layer at the batch's scored tokens.

    Args:
        vocab_size: only that many first ids of both heads count.
        options: those of `token_divergence`.
    """

    def __init__(
        self, teacher: Model, batch: Batch, share: bool, vocab_size: int | None, **options: Any
    ) -> None:
        self._vocab_size, self._options = vocab_size, options
        teacher = teacher.local()
        path = path_of_lm(teacher, "teacher")
        is_freed = any(hasattr(part, "reshard") for part in teacher.parts)  # By FSDP, after a pass.

        def keep(head: Head, *_: Tensor) -> list[Tensor]:
            head = head.first_ids(vocab_size, "teacher")
            weight, bias = (
                x if x is None else x.detach().to(copy=is_freed) for x in (head.weight, head.bias)
            )
            self._layer = head._replace(hidden=None, logits=None, weight=weight, bias=bias)
            return [head.hidden if head.logits is None else head.logits]

        with torch.no_grad(), uncached_autocast(teacher):
            (self._states,) = read(teacher, path, batch, keep, share)

    @property
    def holds_logits(self) -> bool:
        """Whether it keeps whole logits, and not just the far smaller inputs of a fused layer."""
        return self._layer.weight is None

    def divergence(self, head: Head, _: Tensor, scored: Tensor) -> list[Tensor]:
        """The `Formula` for the student's pass over the same batch."""
        states = self._states[scored.to(self._states.device)]
        own = Head(None, states) if self.holds_logits else self._layer._replace(hidden=states)
        moved = Head._make(x.to(scored.device) if isinstance(x, Tensor) else x for x in own)
        return [head.first_ids(self._vocab_size, "model").divergence(moved, **self._options)]

    def of_student(self, student: Model, batch: Batch, share: bool = True) -> Tensor:
        """The student's divergence at each scored token, from a pass that computes nothing else."""
        return read(student, path_of_lm(student), batch, self.divergence, share)[0].float()
