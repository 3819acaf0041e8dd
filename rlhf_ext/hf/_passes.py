"""Runs a model over a batch, and applies a formula to its output layer at the scored tokens."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from rlhf_ext._errors import UserValueError
from rlhf_ext.hf._batch import Batch, upload
from rlhf_ext.hf._config import context_of
from rlhf_ext.hf._gathering import take
from rlhf_ext.hf._head import Head
from rlhf_ext.hf._layout import Layout
from rlhf_ext.hf._model import Model, hooked
from rlhf_ext.hf._path import Logits, Path, Rows

# Given the layer at n positions, the n tokens that follow, and their numbers among the batch's
# scored tokens, it returns tensors of n rows each.
Formula = Callable[[Head, Tensor, Tensor], Sequence[Tensor]]
_T = TypeVar("_T")


def read(
    module: Any,
    path: Path,
    batch: Batch,
    formula: Formula,
    share: bool = True,
    wide_head: bool = False,
) -> list[Tensor]:
    """Returns the results of `formula`, each with a row for each of the batch's scored tokens.

    With `wide_head`, an output layer that is not fused runs outside autocast.
    """
    model = module if isinstance(module, Model) else Model(module)

    def run(layout: Layout, indices: Tensor) -> Sequence[Tensor]:
        def apply(head: Head) -> Sequence[Tensor]:
            device = (head.hidden if head.logits is None else head.logits).device
            return formula(head, *indices[1:].to(device))

        return one_pass(model, path, layout, indices[0], apply, wide_head)

    return at_scored_tokens(model, path, batch, share, run)


def at_scored_tokens(
    model: Model,
    path: Path,
    batch: Batch,
    share: bool,
    run: Callable[[Layout, Tensor], Sequence[Tensor]],
) -> list[Tensor]:
    """Calls `run` for each forward pass, and returns its results for the batch's scored tokens.

    Beside the layout, `run` gets `[3, n]` on the device: the positions to read in the flattened
    layout, the tokens that follow them, and those tokens' numbers among the scored ones.
    """
    batch.check_below(model.vocabulary)
    parts, slots, done = [], torch.empty_like(batch.rows), 0
    for rows, layout in _layouts(model, path, batch, share):
        scored = torch.isin(batch.rows, rows).nonzero()[:, 0]
        row, at = batch.rows[scored], batch.positions[scored]
        sources, tokens = layout.index[torch.searchsorted(rows, row), at - 1], batch.tokens[scored]
        # A token that several rows have after the same prefix is scored once.
        distinct, inverse = (sources * model.vocabulary + tokens).unique(return_inverse=True)
        one = torch.empty_like(distinct).scatter_(0, inverse, torch.arange(len(inverse)))
        indices = upload(torch.stack([sources[one], tokens[one], scored[one]]), model.device)
        parts.append(run(layout, indices))
        slots[scored], done = done + inverse, done + len(distinct)
    joined = (torch.cat(column) for column in zip(*parts, strict=True))
    return [take(results, upload(slots, results.device)) for results in joined]


def _layouts(model: Model, path: Path, batch: Batch, share: bool) -> list[tuple[Tensor, Layout]]:
    """The rows and the layout of each forward pass. Usually there is one."""
    # A row is needed only up to the token before its last scored one.
    needed = torch.zeros_like(batch.lengths).scatter_reduce(0, batch.rows, batch.positions, "amax")
    longest = 0 if path.rows is Rows.ALONE else path.longest
    together, alone = (
        ((needed > 0) & some).nonzero()[:, 0]
        for some in (batch.lengths <= longest, batch.lengths > longest)
    )
    passes = []
    if path.rows is Rows.WHOLE:
        together = ((batch.lengths > 0) & (batch.lengths <= longest)).nonzero()[:, 0]
    if len(together) and path.rows is Rows.WHOLE:
        # Padding alone must not take the batch past a limit of the model's.
        limit = min(longest, context_of(model.core) or math.inf, batch.ids.shape[1])
        part = together, slice(max(int(limit), int(batch.lengths[together].max())))
        ids = batch.with_padding(model.vocabulary)[part]
        passes.append((together, Layout.whole(model, ids, batch.ids[part] >= 0)))
    elif len(together):
        ids = batch.ids[together, : needed[together].max()]
        flat = path.flat(model, ids, needed[together], share, None)
        passes.append((together, flat or Layout.padded(model, ids)))
    # Shortest first, as dynamic RoPE keeps the frequencies of the longest row so far.
    for row in alone[batch.lengths[alone].argsort(), None]:
        passes.append((row, Layout.padded(model, batch.ids[row, : batch.lengths[row]])))
    return as_many_on_all_ranks(model, passes, longest)


def as_many_on_all_ranks(model: Model, passes: list[_T], longest: float) -> list[_T]:
    """Repeats the last pass as often as another rank has more, as a pass may be a collective.

    That takes rows that run alone, which those of over `longest` tokens do.
    """
    most = model.most_over_ranks(len(passes)) if longest < math.inf else len(passes)
    return passes + passes[-1:] * (most - len(passes))


def one_pass(
    model: Model,
    path: Path,
    layout: Layout,
    positions: Tensor,
    apply: Callable[[Head], Sequence[Tensor]],
    wide_head: bool,
) -> Sequence[Tensor]:
    """Runs the model, and gives `apply` its output layer at `positions` of the flattened layout."""

    def scored(states: Tensor) -> Tensor:
        return take(layout.flattened(states), positions)

    if path.logits is Logits.ALL and not path.width:
        return apply(Head(None, scored(layout.run(model))))

    layer, fused = model.core.get_output_embeddings(), path.logits is Logits.FUSED
    found: list[Tensor] = []
    precision = contextlib.ExitStack()

    def before(args: tuple[Tensor, ...]) -> Tensor:
        hidden = scored(args[0])
        if fused:  # Only here is a sharded weight whole, and the model's own autocast on.
            found.extend(
                apply(Head(hidden, None, layer.weight, layer.bias, path.scale, path.softcap))
            )
            hidden = hidden[:0].detach().to(layer.weight.dtype)
        else:
            found.append(hidden)
            hidden = args[0] if path.logits is Logits.ALL else hidden
            hidden = hidden.to(model.core.dtype) if wide_head else hidden
        if fused or wide_head:  # Autocast would cast the weight even for no positions.
            precision.enter_context(torch.autocast(hidden.device.type, enabled=False))
        return hidden if path.logits is Logits.ALL else hidden.unsqueeze(0)

    def after(_: object, output: Tensor | None) -> Tensor | None:
        precision.close()
        if not fused or output is None or not torch.is_grad_enabled():  # None if it raised.
            return None
        # DDP and FSDP find the weights that are used, and hook into backward, through the outputs.
        # So the empty logits are made to depend on our results, and below the other way round.
        return output.detach() + found[0][:0].sum()

    with (
        hooked(layer.register_forward_pre_hook, before),
        hooked(layer.register_forward_hook, after, prepend=True, always_call=True),
    ):
        logits = layout.run(model)
    if not found:
        raise UserValueError(f"{type(model.core).__name__} did not call its own output layer")
    if fused and not torch.is_grad_enabled():
        return found
    if fused:
        nothing = logits.sum()
        return [result + nothing.to(result) for result in found]
    return apply(Head(found[0], scored(logits) if path.logits is Logits.ALL else logits[0]))
