"""`rlhf-ext bench`: what it chooses, checks, prints and writes. No test here looks at a time."""

import json

import pytest
import torch

import rlhf_ext
from rlhf_ext._bench import chunked, eager, results, timing
from rlhf_ext._bench.contenders import Contender, built_in, floor, running
from rlhf_ext._bench.memory import peak_memory
from rlhf_ext._bench.workloads import DTYPES, MASK_DTYPES, OPS, SCANS, Inputs, Workload
from rlhf_ext._cli import _bench as command
from rlhf_ext._cli import main

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(command, "_ROUNDS", 1)


def bench(tmp_path, *flags):
    assert main(["bench", "--json", str(tmp_path / "out.json"), *flags]) == 0
    return json.loads((tmp_path / "out.json").read_text())


def test_every_op_has_a_workload():
    assert sorted(OPS) == sorted(rlhf_ext.reference.__all__)


@pytest.mark.parametrize(("dtype", "mask"), list(zip(DTYPES, [*MASK_DTYPES, "bool"], strict=True)))
def test_every_contender_is_right_and_is_reported(tmp_path, capsys, device, dtype, mask):
    flags = ["--shapes", "5x70", "6X8x1,000", "--dtypes", dtype, "--mask-dtype", mask]
    written = bench(tmp_path, *flags, "--device", device.type)
    printed = capsys.readouterr().out
    assert written["format"] == 1
    assert written["machine"]["versions"]["torch"] == torch.__version__
    assert {result["op"] for result in written["results"]} == set(OPS)
    for result in written["results"]:
        assert result["left_out"] == {}
        assert list(result["contenders"])[:2] == ["rlhf_ext", "eager"]
        assert "\n".join(results.table(result, device.type == "cuda")) in printed
    # A single turn may find the host behind, and then has no device time.
    on_device = [result["contenders"]["rlhf_ext"]["device_us"] for result in written["results"]]
    assert any(on_device) == (device.type == "cuda")


@pytest.mark.slow
def test_compile_adds_a_contender(tmp_path):
    flags = ["--ops", "gae", "--shapes", "2x96", "--compile", "--device", "cpu"]
    (result,) = bench(tmp_path, *flags)["results"]
    assert list(result["contenders"]) == ["rlhf_ext", "eager", "chunked", "torch.compile", "floor"]
    assert result["bytes"] == 2 * 96 * (4 + 4 + 1 + 4 + 4)


def test_forward_only(tmp_path):
    written = bench(tmp_path, "--ops", "ppo_loss", "exact_kl", "--shapes", "2x8", "--forward-only")
    assert [result["backward"] for result in written["results"]] == [False, False]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shapes", "64"], "two or three positive sizes"),
        (["--shapes", "0x8"], "two or three positive sizes"),
        (["--ops", "gea"], "invalid choice"),
        (["--json", "missing/out.json"], "cannot write"),
        (["--json", "."], "cannot write"),
        (["--device", "tpu"], "--device must be"),
        (["--device", "cuda:99"], "torch sees"),
        (["--ops", "linear_logprobs", "--shapes", "8x8"], "needs a shape of 3 sizes"),
        (["--ops", "gae", "--shapes", "8x8", "8x8x8"], "none of --ops takes"),
        (["--ops", "gae", "--shapes", "100000000x100000000"], "does not fit in memory"),
    ],
)
def test_bad_flags(capsys, flags, message):
    try:
        status = main(["bench", *flags])
    except SystemExit as stop:
        status = stop.code
    assert status != 0
    assert message in capsys.readouterr().err


def test_a_wrong_or_failing_rival_is_not_timed():
    inputs = Inputs(Workload("masked_kl", (4, 16), backward=True), CPU)

    def steeper(x, *rest):
        loss = eager.masked_kl(x, *rest)
        return 2 * loss - loss.detach()

    rivals = {
        "value": lambda *args: eager.masked_kl(*args) + 1e-3,
        "gradient": steeper,
        "nan": lambda *args: eager.masked_kl(*args) * torch.nan,
        "raises": lambda *args: 1 / 0,
    }
    others = [running(name, function, inputs) for name, function in rivals.items()]
    contest = timing.Timing(inputs, [*built_in(inputs, False), *others], 0.01, 1)
    contest.run()
    result = contest.result()
    assert list(result["contenders"]) == ["rlhf_ext", "eager", "floor"]
    assert list(result["left_out"]) == list(rivals)
    assert "not timed: ZeroDivisionError" in "".join(results.table(result, False))


def test_a_wrong_result_of_ours_is_an_error(monkeypatch, capsys):
    monkeypatch.setattr(rlhf_ext, "whiten", lambda x, mask: x)
    assert main(["bench", "--ops", "whiten", "--shapes", "4x16"]) == 1
    assert "rlhf_ext on whiten, 4 x 16, float32: wrong result" in capsys.readouterr().err


def test_turns_are_interleaved_and_a_slow_rival_s_are_spread(monkeypatch):
    inputs = Inputs(Workload("whiten", (2, 4)), CPU)
    answer, order = inputs.run(eager.whiten), []
    fast, slow = Contender("rlhf_ext", lambda: answer), Contender("slow", lambda: answer)
    monkeypatch.setattr(timing, "floor", lambda *_: None)
    monkeypatch.setattr(timing.Clock, "once", lambda _, call: 5.0 if call is slow.call else 1e-3)
    monkeypatch.setattr(
        timing.Clock, "whole_call", lambda _, call, expected: order.append("sf"[call is fast.call])
    )
    timing.Timing(inputs, [fast, slow], 1, 9).run()
    assert "".join(order) == "sfff" * 3


@pytest.mark.parametrize(
    ("workload", "copies", "sums"),
    [
        (Workload("gae", (4, 8)), 2, 0),
        (Workload("rollout_gae", (4, 8)), 2, 1),
        (Workload("ppo_loss", (4, 8), backward=True), 1, 2),
        (Workload("token_logprobs_and_entropy", (4, 8)), 0, 1),
    ],
)
def test_what_the_floor_moves(workload, copies, sums):
    inputs = Inputs(workload, CPU)
    copied, summed = floor(inputs, inputs.run(getattr(rlhf_ext, workload.op))).call()
    assert (len(copied), len(summed)) == (copies, sums)
    assert not {x.data_ptr() for x in copied} & {x.data_ptr() for x in inputs.args}


@pytest.mark.parametrize("op", SCANS)
@pytest.mark.parametrize("shape", [(3, 64), (3, 65), (2, 4100), (96, 5), (33, 1024)])
def test_the_chunked_scans(op, shape):
    inputs = Inputs(Workload(op, shape, dtype="float64"), CPU)
    torch.testing.assert_close(inputs.run(getattr(chunked, op)), inputs.run(getattr(rlhf_ext, op)))


def test_peak_memory_sees_what_was_freed_again(device):
    with peak_memory(device) as peak:
        torch.ones(50_000_000, dtype=torch.uint8, device=device)
    assert 49e6 < peak.bytes < 60e6


@pytest.mark.parametrize(
    ("x", "text"), [(1234.5, "1,230"), (99.96, "100"), (9.5, "9.50"), (0.01234, "0.0123"), (0, "0")]
)
def test_figures(x, text):
    assert results.figure(x) == text
