"""Episodes of several turns: the policy replies, and tools or an environment answer it.

The sampler pauses a row when its reply ends, and the answer is started at once. The rows go on
together when none has anything left to draw, so the batches do not depend on the tools' speed.
"""

import concurrent.futures
import functools
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from rlhf_ext import _lm, _runs, hf
from rlhf_ext._data import PromptLike, Turn, place_of, text_of, turn, turns_of
from rlhf_ext._errors import UserTypeError, UserValueError
from rlhf_ext.train._agent import Agent, with_text
from rlhf_ext.train._callers import Caller, ThreadCaller
from rlhf_ext.train._config import PPOConfig

_PATIENCE_SECONDS = 1.0  # The least time for which rows that have their answers wait for others.


class EpisodeSampler:
    """Samples an episode for each prompt. With no tools or environment, that is one reply."""

    def __init__(self, sampler: _lm.Sampler, agent: Agent, config: PPOConfig) -> None:
        self.replies, self.text, self.agent, self.config = sampler, sampler.text, agent, config
        self.format = _lm.DialogueFormat(sampler.text, config.strict)
        if agent.schemas:
            self.format.check_calls(self.text.options(agent.for_model("")))
        if (agent.schemas or "step" in agent.hooks) and not (
            config.stop_at_eos or config.stop_strings
        ):
            raise UserValueError("a reply must end to be answered: set stop_at_eos or stop_strings")

    def __call__(self, prompts: list[PromptLike], key: object, first: int = 0) -> _lm.Sample:
        """Samples an episode for each prompt. `key` and `first` seed it, as in `_lm.Sampler`."""
        if not self.agent:
            return self.replies(prompts, key, first)
        began, episodes = time.perf_counter(), list[_Episode]()
        try:
            episodes += (_Episode(self, prompt) for prompt in prompts)
            for episode in episodes:
                episode.start_reset()
            seen = [episode.opening() for episode in episodes]
            sample = self.replies(seen, key, first, _Dialogues(episodes))
        finally:
            for episode in episodes:
                episode.close()
        waited = sum(episode.caller.waited for episode in episodes)
        if waited > max(_PATIENCE_SECONDS, (time.perf_counter() - began) / 2):
            warnings.warn(
                "Most of sampling is spent waiting for one tool or environment after another. "
                "Make their functions async, or if they are thread-safe set tool_threads.",
                stacklevel=1,
            )
        return sample


class _Dialogues:
    """Answers the replies of a batch's episodes. See `_lm.Dialogues`."""

    def __init__(self, episodes: list["_Episode"]) -> None:
        self._episodes, self._round_began = episodes, time.perf_counter()
        self._asked, self._late = list[int](), list[int]()

    def begin(self, prompt_ids: Sequence[list[int]]) -> None:
        for episode, ids in zip(self._episodes, prompt_ids, strict=True):
            episode.prompt_ids = episode.last_read = ids

    def on_reply(self, row: int, ids: list[int]) -> bool:
        if is_answered := self._episodes[row].start_answer(ids):
            self._asked.append(row)
        return is_answered

    def answers(self) -> dict[int, hf.Answer | None]:
        # Leaving a row behind may cost one more round of sampling, so that is how long it gets.
        patience = max(time.perf_counter() - self._round_began, _PATIENCE_SECONDS)
        paused = self._asked + self._late

        def awaited(rows: list[int]) -> list["Future[Any]"]:
            return [x for row in rows for x in self._episodes[row].pending if not x.done()]

        with _runs.users_code("a tool or the environment"):
            while all(calls := [awaited([row]) for row in paused]):
                every = [call for own in calls for call in own]
                concurrent.futures.wait(every, return_when=concurrent.futures.FIRST_COMPLETED)
            concurrent.futures.wait(awaited(self._asked or self._late), patience)
        self._asked, self._late = [], [row for row in paused if awaited([row])]
        self._round_began = time.perf_counter()
        return {row: self._episodes[row].answer() for row in paused if row not in self._late}

    def completions(self, ids: list[list[int]]) -> list[_lm.Completion]:
        for episode in self._episodes:
            episode.start_hook("get_reward")
        return [episode.completion(own) for episode, own in zip(self._episodes, ids, strict=True)]


