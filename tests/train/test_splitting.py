"""However a batch is split over passes and processes, the result is the same."""

import pytest
import torch

from rlhf_ext._cli import main
from tests.launching import launch
from tests.train import one_update, toys
from tests.train.toys import PROMPTS, trainer_of


def assert_same_update(found, wanted):
    assert found["responses"] == wanted["responses"]
    assert found["metrics"] == pytest.approx(wanted["metrics"], rel=1e-4, abs=1e-6)
    # Adam hides a gradient's scale, so that is compared too.
    torch.testing.assert_close(found["gradient"], wanted["gradient"], rtol=1e-4, atol=1e-6)
    # The weights move by 1e-2 an epoch.
    torch.testing.assert_close(found["weights"], wanted["weights"], rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "settings",
    [
        *({"micro_batch_size": size} for size in (1, 2, 3, 5, 100)),
        {"sampling_batch_size": 3},
        {"gradient_checkpointing": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("method", one_update.METHODS)
@pytest.mark.mostly_slow
def test_in_one_process(settings, method):
    settings = settings | one_update.METHODS[method]
    whole = one_update.run(**one_update.METHODS[method])
    assert len({len(text.split()) for text in whole["responses"]}) > 3
    assert 0 < whole["metrics"]["cut_off"] < 1
    assert 0 < whole["metrics"]["clip_fraction"] < 1 or method == "lora"  # SAPO has no clip.
    assert_same_update(one_update.run(**settings), whole)


@pytest.mark.slow
def test_in_two_processes_with_ddp_and_with_fsdp(tmp_path):
    done = launch("fork", "tests.train.one_update", tmp_path)
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for method, settings in one_update.METHODS.items():
        alone = one_update.run(**settings)
        for key in ((method, False), (method, True)):
            assert_same_update(first[key], alone)
            torch.testing.assert_close(
                first[key]["weights"], second[key]["weights"], rtol=0, atol=0
            )
            assert first[key]["metrics"] == second[key]["metrics"]
    for name, other in one_update.OTHERS.items():
        wanted = other()
        for fsdp in (False, True):
            torch.testing.assert_close(first[name, fsdp], wanted, rtol=0, atol=2e-5)
    assert first["held", False] == (1, 1)
    assert max(*first["held", True], *second["held", True]) < 0.6
    assert first["failure"] == "process 1 stopped: no score today"
    assert second["failure"] == "no score today"


@pytest.mark.slow
def test_the_command_goes_on_in_two_processes_what_it_began_in_one(tmp_path, monkeypatch):
    flags = [*toys.flags(tmp_path), "--batch-size=7"]
    assert main([*flags, f"--out={tmp_path}/one"]) == 0
    with monkeypatch.context() as patch:
        goodness, calls = toys.goodness, iter(range(3))  # Two batches before, and one step.
        patch.setattr(toys, "goodness", lambda *texts: (next(calls), goodness(*texts))[1])
        assert main([*flags, f"--out={tmp_path}/two"]) == 1
    done = launch("accelerate", "rlhf_ext", "train", f"--out={tmp_path}/two", "--resume")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Resuming after step 1") == 1
    found, wanted = (toys.metrics_of(tmp_path / name) for name in ("two", "one"))
    assert found == [pytest.approx(row, rel=1e-3, abs=1e-5) for row in wanted]


def test_gradient_checkpointing_keeps_less_and_leaves_the_model_alone():
    kept = []
    for on in (False, True):
        model, sizes = toys.model(), []
        trainer = trainer_of(model, gradient_checkpointing=on)
        rollout = trainer.rollout(PROMPTS * 8)

        def note(tensor, sizes=sizes):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trainer.update(rollout)
        kept.append(sum(sizes))
        assert not any("forward" in vars(module) for module in model.modules())
    assert kept[1] < kept[0] / 4


def test_bfloat16_learns_on_float32_weights(device):
    model, dtypes = toys.model().to(device), set()
    settings = {"steps": 20, "learning_rate": 0.01, "beta": 0.05, "max_response_tokens": 6}
    trainer = trainer_of(model, bf16=True, gradient_checkpointing=True, cut_off="score", **settings)
    model.transformer.h[0].mlp.c_fc.register_forward_hook(lambda _, __, y: dtypes.add(y.dtype))
    assert list(trainer.train(PROMPTS))[-1]["score"] > 4
    assert dtypes == {torch.bfloat16}
    assert model.dtype == trainer.rollout(PROMPTS).values.dtype == torch.float32
