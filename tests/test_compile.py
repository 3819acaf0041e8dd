"""torch.library.opcheck, and torch.compile."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import rlhf_ext
from rlhf_ext import _backend
from rlhf_ext.ops.losses import _run as _losses
from rlhf_ext.ops.output_layer import _run
from tests.batches import REDUCTIONS, relaid
from tests.calls import (
    FROM_HIDDEN,
    FROM_LOGITS,
    LOSSES,
    PACKABLE,
    arguments,
    assert_same_bits,
    every_op,
    results,
)
from tests.recording import recorded_calls

# A public function that reaches each private op with another name.
CALLED_BY = {"loss": "ppo_loss", "moments": "whiten", "weighted_kl": "masked_kl"}
CALLED_BY |= {"divergence": "token_divergence"}
CALLED_BY |= dict.fromkeys(["row_dots", "row_sums", "output_layer"], "linear_logprobs")
# tests/ops/test_decoding.py and test_sample_tokens.py run opcheck on these.
FOR_SAMPLING = ("decode_attention", "few_rows_linear", "sample_tokens")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def forms(name, device):
    yield arguments(name, device=device)
    mixed = arguments(name, (2, 3, 5), torch.bfloat16, device)
    last = [k for k, v in mixed.items() if torch.is_tensor(v) and v.is_floating_point()][-1]
    mixed[last] = mixed[last].double()
    yield {k: relaid(v, "transposed") if torch.is_tensor(v) else v for k, v in mixed.items()}
    if name in PACKABLE:
        yield arguments(name, (9,), device=device, cu_seqlens=torch.tensor([0, 4, 9]))
    if name in (*FROM_LOGITS, *FROM_HIDDEN):
        tokens, support = torch.randint(-1, 5, (2, 3, 9, 2), device=device)
        yield arguments(name, device=device) | {"support": support, "softcap": 2.0, "scale": 3.0}
        yield arguments(name, device=device) | {"tokens": tokens}
    if name.endswith("divergence"):
        yield arguments(name, device=device) | {"kind": "forward_kl", "teacher_softcap": 2.0}
    if name == "masked_kl":
        yield arguments(name, device=device) | {"old_logprobs": torch.randn(3, 9, device=device)}
    if name == "masked_reduce":
        yield arguments(name, device=device) | {"reduction": "row_mean"}
    if name == "group_advantages":
        yield arguments(name, device=device) | {"groups": 9, "scale": "batch"}
    if name in LOSSES:
        yield from ({**arguments(name, device=device), "reduction": r} for r in REDUCTIONS[:3:2])


@pytest.mark.parametrize("private", [op for op in vars(_backend.ops) if op not in FOR_SAMPLING])
@pytest.mark.mostly_slow
def test_opcheck(private, device, monkeypatch):
    """Each private op, with the arguments that the public functions give it."""
    op = getattr(_backend.ops, private)
    name = private.split("_backward")[0].removesuffix("_training")
    name = CALLED_BY.get(name, "linear_logprobs" if private.endswith("_") else name)
    name = "linear_divergence" if private == "divergence_backward_" else name
    if private == "loss_backward_":  # It is for large tensors, and for the CPU alone.
        device = "cpu"
        monkeypatch.setattr(_losses, "OVERWRITE_FROM", 0)
    function = getattr(rlhf_ext, name)
    if private in (
        "token_logprobs_backward_",
        "divergence_backward_",
        "output_layer",
        "output_layer_backward",
    ):
        function = functools.partial(function, keep_bytes=0)
    if private.startswith("output_layer"):  # An eager call would skip the op, and run its Python.
        monkeypatch.setattr(_run, "has_values", lambda _: False)
    calls = [(op, (torch.randn(3, 4, device=device), None))] * (private == "moments")
    for given in forms(name, device):
        calls += recorded_calls(lambda g=given: results(function, name, g))
        calls += recorded_calls(lambda g=given: function(**g)) if name in LOSSES else []
    own = [args for called, args in calls if called is op]
    assert own
    for args in own[:5]:
        torch.library.opcheck(op, args)


def test_opcheck_with_moments_and_gradients_wanted(device):
    x = torch.randn(3, 4, device=device, requires_grad=True)
    moments = _backend.ops.moments(x, x > 0).unsqueeze(0)
    torch.library.opcheck(_backend.ops.whiten, (x, None, moments, None, False, 1.0, 1e-8))


@every_op
@pytest.mark.mostly_slow
def test_one_graph_serves_every_shape(name, device):
    function = getattr(rlhf_ext, name)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    frames = []
    for shape in [(3, 9), (6, 17), (8, 300)]:
        given = arguments(name, shape, device=device)
        assert_same_bits(results(compiled, name, given), results(function, name, given))
        frames.append(counter.frame_count)
    assert frames[0] == frames[-1]


@every_op
@pytest.mark.parametrize("module", [rlhf_ext, rlhf_ext.reference], ids=["compiled", "reference"])
@pytest.mark.slow
def test_other_forms_compile(module, name):
    function = getattr(module, name)
    for given in list(forms(name, "cpu"))[1:4]:
        torch.compiler.reset()
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(results(compiled, name, given), results(function, name, given))


def ppo_step(logprobs, values, ref_logprobs, scores, mask, beta, normalizer):
    rewards, kl = rlhf_ext.kl_rewards(scores, logprobs, ref_logprobs, mask, beta=beta)
    advantages, returns = rlhf_ext.gae(rewards, values, mask)
    advantages = rlhf_ext.whiten(advantages, mask)
    # The same tensor twice, as in a first epoch.
    loss, stats = rlhf_ext.ppo_loss(logprobs, logprobs, advantages, mask, normalizer=normalizer)
    loss += rlhf_ext.value_loss(values, values.detach(), returns, mask, normalizer=normalizer)[0]
    loss += beta * rlhf_ext.masked_kl(logprobs, ref_logprobs, mask, normalizer=normalizer)
    return loss, kl, stats["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float", "int", "tensor"])
@pytest.mark.parametrize("dynamic", [True, None])
def test_beta_and_normalizer_do_not_recompile(device, kind, dynamic):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(ppo_step, fullgraph=True, dynamic=dynamic, backend=counter)
    logprobs, values, ref_logprobs = torch.randn(3, 4, 7, device=device).unbind()
    leaves = logprobs.clone().requires_grad_(), values.clone().requires_grad_()
    tensors = *leaves, ref_logprobs, torch.randn(4, device=device), ref_logprobs < 1
    frames = []
    for step in range(20):
        beta, normalizer = 0.1 + step / 7, 20 + step if kind == "int" else 20.5 + step
        if kind == "tensor":
            beta, normalizer = torch.tensor(beta), torch.tensor(step + 20, device=device)
        outcomes = []
        for function in (compiled, ppo_step):
            loss, *rest = function(*tensors, beta, normalizer)
            outcomes.append([loss, *rest, *torch.autograd.grad(loss, leaves)])
        torch.testing.assert_close(*outcomes)
        frames.append(counter.frame_count)
    # Unless told, torch.compile learns that a number varies only when it first changes.
    assert frames[0 if dynamic else 1] == frames[-1]


def test_a_scan_of_one_tensor_with_itself_compiles():
    def scan(x):
        return rlhf_ext.reverse_scan(x, x, dim=0)

    x, compiled = (
        torch.rand(9, requires_grad=True),
        torch.compile(scan, fullgraph=True, backend="aot_eager"),
    )
    assert_same_bits(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, scan)))


@pytest.mark.parametrize("name", ["linear_logprobs", "linear_divergence"])
def test_a_frozen_output_layer_compiles(device, name):
    given = arguments(name, device=device)
    compiled = torch.compile(getattr(rlhf_ext, name), fullgraph=True)
    found, expected = (
        results(function, "token_logprobs", given)  # Only the first argument is trained.
        for function in (compiled, getattr(rlhf_ext, name))
    )
    torch.testing.assert_close(found, expected)


def test_a_twin_compiles_inside_a_checkpoint_and_beside_its_op():
    def both(x):
        plain = checkpoint(rlhf_ext.reference.masked_reduce, x, use_reentrant=False)
        return plain + rlhf_ext.masked_reduce(x)

    compiled, x = torch.compile(both, fullgraph=True, backend="aot_eager"), torch.ones(2, 2)
    assert compiled(x.requires_grad_()) == 2
    assert [op.name() for op, _ in recorded_calls(lambda: both(x.detach()))] == [
        "rlhf_ext::masked_reduce"
    ]
