"""`hf.sample`: its arguments and its result."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf_ext._arguments import number, positive_count
from rlhf_ext._errors import ArgumentTypeError, ArgumentValueError
from rlhf_ext.hf._batch import Batch, host_by_default
from rlhf_ext.hf._config import eos_tokens
from rlhf_ext.hf._model import Model
from rlhf_ext.hf.sampling._drawing import Request, draw
from rlhf_ext.hf.sampling._stopping import StopRule


class Samples(NamedTuple):
    """Prompts with their responses. All fields but `truncated` are `[rows, T + longest response]`.

    A row's first T columns are its prompt as it was given, and its response is padded on the right.
    The first three fields are the arguments of `hf.logprobs`.
    """

    input_ids: Tensor
    attention_mask: Tensor
    loss_mask: Tensor  # The response, up to and including the token that ends it.
    logprobs: Tensor  # As `hf.logprobs` gives them at this temperature.
    sampler_logprobs: Tensor  # In the distribution that was drawn from, after any filters.
    truncated: Tensor  # `[rows]`: it reached its limit, or the context's end, without ending.


@host_by_default()
def sample(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    max_new_tokens: int,
    num_samples: int = 1,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    stop_strings: Sequence[str] = (),
    tokenizer: Any = None,
    seed: int | Sequence[int] | Tensor | None = None,
    max_rows: int | None = None,
) -> Samples:
    """Draws `num_samples` responses to each prompt, which is read and kept only once.

    Of the model's generation config, only the EOS ids are used. Dropout is off, and the model is
    left as it was. `explain` says which cache it runs on.

    Args:
        model: a causal language model of transformers, which may be under peft, DDP or FSDP2.
        input_ids: `[B, T]`, the prompts.
        attention_mask: `[B, T]`, 1 at tokens and 0 at padding, which may be on either side.
        max_new_tokens: the most tokens of a response.
        num_samples: how many consecutive rows of the result each prompt gets.
        temperature: what the logits are divided by. 0 is greedy, with log-probs at 1.
        top_k, top_p, min_p: the filters of `sample_tokens`.
        eos_token_id: the ids that end a response, in place of the model's. `[]` means none.
        stop_strings: the token that completes one of these ends a response.
        tokenizer: the model's. Only `stop_strings` need it.
        seed: a number, or one for each row of the result. A row's random numbers then depend on
            its seed alone. By default they come from torch's global generator.
        max_rows: the most rows that run at once. By default, as many as fit in memory.
    """
    found, prompts = Model(model), Batch(input_ids, attention_mask, None)
    num_samples, is_greedy = (
        positive_count("num_samples", num_samples),
        number("temperature", temperature, 0) == 0,
    )
    request = Request(
        max_new_tokens=positive_count("max_new_tokens", max_new_tokens),
        num_samples=num_samples,
        temperature=0 if is_greedy else temperature,
        filters={"top_k": top_k, "top_p": top_p, "min_p": min_p},
        rule=StopRule(_eos(found, eos_token_id), _strings(stop_strings, tokenizer), tokenizer),
        seeds=_seeds(seed, len(input_ids) * num_samples),
        max_rows=None if max_rows is None else positive_count("max_rows", max_rows),
    )
    drawn = draw(found, prompts, request)

    def after(prompt: Tensor, response: Tensor) -> Tensor:
        repeated = prompt.to(response).repeat_interleave(num_samples, 0)
        return torch.cat([repeated, response], 1)

    nothing = torch.zeros_like(input_ids)
    attended = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    return Samples(
        input_ids=after(input_ids, drawn.tokens.masked_fill(~drawn.mask, _padding(found, request))),
        attention_mask=after(attended, drawn.mask),
        loss_mask=after(nothing, drawn.mask),
        logprobs=after(nothing, drawn.logprobs),
        sampler_logprobs=after(nothing, drawn.sampler_logprobs),
        truncated=drawn.truncated,
    )


def _integers(name: str, value: Any) -> list[int]:
    listed = value.tolist() if hasattr(value, "tolist") else value
    listed = list(listed) if isinstance(listed, Sequence | set | frozenset) else [listed]
    if not all(isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in listed):
        raise ArgumentTypeError(f"{name} must be an int or a list of ints, got {value!r:.60}")
    return list(map(int, listed))


def _eos(model: Model, given: Any) -> list[int]:
    if given is None:
        return eos_tokens(model)
    for token in (tokens := _integers("eos_token_id", given)):
        if not 0 <= token < model.vocabulary:
            raise ArgumentValueError(
                f"eos_token_id must be from 0 to {model.vocabulary - 1}, got {token}"
            )
    return tokens


def _strings(given: Any, tokenizer: Any) -> dict[str, int]:
    strings = [given] if isinstance(given, str) else given or []
    if not isinstance(strings, Sequence) or not all(isinstance(x, str) and x for x in strings):
        raise ArgumentTypeError(f"stop_strings must be texts that are not empty, got {given!r:.60}")
    if strings and not hasattr(tokenizer, "batch_decode"):
        raise ArgumentTypeError(f"stop_strings need a tokenizer, got {type(tokenizer).__name__}")
    return dict.fromkeys(strings, 0)


def _seeds(seed: Any, rows: int) -> list[str] | None:
    if seed is None:
        return None
    seeds = _integers("seed", seed)
    if isinstance(seed, numbers.Integral) or getattr(seed, "ndim", None) == 0:
        return [f"{seeds[0]} {row}" for row in range(rows)]
    if len(seeds) != rows:
        raise ArgumentValueError(
            f"seed must be a number, or one for each of the {rows} rows, got {len(seeds)}"
        )
    return list(map(str, seeds))


def _padding(model: Model, request: Request) -> int:
    """An id to pad with that decoding will skip as a special token, if the model names one."""
    known = getattr(model.config, "pad_token_id", None), *request.rule.eos, *eos_tokens(model)
    return next((x for x in known if x is not None and 0 <= x < model.vocabulary), 0)
