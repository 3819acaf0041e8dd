"""Shares prefixes inside other code's calls of a model: a classifier's, or another trainer's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rlhf_ext._errors import ArgumentError
from rlhf_ext.hf._attention import masking
from rlhf_ext.hf._batch import Batch, host_by_default, upload
from rlhf_ext.hf._config import window_of
from rlhf_ext.hf._gathering import take
from rlhf_ext.hf._model import Model, hooked
from rlhf_ext.hf._path import FLAT, Numbering, Path, Rows
from rlhf_ext.hf._probe import path_of

_UNDERSTOOD = ("input_ids", "attention_mask", "return_dict")


def backbone_inputs(args: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """The arguments that a call sets, and the name of one that a layout cannot stand for."""
    given = dict(zip(["input_ids", "others"], args, strict=False)) | kwargs
    given = {name: x for name, x in given.items() if x is not None and x is not False}
    return given, next((name for name in given if name not in _UNDERSTOOD), None)


@contextlib.contextmanager
def sharing(module: Any, report: Callable[[str | None], None] = lambda _: None) -> Iterator[None]:
    """Inside the block, the model's backbone computes each prefix of a padded batch once.

    The hidden states at the attended tokens are those that the backbone would give, and there is
    no cache. `report` is told of each call: None, or why it shares nothing.
    """
    model = Model(module)
    backbone, running = model.backbone, contextlib.ExitStack()
    spread: list[Callable[[Tensor], Tensor]] = []
    probing = False

    @host_by_default()
    def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal probing
        if probing:
            return None
        given, other = backbone_inputs(args, kwargs)
        if other:
            return report(f"the model is also given {other}")
        ids, mask = given["input_ids"], given.get("attention_mask")
        # The probe runs here, where FSDP has gathered the weights outside the backbone's layers.
        inner, probing = Model(backbone), True
        try:
            path = path_of(inner)
        except TypeError:  # As from an encoder that knows no `use_cache`.
            return report("the model does not take a decoder's arguments")
        finally:
            probing = False
        if path.rows not in FLAT:
            return report(f"the model {path.rows.value}: {path.reason}")
        if ids.shape[1] > min(path.longest, path.most_nodes):
            return report("the rows are so long that their length counts")
        try:
            batch = Batch(ids, mask, None)
        except ArgumentError:
            return report("the mask is not one flag for each token")
        if reason := _why_not_joined(inner, path, batch):
            return report(reason)
        report(None if path.rows is Rows.SHARED else f"the model {path.rows.value}: {path.reason}")
        if batch.is_empty or not batch.lengths.all():
            return None
        positions = (path.numbering or Numbering.COLUMNS).positions(batch.attended)
        positions = positions.gather(1, batch.columns)
        if not (layout := path.flat(inner, batch.ids, batch.lengths, True, positions)):
            return None
        index = torch.empty_like(layout.index).scatter_(1, batch.columns, layout.index).flatten()
        index = upload(index, inner.device)
        spread.append(lambda states: take(states.squeeze(0), index).unflatten(0, ids.shape))
        running.enter_context(masking(layout.maker))
        return (), layout.inputs | {"return_dict": True}

    def after(_: object, output: Any) -> None:
        if spread:
            running.close()
            output.last_hidden_state = spread.pop()(output.last_hidden_state)

    with (
        model.running(),
        running,
        hooked(backbone.register_forward_pre_hook, before, prepend=True, with_kwargs=True),
        hooked(backbone.register_forward_hook, after),
    ):
        yield


def _why_not_joined(model: Model, path: Path, batch: Batch) -> str | None:
    """The reason, if there is one, that the model's results depend on where the padding is."""
    resumes = batch.attended[:, 1:] & ~batch.attended[:, :-1]
    if resumes.any() and path.numbering is None:
        return "the model numbers the positions of a padded row in its own way"
    has_holes = (resumes.sum(1) + batch.attended[:, :1].sum(1) > 1).any()
    if has_holes and window_of(model.config):
        return "the model's window counts the padding inside a row"
    if has_holes and path.is_recurrent:
        return "the model's state runs through the padding inside a row"
    return None
