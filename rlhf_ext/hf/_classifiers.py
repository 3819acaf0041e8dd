"""Runs a classifier of tokens or of sequences, such as a critic or a reward model.

A decoder's backbone takes the same layouts as a language model's. Two hooks make that happen inside
the classifier's own call, so that its wrappers and its head all run as usual. The call is on one
made-up token. The first hook gives the backbone the real layout in its place. The second gives the
head the n wanted states as `[1, 1, n, H]`, so any pooling of "the last token" returns all of them.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._errors import ArgumentTypeError, UserTypeError
from rlhf_ext.hf import _config
from rlhf_ext.hf._attention import masking
from rlhf_ext.hf._backbone import backbone_inputs, sharing
from rlhf_ext.hf._batch import Batch, host_by_default, upload
from rlhf_ext.hf._gathering import take
from rlhf_ext.hf._layout import Layout
from rlhf_ext.hf._model import Model, hooked
from rlhf_ext.hf._passes import as_many_on_all_ranks, at_scored_tokens
from rlhf_ext.hf._path import Path, Rows
from rlhf_ext.hf._probe import evaluating, path_of, remembered, undisturbed
from rlhf_ext.hf._rounding import agree
from rlhf_ext.hf._trial import REFUSALS, trial_rows

_PADDING = 24  # So much after each of the probe's rows that a model which reads it is far off.


@dataclasses.dataclass(frozen=True)
class Classifying:
    """What the probe found about a classifier."""

    path: Path
    is_causal: bool
    is_per_token: bool
    labels: int
    by_backbone: bool  # Otherwise the rows go through the classifier's own call, whole or alone.

    @property
    def reason(self) -> str:
        return self.path.reason


@host_by_default()
def classifying_of(model: Model, name: str) -> Classifying:
    """How to run that classifier, which is the argument `name`."""
    if model.core.can_generate():
        raise _no_classifier(model, name)
    return remembered(model, "classifying", lambda: _probe(model.local()))


def _no_classifier(model: Model, name: str) -> UserTypeError:
    kind = type(model.core).__name__
    return UserTypeError(f"{name} must be a model with a head for classification, got {kind}")


def classifier_sharing(
    module: Any, report: Callable[[str | None], None]
) -> contextlib.AbstractContextManager[None]:
    """`sharing` for a classifier, whose head must read only one token's last hidden state."""
    try:
        found = classifying_of(Model(module, "it", "classifier"), "it")
        reason = None if found.by_backbone else found.reason
    except (ArgumentTypeError, UserTypeError) as error:
        reason = str(error)
    if not reason:
        return sharing(module, report)
    report(reason)
    return contextlib.nullcontext()


def padding_of(model: Model) -> int | None:
    """The id that a decoder's classifier skips at the end of a row, if it has one."""
    return getattr(model.core.config.get_text_config(), "pad_token_id", None)


def logits_at(model: Model, found: Classifying, batch: Batch, share: bool) -> Tensor:
    """`[n, labels]`: the head's results before the batch's scored tokens, and at its ends."""

    def run(layout: Layout, indices: Tensor) -> list[Tensor]:
        if found.by_backbone:
            return [_through_the_head(model, layout, indices[0])]
        return [take(layout.flattened(layout.run(model)), indices[0])]

    return at_scored_tokens(model, found.path, batch, share, run)[0]


def logits_of_rows(model: Model, found: Classifying, batch: Batch) -> Tensor:
    """`[B, labels]`, from the classifier's own call."""
    batch.check_below(model.vocabulary)
    longest = 0 if found.path.rows is Rows.ALONE else found.path.longest
    order = batch.lengths.argsort(stable=True)
    together, alone = order.tensor_split([int((batch.lengths <= longest).sum())])
    groups = [rows for rows in (together, *alone[:, None]) if len(rows)]
    parts = [
        _own_call(model, batch.ids[rows, : batch.lengths[rows].max()], found.is_causal)
        for rows in as_many_on_all_ranks(model, groups, longest)
    ]
    return take(logits := torch.cat(parts), upload(order.argsort(), logits.device))


def _own_call(model: Model, ids: Tensor, is_causal: bool) -> Tensor:
    """The classifier's logits for rows that have -1 after their ends."""
    padding = max(padding_of(model) or 0, 0)
    inputs = {"input_ids": ids.where(ids >= 0, padding), "attention_mask": (ids >= 0).long()}
    # An encoder, or a class of the user's, may not know the argument.
    takes = inspect.signature(type(model.core).forward).parameters
    options = {"use_cache": False} if is_causal and takes.keys() & {"use_cache", "kwargs"} else {}
    with model.running():
        moved = {name: upload(x, model.device) for name, x in inputs.items()}
        output = model.module(**moved, **options)
    if not hasattr(output, "logits"):
        raise _no_classifier(model, "the model")
    return output.logits


