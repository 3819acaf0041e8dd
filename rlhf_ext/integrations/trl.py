"""TRL's log-probs and entropy, under its names and signatures, and its fused output layer."""

import functools
import importlib
import inspect
import re
from collections.abc import Callable, Collection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import rlhf_ext
from rlhf_ext.integrations import _trl_layer, _trl_trainers
from rlhf_ext.integrations._counts import count
from rlhf_ext.integrations._host import Host
from rlhf_ext.integrations._patch import Patch, announce, apply_all
from rlhf_ext.integrations._probe import Probe
from rlhf_ext.integrations._probes import trl as _cases
from rlhf_ext.integrations._serving import (
    name_of,
    or_host,
    require_plain,
    require_tokens,
    softmax_dtype,
)

__all__ = [
    "entropy_from_logits",
    "patch",
    "selective_log_softmax",
    "selective_log_softmax_and_entropy",
    "unpatch",
]

_HOST = Host("trl", "trl", "1.12.0, 1.16.0 or 1.20.0")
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
_KERNEL, _LAYER = "trl.kernels.chunked_logprob", "_ChunkedLogProbFunction"
_FORWARD = "ChunkedLogProbFunction.forward"
_their_layer: Any = getattr(_utils, _LAYER, None)
_use_triton: Any = getattr(_utils, "_use_triton", None)
_KERNELS = {}
if getattr(_their_layer, "__module__", None) == _KERNEL:
    _KERNELS = _HOST.load(
        {
            f"{_KERNEL}:{_FORWARD}": "4bcb864c",
            f"{_KERNEL}:ChunkedLogProbFunction.backward": "4060237a",
            f"{_KERNEL}:_forward_tile": "8c5d53d6",
            f"{_KERNEL}:_backward_tile": "6824d7f9",
            f"{_KERNEL}:_torch_transform": "8bb36f0b",
        },
        optional=True,
    )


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


def _layer_probe() -> Probe:
    """Our output layer and TRL's, which takes fewer arguments in some releases and returns less."""
    _, *parameters = inspect.signature(_KERNELS[_FORWARD]).parameters.values()
    signature = inspect.Signature(parameters)
    size = None if "score_ids" in signature.parameters else -1

    def theirs(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)  # `apply` takes no keywords.
        bound.apply_defaults()
        return _their_layer.apply(*bound.args)

    @or_host(theirs, "trl.ChunkedLogProbFunction")
    @functools.wraps(_trl_layer.output_layer)
    def ours(*args: Any, **kwargs: Any) -> Any:
        return _trl_layer.output_layer(*args, **kwargs)[:size]

    theirs.__signature__ = signature  # type: ignore[attr-defined]
    helpers = (
        "ChunkedLogProbFunction.backward",
        "_forward_tile",
        "_backward_tile",
        "_torch_transform",
    )
    return Probe(ours, theirs, _cases.output_layers, helpers, optional=True)


_PROBES = {
    ours.__name__: Probe(ours, _THEIRS.get(ours.__name__), cases)
    for ours, cases in (
        (selective_log_softmax, _cases.logprobs),
        (entropy_from_logits, _cases.entropies),
        (selective_log_softmax_and_entropy, _cases.logprobs),
    )
} | ({_FORWARD: _layer_probe()} if _FORWARD in _KERNELS else {})
_HOST.verify(_PROBES)
_applied: dict[tuple[str, ...], list[Patch]] = {}


def _on(devices: Collection[str], probe: Probe, name: str) -> Callable[..., Any]:
    """Our function for tensors on `devices`, and TRL's for others."""

    @functools.wraps(probe.ours)
    def choose(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (kind := logits.device.type) in devices:
            return probe.ours(logits, *args, **kwargs)
        count(name, f"{kind} is not among the devices of patch()")
        return probe.theirs(logits, *args, **kwargs)

    return choose


def _layer_patch(devices: Collection[str]) -> Patch:
    layer = _on(devices, _PROBES[_FORWARD], "trl.ChunkedLogProbFunction")
    ours: dict[str, Any] = {_LAYER: SimpleNamespace(apply=layer)}
    # Where it has no Triton, TRL also projects the prompts and the padding, and then drops them.
    if set(re.findall(r"(\S* \S* )_use_triton\(", inspect.getsource(_utils))) == {"compact = "}:
        ours["_use_triton"] = lambda device: device.type in devices or _use_triton(device)
    theirs = {_LAYER: _their_layer, "_use_triton": _use_triton}
    swaps = {f"{_UTILS}:{name}": stand_in for name, stand_in in ours.items()}
    return Patch(_HOST, theirs, swaps, everywhere=False)


def patch(*, devices: Collection[str] = ("cpu",)) -> None:
    """Swaps this module's functions, and our fused output layer, into TRL.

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
    swaps = {f"{_UTILS}:{n}": _on(chosen, _PROBES[n], name_of(f)) for n, f in _THEIRS.items()}
    has_layer = _FORWARD in _PROBES and not _PROBES[_FORWARD].ours.refusal
    patches = [Patch(_HOST, _THEIRS, swaps), *([_layer_patch(chosen)] if has_layer else [])]
    apply_all(*patches)
    _applied[chosen] = patches
    trainers = _trl_trainers.reached(Path(inspect.getfile(_utils)).parents[1], _THEIRS, has_layer)
    announce(*patches, where=f" on {' and '.join(chosen)}", reaches=trainers)


def unpatch() -> None:
    """Gives TRL its own functions back."""
    while _applied:
        for part in _applied.popitem()[1]:
            part.undo()
