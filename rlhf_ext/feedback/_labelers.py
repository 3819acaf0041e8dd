"""Who answers the queries: a classifier, a function, or people at the labelling page."""

import operator
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from rlhf_ext._data import PromptLike, text_of
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm import SENTIMENT, Classifier, Completion, Rewards
from rlhf_ext._runs import (
    CHECKPOINT,
    Run,
    Stop,
    import_function,
    names_function,
    stop_requests,
    users_code,
)
from rlhf_ext._settings import ComputeSettings, SamplingSettings, Settings, setting
from rlhf_ext.feedback._labels import (
    STORE_FILE,
    Answer,
    Counts,
    Query,
    Store,
    check_whole,
    version_of,
)
from rlhf_ext.feedback._reward import as_trained

_AT_ONCE = 16  # Queries in a batch. Between batches the ranks sync and check for a signal.
_POLL_SECONDS = 0.5
REWARD = "reward"  # The latest reward model's folder, in that of the run.
_SUMMARY_QUESTION = "Which summary says best, and most truly, what the text is about?"
PRESET_INSTRUCTIONS = {
    "sentiment": "Which continuation is the most positive and happy?",
    "descriptiveness": "Which continuation is the most vividly descriptive?",
    "tldr": _SUMMARY_QUESTION,
    "cnndm": _SUMMARY_QUESTION,
    "reasoning": "Which answer is right, and the best reasoned?",
}


@dataclass(frozen=True, kw_only=True)
class LabelerSettings(Settings):
    """The labeler."""

    labeler: str | None = setting(
        None,
        "who picks the best response: mock, people, module:function, or a classifier's name or "
        "folder",
        holds="source",
        metavar="L",
        keywords=("mock", "people"),
    )
    labeler_label: str | None = setting(None, "the label that such a classifier prefers")
    instructions: str | None = setting(
        None,
        "what people should judge by. It is shown on the page, and kept with the labels "
        "(default: the preset's question)",
        holds="text",
        may_change=True,
    )
    resample: bool | None = setting(
        None,
        "sample a query's response again, in up to ten tries, while it is cut off or blank "
        "(default: in `train`, unless --cut-off is score)",
    )


def shown_order(id: int, count: int, seed: int) -> list[int]:
    """The random order in which a query shows its responses, so that none gains by its position."""
    order = list(range(count))
    random.Random(f"{seed} order {id}").shuffle(order)
    return order


def shuffled_query(
    id: int,
    prompt: PromptLike,
    policy: Sequence[str],
    reference: Sequence[str],
    wanted: int,
    seed: int,
) -> Query:
    """A query with its responses in their `shown_order`."""
    pairs = [(text, "policy") for text in policy] + [(text, "reference") for text in reference]
    responses, sources = zip(*(pairs[at] for at in shown_order(id, len(pairs), seed)), strict=True)
    return Query(id, text_of(prompt), responses, sources, wanted, whole=prompt)


class Judge:
    """Picks a query's best response: the classifier, function or people that the settings name.

    The default is the mock, a sentiment classifier.

    Args:
        reward: one that is loaded already, under the labeler's name. Its top score is the pick.
    """

    def __init__(
        self,
        settings: LabelerSettings,
        compute: ComputeSettings,
        chat: bool,
        device: torch.device,
        reward: Rewards | None = None,
    ) -> None:
        self.name, self.instructions = settings.labeler or "mock", settings.instructions
        self.model, self.scorer = None, reward
        self.prompts: Sequence[PromptLike] = ()  # Each query's, whole: the store gives only text.
        if reward:
            self.kind = "mock" if reward.classifiers else "function"
        elif self.name == "people":
            self.kind = "person"
        elif names_function(self.name):
            self.kind, self._function = "function", import_function(self.name)
        else:
            self.kind, self.name = "mock", SENTIMENT if self.name == "mock" else self.name
            loaded = Classifier.named(self.name, device, compute, settings.labeler_label, chat)
            self.scorer, self.model = Rewards(as_trained(loaded)), loaded.model

    def answers(
        self, unfinished: Sequence[tuple[Query, range]]
    ) -> Iterator[tuple[Query, int, int]]:
        """Yields (query, turn, best) for each missing answer.

        A function is asked for one answer at a time.
        """
        queries = [query for query, _ in unfinished]
        picks = self._top_scored(self.scorer, queries) if queries and self.scorer else {}
        for query, turns in unfinished:
            for turn in turns:
                yield query, turn, picks[query.id] if picks else self._ask_function(query)

    def _top_scored(self, scorer: Rewards, queries: Sequence[Query]) -> dict[int, int]:
        """A classifier's picks for a reward model to learn. Only equal texts have equal scores."""
        prompts = [self.prompts[query.id] for query in queries for _ in query.responses]
        texts = [Completion.stored(text) for query in queries for text in query.responses]
        sizes = [len(query.responses) for query in queries]
        parts = scorer(prompts, texts).total.split(sizes)
        return {query.id: int(part.argmax()) for query, part in zip(queries, parts, strict=True)}

    def _ask_function(self, query: Query) -> int:
        with users_code(self.name):
            given = self._function(query.prompt, list(query.responses))
        is_index = hasattr(given, "__index__") and not isinstance(given, bool)
        try:
            if is_index and operator.index(given) in range(len(query.responses)):
                return operator.index(given)
        except TypeError:  # A tensor of floats, or of several numbers.
            pass
        raise UserValueError(
            f"{self.name} must return the index of the best response, from 0 to "
            f"{len(query.responses) - 1}, got {given!r:.60}"
        )


