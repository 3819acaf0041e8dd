"""Runs docs/methods.md, beside each method as its paper writes it, and the GRPO example."""

import re
from types import SimpleNamespace

import pytest
import torch

import rlhf_ext
from build_tools.graph import ROOT
from examples import distill, grpo
from rlhf_ext import hf
from tests.train import toys

PAGE = (ROOT / "docs" / "methods.md").read_text("utf-8")
ROWS = {name: calls for name, *calls in re.findall(r"^\| (.+) \| `(.+)` \| `(.+)` \|$", PAGE, re.M)}
OPS = {name: getattr(rlhf_ext, name) for name in rlhf_ext.__all__}
S, T = 9, 60


def batch():
    torch.manual_seed(0)
    old, moves, mismatch, rewards, values = torch.randn(5, S, T, dtype=torch.float64)
    old = -old.abs() - 0.1
    return SimpleNamespace(
        new=(old + 0.6 * moves).clamp(max=-0.01).requires_grad_(),
        old=old,
        sampled=old + mismatch,
        scores=torch.randn(S, dtype=torch.float64),
        ids=torch.tensor([7, 2, 7, 2, 5, 5, 7, 2, 7]),
        rewards=rewards,
        values=values,
        mask=torch.arange(T) < torch.linspace(10, T, S)[:, None],
    )


def by_the_paper(method, b):
    """The loss, from one response at a time."""
    lengths = b.mask.sum(1).tolist()

    def gae(i, values, lam):
        found, later, value = [], 0, 0
        for t in reversed(range(lengths[i])):
            later, value = b.rewards[i, t] + value - values[i, t] + lam * later, values[i, t]
            found.insert(0, later)
        return torch.stack(found)

    def advantage(i):
        group = b.scores[b.ids == b.ids[i]]
        if method in ("PPO", "REINFORCE++"):
            critic = (b.values, 0.95) if method == "PPO" else (0 * b.values, 1)
            every = torch.cat([gae(row, *critic) for row in range(S)])
            return (gae(i, *critic) - every.mean()) / (every.var() + 1e-8).sqrt()
        if method == "VAPO":
            return gae(i, b.values, max(1 - 1 / (0.05 * lengths[i]), 0))
        if method == "RLOO":
            return b.scores[i] - (group.sum() - b.scores[i]) / (len(group) - 1)
        return (b.scores[i] - group.mean()) / (1 if method == "Dr. GRPO" else group.std() + 1e-6)

    def gains(i):
        new, old, sampled = (x[i, : lengths[i]] for x in (b.new, b.old, b.sampled))
        a, ratio, w = advantage(i), (new - old).exp(), (old - sampled).exp()

        def clipped(ratio, low=0.2, high=0.2):
            return torch.minimum(a * ratio, a * ratio.clamp(1 - low, 1 + high))

        tau = torch.where(a > 0, 1, a.new_tensor(1.05))
        return {
            "DAPO": clipped(ratio, high=0.28),
            "VAPO": clipped(ratio, high=0.28),
            "RLOO": a * new,
            "GSPO": clipped((new - old).mean().exp(), 3e-4, 4e-4),
            "CISPO": a * ratio.detach().clamp(max=5) * new,
            "SAPO": a * 4 / tau * (tau * (ratio - 1)).sigmoid(),
            "DPPO": a * ratio * (a.sign() * (new.exp() - old.exp()) <= 0.2),
            "Truncated importance sampling": w.clamp(max=2) * clipped(ratio),
            "Masked importance sampling": w * (w >= 0.5) * (w <= 2) * clipped(ratio),
        }.get(method, clipped(ratio))

    if method in ("GRPO", "GSPO", "SAPO"):
        return -sum(gains(i).mean() for i in range(S)) / S
    denominator = {"Dr. GRPO": S * T, "RLOO": S}.get(method, sum(lengths))
    return -sum(gains(i).sum() for i in range(S)) / denominator


def test_every_row_of_the_table_is_found():
    table = PAGE.partition("| method |")[2].partition("\n\n")[0]
    assert len(ROWS) == len(table.splitlines()) - 2


@pytest.mark.parametrize("method", ROWS)
def test_a_method_has_its_papers_gradient(method):
    b = batch()
    names = OPS | vars(b) | {"S": S, "T": T}
    names["A"] = eval(ROWS[method][0], names)
    loss, _ = eval(ROWS[method][1], names)
    found, expected = (torch.autograd.grad(x, b.new)[0] for x in (loss, by_the_paper(method, b)))
    assert expected.any()
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-8)  # VAPO's lam is float32.


def test_retrace_and_dreamers_returns():
    names = dict(OPS)
    exec(re.search(r"```python\n(def retrace.*?)```", PAGE, re.S)[1], names)
    torch.manual_seed(0)
    r, discounts, v, q, rho = torch.rand(5, 20, 3, dtype=torch.float64)
    discounts[discounts < 0.2], rho = 0, 2 * rho
    trained = [x.requires_grad_() for x in (r, discounts, v)]
    retrace = [r[-1] + discounts[-1] * v[-1]]
    dreamer = retrace.copy()
    for t in reversed(range(19)):
        correction = 0.9 * rho[t].clamp(max=1) * (retrace[0] - q[t])
        retrace.insert(0, r[t] + discounts[t] * (v[t] + correction))
        dreamer.insert(0, r[t] + discounts[t] * (0.1 * v[t] + 0.9 * dreamer[0]))

    torch.testing.assert_close(names["retrace"](*trained, q, rho, 0.9), torch.stack(retrace))
    both = names["dreamer_returns"](*trained, 0.9), torch.stack(dreamer)
    torch.testing.assert_close(*((x, *torch.autograd.grad(x, trained, q)) for x in both))


@pytest.mark.parametrize("objective", grpo.OBJECTIVES)
@pytest.mark.mostly_slow
def test_the_examples_first_ratios_are_1(objective):
    assert max(mismatch for _, mismatch in grpo.train(objective, 3)) < 1e-5


@pytest.mark.slow
def test_the_example_learns():
    assert any(share > 0.8 for share, _ in grpo.train("gspo", 200))


@pytest.mark.parametrize("kind", ["reverse_kl", "forward_kl", "jsd"])
@pytest.mark.slow
def test_a_student_comes_closer_to_its_teacher(kind):
    student, teacher = (toys.of_family("llama", initializer_range=x).eval() for x in (0.02, 0.5))
    prompts = {"input_ids": torch.randint(8, (16, 2)), "attention_mask": torch.ones(16, 2).long()}
    kls = list(distill.distill(student, teacher, prompts, kind, 12, learning_rate=0.01))
    assert kls[-1] < 0.8 * kls[0]


def test_the_distillation_loss_of_the_page():
    student, teacher = toys.of_family("llama").eval(), toys.of_family("llama").eval()
    ids, mask = torch.randint(8, (3, 7)), torch.rand(3, 7) < 0.6
    names = OPS | {"hf": hf, "student": student, "teacher": teacher, "ids": ids, "mask": mask}
    mask[:, 0] = False
    exec(re.search(r"```python\n(.*hf.divergence.*)\n```", PAGE)[1], names)
    log_p, log_q = (model(ids).logits.double().log_softmax(-1) for model in (student, teacher))
    expected = (log_p.exp() * (log_p - log_q)).sum(-1)[:, :-1][mask[:, 1:]].mean()
    assert names["loss"].item() == pytest.approx(expected.item(), rel=1e-4)
