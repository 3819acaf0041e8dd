"""What the patch does around the methods of TRL's trainers.

Each function here gets the trainer, and the call of TRL's own method as a `functools.partial`.
"""

import contextlib
import contextvars
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from rlhf_ext import hf
from rlhf_ext.integrations._counts import call_counts, count, say, setting
from rlhf_ext.integrations._trl import batches, sampling, summary

Call = functools.partial[Any]
_SHARING, _REWARDS = summary.SHARING, summary.REWARDS
# What an outer method tells the functions that it calls.
_regrouping = contextvars.ContextVar[Any]("regrouping", default=None)
_idle = contextvars.ContextVar[list[bool] | None]("idle", default=None)
_scoring = contextvars.ContextVar("scoring", default=False)
# The counts at each trainer's start, until its first step has been described.
_at_start: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
# Why each trainer's last pass shared nothing, or None.
_unshared: "weakref.WeakKeyDictionary[Any, str | None]" = weakref.WeakKeyDictionary()


def _splits_rows(trainer: Any) -> bool:
    parallel = getattr(trainer.accelerator, "parallelism_config", None)
    return any(getattr(parallel, f"{kind}_enabled", False) for kind in ("cp", "sp"))


def _sharing(trainer: Any, call: Callable[[], Any]) -> Any:
    """The policy and the reference compute each prefix once."""

    def report(reason: str | None) -> None:
        _unshared[trainer] = reason
        count(_SHARING, reason)

    with contextlib.ExitStack() as stack:
        if _splits_rows(trainer):
            report("the rows are split over the ranks")
        else:
            for model in {trainer.model, trainer.ref_model} - {None}:
                stack.enter_context(hf.sharing(model, report))
        return _scoring_labels(trainer, call)


def _scoring_labels(_: Any, call: Callable[[], Any]) -> Any:
    with setting(_scoring, True):
        return call()


def scores_only_the_labels(theirs: Callable[..., bool]) -> Callable[..., bool]:
    """TRL's `_use_triton`, by which its fused head leaves out the prompts and the padding."""
    return lambda device: _scoring.get() or theirs(device)


def _logprobs(trainer: Any, call: Call) -> Any:
    run = functools.partial(call.func, trainer)
    if any(idle := _idle.get() or []):
        given = inspect.signature(run).bind(*call.args[1:], **call.keywords).arguments
        per_row = {name for name, x in given.items() if isinstance(x, Tensor | list)}
        if per_row == {"input_ids", "attention_mask"} and len(given["input_ids"]) == len(idle):
            count(batches.IDLE_ROWS)
            call = functools.partial(
                batches.without_idle_gradients, run, given, idle, trainer.model
            )
    return _sharing(trainer, call)


def _loss(trainer: Any, call: Call) -> Any:
    inputs = call.keywords.get("inputs") or call.args[2]
    with setting(_idle, batches.idle_rows(trainer, inputs) if trainer.model.training else None):
        return call()


def _generating(trainer: Any, call: Call) -> Any:
    with sampling.sampling(trainer.accelerator.unwrap_model(trainer.model_wrapped)):
        return call()


def _preparing(trainer: Any, call: Call) -> Any:
    with setting(_regrouping, trainer):
        return call()


def regrouping_first(theirs: Callable[..., Any]) -> Callable[..., Any]:
    """TRL's `split_tensor_dict`, which cuts a shuffled batch into micro-batches."""

    @functools.wraps(theirs)
    def split(tensor_dict: dict[str, Any], num_chunks: int) -> Any:
        # A model that runs padded is best served by TRL's own order, which goes by length.
        if (trainer := _regrouping.get()) and num_chunks > 1 and not _unshared.get(trainer):
            count(batches.GROUPS, reason := batches.why_not_regrouped(trainer))
            if not reason:
                tensor_dict = batches.regrouped(tensor_dict, num_chunks, trainer.args)
        return theirs(tensor_dict, num_chunks)

    return split


def _with_classifiers(models: list[Any], call: Call) -> Any:
    with contextlib.ExitStack() as stack:
        for model in {x for x in models if isinstance(x, nn.Module)}:
            stack.enter_context(hf.classifier_sharing(model, functools.partial(count, _REWARDS)))
        return call()


def _rewarding(trainer: Any, call: Call) -> Any:
    return _with_classifiers(trainer.reward_funcs, call)


def _reward_loss(trainer: Any, call: Call) -> Any:
    return _with_classifiers([] if _splits_rows(trainer) else [trainer.model], call)


def _stepping(trainer: Any, call: Call) -> Any:
    before, result = _at_start.setdefault(trainer, call_counts()), call()
    if before is not None and trainer.accelerator.sync_gradients:
        _at_start[trainer] = None
        if trainer.accelerator.is_main_process:
            say(summary.of_a_step(trainer.args, before, call_counts()))
    return result


def _methods_of(module: str, trainer: str, **ours: Any) -> dict[str, Any]:
    return {f"trl.trainer.{module}_trainer:{trainer}.{name}": x for name, x in ours.items()}


_GENERATING = {"_generate_single_turn": _generating, "training_step": _stepping}
_ONLINE = _GENERATING | {
    "_get_per_token_logps_and_entropies": _logprobs,
    "_compute_loss": _loss,
    "_prepare_inputs": _preparing,
    "_calculate_rewards": _rewarding,
}
# By the "module:Class.method" that each goes around.
AROUND: dict[str, Callable[[Any, Call], Any]] = {
    **_methods_of("grpo", "GRPOTrainer", **_ONLINE),
    **_methods_of("rloo", "RLOOTrainer", **_ONLINE),
    **_methods_of("distillation", "DistillationTrainer", **_GENERATING),
    **_methods_of("dpo", "DPOTrainer", _compute_loss=_sharing, compute_ref_log_probs=_sharing),
    **_methods_of(
        "kto", "KTOTrainer", _compute_loss=_scoring_labels, compute_ref_log_probs=_scoring_labels
    ),
    **_methods_of("reward", "RewardTrainer", compute_loss=_reward_loss),
}
SAMPLING = [target for target, ours in AROUND.items() if ours is _generating]


def wrapped(target: str, method: Callable[..., Any], devices: set[str]) -> Callable[..., Any]:
    """TRL's `method` with our part around it, for a trainer on one of `devices`."""

    @functools.wraps(method)
    def around(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(method, trainer, *args, **kwargs)
        if (kind := trainer.accelerator.device.type) in devices:
            return AROUND[target](trainer, call)
        count(_SHARING, f"{kind} is not among the devices of patch()")
        return call()

    return around
