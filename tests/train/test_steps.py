"""What the trainer offers to the code around it."""

import copy

import torch

from tests.train import toys
from tests.train.toys import PROMPTS, trainer_of


def test_the_reference_model_stays_the_starting_one():
    model = toys.model()
    start = copy.deepcopy(model.state_dict())
    trainer = trainer_of(model, steps=1, learning_rate=0.01)
    list(trainer.train(PROMPTS))
    torch.testing.assert_close(trainer.reference_model.state_dict(), start, rtol=0, atol=0)
    assert not torch.equal(model.lm_head.weight, start["lm_head.weight"])


def test_rewind_draws_an_unused_rollout_again(tmp_path):
    model = toys.model()
    trainer = trainer_of(copy.deepcopy(model))
    trainer.update(trainer.rollout(PROMPTS))
    unused = trainer.rollout(PROMPTS).responses
    for rewind in (True, False):
        trainer.save(tmp_path / "state", rewind=rewind)
        resumed = trainer_of(copy.deepcopy(model))
        resumed.load(tmp_path / "state")
        assert (resumed.rollout(PROMPTS).responses == unused) == rewind
