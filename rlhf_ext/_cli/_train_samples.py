"""A run's responses for people to read: as plain data for its files, and in the terminal."""

import functools
import itertools
from typing import Any, NamedTuple

from torch import Tensor

from rlhf_ext._cli._common import printable
from rlhf_ext._data import blocks_of, unsigned_zeros
from rlhf_ext._runs import KEPT_RESPONSES, Response, first_to_each_prompt
from rlhf_ext.train import PPOConfig, Rollout

_PRINTED = 6
# A key of the samples' file, with its column's heading and format.
_COLUMNS = (
    ("positive", "positive", ".0%"),
    ("score", "score", "+.2f"),
    ("divergence", "divergence", ".3f"),
    ("kl", "KL", ".2f"),
    ("cut_off", "cut off", ".0%"),
)


class Measures(NamedTuple):
    """What a run can say of a response."""

    score: bool
    divergence: bool


def responses_of(
    rollout: Rollout,
    tokenizer: Any,
    config: PPOConfig,
    has_score: bool = True,
    divergences: Tensor | None = None,
) -> list[Response]:
    """Converts a rollout to plain data. A figure that the run does not measure is left out.

    The first few responses also keep their turns, and all that the report needs to run `gae`.
    """
    responses = []
    for row, score in enumerate(rollout.scores):
        if score.isnan():  # No reward judged it.
            continue
        response: Response = {
            "prompt": str(rollout.prompts[row]),
            "response": rollout.responses[row],
            "cut_off": rollout.stops[row] == "length",
        }
        if has_score:
            response["score"] = score.item()
        if not rollout.kl[row].isnan():  # A KL just below 0 would be shown as -0.0.
            response["kl"] = round(rollout.kl[row].item(), 3) or 0.0
        if divergences is not None:
            response["divergence"] = divergences[row].sum().item()
            response["length"] = int(rollout.mask[row].sum())
        if row < KEPT_RESPONSES:
            response |= _turns_of(rollout, row) | _tokens_of(rollout, row, tokenizer)
            is_bootstrapped = response["cut_off"] and config.cut_off == "bootstrap"
            final_value = rollout.final_values[row].item()
            response["bootstrap_value"] = final_value if is_bootstrapped else None
        responses.append(response)
    return responses


def _turns_of(rollout: Rollout, row: int) -> Response:
    """The prompt and the response as messages, where their texts do not say as much."""
    found = {"prompt_turns": rollout.prompt_messages[row], "turns": rollout.messages[row]}
    return {key: turns for key, turns in found.items() if turns[1:] or len(turns[0]) > 2}


def _tokens_of(rollout: Rollout, row: int, tokenizer: Any) -> Response:
    """The tokens that the policy wrote. `read` has the text that it was given before some."""
    mask = rollout.mask[row]
    length = int(mask.nonzero().max()) + 1
    first, *rest = _pieces(tokenizer, rollout.tokens[row, :length].tolist())
    lost_space = rollout.responses[row].startswith(" ") and not first.startswith(" ")
    pieces = [" " + first if lost_space and first else first, *rest]
    tokens, read = list[str](), dict[str, str]()
    for is_written, run in itertools.groupby(
        zip(mask.tolist(), pieces, strict=False), lambda x: x[0]
    ):
        texts = [piece for _, piece in run]
        if is_written:
            tokens += texts
        else:
            read[str(len(tokens))] = "".join(texts)
    found = {
        "rewards": rollout.rewards[row, mask].tolist(),
        "values": rollout.values[row, mask].tolist(),
    }
    return {"tokens": tokens, **found} | ({"read": read} if read else {})


def _pieces(tokenizer: Any, ids: list[int]) -> list[str]:
    """The text that each token adds. Decoded alone, a token might lose a space or half a letter."""
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    pieces, start, known = [], 0, 0
    for count in range(1, len(ids) + 1):
        text = decode(ids[start:count])
        text = text if count == len(ids) else text.rstrip("\ufffd")
        pieces.append(text[known:])
        known = max(known, len(text))
        # A token of whole letters is all the context that the next ones need.
        if (last := decode(ids[count - 1 : count])).strip() and "\ufffd" not in last:
            start, known = count - 1, len(last)
    return pieces


def show(before: dict[str, Any], after: dict[str, Any]) -> None:
    """Prints some responses from before and after training, and the means over all."""
    later = first_to_each_prompt(after)
    for old in [old for old in before["responses"] if old["prompt"] in later][:_PRINTED]:
        asked = old["prompt_turns"][-1]["content"] if "prompt_turns" in old else old["prompt"]
        print(f"\n{printable(asked.strip())[-200:]} ...")
        for label, response in (("before", old), ("after", later[old["prompt"]])):
            score = unsigned_zeros(f"{response['score']:+.1f}") if "score" in response else ""
            first, *others = _lines_of(response)
            print(f"  {label:<6} {score:>5}  {first}", *others, sep="\n" + " " * 16)

    columns = [column for column in _COLUMNS if column[0] in before and column[0] in after]
    print(f"\n{after['count']} responses to {after['source']}:")
    print(" " * 8 + "".join(f"{heading:>12}" for _, heading, _ in columns))
    for label, means in (("before", before), ("after", after)):
        figures = (unsigned_zeros(format(means[key], form)) for key, _, form in columns)
        print(f"  {label:<6}" + "".join(f"{figure:>12}" for figure in figures))
    if before.get("reward_round") != after.get("reward_round"):
        print("The two are scored by different reward models.")


def _lines_of(response: Response) -> list[str]:
    """A response's text, or a line for each of its turns."""
    turns = [
        f"{block['role']}: {' '.join(part['text'].strip() for part in block['parts'])}"
        for block in blocks_of(response.get("turns", ()))
    ]
    *lines, last = map(printable, turns or [response["response"].strip()])
    return [*lines, last + " [cut off]" if response["cut_off"] else last]
