"""Queries and their answers, in SQLite. Training and the labelling page share one file."""

import functools
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rlhf_ext._errors import UserValueError
from rlhf_ext.feedback._labels import _database
from rlhf_ext.feedback._labels._comparisons import Label

STORE_FILE = "labels.db"
_LEASE_SECONDS = 120
_QUERY = "queries.id, prompt, responses, sources, wanted"
_UNFINISHED = "queries INDEXED BY unfinished WHERE labels < wanted"
_MINE = "kind = 'person' AND labeler = :who"
_LAST_ANSWER = "(SELECT coalesce(max(id), 0) FROM answers)"


@dataclass(frozen=True)
class Query:
    """A prompt with responses to choose from, their sources, and the number of answers wanted."""

    id: int
    prompt: str
    responses: tuple[str, ...]
    sources: tuple[str, ...]
    wanted: int = 1


@dataclass(frozen=True)
class Answer:
    """One labeler's choice of the best response to a query."""

    query: Query
    kind: str
    labeler: str
    best: int
    instructions: str | None = None

    def label(self) -> Label:
        return Label(self.query.prompt, self.query.responses, self.best, self.kind)


@dataclass(frozen=True)
class Counts:
    """How many queries are in each state."""

    made: int
    answered: int  # At least once.
    skipped: int  # And not answered.
    waiting: int  # With fewer answers and skips than are wanted.

    @property
    def asked(self) -> int:
        """The number of queries made, less those that were skipped.

        A skipped one may never be answered, so another is asked in its place.
        """
        return self.made - self.skipped


class Mark(NamedTuple):
    """The labels and the reward model of one training step: the last answer's id, and a round."""

    answer: int
    round: int
    # The step at which that model was trained, and the last answer that it was trained on.
    round_step: int
    round_answer: int


def _query(row: Sequence[Any]) -> Query:
    return Query(row[0], row[1], tuple(json.loads(row[2])), tuple(json.loads(row[3])), row[4])


