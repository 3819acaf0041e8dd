"""Log-probs and entropy from hidden states, without ever holding all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import INDEX, result_dtype
from rlhf_ext._backend import serves
from rlhf_ext._errors import ArgumentValueError
from rlhf_ext.ops import _chunks
from rlhf_ext.ops._autograd import apply, plain_gradients, save, saveable
from rlhf_ext.ops._plain_softmax import plain_linear_logprobs
from rlhf_ext.ops._vocabulary import check_positions, check_temperature, fake_results, run_on_logits

_WORTH_A_NODE = 1 << 20  # A weight with more elements costs more to copy than an autograd node.


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """The log-probs of `tokens` from hidden states, without ever holding all the logits.

    It is `token_logprobs(hidden @ weight.T + bias, ...)`, a chunk of positions at a time.
    `hidden`, `weight` and `bias` all get gradients. The product runs in the dtype of `hidden`, or
    in autocast's, and the weight's gradient adds up over the chunks in at least float32.

    Args:
        hidden: `[..., H]`, the input of the model's output layer.
        weight: `[V, H]`, as `nn.Linear` keeps it.
        bias: `[V]`.
        tokens, mask, temperature: as in `token_logprobs`.
    """
    return _linear_logprobs(serves, hidden, weight, tokens, mask, bias, temperature, False)[0]


def linear_logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`linear_logprobs`, and from the same pass each position's entropy. Both have gradients."""
    return _linear_logprobs(serves, hidden, weight, tokens, mask, bias, temperature, True)


def _linear_logprobs(
    serves: Callable[[Tensor], bool],
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    temperature: float,
    entropy: bool,
) -> tuple[Tensor, Tensor]:
    rest = (tokens, mask, *_check(hidden, weight, tokens, mask, bias, temperature))
    if not serves(hidden):
        return plain_linear_logprobs(hidden, weight, bias, *rest, entropy)
    trained = torch.is_grad_enabled() and (
        hidden.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    if not torch.compiler.is_compiling() and (
        results := _at_once(hidden, weight, bias, *rest, trained)
    ):
        return results
    if trained:
        return apply(_Differentiable, hidden, weight, bias, rest)
    return _backend.ops.linear_logprobs(hidden, weight, bias, *rest)[:2]


def _check(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    temperature: float,
) -> tuple[float, torch.dtype]:
    """Checks the arguments. Returns the temperature, and the dtype of the product."""
    batch = check_positions("hidden", hidden, mask)
    batch.per_row("tokens", tokens, INDEX, "position")
    shape, width = batch.beside("weight", weight).shape, batch.shape[-1]
    if len(shape) != 2 or shape[0] == 0 or shape[1] != width:
        raise ArgumentValueError(
            f"weight must have shape [vocabulary, {width}] to go with hidden, got {list(shape)}"
        )
    if bias is not None and batch.beside("bias", bias).shape != shape[:1]:
        raise ArgumentValueError(f"bias must have shape [{shape[0]}], got {list(bias.shape)}")
    kind, dtype = "cpu" if hidden.is_cpu else batch.device.type, hidden.dtype
    # As in F.linear, autocast leaves float64 alone.
    if kind != "meta" and torch.is_autocast_enabled(kind) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
    return check_temperature(temperature), dtype


def _at_once(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    mask: Tensor | None,
    temperature: float,
    product: torch.dtype,
    trained: bool,
) -> tuple[Tensor, Tensor] | None:
    """Computes all the logits in one product, if they and their gradient fit in a chunk."""
    count, drop = tokens.numel(), mask is not None and _chunks.drops(mask, weight)
    if mask is not None and (drop or (trained and _backend.on_host(mask))):
        kept = mask.bool().count_nonzero().item()
        if kept == count:
            mask, drop = None, False
        elif drop:
            count = int(kept)
    if 2 * count * weight.shape[0] * product.itemsize > _chunks.CHUNK_BYTES:
        return None

    given = (hidden, weight, bias)
    if trained:
        hidden, weight = saveable(hidden), saveable(weight)
        if weight.requires_grad and weight.numel() > _WORTH_A_NODE:
            weight = apply(_OwnGradient, weight)
    if mask is not None and (drop or trained):
        # What a masked position holds would otherwise reach the weight's gradient.
        mask = saveable(mask.bool())
        hidden = hidden[mask] if drop else torch.where(mask.unsqueeze(-1), hidden, 0)
    mixed = not (
        hidden.dtype == weight.dtype == product and (bias is None or bias.dtype == product)
    )
    if mixed:
        hidden, weight = hidden.to(product), weight.to(product)
        bias = None if bias is None else bias.to(product)
    weight, bias, tokens = _chunks.aligned(weight, bias, tokens)
    logits = torch.nn.functional.linear(hidden.contiguous(), weight, bias)
    targets = (tokens[mask], None) if drop else (tokens, mask)
    results = run_on_logits("token_logprobs", logits, *targets, temperature)
    if drop:
        results = tuple(x.new_zeros(tokens.shape).masked_scatter(mask, x) for x in results)
    return tuple(x.to(result_dtype(*given)) for x in results) if mixed else results  # type: ignore[return-value]


class _OwnGradient(torch.autograd.Function):
    """Passes the weight through, and hands back its gradient as a tensor that is no view.

    `F.linear` gives a view, which autograd will not add to in place. With tied embeddings that
    costs a third tensor of the weight's size.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient if torch.is_grad_enabled() else gradient.detach()


class _Differentiable(torch.autograd.Function):
    """Autograd for the chunked loop. Its backward computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, rest: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor]:
        tokens, mask, *ctx.options = rest
        logprobs, entropy, saved = _backend.ops.linear_logprobs(hidden, weight, bias, *rest)
        save(ctx, (hidden, weight, bias, tokens, mask, saved))
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        *inputs, saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            plain: Any = plain_linear_logprobs
            rest = (*inputs[3:], *ctx.options, True)
            return *plain_gradients(lambda *xs: plain(*xs, *rest), inputs[:3], upstream), None
        wanted = ctx.needs_input_grad[:3]
        gradients = _backend.ops.linear_logprobs_backward(
            *inputs, *ctx.options, saved, *upstream, *wanted
        )
        return *(g if flag else None for g, flag in zip(gradients, wanted, strict=True)), None


# The loops are opaque ops to torch.compile, as their length is not known when it traces.
_INPUTS = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor tokens, Tensor? mask, float temperature, "
    "ScalarType product"
)
_backend.define(
    f"linear_logprobs({_INPUTS}) -> (Tensor, Tensor, Tensor)",
    _chunks.forward,
)
_backend.define(
    f"linear_logprobs_backward({_INPUTS}, Tensor saved, Tensor? of_logprobs, "
    "Tensor? of_entropy, bool for_hidden, bool for_weight, bool for_bias) "
    "-> (Tensor, Tensor, Tensor)",
    _chunks.backward,
)


@_backend.fake("linear_logprobs")
def _(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: object) -> tuple[Tensor, ...]:
    return fake_results(hidden, result_dtype(hidden, weight, bias), 2)


@_backend.fake("linear_logprobs_backward")
def _(*arguments: Any) -> tuple[Tensor, ...]:
    pairs = zip(arguments[:3], arguments[-3:], strict=True)
    return tuple(
        x.new_empty(x.shape) if wanted else arguments[0].new_empty(0) for x, wanted in pairs
    )
