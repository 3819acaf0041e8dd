"""A batch of experience, which can be selected from, joined and edited."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlhf_ext._data import PromptLike, Turn, for_rollout, turns_of
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm import Completion, Episodes, Sample, Scores, copied, padded

_NESTED = ("prompt_messages", "prompt_ids", "messages")
# These were sampled together, and the log-probs of the policy and the reference are for them.
_FIXED = ("prompts", "responses", "stops", "tokens", "logprobs", *_NESTED)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rollout:
    """A batch of episodes. Tensors are `[batch]`, or `[batch, tokens]` and valid under `mask`.

    `update` takes one whose fields were changed by `dataclasses.replace`. From new `scores` it
    computes the rewards again, and from new `rewards` or values the advantages and returns, unless
    those were changed too. A narrower `mask` leaves tokens out of the loss.
    """

    prompts: list[str]  # Their texts. Given one of these, `rollout` uses the whole row again.
    prompt_messages: list[list[Turn]]
    prompt_ids: list[list[int]]  # What the policy read before it began to respond.
    responses: list[str]
    messages: list[list[Turn]]  # Each response as turns: the replies, and what answered them.
    stops: list[str]  # Why each response stopped: "eos", "stop_token" or "length".
    scores: Tensor  # As the reward gave them, however cut-off responses are treated. NaN for None.
    kl: Tensor  # Each response's summed log-ratio to the reference. NaN if there is none.
    final_values: Tensor  # The critic's, after the last token. Valid where `stops` is "length".
    tokens: Tensor
    mask: Tensor  # The tokens that are trained on.
    logprobs: Tensor
    values: Tensor  # 0 without a critic.
    rewards: Tensor  # As GAE got them.
    advantages: Tensor  # Before whitening.
    returns: Tensor
    _counts: list[dict[str, int]]  # An episode's turns and calls.
    _prompts_cut: list[bool]
    _parts: list[dict[str, float]]  # The named rewards' scores.
    _attended: Tensor  # All of a response's tokens, whoever wrote them.
    _written: Tensor  # Those that the policy wrote.
    _ref_logprobs: Tensor
    _sampler_logprobs: Tensor
    _groups: Tensor  # An id that the responses to one prompt share.
    _adam_steps: Tensor  # Those that the policy had taken when the response was sampled.
    _as_made: Any = dataclasses.field(default=None, repr=False)  # A copy, by which edits are found.

    def select(self, rows: Sequence[int] | Sequence[bool] | Tensor) -> "Rollout":
        """The responses at these indices, or where this mask is true, with their advantages."""
        given = torch.as_tensor(rows).cpu()
        try:
            picked = torch.arange(len(self.stops))[given if given.numel() else given.long()]
        except IndexError as error:
            raise UserValueError(
                f"rows must be indices or a mask of the responses: {error}"
            ) from None
        at = picked.flatten().tolist()
        return _mapped(
            [self], lambda x: x[0][at] if isinstance(x[0], Tensor) else [x[0][i] for i in at]
        )

    @staticmethod
    def cat(rollouts: Sequence["Rollout"]) -> "Rollout":
        """Joins rollouts, which may have different lengths."""
        if not rollouts:
            raise UserValueError("rollouts must not be empty")
        return _mapped(rollouts, _joined)

    @property
    def _episodes(self) -> Episodes:
        prompts = padded(self.prompt_ids, self.tokens.device, "left")
        return Episodes(*prompts, self.tokens, self._attended, self.mask)

    @property
    def _masked_rewards(self) -> Tensor:
        """The rewards, with 0 outside the mask, where an edit may have left anything."""
        return self.rewards.where(self.mask, 0)

    @property
    def _truncated(self) -> Tensor:
        return self.mask.new_tensor([stop == "length" for stop in self.stops])


def _mapped(rollouts: Sequence[Rollout], combine: Callable[[list[Any]], Any]) -> Rollout:
    """Combines the rollouts field by field, and their copies likewise."""
    fields = {name: [_field(one, name) for one in rollouts] for name in vars(rollouts[0])}
    copies = fields.pop("_as_made")
    combined = {name: combine(values) for name, values in fields.items()}
    return Rollout(**combined, _as_made=copies[0] and _mapped(copies, combine))


def _field(rollout: Rollout, name: str) -> Any:
    """A field as the type that it was made with, though it may have been replaced by a list."""
    now, made = vars(rollout)[name], vars(rollout._as_made or rollout)[name]
    return torch.as_tensor(now).detach().to(made) if isinstance(made, Tensor) else now


def _joined(parts: list[Any]) -> Any:
    if not isinstance(parts[0], Tensor):
        return [item for part in parts for item in part]
    if parts[0].dim() == 1 or not sum(map(len, parts)):
        return torch.cat([part for part in parts if part.dim() == 1] or parts[:1])
    return pad_sequence([row for part in parts for row in part], batch_first=True)


def unestimated(
    prompts: Sequence[PromptLike],
    sample: Sample,
    scores: Scores,
    ref_logprobs: Tensor,
    groups: Tensor,
    adam_steps: int,
) -> Rollout:
    """A new rollout, whose rewards, KL, advantages and returns are still 0."""
    drawn, zeros = sample.generated, torch.zeros_like(ref_logprobs)
    return Rollout(
        prompts=list(map(for_rollout, prompts, sample.prompts)),
        prompt_messages=[copied(turns_of(prompt)) for prompt in sample.prompts],
        prompt_ids=sample.prompt_ids,
        responses=sample.responses,
        messages=[completion.messages for completion in sample.completions],
        stops=sample.stops,
        scores=scores.total.float().to(zeros.device),
        kl=zeros[:, 0],
        final_values=drawn.final_values,
        tokens=drawn.tokens,
        mask=drawn.mask,
        logprobs=drawn.logprobs,
        values=drawn.values,
        rewards=zeros,
        advantages=zeros,
        returns=zeros,
        _counts=list(map(_counts_of, sample.completions)),
        _prompts_cut=sample.prompts_cut,
        _parts=scores.by_row(),
        _attended=drawn.attended,
        _written=drawn.mask,
        _ref_logprobs=ref_logprobs,
        _sampler_logprobs=drawn.sampler_logprobs,
        _groups=groups.to(zeros.device),
        _adam_steps=torch.full_like(groups, adam_steps, device=zeros.device),
    )


def _counts_of(completion: Completion) -> dict[str, int]:
    if not (outcome := completion.outcome):
        return {}
    if outcome.tool_calls is None:
        return {"turns": outcome.turns}
    calls = {"tool_calls": outcome.tool_calls, "failed_calls": outcome.failed_calls}
    return {"turns": outcome.turns, **calls}


def sealed(rollout: Rollout) -> Rollout:
    """The rollout, with the copy by which `edits_of` will find what was changed."""
    copy = _mapped([rollout], lambda x: x[0].clone() if isinstance(x[0], Tensor) else list(x[0]))
    nested = {name: copied(vars(copy)[name]) for name in _NESTED}
    copy = dataclasses.replace(copy, **nested)
    return dataclasses.replace(rollout, _as_made=copy)


def edits_of(rollout: Rollout) -> dict[str, Any]:
    """The fields that were changed since it was made. Refuses those that an update cannot heed."""
    edits: dict[str, Any] = {}
    for name, made in vars(rollout._as_made).items():
        if name.startswith("_"):
            continue
        now = _field(rollout, name)
        if isinstance(made, Tensor):
            if now.shape != made.shape:
                raise UserValueError(
                    f"a rollout's {name} must keep the shape {list(made.shape)}, got "
                    f"{list(now.shape)}: `select` takes some of its responses"
                )
            is_same = bool(((now == made) | (now.isnan() & made.isnan())).all())
        else:
            is_same = list(now) == made
        if not is_same and name in _FIXED:
            raise UserValueError(
                f"a rollout's {name} cannot be changed: `generate=` supplies responses"
            )
        if not is_same and not (now.isfinite() | (now.isnan() & (name == "scores"))).all():
            raise UserValueError(f"a rollout's {name} must be finite")
        edits |= {} if is_same else {name: now}
    if "mask" in edits and (edits["mask"] & ~rollout._written).any():
        raise UserValueError("a rollout's mask may leave tokens out, but not add any")
    return edits


def check_none_undone(edits: dict[str, Any], made: Rollout, computed: Rollout) -> None:
    """Refuses an edit to some rows of a field, if it would undo another edit in the other rows."""
    for name in sorted(edits.keys() & {"rewards", "advantages", "returns"}):
        stale = (edits[name] == vars(made)[name]).all(-1)
        if not torch.allclose(vars(computed)[name][stale], edits[name][stale], atol=1e-5):
            raise UserValueError(
                f"a rollout's {name} were changed in some rows only, and so was what they are "
                "computed from: change just one of the two"
            )
