"""Runs a call of the output layer: under autograd, under torch.compile, or in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._arguments import result_dtype
from rlhf_ext._backend import has_values
from rlhf_ext._torch_private import apply, process_group_named
from rlhf_ext.ops._autograd import plain_gradients, save
from rlhf_ext.ops.output_layer._call import Call
from rlhf_ext.ops.output_layer._centring import centred, narrows
from rlhf_ext.ops.output_layer._products import product_dtype
from rlhf_ext.ops.output_layer._ways import AtOnce, KeepGradient, KeepLogits, Recompute, choose
from rlhf_ext.ops.vocabulary import Gradients, Partial, Shard, select, shared, split

# The formulas and the ways, which reach the compiled graph's ops by their names.
_CLASSES: dict[str, Any] = {}


def register(*classes: type) -> None:
    """Lets formulas, or ways to their gradients, run under torch.compile."""
    _CLASSES.update({kind.__name__: kind for kind in classes})


register(Recompute, KeepGradient)


def run(call: Call, compiled: bool, way: Any = None) -> tuple[Tensor, ...]:
    """The formula's results at each position. By default the way is chosen for the call's size."""
    hidden, weight, bias = call.inputs()
    trained = torch.is_grad_enabled() and (
        hidden.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    if narrows(weight, call.product) and not call.formula.tanh_scale:
        call = call._replace(weight=centred(weight, call.product, call.shard, not compiled))
    if not compiled:
        return tuple(x.to(result_dtype(hidden, weight, bias)) for x in _plain(call, call.hidden))

    way = way or choose(call, trained)
    if way is KeepLogits:  # Where the logits are kept, so is the cast weight.
        cast_weight, cast_bias = call.operands()
        call = call._replace(weight=cast_weight, bias=cast_bias)
    if way is not AtOnce:
        call = call._replace(formula=call.formula.flattened(hidden))
    if trained:
        results = apply(_Differentiable, *call.inputs(), (call, way))
    else:
        results = _forward(call, way).results
    if way is AtOnce and call.weight is weight:
        return results
    positions, axes = hidden.shape[:-1], hidden.dim() - 1 if way is AtOnce else 1
    dtype = result_dtype(hidden, weight, bias)
    return tuple(x.view((*positions, *x.shape[axes:])).to(dtype) for x in results)


def _plain(call: Call, hidden: Tensor) -> tuple[Tensor, ...]:
    """The results from whole logits. `hidden` has the formula's axes of positions."""
    (weight, bias), wide = call.operands(), call.logits
    hidden = select(shared(hidden, call.shard), call.formula.mask).to(call.product)
    operands = (
        hidden.to(wide).contiguous(),
        weight.to(wide),
        bias if bias is None else bias.to(wide),
    )
    if product_dtype(operands[0]) == wide:
        return call.formula.plain(F.linear(*operands), call.shard)
    with torch.autocast(hidden.device.type, enabled=False):
        return call.formula.plain(F.linear(*operands), call.shard)


def _forward(call: Call, way: Any) -> Partial:
    if way is AtOnce or has_values(call.hidden):
        return way.forward(call)
    results, saved = _backend.ops.output_layer(*_packed(call, way))
    return Partial(tuple(results), tuple(saved))


def _backward(
    call: Call, way: Any, saved: Sequence[Tensor], grads: Gradients, wanted: Sequence[bool]
) -> list[Tensor]:
    """Those of the gradients of hidden, weight and bias that are wanted."""
    found = way.backward(call, saved, grads, wanted)
    if way is AtOnce:
        return [gradient for gradient in found if gradient is not None]
    if call.shard is not None and found[0] is not None:
        dist.all_reduce(found[0], group=call.shard.group)
    # Detached, as autograd will not add to a view in place: with tied embeddings, that would cost
    # a third tensor of the weight's size.
    pairs: Any = zip(found, call.inputs(), strict=True)
    return [g.view(x.shape).to(x.dtype).detach() for g, x in pairs if g is not None]


