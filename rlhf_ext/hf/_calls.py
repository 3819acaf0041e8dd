"""The public functions: log-probs, entropy and divergence of a model on a batch of ids."""

from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext import ops
from rlhf_ext.hf._batch import Batch, host_by_default
from rlhf_ext.hf._config import media_tokens
from rlhf_ext.hf._head import Head
from rlhf_ext.hf._model import Model
from rlhf_ext.hf._passes import read
from rlhf_ext.hf._probe import path_of_lm
from rlhf_ext.hf.sampling import decoding_of, ready


def logprobs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    loss_mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    share_prefixes: bool = True,
) -> Tensor:
    """Each token's log-prob under `model`, given the attended tokens before it.

    A row gets what the model's own logits give for that row alone. Rows that begin alike are found
    from their ids, and that beginning is computed once. `explain` says if a model allows it.

    Args:
        model: a causal language model of transformers, which may be under peft, DDP or FSDP2.
        input_ids: `[B, T]`.
        attention_mask: `[B, T]`, 1 at tokens and 0 at padding, which may be on either side.
        loss_mask: `[B, T]`, 0 at the tokens whose log-probs are not wanted, such as a prompt's.
        temperature: what the logits are divided by.
        share_prefixes: if false, each row is computed on its own, though still without padding.

    Returns:
        `[B, T]` in float32, with nothing shifted: `result[b, t]` is about `input_ids[b, t]`. It is
        0 where either mask is, and at a row's first attended token.
    """
    given = input_ids, attention_mask, loss_mask
    return _logprobs(Model(model), given, temperature, share_prefixes, with_entropy=False)[0]


def logprobs_and_entropy(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    loss_mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    share_prefixes: bool = True,
) -> tuple[Tensor, Tensor]:
    """`logprobs`, and the entropy of the distribution that each token is drawn from."""
    given = input_ids, attention_mask, loss_mask
    first, second = _logprobs(Model(model), given, temperature, share_prefixes, with_entropy=True)
    return first, second


def _batch(model: Model, *given: Any) -> Batch:
    batch = Batch(*given)
    batch.check_text_only(media_tokens(model.core.config))
    return batch


@host_by_default()
def _logprobs(
    model: Model, given: Any, temperature: float, share: bool, with_entropy: bool
) -> list[Tensor]:
    # On no positions, the op checks its options before the model runs.
    ops.token_logprobs(torch.empty(0, 1), torch.empty(0).long(), temperature=temperature)
    path, batch = path_of_lm(model), _batch(model, *given)

    def formula(head: Head, tokens: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        return head.logprobs(tokens, temperature, with_entropy)

    return [batch.spread(x.float()) for x in read(model, path, batch, formula, share)]


@host_by_default()
def divergence(
    model: nn.Module,
    teacher: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    loss_mask: Tensor | None = None,
    *,
    kind: str = "reverse_kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    share_prefixes: bool = True,
) -> Tensor:
    """How far the distribution that `model` draws each token from is from that of `teacher`.

    `kind` and `beta` are as in `token_divergence`, and all else is as in `logprobs`. The two models
    must have the same vocabulary. Only `model` gets gradients.
    """
    options: dict[str, Any] = {"kind": kind, "beta": beta, "temperature": temperature}
    ops.token_divergence(torch.empty(0, 1), torch.empty(0, 1), **options)
    student, other = Model(model), Model(teacher, "teacher").local()
    path, teacher_path = path_of_lm(student), path_of_lm(other, "teacher")
    batch = _batch(student, input_ids, attention_mask, loss_mask)
    kept: list[Head] = []

    def keep(head: Head, *_: Tensor) -> list[Tensor]:
        # FSDP frees a weight after the pass.
        freed = any(hasattr(part, "reshard") for part in other.parts)
        weight, bias = (
            x if x is None else x.detach().to(copy=freed) for x in (head.weight, head.bias)
        )
        kept[:] = [head._replace(weight=weight, bias=bias)]
        return [head.hidden if head.logits is None else head.logits]

    # A weight that autocast casts without a gradient must not be kept for the student.
    device = other.device.type
    uncached = torch.autocast(
        device, enabled=torch.is_autocast_enabled(device), cache_enabled=False
    )
    with torch.no_grad(), uncached:
        (states,) = read(other, teacher_path, batch, keep, share_prefixes)

    def formula(head: Head, _: Tensor, scored: Tensor) -> list[Tensor]:
        own, device = states[scored.to(states.device)], scored.device
        theirs = kept[0]._replace(hidden=own) if kept[0].logits is None else Head(None, own)
        moved = Head._make(x.to(device) if isinstance(x, Tensor) else x for x in theirs)
        return [head.divergence(moved, **options)]

    return batch.spread(read(student, path, batch, formula, share_prefixes)[0].float())


@host_by_default()
def explain(model: nn.Module) -> str:
    """Two sentences on the paths that `model` takes for log-probs and for sampling, and why."""
    found = Model(model)
    scoring = path_of_lm(found).described(type(found.core).__name__)
    with ready(local := found.local()):
        return f"{scoring} {decoding_of(local, path_of_lm(local)).described()}."
