"""The public functions that run a model on a batch of ids: log-probs, values and scores."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext import ops
from rlhf_ext._arguments import positive_count
from rlhf_ext._errors import ArgumentTypeError, ArgumentValueError
from rlhf_ext.hf._batch import Batch, host_by_default
from rlhf_ext.hf._classifiers import classifying_of, logits_at, logits_of_rows, padding_of
from rlhf_ext.hf._config import media_tokens
from rlhf_ext.hf._model import Model
from rlhf_ext.hf._outputs import token_outputs
from rlhf_ext.hf._probe import path_of_lm
from rlhf_ext.hf._teacher import TeacherOutputs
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


def _batch(model: Model, *given: Any, with_ends: bool = False) -> Batch:
    batch = Batch(given[0], given[1], given[2], with_ends)
    batch.check_text_only(media_tokens(model.core.config))
    return batch


def _check_temperature(temperature: float) -> None:
    # On no positions, the op checks its options before the model runs.
    ops.token_logprobs(torch.empty(0, 1), torch.empty(0).long(), temperature=temperature)


@host_by_default()
def _logprobs(
    model: Model, given: Any, temperature: float, share: bool, with_entropy: bool
) -> list[Tensor]:
    _check_temperature(temperature)
    batch = _batch(model, *given)
    outputs = token_outputs(model, batch, temperature, with_entropy=with_entropy, share=share)
    return [batch.spread(x.float()) for x in outputs if x is not None]


@host_by_default()
def logprobs_and_values(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    loss_mask: Tensor | None = None,
    *,
    value_head: Callable[[Tensor], Tensor],
    temperature: float = 1.0,
    share_prefixes: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """`logprobs`, and a critic's values from the same pass of the model.

    Args:
        value_head: takes the output layer's inputs, `[n, H]`, and returns `[n]` or `[n, 1]`. It is
            called once. If it is a module, they are moved to the dtype and device of its weights.

    Returns:
        The log-probs; `values`, where `values[b, t]` is the value of the state before token t, and
        0 wherever the log-probs are masked; and `final_values`, `[B]`, the value after each row's
        last attended token, which `gae` takes as `bootstrap_values`. All are float32.
    """
    if not callable(value_head):
        raise ArgumentTypeError(f"value_head must be callable, got {type(value_head).__name__}")
    _check_temperature(temperature)
    found = Model(model)
    batch = _batch(found, input_ids, attention_mask, loss_mask, with_ends=True)
    outputs = token_outputs(found, batch, temperature, with_hidden=True, share=share_prefixes)
    own, hidden = outputs.logprobs, outputs.hidden
    # DDP and FSDP start their backward from the model's outputs, which the values do not come from.
    values = _apply_head(value_head, hidden).to(own.device) + own[:0].float().sum()
    return batch.spread(own.float()), batch.spread(values), batch.spread_ends(values)


def _apply_head(head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    weights = head.parameters() if isinstance(head, nn.Module) else ()
    like = next((x for x in weights if x.is_floating_point() and not x.is_meta), hidden)
    values, count = head(hidden.to(like.device, like.dtype)), len(hidden)
    if not isinstance(values, Tensor) or values.shape not in ((count,), (count, 1)):
        got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ArgumentValueError(
            f"value_head must return [n] or [n, 1] for n states, got {got} for {count}"
        )
    return values.flatten().float()


@host_by_default()
def values(
    critic: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    loss_mask: Tensor | None = None,
    *,
    share_prefixes: bool = True,
) -> tuple[Tensor, Tensor]:
    """The `values` and `final_values` of `logprobs_and_values`, from a critic of its own.

    `critic` is a causal `...ForTokenClassification` with one label. All else is as in `logprobs`.
    """
    model = Model(critic, "critic", "classifier of tokens")
    batch = _batch(model, input_ids, attention_mask, loss_mask, with_ends=True)
    found, kind = classifying_of(model, "critic"), type(model.core).__name__
    if not found.is_per_token:
        raise ArgumentTypeError(f"critic must be a ...ForTokenClassification, got {kind}")
    if found.labels != 1:
        raise ArgumentValueError(f"critic must have num_labels=1, got {found.labels}")
    if not found.is_causal:
        raise ArgumentValueError(f"critic must be causal, but {kind} sees the tokens that follow")
    results = logits_at(model, found, batch, share_prefixes)[:, 0].float()
    return batch.spread(results), batch.spread_ends(results)


@host_by_default()
def scores(
    classifier: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    share_prefixes: bool = True,
) -> Tensor:
    """`[B, labels]` in float32: the logits that `classifier` gives for each row alone.

    `classifier` is a `...ForSequenceClassification`, such as a reward model. It needs no pad token,
    and may be an encoder, though only a decoder shares prefixes. All else is as in `logprobs`.
    """
    model = Model(classifier, "classifier", "classifier of sequences")
    nothing = torch.zeros_like(input_ids) if isinstance(input_ids, Tensor) else None
    batch = Batch(input_ids, attention_mask, nothing, with_ends=True, skipped=padding_of(model))
    for row in (~batch.attended.any(1)).nonzero()[:1, 0].tolist():
        raise ArgumentValueError(f"each row must have an attended token, but row {row} has none")
    if (found := classifying_of(model, "classifier")).is_per_token:
        kind = type(model.core).__name__
        raise ArgumentTypeError(f"classifier must be a ...ForSequenceClassification, got {kind}")
    if found.by_backbone:
        return batch.spread_ends(logits_at(model, found, batch, share_prefixes).float())
    return batch.spread_ends(logits_of_rows(model, found, batch).float())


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
    vocab_size: int | None = None,
) -> Tensor:
    """How far the distribution that `model` draws each token from is from that of `teacher`.

    `kind` and `beta` are as in `token_divergence`, and all else is as in `logprobs`. The two models
    must have the same vocabulary. If their heads are padded to different sizes, give `vocab_size`:
    then only that many first ids of each count. Only `model` gets gradients.
    """
    options: dict[str, Any] = {"kind": kind, "beta": beta, "temperature": temperature}
    ops.token_divergence(torch.empty(0, 1), torch.empty(0, 1), **options)
    if vocab_size is not None:
        positive_count("vocab_size", vocab_size)
    student, other = Model(model), Model(teacher, "teacher")
    path_of_lm(student)  # Refuses a wrong model before the teacher runs.
    batch = _batch(student, input_ids, attention_mask, loss_mask)
    taught = TeacherOutputs(other, batch, share_prefixes, vocab_size, **options)
    return batch.spread(taught.of_student(student, batch, share_prefixes))


@host_by_default()
def explain(model: nn.Module) -> str:
    """Two sentences on the paths that `model` takes for log-probs and for sampling, and why.

    For a classifier, one sentence on its path in `values` or `scores`.
    """
    found = Model(model)
    if "Classification" in "".join(kind.__name__ for kind in type(found.core).__mro__):
        return f"{classifying_of(found, 'model').path.rows_described(type(found.core).__name__)}."
    scoring = path_of_lm(found).described(type(found.core).__name__)
    with ready(local := found.local()):
        return f"{scoring} {decoding_of(local, path_of_lm(local)).described()}."
