"""Runs a call of the output layer, and joins its way to the gradients to autograd."""

from typing import Any

import torch
from torch import Tensor

from rlhf_ext._arguments import result_dtype
from rlhf_ext._backend import has_values
from rlhf_ext._torch_private import apply
from rlhf_ext.ops._autograd import plain_gradients, save
from rlhf_ext.ops.output_layer import _traced
from rlhf_ext.ops.output_layer._call import Call, Layer, layers_from, shaped
from rlhf_ext.ops.output_layer._centring import centred, narrows
from rlhf_ext.ops.output_layer._plain import plain_results
from rlhf_ext.ops.output_layer._ways import Way, choose, input_gradients
from rlhf_ext.ops.vocabulary import Partial, split


def run(call: Call, compiled: bool, way: type[Way] | None = None) -> tuple[Tensor, ...]:
    """The formula's results at each position.

    Args:
        compiled: whether the kernels serve the call. If not, it runs in plain PyTorch.
        way: the way to the gradients. By default it is chosen for the call's size.
    """
    hidden = call.layer.hidden
    trained = torch.is_grad_enabled() and call.layer.is_trained()
    dtype = result_dtype(*call.inputs())
    call = _with_centred_weights(call, compiled)
    if not compiled:
        return tuple(x.to(dtype) for x in plain_results(call))

    way = way or choose(call, trained)
    layer = call.layer.cast() if way.keeps_cast_weight else call.layer
    call = call._replace(layer=layer, formula=call.formula.flattened(hidden))
    if trained:
        results = apply(_Differentiable, *layer.inputs(), (call, way))
    else:
        results = _forward(call, way).results
    return tuple(shaped(x, hidden.shape[:-1] + x.shape[1:], dtype) for x in results)


def _with_centred_weights(call: Call, compiled: bool) -> Call:
    """Centres each weight that its product would round to 16 bits, unless its logits are capped."""

    def centre(layer: Layer) -> Layer:
        return layer._replace(weight=centred(layer.weight, layer.product, call.shard, not compiled))

    layer, teacher, formula = call.layer, call.teacher, call.formula
    if narrows(layer.weight, layer.product) and not formula.tanh_scale:
        call = call._replace(layer=centre(layer))
    if teacher and narrows(teacher.weight, teacher.product) and not formula.teacher_tanh_scale:
        call = call._replace(teacher=centre(teacher))
    return call


def _forward(call: Call, way: type[Way]) -> Partial:
    return way.forward(call) if has_values(call.layer.hidden) else _traced.forward(call, way)


class _Differentiable(torch.autograd.Function):
    """A flattened formula over the output layer, with its hand-written backward."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, rest: tuple[Call, type[Way]]
    ) -> tuple[Tensor, ...]:
        (layer, teacher, formula, *ctx.options), ctx.way = rest
        layer = Layer(hidden, weight, bias, layer.product, layer.logits)
        call = Call(layer, teacher, formula, *ctx.options)
        results, saved = _forward(call, ctx.way)
        # The call is taken apart, because autograd must see every tensor that backward reads.
        tensors, ctx.numbers = split(formula)
        ctx.kind, ctx.tensors = type(formula), len(tensors)
        ctx.dtypes = [(x.product, x.logits) for x in call.layers()]
        save(ctx, (*call.inputs(), *tensors, *saved))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(x is None for x in grads):
            return None, None, None, None
        layer, teacher, rest = layers_from(ctx.saved_tensors, ctx.dtypes)
        formula, saved = ctx.kind(*rest[: ctx.tensors], *ctx.numbers), rest[ctx.tensors :]
        call = Call(layer, teacher, formula, *ctx.options)
        if torch.is_grad_enabled():  # As under create_graph=True.

            def plain(*inputs: Any) -> tuple[Tensor, ...]:
                student = Layer(*inputs, *ctx.dtypes[0]).flattened()
                return plain_results(
                    call._replace(layer=student, teacher=teacher and teacher.flattened())
                )

            return *plain_gradients(plain, layer.inputs(), grads), None
        wanted = list(ctx.needs_input_grad[:3])
        backward = input_gradients if has_values(layer.hidden) else _traced.backward
        found = iter(backward(call, ctx.way, saved, grads, wanted))
        return *(next(found) if flag else None for flag in wanted), None