def _through_the_head(model: Model, layout: Layout, positions: Tensor) -> Tensor:
    def before(*_: object) -> tuple[tuple[()], dict[str, Any]]:
        return (), layout.inputs | {"return_dict": True}

    def after(_: object, output: Any) -> None:
        states = take(layout.flattened(output.last_hidden_state), positions)
        output.last_hidden_state = states[None, None]

    backbone = model.backbone
    with (
        hooked(backbone.register_forward_pre_hook, before, prepend=True, with_kwargs=True),
        hooked(backbone.register_forward_hook, after),
        masking(layout.maker),
    ):
        logits = _own_call(model, torch.zeros(1, 1, dtype=torch.long), True)
    return logits.view(len(positions), logits.shape[-1])


def _probe(model: Model) -> Classifying:
    ids, lengths = trial_rows(model)
    rows = [row[None, :length] for row, length in zip(ids, lengths, strict=True)]
    if getattr(model.core.config, "is_encoder_decoder", False):  # It wants certain tokens in a row.
        path = Path(Rows.ALONE, "it is an encoder-decoder")
        is_per_token = "Token" in type(model.core).__name__
        return Classifying(path, False, is_per_token, model.core.config.num_labels, False)

    with undisturbed(model) as state:
        path, reason = _path_of_backbone(model, rows[0])
        is_causal = path.rows is not Rows.NOT_CAUSAL
        with evaluating(model):
            expected = [_own_call(model, row, is_causal)[0] for row in rows]
            state.restore()
            if not reason and not _has_a_plain_head(model, rows, expected):
                reason = "its head reads more than one token's last hidden state"
            if reason:
                alone = _config.why_alone(model) or path.rows is Rows.ALONE
                is_whole = not alone and _takes_padding(model, ids, expected, is_causal)
                longest = _config.longest_row(model)
                path = Path(Rows.WHOLE if is_whole else Rows.ALONE, reason, longest=longest)
            _own_call(model, rows[0], is_causal)  # A whole pass resets FSDP after one that raised.
    return Classifying(path, is_causal, expected[0].dim() == 2, expected[0].shape[-1], not reason)


def _path_of_backbone(model: Model, row: Tensor) -> tuple[Path, str | None]:
    """The backbone's path, and the reason, if there is one, that it cannot be called apart."""
    if model.backbone is model.core:
        return Path(Rows.NOT_CAUSAL), "it has no backbone of transformers"
    found: list[tuple[Path, str | None]] = []
    reason = _config.why_alone(model) or _config.why_whole(model)

    def probe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if found:  # This is one of the probe's own calls.
            return
        found.append((Path(Rows.NOT_CAUSAL), reason or "it is not causal"))
        # It runs here, where FSDP has gathered the weights outside the backbone's layers.
        with contextlib.suppress(TypeError):  # As from an encoder that knows no `use_cache`.
            if (path := path_of(Model(model.backbone))).rows is not Rows.NOT_CAUSAL:
                other = backbone_inputs(args, kwargs)[1]
                found[0] = path, reason or (other and f"its backbone is also given {other}")

    with hooked(model.backbone.register_forward_pre_hook, probe, prepend=True, with_kwargs=True):
        _own_call(model, row, False)
    return found[0] if found else (Path(Rows.NOT_CAUSAL), "it does not call its backbone")


def _agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    """Compares all logits as one vector, as a single one may be near 0."""
    ours, theirs = (torch.cat([x.flatten() for x in some]) for some in (found, expected))
    return agree(ours, theirs)


def _has_a_plain_head(model: Model, rows: list[Tensor], expected: list[Tensor]) -> bool:
    """Whether the head gives the classifier's own logits from the states that we hand it."""
    with _unless_refused():
        found = []
        for row in rows:
            positions = torch.arange(row.shape[1], device=model.device)
            layout = dataclasses.replace(Layout.padded(model, row), maker=None)
            logits = _through_the_head(model, layout, positions)
            found.append(logits if expected[0].dim() == 2 else logits[-1])
        return _agree(found, expected)
    return False


def _takes_padding(model: Model, ids: Tensor, expected: list[Tensor], is_causal: bool) -> bool:
    room = min(_PADDING, (_config.context_of(model.core) or 2**31) - ids.shape[1])
    with _unless_refused():  # A decoder with no pad token refuses a batch.
        logits = _own_call(model, torch.nn.functional.pad(ids, (0, room), value=-1), is_causal)
        return _agree([x[: len(y)] for x, y in zip(logits, expected, strict=True)], expected)
    return False


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except REFUSALS:
        pass
