"""Runs under TRL 1.12, 1.16 and 1.21, whose functions differ."""

import pytest
import torch
from trl.experimental.cpo import cpo_trainer
from trl.trainer import utils as theirs

from rlhf_ext.integrations import call_counts
from rlhf_ext.integrations import trl as ours
from tests.integrations.comparing import assert_agrees, assert_probes_hold, with_ops_seen

BOTH = "selective_log_softmax_and_entropy"
MASK = torch.tensor([[1, 1, 0, 1, 0]] * 3)
# Only where TRL has them.
OPTIONS = [{}, {"temperature": 0.5, "row_mask": MASK}][: 1 + hasattr(theirs, BOTH)]
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])


@pytest.fixture(autouse=True)
def _unpatched_afterwards():
    yield
    ours.unpatch()


def pair(name):
    return getattr(ours, name), getattr(theirs, name)


@dtypes
@pytest.mark.parametrize("options", OPTIONS)
def test_logprobs(dtype, options):
    logits, index = torch.randn(3, 6, 301).to(dtype), torch.randint(301, (3, 5))
    call = lambda f, leaf: f(leaf[:, :-1], index, **options)  # noqa: E731
    assert_agrees(*pair("selective_log_softmax"), call, logits)


@dtypes
@pytest.mark.parametrize("shape", [(), (7,), (2, 3, 4)])
def test_entropy(dtype, shape):
    logits = (3 * torch.randn(*shape, 301)).to(dtype)
    assert_agrees(*pair("entropy_from_logits"), lambda f, leaf: f(leaf, chunk_size=5), logits)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("trains_entropy", [True, False])
def test_both(options, trains_entropy):
    def separately(logits, index, trains):
        entropy = theirs.entropy_from_logits(logits)
        return theirs.selective_log_softmax(logits, index), entropy if trains else entropy.detach()

    index = torch.randint(301, (3, 5))
    call = lambda f, leaf: f(leaf, index, trains_entropy, **options)  # noqa: E731
    functions = (getattr(ours, BOTH), getattr(theirs, BOTH, separately))
    assert_agrees(*functions, call, torch.randn(3, 5, 301))


def test_the_probes():
    assert_probes_hold(ours._HOST.probes)


def test_what_this_release_lacks_is_listed_and_nothing_else():
    present = {
        BOTH: hasattr(theirs, BOTH),
        "ChunkedLogProbFunction": hasattr(theirs, "_use_triton"),
    }
    for name, is_there in present.items():
        reasons = call_counts().get(f"trl.{name}", {"left": {}})["left"]
        assert any(" has no " in reason for reason in reasons) != is_there
    assert not any(probe.ours.refusal for probe in ours._HOST.probes.values())


def test_several_indices_a_position_are_left_to_trl():
    index = torch.randint(301, (3, 5, 4))
    call = lambda f, leaf: f(leaf, index)  # noqa: E731
    assert_agrees(*pair("selective_log_softmax"), call, torch.randn(3, 5, 301), served=False)


def test_a_patch_takes_the_chosen_devices_and_can_be_undone(capsys):
    original = theirs.selective_log_softmax

    def seen():
        arguments = {"logits": torch.randn(2, 3, 9), "index": torch.randint(9, (2, 3))}
        return with_ops_seen(lambda: cpo_trainer.selective_log_softmax(**arguments))[1]

    ours.patch()
    ours.patch()
    assert capsys.readouterr().err.count(" on cpu and cuda: selective_log_softmax") == 1
    assert seen() == {"token_logprobs"}
    ours.patch(devices=["cuda"])
    assert seen() == set()
    assert (
        "cpu is not among the devices of patch()"
        in call_counts()["trl.selective_log_softmax"]["left"]
    )
    ours.unpatch()
    assert cpo_trainer.selective_log_softmax is theirs.selective_log_softmax is original


@pytest.mark.gpu
@pytest.mark.parametrize("agrees", [True, False])
def test_on_a_gpu_the_probe_decides(monkeypatch, agrees):
    monkeypatch.setattr(ours, "_obstacles", {})
    if not agrees:
        compute = ours._compute
        monkeypatch.setattr(ours, "_compute", lambda *args: [x + 1 for x in compute(*args)])
    logits, index = torch.randn(2, 3, 9).cuda(), torch.randint(9, (2, 3)).cuda()
    expected = theirs.selective_log_softmax(logits, index)
    ours.patch()
    theirs.selective_log_softmax(logits, index)
    found, seen = with_ops_seen(lambda: theirs.selective_log_softmax(logits, index))
    torch.testing.assert_close(found, expected)
    assert bool(seen) == agrees


@pytest.mark.parametrize("devices", ["cpu", [], ["cuda:0"]])
def test_bad_devices(devices):
    with pytest.raises(ValueError, match="devices must be a list"):
        ours.patch(devices=devices)