class Store:
    """The SQLite database of a run's queries and answers.

    Each method is one transaction, on the disk when it returns. Threads may share a store.
    """

    def __init__(self, folder: Path, create: bool = False, upgrade: bool = True) -> None:
        """Opens the store in `folder`.

        Without `upgrade` an older file stays as it is, and only `answers` and `facts` work.
        """
        self.path = folder / STORE_FILE
        self._open = functools.partial(_database.transaction, self.path)
        if create:
            _database.check_locks(folder)
        self._version = _database.version_of(self.path)
        if not create and not self._version:
            raise UserValueError(
                f"{folder} has no {STORE_FILE}, or an empty one: first start a run there with "
                "--labeler people, and give it time to load its model"
            )
        if upgrade and self._version < _database.NEWEST:
            _database.upgrade(self.path)
            self._version = _database.NEWEST

    def facts(self) -> dict[str, Any]:
        """What `note` has recorded, and under "instructions" the latest of those."""
        if self._version == 1:
            return {}
        with self._open() as db:
            texts = db.execute("SELECT 'instructions', text FROM instructions ORDER BY rowid")
            return dict([*db.execute("SELECT * FROM facts"), *texts])

    def note(self, **facts: str | int) -> None:
        """Records facts about the run, for the page and for resuming."""
        with self._open(write=True) as db:
            db.executemany("REPLACE INTO facts VALUES (?, ?)", facts.items())

    def instruct(self, text: str) -> None:
        """Sets what to judge by. Earlier answers keep the instructions that they had."""
        with self._open(write=True) as db:
            db.execute(f"INSERT INTO instructions VALUES (?, {_LAST_ANSWER})", (text,))

    def mark(self, step: int, round: int) -> Mark:
        """The mark that was kept for `step`, or else a new one, of all answers and `round`."""
        with self._open() as db:
            then = db.execute("SELECT answer, round FROM steps WHERE step = ?", (step,)).fetchone()
            answer, round = then or (*db.execute(f"SELECT {_LAST_ANSWER}").fetchone(), round)
            find = "SELECT step, answer FROM steps WHERE round = ? ORDER BY step LIMIT 1"
            return Mark(answer, round, *db.execute(find, (round,)).fetchone() or (step, answer))

    def keep(self, step: int, mark: Mark) -> None:
        """Stores a step's mark, so that a resumed run can repeat the step."""
        with self._open(write=True) as db:
            db.execute("REPLACE INTO steps VALUES (?, ?, ?)", (step, mark.answer, mark.round))

    def steps_marked(self) -> int:
        """The number of steps up to the last that has a mark."""
        with self._open() as db:
            return db.execute("SELECT coalesce(max(step) + 1, 0) FROM steps").fetchone()[0]

    def add(self, queries: Sequence[Query]) -> None:
        rows = [
            (q.id, q.prompt, json.dumps(q.responses), json.dumps(q.sources), q.wanted)
            for q in queries
        ]
        with self._open(write=True) as db:
            db.executemany("INSERT INTO queries VALUES (?, ?, ?, ?, ?, 0, 0)", rows)

    def want(self, answers: int) -> None:
        """Sets the number of answers that every query needs."""
        with self._open(write=True) as db:
            db.execute("UPDATE queries SET wanted = ?", (answers,))
            db.execute("UPDATE people SET passed = 0")

    def query(self, id: int) -> Query | None:
        with self._open() as db:
            row = db.execute(f"SELECT {_QUERY} FROM queries WHERE id = ?", (id,)).fetchone()
        return _query(row) if row else None

    def unfinished(self, most: int) -> list[tuple[Query, int]]:
        """Returns up to `most` queries that need more answers, each with the number it has."""
        find = f"SELECT {_QUERY}, labels FROM {_UNFINISHED} ORDER BY id LIMIT ?"
        with self._open() as db:
            return [(_query(row), row[-1]) for row in db.execute(find, (most,))]

    def answer(self, query: int, kind: str, labeler: str, best: int | None, turn: int = 0) -> bool:
        """Records an answer, or a skip if `best` is None. Sent twice, it counts once.

        Returns False if the labeler has already given a different answer, which then stands.
        """
        key = query, kind, labeler, turn
        with self._open(write=True) as db:
            db.execute(
                "INSERT INTO answers (query, kind, labeler, turn, best) VALUES (?, ?, ?, ?, ?) "
                "ON CONFLICT DO NOTHING",
                (*key, best),
            )
            db.execute("DELETE FROM leases WHERE labeler = ? AND query = ?", (labeler, query))
            stored = "SELECT best FROM answers WHERE (query, kind, labeler, turn) = (?, ?, ?, ?)"
            return db.execute(stored, key).fetchone()[0] == best

    def undo(self, query: int, who: str) -> None:
        """Takes back a person's answer or skip, and makes that query their next."""
        values = {"query": query, "who": who, "until": time.time() + _LEASE_SECONDS}
        with self._open(write=True) as db:
            if db.execute(f"DELETE FROM answers WHERE query = :query AND {_MINE}", values).rowcount:
                db.execute("REPLACE INTO leases VALUES (:who, :query, :until)", values)

    def next_for(self, who: str) -> Query | None:
        """Returns the next query for the person `who`, or None if there is none.

        It is kept from others for a while, so that two people do not answer it by accident.
        """
        values: dict[str, Any] = {
            "who": who,
            "now": time.time(),
            "until": time.time() + _LEASE_SECONDS,
        }
        needed = f"""
            SELECT {_QUERY} FROM {_UNFINISHED}
            AND id >= coalesce((SELECT passed FROM people WHERE labeler = :who), 0)
            AND NOT EXISTS (SELECT 1 FROM answers WHERE query = queries.id AND {_MINE})"""
        free = f"""{needed} AND wanted > labels + (
            SELECT count(*) FROM leases
            WHERE query = queries.id AND labeler != :who AND until > :now
        )"""
        held = "AND id = (SELECT query FROM leases WHERE labeler = :who)"
        passing = f"""
            INSERT INTO people VALUES (:who, 0, coalesce(
                (SELECT id FROM ({needed} ORDER BY id LIMIT 1)), (SELECT max(id) FROM queries), 0
            )) ON CONFLICT (labeler) DO UPDATE SET passed = excluded.passed"""
        with self._open(write=True) as db:
            db.execute(passing, values)
            row = db.execute(f"{free} {held}", values).fetchone()
            row = row or db.execute(f"{free} ORDER BY id LIMIT 1", values).fetchone()
            if row:
                db.execute(
                    "REPLACE INTO leases VALUES (:who, :id, :until)", values | {"id": row[0]}
                )
        return _query(row) if row else None

    def release(self, who: str) -> None:
        """Frees the query that a person has open."""
        with self._open(write=True) as db:
            db.execute("DELETE FROM leases WHERE labeler = ?", (who,))

    def progress_of(self, who: str) -> tuple[int, int | None, int | None]:
        """How many labels a person has given, and the query and the pick of their last answer."""
        last = f"SELECT query, best FROM answers WHERE {_MINE} ORDER BY id DESC LIMIT 1"
        with self._open() as db:
            mine = db.execute("SELECT labels FROM people WHERE labeler = ?", (who,)).fetchone()
            query, best = db.execute(last, {"who": who}).fetchone() or (None, None)
        return mine[0] if mine else 0, query, best

    def counts(self) -> Counts:
        with self._open() as db:
            return Counts(*map(int, db.execute("SELECT * FROM totals").fetchone()))

    def answers(self, up_to: int = 2**63 - 1) -> list[Answer]:
        """Returns all answers but skips, up to that id, in the order of their queries."""
        told = "(SELECT text FROM instructions WHERE since < answers.id ORDER BY rowid DESC)"
        find = f"""SELECT {_QUERY}, kind, labeler, best, {told if self._version > 1 else "NULL"}
            FROM answers JOIN queries ON query = queries.id
            WHERE best IS NOT NULL AND answers.id <= ? ORDER BY query, answers.id"""
        with self._open() as db:
            rows = db.execute(find, (up_to,)).fetchall()
        return [Answer(_query(row), *row[5:]) for row in rows]
