"""TRL's log-probs and entropy, under its names and signatures, and a patch for its trainers."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import rlhf_ext
from _rlhf_ext_hooks import after_import
from rlhf_ext.integrations._counts import count, say
from rlhf_ext.integrations._host import Host
from rlhf_ext.integrations._patch import Patch
from rlhf_ext.integrations._probe import Probe
from rlhf_ext.integrations._probes import trl as _cases
from rlhf_ext.integrations._serving import (
    or_host,
    require_plain,
    require_tokens,
    softmax_dtype,
)
from rlhf_ext.integrations._trl import distillation, summary, trainers
from rlhf_ext.integrations._trl.layer import output_layer

__all__ = [
    "entropy_from_logits",
    "patch",
    "selective_log_softmax",
    "selective_log_softmax_and_entropy",
    "unpatch",
]

_HOST = Host("trl", "trl", "1.12.0, 1.16.0 or 1.21.0")
_UTILS = "trl.trainer.utils"
_LAYER, _USE_TRITON = f"{_UTILS}:_ChunkedLogProbFunction", f"{_UTILS}:_use_triton"
# These trainers are slow to import, and some warn, so each is patched only once it is imported.
_DISTILLATION: dict[str, tuple[Any, Any]] = {
    "trl.trainer.distillation_trainer:_chunked_divergence_loss": (
        distillation.chunked_divergence_loss,
        _cases.chunked_divergences,
    ),
    **{
        f"trl.experimental.{name}.{name}_trainer:{trainer}.generalized_jsd_loss": (
            ours,
            _cases.divergences,
        )
        for name, trainer, ours in [
            ("gkd", "GKDTrainer", distillation.gkd_loss),
            ("gold", "GOLDTrainer", distillation.gold_loss),
            ("iw_opd", "IWOPDTrainer", distillation.iw_opd_loss),
        ]
    },
}
# Functions that do their usual work, except inside the methods in `trainers.AROUND`.
_HELPERS: dict[str, Callable[[Any], Any]] = {
    _USE_TRITON: trainers.scores_only_the_labels,
    f"{_UTILS}:split_tensor_dict": trainers.regrouping_first,
}
_PATCH = Patch(_HOST)
_wanted: set[str] = set()  # What the patch replaces, as soon as TRL has imported it.
_devices: set[str] = set()  # Those that the patch serves.
_obstacles: dict[tuple[int, torch.device], str] = {}


def _compute(
    logits: Tensor, index: Tensor, temperature: float, row_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    require_tokens(logits, index, row_mask)
    logprobs, entropy = rlhf_ext.token_logprobs_and_entropy(
        logits, index, row_mask, temperature=temperature
    )
    # TRL's own kernel gives float32, and its other code what `log_softmax` does.
    utils = sys.modules[_UTILS]
    if hasattr(utils, "_fused_logprob_entropy") and utils._supports_trl_loss_kernel(
        logits, index, row_mask
    ):
        return logprobs, entropy
    dtype = softmax_dtype(logits)
    return logprobs.to(dtype), entropy.to(dtype)


@_HOST.replaces(f"{_UTILS}:selective_log_softmax", _cases.logprobs)
def selective_log_softmax(
    logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> Tensor:
    """The log-probs at `index`. Several indices a position go to TRL's own code."""
    return _compute(logits, index, temperature, row_mask)[0]


@_HOST.replaces(f"{_UTILS}:entropy_from_logits", _cases.entropies)
def entropy_from_logits(logits: Tensor, chunk_size: int = 128) -> Tensor:
    """Each position's entropy. `chunk_size` has no effect, as no copy of the logits is made."""
    require_plain(logits)
    return _compute(logits, logits.new_zeros(logits.shape[:-1], dtype=torch.long), 1.0, None)[1]


@_HOST.replaces(f"{_UTILS}:selective_log_softmax_and_entropy", _cases.logprobs, optional=True)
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


