"""Matrix products into a given tensor, which may be wider than the operands.

Each has an `out=` or works in place, which keeps autocast out of it.
"""

import torch
from torch import Tensor


def product_dtype(operand: Tensor) -> torch.dtype:
    """The dtype in which `F.linear` would multiply `operand`: its own, or autocast's."""
    kind = "cpu" if operand.is_cpu else operand.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and operand.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return operand.dtype


def widens_inside(operand: Tensor) -> bool:
    """Whether a 16-bit product can give float32 itself, as cuBLAS's does from Ampere on."""
    return (
        operand.is_cuda
        and bool(torch.version.cuda)
        and torch.cuda.get_device_capability(operand.device)[0] >= 8
    )


def multiply(out: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    """Sets `out` to `a @ b`, or adds that. The product may be rounded to the operands' dtype."""
    if out.dtype == a.dtype:
        out.addmm_(a, b) if add else torch.mm(a, b, out=out)
    elif widens_inside(a):
        torch.addmm(out, a, b, out.dtype, out=out) if add else torch.mm(a, b, out.dtype, out=out)
    else:
        product = torch.mm(a, b, out=a.new_empty(out.shape))
        out.add_(product) if add else out.copy_(product)


def project(out: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Sets `out` to `hidden @ weight.T + bias`, rounded to no dtype but its own."""
    if out.dtype != hidden.dtype and not widens_inside(hidden):
        hidden, weight = hidden.to(out.dtype), weight.to(out.dtype)
    if bias is None:
        multiply(out, hidden, weight.T, False)
    elif out.dtype == hidden.dtype:
        torch.addmm(bias.to(out.dtype), hidden, weight.T, out=out)
    else:
        multiply(out.copy_(bias), hidden, weight.T, True)
