"""Finds a model's path by running it on a few tokens. What is not confirmed is not used."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext.hf import _config
from rlhf_ext.hf._head_trial import with_head, with_width
from rlhf_ext.hf._model import Model, is_sharded, same_draws, uncached_autocast
from rlhf_ext.hf._path import FLAT, Path, Rows
from rlhf_ext.hf._rows_trial import (
    MIXES,
    fastest_rows,
    is_causal,
    is_recurrent,
    keeps_branches_apart,
    own_numbering,
    takes_whole_batches,
)
from rlhf_ext.hf._state import SavedState
from rlhf_ext.hf._switches import eagerly
from rlhf_ext.hf._trial import Trial

_KEPT = 16  # Verdicts for one model. A program may change a rate at every step.
_NOT_FINITE = "its results are not finite"

_T = TypeVar("_T")
_verdicts: "weakref.WeakKeyDictionary[nn.Module, dict[object, Any]]" = weakref.WeakKeyDictionary()
_locks: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()


def _lock_of(model: Model) -> Any:
    """Held while a thread probes the model, or has changed its mode."""
    return _locks.setdefault(model.backbone, threading.RLock())


def remembered(model: Model, question: object, probe: Callable[[], _T]) -> _T:
    """The answer of `probe`, which runs once, and again if the model or its mode has changed."""
    with _lock_of(model):
        known, key = _verdicts.setdefault(model.core, {}), (question, model.signature())
        verdict = known.pop(key) if key in known else probe()
        if getattr(verdict, "reason", None) != _NOT_FINITE:  # The weights may yet be mended.
            known[key] = verdict
        if len(known) > _KEPT:
            del known[next(iter(known))]
        return verdict


def path_of(model: Model) -> Path:
    """The path of a model, or of its backbone."""
    return remembered(model, "path", lambda: _probe(model.local()))


def path_of_lm(module: Any, name: str = "model") -> Path:
    """The path of a causal language model. Any other is refused."""
    model = module if isinstance(module, Model) else Model(module, name)
    kind = type(model.core).__name__
    if not (model.core.can_generate() or model.core.get_output_embeddings()):
        raise UserTypeError(f"{name} must be a causal LM with its output layer, got {kind}")
    if (path := path_of(model)).rows is Rows.NOT_CAUSAL:
        raise UserValueError(f"{name} must be causal, but {kind} {path.reason}")
    return path


def _probe(model: Model) -> Path:
    if getattr(model.core.config, "is_encoder_decoder", False):
        return Path(Rows.NOT_CAUSAL, "is an encoder-decoder")
    with undisturbed(model) as state:
        with evaluating(model):
            trial = Trial(model, state)
        keeps_statistics = trial.keeps_statistics()
        with evaluating(model):
            path = _path_in_eval_mode(trial, keeps_statistics)
        if path.rows in (Rows.SHARED, Rows.PADDED) and _config.has_noise_by_length(model):
            path = dataclasses.replace(path, rows=Rows.WHOLE, reason="NEFTune's noise is on")
        # Ends with a whole pass, which also resets FSDP after one that raised.
        first = trial.alone(0)
        if path.rows is Rows.SHARED and (
            _config.has_dropout(model) or not torch.equal(first, trial.alone(0))
        ):
            path = dataclasses.replace(path, rows=Rows.PACKED, reason="it has dropout or noise on")
        # A mixer may take a fused kernel only in training.
        is_training = any(part.training for part in model.parts)
        if (
            path.is_recurrent
            and path.rows in FLAT
            and is_training
            and not keeps_branches_apart(trial)
        ):
            path = dataclasses.replace(path, rows=Rows.PADDED, reason=MIXES)
    longest, most_nodes = _config.longest_row(model), _config.most_nodes(model)
    return dataclasses.replace(path, longest=longest, most_nodes=most_nodes)


def _path_in_eval_mode(trial: Trial, keeps_statistics: bool) -> Path:
    model = trial.model
    if not trial.is_finite:  # The caller is told by the NaN in its results.
        return with_width(trial, Path(Rows.WHOLE, _NOT_FINITE))
    causal = is_causal(trial)
    # A causal model's statistics, or the user's code in it, may well take in the whole row.
    if not causal and (trial.denies_causality or not (keeps_statistics or model.foreign)):
        return Path(Rows.NOT_CAUSAL, "sees the tokens that follow")
    if keeps_statistics:
        return with_width(trial, Path(Rows.WHOLE, "it keeps statistics of its batches"))

    if reason := _config.why_alone(model):
        path = Path(Rows.ALONE, reason)
    elif reason := _config.why_whole(model):
        path = Path(Rows.WHOLE if causal and takes_whole_batches(trial) else Rows.ALONE, reason)
    else:
        rows, reason = fastest_rows(trial)
        path = Path(rows, reason, is_recurrent=rows is Rows.SHARED and is_recurrent(trial))
    if model.core.get_output_embeddings() is None:
        numbering = own_numbering(trial) if path.rows is Rows.SHARED else None
        return dataclasses.replace(path, numbering=numbering)
    path = with_width(trial, path)
    sees_logits = any(found.module in model.outer for found in model.foreign)
    return path if sees_logits else with_head(trial, path)


@contextlib.contextmanager
def undisturbed(model: Model) -> Iterator[SavedState]:
    """Keeps the block from changing the model, the random generators and autocast's cache."""
    sharded = [
        m for m in model.parts if hasattr(m, "reshard") and all(map(is_sharded, m.parameters()))
    ]
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        uncached_autocast(model),
        same_draws(model),
        eagerly() if model.attention == "flex_attention" else contextlib.nullcontext(),
    ):
        state = SavedState(model.parts, model.foreign)
        try:
            yield state
        finally:
            state.restore()
    for module in sharded:
        module.reshard()


@contextlib.contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Puts every module in eval mode inside the block. Another thread waits for its turn."""
    with _lock_of(model):
        training = [m for m in model.parts if m.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True
