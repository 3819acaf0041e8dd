"""Queries and their answers, in SQLite. Training and the labelling page share one file."""

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf_ext._data import check_version
from rlhf_ext._errors import UserValueError
from rlhf_ext.feedback._labels._comparisons import KINDS, Label

STORE_FILE = "labels.db"
_FORMAT_VERSION = 1
_LEASE_SECONDS = 120
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS queries (
    id INTEGER PRIMARY KEY,
    prompt TEXT NOT NULL,
    responses TEXT NOT NULL,  -- JSON.
    sources TEXT NOT NULL,  -- JSON: for each response, "policy" or "reference".
    wanted INTEGER NOT NULL  -- Answers.
);
CREATE TABLE IF NOT EXISTS answers (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    query INTEGER NOT NULL REFERENCES queries,
    kind TEXT NOT NULL CHECK (kind IN {KINDS}),
    labeler TEXT NOT NULL,
    turn INTEGER NOT NULL CHECK (turn = 0 OR kind != 'person'),  -- A model may answer again.
    best INTEGER,  -- NULL is a skip.
    UNIQUE (query, kind, labeler, turn)
);
CREATE TABLE IF NOT EXISTS leases (
    labeler TEXT PRIMARY KEY,
    query INTEGER NOT NULL,
    until REAL NOT NULL
);
PRAGMA user_version = {_FORMAT_VERSION};
COMMIT;
"""
_ANSWERED = "(SELECT count(best) FROM answers WHERE query = queries.id)"
_MINE = "kind = 'person' AND labeler = :who"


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


def _query(row: Sequence[Any]) -> Query:
    return Query(row[0], row[1], tuple(json.loads(row[2])), tuple(json.loads(row[3])), row[4])


class Store:
    """The SQLite database of a run's queries and answers.

    Each method is one transaction, on the disk when it returns. Threads may share a store.
    """

    def __init__(self, folder: Path, create: bool = False) -> None:
        self.path = folder / STORE_FILE
        if not create and not self.path.is_file():
            raise UserValueError(
                f"{folder} has no {STORE_FILE}: first start a run there with --labeler people, "
                "and give it time to load its model"
            )
        with self._open() as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version == 0 and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                db.executescript(_SCHEMA)
            else:
                check_version(self.path, version, _FORMAT_VERSION)

    @contextlib.contextmanager
    def _open(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self.path, 60, isolation_level=None)) as db:
                # FULL may lose the last commit to a power cut.
                db.execute("PRAGMA synchronous = EXTRA")
                if write:
                    db.execute("BEGIN IMMEDIATE")
                yield db
                db.commit()
        except sqlite3.DatabaseError as error:
            raise OSError(f"could not use {self.path}: {error}") from error

    def add(self, queries: Sequence[Query]) -> None:
        rows = [
            (q.id, q.prompt, json.dumps(q.responses), json.dumps(q.sources), q.wanted)
            for q in queries
        ]
        with self._open(write=True) as db:
            db.executemany("INSERT INTO queries VALUES (?, ?, ?, ?, ?)", rows)

    def want(self, answers: int) -> None:
        """Sets the number of answers that every query needs."""
        with self._open(write=True) as db:
            db.execute("UPDATE queries SET wanted = ?", (answers,))

    def query(self, id: int) -> Query | None:
        with self._open() as db:
            row = db.execute("SELECT * FROM queries WHERE id = ?", (id,)).fetchone()
        return _query(row) if row else None

    def unfinished(self, most: int) -> list[tuple[Query, int]]:
        """Returns up to `most` queries that need more answers, each with the number it has."""
        find = f"SELECT *, {_ANSWERED} AS n FROM queries WHERE n < wanted ORDER BY id LIMIT ?"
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
        free = f"""
            SELECT * FROM queries
            WHERE NOT EXISTS (SELECT 1 FROM answers WHERE query = queries.id AND {_MINE})
            AND wanted > {_ANSWERED} + (
                SELECT count(*) FROM leases
                WHERE query = queries.id AND labeler != :who AND until > :now
            )"""
        held = "AND id = (SELECT query FROM leases WHERE labeler = :who)"
        with self._open(write=True) as db:
            row = db.execute(f"{free} {held}", values).fetchone()
            row = row or db.execute(f"{free} ORDER BY id LIMIT 1", values).fetchone()
            if row:
                db.execute(
                    "REPLACE INTO leases VALUES (:who, :id, :until)", values | {"id": row[0]}
                )
        return _query(row) if row else None

    def progress_of(self, who: str) -> tuple[int, int | None]:
        """How many labels a person has given, and the query of their last answer or skip."""
        last = f"SELECT query FROM answers WHERE {_MINE} ORDER BY id DESC LIMIT 1"
        with self._open() as db:
            return db.execute(
                f"SELECT count(best), ({last}) FROM answers WHERE {_MINE}", {"who": who}
            ).fetchone()

    def counts(self) -> Counts:
        with self._open() as db:
            row = db.execute("""
                SELECT count(*), total(labels > 0), total(labels = 0 AND seen > 0),
                    total(seen < wanted)
                FROM (
                    SELECT wanted, count(best) AS labels, count(answers.id) AS seen
                    FROM queries LEFT JOIN answers ON query = queries.id GROUP BY queries.id
                )""").fetchone()
        return Counts(*map(int, row))

    def answers(self) -> list[Answer]:
        """Returns all answers but skips, in the order of their queries."""
        with self._open() as db:
            rows = db.execute(
                "SELECT queries.*, kind, labeler, best FROM answers "
                "JOIN queries ON query = queries.id "
                "WHERE best IS NOT NULL ORDER BY query, answers.id"
            ).fetchall()
        return [Answer(_query(row), *row[5:]) for row in rows]
