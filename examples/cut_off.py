"""What treating a cut-off response as ended does to the critic, and what lambda trades.

The task is a random walk, written by a language model whose tokens are the places 0 to 6. From 1
to 5 it steps left or right with equal odds. It ends at 0 with score 0, or at 6 with score 1, so the
true value of place p is p / 6. The policy stays as it is, and `PPOTrainer` trains the critic.

    python examples/cut_off.py [PLOT.svg]
"""

import math
import sys
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from rlhf_ext import gae
from rlhf_ext.train import PPOConfig, PPOTrainer

LAST = 6
STARTS = [str(place) for place in range(1, LAST)]
TRUE_VALUES = torch.arange(1, LAST) / LAST
LIMIT = 4  # Steps. Most walks are longer.
LAMBDAS = torch.linspace(0, 1, 11)


def reached_the_right(_: list[str], responses: list[str]) -> list[float]:
    return [float(walk.endswith(str(LAST))) for walk in responses]


@torch.no_grad()
def walker(**settings: Any) -> PPOTrainer:
    """The model's last hidden state is its place, one-hot, so the value head is a table."""
    words = Tokenizer(models.WordLevel({str(place): place for place in range(LAST + 1)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    width = LAST + 2
    sizes = {"hidden_size": width, "intermediate_size": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=LAST + 1, num_hidden_layers=1, eos_token_id=[0, LAST], **sizes)
    model = LlamaForCausalLM(config).requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(LAST + 1, width))
    model.model.norm.weight.fill_(1 / math.sqrt(width))
    distance = (torch.arange(LAST + 1)[:, None] - torch.arange(width)).abs()
    model.lm_head.weight.copy_(torch.where(distance == 1, 0.0, -50.0))
    # The trainer wants a weight to train. This one only ever multiplies 0.
    model.model.layers[0].mlp.down_proj.weight.requires_grad_()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    return PPOTrainer(
        model, tokenizer, reached_the_right, PPOConfig(beta=0, target_kl=None, **settings)
    )


def learned_values(cut_off: str) -> Tensor:
    """`"score"` ends a walk at the limit, and pays it the 0 that it has earned by then."""
    settings = {"steps": 120, "batch_size": 250}
    trainer = walker(cut_off=cut_off, max_response_tokens=LIMIT, **settings)
    for _ in trainer.train(STARTS):
        pass
    return trainer.rollout(STARTS).values[:, 0]


def bias_and_variance(critic: Tensor) -> tuple[Tensor, Tensor]:
    """Of a first step's advantage, for each of `LAMBDAS`, over walks that go on to their end.

    The bias leaves out the critic's error at the start, which is the same for both moves: a
    baseline, which moves no gradient.
    """
    rollout = walker(max_response_tokens=120).rollout(STARTS * 2000)
    start, moved_to = torch.tensor(list(map(int, rollout.prompts))), rollout.tokens[:, 0]
    places = torch.cat([start[:, None], rollout.tokens[:, :-1]], -1)
    values = torch.nn.functional.pad(critic, (1, 1))[places]
    moves = [(start == p) & (moved_to == p + step) for p in range(1, LAST) for step in (-1, 1)]
    biases, variances = [], []
    for lam in LAMBDAS.tolist():
        advantages, _ = gae(rollout.rewards, values, rollout.mask, lam=lam)
        errors = advantages[:, 0] + values[:, 0] - moved_to / LAST
        biases.append(torch.stack([errors[move].mean() for move in moves]).square().mean().sqrt())
        variances.append(torch.stack([errors[move].var() for move in moves]).mean())
    return torch.stack(biases), torch.stack(variances)


def main(plot: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    values, biases, variances = figure.subplots(1, 3)
    values.plot(range(1, LAST), TRUE_VALUES, "k--", label="true")
    print(f"{'true':<18}", *(f"{value:.3f}" for value in TRUE_VALUES))
    for cut_off, name in (("bootstrap", "bootstrapped"), ("score", "treated as ended")):
        critic = learned_values(cut_off)
        print(f"{name:<18}", *(f"{value:.3f}" for value in critic))
        values.plot(range(1, LAST), critic, "o-", label=name)
        for axes, curve in zip((biases, variances), bias_and_variance(critic), strict=True):
            axes.plot(LAMBDAS, curve, "o-", markersize=4)
    values.set(title="The critic's values", xlabel="place", xticks=range(1, LAST))
    values.legend(frameon=False)
    biases.set(title="Bias of the advantage (RMS)", xlabel="λ")
    variances.set(title="Variance of the advantage", xlabel="λ")
    figure.savefig(plot, metadata={"Date": None})
    print(f"Wrote {plot}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "cut_off.svg"))
