"""Queries and their answers, in SQLite. Training and the labelling page share one file.

Answers are events that are only ever added, and taking one back is another. So the id of the last
event says exactly which labels a step of training saw.
"""

import functools
import json
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rlhf_ext._data import PromptLike, fields_of, options_of, turns_of
from rlhf_ext._errors import UserValueError
from rlhf_ext.feedback._labels import _database, _tally
from rlhf_ext.feedback._labels._comparisons import Label
from rlhf_ext.feedback._labels._database import person_of
from rlhf_ext.feedback._labels._tally import Counts, Progress

STORE_FILE = "labels.db"
_LEASE_SECONDS = 120
_QUERY = "queries.id, prompt, responses, sources, wanted"
_LAST_EVENT = "(SELECT coalesce(max(id), 0) FROM events)"


@dataclass(frozen=True)
class Query:
    """A prompt with responses to choose from, their sources, and the number of answers wanted."""

    id: int
    prompt: str
    responses: tuple[str, ...]
    sources: tuple[str, ...]
    wanted: int = 1
    # Only in a new query: the whole prompt, whose messages the store keeps for the export.
    whole: PromptLike = field(default="", compare=False)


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


class Mark(NamedTuple):
    """The labels and the reward model of one training step: the last event's id, and a round."""

    event: int
    round: int
    # The step at which that model was trained, and the last event that it saw.
    round_step: int
    round_event: int


def _query(row: Sequence[Any]) -> Query:
    return Query(row[0], row[1], tuple(json.loads(row[2])), tuple(json.loads(row[3])), row[4])


def _find(db: sqlite3.Connection, id: int | None) -> Query | None:
    row = db.execute(f"SELECT {_QUERY} FROM queries WHERE id = ?", (id,)).fetchone()
    return _query(row) if row else None


def _fact(db: sqlite3.Connection, name: str) -> Any:
    return db.execute("SELECT max(value) FROM facts WHERE name = ?", (name,)).fetchone()[0]


def _reserve(db: sqlite3.Connection, person: str, query: int) -> None:
    db.execute(
        "REPLACE INTO leases VALUES (?, ?, ?)", (person, query, time.time() + _LEASE_SECONDS)
    )


