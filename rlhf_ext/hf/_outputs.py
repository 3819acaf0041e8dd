"""A language model's outputs at a batch's scored tokens."""

from typing import Any, NamedTuple

from torch import Tensor

from rlhf_ext._errors import UserValueError
from rlhf_ext.hf._batch import Batch
from rlhf_ext.hf._head import Head
from rlhf_ext.hf._model import Model
from rlhf_ext.hf._passes import read
from rlhf_ext.hf._path import Path
from rlhf_ext.hf._probe import path_of_lm
from rlhf_ext.hf._teacher import TeacherOutputs


class Outputs(NamedTuple):
    """A model's outputs, with a row for each scored token. Those not asked for are None."""

    logprobs: Tensor
    entropy: Any
    hidden: Any  # The output layer's input, at the position before the token.
    divergence: Any


def path_with_a_head(model: Model) -> Path:
    """The path of a language model whose last hidden states can be read."""
    if (path := path_of_lm(model)).width is None:
        raise UserValueError(
            f"{type(model.core).__name__} must have one output layer, and call it once. If its "
            "forward was replaced, as by another trainer, a copy of it runs the original: pass the "
            "plain model"
        )
    return path


def token_outputs(
    model: Model,
    batch: Batch,
    temperature: float,
    *,
    with_entropy: bool = False,
    with_hidden: bool = False,
    teacher: TeacherOutputs | None = None,
    share: bool = True,
    for_trainer: bool = False,
) -> Outputs:
    """The log-probs of the scored tokens, and whatever else is asked for there, from one pass.

    With `for_trainer`, the fused layer may wait for the device to skip the tokens whose gradient is
    0, and any other layer runs outside autocast.
    """
    path = path_with_a_head(model) if with_hidden else path_of_lm(model)

    def formula(head: Head, tokens: Tensor, scored: Tensor) -> list[Tensor]:
        results = [*head.logprobs(tokens, temperature, with_entropy, allow_sync=for_trainer)]
        results += [head.hidden] if with_hidden else []
        return results + (teacher.divergence(head, tokens, scored) if teacher else [])

    logprobs, *others = read(model, path, batch, formula, share, wide_head=for_trainer)
    asked = with_entropy, with_hidden, teacher
    return Outputs(logprobs, *(others.pop(0) if is_asked else None for is_asked in asked))


def final_states(model: Model, ids: Tensor, attended: Tensor) -> Tensor:
    """`[B, H]`: the output layer's input at each row's last attended token."""
    batch = Batch(ids, attended, 0 * ids, with_ends=True)
    (hidden,) = read(model, path_with_a_head(model), batch, lambda head, *_: [head.hidden])
    return batch.spread_ends(hidden)
