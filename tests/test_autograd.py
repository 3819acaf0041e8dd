"""The rarer uses of autograd give the right derivative, never silently a wrong one."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import rlhf_ext
from rlhf_ext.ops.losses import _run
from tests.batches import REDUCTIONS
from tests.calls import LOSSES, VOCABULARY, arguments, results, tensors
from tests.recording import recorded_calls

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
@pytest.mark.slow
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


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_the_last_backward_overwrites_the_derivatives(reduction, dtype, monkeypatch):
    monkeypatch.setattr(_run, "OVERWRITE_FROM", 0)
    given = arguments("ppo_loss", (3, 700), dtype) | {"reduction": reduction}
    x, found = given["logprobs"].requires_grad_(), []
    loss = rlhf_ext.ppo_loss(**given)[0]
    upstream = torch.randn_like(loss)

    def overwrites(retain):
        calls = recorded_calls(lambda: found.extend(torch.autograd.grad(loss, x, upstream, retain)))
        return calls[0][0].name().endswith("_")

    assert [overwrites(retain) for retain in (True, True, False)] == [0, 0, dtype == torch.float32]
    assert all(torch.equal(gradient, found[0]) for gradient in found)

    loss, both = rlhf_ext.ppo_loss(**given)[0], torch.stack([upstream, 2 * upstream])
    (batched,) = torch.autograd.grad(loss, x, both, is_grads_batched=True)
    assert torch.equal(batched, torch.stack([found[0], 2 * found[0]]))


def test_backward_leaves_a_saved_tensor_hooks_memory_alone(monkeypatch):
    monkeypatch.setattr(_run, "OVERWRITE_FROM", 0)
    given, stored = arguments("ppo_loss", (3, 700)), []

    def pack(x):
        stored.append((x.detach().clone(), x.detach().clone()))
        return stored[-1][0]

    given["logprobs"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        loss = rlhf_ext.ppo_loss(**given)[0]
    loss.backward()
    assert stored
    for used, copy in stored:
        torch.testing.assert_close(used, copy, rtol=0, atol=0, equal_nan=True)