class Store:
    """The SQLite database of a run's queries and answers.

    Each method is one transaction, on the disk when it returns. Threads may share a store.
    """

    def __init__(self, folder: Path, create: bool = False, upgrade: bool = True) -> None:
        """Opens the store in `folder`.

        Without `upgrade` an older file stays as it is, and only what an export reads works.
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
        """What `note` has recorded, and the latest "instructions" with their "instructions_id"."""
        if self._version == 1:
            return {}
        with self._open() as db:
            latest = db.execute(
                "SELECT text, rowid FROM instructions ORDER BY rowid DESC"
            ).fetchone()
            told = zip(("instructions", "instructions_id"), latest or (), strict=False)
            return dict([*db.execute("SELECT * FROM facts"), *told])

    def note(self, **facts: str | int) -> None:
        """Records facts about the run, for the page and for resuming."""
        with self._open(write=True) as db:
            db.executemany("REPLACE INTO facts VALUES (?, ?)", facts.items())

    def instruct(self, text: str) -> None:
        """Sets what to judge by. Earlier answers keep the instructions that they had."""
        with self._open(write=True) as db:
            db.execute(f"INSERT INTO instructions VALUES (?, {_LAST_EVENT})", (text,))

    def mark(self, step: int, round: int, due: int) -> Mark | None:
        """The mark that was kept for `step`, or else a new one, of all events and `round`.

        Returns None if a new one would have fewer than `due` queries answered.
        """
        with self._open() as db:
            then = db.execute("SELECT answer, round FROM steps WHERE step = ?", (step,)).fetchone()
            if not then and _tally.progress(db).counts.answered < due:
                return None
            event, round = then or (*db.execute(f"SELECT {_LAST_EVENT}").fetchone(), round)
            find = "SELECT step, answer FROM steps WHERE round = ? ORDER BY step LIMIT 1"
            return Mark(event, round, *db.execute(find, (round,)).fetchone() or (step, event))

    def keep(self, step: int, mark: Mark, is_last_round: bool) -> bool:
        """Stores a step's mark, unless it has one, so that a resumed run can repeat the step.

        The labels that the last reward model reads can then no longer be taken back. If one of them
        has been since the mark was made, nothing is stored, and it returns False.
        """
        values = {"step": step, **mark._asdict()}
        is_new = "NOT EXISTS (SELECT 1 FROM steps WHERE round = :round)"
        undone = f"SELECT 1 FROM events WHERE id > :event AND takes_back <= :event AND {is_new}"
        with self._open(write=True) as db:
            if is_last_round and db.execute(undone, values).fetchone():
                return False
            db.execute("INSERT OR IGNORE INTO steps VALUES (:step, :event, :round)", values)
            if is_last_round:
                db.execute("REPLACE INTO facts VALUES ('last_read', :round_event)", values)
        return True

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
            db.executemany("INSERT INTO queries VALUES (?, ?, ?, ?, ?)", rows)
            for query in queries:
                turns, options = turns_of(query.whole), dict(options_of(query.whole))
                if turns[1:] or fields_of(query.whole):
                    fields = {"messages": turns, "chat_template_kwargs": options}
                    row = query.id, json.dumps(fields, default=str)
                    db.execute("INSERT INTO conversations VALUES (?, ?)", row)

    def conversations(self, query: int | None = None) -> dict[int, dict[str, Any]]:
        """The columns that give each query's whole prompt, where that is more than a text.

        With `query`, only those of that one.
        """
        find = "SELECT * FROM conversations" + ("" if query is None else " WHERE query = :query")
        with self._open() as db:
            rows = db.execute(find, {"query": query}) if self._version > 2 else ()
            return {id: json.loads(fields) for id, fields in rows}

    def want(self, answers: int) -> None:
        """Sets the number of answers that every query needs."""
        with self._open(write=True) as db:
            db.execute("UPDATE queries SET wanted = ?", (answers,))
            db.execute("REPLACE INTO facts VALUES ('answers', ?)", (answers,))

    def query(self, id: int) -> Query | None:
        with self._open() as db:
            return _find(db, id)

    def unfinished(self, most: int) -> list[tuple[Query, range]]:
        """Up to `most` queries that want more answers.

        Each comes with the turns under which a classifier or a function is to store those answers.
        """
        taken = "SELECT max(turn) + 1 FROM events WHERE query = ? AND +person IS NULL"
        found = []
        with self._open() as db:
            for id, seen in _tally.waiting(db, most):
                query, first = _find(db, id), db.execute(taken, (id,)).fetchone()[0] or 0
                assert query
                found.append((query, range(first, first + query.wanted - seen)))
        return found

    def answer(
        self,
        query: int,
        kind: str,
        labeler: str,
        best: int | None,
        turn: int = 0,
        *,
        instructions: int | None = None,
        key: str | None = None,
    ) -> int | None:
        """Records an answer, or a skip if `best` is None, and returns its event.

        Sent twice, it counts once. If another answer of the labeler's stands, it returns None.

        Args:
            instructions: the id of those that were shown, or 0 for none. By default, the latest.
            key: a name for this one pick, by which it is known even after it was taken back.
        """
        values = {"query": query, "kind": kind, "labeler": labeler, "best": best, "turn": turn}
        values |= {"instructions": instructions, "key": key, "person": None}
        same = "query = :query AND kind = :kind AND turn = :turn"
        same += " AND coalesce(person = :person, labeler = :labeler)"
        with self._open(write=True) as db:
            if kind == "person":
                values["person"] = person_of(labeler)
                # One person's labels all have the same spelling of their name.
                known = "SELECT labeler FROM events WHERE person = :person LIMIT 1"
                (values["labeler"],) = db.execute(known, values).fetchone() or (labeler,)
            db.execute("DELETE FROM leases WHERE labeler = :person AND query = :query", values)
            for table, which in (("events", "key = :key"), ("answers", same)):
                if found := db.execute(
                    f"SELECT id, best FROM {table} WHERE {which}", values
                ).fetchone():
                    return found[0] if found[1] == best else None
            add = """INSERT INTO events VALUES (NULL, :query, :kind, :labeler, :turn, :best,
                :person, coalesce(:instructions, (SELECT max(rowid) FROM instructions)), :key, NULL
            )"""
            return db.execute(add, values).lastrowid

    def undo(self, query: int, who: str, event: int | None = None, key: str | None = None) -> None:
        """Takes back a person's answer or skip, and makes that query their next, or raises.

        Args:
            event: only that very answer is taken back.
            key: a name for this one request, which then counts once however often it is sent.
        """
        values = {"query": query, "who": person_of(who), "event": event, "key": key}
        standing = "SELECT id, best FROM answers WHERE query = :query AND +person = :who"
        take_back = """INSERT INTO events (query, kind, labeler, turn, person, key, takes_back)
            SELECT query, kind, labeler, turn, person, :key, id FROM events WHERE id = :event"""
        with self._open(write=True) as db:
            if db.execute("SELECT 1 FROM events WHERE key = :key", values).fetchone():
                return
            found, best = db.execute(standing, values).fetchone() or (None, None)
            if found is None:
                raise UserValueError("That one was taken back already, perhaps in another tab.")
            if event not in (None, found):
                raise UserValueError("You have answered that one again since, and that stands.")
            if _fact(db, "state") == "done":
                raise UserValueError("The run is done, so a label can no longer be taken back.")
            if best is not None and found <= (_fact(db, "last_read") or 0):
                raise UserValueError(
                    "It is too late for this run: its last reward model has read that label."
                )
            db.execute(take_back, values | {"event": found})
            _reserve(db, person_of(who), query)

    def next_for(self, who: str) -> tuple[Query | None, Progress]:
        """The next query for the person `who`, or None if there is none, and their progress.

        It is kept from others for a while, so that two people do not answer it by accident.
        """
        with self._open(write=True) as db:
            progress = _tally.progress(db, person_of(who))
            if query := _find(db, progress.next):
                _reserve(db, person_of(who), query.id)
        return query, progress

    def release(self, who: str) -> None:
        """Frees the query that a person has open."""
        with self._open(write=True) as db:
            db.execute("DELETE FROM leases WHERE labeler = ?", (person_of(who),))

    def progress_of(self, who: str) -> Progress:
        with self._open() as db:
            return _tally.progress(db, person_of(who))

    def counts(self) -> Counts:
        return self.progress_of("").counts

    def answers(self, up_to: int = 2**63 - 1) -> list[Answer]:
        """The answers but skips that stood after that event, in the order of their queries."""
        table, stands = "answers", "given.id <= :last"
        told = [
            "NULL",
            "(SELECT text FROM instructions WHERE since < given.id ORDER BY rowid DESC)",
        ]
        if self._version > 2:
            table, told = "events", ["(SELECT text FROM instructions WHERE rowid = instructions)"]
            stands += """ AND NOT EXISTS (
                SELECT 1 FROM events WHERE takes_back = given.id AND id <= :last)"""
        find = f"""SELECT {_QUERY}, kind, labeler, best, {told[: self._version][-1]}
            FROM {table} AS given JOIN queries ON query = queries.id
            WHERE best IS NOT NULL AND {stands} ORDER BY query, given.id"""
        with self._open() as db:
            rows = db.execute(find, {"last": up_to}).fetchall()
        return [Answer(_query(row), *row[5:]) for row in rows]
