"""The probe's tests of how rows may be given to a model: padded, or joined into a prefix tree."""

import dataclasses
import math

import torch
from torch import Tensor

from rlhf_ext.hf._batch import upload
from rlhf_ext.hf._blocks import Block
from rlhf_ext.hf._gathering import KEYWORD, NotSharedError
from rlhf_ext.hf._layout import Layout
from rlhf_ext.hf._model import hooked, same_draws
from rlhf_ext.hf._path import Numbering, Rows
from rlhf_ext.hf._rounding import agree
from rlhf_ext.hf._tree import tree_of
from rlhf_ext.hf._trial import REFUSALS, SHARED, Trial

MIXES = "it mixes positions outside attention"
_BRANCH = slice(4, 7)  # The tokens of the second row that no other row sees.
# Between them, these have every kind of block: of one row and of several, from a row's start and
# from its middle, and with one query.
_APART = [Block([0], 0, 6), Block([1], 4, 7), Block([2], 3, 5), Block([3], 4, 5)]
_MERGED = [Block([0, 1], 0, 7), Block([2, 3], 3, 5)]
_FOLDED = [Block([0, 1], 0, 7), Block([2, 3], 3, 5, is_folded=True)]


def is_causal(trial: Trial) -> bool:
    """Whether the start of a row gives the same results whatever follows it."""
    longer, _, first, second = (outputs[:SHARED] for outputs in trial.expected)
    return trial.same(first, second, other_tokens=True) and agree(longer, first, trial.dtype)


def takes_whole_batches(trial: Trial) -> bool:
    """Whether a padded batch with its own mask gives each row's own results."""
    model, attended = trial.model, trial.ids >= 0
    layouts = (Layout.whole(model, ids.clamp(min=0), attended) for ids in _batches(trial))
    return _rows_are_independent(trial, *layouts)


def fastest_rows(trial: Trial) -> tuple[Rows, str]:
    """The fastest layout that gives each row's own results, and why no faster one does."""
    if not _rows_are_independent(trial, *(Layout.padded(trial.model, x) for x in _batches(trial))):
        return Rows.ALONE, "its results depend on the rest of the batch"
    try:
        if not keeps_branches_apart(trial):
            return Rows.PADDED, MIXES
        if not _goes_by_position_ids(trial):
            return Rows.PADDED, "it numbers its positions in its own way"
        if not _sees_its_prefix(trial):
            return Rows.PADDED, "its attention does not align a short query with the last keys"
        ways = [_APART, _MERGED, *([_FOLDED] if trial.model.can_fold_rows else [])]
        if not all(trial.agrees(_flat(trial, trial.ids, blocks)) for blocks in ways):
            return Rows.PADDED, "its results differ when the rows are joined"
    except torch.OutOfMemoryError:
        raise
    except NotSharedError as error:
        return Rows.PADDED, str(error)
    except REFUSALS:
        return Rows.PADDED, "it reads its mask itself, or takes no position ids"
    return Rows.SHARED, ""


def is_recurrent(trial: Trial) -> bool:
    """Whether a model that shares prefixes has convolutions or scans."""
    if KEYWORD in (layout := _flat(trial, trial.ids, _MERGED)).inputs:
        trial.outputs(layout)
    return layout.has_recurred


def _batches(trial: Trial) -> tuple[Tensor, Tensor]:
    """The rows, and a batch of that shape in which all but the first have other tokens."""
    others = trial.flipped(trial.ids).where(trial.ids >= 0, -1)
    return trial.ids, torch.cat([trial.ids[:1], others[1:]])


def _rows_are_independent(trial: Trial, layout: Layout, with_other_rows: Layout) -> bool:
    first, again = (trial.outputs(x)[: trial.lengths[0]] for x in (layout, with_other_rows))
    return trial.agrees(layout) and trial.same(first, again, other_tokens=True)


