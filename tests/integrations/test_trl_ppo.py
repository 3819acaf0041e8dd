"""TRL 1.12's PPO, its last, against the ops on its own batches. All of it is inline in `train`."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import (
    GPT2Config,
    GPT2ForSequenceClassification,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
)
from trl.experimental.ppo import PPOConfig, PPOTrainer

import rlhf_ext
from rlhf_ext.integrations import trl as adapter
from tests.integrations.comparing import with_ops_seen


def train(tmp_path, **options):
    """The tensors among the locals of `train`, each time that it is about to call backward."""
    torch.manual_seed(0)
    words = {word: i for i, word in enumerate(["<pad>", "<eos>", *"abcdefghij"])}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(words)), pad_token="<pad>", eos_token="<eos>"
    )
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "vocab_size": len(words)}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = GPT2Config(num_labels=1, initializer_range=0.2, **sizes, **ids)
    policy, reference = GPT2LMHeadModel(config), GPT2LMHeadModel(config)
    reward, critic = (GPT2ForSequenceClassification(config) for _ in range(2))
    settings = PPOConfig(
        output_dir=tmp_path,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        total_episodes=32,
        per_device_train_batch_size=16,
        num_ppo_epochs=3,
        learning_rate=0.03,
        response_length=8,
        stop_token="eos",
        num_sample_generations=0,
        gamma=0.98,
        **options,
    )
    prompts = Dataset.from_dict({"input_ids": torch.randint(2, 12, (32, 4)).tolist()})
    trainer = PPOTrainer(
        settings, tokenizer, policy, reference, reward, prompts, critic, None, prompts
    )
    steps, backward = [], trainer.accelerator.backward

    def record(loss):
        names = inspect.currentframe().f_back.f_locals
        step = SimpleNamespace(
            **{k: v.detach().clone() for k, v in names.items() if torch.is_tensor(v)}
        )
        step.rows = names["micro_batch_inds"]
        step.gradients = torch.autograd.grad(
            loss, [names["logits"], names["vpred"]], retain_graph=True
        )
        steps.append(step)
        backward(loss)

    trainer.accelerator.backward = record
    trainer.train()
    return settings, steps


@pytest.mark.parametrize(("estimator", "whiten_rewards"), [("k1", False), ("k3", True)])
def test_the_ops_give_its_advantages_and_losses(tmp_path, estimator, whiten_rewards):
    settings, steps = train(tmp_path, kl_estimator=estimator, whiten_rewards=whiten_rewards)
    close, clipped = torch.testing.assert_close, []
    for theirs in steps:
        # Its critic, and the score, go one position past the last token.
        mask, longer = ~theirs.padding_mask, ~theirs.padding_mask_p1
        assert not torch.equal(mask, longer)
        kl = {"beta": settings.kl_coef, "estimator": estimator}
        rewards, _ = rlhf_ext.kl_rewards(
            theirs.scores, theirs.logprobs, theirs.ref_logprobs, longer, **kl
        )
        if whiten_rewards:
            rewards = rlhf_ext.whiten(rewards, longer, keep_mean=True)
        discounts = {"gamma": settings.gamma, "lam": settings.lam}
        advantages, returns = rlhf_ext.gae(rewards, theirs.values, longer, **discounts)
        advantages = rlhf_ext.whiten(advantages, mask)
        close((rewards, advantages, returns), (theirs.rewards, theirs.advantages, theirs.returns))

        rows, leaves = theirs.rows, [theirs.logits.requires_grad_(), theirs.vpred.requires_grad_()]
        logprobs = rlhf_ext.token_logprobs(leaves[0], theirs.mb_responses, mask[rows])
        actor, stats = rlhf_ext.ppo_loss(
            logprobs, theirs.mb_logprobs, advantages[rows], mask[rows], clip=settings.cliprange
        )
        critic, critic_stats = rlhf_ext.value_loss(
            leaves[1], theirs.mb_values, returns[rows], longer[rows], clip=settings.cliprange_value
        )
        close((actor, critic), (theirs.pg_loss, theirs.vf_loss))
        close(critic_stats["clip_fraction"], theirs.vf_clipfrac)
        close(torch.autograd.grad(actor + settings.vf_coef * critic, leaves), theirs.gradients)
        clipped.append(min(stats["clip_fraction"], critic_stats["clip_fraction"]))
    assert len(steps) == 6
    assert max(clipped) > 0


def test_it_trains_the_same_when_patched(tmp_path):
    _, expected = train(tmp_path)
    adapter.patch()
    try:
        (_, found), seen = with_ops_seen(lambda: train(tmp_path))
    finally:
        adapter.unpatch()
    assert seen == {"token_logprobs", "token_logprobs_backward"}
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours.responses, theirs.responses)
        # Adam magnifies the rounding of small gradients.
        torch.testing.assert_close(ours.loss, theirs.loss, rtol=0, atol=1e-3)
