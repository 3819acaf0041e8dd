"""Work that adds nothing is left out, and the update is the same."""

import copy

import pytest
import torch

from rlhf_ext._settings import migrated
from rlhf_ext.train import _loss, _objectives
from tests.hf.watching import watching
from tests.train import toys
from tests.train.toys import PROMPTS, trainer_of, weights_of

GRPO = {"advantage": "grpo", "samples_per_prompt": 4, "beta": 0.0, "learning_rate": 0.01}


def first_gradient(trainer, rollout):
    """Updates, and returns the first epoch's gradient and the metrics."""
    adam, gradients = trainer._models.adam, []

    def note(*_):
        gradients.append({n: w.grad.clone() for n, w in adam.weights.items() if w.grad is not None})

    with adam._inner.register_step_pre_hook(note):
        metrics = trainer.update(rollout)
    return gradients[0], metrics


def tied_for_cats(prompts, responses):
    return [row**2 * ("dog" in prompt) for row, prompt in enumerate(prompts)]


def test_at_a_beta_of_0_there_is_no_reference_unless_it_is_asked_for():
    model = toys.model(0.2)
    plain, measured = (trainer_of(copy.deepcopy(model), **GRPO, measure_kl=x) for x in (None, True))
    rows = [[x.update(x.rollout(PROMPTS)) for _ in range(2)][-1] for x in (plain, measured)]
    assert rows[1].pop("kl") != 0
    assert rows[0] == rows[1]
    torch.testing.assert_close(weights_of(plain), weights_of(measured), rtol=0, atol=0)
    assert plain.rollout(PROMPTS).kl.isnan().all()
    with pytest.raises(AttributeError, match="set measure_kl"):
        _ = plain.reference_model
    with pytest.raises(ValueError, match="measure_kl must not be off"):
        trainer_of(measure_kl=False)


def test_a_run_of_an_earlier_release_goes_on_measuring():
    assert migrated({"format": 4, "beta": 0.0}, "train")["measure_kl"]
    assert "measure_kl" not in migrated({"format": 5, "beta": 0.0}, "train")


def test_the_reference_does_not_run_while_it_is_the_policy():
    trainer = trainer_of()
    with watching(trainer.reference_model) as shapes:
        trainer.update(trainer.rollout(PROMPTS))
        assert not shapes
        trainer.rollout(PROMPTS)
    assert shapes


@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        *(({"objective": name}, 8) for name in _objectives.OBJECTIVES),
        ({"advantage": "rloo", "reduction": "seq_mean_token_sum"}, 8),
        ({"beta": 0.1}, 16),
        ({"entropy_weight": 0.1}, 16),
    ],
    ids=str,
)
def test_tied_groups_get_a_pass_only_if_another_term_needs_it(monkeypatch, settings, passes):
    model, results = toys.model(0.2), []
    for skips in (True, False):
        if not skips:
            monkeypatch.setattr(_loss.BatchLoss, "_needed", lambda self: self.old.mask.any(-1))
        own = copy.deepcopy(model)
        trainer = trainer_of(own, tied_for_cats, epochs=1, micro_batch_size=1, **GRPO | settings)
        rollout = trainer.rollout(PROMPTS)
        with watching(own) as shapes:
            results.append(first_gradient(trainer, rollout))
        assert len(shapes) == (passes if skips else 16)
    torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-5, atol=1e-7)
    for _, metrics in results:
        metrics.pop("sampler_gap")  # It is over the tokens that get a pass.
    assert results[0][1] == pytest.approx(results[1][1], rel=1e-5, abs=1e-7)


def test_adam_goes_on_moving_when_all_groups_are_tied(monkeypatch):
    model, results = toys.model(0.2), []
    for skips in (True, False):
        if not skips:
            monkeypatch.setattr(_loss.BatchLoss, "_needed", lambda self: self.old.mask.any(-1))
        trainer = trainer_of(copy.deepcopy(model), tied_for_cats, weight_decay=0.1, **GRPO)
        trainer.update(trainer.rollout(["a dog"]))
        results += [weights_of(trainer), trainer.update(trainer.rollout(["cat"])).keys()]
        results.append(weights_of(trainer))
    torch.testing.assert_close(results[2], results[5], rtol=0, atol=0)
    assert results[1] == results[4]
    assert not any(torch.equal(results[0][name], weight) for name, weight in results[2].items())
