"""Draws the responses of one call: readies the model, and picks its cache and its batch's size."""

import contextlib
import dataclasses
import os
import pathlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import ops
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.hf._batch import Batch, upload
from rlhf_ext.hf._config import context_of, media_tokens, window_of
from rlhf_ext.hf._model import Model, is_sharded, uncached_autocast
from rlhf_ext.hf._outputs import token_outputs
from rlhf_ext.hf._path import Path, Rows
from rlhf_ext.hf._probe import evaluating, path_of_lm
from rlhf_ext.hf._sharding import gathered, gathers_at_each_pass
from rlhf_ext.hf.sampling._linears import decoding_linears
from rlhf_ext.hf.sampling._own import Shortcuts, sample_own
from rlhf_ext.hf.sampling._prompts import Prompts
from rlhf_ext.hf.sampling._responses import Drawn, Responses, ValueHead
from rlhf_ext.hf.sampling._runner import Runner
from rlhf_ext.hf.sampling._shared import prefill_batches, prompt_nodes, sample_shared
from rlhf_ext.hf.sampling._stopping import StopRule
from rlhf_ext.hf.sampling._trial import Decoding, caches_past_window, decoding_of
from rlhf_ext.hf.sampling._turns import Turns

_BYTES_A_LOGIT = 12  # In float32, with the copies that a scale and a cap make.

_STATE_TOKENS = 256  # A recurrent layer's state takes at most as much as this many tokens' keys.
_CONTAINERS_LIMIT = pathlib.Path("/sys/fs/cgroup/memory.max")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """What to draw. The fields are `hf.sample`'s arguments, once checked."""

    max_new_tokens: int
    rule: StopRule
    num_samples: int = 1
    temperature: float = 1.0
    filters: dict[str, Any] = dataclasses.field(default_factory=dict)
    seeds: Sequence[str] | None = None
    max_rows: int | None = None
    value_head: ValueHead | None = None  # Takes the output layer's inputs.
    turns: Turns | None = None  # Answers each reply. Its tokens count towards `max_new_tokens`.


@torch.inference_mode(False)  # FSDP cannot gather in that mode.
@torch.no_grad()
def draw(model: Model, batch: Batch, request: Request) -> Drawn:
    """Draws responses to the attended tokens of each row of `batch`."""
    options = {"temperature": request.temperature or 1.0, **request.filters}
    # On no positions, the op checks its options before the model runs.
    ops.sample_tokens(torch.empty(0, 1), torch.empty(0), **options)
    model = model.local()
    prompts, limits = _checked_prompts(model, batch, request)
    uniforms = _uniforms(request, len(limits), max(limits.tolist(), default=0), model.device)
    options |= {} if request.temperature else {"top_k": 1}
    responses = Responses(
        limits, uniforms, options, request.rule, request.value_head, request.turns
    )

    with ready(model):
        if any(map(is_sharded, model.module.parameters())):
            raise ArgumentValueError(
                "model must not be tensor-parallel: each rank draws its own tokens"
            )
        path = path_of_lm(model)
        decoding = decoding_of(model, path)
        run = Runner(model, path, gathers_at_each_pass(model))
        linears = contextlib.nullcontext() if run.in_step else decoding_linears(model)
        with run.until_all_ranks_end(), linears:
            if prompts:
                _fill(responses, prompts, run, decoding, request.max_rows)
        drawn = responses.finished()
        if not request.temperature:  # Of ids that tie, the first is certain.
            drawn = drawn._replace(sampler_logprobs=0 * drawn.sampler_logprobs.abs())
        return _rescored(model, path, prompts, drawn, options["temperature"])


def why_not_sampled(model: Model, longest: int) -> str | None:
    """The reason, if there is one, to leave rows of that length to the model's own `generate`."""
    if longest > (context_of(model.core) or longest):
        return "a row may pass the end of the model's context"
    if gathers_at_each_pass(model):
        return "the weights are sharded by FSDP1 or ZeRO-3"
    sharded = sum(x.numel() * x.element_size() for x in model.module.parameters() if is_sharded(x))
    if sharded and sharded > _free_bytes(model.device) / 2:
        return "the sharded weights would not fit on one device beside the cache"
    return None


def _checked_prompts(model: Model, batch: Batch, request: Request) -> tuple[Prompts | None, Tensor]:
    """The distinct prompts, if there are any, and the most tokens of each row's response."""
    batch.check_below(model.vocabulary)
    batch.check_text_only(media_tokens(model.core.config))
    lengths, context = batch.attended.sum(1), context_of(model.core) or 2**31
    for row in ((lengths == 0) | (lengths >= context)).nonzero()[:1, 0].tolist():
        raise ArgumentValueError(
            f"input_ids must have from 1 to {context - 1} attended tokens in each row, to leave "
            f"room in the model's context, but row {row} has {int(lengths[row])}"
        )
    limits = (context - lengths).clamp(max=request.max_new_tokens)
    prompts = Prompts.of(batch.attended_ids, request.num_samples) if len(lengths) else None
    return prompts, limits.repeat_interleave(request.num_samples)


