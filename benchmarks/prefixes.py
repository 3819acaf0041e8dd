"""Shared prefixes with backward: `hf` beside the padded batch through the model's own forward."""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from benchmarks.offline import save_model
from benchmarks.output_layer import measured_in_turns
from benchmarks.recording import DEVICE, machine
from benchmarks.suite import GPT2
from rlhf_ext import hf, linear_logprobs
from rlhf_ext._bench import results
from rlhf_ext._bench.contenders import EAGER, OURS

FUSED, UNSHARED = "fused", "unshared"
_SIZES = {"hidden_size": 768, "intermediate_size": 2304, "num_hidden_layers": 8}
_SIZES |= {"num_attention_heads": 12, "num_key_value_heads": 4, "vocab_size": GPT2}
# Random models, with their families' mixtures of layers. The first two have about 100M weights.
RANDOM: dict[str, dict[str, Any]] = {
    "qwen3_5_text": _SIZES
    | {"head_dim": 64, "linear_num_key_heads": 6, "linear_num_value_heads": 6},
    "lfm2": _SIZES
    | {
        "layer_types": ["conv", "conv", "conv", "full_attention"] * 2,
        "block_auto_adjust_ff_dim": False,
    },
    "llama": _SIZES | {"num_hidden_layers": 2, "vocab_size": 4096, "max_position_embeddings": 8192},
}


def own_logits(model: Any, ids: Tensor, attended: Tensor, scored: Tensor, **options: bool) -> Any:
    output = model(ids, attention_mask=attended, use_cache=False, **options)
    table = output.logits[:, :-1].float().log_softmax(-1)
    logprobs = table.gather(-1, ids[:, 1:, None])[..., 0] * scored[:, 1:]
    return (logprobs, output.hidden_states[-1]) if options else logprobs


def fused_layer(model: Any, ids: Tensor, attended: Tensor, scored: Tensor) -> Tensor:
    """The fastest that the ops allow without `hf`."""
    inputs = {"input_ids": ids[:, :-1], "attention_mask": attended[:, :-1], "use_cache": False}
    hidden, head = model.base_model(**inputs).last_hidden_state, model.get_output_embeddings()
    return linear_logprobs(hidden, head.weight, ids[:, 1:], scored[:, 1:], allow_sync=True)


def shared(model: Any, *batch: Tensor, share: bool = True) -> Tensor:
    return hf.logprobs(model, *batch, share_prefixes=share)[:, 1:]


def value_head(hidden: Tensor) -> Tensor:
    return hidden.float().mean(-1)


def own_values(model: Any, *batch: Tensor) -> Tensor:
    logprobs, hidden = own_logits(model, *batch, output_hidden_states=True)
    return logprobs + value_head(hidden[:, :-1]) * batch[2][:, 1:]


def shared_values(model: Any, *batch: Tensor) -> Tensor:
    logprobs, values, _ = hf.logprobs_and_values(model, *batch, value_head=value_head)
    return (logprobs + values)[:, 1:]


Ways = dict[str, Callable[..., Tensor]]
LOGPROBS: Ways = {OURS: shared, EAGER: own_logits, FUSED: fused_layer}
VALUES: Ways = {OURS: shared_values, EAGER: own_values}
SCORES: Ways = {
    OURS: lambda model, ids, attended, _: hf.scores(model, ids, attended),
    EAGER: lambda model, ids, attended, _: (
        model(ids, attention_mask=attended, use_cache=False).logits
    ),
}
BOTH: Ways = LOGPROBS | {UNSHARED: functools.partial(shared, share=False)}
OTHERS: Ways = {name: way for name, way in BOTH.items() if name != FUSED}
# Here the rows cannot all run unshared, so the first one does, and only its results are compared.
ONE_ROW: Ways = {OURS: shared, EAGER: lambda model, *batch: shared(model, *(x[:1] for x in batch))}


class Case(NamedTuple):
    ways: Ways
    group: int  # The responses to a prompt.
    prompt: int
    shortest: int
    longest: int
    kind: str | None = None  # One of `RANDOM`, in place of GPT-2.
    rows: int | None = None


