"""Log-probs and entropy from hidden states, without ever holding all the logits.

`_choose` decides how a call is computed. `_tiles`, `_named_rows` or `_at_once` computes it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import result_dtype, switch
from rlhf_ext._backend import has_values, serves
from rlhf_ext._errors import ArgumentTypeError, ArgumentValueError
from rlhf_ext.ops import _at_once, _named_rows, _shards, _tiles
from rlhf_ext.ops._autograd import apply, plain_gradients, save
from rlhf_ext.ops._centring import centred, narrows
from rlhf_ext.ops._layer import FLAT_LAYER, Layer, Method, layer_from
from rlhf_ext.ops._plain_softmax import plain_logits, plain_token_logprobs
from rlhf_ext.ops._products import product_dtype
from rlhf_ext.ops._shards import check_shard, is_dtensor
from rlhf_ext.ops._targets import Targets, check_positions, check_softmax, check_targets, flattened
from rlhf_ext.ops._vocabulary import empty_results


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    support: Tensor | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    float32_logits: bool = False,
    allow_sync: bool = False,
) -> Tensor:
    """The log-probs of `tokens` from hidden states, without ever holding all the logits.

    It is `token_logprobs(hidden @ weight.T + bias, ...)`, a tile of logits at a time. `hidden`,
    `weight` and `bias` all get gradients. The product runs in the dtype of `hidden`, or in
    autocast's, and the gradients add up over the tiles in at least float32. Before a float32
    weight is cast to 16 bits its mean row is taken off, unless there is a `softcap`.

    Args:
        hidden: `[..., H]`, the input of the model's output layer.
        weight: `[V, H]`, as `nn.Linear` keeps it. Beside a replicated DTensor `hidden`, it may be
            a DTensor sharded by rows.
        bias: `[V]`.
        tokens, mask, temperature, scale, softcap, support: as in `token_logprobs`.
        process_group, vocab_start: likewise. `weight` and `bias` hold this rank's rows, and every
            rank gets the whole gradient of `hidden`.
        float32_logits: never round the logits to 16 bits, even if the operands have 16.
        allow_sync: on CUDA, wait for the device once in forward and once in backward, to leave
            masked positions and those with no gradient out of the products. The CPU always does.
    """
    softmax, sharding = check_softmax(temperature, scale, softcap), (process_group, vocab_start)
    given = (hidden, weight, bias, tokens, support, mask)
    return _run(serves, given, softmax, sharding, float32_logits, allow_sync, False)[0]


def linear_logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    support: Tensor | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    float32_logits: bool = False,
    allow_sync: bool = False,
) -> tuple[Tensor, Tensor]:
    """`linear_logprobs`, and from the same pass each position's entropy. Both have gradients."""
    softmax, sharding = check_softmax(temperature, scale, softcap), (process_group, vocab_start)
    given = (hidden, weight, bias, tokens, support, mask)
    return _run(serves, given, softmax, sharding, float32_logits, allow_sync, True)