def _uniforms(request: Request, rows: int, width: int, device: torch.device) -> Tensor:
    dtype = torch.float32 if device.type == "mps" else torch.float64
    if not request.temperature or not rows:
        return torch.zeros(rows, width, dtype=dtype, device=device)
    if request.seeds is None:
        return torch.rand(rows, width, dtype=dtype, device=device)
    uniforms = torch.empty(rows, width, dtype=dtype)
    for row, stream in zip(uniforms, map(random.Random, request.seeds), strict=True):
        row.copy_(torch.tensor([stream.random() for _ in range(width)], dtype=dtype))
    return upload(uniforms.clamp(max=1 - torch.finfo(dtype).eps / 2), device)


@contextlib.contextmanager
def ready(model: Model) -> Iterator[None]:
    """Inside the block the model is whole and in eval mode, and keeps nothing for a gradient."""
    with (
        torch.no_grad(),
        uncached_autocast(model),
        gathered(model.module),
        evaluating(model),
        model.conditions(),
    ):
        yield


def _fill(
    responses: Responses, prompts: Prompts, run: Runner, decoding: Decoding, max_rows: int | None
) -> None:
    """Runs the loop of the fastest cache that is right for rows of these lengths."""
    path = run.path
    longest = int((prompts.lengths[prompts.of_row] + responses.host_limits).max())
    is_shared = not decoding.reason and longest <= min(path.longest, path.most_nodes)
    places = min(
        max_rows or _rows_that_fit(run, decoding, prompts, responses, is_shared), responses.spare
    )
    if is_shared:
        return sample_shared(run, decoding.reaches, prompts, responses, places)
    places = 1 if path.rows is Rows.ALONE else places
    widest = int(prompts.lengths.max() + responses.host_limits.max())
    sample_own(run, _shortcuts(run, decoding, longest, widest), prompts, responses, places)
    # A state cannot stand still for one row of a batch, so each turn reads its history again.
    while responses.paused:
        if resumed := responses.resume():
            tokens = responses.tokens.cpu()
            histories = prompts.continued(
                {row: tokens[row, : x.stop] for row, x in resumed.items()}
            )
            room = max(int(responses.host_limits[row]) - x.stop for row, x in resumed.items())
            shortcuts = _shortcuts(run, decoding, longest, int(histories.lengths.max()) + room)
            sample_own(run, shortcuts, histories, responses, places)


def _shortcuts(run: Runner, decoding: Decoding, longest: int, widest: int) -> Shortcuts:
    """The shortcuts of the model's own cache that are right for rows of up to `longest` tokens.

    The padded batch may grow to `widest`, past any row, and past some widths its length counts.
    """
    path, shortcuts = run.path, decoding.shortcuts
    if widest > min(path.longest, path.most_nodes, context_of(run.model.core) or widest):
        shortcuts = dataclasses.replace(shortcuts, takes_padding=False)
    window = window_of(run.model.config) or longest
    if shortcuts.has_cache and longest > window and not caches_past_window(run, shortcuts):
        shortcuts = dataclasses.replace(shortcuts, has_cache=False)
    return shortcuts


def _rows_that_fit(
    run: Runner, decoding: Decoding, prompts: Prompts, responses: Responses, is_shared: bool
) -> int:
    """All rows, or the first of their half, quarter and so on whose cache fits in memory."""
    model, config = run.model, run.model.config
    # The model's own cache is copied as it grows.
    layers = getattr(config, "num_hidden_layers", 1)
    token_bytes = (
        decoding.token_bytes or 4 * layers * (run.path.width or 1) * model.core.dtype.itemsize
    )
    tail, room, places = (
        int(responses.host_limits.max()),
        _free_bytes(model.device),
        responses.spare,
    )
    while places > 1:
        nodes = places * (int(prompts.lengths.max()) + _STATE_TOKENS)
        if is_shared:
            batches = prefill_batches(prompts, places, run.path.most_nodes)
            nodes = prompt_nodes(prompts, batches, places)
        logit_bytes = places * model.vocabulary * _BYTES_A_LOGIT
        if (nodes + places * tail) * token_bytes + logit_bytes <= room:
            break
        places = (places + 1) // 2
    return places


def _free_bytes(device: torch.device) -> float:
    """How much the cache may take. The rest is for activations, and for whatever else runs."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return 0.7 * (torch.cuda.mem_get_info(device)[0] + unused)
    # Not what is free at the moment, which would make the batches and their rounding vary.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # There may be no such file, or no limit in it.
        memory = min(memory, int(_CONTAINERS_LIMIT.read_text()))
    return memory / 4


def _rescored(
    model: Model, path: Path, prompts: Prompts | None, drawn: Drawn, temperature: float
) -> Drawn:
    """Gives `logprobs` from a pass over whole rows, for a model whose results that may change."""
    ids, attended = drawn.tokens.cpu(), drawn.attended.cpu()
    start = prompts.ids[prompts.of_row] if prompts else ids
    longest = max(((start >= 0).sum(1) + attended.sum(1)).tolist(), default=0)
    is_needed = path.rows in (Rows.WHOLE, Rows.ALONE) or longest > path.longest
    if not (model.most_over_ranks(is_needed) if gathers_at_each_pass(model) else is_needed):
        return drawn

    seen = torch.cat([start >= 0, attended], 1)
    scored = torch.cat([torch.zeros_like(start).bool(), drawn.mask.cpu()], 1)
    batch = Batch(torch.cat([start, ids], 1), seen, scored)
    logprobs = token_outputs(model, batch, temperature, for_trainer=True).logprobs
    return drawn._replace(
        logprobs=batch.spread(logprobs.float(), start.shape[1]).to(drawn.logprobs)
    )
