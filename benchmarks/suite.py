"""The workloads behind the docs' tables, and who runs beside rlhf_ext in each."""

from collections.abc import Iterator
from typing import NamedTuple

from rlhf_ext._bench.contenders import CHUNKED, COMPILED, EAGER
from rlhf_ext._bench.workloads import (
    DIFFERENTIABLE,
    LINEAR,
    LOSSES,
    OPS,
    OVER_BUFFERS,
    OVER_LOGITS,
    Workload,
)

PEERS = "peers"
FLOAT32 = "rlhf_ext, float32"  # On the same numbers, with a bool mask.
EVERYONE = (EAGER, CHUNKED, COMPILED, PEERS)
GPT2, QWEN = 50_257, 151_936
REWARDS = ("whiten", "kl_rewards", "importance_weights")


class Entry(NamedTuple):
    table: str
    workload: Workload
    rivals: tuple[str, ...] = EVERYONE


def on_cpu() -> Iterator[Entry]:
    for shape in [(512, 24), (64, 1024), (8, 32_768), (1024, 16_384)]:
        yield Entry("scans", Workload("gae", shape))
    yield Entry("scans", Workload("gae", (64, 1024), lam=1.0))
    yield Entry("scans", Workload("gae", (64, 1024), holes=True))
    for op in ("lambda_returns", "discounted_returns"):
        yield Entry("scans", Workload(op, (64, 1024)))
    for shape in [(2048, 64), (24, 4096)]:
        yield Entry("scans", Workload("rollout_gae", shape))
    for op in ("vtrace", "reverse_scan"):
        yield Entry("scans", Workload(op, (2048, 64)))
    yield Entry("scans", Workload("reverse_scan", (2048, 64), True))

    for op in (*LOSSES, *REWARDS):
        for shape in [(64, 1024), (256, 4096)]:
            yield Entry("losses", Workload(op, shape, backward=op in LOSSES))
    for shape in [(64, 1024), (256, 4096)]:
        yield Entry("losses", Workload("ppo_loss", shape, True, mask_dtype="float32"))
    for groups in (32, 512):
        yield Entry("losses", Workload("group_advantages", (groups, 8)))

    for op in OVER_LOGITS:
        for backward in (False, True)[: 1 + (op in DIFFERENTIABLE)]:
            yield Entry("vocabulary", Workload(op, (1024, GPT2), backward))

    for op in OPS:
        for backward in (False, True)[: 1 + (op in DIFFERENTIABLE)]:
            for shape in [(1, 8, 8), (8, 768, GPT2)] if op in LINEAR else [(1, 8)]:
                yield Entry("smallest", Workload(op, shape, backward), (EAGER,))

    for op in (
        "gae",
        "whiten",
        "masked_kl",
        "ppo_loss",
        "value_loss",
        "token_logprobs_and_entropy",
    ):
        shape = (1024, GPT2) if op in OVER_LOGITS else (64, 4096)
        for mask in ("bool", "int64"):
            yield Entry("dtypes", Workload(op, shape, op in LOSSES, "bfloat16", mask), (FLOAT32,))

    for size in (10, 100, 1000, 10_000):
        yield Entry("growth", Workload("gae", (size, 10_000)), ())
        yield Entry("growth", Workload("gae", (10, 1000 * size)), ())
        yield Entry("growth", Workload("ppo_loss", (size, 10_000), True), ())
        yield Entry("growth", Workload("token_logprobs", (size, GPT2)), ())


def on_gpu() -> Iterator[Entry]:
    """The one that waits for a compiler comes last in its table, should time run out."""
    quick = (EAGER, CHUNKED, PEERS)
    for workload in [
        Workload("token_logprobs_and_entropy", (8192, QWEN), dtype="bfloat16"),
        Workload("gae", (4096, 128)),
        Workload("gae", (32_768, 8)),
        Workload("linear_logprobs_and_entropy", (8192, 4096, QWEN), True, "bfloat16"),
    ]:
        yield Entry("headline", workload, quick)
    yield Entry("headline", Workload("gae", (16, 65_536)), (CHUNKED, PEERS))
    yield Entry("headline", Workload("ppo_loss", (64, 1024), True))

    # Each of these moves over 128 MB.
    large = (32_768, 1024)
    for op in OPS:
        if op in LINEAR:
            yield Entry("large", Workload(op, (8192, 768, GPT2), True, "bfloat16"), quick)
            continue
        if op == "group_advantages":
            continue  # No batch has that many scores.
        shape = (4096, GPT2) if op in OVER_LOGITS else large[::-1] if op in OVER_BUFFERS else large
        for dtype in ("float32", "bfloat16")[: 1 + (op in OVER_LOGITS)]:
            for backward in (False, True)[: 1 + (op in DIFFERENTIABLE)]:
                yield Entry("large", Workload(op, shape, backward, dtype), quick)
    yield Entry("large", Workload("gae", large, lam=1.0), ())
    yield Entry("large", Workload("gae", large, mask_dtype="int64"), ())
