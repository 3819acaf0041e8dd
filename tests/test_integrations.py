"""What the adapters do without a host. tests/integrations holds them against the real ones."""

import functools
import importlib.util
import inspect
import pkgutil
import re
import subprocess
import sys
from collections import Counter, defaultdict

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

from build_tools.graph import ROOT
from rlhf_ext import _backend, integrations, token_logprobs
from rlhf_ext.integrations import _counts, _host, _serving, call_counts
from rlhf_ext.integrations._serving import or_host, require, require_plain, softmax_dtype
from tests import oracle

ADAPTERS = [m.name for m in pkgutil.iter_modules(integrations.__path__) if m.name[0] != "_"]


def test_the_adapters():
    assert ADAPTERS == ["openrlhf", "rsl_rl", "sb3", "torchrl", "trl", "verl"]


@pytest.mark.slow
def test_importing_the_package_looks_for_no_host():
    code = (
        "import sys, torch; asked = []\n"
        "class Spy:\n"
        "    find_spec = staticmethod(lambda name, *_: asked.append(name.split('.')[0]))\n"
        "sys.meta_path.insert(0, Spy); import rlhf_ext.integrations; print(*asked)"
    )
    asked = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).split()
    assert "rlhf_ext" in asked
    assert not {*ADAPTERS, "stable_baselines3", "ray"} & set(asked)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_missing_host_is_named(monkeypatch, adapter):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.delitem(sys.modules, f"rlhf_ext.integrations.{adapter}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r"needs [\w-]+, which is not installed; .* \d"):
        importlib.import_module(f"rlhf_ext.integrations.{adapter}")


SOURCE = """
def mean(x, mask, eps=1e-8):
    assert mask.any(), "empty"
    if x is None:
        raise ValueError(f"got {x!r:>8}")
    return (x * mask).sum() / (mask.sum() + eps)
"""


def our_mean(x, mask, eps=1e-8):
    return x[mask.bool()].sum() / (mask.sum() + eps)


def cases():
    for eps in (1e-8, 1.0):
        yield {"x": torch.randn(9, requires_grad=True), "mask": torch.rand(9) < 0.5, "eps": eps}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads `mean` from a package of the given source."""
    monkeypatch.setattr(_counts, "_counts", defaultdict(Counter))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "trainer").mkdir()

    def load_from(source, module="formulas", ours=our_mean, **probing):
        (tmp_path / "trainer" / f"{module}.py").write_text(source)
        importlib.invalidate_caches()
        host = _host.Host("trainer", "trainer", "1.0")
        ours = host.replaces("trainer.formulas:mean", cases, **probing)(ours)
        host.verify()
        return ours

    yield load_from
    for name in ("trainer", "trainer.formulas"):
        sys.modules.pop(name, None)


def test_other_code_with_the_same_results_is_accepted_in_silence(load, capsys):
    with torch.inference_mode():
        assert load(SOURCE.replace("x * mask", "mask * x"))(torch.ones(2), torch.ones(2)) == 1
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("1e-8):", "1e-8, scale=2):\n    x = x * scale", "other results"),
        ("1e-8):", "None):\n    eps = eps or 0", "ours raised TypeError"),
        ("return", "return x.max(),", "other results"),
        (" + eps", " - eps", "other results"),
        ("x * mask", "(2 * x - x.detach()) * mask", "other results"),
        ("x * mask", "x.mul_(mask)", "other results"),
        ("x * mask", "x.double() * mask", "other results"),
        ("x is None", "x is not None", "refuses most calls"),
        ("x is None", "x.size(5)", "it raised IndexError"),
        ("x is None", "x is None and config.get('fancy')", "it reads fancy"),
        ("def mean", "def average", ""),
    ],
)
def test_a_changed_function_is_refused(load, old, new, cause):
    with pytest.raises(ImportError, match=rf"not have the mean .*{cause}.* Install trainer 1\.0"):
        load(SOURCE.replace(old, new))


def test_an_optional_function_that_differs_is_left_to_the_trainer(load, capsys):
    ours = load(SOURCE.replace(" + eps", " - eps"), optional=True)
    assert "mean is left to the trainer" in capsys.readouterr().err
    reason = "in trainer it is not as it was tested (it gives other results on a probe)"
    assert call_counts() == {"trainer.mean": {"served": 0, "left": {reason: 0}}}
    assert ours(torch.ones(2), torch.ones(2), 1) == 2
    assert call_counts() == {"trainer.mean": {"served": 0, "left": {reason: 1}}}


def test_an_optional_function_that_the_release_lacks_is_listed(load):
    load(SOURCE.replace("def mean", "def average"), optional=True)
    left = {"trainer has no trainer.formulas.mean": 0}
    assert call_counts() == {"trainer.mean": {"served": 0, "left": left}}


X, MASK = torch.tensor([1.0, 3.0, 8.0]), torch.tensor([True, True, False])
SCALED = SOURCE.replace("(x * mask)", "(scale * x * mask)")
UNKNOWN = "it is given scale, an argument that rlhf_ext does not know"


@pytest.mark.parametrize(
    ("parameters", "args", "kwargs", "expected", "served"),
    [
        ("x, mask, eps=1e-8, scale=1", (X, MASK), {}, 2, True),
        ("x, mask, eps=1e-8, scale=1", (X, MASK, 2, 1.0), {}, 1, True),
        ("x, mask, eps=1e-8, scale=1", (X, MASK, 2, 3), {}, 3, False),
        ("x, mask, eps=1e-8, scale=1", (X, MASK), {"scale": 3 * torch.ones(3)}, 6, False),
        ("x, mask, scale=1, eps=1e-8", (X, MASK, 1, 2), {}, 1, True),
        ("x, mask, scale=1, eps=1e-8", (X, MASK, 2), {}, 4, False),
        ("mask, x, *, scale=1, eps=1e-8", (MASK, X), {"eps": 2}, 1, True),
        ("x, mask, eps=2, scale=1", (X, MASK), {}, 1, True),
        ("x, mask, eps=0, scale=1, axes=(0,), by=None", (X, MASK, 0, 1, [0], None), {}, 2, True),
    ],
)
def test_a_call_is_read_by_the_trainers_signature(load, parameters, args, kwargs, expected, served):
    ours = load(SCALED.replace("x, mask, eps=1e-8", parameters))
    assert ours(*args, **kwargs) == expected
    counts = {"served": 1, "left": {}} if served else {"served": 0, "left": {UNKNOWN: 1}}
    assert call_counts() == {"trainer.mean": counts}
    assert inspect.signature(ours) == inspect.signature(sys.modules["trainer.formulas"].mean)


def test_a_keyword_that_the_trainer_takes_unnamed_is_left_to_it(load):
    ours = load(SCALED.replace("1e-8):", "1e-8, **more):\n    scale = more.get('scale', 1)"))
    assert (ours(X, MASK), ours(X, MASK, scale=3)) == (2, 6)
    assert call_counts() == {"trainer.mean": {"served": 1, "left": {UNKNOWN: 1}}}


def test_an_argument_that_the_trainer_dropped_takes_our_default(load):
    assert load(SOURCE.replace(", eps=1e-8", "").replace("eps", "1e-8"))(X, MASK) == 2
    assert call_counts()["trainer.mean"]["served"] == 1


@pytest.mark.parametrize(
    ("parameters", "args", "cause"),
    [
        ("x, mask, scale, eps=1e-8):", (X, MASK, 3), "it requires scale"),
        ("x, eps=1e-8):\n    mask, scale = x < 8, 3", (X,), "it no longer takes mask"),
    ],
)
def test_a_function_whose_calls_cannot_be_bound_is_left_to_the_trainer(
    load, capsys, parameters, args, cause
):
    ours = load(SCALED.replace("x, mask, eps=1e-8):", parameters))
    assert cause in capsys.readouterr().err
    assert ours(*args) == 6
    ((reason, calls),) = call_counts()["trainer.mean"]["left"].items()
    assert (cause in reason, calls) == (True, 1)


@pytest.mark.parametrize(
    ("args", "kwargs"), [((X,), {}), ((X, MASK, 1, 1), {}), ((X, MASK), {"x": X})]
)
def test_a_wrong_call_gets_the_trainers_own_error(load, args, kwargs):
    with pytest.raises(TypeError, match=r"^mean\(\)"):
        load(SOURCE)(*args, **kwargs)


def our_mean_and_count(x, mask, eps=1e-8):
    return our_mean(x, mask, eps), mask.sum()


def test_a_new_result_that_comes_with_a_new_argument_is_none_until_that_is_set(load):
    source = SOURCE.replace("1e-8", "1e-8, top=False")
    source = source.replace("+ eps)", "+ eps), mask.sum(), x.max() if top else None")
    ours = load(source, ours=our_mean_and_count)
    assert (ours(X, MASK), ours(X, MASK, top=True)) == ((2, 2, None), (2, 2, 8))
    assert call_counts()["trainer.mean"]["served"] == 1


def test_a_new_result_that_ours_does_not_compute_is_left_to_the_trainer(load):
    source = SOURCE.replace("+ eps)", "+ eps), mask.sum(), x.max()")
    assert load(source, ours=our_mean_and_count, optional=True)(X, MASK) == (2, 2, 8)


def test_a_result_that_an_older_release_lacks_is_dropped(load):
    assert load(SOURCE.replace("+ eps)", "+ eps),"), ours=our_mean_and_count)(X, MASK) == (2,)
    assert call_counts()["trainer.mean"]["served"] == 1


def test_binding_compiles_whole_and_once_and_lists_what_it_leaves(monkeypatch):
    monkeypatch.setattr(_counts, "_counts", defaultdict(Counter))
    graphs = []

    def theirs(scale=1, x=None, shift=2):
        return -scale * x - shift  # Its sign shows whose code ran.

    @or_host(theirs, "trainer.shifted")
    def ours(x, shift=0):
        return x + shift

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def step(x):
        return ours(1, x), ours(3, x), ours(x, x)

    for _ in range(3):
        torch.testing.assert_close(step(X), (X + 2, -3 * X - 2, -X * X - 2))
    assert len(graphs) == 1
    assert call_counts() == {"trainer.shifted": {"served": 0, "left": {UNKNOWN: 0}}}


def test_a_stranger_s_wrapper_is_probed_too(load):
    load(SOURCE)
    mean = sys.modules["trainer.formulas"].mean
    sys.modules["trainer.formulas"].mean = functools.wraps(mean)(lambda **given: 2 * mean(**given))
    with pytest.raises(ImportError, match=r"does not have the mean .*other results"):
        load(SOURCE)


@pytest.mark.parametrize(("autocast", "expected"), [(False, torch.bfloat16), (True, torch.float32)])
def test_cuda_s_autocast_widens_log_probs_as_it_does_the_host_s(autocast, expected):
    torch.set_autocast_enabled("cuda", autocast)
    try:
        with FakeTensorMode():
            logits = torch.empty(2, 3, dtype=torch.bfloat16, device="cuda")
            assert softmax_dtype(logits) == expected
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_only_a_call_that_is_not_served_goes_to_the_trainer():
    attempt = or_host(lambda work: "theirs", "trainer.attempt")(lambda work: work())
    logits = torch.zeros(3)
    assert attempt(lambda: "ours") == "ours"
    assert attempt(lambda: require(False, "no")) == "theirs"
    assert attempt(lambda: token_logprobs(logits, None)) == "theirs"
    assert attempt(lambda: token_logprobs(logits, torch.tensor(3))) == "theirs"
    with pytest.raises(ValueError, match="invalid literal"):
        attempt(lambda: int("a bug"))


def test_calls_are_counted_and_each_reason_is_said_once(capsys):
    @or_host(lambda logits, tokens: "theirs", "trainer.counted")
    def ours(logits, tokens):
        require_plain(logits)
        return token_logprobs(logits, tokens)

    for size in (2, 3):
        ours(torch.zeros(size), torch.tensor(0))
        ours(torch.zeros(size, 4), torch.zeros(9, dtype=torch.long))
    ours(torch.zeros(2, device="meta"), None)
    counts = call_counts()["trainer.counted"]
    shapes, device = counts["left"]
    assert counts == {"served": 2, "left": {shapes: 2, device: 1}}
    assert "tokens must have" in shapes
    assert "not for meta" in device
    assert capsys.readouterr().err.splitlines() == [
        f"rlhf_ext: trainer.counted runs the trainer's own code: {reason}. This is said once."
        for reason in counts["left"]
    ]


def test_cuda_tensors_in_a_build_without_cuda_kernels_are_told_of(monkeypatch, capsys):
    monkeypatch.setattr(_backend, "_cuda", None)
    monkeypatch.setattr(_backend, "no_cuda", "it was built without nvcc", raising=False)
    monkeypatch.setattr(_serving, "_obstacle", _backend.obstacle)  # Without its cache.
    monkeypatch.setattr(_serving, "Tensor", FakeTensor)
    ours = or_host(lambda first: "theirs", "trainer.on_cuda")(require_plain)
    with FakeTensorMode():
        assert ours(torch.empty(2, device="cuda")) == "theirs"
    assert "runs the trainer's own code: it was built without nvcc" in capsys.readouterr().err


def test_a_moved_module_and_a_missing_dependency_are_told_apart(load):
    with pytest.raises(ImportError, match="does not have the mean"):
        load(SOURCE, module="elsewhere")
    with pytest.raises(ImportError, match=r"installed, but .* No module named 'no_such_kernel'"):
        load("import no_such_kernel")


def test_the_docs_example_for_hand_written_loops():
    page = (ROOT / "docs" / "integrations.md").read_text("utf-8")
    (code,) = [c for c in re.findall(r"```python\n(.*?)```", page, re.S) if "next_done" in c]
    rewards, values = torch.randn(2, 30, 4, dtype=torch.float64)
    dones, next_done = (torch.rand(30, 4) < 0.2).double(), torch.tensor([0.0, 1, 0, 1])
    next_value = torch.randn(1, 4, dtype=torch.float64)
    names = {
        "args": type("Args", (), {"gamma": 0.9, "gae_lambda": 0.8}),
        **locals(),
        "torch": torch,
    }
    exec(code, names)

    for env in range(4):
        starts = sorted({0, *dones[:, env].nonzero().flatten().tolist()})
        for begin, end in zip(starts, [*starts[1:], 30], strict=True):
            last = next_value[0, env].item() if end == 30 and not next_done[env] else 0.0
            episode = (x[begin:end, env].tolist() for x in (rewards, values))
            expected = oracle.gae(*episode, 0.9, 0.8, last)
            assert names["advantages"][begin:end, env].tolist() == pytest.approx(expected)
