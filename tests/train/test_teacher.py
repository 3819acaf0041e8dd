"""A teacher adds its mean divergence to the loss, alone or beside a reward."""

import copy

import pytest
import torch

from rlhf_ext import hf, masked_reduce
from rlhf_ext.train import PPOConfig, PPOTrainer
from tests.hf.watching import watching
from tests.lm.templates import tokenizer_of
from tests.train import toys
from tests.train.test_saved_work import first_gradient
from tests.train.toys import PROMPTS, WORDS


def trainer_of(model, teacher, reward=None, **settings):
    return PPOTrainer(model, toys.tokenizer(), reward, PPOConfig(**settings), teacher=teacher)


def rows_of(rollout):
    episodes = rollout._episodes
    prompts = episodes.prompt_tokens, episodes.prompt_mask, episodes.prompt_mask & False
    responses = episodes.tokens, episodes.attended, episodes.mask
    return [torch.cat(pair, 1) for pair in zip(prompts, responses, strict=True)]


@pytest.mark.parametrize("kind", ["reverse_kl", "forward_kl", "jsd"])
@pytest.mark.parametrize("reward", [None, toys.goodness])
def test_the_gradient_is_the_rewards_plus_the_divergences(kind, reward):
    model, teacher = toys.model(0.2).eval(), toys.of_family("llama", hidden_size=8)
    settings = {
        "divergence": kind,
        "teacher_weight": 0.3,
        "temperature": 0.8,
        "micro_batch_size": 3,
    }
    trainer = trainer_of(copy.deepcopy(model), teacher, reward, epochs=1, **settings)
    rollout = trainer.rollout(PROMPTS * 2)
    rows = rows_of(rollout)
    divergences = hf.divergence(model, teacher, *rows, kind=kind, temperature=0.8)
    torch.testing.assert_close(
        trainer.divergences(rollout), divergences[:, -rollout.mask.shape[1] :]
    )
    (0.3 * (mean := masked_reduce(divergences, rows[2]))).backward()
    wanted = {f"model.{name}": weight.grad for name, weight in model.named_parameters()}
    if reward:
        plain = toys.trainer_of(copy.deepcopy(model), epochs=1, **settings)
        own, _ = first_gradient(plain, plain.rollout(PROMPTS * 2))
        wanted = {name: wanted[name] + own[name] for name in own}
    found, metrics = first_gradient(trainer, rollout)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-6)
    assert metrics["divergence"] == pytest.approx(mean.item(), rel=1e-5)
    assert all((key in metrics) == bool(reward) for key in ("score", "kl", "policy_loss", "beta"))
    assert all(weight.grad is None for weight in teacher.parameters())


@pytest.mark.parametrize("reward", [None, toys.goodness])
def test_each_model_makes_no_more_passes_than_it_must(reward):
    model, teacher = toys.model(), toys.model()
    trainer = trainer_of(model, teacher, reward, epochs=3, micro_batch_size=2)
    rollout = trainer.rollout(PROMPTS)
    with watching(model) as own, watching(teacher) as theirs:
        trainer.update(rollout)
    assert (len(own), len(theirs)) == (6, 2)


def test_a_response_that_no_reward_judges_is_still_taught():
    model, teacher, found = toys.model(0.2), toys.model(0.4), []
    for reward in (None, lambda responses: [1.0, *[None] * (len(responses) - 1)]):
        trainer = trainer_of(copy.deepcopy(model), teacher, reward, epochs=1)
        found.append(trainer.update(trainer.rollout(PROMPTS))["divergence"])
    assert found[0] == pytest.approx(found[1], rel=1e-5)


@pytest.mark.parametrize("sizes", [(8, 12), (12, 8), (11, 16)])
def test_heads_that_are_padded_to_different_sizes(sizes):
    model, teacher = (toys.of_family("llama", vocab_size=size) for size in sizes)
    trainer = trainer_of(model, teacher, max_response_tokens=3)
    rollout = trainer.rollout(PROMPTS * 8)
    assert (rollout.tokens >= len(WORDS)).any() == (sizes[0] > len(WORDS))
    known = rollout.select((rollout.tokens < len(WORDS)).all(1))
    ids, attended, mask = rows_of(known)
    wanted = hf.divergence(model, teacher, ids, attended, mask, vocab_size=len(WORDS))[mask]
    torch.testing.assert_close(trainer.divergences(known)[known.mask], wanted)
    assert trainer.update(rollout)["divergence"] > 0


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4, "bf16": True}], ids=str)
def test_the_divergence_falls(device, settings):
    model, teacher = toys.model(0.2).to(device), toys.model(0.4).to(device, torch.bfloat16)
    trainer = trainer_of(model, teacher, learning_rate=0.01, max_response_tokens=4, **settings)
    before = trainer.evaluate(PROMPTS * 8)
    list(trainer.train(PROMPTS))
    assert list(before) == ["eval/divergence"]
    assert trainer.evaluate(PROMPTS * 8)["eval/divergence"] < before["eval/divergence"] / 2


def test_a_teacher_that_cannot_teach_is_refused(tmp_path):
    model, other = toys.model(), toys.of_family("llama", vocab_size=300)
    tokenizer_of("").save_pretrained(other.name_or_path or tmp_path)
    other.config.save_pretrained(tmp_path)
    other.name_or_path = str(tmp_path)
    for teacher, words in [
        ("gpt2", "teacher must be a loaded causal LM"),
        (model, "another model"),
        (toys.classifier(["a"]), "teacher must be a causal LM with its output layer"),
        (toys.of_family("llama", vocab_size=5), "it takes 5 ids and the tokenizer has 8"),
        (other, "the model's tokenizer, but the id 1 is"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            trainer_of(model, teacher)


def test_a_checkpoint_does_not_resume_without_its_teacher(tmp_path):
    trainer_of(model := toys.model(), toys.model(), toys.goodness).save(tmp_path / "state")
    with pytest.raises(ValueError, match="is of a run with a teacher"):
        toys.trainer_of(model).load(tmp_path / "state")
