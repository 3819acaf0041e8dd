"""Checks of single arguments. Each error names the argument, what was expected and what came."""

import math
import numbers
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext._errors import ArgumentTypeError, ArgumentValueError

_REALS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_COUNTS = (torch.int64, torch.int32)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.uint32, torch.uint64)
_FLAGS = (torch.bool, *_COUNTS, *_REALS, *_INTEGERS)

# The dtypes that a kind of tensor may have, and their description for error messages.
Kind = tuple[tuple[torch.dtype, ...], str]
REAL: Kind = (_REALS, "float32, bfloat16, float16 or float64")
FLAG: Kind = (_FLAGS, "a bool, integer or floating-point dtype")
INDEX: Kind = (_COUNTS, "int32 or int64")
INTEGER: Kind = ((*_COUNTS, *_INTEGERS), "an integer dtype")
_SCALAR: Kind = ((*_REALS, *_COUNTS), "int32, int64 or a floating-point dtype")

LARGEST = sys.float_info.max


def typed(name: str, value: object, kind: Kind = REAL) -> Tensor:
    """Checks that `value` is a tensor with a dtype of that kind, and returns it."""
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in kind[0]:
        raise ArgumentTypeError(f"{name} must have {kind[1]}, got {value.dtype}")
    if value.layout is not torch.strided:
        raise ArgumentTypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    return value


class Batch:
    """Checks a call's tensors against its first token tensor, for shape, dtype and device."""

    __slots__ = ("device", "name", "packed_rows", "shape")

    def __init__(
        self, name: str, first: Tensor, cu_seqlens: Tensor | None = None, kind: Kind = REAL
    ) -> None:
        self.name = name
        self.shape = typed(name, first, kind).shape
        self.device = first.device
        self.packed_rows = None
        if not self.shape:
            raise ArgumentValueError(f"{name} must have shape [..., T], got a 0-d tensor")
        if cu_seqlens is None:
            return
        shape = self.beside("cu_seqlens", cu_seqlens, INDEX).shape
        if len(shape) != 1 or shape[0] == 0:
            raise ArgumentValueError(f"cu_seqlens must have shape [rows + 1], got {list(shape)}")
        if len(self.shape) != 1 and (len(self.shape) != 2 or self.shape[0] != 1):
            raise ArgumentValueError(
                f"with cu_seqlens, {name} must be packed to shape [N] or [1, N], "
                f"got {list(self.shape)}"
            )
        self.packed_rows = shape[0] - 1

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[:-1]) if self.packed_rows is None else (self.packed_rows,)

    def beside(self, name: str, value: object, kind: Kind = REAL) -> Tensor:
        """Checks that `value` is a tensor of that kind on the batch's device, and returns it."""
        tensor = typed(name, value, kind)
        if tensor.device != self.device:
            raise ArgumentValueError(
                f"{name} must be on {self.device}, as {self.name} is, got {tensor.device}"
            )
        return tensor

    def per_token(self, name: str, value: object, kind: Kind = REAL) -> None:
        """Checks that `value` has the shape and device of the first tensor."""
        # Checked inline, as a few nested calls would take longer than a small op does.
        if (
            isinstance(value, Tensor)
            and value.dtype in kind[0]
            and value.device == self.device
            and value.layout is torch.strided
            and value.shape == self.shape
        ):
            return
        shape = self.beside(name, value, kind).shape
        raise ArgumentValueError(
            f"{name} must have the shape of {self.name}, {list(self.shape)}, got {list(shape)}"
        )

    def per_row(self, name: str, value: object, kind: Kind = REAL, row: str = "row") -> None:
        """Checks that `value` has one entry per row. `row` is the error's word for a row."""
        shape = self.beside(name, value, kind).shape
        if shape != self.row_shape:
            raise ArgumentValueError(
                f"{name} must have one entry per {row}, shape {list(self.row_shape)}, "
                f"got {list(shape)}"
            )

    def mask(self, mask: Tensor | None) -> None:
        """Checks the mask, if there is one."""
        if mask is not None:
            self.per_token("mask", mask, FLAG)

    def axis(self, dim: int) -> int:
        """Checks `dim`, and returns it as a non-negative index."""
        if isinstance(dim, bool) or not isinstance(dim, (int, numbers.Integral)):
            raise ArgumentTypeError(f"dim must be an int, got {type(dim).__name__}")
        rank = len(self.shape)
        if not -rank <= dim < rank:
            raise ArgumentValueError(
                f"dim must be in [{-rank}, {rank - 1}] for {self.name} of shape "
                f"{list(self.shape)}, got {dim}"
            )
        return int(dim) % rank

    def coefficient(self, name: str, value: Tensor | float) -> Tensor | float:
        """Checks a number or a 0-d tensor. As in torch, one on the CPU goes with any device."""
        compiling = torch.compiler.is_compiling()
        if isinstance(value, Tensor):
            if typed(name, value, _SCALAR).dim() != 0:
                raise ArgumentValueError(
                    f"{name} must be a number or a 0-d tensor, got shape {list(value.shape)}"
                )
            if not value.is_cpu or self.device.type == "cpu":
                return self.beside(name, value, _SCALAR)
            if compiling:
                # As a factor it is a kernel's argument; `to` would be a blocking copy.
                return torch.ones((), device=self.device) * value.detach()
            value = value.item()
        # Comparing a traced number would tie the graph to its value.
        return value if compiling else number(name, value, 0, LARGEST)


