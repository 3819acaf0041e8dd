"""TRL's log-probs and entropy, under its names and signatures; its fused layer and divergences."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import rlhf_ext
from _rlhf_ext_hooks import after_import
from rlhf_ext.integrations import _trl_distillation, _trl_layer, _trl_sharing
from rlhf_ext.integrations._counts import count, note_left, say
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
_LAYER_NAME = "trl.ChunkedLogProbFunction"
# These trainers are slow to import, and some warn, so each is patched only once it is imported.
_DISTILLATION: dict[str, tuple[Any, Any]] = {
    "trl.trainer.distillation_trainer:_chunked_divergence_loss": (
        _trl_distillation.chunked_divergence_loss,
        _cases.chunked_divergences,
    ),
    **{
        f"trl.experimental.{name}.{name}_trainer:{trainer}.generalized_jsd_loss": (
            ours,
            _cases.divergences,
        )
        for name, trainer, ours in [
            ("gkd", "GKDTrainer", _trl_distillation.gkd_loss),
            ("gold", "GOLDTrainer", _trl_distillation.gold_loss),
            ("iw_opd", "IWOPDTrainer", _trl_distillation.iw_opd_loss),
        ]
    },
}
_PATCH = Patch(_HOST)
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
    ours = or_host(theirs, _LAYER_NAME)(_trl_layer.output_layer)
    return Probe(ours, theirs, _cases.output_layers, optional=True)


_their_layer, _use_triton = (_HOST.find(name, optional=True) for name in (_LAYER, _USE_TRITON))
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


def _patch_distillation(target: str, announce: bool = False) -> None:
    """Swaps in one trainer's loss, if the patch is on and TRL has imported that trainer."""
    if not _devices or target.partition(":")[0] not in sys.modules:
        return
    if target not in _HOST.probes:
        ours, cases = _DISTILLATION[target]
        _HOST.replaces(target, cases, optional=True)(ours)
        if target not in _HOST.probes:  # This release has no such function.
            return
        _HOST.verify(target)
    if not (probe := _HOST.probes[target]).ours.refusal:
        _PATCH.apply({target: (probe.theirs, _on_devices(probe))})
        if announce:
            say(f"patched {target.partition(':')[2]} too")


def _patch_sharing(target: str) -> None:
    """Makes one trainer's method share prefixes, if the patch is on and TRL has imported it."""
    if not _devices or target.partition(":")[0] not in sys.modules or target in _PATCH.applied:
        return
    if method := _HOST.find(target, optional=True):
        _PATCH.apply({target: (method, _trl_sharing.with_sharing(method, _devices))})
    else:
        _HOST.lacks(target, _trl_sharing.COUNTED_AS)


for _target in _DISTILLATION:
    after_import(_target.partition(":")[0], functools.partial(_patch_distillation, _target, True))
for _target in _trl_sharing.METHODS:
    after_import(_target.partition(":")[0], functools.partial(_patch_sharing, _target))


def patch(*, devices: Collection[str] = ("cpu", "cuda")) -> None:
    """Swaps in this module's functions, shared prefixes, our fused layer and our divergences.

    Args:
        devices: of "cpu" and "cuda", those whose tensors we take. On CUDA, each function is
            compared with TRL's at its first call, and is used only if they agree.
    """
    if isinstance(devices, str) or not devices or not set(devices) <= {"cpu", "cuda"}:
        raise ValueError(f"devices must be a list of 'cpu' or 'cuda' or both, got {devices!r}")
    if set(devices) == _devices:
        return
    unpatch()
    probes = {
        name: probe
        for name, probe in _HOST.probes.items()
        if not probe.ours.refusal and name not in _DISTILLATION
    }
    layer = probes.pop(_LAYER, None)
    swaps = {name: (p.theirs, _on_devices(p)) for name, p in probes.items()}
    if layer:
        ours = SimpleNamespace(apply=_on_devices(layer))
        swaps[_LAYER] = _their_layer, ours  # type: ignore[assignment]
        # Without Triton, TRL also projects the prompts and the padding, and then drops them. Its
        # switch for that is set only if it has no other use in that module.
        source = inspect.getsource(sys.modules[_UTILS])
        if set(re.findall(r"(\S* \S* )_use_triton\(", source)) == {"compact = "}:
            swaps[_USE_TRITON] = _use_triton, lambda on: on.type in _devices or _use_triton(on)
        else:
            note_left(_HOST.name_of(_USE_TRITON), f"in {_HOST} it is not used as it was tested")
    _PATCH.apply(swaps)
    _devices.update(devices)
    for target in _DISTILLATION:
        _patch_distillation(target)
    for target in _trl_sharing.METHODS:
        _patch_sharing(target)
    _PATCH.announce(f" on {' and '.join(sorted(_devices))}")


def unpatch() -> None:
    """Gives TRL its own functions back."""
    _PATCH.undo()
    _devices.clear()
