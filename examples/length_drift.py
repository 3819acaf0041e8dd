"""What treating a cut-off response as ended does to the length of distilgpt2's sentences.

The reward is noise between 0 and 2, so it favours no length. If a cut-off response is paid nothing,
the policy still learns to stop early. If it is paid the critic's value, the length stays.

    python examples/length_drift.py [PLOT.svg]
"""

import random
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_ext.train import PPOConfig, PPOTrainer

MODEL, STEPS, WINDOW = "distilbert/distilgpt2", 16, 5
PROMPTS = [
    f"{who} {what}"
    for who in ("The teacher", "My neighbour", "A stranger", "The company")
    for what in ("said that", "decided to", "was", "never")
]
TREATMENTS: dict[str, dict[str, Any]] = {
    "bootstrapped": {"cut_off": "bootstrap"},
    "treated as ended": {"cut_off": "penalty", "penalty": 0.0},
}


def run(**treatment: Any) -> list[dict[str, float]]:
    chance = random.Random(0)

    # Drawn anew each time. Noise that is fixed for each text would favour short, lucky texts.
    def noise(prompts: list[str], responses: list[str]) -> list[float]:
        return [chance.uniform(0, 2) for _ in responses]

    task: dict[str, Any] = {"stop_strings": (".",), "max_response_tokens": 24}
    config = PPOConfig(steps=STEPS, beta=0.05, target_kl=None, **task, **treatment)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    return list(
        PPOTrainer(model, AutoTokenizer.from_pretrained(MODEL), noise, config).train(PROMPTS)
    )


def main(plot: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    titles = {"response_tokens": "Tokens a response", "cut_off": "Share cut off"}
    panels = figure.subplots(1, 2)
    for name, treatment in TREATMENTS.items():
        steps = run(**treatment)
        for axes, (key, title) in zip(panels, titles.items(), strict=True):
            curve = [metrics[key] for metrics in steps]
            axes.plot(range(1, STEPS + 1), curve, "o-", markersize=4, label=name)
            axes.set(title=title, xlabel="step", xticks=range(0, STEPS + 1, 5))
            last = sum(curve[-WINDOW:]) / WINDOW
            print(f"{name}: {key} {curve[0]:.2f} at first, {last:.2f} in the last {WINDOW} steps")
    for axes in panels:
        axes.set_ylim(bottom=0)
    panels[0].legend(frameon=False)
    figure.savefig(plot, metadata={"Date": None})
    print(f"Wrote {plot}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "length_drift.svg"))
