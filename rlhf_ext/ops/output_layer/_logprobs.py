"""Log-probs and entropy from hidden states, without ever holding all the logits."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf_ext._backend import serves
from rlhf_ext.ops.output_layer._call import Layer, check_call, check_layer, local_inputs
from rlhf_ext.ops.output_layer._centring import narrows
from rlhf_ext.ops.output_layer._named_rows import NamedRows
from rlhf_ext.ops.output_layer._run import run
from rlhf_ext.ops.output_layer._traced import register
from rlhf_ext.ops.vocabulary import (
    LogProbs,
    check_positions,
    check_softmax,
    check_targets,
    is_dtensor,
    replicated,
)

register(LogProbs, NamedRows)


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    support: Tensor | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    float32_logits: bool = False,
    allow_sync: bool = False,
    keep_bytes: int | None = None,
) -> Tensor:
    """The log-probs of `tokens` from hidden states, without ever holding all the logits.

    It is `token_logprobs(hidden @ weight.T + bias, ...)`, a tile of logits at a time. `hidden`,
    `weight` and `bias` all get gradients. The product runs in the dtype of `hidden`, or in
    autocast's, and the gradients add up over the tiles in at least float32. Before a float32
    weight is cast to 16 bits its mean row is taken off, unless there is a `softcap`.

    Args:
        hidden: `[..., H]`, the input of the model's output layer.
        weight: `[V, H]`, as `nn.Linear` keeps it. Beside a replicated DTensor `hidden`, it may be
            a DTensor sharded by rows.
        bias: `[V]`.
        tokens, mask, temperature, scale, softcap, support: as in `token_logprobs`.
        process_group, vocab_start: likewise. `weight` and `bias` hold this rank's rows, and every
            rank gets the whole gradient of `hidden`.
        float32_logits: never round the logits to 16 bits, even if the operands have 16.
        allow_sync: on CUDA, wait for the device once in forward and once in backward, to leave
            masked positions and those with no gradient out of the products. The CPU always does.
        keep_bytes: how much of the logits forward may keep, so that backward need not compute them
            again. As many positions as fit are kept. The default is twice the weight's bytes, or
            1 MiB if that is more; 0 keeps none, and so does `torch.compile`. With a
            `process_group` on CUDA, a number above 0 waits once, for the ranks' sizes.
    """
    softmax, sharding = check_softmax(temperature, scale, softcap), (process_group, vocab_start)
    given = (hidden, weight, bias, tokens, support, mask)
    return _run(given, softmax, sharding, float32_logits, allow_sync, keep_bytes, False)[0]


def linear_logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    support: Tensor | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    float32_logits: bool = False,
    allow_sync: bool = False,
    keep_bytes: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`linear_logprobs`, and from the same pass each position's entropy. Both have gradients."""
    softmax, sharding = check_softmax(temperature, scale, softcap), (process_group, vocab_start)
    given = (hidden, weight, bias, tokens, support, mask)
    return _run(given, softmax, sharding, float32_logits, allow_sync, keep_bytes, True)


def _run(
    given: tuple[Any, ...],
    softmax: tuple[float, float],
    sharding: tuple[Any, Any],
    float32_logits: bool,
    allow_sync: bool,
    keep_bytes: int | None,
    with_entropy: bool,
) -> Any:
    hidden, weight, bias, tokens, support, mask = given
    if is_dtensor(hidden) or is_dtensor(weight) or is_dtensor(bias):
        (hidden, weight, bias), sharding = local_inputs(given[:3], sharding)
        tokens, support, mask = map(
            replicated, ("tokens", "support", "mask"), (tokens, support, mask)
        )
    batch = check_positions("hidden", hidden, mask)
    formula = LogProbs(tokens, check_targets(batch, tokens, support), mask, *softmax, with_entropy)
    layer = check_layer(batch, (hidden, weight, bias), float32_logits)
    if support is not None and not with_entropy and narrows(weight, layer.product):
        # Only a few rows are read, so a cast would cost more than it saves.
        layer = Layer(hidden, weight, bias, torch.float32, torch.float32)
    call = check_call(layer, formula, sharding, allow_sync, keep_bytes)
    return run(call, serves(hidden), None if support is None else NamedRows)