class _Differentiable(torch.autograd.Function):
    """A formula over the output layer, with its hand-written backward."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, rest: tuple[Call, Any]
    ) -> tuple[Tensor, ...]:
        call, ctx.way = rest
        ctx.options = call.shard, call.product, call.logits, call.may_wait
        results, saved = _forward(Call(hidden, weight, bias, call.formula, *ctx.options), ctx.way)
        tensors, ctx.numbers = split(call.formula)
        save(ctx, (hidden, weight, bias, *tensors, *saved))
        ctx.kind, ctx.tensors = type(call.formula), len(tensors)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, *rest = ctx.saved_tensors
        formula, saved = ctx.kind(*rest[: ctx.tensors], *ctx.numbers), rest[ctx.tensors :]
        call, way = Call(hidden, weight, bias, formula, *ctx.options), ctx.way
        if grads[0] is None and grads[-1] is None:
            return None, None, None, None
        if torch.is_grad_enabled():

            def plain(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
                rows = hidden if way is AtOnce else hidden.reshape(-1, hidden.shape[-1])
                return _plain(call._replace(weight=weight, bias=bias), rows)

            return *plain_gradients(plain, call.inputs(), grads), None
        wanted = list(ctx.needs_input_grad[:3])
        if way is AtOnce or has_values(hidden):
            found = iter(_backward(call, way, saved, grads, wanted))
        else:
            op = _backend.ops.output_layer_backward
            found = iter(op(saved, list(grads), wanted, *_packed(call, way)))
        return *(next(found) if flag else None for flag in wanted), None


# The loops are opaque ops to torch.compile, as their length is not known when it traces.
_PACKED = (
    "Tensor hidden, Tensor weight, Tensor? bias, str formula, Tensor?[] tensors, float[] numbers, "
    "str way, str? group, int start, ScalarType product, ScalarType logits, bool may_wait"
)


def _packed(call: Call, way: type) -> tuple[Any, ...]:
    tensors, numbers = split(call.formula)
    formula = type(call.formula).__name__, list(tensors), [float(x) for x in numbers]
    shard = (None, 0) if call.shard is None else (call.shard.group.group_name, call.shard.start)
    options = call.product, call.logits, call.may_wait
    return *call.inputs(), *formula, way.__name__, *shard, *options


def _unpacked(*packed: Any) -> tuple[Call, Any]:
    hidden, weight, bias, formula, tensors, numbers, way, group, start, *options = packed
    shard = None if group is None else Shard(process_group_named(group), start, len(weight))
    formula = _CLASSES[formula](*tensors, *numbers)
    return Call(hidden, weight, bias, formula, shard, *options), _CLASSES[way]


@_backend.define(f"output_layer({_PACKED}) -> (Tensor[], Tensor[])")
def _(*packed: Any) -> tuple[list[Tensor], list[Tensor]]:
    call, way = _unpacked(*packed)
    results, saved = way.forward(call)
    return list(results), list(saved)


@_backend.define(
    f"output_layer_backward(Tensor[] saved, Tensor?[] grads, bool[] wanted, {_PACKED}) -> Tensor[]"
)
def _(saved: list[Tensor], grads: Gradients, wanted: list[bool], *packed: Any) -> list[Tensor]:
    return _backward(*_unpacked(*packed), saved, grads, wanted)


@_backend.fake("output_layer")
def _(*packed: Any) -> tuple[list[Tensor], list[Tensor]]:
    call, way = _unpacked(*packed)
    hidden, width = call.hidden, call.hidden.shape[-1]
    count = hidden.shape[:-1].numel() if hidden.dim() == 1 else hidden.flatten(0, -2).shape[0]
    results, state = call.formula.empty(hidden.new_empty((count, 0), dtype=call.logits))
    return list(results), [hidden.new_empty(count, width)] if way is KeepGradient else list(state)


@_backend.fake("output_layer_backward")
def _(saved: object, grads: object, wanted: list[bool], *packed: Any) -> list[Tensor]:
    pairs: Any = zip(_unpacked(*packed)[0].inputs(), wanted, strict=True)
    return [x.new_empty(x.shape) for x, flag in pairs if flag]
