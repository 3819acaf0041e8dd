"""The probe's tests of how a model can be sampled from: on our cache, on its own, or on none."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext import ops
from rlhf_ext.hf._attention import TreeMask, causal_only
from rlhf_ext.hf._batch import upload
from rlhf_ext.hf._config import context_of, window_of
from rlhf_ext.hf._gathering import NotSharedError
from rlhf_ext.hf._model import Model
from rlhf_ext.hf._path import Path, Rows
from rlhf_ext.hf._probe import evaluating, remembered, undisturbed
from rlhf_ext.hf._rounding import agree
from rlhf_ext.hf._rows_trial import with_inputs
from rlhf_ext.hf._trial import REFUSALS, SHARED, Trial
from rlhf_ext.hf.sampling._own import OwnCache, Shortcuts, left_padded
from rlhf_ext.hf.sampling._pool import Reach, softmax_options
from rlhf_ext.hf.sampling._prompts import Prompts
from rlhf_ext.hf.sampling._runner import Runner
from rlhf_ext.hf.sampling._shared import SharedCache

_KEYS = 7  # That a layer's attention is tried on.
_FAR = 100_000  # A position past any window that a mask does not declare.


@dataclasses.dataclass(frozen=True)
class Decoding:
    """What the probe found about sampling from a model."""

    reason: str = ""  # Why our cache is not used. If there is none, it is.
    reaches: tuple[Reach, ...] = ()
    token_bytes: int = 0  # Of one token's keys and values in our cache.
    # For the calls that our cache cannot take.
    shortcuts: Shortcuts = dataclasses.field(default_factory=Shortcuts)

    def described(self) -> str:
        if not self.reason:
            return "Sampling keeps each prefix once"
        cache = "the model's own cache" if self.shortcuts.has_cache else "no cache"
        return f"Sampling uses {cache}, as {self.reason}"


def decoding_of(model: Model, path: Path) -> Decoding:
    """How to sample from a model that is in eval mode, and that takes `path`."""

    def probe() -> Decoding:
        with undisturbed(model) as state, evaluating(model):
            trial, run = Trial(model, state), Runner(model, path)
            try:
                decoding = Decoding("", *_on_our_cache(trial, run))
            except torch.OutOfMemoryError:
                raise
            except NotSharedError as error:
                decoding = Decoding(str(error))
            except REFUSALS:
                decoding = Decoding("it cannot read one token without a cache")
            if decoding.reason or min(path.longest, path.most_nodes) < math.inf:
                decoding = dataclasses.replace(decoding, shortcuts=_shortcuts(trial, run))
            trial.alone(0)  # A whole pass resets FSDP after one that raised.
            return decoding

    return remembered(model, ("decoding", path), probe)


def caches_past_window(run: Runner, shortcuts: Shortcuts) -> bool:
    """Tests the model's cache on a row past its window. Moshi has a window only with a cache."""

    def probe() -> bool:
        length = min(2 * (window_of(model.config) or 0) + 2, context_of(model.core) or 2**31)
        ids = 1 + torch.arange(length, device=model.device)[None] * 2 // length
        with undisturbed(model):
            plain = OwnCache(run, Shortcuts(), ids, torch.ones_like(ids)).predict()
            cache = OwnCache(run, shortcuts, ids[:, :-1], torch.ones_like(ids[:, 1:]))
            cache.predict()
            cache.append(ids[:, -1], torch.ones_like(ids[:, -1]))
            dtype = None if plain.hidden is None else ops.product_dtype(plain.hidden)
            return agree(cache.predict().logits, plain.logits, dtype)

    model = run.model
    return remembered(model, ("past its window", run.path), probe)


def _same_distributions(trial: Trial, found: Tensor, expected: Tensor) -> bool:
    """Whether logits agree. A fused head's may be off by a constant for each position."""
    allowed = expected > -1e18
    offset = (expected - found).where(allowed, 0).sum(-1, keepdim=True) / allowed.sum(-1, True)
    alike = [agree(*pair, trial.dtype) for pair in zip(found + offset, expected, strict=True)]
    # In 16 bits, rounding may send a token to another expert.
    may_differ = len(alike) // 2 if trial.rounds_by_content and trial.dtype.itemsize < 4 else 0
    return alike.count(False) <= may_differ


