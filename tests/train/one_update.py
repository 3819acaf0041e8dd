"""Updates on a fixed batch of ragged responses, in this process or under a launcher."""

import dataclasses
import functools
import sys

import torch

from rlhf_ext._runs import Ranks, laid_out_as
from rlhf_ext._runs._sharding import whole
from rlhf_ext.train import PPOConfig, PPOTrainer
from tests.train import toys

PROMPTS = (toys.PROMPTS * 3)[:11]
METHODS = {
    "ridge": {},
    "paper": {"critic": "paper"},
    "lora": {"lora_rank": 2, "advantage": "grpo", "samples_per_prompt": 2, "objective": "sapo"},
}


def run(**settings):
    ranks = Ranks()
    torch.manual_seed(ranks.index)  # The trainer must give every rank the first one's weights.
    trainer = toys.trainer_of(
        toys.model(0.2),
        learning_rate=0.01,
        epochs=3,
        max_response_tokens=7,
        stop_strings=(".",),
        whiten_rewards=True,
        temperature=2.0,
        entropy_weight=0.1,
        max_grad_norm=0.5,
        **settings,
    )
    adam, gradients = trainer._models.adam, []
    torch.manual_seed(1)
    with torch.no_grad():  # So that neither the KL nor the values are 0.
        for _, weight in sorted(adam.weights.items()):
            weight += laid_out_as(weight, 0.05 * torch.randn(weight.shape))

    def note(*_):
        weights = adam.weights.items()
        gradients.append({name: whole(w.grad).clone() for name, w in weights if w.grad is not None})

    adam._inner.register_step_pre_hook(note)
    uneven = [PROMPTS] if ranks.count == 1 else [PROMPTS[:2], PROMPTS[2:]]
    rollout = trainer.rollout(uneven[ranks.index])
    metrics = trainer.update(rollout) | {"next_beta": trainer._controller.beta}
    return {
        "responses": ranks.joined(rollout.responses),
        "metrics": metrics,
        "gradient": gradients[0],
        "weights": toys.weights_of(trainer),
    }


def share_held(**settings):
    """Of the weights of the policy and the reference, and Adam's state: this rank's share."""
    trainer = toys.trainer_of(toys.model(), critic="paper", **settings)
    trainer.update(trainer.rollout(PROMPTS))
    adam, models = trainer._models.adam, (trainer._models.policy.model, trainer.reference_model)
    tensors = [weight for model in models for weight in model.parameters()]
    tensors += [held for name in adam.weights for held in adam.moments(name).values()]
    own = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors)
    return sum(x.untyped_storage().nbytes() for x in own) / sum(x.nbytes for x in tensors)


def with_an_empty_rank(**settings):
    """The first rank keeps none of its responses, and the second changes its scores."""
    torch.manual_seed(0)
    trainer, ranks = (
        toys.trainer_of(toys.model(0.2), learning_rate=0.01, critic="paper", **settings),
        Ranks(),
    )
    rollout = trainer.rollout(
        PROMPTS if ranks.count == 1 else [PROMPTS[:2], PROMPTS[2:]][ranks.index]
    )
    rollout = rollout.select(range(0 if ranks.index else 2, len(rollout.stops)))
    trainer.update(dataclasses.replace(rollout, scores=-rollout.scores))
    return toys.weights_of(trainer)


def with_tied_groups(**settings):
    """All of the first rank's groups are tied, and one of the second's, whose episodes differ."""

    def reward(prompts, responses):
        scores = toys.goodness(prompts, responses)
        return [score * ("dog" in prompt) for prompt, score in zip(prompts, scores, strict=True)]

    class Again:
        def step(self, messages):
            return [{"role": "user", "content": "the"}] if len(messages) < 4 else None

    torch.manual_seed(0)
    settings |= {"advantage": "grpo", "samples_per_prompt": 4, "beta": 0.0, "stop_strings": (".",)}
    config, ranks = PPOConfig(learning_rate=0.01, micro_batch_size=3, **settings), Ranks()
    given = toys.model(0.2), toys.tokenizer(), reward, config
    trainer = PPOTrainer(*given, environment_factory=Again)
    prompts = ["cat", "the cat", "a dog", "a cat", "dog"]
    trainer.update(trainer.rollout(ranks.share(prompts)))
    return toys.weights_of(trainer)


def taught(reward, **settings):
    torch.manual_seed(0)
    config, ranks = PPOConfig(learning_rate=0.01, micro_batch_size=2, **settings), Ranks()
    trainer = PPOTrainer(toys.model(0.2), toys.tokenizer(), reward, config, teacher=toys.model(0.3))
    trainer.update(trainer.rollout(ranks.share(PROMPTS)))
    return toys.weights_of(trainer) | {"after": trainer.evaluate(PROMPTS)["eval/divergence"]}


OTHERS = {
    "empty": with_an_empty_rank,
    "tied": with_tied_groups,
    "teacher": functools.partial(taught, None),
    "teacher and reward": functools.partial(taught, toys.goodness),
}


def failure():
    def reward(prompts, _):
        if Ranks().index == 1:
            raise RuntimeError("no score today")
        return [0] * len(prompts)

    try:
        toys.trainer_of(reward=reward).rollout(PROMPTS)
    except Exception as error:
        return str(error)


if __name__ == "__main__":
    results = {"failure": failure()}
    for fsdp in (False, True):
        results["held", fsdp] = share_held(fsdp=fsdp), share_held(fsdp=fsdp, lora_rank=2)
        results |= {(name, fsdp): other(fsdp=fsdp) for name, other in OTHERS.items()}
        for name, settings in METHODS.items():
            results[name, fsdp] = run(micro_batch_size=4, fsdp=fsdp, **settings)
    torch.save(results, f"{sys.argv[1]}/{Ranks().index}.pt")
