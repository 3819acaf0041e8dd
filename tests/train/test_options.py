"""The settings of sampling, of the optimiser and of the loss do what their names say."""

import copy

import pytest
import torch

from rlhf_ext import hf, masked_reduce
from rlhf_ext.train import PPOConfig
from tests.train import toys
from tests.train.test_saved_work import GRPO, first_gradient
from tests.train.test_teacher import rows_of
from tests.train.toys import PROMPTS, trainer_of, weights_of


@pytest.mark.parametrize("top_p", [None, 0.6])
@pytest.mark.parametrize(
    "reduction", [None, "token_mean", "seq_mean_token_mean", "seq_mean_token_sum", "sum"]
)
def test_the_gradient_under_a_reduction_and_top_p(reduction, top_p):
    model = toys.model(0.3).eval()
    settings = GRPO | {"reduction": reduction, "top_p": top_p, "micro_batch_size": 5}
    trainer = trainer_of(copy.deepcopy(model), lambda p, r: [*map(len, r)], **settings)
    rollout = trainer.rollout(PROMPTS)
    ids, attended, mask = rows_of(rollout)
    kept = torch.ones_like(rollout.logprobs)  # The share of the probability that top-p keeps.
    start = ids.shape[1] - kept.shape[1]
    for row, at in rollout.mask.nonzero().tolist() if top_p else ():
        before = ids[row, : start + at][attended[row, : start + at]]
        ranked = model(before[None]).logits[0, -1].detach().softmax(0).sort(descending=True)
        count = int((ranked.values.cumsum(0) < top_p).sum()) + 1
        assert rollout.tokens[row, at] in ranked.indices[:count]
        kept[row, at] = ranked.values[:count].sum()
    terms = -kept * rollout.advantages * hf.logprobs(model, ids, attended, mask)[:, start:]
    masked_reduce(terms, rollout.mask, reduction=reduction or "token_mean").backward()
    wanted = {f"model.{name}": weight.grad for name, weight in model.named_parameters()}
    scale = max(x.abs().max() for x in wanted.values())
    assert scale > 0.01
    found, _ = first_gradient(trainer, rollout)
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5 * scale)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [6, 5, 4, 3, 2, 1]),
        ({"warmup_steps": 3}, [2, 4, 6, 6, 4, 2]),
        ({"warmup_steps": 2, "schedule": "constant"}, [3, 6, 6, 6, 6, 6]),
        ({"warmup_steps": 6}, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_the_learning_rate(settings, rates):
    trainer = trainer_of(steps=6, learning_rate=6e-4, batch_size=2, **settings)
    assert [1e4 * row["learning_rate"] for row in trainer.train(PROMPTS)] == pytest.approx(rates)


def test_weight_decay_is_decoupled():
    model = toys.model()
    plain, decayed = (
        trainer_of(copy.deepcopy(model), epochs=1, weight_decay=x, **GRPO) for x in (0, 2)
    )
    start = weights_of(plain)
    for trainer in (plain, decayed):
        trainer.update(trainer.rollout(PROMPTS))
    wanted = {name: x - 0.01 * 2 * start[name] for name, x in weights_of(plain).items()}
    torch.testing.assert_close(weights_of(decayed), wanted)


def test_lora_alpha():
    assert PPOConfig().lora_alpha == 32
    trainer_of(model := toys.of_family("llama"), lora_rank=4, lora_alpha=6)
    assert model.model.layers[0].mlp.up_proj.scaling == {"default": 1.5}
