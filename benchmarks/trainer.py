"""A PPO step's time, peak memory and each op's share: with the ops, and with plain log_softmax."""

import argparse
import contextlib
import dataclasses
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlhf_ext
from benchmarks.recording import DEVICE, MB, machine
from benchmarks.shares import Stopwatch, now
from rlhf_ext._bench import results
from rlhf_ext._bench.memory import peak_memory
from rlhf_ext._data import OPENINGS, read_prompts
from rlhf_ext.train import PPOConfig, PPOTrainer, _loss, _objectives, _ppo
from rlhf_ext.train._estimators import _gae


def token_logprobs(logits: Tensor, tokens: Tensor, mask: Any, *, temperature: float) -> Tensor:
    scaled = logits if temperature == 1 else logits / temperature
    return scaled.log_softmax(-1).gather(-1, tokens.unsqueeze(-1)).squeeze(-1)


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    bias: Tensor | None,
    temperature: float,
    **head: Any,
) -> Tensor:
    if head["scale"] != 1 or head["softcap"]:
        raise SystemExit("this benchmark needs a model whose logits are not scaled or capped")
    logits = torch.nn.functional.linear(hidden, weight, bias)
    return token_logprobs(logits, tokens, None, temperature=temperature)


SIDES = {
    "rlhf_ext": {},
    "log_softmax": {"token_logprobs": token_logprobs, "linear_logprobs": linear_logprobs},
}


@contextlib.contextmanager
def timed_ops(side: str) -> Iterator[Stopwatch]:
    stopwatch = Stopwatch()
    with contextlib.ExitStack() as stack:
        for module in (rlhf_ext.ops, _ppo, _gae, _loss, _objectives):
            for name in set(rlhf_ext.reference.__all__) & set(vars(module)):
                function = SIDES[side].get(name, getattr(module, name))
                stack.enter_context(
                    mock.patch.object(module, name, stopwatch.timed(name, function))
                )
        yield stopwatch


def compare(model: str, config: PPOConfig) -> list[dict[str, Any]]:
    """Times `config.steps` steps of each side, in turns, after one that is not counted."""
    # At this learning rate both sides sample the same responses throughout.
    config = dataclasses.replace(
        config, steps=config.steps + 1, learning_rate=1e-12, cut_off="score"
    )
    runs = {
        side: PPOTrainer(
            AutoModelForCausalLM.from_pretrained(model).to(DEVICE),
            AutoTokenizer.from_pretrained(model),
            lambda _, responses: [len(text) / 100 for text in responses],
            config,
        ).train(read_prompts(OPENINGS))
        for side in SIDES
    }

    steps = {side: [] for side in SIDES}
    for _ in range(config.steps):
        for side in SIDES:
            with timed_ops(side) as stopwatch, peak_memory(DEVICE) as peak:
                start = now()
                metrics = next(runs[side])
                seconds = now() - start
            steps[side].append((seconds, peak.bytes, metrics["response_tokens"], stopwatch.seconds))

    rows = []
    for side, (_, *measured) in steps.items():  # The first step also makes Adam's state.
        seconds, peaks, lengths, by_op = zip(*measured, strict=True)
        rows.append(
            {
                "by": side,
                "seconds": round(statistics.median(seconds), 4),
                "range": [round(min(seconds), 4), round(max(seconds), 4)],
                "peak_mb": round(max(peaks) / MB),
                "mean_response_tokens": round(statistics.fmean(lengths), 1),
                "op_seconds": {
                    op: round(statistics.median(step[op] for step in by_op), 6) for op in by_op[0]
                },
            }
        )
        print(rows[-1])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--response-tokens", type=int, default=PPOConfig.max_response_tokens)
    parser.add_argument("--no-stop", action="store_true", help="do not stop at a sentence's end")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--results", type=Path, metavar="FILE")
    args = parser.parse_args()

    config = PPOConfig(
        steps=args.steps,
        max_response_tokens=args.response_tokens,
        stop_strings=() if args.no_stop else (".", "!", "?"),
    )
    rows = compare(args.model, config)
    if args.results:
        results.write(args.results, machine(), rows)


if __name__ == "__main__":
    main()