def check_store(run: Run) -> None:
    """Refuses to resume a run whose labels are lost, damaged or another run's."""
    path = run.out / STORE_FILE
    # A run of version 1 did not note its store, but had one before it made any of these.
    if not (
        "store" in run.facts or any((run.out / name).exists() for name in (REWARD, CHECKPOINT))
    ):
        return
    if not version_of(path):
        raise UserValueError(f"{path} is missing or empty, and held this run's labels: restore it")
    check_whole(path)
    if Store(run.out).facts().get("run", run.facts["id"]) != run.facts["id"]:
        raise UserValueError(f"{path} holds the labels of another run")


class Labeler:
    """Gets the queries in a folder's store answered. Only the first rank touches the store."""

    def __init__(
        self, judge: Judge, run: Run, total: int, task: SamplingSettings, chat: bool
    ) -> None:
        """Saves the run's settings, and opens its store. `total` queries are to be labelled."""
        self._judge, self._folder, self._ranks = judge, run.out, run.ranks

        def opened() -> Store:
            store = Store(run.out, create=True)
            verb = "answers" if chat or task.prompt_suffix.strip() else "continues"
            store.note(run=run.facts["id"], total=total, verb=verb, state="working")
            # Only a new text, or resuming would undo one from `rlhf-ext label`.
            text = judge.instructions
            if judge.kind == "person" and text and text != store.facts().get("setting"):
                store.instruct(text)
                store.note(setting=text)
            return store

        run.write_config()  # First, or a kill would leave labels that --resume refuses.
        self.store = run.ranks.on_main(opened)
        run.facts["store"] = STORE_FILE
        run.write_config()

    def announce(self, state: str) -> None:
        """Tells the page that the run is "waiting", "working" or "done"."""
        self._ranks.on_main(lambda: self.store.note(state=state))

    def ask(self, queries: Sequence[Query]) -> None:
        """Adds queries to the store."""
        self._ranks.on_main(lambda: self.store.add(queries))

    def record(self, picks: Mapping[Query, int | None]) -> None:
        """Stores picks that the judge has made already. None is a skip."""

        def write() -> None:
            for query, best in picks.items():
                # A resumed run may have sampled other responses than those that it stored.
                stored = self.store.query(query.id)
                if stored and stored.responses == query.responses:
                    self.store.answer(query.id, self._judge.kind, self._judge.name, best)

        self._ranks.on_main(write)

    def counts(self) -> Counts:
        return self._ranks.on_main(self.store.counts)

    def answers(self) -> list[Answer]:
        return self._ranks.on_main(self.store.answers)

    def work(self, stop: Stop) -> None:
        """Has a classifier or a function answer all open queries. Does nothing for people."""
        is_program = self._judge.kind != "person"
        while is_program and not stop() and self._ranks.on_main(self._answer_some):
            pass

    def wait(self, first: Counts, missing: Callable[[Counts], int], stop: Stop) -> None:
        """Waits until no answers are `missing`, or more queries are skipped than in `first`.

        A skipped query may have to be replaced by a new one.
        """
        if missing(counts := self.counts()) <= 0:
            return
        self._ranks.say(
            f"\nWaiting for labels ({missing(counts)} to go): rlhf-ext label {self._folder}"
        )
        self.announce("waiting")
        while missing(counts) > 0 and counts.skipped <= first.skipped and not stop():
            time.sleep(_POLL_SECONDS)
            counts = self.counts()
        self.announce("working")

    def finish_all(self, answers: int) -> int:
        """Gets that many answers to every query. Returns the signal that stopped it, or 0."""
        self._ranks.on_main(lambda: self.store.want(answers))
        if self._judge.kind == "person" and answers > 1:
            self._ranks.say(
                f"This takes {answers} people. With fewer, resume with lower --answers."
            )
        with stop_requests(self._ranks) as stop:
            self.work(stop)
            while not stop() and (counts := self.counts()).waiting:
                self.wait(counts, lambda now: now.waiting, stop)
            return stop()

    def _answer_some(self) -> int:
        """Answers a batch of open queries, and returns how many there were.

        Each answer is stored before the next is asked for, as it may have been paid for.
        """
        judge, unfinished = self._judge, self.store.unfinished(_AT_ONCE)
        for query, turn, best in judge.answers(unfinished):
            self.store.answer(query.id, judge.kind, judge.name, best, turn)
        return len(unfinished)
