"""The rarer uses of autograd give the right derivative, never silently a wrong one."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import rlhf_ext
from tests.calls import LOSSES, VOCABULARY, arguments, results, tensors

differentiable = pytest.mark.parametrize("name", [*LOSSES, *VOCABULARY, "reverse_scan"])


def first_argument(name):
    """The argument, the summed results as a function of it, and their gradient."""
    given = arguments(name, dtype=torch.float64)
    op = getattr(rlhf_ext, name)
    gradient = results(op, name, given)[-1]
    x = given.pop(next(iter(given)))
    count = None if name in VOCABULARY else 1
    return x, lambda x: sum(map(torch.sum, tensors(op(x, **given))[:count])), gradient


@differentiable
def test_a_hook_runs_once_under_create_graph(name):
    leaf, function, gradient = first_argument(name)
    x = leaf.requires_grad_() * 1
    x.register_hook(lambda g: g / 2)
    (found,) = torch.autograd.grad(function(x), leaf, create_graph=True)
    torch.testing.assert_close(found, gradient / 2)


def test_tied_embeddings_under_create_graph():
    weight = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)

    def function(weight):
        return rlhf_ext.linear_logprobs(weight[:2], weight, torch.tensor([1, 2])).sum()

    plain, graphed = (
        torch.autograd.grad(function(weight), weight, create_graph=g) for g in (False, True)
    )
    torch.testing.assert_close(graphed, plain)
    assert torch.autograd.gradgradcheck(function, weight)


@differentiable
def test_forward_mode_and_torch_func(name):
    x, function, gradient = first_argument(name)
    direction = torch.randn_like(x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent
    torch.testing.assert_close(tangent, (gradient * direction).sum())
    torch.testing.assert_close(torch.func.grad(function)(x), gradient)

    stacked = torch.stack([x, x]).requires_grad_()
    torch.func.vmap(function)(stacked).sum().backward()
    torch.testing.assert_close(stacked.grad[1], gradient)


@differentiable
@pytest.mark.parametrize("recorder", ["export", "strict export", "jit.trace", "make_fx"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_recorded_program_keeps_the_gradient(name, recorder):
    x, function, gradient = first_argument(name)

    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x) + x.square().sum()

    if recorder.endswith("export"):
        program = torch.export.export(Module(), (x,), strict=recorder != "export").module()
    else:
        program = torch.jit.trace(Module(), x) if recorder == "jit.trace" else make_fx(Module())(x)
    program(x.requires_grad_()).backward()
    torch.testing.assert_close(x.grad, gradient + 2 * x)


@differentiable
def test_fake_tensors_give_shapes(name):
    given = arguments(name)
    expected = results(getattr(rlhf_ext, name), name, given)
    with FakeTensorMode() as mode:
        fakes = {k: mode.from_tensor(v) if torch.is_tensor(v) else v for k, v in given.items()}
        found = results(getattr(rlhf_ext, name), name, fakes)
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