CASES = {
    "8 responses of 32 to a prompt of 256": Case(BOTH, 8, 256, 32, 32),
    "the same, with values": Case(VALUES, 8, 256, 32, 32),
    "the same, `hf.scores`": Case(SCORES, 8, 256, 32, 32),
    "the same, a Qwen 3.5": Case(OTHERS, 8, 256, 32, 32, "qwen3_5_text"),
    "the same, an LFM2": Case(OTHERS, 8, 256, 32, 32, "lfm2"),
    "8 responses of 32 to 128 to a prompt of 128": Case(BOTH, 8, 128, 32, 128),
    "8 responses of 112 to a prompt of 16": Case(BOTH, 8, 16, 112, 112),
    "8 rows of 128 with nothing to save": Case(BOTH, 1, 1, 127, 127),
    "a Llama, 2 responses of 384 to 4,096": Case(OTHERS, 2, 4096, 384, 384, "llama", 2),
    "a Llama, 2 responses of 3,456 to 1,024": Case(OTHERS, 2, 1024, 3456, 3456, "llama", 2),
    "a Llama, 32 responses of 16 to 4,096": Case(ONE_ROW, 32, 4096, 16, 16, "llama", 32),
}


def model_of(case: Case, gpt2: str | Path, **options: Any) -> Any:
    if case.kind:
        config = AutoConfig.for_model(case.kind, tie_word_embeddings=True, **RANDOM[case.kind])
        return AutoModelForCausalLM.from_config(config, **options)
    if case.ways is SCORES:
        options |= {"num_labels": 1, "pad_token_id": GPT2 - 1}
        return AutoModelForSequenceClassification.from_pretrained(gpt2, **options)
    return AutoModelForCausalLM.from_pretrained(gpt2, **options)


def measure(model: Any, name: str, rows: int, rounds: int) -> dict[str, Any]:
    ways, group, prompt, shortest, longest, *_ = CASES[name]
    ids = torch.randint(model.config.vocab_size - 1, (rows, prompt + longest))
    ids[:, :prompt] = ids[::group, :prompt].repeat_interleave(group, 0)
    at = torch.arange(prompt + longest)
    attended = at < prompt + torch.linspace(shortest, longest, 8).repeat(rows)[:rows, None]
    batch = [x.to(DEVICE) for x in (ids, attended, attended & (at >= prompt))]
    weights = list(model.parameters())

    def run(way: Callable[..., Tensor]) -> list[Tensor]:
        result = way(model, *batch)
        gradients = torch.autograd.grad(result.sum(), weights)
        return [result.detach()[:1]] if ways is ONE_ROW else [result.detach(), gradients[0]]

    runs = {key: functools.partial(run, way) for key, way in ways.items()}
    found = measured_in_turns(name, runs, 0, model.dtype, rounds, slow=torch.inf)
    return {"case": name, "rows": rows, "weights": model.num_parameters(), "contenders": found}


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    usual = "random" if on_gpu else "distilbert/distilgpt2"
    parser.add_argument("--model", default=usual, help="a GPT-2's name or folder, or random")
    parser.add_argument("--attention", default="sdpa", help="as transformers names it")
    parser.add_argument("--rows", type=int, default=64 if on_gpu else 8, help="a multiple of 8")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", type=int, nargs="+", help="their numbers, from 0")
    parser.add_argument("--results", type=Path, metavar="FILE")
    args, rows = parser.parse_args(), []
    options = {"attn_implementation": args.attention}
    options["dtype"] = torch.bfloat16 if on_gpu else torch.float32

    with tempfile.TemporaryDirectory() as folder:
        gpt2 = save_model(Path(folder), GPT2) if args.model == "random" else args.model
        for number in args.cases or range(len(CASES)):
            name, case = list(CASES.items())[number]
            torch.manual_seed(0)
            model = model_of(case, gpt2, **options).to(DEVICE).eval()
            rows.append(measure(model, name, case.rows or args.rows, args.rounds))
            for key, own in rows[-1]["contenders"].items():
                seconds = statistics.median(own["seconds"])
                print(f"{name:<46}{key:<10}{seconds:9.4f} s{own['peak_mb']:8,} MB", flush=True)
    if args.results:
        results.write(args.results, machine() | {"attention": args.attention}, rows)


if __name__ == "__main__":
    main()
