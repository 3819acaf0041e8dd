"""Who answers the queries: a classifier, a function, or people at the labelling page."""

import operator
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from rlhf_ext.feedback._reward_model import as_trained
from rlhf_ext.feedback._settings import Labeling
from rlhf_ext.feedback._store import Counts, Query, Store
from rlhf_ext.train._classifier import SENTIMENT, Classifier
from rlhf_ext.train._config import Computing
from rlhf_ext.train._ranks import Ranks
from rlhf_ext.train._rewards import imported, names_function, scores_of
from rlhf_ext.train._signals import Stop

_AT_ONCE = 16  # Queries. Between such batches the ranks meet, and a signal is heeded.
_POLL_SECONDS = 0.5


def shuffled_query(
    id: int, prompt: str, policy: Sequence[str], reference: Sequence[str], wanted: int, seed: int
) -> Query:
    """So that a labeler who favours a position favours neither model."""
    pairs = [(text, "policy") for text in policy] + [(text, "reference") for text in reference]
    random.Random(f"{seed} order {id}").shuffle(pairs)
    responses, sources = zip(*pairs, strict=True)
    return Query(id, prompt, responses, sources, wanted)


class Labeler:
    """Gets the queries in a folder's store answered. Only the first rank touches the store."""

    def __init__(self, settings: Labeling, computing: Computing, chat: bool, ranks: Ranks) -> None:
        self._ranks, self.name = ranks, str(settings.labeler)
        if self.name == "people":
            self.kind = "person"
        elif names_function(self.name):
            self.kind, self._function = "function", imported(self.name)
        else:
            self.kind, self.name = "mock", SENTIMENT if self.name == "mock" else self.name
            loaded = Classifier.named(
                self.name, ranks.device, computing, settings.labeler_label, chat
            )
            self._classifier = as_trained(loaded)

    def open(self, folder: Path) -> None:
        self._folder = folder
        self.store = self._ranks.on_main(lambda: Store(folder, create=True))

    def ask(self, queries: Sequence[Query]) -> None:
        self._ranks.on_main(lambda: self.store.add(queries))

    def counts(self) -> Counts:
        return self._ranks.on_main(self.store.counts)

    def work(self, stop: Stop) -> None:
        """A model answers all that is open. People take their own time."""
        while self.kind != "person" and not stop() and self._ranks.on_main(self._answer_some):
            pass

    def wait(self, first: Counts, missing: Callable[[Counts], int], stop: Stop) -> None:
        """Until none are `missing`, or a skip since `first` may call for another query."""
        counts = self.counts()
        if missing(counts) > 0 and self._ranks.is_main:
            print(
                f"\nWaiting for labels on {missing(counts)} queries: rlhf-ext label {self._folder}",
                flush=True,
            )
        while missing(counts) > 0 and counts.skipped <= first.skipped and not stop():
            time.sleep(_POLL_SECONDS)
            counts = self.counts()

    def _answer_some(self) -> int:
        """Each answer is stored before the next is asked for, as it may have been paid for."""
        unfinished = self.store.unfinished(_AT_ONCE)
        picks = (
            self._classified([q for q, _ in unfinished])
            if unfinished and self.kind == "mock"
            else {}
        )
        for query, answered in unfinished:
            for turn in range(answered, query.wanted):
                best = picks[query.id] if picks else self._ask_function(query)
                self.store.answer(query.id, self.kind, self.name, best, turn)
        return len(unfinished)

    def _classified(self, queries: Sequence[Query]) -> dict[int, int]:
        prompts = [query.prompt for query in queries for _ in query.responses]
        texts = [text for query in queries for text in query.responses]
        parts = scores_of(self._classifier, prompts, texts).split(
            [len(q.responses) for q in queries]
        )
        return {query.id: int(part.argmax()) for query, part in zip(queries, parts, strict=True)}

    def _ask_function(self, query: Query) -> int:
        given = self._function(query.prompt, list(query.responses))
        is_index = hasattr(given, "__index__") and not isinstance(given, bool)
        try:
            if is_index and operator.index(given) in range(len(query.responses)):
                return operator.index(given)
        except TypeError:  # A tensor of floats, or of several numbers.
            pass
        raise ValueError(
            f"{self.name} must return the index of the best response, from 0 to "
            f"{len(query.responses) - 1}, got {given!r:.60}"
        )
