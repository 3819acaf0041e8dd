"""One update on a fixed batch of ragged responses, in this process or under a launcher."""

import sys

import torch

from rlhf_ext._runs import Ranks
from tests.train import toys

PROMPTS = (toys.PROMPTS * 3)[:11]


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
        **settings,
    )
    torch.manual_seed(1)
    with torch.no_grad():  # So that neither the KL nor the values are 0.
        for weight in trainer._models.adam.weights.values():
            weight += 0.05 * torch.randn_like(weight)
    gradients = []
    trainer._models.adam._inner.register_step_pre_hook(
        lambda *_: gradients.append([w.grad.clone() for w in trainer._models.adam.weights.values()])
    )
    uneven = [PROMPTS] if ranks.count == 1 else [PROMPTS[:2], PROMPTS[2:]]
    rollout = trainer.rollout(uneven[ranks.index])
    metrics = trainer.update(rollout) | {"next_beta": trainer._controller.beta}
    return {
        "responses": ranks.joined(rollout.responses),
        "metrics": metrics,
        "gradient": gradients[0],
        "weights": toys.weights_of(trainer),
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
    result = run(micro_batch_size=4) | {"failure": failure()}
    torch.save(result, f"{sys.argv[1]}/{Ranks().index}.pt")
