"""Peak memory of the ops over the vocabulary at training sizes, beside eager PyTorch."""

import argparse
import functools
from pathlib import Path
from typing import Any

import rlhf_ext
from benchmarks.recording import DEVICE, MB, machine
from benchmarks.suite import GPT2
from rlhf_ext._bench import eager, results
from rlhf_ext._bench.contenders import EAGER, OURS
from rlhf_ext._bench.memory import peak_memory
from rlhf_ext._bench.workloads import LINEAR, Inputs, Workload


def measure(by: str, op: str, tokens: int) -> dict[str, Any]:
    """Measures an op's peak megabytes beyond its inputs: forward, and with backward.

    The second figure leaves out the gradients too. The output layer keeps no logits.
    """
    function = getattr(rlhf_ext if by == OURS else eager, op)
    if by == OURS and op in LINEAR:
        function = functools.partial(function, keep_bytes=0)
    shape = (tokens, 768, GPT2) if op in LINEAR else (tokens, GPT2)
    inputs = Inputs(Workload(op, shape, backward=True), DEVICE)
    with peak_memory(DEVICE) as forward:
        function(*inputs.args)
    with peak_memory(DEVICE) as both:
        inputs.run(function)
    if forward.bytes is None or both.bytes is None:
        raise SystemExit("peak memory is measured on Linux and on CUDA only")
    return {
        "op": op,
        "shape": shape,
        "by": by,
        "forward_mb": round(forward.bytes / MB, 1),
        "with_backward_mb": round((both.bytes - sum(x.nbytes for x in inputs.trained)) / MB, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--results", type=Path, metavar="FILE")
    args = parser.parse_args()

    ops = ["token_logprobs_and_entropy", "linear_logprobs_and_entropy"]
    for op in ops:  # Libraries load code and start threads on first use.
        measure(OURS, op, 1024)
    runs = [(by, op, args.tokens) for op in ops for by in (OURS, EAGER)]
    rows = []
    runs += [(OURS, ops[1], 10 * args.tokens)]
    runs += [(OURS, "linear_divergence", times * args.tokens) for times in (1, 10)]
    for run in runs:
        rows.append(measure(*run))
        print(rows[-1], flush=True)
        if args.results:
            results.write(args.results, machine(), rows)


if __name__ == "__main__":
    main()
