"""Peak memory of the ops over the vocabulary, beside eager PyTorch, in float32."""

import argparse

import rlhf_ext
from benchmarks import baselines
from benchmarks.measuring import (
    DEVICES,
    MB,
    VOCABULARY,
    differentiate,
    peak_memory,
    vocabulary_inputs,
    write_json,
)


def measure(module, op, tokens, device):
    """Megabytes beyond the inputs: forward, and forward and backward beyond the gradients too."""
    inputs = vocabulary_inputs(op, tokens, device)
    with peak_memory(device) as forward:
        getattr(module, op)(*inputs)
    with peak_memory(device) as both:
        gradients = differentiate(getattr(module, op)(*inputs), inputs)
    gradient_bytes = sum(gradient.nbytes for gradient in gradients)
    return {
        "op": op,
        "by": "rlhf_ext" if module is rlhf_ext else "eager",
        "tokens": tokens,
        "logits": round(tokens * VOCABULARY * 4 / MB, 1),
        "forward": round(forward.bytes / MB, 1),
        "gradients": round(gradient_bytes / MB, 1),
        "with_backward": round((both.bytes - gradient_bytes) / MB, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--json")
    args = parser.parse_args()

    ops = ["token_logprobs_and_entropy", "linear_logprobs_and_entropy"]
    for op in ops:  # Libraries load code and start threads on first use.
        measure(rlhf_ext, op, 64, DEVICES[-1])
    runs = [(module, op, args.tokens) for op in ops for module in (rlhf_ext, baselines)]
    rows = []
    for run in [*runs, (rlhf_ext, ops[1], 10 * args.tokens)]:
        rows.append(measure(*run, DEVICES[-1]))
        print(", ".join(f"{key} {value}" for key, value in rows[-1].items()), flush=True)
    write_json(args.json, rows)


if __name__ == "__main__":
    main()