def _layer_probe(layer: Any) -> Probe:
    """The probe of our output layer against `layer`, which is TRL's autograd function."""
    _, *parameters = inspect.signature(layer.forward).parameters.values()  # Without `ctx`.
    signature = inspect.Signature(parameters)

    def theirs(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return layer.apply(*args)
        bound = signature.bind(*args, **kwargs)  # `apply` takes no keywords.
        bound.apply_defaults()
        return layer.apply(*bound.args)

    theirs.__signature__ = signature  # type: ignore[attr-defined]
    ours = or_host(theirs, summary.LAYER)(output_layer)
    return Probe(ours, theirs, _cases.output_layers, optional=True)


_their_layer = _HOST.find(_LAYER, optional=True)
if getattr(_their_layer, "__module__", None) == "trl.kernels.chunked_logprob":
    _HOST.probes[_LAYER] = _layer_probe(_their_layer)
else:
    _HOST.lacks("trl.kernels.chunked_logprob:ChunkedLogProbFunction")
_HOST.verify()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _obstacle_on(probe: Probe, device: torch.device) -> str:
    """Why ours is not used on that GPU, where TRL runs other code than on the CPU. Or ""."""
    if (key := (id(probe), device)) not in _obstacles:
        _obstacles[key] = "it is being probed"  # TRL's functions call each other.
        cause = probe.difference(device)
        _obstacles[key] = f"on {device.type} it is not as it was tested ({cause})" if cause else ""
    return _obstacles[key]


def _on_devices(probe: Probe) -> Callable[..., Any]:
    """Our function for tensors on the patch's devices, and TRL's for others."""

    @functools.wraps(probe.ours)
    def choose(*args: Any, **kwargs: Any) -> Any:
        first = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        if (kind := first.device.type) not in _devices:
            reason = f"{kind} is not among the devices of patch()"
        elif kind == "cpu" or not (reason := _obstacle_on(probe, first.device)):
            return probe.ours(*args, **kwargs)
        count(probe.ours.counted_as, reason)
        return probe.theirs(*args, **kwargs)

    return choose


def _swap_for(target: str) -> tuple[Any, Any] | None:
    """TRL's `target` and our replacement, unless this release must keep its own."""
    if target in _DISTILLATION and target not in _HOST.probes:
        ours, cases = _DISTILLATION[target]
        _HOST.replaces(target, cases, optional=True)(ours)
        if target not in _HOST.probes:  # This release has no such function.
            return None
        _HOST.verify(target)
    if probe := _HOST.probes.get(target):
        if probe.ours.refusal:
            return None
        chosen = _on_devices(probe)
        is_layer = target == _LAYER
        return (_their_layer, SimpleNamespace(apply=chosen)) if is_layer else (probe.theirs, chosen)
    if (theirs := _HOST.find(target, optional=True)) is None:
        _HOST.lacks(target)
        return None
    if target in _HELPERS:
        return theirs, _HELPERS[target](theirs)
    return theirs, trainers.wrapped(target, theirs, _devices)


def _swap_in(*targets: str, announce: bool = False) -> None:
    """Replaces those of the wanted `targets` whose modules TRL has imported, all or none."""
    ready = (t for t in targets if t in _wanted and t.partition(":")[0] in sys.modules)
    found = {t: _swap_for(t) for t in ready if t not in _PATCH.applied}
    if swaps := {target: swap for target, swap in found.items() if swap}:
        _PATCH.apply(swaps)
    for target in swaps.keys() & _DISTILLATION.keys() if announce else ():
        say(f"patched {target.partition(':')[2]} too")


def _watch_imports(targets: list[str]) -> None:
    for module in {target.partition(":")[0] for target in targets}:
        own = (target for target in targets if target.startswith(f"{module}:"))
        after_import(module, functools.partial(_swap_in, *own, announce=True))


_watch_imports([*_DISTILLATION, *trainers.AROUND])


def patch(*, devices: Collection[str] = ("cpu", "cuda"), sampling: bool = True) -> None:
    """Makes TRL's trainers sample, share prefixes and run their output layers by rlhf_ext.

    After a trainer's first step, one line on stderr says what was served.

    Args:
        devices: of "cpu" and "cuda", those whose tensors we take. On CUDA, each function is
            compared with TRL's at its first call, and is used only if they agree.
        sampling: draw by `hf.sample` where TRL would call `generate`. It is the same distribution,
            with dropout off, but from other random numbers. If false, TRL draws its own.
    """
    if isinstance(devices, str) or not devices or not set(devices) <= {"cpu", "cuda"}:
        raise ValueError(f"devices must be a list of 'cpu' or 'cuda' or both, got {devices!r}")
    left = [] if sampling else [*trainers.SAMPLING]
    if _LAYER not in _HOST.probes or _HOST.probes[_LAYER].ours.refusal:
        left.append(_USE_TRITON)
    targets = [*_HOST.probes, *_HELPERS, *_DISTILLATION, *trainers.AROUND]
    wanted = dict.fromkeys(target for target in targets if target not in left)
    if (set(devices), set(wanted)) == (_devices, _wanted):
        return
    unpatch()
    _devices.update(devices)
    _wanted.update(wanted)
    try:
        _swap_in(*wanted)
    except BaseException:
        unpatch()
        raise
    _PATCH.announce(f" on {' and '.join(sorted(_devices))}", among=_HOST.probes)


def unpatch() -> None:
    """Gives TRL its own functions back."""
    _PATCH.undo()
    _devices.clear()
    _wanted.clear()
