"""TRL's log-probs and entropy, under its names and signatures."""

import functools
import importlib
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

import rlhf_ext
from rlhf_ext.integrations._host import Host
from rlhf_ext.integrations._patch import Patch, announce
from rlhf_ext.integrations._serving import or_host, require_plain, require_tokens, softmax_dtype

__all__ = [
    "entropy_from_logits",
    "patch",
    "selective_log_softmax",
    "selective_log_softmax_and_entropy",
    "unpatch",
]

_HOST = Host("trl", "trl", "1.12.0 or 1.16.0")
_UTILS, _BOTH = "trl.trainer.utils", "selective_log_softmax_and_entropy"
_THEIRS = _HOST.load(
    {
        f"{_UTILS}:selective_log_softmax": "fdadc404 2da9dc26",
        f"{_UTILS}:entropy_from_logits": "d9abd20f 66247977",
    }
)
_utils = importlib.import_module(_UTILS)
if hasattr(_utils, _BOTH):
    _THEIRS |= _HOST.load({f"{_UTILS}:{_BOTH}": "fda18b6a"})


def _compute(
    logits: Tensor, index: Tensor, temperature: float, row_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    require_tokens(logits, index, row_mask)
    logprobs, entropy = rlhf_ext.token_logprobs_and_entropy(
        logits, index, row_mask, temperature=temperature
    )
    # TRL's own kernel gives float32, and its other code what `log_softmax` does.
    if hasattr(_utils, "_fused_logprob_entropy") and _utils._supports_trl_loss_kernel(
        logits, index, row_mask
    ):
        return logprobs, entropy
    dtype = softmax_dtype(logits)
    return logprobs.to(dtype), entropy.to(dtype)


@or_host(_THEIRS["selective_log_softmax"])
def selective_log_softmax(
    logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> Tensor:
    """The log-probs at `index`. Several indices a position go to TRL's own code."""
    return _compute(logits, index, temperature, row_mask)[0]


@or_host(_THEIRS["entropy_from_logits"])
def entropy_from_logits(logits: Tensor, chunk_size: int = 128) -> Tensor:
    """Each position's entropy. `chunk_size` has no effect, as no copy of the logits is made."""
    require_plain(logits)
    return _compute(logits, logits.new_zeros(logits.shape[:-1], dtype=torch.long), 1.0, None)[1]


@or_host(_THEIRS.get(_BOTH))
def selective_log_softmax_and_entropy(
    logits: Tensor,
    index: Tensor,
    entropy_requires_grad: bool = True,
    temperature: float = 1.0,
    row_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The log-probs at `index` and the entropy, from one read of the logits."""
    logprobs, entropy = _compute(logits, index, temperature, row_mask)
    return logprobs, entropy if entropy_requires_grad else entropy.detach()


_applied: dict[tuple[str, ...], Patch] = {}


def _on(devices: Collection[str], name: str) -> Callable[..., Any]:
    ours = globals()[name]

    @functools.wraps(ours)
    def choose(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (ours if logits.device.type in devices else _THEIRS[name])(logits, *args, **kwargs)

    return choose


def patch(*, devices: Collection[str] = ("cpu",)) -> None:
    """Swaps this module's functions into TRL.

    Args:
        devices: of "cpu" and "cuda", those whose logits we take. The default is where we are
            measured to be faster, and may grow.
    """
    if isinstance(devices, str) or not devices or not set(devices) <= {"cpu", "cuda"}:
        raise ValueError(f"devices must be a list of 'cpu' or 'cuda' or both, got {devices!r}")
    chosen = tuple(sorted(set(devices)))
    if chosen in _applied:
        return
    unpatch()
    swaps = Patch(_HOST, _THEIRS, {f"{_UTILS}:{name}": _on(chosen, name) for name in _THEIRS})
    swaps.apply()
    _applied[chosen] = swaps
    announce(swaps, where=f" on {' and '.join(chosen)}")


def unpatch() -> None:
    """Gives TRL its own functions back."""
    while _applied:
        _applied.popitem()[1].undo()