def _shortcuts(trial: Trial, run: Runner) -> Shortcuts:
    """Tests, one after the other, the shortcuts of sampling on the model's own cache."""

    def holds(test: Callable[..., bool], *arguments: Any) -> bool:
        try:
            return test(trial, *arguments)
        except torch.OutOfMemoryError:
            raise
        except REFUSALS:
            return False

    if not holds(_counts_from_0):  # RoBERTa counts by the ids, which its cache does not keep.
        return Shortcuts()
    found = Shortcuts(takes_positions=True)

    def tried(**changes: bool) -> Shortcuts:
        changed = dataclasses.replace(found, **changes)
        return changed if holds(_continues_rows, run, changed) else found

    found = tried(takes_padding=True) if holds(_ignores_padding) else found
    found = tried(has_cache=True)
    found = found if found.has_cache else tried(has_cache=True, mask_covers_cache=False)
    return tried(reorders_cache=True) if found.has_cache else found


def _counts_from_0(trial: Trial) -> bool:
    row = trial.ids[0, : trial.lengths[0]]
    counted = with_inputs(trial.own(row), position_ids=torch.arange(len(row))[None])
    return trial.same(trial.outputs(counted), trial.expected[0])


def _ignores_padding(trial: Trial) -> bool:
    """Whether padding on the left changes nothing, as far as 16 bits' rounding could hide it."""
    if trial.model.foreign:
        return False  # The user's code may go by the column.
    row, mask = trial.ids[1], torch.tensor([[0, 0, 1, 1, 1, 1, 1]])

    def outputs(ids: Tensor, step: int) -> Tensor:
        given = {"position_ids": step * (mask.cumsum(1) - 1).clamp(min=0)}
        return trial.outputs(with_inputs(trial.own(ids), attention_mask=mask, **given))[2:]

    usual = outputs(row, 1)
    if not trial.same(outputs(row.where(mask[0] == 1, trial.flipped(row)), 1), usual, True):
        return False
    has_table = any("position" in name for name, _ in trial.model.backbone.named_modules())
    return not (has_table and torch.equal(outputs(row, 2), usual))


def _continues_rows(trial: Trial, run: Runner, shortcuts: Shortcuts) -> bool:
    """Whether two rows, continued by two tokens under these shortcuts, get their own logits."""
    device, chosen = trial.model.device, [1, 2] if shortcuts.takes_padding else [3, 2]
    ids, seen = (upload(x, device) for x in left_padded(trial.ids[chosen], trial.lengths[chosen]))
    cache = OwnCache(run, shortcuts, ids[:, :-2], seen[:, :-2])
    cache.predict()
    if shortcuts.has_cache and not cache.holds_a_cache:
        return False
    if shortcuts.reorders_cache:
        cache.keep(order := ids.new_tensor([1, 1, 0]))
        ids, chosen = ids[order], [chosen[1], *chosen[::-1]]
    for column in (-2, -1):
        cache.append(ids[:, column], torch.ones_like(ids[:, column]))
        logits = cache.predict().logits
    return _same_distributions(trial, logits, torch.stack([trial.expected[r][-1] for r in chosen]))


def _on_our_cache(trial: Trial, run: Runner) -> tuple[tuple[Reach, ...], int]:
    """The reach of each of the model's masks, and a token's bytes. Raises if our cache fails."""
    model = trial.model
    if run.path.rows is not Rows.SHARED:
        raise NotSharedError(run.path.reason)
    if run.path.is_recurrent:
        raise NotSharedError("some of its layers have a state")
    if model.attention not in ("sdpa", "eager") and not model.has_flash_attention:
        raise NotSharedError(f"its attention is {model.attention}")
    inspector = _Inspector(model)
    trial.outputs(dataclasses.replace(trial.own(trial.ids[0, :SHARED]), maker=inspector))

    # Two prompts that begin alike, each continued by two rows.
    prompts = Prompts.of(trial.ids[:, : SHARED + 1], 1)
    cache = SharedCache(run, inspector.reaches, prompts, (SHARED + 2, 4, 1))
    first = cache.prefill(range(2), []).logits
    seats = upload(cache.seats(prompts.of_row.tolist(), range(4), 4), model.device)
    tokens = upload(trial.ids[:, SHARED + 1], model.device)
    second = cache.decode(seats, tokens, torch.ones_like(tokens)).logits
    after_prompts = torch.stack([x[SHARED] for x in trial.expected[::2]])
    after_tokens = torch.stack([x[SHARED + 1] for x in trial.expected])
    if not (
        _same_distributions(trial, first, after_prompts)
        and _same_distributions(trial, second, after_tokens)
    ):
        raise NotSharedError("its results differ when it reads one token at a time")
    return tuple(inspector.reaches), sum(x[:, 0].nbytes for pair in cache.pool.layers for x in pair)