def _run(
    serves: Callable[[Tensor], bool],
    given: tuple[Any, ...],
    softmax: tuple[float, float],
    sharding: tuple[Any, ...],
    float32_logits: bool,
    allow_sync: bool,
    with_entropy: bool,
) -> tuple[Tensor, Tensor]:
    if is_dtensor(given[0]) or is_dtensor(given[1]) or is_dtensor(given[2]):
        given, sharding = _local(given, sharding)
    layer = _check(given, softmax, sharding, float32_logits, allow_sync)
    hidden, weight, bias, tokens = given[:4]
    compiled = serves(hidden)
    if narrows(weight, layer.product):
        if layer.targets.support is not None and not with_entropy:
            # Only a few rows are read, so a cast would cost more than it saves.
            layer = layer._replace(product=torch.float32, logits=torch.float32)
        elif not layer.targets.steepness:
            layer = layer._replace(weight=centred(weight, layer.product, layer.shard, not compiled))
    trained = torch.is_grad_enabled() and (
        hidden.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    method = _choose(layer, trained, with_entropy) if compiled else None
    if method not in (None, Method.AT_ONCE):
        # Where the logits are kept, so is the cast weight.
        cast = layer.operands() if method == Method.KEEP_LOGITS else (layer.weight, bias)
        layer = Layer(hidden, cast[0], cast[1], flattened(layer.targets, hidden), *layer[4:])
    if method is None:
        results = _plain(layer, with_entropy)
    elif trained:
        results = apply(_Differentiable, *layer[:3], (layer[3:], method, with_entropy))
    else:
        results = _forward(layer, method)
    if method == Method.AT_ONCE and layer.weight is weight:
        return results[0], results[1]
    dtype = result_dtype(hidden, weight, bias)
    logprobs = results[0].view(tokens.shape).to(dtype)
    return logprobs, results[1].view(hidden.shape[:-1]).to(dtype) if with_entropy else logprobs


def _local(given: tuple[Any, ...], sharding: tuple[Any, ...]) -> tuple[tuple[Any, ...], ...]:
    """Turns DTensors into this rank's tensors, and the sharding that they imply."""
    hidden, weight, bias, *rest = given
    if not is_dtensor(hidden):
        raise ArgumentTypeError(
            "a DTensor weight or bias beside a plain hidden is a parameter that FSDP has sharded: "
            "call this op inside the sharded module's forward, where it is whole. For tensor "
            "parallelism, pass hidden as a replicated DTensor"
        )
    if not is_dtensor(weight):
        raise ArgumentTypeError("beside a DTensor hidden, weight must be a DTensor too")
    if bias is not None and getattr(bias, "placements", None) != weight.placements:
        raise ArgumentTypeError("beside a DTensor weight, bias must be a DTensor sharded alike")
    local = _shards.unsharded("weight", weight, 0, *sharding)
    hidden, bias = _shards.replicated("hidden", hidden), None if bias is None else bias.to_local()
    ids = map(_shards.replicated, ("tokens", "support", "mask"), rest)
    return (hidden, local[0], bias, *ids), local[1:]


def _check(
    given: tuple[Any, ...],
    softmax: tuple[float, float],
    sharding: tuple[Any, ...],
    float32_logits: bool,
    allow_sync: bool,
) -> Layer:
    hidden, weight, bias, tokens, support, mask = given
    batch = check_positions("hidden", hidden, mask)
    targets = check_targets(batch, tokens, support, mask, softmax)
    shape, width = batch.beside("weight", weight).shape, batch.shape[-1]
    if len(shape) != 2 or shape[0] == 0 or shape[1] != width:
        raise ArgumentValueError(
            f"weight must have shape [vocabulary, {width}] to go with hidden, got {list(shape)}"
        )
    if bias is not None and batch.beside("bias", bias).shape != shape[:1]:
        raise ArgumentValueError(f"bias must have shape [{shape[0]}], got {list(bias.shape)}")
    shard = check_shard(sharding[0], sharding[1], shape[0])

    product = product_dtype(hidden)
    widened = switch("float32_logits", float32_logits) and product.itemsize < 4
    may_wait = switch("allow_sync", allow_sync) or _backend.on_host(hidden)
    logits = torch.float32 if widened else product
    several = tokens.dim() == len(batch.shape)
    return Layer(hidden, weight, bias, targets, shard, several, product, logits, may_wait)


def _choose(layer: Layer, trained: bool, with_entropy: bool) -> Method:
    """The method with the fewest products among those that fit in memory."""
    if layer.targets.support is not None and not with_entropy:
        return Method.NAMED_ROWS
    hidden, weight, bias = layer[:3]
    size, width = weight.shape
    # The logits and their gradient must fit together.
    fitting = _tiles.HELD_BYTES // (2 * size * layer.logits.itemsize)
    count, eager = hidden.numel() // width, has_values(hidden)
    if eager and count <= fitting and _is_simple(layer, count, trained):
        return Method.AT_ONCE
    if not trained:
        return Method.RECOMPUTE
    frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    # Slopes give no gradient of the entropy, and forward cannot know whether one will be wanted.
    frozen = frozen and not with_entropy and not layer.several
    # Nor does it know the loss scale, without which small slopes underflow in float16.
    frozen = frozen and torch.float16 not in (layer.product, hidden.dtype)
    if eager:
        # They must be one chunk too, also for a rank that chooses another method.
        fitting = min(fitting, _tiles.chunk_rows(layer, frozen and layer.shard is not None))
        mask = layer.targets.mask
        if count > fitting and mask is not None and _backend.on_host(mask) and _tiles.drops(layer):
            count = int(mask.bool().count_nonzero())
        if count <= fitting:
            return Method.KEEP_LOGITS
    return Method.KEEP_SLOPES if frozen else Method.RECOMPUTE


def _is_simple(layer: Layer, count: int, trained: bool) -> bool:
    """Whether a call has nothing to drop, cast, split or merge."""
    hidden, weight, bias, targets = layer[:4]
    dtype = layer.logits
    return (
        layer.shard is None
        and targets.support is None
        and hidden.dtype == weight.dtype == layer.product == dtype
        and (bias is None or bias.dtype == dtype)
        and not ((trained or targets.mask is not None) and _tiles.drops(layer))
        and not _tiles.is_unaligned(layer, count)
    )


def _plain(layer: Layer, with_entropy: bool) -> tuple[Tensor, Tensor]:
    hidden, targets = layer.hidden, layer.targets
    if targets.tokens.dim() - layer.several != hidden.dim() - 1:  # The targets are flattened.
        hidden = hidden.reshape(-1, hidden.shape[-1])
    dtypes = layer.product, layer.logits
    logits = plain_logits(hidden, *layer[1:3], targets.mask, layer.shard, dtypes)
    return plain_token_logprobs(logits, targets, layer.shard, with_entropy)


def _forward(layer: Layer, method: Method) -> Any:
    """Returns the log-probs, the entropy, and three tensors for `_backward`."""
    if method == Method.AT_ONCE:
        return _at_once.forward(layer)
    if not has_values(layer.hidden):
        return _backend.ops.linear_logprobs(*layer.flat(), int(method))
    return _compute(layer, method)


def _compute(layer: Layer, method: Method) -> tuple[Tensor, ...]:
    if method == Method.NAMED_ROWS:
        return *_named_rows.forward(layer), layer.hidden.new_empty(0)
    return _tiles.forward(layer, method)


def _backward(
    layer: Layer,
    method: Method,
    saved: Tensor,
    picked: Tensor,
    kept: Tensor,
    of_logprobs: Tensor | None,
    of_entropy: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Those of the gradients of hidden, weight and bias that are wanted."""
    gradients: Sequence[Tensor | None]
    if layer.targets.support is not None and of_entropy is None:
        gradients = _named_rows.backward(layer, (saved, picked), of_logprobs, wanted)
    elif method == Method.KEEP_SLOPES and of_logprobs is not None:
        gradients = _tiles.scaled_slopes(layer, kept, of_logprobs), None, None
    else:
        logits = kept if method == Method.KEEP_LOGITS else None
        upstream = of_logprobs, of_entropy
        gradients = _tiles.backward(layer, (saved, picked), logits, upstream, wanted)
    if layer.shard is not None and gradients[0] is not None:
        dist.all_reduce(gradients[0], group=layer.shard.group)
    # Detached, as autograd will not add to a view in place: with tied embeddings, that would cost
    # a third tensor of the weight's size.
    pairs: Iterator[tuple[Tensor | None, Any]] = zip(gradients, layer[:3], strict=True)
    return [g.view(x.shape).to(x.dtype).detach() for g, x in pairs if g is not None]


class _Differentiable(torch.autograd.Function):
    """Log-probs and entropy, with their hand-written backward."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor]:
        (targets, *ctx.options), ctx.method, ctx.with_entropy = call
        logprobs, entropy, *saved = _forward(Layer(hidden, weight, bias, *call[0]), ctx.method)
        save(ctx, (hidden, weight, bias, targets.tokens, targets.support, targets.mask, *saved))
        ctx.softmax = targets.scale, targets.steepness
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, tokens, support, mask, *saved = ctx.saved_tensors
        rest: Any = Targets(tokens, support, mask, *ctx.softmax), *ctx.options
        layer, wanted = Layer(hidden, weight, bias, *rest), ctx.needs_input_grad[:3]
        upstream = upstream[0], upstream[1] if ctx.with_entropy else None
        if upstream[0] is None and upstream[1] is None:
            return None, None, None, None
        if torch.is_grad_enabled():

            def plain(*inputs: Any) -> tuple[Tensor, Tensor]:
                return _plain(Layer(*inputs, *rest), upstream[1] is not None)

            return *plain_gradients(plain, layer[:3], upstream), None
        arguments: tuple[Any, ...] = (int(ctx.method), *saved, *upstream, list(wanted))
        if ctx.method == Method.AT_ONCE:
            found = iter(_at_once.backward(layer, saved[:2], saved[2], upstream, wanted))
        elif not has_values(hidden):
            found = iter(_backend.ops.linear_logprobs_backward(*layer.flat(), *arguments))
        else:
            found = iter(_backward(layer, *arguments))
        return *(next(found) if flag else None for flag in wanted), None


# The loops are opaque ops to torch.compile, as their length is not known when it traces.
_backend.define(
    f"linear_logprobs({FLAT_LAYER}, int method) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    torch.no_grad()(lambda *arguments: _compute(*layer_from(arguments))),
)
_backend.define(
    f"linear_logprobs_backward({FLAT_LAYER}, int method, Tensor saved, Tensor picked, Tensor kept, "
    "Tensor? of_logprobs, Tensor? of_entropy, bool[] wanted) -> Tensor[]",
    torch.no_grad()(lambda *arguments: _backward(*layer_from(arguments))),
)


@_backend.fake("linear_logprobs")
def _(*arguments: Any) -> tuple[Tensor, ...]:
    layer, method = layer_from(arguments)
    count, width = layer.targets.tokens.shape[0], layer.hidden.shape[-1]
    like = layer.hidden.new_empty((count, 0), dtype=layer.logits)
    kept = layer.hidden.new_empty((count, width) if method == Method.KEEP_SLOPES else 0)
    return *empty_results(like, *layer.targets), kept


@_backend.fake("linear_logprobs_backward")
def _(*arguments: Any) -> list[Tensor]:
    pairs = zip(arguments[:3], arguments[-1], strict=True)
    return [x.new_empty(x.shape) for x, wanted in pairs if wanted]
