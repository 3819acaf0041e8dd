"""A model's log-probs with backward: by `hf.logprobs`, and from the padded batch in two ways."""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.offline import save_model
from benchmarks.output_layer import measured_in_turns
from benchmarks.recording import DEVICE, machine
from benchmarks.suite import GPT2
from rlhf_ext import hf, linear_logprobs
from rlhf_ext._bench import results
from rlhf_ext._bench.contenders import EAGER, OURS

FUSED = "fused"
# The responses to a prompt, the prompt's length, and the shortest and the longest response.
CASES = {
    "8 responses of 32 to a prompt of 256": (8, 256, 32, 32),
    "8 responses of 32 to 128 to a prompt of 128": (8, 128, 32, 128),
    "8 rows of 128 with nothing to save": (1, 1, 127, 127),
}


def own_logits(model: Any, ids: Tensor, attended: Tensor, scored: Tensor) -> Tensor:
    logits = model(ids, attention_mask=attended, use_cache=False).logits[:, :-1]
    return logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0] * scored[:, 1:]


def fused_layer(model: Any, ids: Tensor, attended: Tensor, scored: Tensor) -> Tensor:
    """The fastest that the ops allow without `hf`."""
    inputs = {"input_ids": ids[:, :-1], "attention_mask": attended[:, :-1], "use_cache": False}
    hidden, head = model.base_model(**inputs).last_hidden_state, model.get_output_embeddings()
    return linear_logprobs(hidden, head.weight, ids[:, 1:], scored[:, 1:], allow_sync=True)


def shared(model: Any, *batch: Tensor) -> Tensor:
    return hf.logprobs(model, *batch)[:, 1:]


def measure(model: Any, case: str, rows: int, rounds: int) -> dict[str, Any]:
    torch.manual_seed(0)
    group, prompt, shortest, longest = CASES[case]
    ids, at = torch.randint(GPT2, (rows, prompt + longest)), torch.arange(prompt + longest)
    ids[:, :prompt] = ids[::group, :prompt].repeat_interleave(group, 0)
    attended = at < prompt + torch.linspace(shortest, longest, 8).repeat(rows // 8)[:, None]
    batch = [x.to(DEVICE) for x in (ids, attended, attended & (at >= prompt))]
    weights = list(model.parameters())

    def run(logprobs: Any) -> list[Tensor]:
        result = logprobs(model, *batch)
        gradients = torch.autograd.grad(result.sum(), weights)
        return [result.detach(), gradients[1]]

    ways = {OURS: shared, EAGER: own_logits, FUSED: fused_layer}
    runs = {name: functools.partial(run, way) for name, way in ways.items()}
    found = measured_in_turns(case, runs, 0, model.dtype, rounds, slow=torch.inf)
    return {"case": case, "rows": rows, "contenders": found}


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    usual = "random" if on_gpu else "distilbert/distilgpt2"
    parser.add_argument("--model", default=usual, help="a GPT-2's name or folder, or random")
    parser.add_argument("--attention", default="sdpa", help="as transformers names it")
    parser.add_argument("--rows", type=int, default=64 if on_gpu else 8, help="a multiple of 8")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--results", type=Path, metavar="FILE")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        model = AutoModelForCausalLM.from_pretrained(
            save_model(Path(folder), GPT2) if args.model == "random" else args.model,
            dtype=torch.bfloat16 if on_gpu else torch.float32,
            attn_implementation=args.attention,
        ).to(DEVICE)
    print(hf.explain(model))
    rows = []
    for case in CASES:
        rows.append(measure(model, case, args.rows, args.rounds))
        for name, own in rows[-1]["contenders"].items():
            seconds = statistics.median(own["seconds"])
            print(f"{case:<46}{name:<10}{seconds:9.4f} s{own['peak_mb']:8,} MB", flush=True)
    if args.results:
        results.write(args.results, machine() | {"attention": args.attention}, rows)


if __name__ == "__main__":
    main()
