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
from rlhf_ext.ops.output_layer._call import Call, Layer
from rlhf_ext.ops.output_layer._centring import centred, narrows
from rlhf_ext.ops.output_layer._products import product_dtype
from rlhf_ext.ops.output_layer._ways import (
    AtOnce,
    KeepHiddenGradient,
    KeepLogits,
    Recompute,
    choose,
)
from rlhf_ext.ops.vocabulary import Gradients, Partial, Shard, select, shared, split

# The formulas and the ways, which reach the compiled graph's ops by their names.
_CLASSES: dict[str, Any] = {}


def register(*classes: type) -> None:
    """Lets formulas, or ways to their gradients, run under torch.compile."""
    _CLASSES.update({kind.__name__: kind for kind in classes})


register(Recompute, KeepHiddenGradient)


def run(call: Call, compiled: bool, way: Any = None) -> tuple[Tensor, ...]:
    """The formula's results at each position. By default the way is chosen for the call's size."""
    given, layer, teacher, shard = call, call.layer, call.teacher, call.shard
    formula: Any = call.formula
    hidden, trained = layer.hidden, torch.is_grad_enabled() and layer.is_trained()
    if narrows(layer.weight, layer.product) and not formula.tanh_scale:
        call = call._replace(layer=_centred(layer, shard, compiled))
    if teacher and narrows(teacher.weight, teacher.product) and not formula.teacher_tanh_scale:
        call = call._replace(teacher=_centred(teacher, shard, compiled))
    if not compiled:
        return tuple(x.to(_result_dtype(given)) for x in _plain(call))

    way = way or choose(call, trained)
    if way is not AtOnce:
        if issubclass(way, KeepLogits):  # Where logits are kept, so is the cast weight.
            call = call._replace(layer=call.layer.cast())
        call = call._replace(formula=formula.flattened(hidden))
    if trained:
        quick = way is AtOnce and _backend.on_host(hidden) and AtOnce.by_autograd(call)
        results = quick or apply(_Differentiable, *call.layer.inputs(), (call, way))
    else:
        results = _forward(call, way).results
    if way is AtOnce and call is given:
        return results
    positions, axes = hidden.shape[:-1], hidden.dim() - 1 if way is AtOnce else 1
    return tuple(x.view((*positions, *x.shape[axes:])).to(_result_dtype(given)) for x in results)


def _centred(layer: Layer, shard: Shard | None, compiled: bool) -> Layer:
    return layer._replace(weight=centred(layer.weight, layer.product, shard, not compiled))


def _result_dtype(call: Call) -> torch.dtype:
    return result_dtype(*(x for layer in call.layers() for x in layer.inputs()))


def _plain(call: Call, flat: bool = False) -> tuple[Tensor, ...]:
    """The results from whole logits. With `flat`, the formula has one axis of positions."""

    def logits_of(layer: Layer) -> Tensor:
        hidden, weight, bias, product, wide = layer.cast()
        hidden = hidden.reshape(-1, hidden.shape[-1]) if flat else hidden
        hidden = select(shared(hidden, call.shard), call.formula.mask).to(product)
        operands = (
            hidden.to(wide).contiguous(),
            weight.to(wide),
            bias if bias is None else bias.to(wide),
        )
        if product_dtype(operands[0]) == wide:
            return F.linear(*operands)
        with torch.autocast(hidden.device.type, enabled=False):
            return F.linear(*operands)

    formula = (
        call.formula if call.teacher is None else call.formula.against(logits_of(call.teacher))
    )
    return formula.plain(logits_of(call.layer), call.shard)


def _forward(call: Call, way: Any) -> Partial:
    if way is AtOnce or has_values(call.layer.hidden):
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
    pairs: Any = zip(found, call.layer.inputs(), strict=True)
    return [g.view(x.shape).to(x.dtype).detach() for g, x in pairs if g is not None]


