"""The output layer's forward and backward as two custom ops, for torch.compile and other traces.

A trace cannot follow the loops over tiles, whose lengths depend on the mask. An op takes only
tensors, numbers and strings, so a call is packed into those, with its classes given by name.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rlhf_ext import _backend
from rlhf_ext._torch_private import process_group_named
from rlhf_ext.ops.output_layer._call import Call, layers_from
from rlhf_ext.ops.output_layer._ways import KeepHiddenGradient, Recompute, Way, input_gradients
from rlhf_ext.ops.vocabulary import Gradients, Partial, Shard, split

_CLASSES: dict[str, Any] = {}
_PACKED = (
    "Tensor?[] tensors, ScalarType product, ScalarType logits, ScalarType? teacher_product, "
    "ScalarType? teacher_logits, str formula, float[] numbers, str way, str? group, int start, "
    "bool may_wait, SymInt keep_bytes"
)


def register(*classes: type) -> None:
    """Lets formulas, or ways to their gradients, run under torch.compile."""
    _CLASSES.update({kind.__name__: kind for kind in classes})


register(Recompute, KeepHiddenGradient)  # A trace keeps no logits, so it takes no other way.


def forward(call: Call, way: type[Way]) -> Partial:
    """`way.forward`, as one op."""
    results, saved = _backend.ops.output_layer(*_packed(call, way))
    return Partial(tuple(results), tuple(saved))


def backward(
    call: Call, way: type[Way], saved: Sequence[Tensor], grads: Gradients, wanted: Sequence[bool]
) -> list[Tensor]:
    """`input_gradients`, as one op."""
    return _backend.ops.output_layer_backward(saved, list(grads), wanted, *_packed(call, way))


def _packed(call: Call, way: type[Way]) -> tuple[Any, ...]:
    layer, teacher = call.layer, call.teacher
    tensors, numbers = split(call.formula)
    teacher_dtypes = (None, None) if teacher is None else (teacher.product, teacher.logits)
    dtypes = layer.product, layer.logits, *teacher_dtypes
    formula = type(call.formula).__name__, [float(x) for x in numbers]
    shard = (None, 0) if call.shard is None else (call.shard.group.group_name, call.shard.start)
    options = *shard, call.may_wait, call.keep_bytes
    return [*call.inputs(), *tensors], *dtypes, *formula, way.__name__, *options


def _unpacked(tensors: Any, *packed: Any) -> tuple[Call, type[Way]]:
    *dtypes, formula, numbers, way, group, start, may_wait, keep_bytes = packed
    pairs = [dtypes[:2]] if dtypes[2] is None else [dtypes[:2], dtypes[2:]]
    layer, teacher, formula_tensors = layers_from(tensors, pairs)
    shard = None if group is None else Shard(process_group_named(group), start, len(layer.weight))
    formula = _CLASSES[formula](*formula_tensors, *numbers)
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
    return input_gradients(*_unpacked(*packed), saved, grads, wanted)


@_backend.fake("output_layer")
def _(*packed: Any) -> tuple[list[Tensor], list[Tensor]]:
    call, way = _unpacked(*packed)
    hidden, width = call.layer.hidden, call.layer.hidden.shape[-1]
    count = 1 if hidden.dim() == 1 else hidden.flatten(0, -2).shape[0]
    results, state = call.formula.empty(call.no_logits(count))
    saved = [hidden.new_empty(count, width)] if way is KeepHiddenGradient else list(state)
    return list(results), saved


@_backend.fake("output_layer_backward")
def _(saved: object, grads: object, wanted: list[bool], *packed: Any) -> list[Tensor]:
    call, _way = _unpacked(*packed)
    pairs: Any = zip(call.layer.inputs(), wanted, strict=True)
    return [x.new_empty(x.shape) for x, flag in pairs if flag]
