"""Shares prefixes inside other code's calls of a model: a classifier's, or another trainer's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rlhf_ext.hf._attention import take
from rlhf_ext.hf._batch import Batch, upload
from rlhf_ext.hf._model import Model, hooked
from rlhf_ext.hf._path import Rows
from rlhf_ext.hf._probe import path_of

_UNDERSTOOD = ("input_ids", "attention_mask", "return_dict")


@contextlib.contextmanager
def sharing(module: Any, report: Callable[[str | None], None] = lambda _: None) -> Iterator[None]:
    """Inside the block, the model's backbone computes each prefix of a padded batch once.

    It gives the hidden states that it would at the attended tokens, whose positions are their
    columns, and no cache. `report` is told of each call: None, or why it shares nothing.
    """
    model = Model(module)
    backbone, running = model.core.base_model, contextlib.ExitStack()
    if backbone is model.core:  # Llama 4 misnames it.
        backbone = Model(torch.nn.ModuleList(backbone.children())).core
    spread: list[Callable[[Tensor], Tensor]] = []
    probing = False

    def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal probing
        if probing:
            return None
        given = dict(zip(["input_ids", "others"], args, strict=False)) | kwargs
        given = {name: x for name, x in given.items() if x is not None and x is not False}
        if others := [name for name in given if name not in _UNDERSTOOD]:
            return report(f"the model is also given {others[0]}")
        ids, mask = given["input_ids"], given.get("attention_mask")
        # The probe runs here, where FSDP has gathered the weights outside the backbone's layers.
        inner, probing = Model(backbone), True
        try:
            path = path_of(inner)
        except TypeError:  # As from an encoder that knows no `use_cache`.
            return report("the model does not take a decoder's arguments")
        finally:
            probing = False
        if path.rows not in (Rows.SHARED, Rows.PACKED):
            return report(f"the model {path.rows.value}: {path.reason}")
        if ids.shape[1] > path.longest or (mask is not None and mask.shape != ids.shape):
            return report("the rows are so long that their length counts, or the mask is 4-D")
        report(None if path.rows is Rows.SHARED else f"the model {path.rows.value}: {path.reason}")
        batch = Batch(ids, mask, None)
        if batch.is_empty or not batch.lengths.all():
            return None
        if not (layout := path.flat(inner, batch.ids, batch.lengths, True, batch.columns)):
            return None
        index = torch.empty_like(layout.index).scatter_(1, batch.columns, layout.index).flatten()
        index = upload(index, inner.device)
        spread.append(lambda states: take(states.squeeze(0), index).unflatten(0, ids.shape))
        running.enter_context(layout.applied())
        return (), layout.inputs | {"return_dict": True}

    def after(_: object, output: Any) -> None:
        if spread:
            running.close()
            output.last_hidden_state = spread.pop()(output.last_hidden_state)

    with (
        model.uncompiled(),
        running,
        hooked(backbone.register_forward_pre_hook, before, prepend=True, with_kwargs=True),
        hooked(backbone.register_forward_hook, after),
    ):
        yield