class _Differentiable(torch.autograd.Function):
    """A formula over the output layer, with its hand-written backward."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, rest: tuple[Call, Any]
    ) -> tuple[Tensor, ...]:
        (layer, teacher, formula, *ctx.options), ctx.way = rest
        ctx.dtypes = [(x.product, x.logits) for x in rest[0].layers()]
        layer = Layer(hidden, weight, bias, layer.product, layer.logits)
        results, saved = _forward(Call(layer, teacher, formula, *ctx.options), ctx.way)
        tensors, ctx.numbers = split(formula)
        save(ctx, (hidden, weight, bias, *(teacher.inputs() if teacher else ()), *tensors, *saved))
        ctx.kind, ctx.tensors = type(formula), len(tensors)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(x is None for x in grads):
            return None, None, None, None
        layer, teacher, rest = _layers(ctx.saved_tensors, ctx.dtypes)
        formula, saved = ctx.kind(*rest[: ctx.tensors], *ctx.numbers), rest[ctx.tensors :]
        call, way = Call(layer, teacher, formula, *ctx.options), ctx.way
        if torch.is_grad_enabled():

            def plain(*inputs: Any) -> tuple[Tensor, ...]:
                again = Layer(*inputs, *ctx.dtypes[0])
                return _plain(call._replace(layer=again), way is not AtOnce)

            return *plain_gradients(plain, layer.inputs(), grads), None
        wanted = list(ctx.needs_input_grad[:3])
        if way is AtOnce or has_values(layer.hidden):
            found = iter(_backward(call, way, saved, grads, wanted))
        else:
            op = _backend.ops.output_layer_backward
            found = iter(op(saved, list(grads), wanted, *_packed(call, way)))
        return *(next(found) if flag else None for flag in wanted), None


def _layers(tensors: Sequence[Any], dtypes: Sequence[Any]) -> tuple[Layer, Layer | None, Any]:
    """The student and any teacher, from each one's pair of dtypes. Also the other tensors."""
    layer = Layer(*tensors[:3], *dtypes[0])
    if len(dtypes) == 1:
        return layer, None, tensors[3:]
    return layer, Layer(*tensors[3:6], *dtypes[1]), tensors[6:]


# The loops are opaque ops to torch.compile, as their length is not known when it traces.
_PACKED = (
    "Tensor?[] tensors, ScalarType product, ScalarType logits, ScalarType? teacher_product, "
    "ScalarType? teacher_logits, str formula, float[] numbers, str way, str? group, int start, "
    "bool may_wait, SymInt keep_bytes"
)


def _packed(call: Call, way: type) -> tuple[Any, ...]:
    (tensors, numbers), layer, teacher = split(call.formula), call.layer, call.teacher
    inputs = [x for one in call.layers() for x in one.inputs()] + list(tensors)
    teachers = (None, None) if teacher is None else (teacher.product, teacher.logits)
    formula = type(call.formula).__name__, [float(x) for x in numbers]
    shard = (None, 0) if call.shard is None else (call.shard.group.group_name, call.shard.start)
    options = *shard, call.may_wait, call.keep_bytes
    return inputs, layer.product, layer.logits, *teachers, *formula, way.__name__, *options


def _unpacked(tensors: Any, *packed: Any) -> tuple[Call, Any]:
    *dtypes, formula, numbers, way, group, start, may_wait, keep_bytes = packed
    layer, teacher, own = _layers(tensors, [x for x in (dtypes[:2], dtypes[2:]) if x[0]])
    shard = None if group is None else Shard(process_group_named(group), start, len(layer.weight))
    formula = _CLASSES[formula](*own, *numbers)
    return Call(layer, teacher, formula, shard, may_wait, keep_bytes), _CLASSES[way]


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
    hidden, width = call.layer.hidden, call.layer.hidden.shape[-1]
    count = hidden.shape[:-1].numel() if hidden.dim() == 1 else hidden.flatten(0, -2).shape[0]
    results, state = call.formula.empty(call.no_logits(count))
    saved = [hidden.new_empty(count, width)] if way is KeepHiddenGradient else list(state)
    return list(results), saved


@_backend.fake("output_layer_backward")
def _(saved: object, grads: object, wanted: list[bool], *packed: Any) -> list[Tensor]:
    pairs: Any = zip(_unpacked(*packed)[0].layer.inputs(), wanted, strict=True)
    return [x.new_empty(x.shape) for x, flag in pairs if flag]