class _Episode:
    """One row's environment and conversation. Each `start_` method begins calls of the user's."""

    def __init__(self, sampler: EpisodeSampler, prompt: PromptLike) -> None:
        self._sampler, self._agent, self._prompt = sampler, sampler.agent, prompt
        self.caller = ThreadCaller() if sampler.config.tool_threads else Caller()
        self.prompt_ids: list[int] = []
        self.last_read: list[int] = []  # The prompt or the answer before the present reply.
        self._messages: list[Turn] = []  # Up to the last reply.
        self._answer: list[Turn] = []  # It joins them only if another reply follows.
        self._reply: list[int] = []
        self._replied_until = self._read_until = 0  # Where the last reply and its answer end.
        self._turns = self._tool_calls = self._failed_calls = 0
        self._calls: list[Mapping[str, Any]] = []
        self._name = "environment_factory"  # Of the hook that is pending.
        self.pending = [self.caller.start(self._name, self._agent.factory or type(None))]

    def start_hook(self, method: str, /, *arguments: Any, **columns: Any) -> None:
        """Starts a method of the environment's. One that it lacks gives None."""
        hook = getattr(self._environment, method) if method in self._agent.hooks else _nothing
        self._name, self._calls = f"{self._agent.name}.{method}", []
        self.pending = [
            self.caller.start(self._name, functools.partial(hook, *arguments, **columns))
        ]

    def _hook_result(self) -> Any:
        with _runs.users_code(self._name), _runs.blamed(self._name):
            return self.pending[0].result()

    def start_reset(self) -> None:
        self._environment = self._hook_result()
        self.start_hook("reset", **self._agent.row_of(self._prompt))

    def opening(self) -> PromptLike:
        """The prompt as the policy gets it."""
        if (added := self._hook_result()) is not None:
            template = self._sampler.text.template
            if template and template.as_given(text_of(self._prompt)):
                raise UserValueError(
                    f"{place_of(self._prompt)}: it is in the chat template already, so "
                    f"{self._name} can add nothing to it. Give its messages"
                )
            self._prompt = with_text(self._prompt, _as_text(added, self._name))
        self._prompt = self._agent.for_model(self._prompt)
        self._options = self._sampler.text.options(self._prompt)
        self._tools = self._agent.tools_of(self._environment)
        return self._prompt

    def _add_reply(self, ids: list[int]) -> _lm.Reply:
        reply = self._sampler.format.reply(self.last_read, ids, self._options)
        self._messages += [*self._answer, reply.message]
        self._reply, self._answer, self._turns = ids, [], self._turns + 1
        self._replied_until = self._read_until = self._read_until + len(ids)
        return reply

    def start_answer(self, ids: list[int]) -> bool:
        """Takes a reply that has ended. Returns whether anything will answer it."""
        message, fault = self._add_reply(ids)
        if self._tools and fault:
            self._calls = [{"function": {"name": "unknown"}}]
            self.pending = [_failed(f"The call is malformed: {fault}")]
        elif self._tools and "tool_calls" in message:
            self._calls = message["tool_calls"]
            self.pending = [self._start_call(call["function"]) for call in self._calls]
        elif "step" in self._agent.hooks:
            self.start_hook("step", _lm.copied([*turns_of(self._prompt), *self._messages]))
        else:
            return False
        return True

    def _start_call(self, function: Mapping[str, Any]) -> "Future[Any]":
        name, arguments = function["name"], function["arguments"]
        if name not in self._tools:
            return _failed(f"Tool {name} not found.")
        tool = self._tools[name]
        return self.caller.start(f"the tool {name}", lambda: tool(**_lm.copied(arguments)))

    def answer(self) -> hf.Answer | None:
        """The answer to the last reply, once `pending` is done. None ends the episode."""
        if self._calls:
            self._answer = list(map(self._result_of, self._calls, self.pending))
        elif (given := self._hook_result()) is None:
            return None
        else:
            self._answer = _messages_of(given, self._name)
        self.last_read = self._sampler.format.answer(self._reply, self._answer, self._options)
        self._read_until += len(self.last_read)
        return hf.Answer(self.last_read, is_last=self._turns >= self._sampler.config.max_turns)

    def _result_of(self, call: Mapping[str, Any], future: "Future[Any]") -> Turn:
        """A call's result as a message. A failure has the form that it has in TRL."""
        name = call["function"]["name"]
        error = concurrent.futures.CancelledError() if future.cancelled() else future.exception()
        self._tool_calls += 1
        self._failed_calls += error is not None
        result = future.result() if error is None else {"error": str(error)}
        content = _as_text(result, f"the tool {name}") if _is_parts(result) else _valid(str(result))
        paired = {"tool_call_id": call["id"]} if "id" in call else {}
        return {"role": "tool", "name": name, "content": content, **paired}

    def completion(self, ids: list[int]) -> _lm.Completion:
        """The episode up to its last reply, once `get_reward` is started. `ids` are its tokens."""
        if unfinished := ids[self._read_until :]:
            self._add_reply(unfinished)
        own = ids[: self._replied_until]
        (text,) = self._sampler.text.continuations([self.prompt_ids], [own])
        outcome = _lm.Outcome(
            environment=self._environment,
            score=self._hook_result(),
            turns=self._turns,
            tool_calls=self._tool_calls if self._agent.schemas else None,
            failed_calls=self._failed_calls,
        )
        return _lm.Completion(text, self._messages, own, outcome)

    def close(self) -> None:
        """Cancels what an error has left running."""
        for future in self.pending:
            future.cancel()
        self.caller.close()


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _failed(reason: str) -> "Future[Any]":
    future: Future[Any] = Future()
    future.set_exception(ValueError(reason))
    return future


def _is_parts(content: Any) -> bool:
    """Whether it is a list of a message's parts, such as `{"type": "text", "text": ...}`."""
    is_list = isinstance(content, list) and bool(content)
    kinds = ("text", "image", "video", "audio")
    return is_list and all(
        isinstance(x, Mapping) and x.get("type") in kinds and x["type"] in x for x in content
    )


def _valid(text: str) -> str:
    """The text without any halves of characters, which a tokenizer refuses."""
    return text.encode(errors="replace").decode()


def _as_text(content: Any, name: str) -> str:
    if _is_parts(content) and all(part["type"] == "text" for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserTypeError(f"{name} must give only text, got {content!r:.80}")
    return _valid(content)


def _messages_of(given: Any, name: str) -> list[Turn]:
    is_list = isinstance(given, list | tuple) and all(isinstance(x, Mapping) for x in given)
    if not is_list or not all(isinstance(one.get("role"), str) for one in given):
        raise UserTypeError(
            f"{name} must return None, or a list of messages with a role and a content, "
            f"got {given!r:.80}"
        )
    if any(one["role"] == "assistant" for one in given):
        raise UserValueError(
            f"{name} must return only the messages to add, and none the assistant's"
        )
    return [{**one, **turn(one["role"], _as_text(one.get("content"), name))} for one in given]
