"""The ops beside the losses and advantages of TRL's `GRPOTrainer`."""

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import rlhf_ext
from tests.integrations.comparing import assert_agrees, exact_responses
from tests.train import toys

ROWS, LENGTH, GROUP = 12, 37, 4
SCORES = torch.randn(ROWS, generator=torch.Generator().manual_seed(0))
ROW_MEANS = {"reduction": "seq_mean_token_mean", "normalizer": ROWS}  # It counts empty rows.


class Trainer(GRPOTrainer):
    """Takes its log-probs from the test."""

    logprobs = None

    def _get_per_token_logps_and_entropies(self, *args, **kwargs):
        return self.logprobs, torch.zeros_like(self.logprobs), None


def trainer(folder, **settings):
    sizes = {"num_generations": GROUP, "max_completion_length": LENGTH}
    config = GRPOConfig(
        folder, per_device_train_batch_size=ROWS, use_cpu=True, bf16=False, **sizes, **settings
    )
    made = Trainer(
        toys.model(),
        lambda **_: SCORES.tolist(),
        config,
        Dataset.from_dict({"prompt": toys.PROMPTS[:1] * ROWS}),
        processing_class=toys.tokenizer(),
    )
    made.model.train()
    made.current_gradient_accumulation_steps = 1
    return made


@pytest.mark.parametrize(
    ("settings", "op", "options"),
    [
        ({"loss_type": "grpo"}, "ppo_loss", ROW_MEANS),
        ({"loss_type": "dr_grpo"}, "ppo_loss", {"normalizer": ROWS * LENGTH}),
        ({"loss_type": "dapo", "epsilon_high": 0.28}, "ppo_loss", {"clip_high": 0.28}),
        (
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05},
            "gspo_loss",
            ROW_MEANS | {"clip": 0.05},
        ),
        ({"loss_type": "cispo", "epsilon_high": 1.5}, "cispo_loss", {"max_ratio": 1.5}),
        ({"loss_type": "sapo"}, "sapo_loss", ROW_MEANS),
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_losses(tmp_path, settings, op, options, weighted):
    made, batch = trainer(tmp_path, **settings), exact_responses(torch.int64)
    made.use_vllm = made.vllm_importance_sampling_correction = weighted
    weights = batch.b[:, :1].exp() if weighted else None
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids"], batch.mask) | {
        "completion_mask": batch.mask,
        "advantages": SCORES.double(),
        "old_per_token_logps": batch.old,
        "importance_sampling_ratio": weights,
        "num_items_in_batch": batch.mask.sum(),
    }

    def theirs(new):
        made.logprobs = new
        return made._compute_loss(made.model, inputs)

    def ours(new):
        function = getattr(rlhf_ext, op)
        return function(new, batch.old, SCORES, batch.mask, weights=weights, **options)[0]

    within_limit = batch.old + (batch.new - batch.old).clamp(-3, 3)
    assert_agrees(ours, theirs, lambda f, leaf: f(leaf), within_limit)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_advantages(tmp_path, scale):
    made = trainer(tmp_path, scale_rewards=scale)
    expected = made._generate_and_score_completions(list(made.train_dataset))["advantages"]
    found = rlhf_ext.group_advantages(SCORES, GROUP, scale=scale, eps=1e-4)
    torch.testing.assert_close(found, expected)
