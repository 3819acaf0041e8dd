"""`hf.sample` in place of the `generate` that TRL's trainers call."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from rlhf_ext import hf
from rlhf_ext._errors import ArgumentError
from rlhf_ext.integrations._counts import count

COUNTED_AS = "trl.generate"
# The options of a generation config that `hf.sample` takes, or that leave the distribution alone.
_UNDERSTOOD = frozenset(
    "max_new_tokens do_sample temperature top_k top_p min_p eos_token_id pad_token_id "  # noqa: SIM905
    "bos_token_id max_length use_cache cache_implementation cache_config max_cache_len "
    "disable_compile compile_config prefill_chunk_size renormalize_logits length_penalty "
    "num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold "
    "assistant_lookbehind target_lookbehind transformers_version".split()
)
# Options that are off at 1. All others are off if they are None, False, 0 or empty.
_OFF_AT_1 = {"num_beams", "num_beam_groups", "num_return_sequences", "typical_p"}
_OFF_AT_1 |= {"repetition_penalty", "encoder_repetition_penalty"}


@contextlib.contextmanager
def sampling(model: Any) -> Iterator[None]:
    """Inside the block, `model.generate` draws by `hf.sample` wherever that can take the call."""
    with contextlib.ExitStack() as stack:
        ours = _Generate(model)
        if "generate" in vars(model):
            stack.callback(vars(model).__setitem__, "generate", model.generate)
        else:
            stack.callback(vars(model).pop, "generate")
        vars(model)["generate"] = ours
        yield


class _Generate:
    def __init__(self, model: Any) -> None:
        self._model, self._theirs = model, model.generate
        self._is_replaced = any("generate" in vars(part) for part in model.modules())

    def __call__(self, *args: Any, **given: Any) -> Any:
        found = hf.Model(self._model)
        reason, draw = self._planned(found, args, dict(given))
        # A sharded model's passes are collective, so all ranks must take the same way.
        if found.most_over_ranks(bool(reason)) and not reason:
            reason = "another rank leaves this call"
        if not reason:
            try:
                ids = draw()
            except ArgumentError as error:
                reason = str(error)
        count(COUNTED_AS, reason)
        return self._theirs(*args, **given) if reason else ids

    def _planned(self, found: Any, args: Any, given: dict[str, Any]) -> tuple[str | None, Any]:
        """The reason, if there is one, to leave the call to TRL; or else the function to call."""
        from transformers import GenerationMixin

        if self._is_replaced or type(found.core).generate is not GenerationMixin.generate:
            return "the model has a generate of its own", None
        ids, mask = given.pop("input_ids", None), given.pop("attention_mask", None)
        # As `generate` does it: what the trainer leaves open comes from the model's own config.
        config, _ = found.core._prepare_generation_config(given.pop("generation_config", None))
        if args or given or ids is None:
            return f"it is also given {next(iter(given), 'other arguments')}", None
        for name, value in config.to_dict().items():
            is_off = value in (None, 1) if name in _OFF_AT_1 else not value
            is_off = is_off and not (name.endswith("token_id") and value == 0)
            if not (is_off or name in _UNDERSTOOD or name.startswith("_")):
                return f"hf.sample has no {name}", None
        if not config.max_new_tokens:
            return "max_completion_length is not set", None
        longest = ids.shape[1] if mask is None else int(mask.sum(1).max())
        reason = hf.why_not_sampled(found, longest + config.max_new_tokens)
        return reason, functools.partial(_draw, self._model, ids, mask, config)


def _draw(model: Any, ids: Tensor, mask: Tensor | None, config: Any) -> Tensor:
    filters: Any = {name: getattr(config, name) or None for name in ("top_k", "top_p", "min_p")}
    drawn = hf.sample(
        model,
        ids,
        mask,
        max_new_tokens=config.max_new_tokens,
        temperature=config.temperature if config.do_sample else 0,
        eos_token_id=[] if config.eos_token_id is None else config.eos_token_id,
        **filters,
    )
    if config.pad_token_id is None:
        return drawn.input_ids
    return drawn.input_ids.masked_fill(~drawn.attention_mask, config.pad_token_id)
