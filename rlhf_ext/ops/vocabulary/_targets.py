"""What the ops over the vocabulary score, and under which softmax: the checks that they share."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlhf_ext._arguments import FLAG, INDEX, Batch, number, positive
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops._rows import nan_unless

PADDING = -1
# The kernels multiply and divide by these factors in float32.
_SMALLEST, _LARGEST = 1e-30, 1e30


class Targets(NamedTuple):
    """The ids to score, and the distribution: `softmax(scale * tanh(tanh_scale * logits))`.

    With a `tanh_scale` of 0 there is no tanh.
    """

    tokens: Tensor
    support: Tensor | None  # Ascending, so that a repeated id stands beside itself.
    mask: Tensor | None
    scale: float
    tanh_scale: float
    with_entropy: bool


def check_softmax(
    temperature: float, scale: float, softcap: float | None, prefix: str = ""
) -> tuple[float, float]:
    """Checks the options of the softmax. Returns them as `scale` and `tanh_scale`."""
    temperature = check_factor("temperature", temperature)
    if softcap is None and type(scale) is float and scale == 1:
        return 1 / temperature, 0.0
    scale = check_factor(f"{prefix}scale", scale)
    if softcap is None:
        return check_factor(f"{prefix}scale / temperature", scale / temperature), 0.0
    softcap = check_factor(f"{prefix}softcap", softcap)
    tanh_scale = check_factor(f"{prefix}scale / {prefix}softcap", scale / softcap)
    return check_factor(f"{prefix}softcap / temperature", softcap / temperature), tanh_scale


def check_factor(name: str, value: float) -> float:
    """Checks a number that the kernels multiply logits by."""
    if type(value) is float and _SMALLEST <= value <= _LARGEST:
        return value
    return number(name, positive(name, value), _SMALLEST, _LARGEST)


def check_positions(name: str, first: Tensor, mask: Tensor | None) -> Batch:
    """Checks logits or hidden states, and their mask. The batch's "rows" are the positions."""
    batch = Batch(name, first)
    if batch.shape[-1] == 0:
        raise ArgumentValueError(
            f"{name} must not have an empty last axis, got {list(batch.shape)}"
        )
    if mask is not None:
        batch.per_row("mask", mask, FLAG, "position")
    return batch


def check_targets(batch: Batch, tokens: Tensor, support: Tensor | None) -> Tensor | None:
    """Checks the shapes and dtypes of `tokens` and `support`. Returns the latter, sorted."""
    positions, shape = batch.row_shape, batch.beside("tokens", tokens, INDEX).shape
    if (shape[:-1] if len(shape) > len(positions) else shape) != positions:
        raise ArgumentValueError(
            f"tokens must have one entry per position, shape {list(positions)}, or K of them on "
            f"one more axis, got {list(shape)}"
        )
    if support is not None:
        shape = batch.beside("support", support, INDEX).shape
        if len(shape) != len(batch.shape) or shape[:-1] != positions:
            raise ArgumentValueError(
                f"support must have K ids per position, shape {list(positions)} and one more axis, "
                f"got {list(shape)}"
            )
    return None if support is None else support.sort().values


def named_ids(targets: Targets, rank: int) -> Tensor:
    """Each position's tokens and then its support, on the last of `rank` axes. -1 where masked."""
    ids = targets.tokens if targets.tokens.dim() == rank else targets.tokens.unsqueeze(-1)
    ids = ids.long() if targets.support is None else torch.cat([ids.long(), targets.support], -1)
    return ids if targets.mask is None else ids.where(targets.mask.bool().unsqueeze(-1), PADDING)


def check_ids(targets: Targets, rank: int, size: int | Tensor) -> Tensor:
    """Checks the ids against the vocabulary's size. Returns `nan_unless` for each position."""
    ids, several = named_ids(targets, rank), targets.tokens.dim() == rank
    count = targets.tokens.shape[-1] if several else 1
    lowest = torch.where(torch.arange(ids.shape[-1], device=ids.device) < 1 - several, 0, PADDING)
    ok = (ids >= lowest) & (ids < size)
    if targets.mask is not None:
        ok = ok | ~targets.mask.bool().unsqueeze(-1)

    def complaint() -> str:
        token = bool((~ok).nonzero()[0, -1] < count)
        bad, padded = ids[~ok][0].item(), several or not token
        advice = "; pass mask=tokens != -100" if bad == -100 and not padded else ""
        return (
            f"{'tokens' if token else 'support'} must be in [0, {int(size)})"
            f"{' or -1' if padded else ''} where unmasked, got {bad}{advice}"
        )

    return nan_unless(ok.all(-1), complaint)