def number(name: str, value: object, low: float, high: float = math.inf) -> float:
    """Checks that `value` is a number in [low, high], and returns it as a float.

    A `high` of LARGEST admits all but infinity.
    """
    if type(value) is float and low <= value <= high:
        return value
    if not isinstance(value, float) and (
        isinstance(value, bool) or not isinstance(value, (int, numbers.Real))
    ):
        raise ArgumentTypeError(f"{name} must be a number, got {type(value).__name__}")
    result = float(value)
    if not low <= result <= high:
        bounds = f"in [{low}, {high}]" if high < LARGEST else f"at least {low}"
        finite = "finite and " if high == LARGEST else ""
        expected = "a number" if low == -math.inf else finite + bounds
        raise ArgumentValueError(f"{name} must be {expected}, got {value}")
    return result


def positive(name: str, value: object) -> float:
    """Checks that `value` is a finite number above 0, and returns it as a float."""
    result = number(name, value, -math.inf)
    if not 0 < result < math.inf:
        raise ArgumentValueError(f"{name} must be finite and above 0, got {value}")
    return result


def whole_number(name: str, value: object) -> int:
    """Checks that `value` is an int of at least 0. It returns no more than 64 bits hold."""
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise ArgumentTypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < 0:
        raise ArgumentValueError(f"{name} must be at least 0, got {value}")
    return min(int(value), sys.maxsize)


def switch(name: str, value: object) -> bool:
    """Checks that `value` is a bool, and returns it."""
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be a bool, got {type(value).__name__}")
    return value


def check_group(process_group: object) -> None:
    """Checks the argument `process_group`."""
    if not isinstance(process_group, dist.ProcessGroup):
        raise ArgumentTypeError(
            "process_group must be a torch.distributed.ProcessGroup that this rank belongs "
            f"to, got {type(process_group).__name__}"
        )


def option(name: str, value: object, choices: Sequence[str]) -> int:
    """Checks that `value` is one of `choices`, and returns its index."""
    if not isinstance(value, str) or value not in choices:
        raise ArgumentValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}"
        )
    return choices.index(value)


def result_dtype(*inputs: Tensor | None) -> torch.dtype:
    """The dtype of an op's results: float64 if any input that is not 0-d is, else float32."""
    for tensor in inputs:
        if tensor is not None and tensor.dtype == torch.float64 and tensor.dim() > 0:
            return torch.float64
    return torch.float32


def positive_count(name: str, value: object) -> int:
    """A whole number of at least 1."""
    if (count := whole_number(name, value)) == 0:
        raise ArgumentValueError(f"{name} must be at least 1, got 0")
    return count
