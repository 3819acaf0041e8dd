"""Drawing responses: by `hf.sample`, and by the `generate` and `generate_batch` of transformers."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor

from benchmarks.recording import DEVICE, MB, machine
from rlhf_ext import _backend, hf
from rlhf_ext._bench import results
from rlhf_ext._bench.contenders import OURS
from rlhf_ext._bench.memory import peak_memory
from rlhf_ext.hf.sampling import _shared

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM = "a random Qwen 3 of 0.6B"
# With this share of the ids as EOS, lengths vary more than tenfold.
EOS_EVERY = 30


class Case(NamedTuple):
    """A model, and the work that it is given."""

    model: str
    prompts: int
    prompt_tokens: int
    samples: int
    new_tokens: int
    dtype: str = "float32"
    ends: bool = False  # Whether responses end by chance, and not only at the limit.

    def __str__(self) -> str:
        name = self.model.rpartition("/")[2].removesuffix("-Instruct")
        length = f"up to {self.new_tokens}" if self.ends else self.new_tokens
        work = f"{self.prompts} x {self.prompt_tokens:,}, {self.samples} x {length} to each"
        return f"{name}, {work}" if self.dtype == "float32" else f"{name} in {self.dtype}, {work}"


ON_CPU = [
    Case(GPT2, 2, 256, 8, 128),
    Case(SMOL, 2, 256, 8, 128),
    Case(SMOL, 1, 1024, 16, 64),
    Case(SMOL, 8, 32, 8, 64),
    Case(SMOL, 2, 64, 8, 32, "bfloat16"),
    Case(SMOL, 2, 64, 8, 96, ends=True),
    Case(SMOL, 1, 64, 1, 64),
]
ON_GPU = [Case(RANDOM, 8, 256, 8, 512, "bfloat16")]


def load(case: Case) -> Any:
    dtype = getattr(torch, case.dtype)
    if case.model != RANDOM:
        return transformers.AutoModelForCausalLM.from_pretrained(case.model, dtype=dtype).to(DEVICE)
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    config = transformers.Qwen3Config(**sizes, **heads, tie_word_embeddings=True)
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def by_sample(model: Any, ids: Tensor, case: Case, eos: list[int]) -> list[int]:
    """Each contender returns the responses' lengths."""
    options = {"max_new_tokens": case.new_tokens, "num_samples": case.samples}
    return hf.sample(model, ids, eos_token_id=eos, **options).loss_mask.sum(1).tolist()


def without_graphs(*given: Any) -> list[int]:
    with mock.patch.object(_shared, "FEWEST_STEPS", float("inf")):
        return by_sample(*given)


def _generation_config(case: Case, eos: list[int]) -> Any:
    return transformers.GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=case.new_tokens,
        eos_token_id=eos or -1,
        pad_token_id=0,
    )


def by_generate(model: Any, ids: Tensor, case: Case, eos: list[int]) -> list[int]:
    rows = ids.repeat_interleave(case.samples, 0)
    config = _generation_config(case, eos)
    drawn = model.generate(rows, config, attention_mask=torch.ones_like(rows))[:, ids.shape[1] :]
    is_eos = torch.isin(drawn, drawn.new_tensor(eos))
    return (is_eos.cumsum(1) - is_eos.long() == 0).sum(1).tolist()


def by_generate_batch(model: Any, ids: Tensor, case: Case, eos: list[int]) -> list[int]:
    rows = ids.repeat_interleave(case.samples, 0).tolist()
    # By default its cache takes most of the memory that is free.
    pages = len(rows) * (2 + (case.prompt_tokens + case.new_tokens) // 256)
    batching = transformers.ContinuousBatchingConfig(num_blocks=pages, max_batch_tokens=1024)
    drawn = model.generate_batch(rows, _generation_config(case, eos), batching)
    return [len(one.generated_tokens) for one in drawn.values()]


@contextlib.contextmanager
def timing_linear_layers() -> Iterator[list[float]]:
    """Gives a list that gets the seconds of each product by a weight. It serves a CPU alone."""
    seconds: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = function(*args, **kwargs)
            seconds.append(time.perf_counter() - began)
            return result

        return call

    products = [(torch.nn.functional, "linear"), (torch, "addmm"), (torch, "mm")]
    with contextlib.ExitStack() as stack:
        for owner, name in (
            [*products, (_backend.ops, "few_rows_linear")] if DEVICE.type == "cpu" else ()
        ):
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield seconds


def measure(case: Case, ways: dict[str, Callable[..., list[int]]], rounds: int) -> dict[str, Any]:
    torch.manual_seed(0)
    model = load(case)
    ids = torch.randint(100, 40_000, (case.prompts, case.prompt_tokens), device=DEVICE)
    eos = list(range(7, model.config.vocab_size, EOS_EVERY)) if case.ends else []
    measured: dict[str, dict[str, Any]] = {}
    for name, way in ways.items():
        way(model, ids[:1, :8], case._replace(samples=1, new_tokens=2), eos)
        own = measured[name] = {"seconds": []}
        # One run of a rival takes long enough to average out the noise.
        for _ in range(rounds if name == OURS else 1):
            with peak_memory(DEVICE) as peak, timing_linear_layers() as linear:
                began = time.perf_counter()
                lengths = way(model, ids, case, eos)
                own["seconds"].append(round(time.perf_counter() - began, 3))
            own["peak_mb"] = max(own.get("peak_mb", 0), round((peak.bytes or 0) / MB))
        if len(lengths) != case.prompts * case.samples or (
            not eos and {*lengths} != {case.new_tokens}
        ):
            raise SystemExit(f"{name} did other work than was asked for: {lengths}")
        own |= {"linear_share": round(sum(linear) / own["seconds"][-1], 3)}
        own |= {"lengths": [min(lengths), round(statistics.fmean(lengths)), max(lengths)]}
        print(f"{case!s:<58}{name:<16}{statistics.median(own['seconds']):8.2f} s {own}", flush=True)
    return {"case": str(case), "contenders": measured}


def main() -> None:
    cases = ON_GPU if DEVICE.type == "cuda" else ON_CPU
    ways = {OURS: by_sample} | ({"no graphs": without_graphs} if DEVICE.type == "cuda" else {})
    ways |= {"generate": by_generate, "generate_batch": by_generate_batch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="+", choices=range(len(cases)))
    parser.add_argument("--ways", nargs="+", choices=ways, default=list(ways))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, metavar="FILE")
    args = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    chosen = {name: ways[name] for name in args.ways}
    rows = [measure(cases[at], chosen, args.rounds) for at in args.cases or range(len(cases))]
    if args.results:
        results.write(args.results, machine(), rows)


if __name__ == "__main__":
    main()