class _Inspector:
    """A `MaskMaker` that reads each mask's rule, and tests each layer's attention against ours."""

    def __init__(self, model: Model) -> None:
        self._model, self.reaches = model, list[Reach]()

    def __call__(self, usual: Callable[..., Any], **options: Any) -> TreeMask:
        size, rule = options.get("local_size"), options["mask_function"]
        edges = torch.tensor([0, size or 2, 2 * (size or 2), _FAR], device=self._model.device)
        at = torch.cat([(edges - 1).clamp(min=0), edges, edges + 1])
        first_row = at.new_zeros(1, 1)
        allowed = rule(first_row, first_row, at[:, None], at[None])
        for reach in (Reach(size), Reach(size, is_chunk=True)):
            firsts = reach.firsts(at)
            ours = (at <= at[:, None]) & (at >= (0 if firsts is None else firsts[:, None]))
            if torch.equal(allowed, ours):
                self.reaches.append(reach)
                return TreeMask(self, [causal_only(usual, **options), reach])
        raise NotSharedError("its mask is neither a window nor a chunk")

    def attend(
        self,
        usual: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: TreeMask,
        **options: Any,
    ) -> Any:
        mask, reach = attention_mask.masks
        if max(key.shape[-1], value.shape[-1]) > ops.WIDEST_HEAD:
            raise NotSharedError(f"its heads are wider than {ops.WIDEST_HEAD}")
        window = None if reach.is_chunk else reach.size
        if self._model.has_flash_attention and options.get("sliding_window") != window:
            raise NotSharedError("its attention has another window than its mask")
        if not self._computes_as_ours(usual, module, (query, key, value), options):
            raise NotSharedError("its attention is not a softmax, with at most a cap and sinks")
        mask = mask.to(query.device) if isinstance(mask, Tensor) else mask
        return usual(module, query, key, value, mask, **options)

    def _computes_as_ours(
        self, usual: Callable[..., Any], module: nn.Module, like: Any, options: dict[str, Any]
    ) -> bool:
        """Compares the two on one query and random keys, in float32 whatever the model's dtype."""
        softmax, device = softmax_options(like[0], options), like[0].device
        dtype = ops.product_dtype(like[2]) if self._model.has_flash_attention else torch.float32
        generator = torch.Generator().manual_seed(0)
        query, key, value = (
            torch.randn(1, x.shape[1], length, x.shape[3], generator=generator).to(device, dtype)
            for x, length in zip(like, (1, _KEYS, _KEYS), strict=True)
        )
        options = {name: x for name, x in options.items() if name != "position_ids"}
        extents = torch.tensor([[0, 0, 0, _KEYS]], dtype=torch.int32, device=device)

        def agrees_at(spread: float) -> bool:
            scaled = query * (spread / softmax["scale"] / query.shape[-1] ** 0.5)
            with torch.autocast(device.type, enabled=False):
                theirs = usual(module, scaled, key, value, None, **options)[0]
            given = scaled[:, :, 0], key[0], value[0], extents[:, :1], extents, _KEYS
            return agree(ops.decode_attention(*given, **softmax), theirs[:, 0])

        # Only logits far past a cap show whether the model's attention applies it.
        return agrees_at(3) and (not softmax["softcap"] or agrees_at(100 * softmax["softcap"]))