def _flat(trial: Trial, ids: Tensor, blocks: list[Block]) -> Layout:
    """Lays out `ids` as the tree of the trial's rows."""
    return Layout.flat(trial.model, ids, tree_of(trial.ids, trial.lengths, True), None, blocks)


def with_inputs(layout: Layout, **inputs: Tensor) -> Layout:
    """The layout with some of the model's arguments replaced."""
    device = layout.inputs["input_ids"].device
    moved = {name: upload(x, device) for name, x in inputs.items()}
    return dataclasses.replace(layout, inputs=layout.inputs | moved)


def keeps_branches_apart(trial: Trial) -> bool:
    """Whether one branch's embeddings and ids leave the others' results the same to the bit.

    The embeddings are made NaN. That shows a leak however small, also in 16 bits, and it sends
    the branch to the same experts whatever its ids, so that the others round alike.
    """
    other, results = trial.ids.clone(), []
    other[1, _BRANCH] = trial.flipped(other[1, _BRANCH])
    for ids in (trial.ids, other):
        layout = _flat(trial, ids, _APART)
        branch = layout.index[1, _BRANCH]

        def spoil(_: object, output: Tensor, branch: Tensor = branch) -> Tensor:
            return output.index_fill(1, upload(branch, output.device), math.nan)

        embedding = trial.model.core.get_input_embeddings()
        with hooked(embedding.register_forward_hook, spoil), same_draws(trial.model):
            results.append(trial.outputs(layout)[layout.index[[0, 2, 3]]])
        if not (layout.has_attended or layout.has_recurred):
            raise NotSharedError("it does not use the attention functions of transformers")
    return torch.equal(*results)


def _goes_by_position_ids(trial: Trial) -> bool:
    """Whether the model counts from 0, and takes a token's position from `position_ids`."""
    at = torch.arange(int(trial.lengths[0]))[None]
    own = trial.own(trial.ids[0, : trial.lengths[0]])
    counted, spread = (trial.outputs(with_inputs(own, position_ids=x)) for x in (at, 2 * at))
    if not trial.same(counted, trial.expected[0]):
        return False
    if not torch.equal(spread, counted):
        return True
    # It ignores them. That is right only if it has no positions: then two copies of a row agree.
    twice, lengths = trial.ids[:1].expand(2, -1), trial.lengths[:1].expand(2)
    layout = Layout.flat(trial.model, twice, tree_of(twice, lengths, False), None)
    first, second = trial.outputs(layout).chunk(2)
    return trial.same(first, second)


def _sees_its_prefix(trial: Trial) -> bool:
    """Whether a branch's results change with the token just before it."""
    other, before = trial.ids.clone(), _BRANCH.start - 1
    other[:2, before] = trial.flipped(other[:2, before])
    layouts = (_flat(trial, ids, _APART) for ids in (trial.ids, other))
    return not torch.equal(*(trial.outputs(x)[x.index[1, _BRANCH]] for x in layouts))


def own_numbering(trial: Trial) -> Numbering | None:
    """How the model numbers a row with padding inside it, if it is given no positions."""
    ids = trial.ids[1]
    left_padded, with_hole = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [0, 0, 1, 1, 0, 1, 1]]).bool()

    def attended_outputs(mask: Tensor, **positions: Tensor) -> Tensor:
        layout = with_inputs(trial.own(ids), attention_mask=mask[None].long(), **positions)
        return trial.outputs(layout)[mask]

    own = attended_outputs(with_hole)
    for numbering in Numbering:
        given = attended_outputs(with_hole, position_ids=numbering.positions(with_hole[None]))
        if trial.same(given, own):
            row, positions = ids[None, left_padded], numbering.positions(left_padded[None])
            tree = tree_of(row, left_padded.sum()[None], False)
            flat = Layout.flat(trial.model, row, tree, positions[:, left_padded])
            agrees = agree(trial.outputs(flat), attended_outputs(left_padded), trial.dtype)
            return numbering if agrees else None
    return None
