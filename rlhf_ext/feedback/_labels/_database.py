"""The SQLite file of a run's labels: its tables, their upgrades, and its transactions."""

import contextlib
import fcntl
import sqlite3
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from rlhf_ext._data import check_version
from rlhf_ext._errors import UserValueError
from rlhf_ext.feedback._labels._comparisons import KINDS

_QUERIES = """(
    id INTEGER PRIMARY KEY,
    prompt TEXT NOT NULL,
    responses TEXT NOT NULL,  -- JSON.
    sources TEXT NOT NULL,  -- JSON: for each response, "policy" or "reference".
    wanted INTEGER NOT NULL  -- Answers.
)"""


def person_of(name: str) -> str:
    """What tells people apart: "Ann" and "ann" are one."""
    return unicodedata.normalize("NFKC", name).casefold()


# The statements that make each version of the format from the one before.
_VERSIONS = (
    (
        f"CREATE TABLE queries {_QUERIES}",
        f"""CREATE TABLE answers (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            query INTEGER NOT NULL REFERENCES queries,
            kind TEXT NOT NULL CHECK (kind IN {KINDS}),
            labeler TEXT NOT NULL,
            turn INTEGER NOT NULL CHECK (turn = 0 OR kind != 'person'),  -- A model may repeat.
            best INTEGER,  -- NULL is a skip.
            UNIQUE (query, kind, labeler, turn)
        )""",
        """CREATE TABLE leases (
            labeler TEXT PRIMARY KEY, query INTEGER NOT NULL, until REAL NOT NULL
        )""",
    ),
    (
        "CREATE TABLE facts (name TEXT PRIMARY KEY, value)",
        # Each text holds for the answers whose id is above `since`.
        "CREATE TABLE instructions (text TEXT NOT NULL, since INTEGER NOT NULL)",
        # The last answer and the reward model that each step of training had.
        "CREATE TABLE steps (step INTEGER PRIMARY KEY, answer INTEGER, round INTEGER)",
    ),
    (
        # An event is an answer, or takes one back. Ids go on from those of the answers.
        f"""CREATE TABLE events (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            query INTEGER NOT NULL REFERENCES queries,
            kind TEXT NOT NULL CHECK (kind IN {KINDS}),
            labeler TEXT NOT NULL,
            turn INTEGER NOT NULL,
            best INTEGER,
            person TEXT,  -- A person's name, as `person_of` gives it.
            instructions INTEGER,  -- The rowid of those that were shown.
            key TEXT UNIQUE,  -- The page's, by which a pick that is sent again counts once.
            takes_back INTEGER UNIQUE REFERENCES events
        )""",
        """INSERT INTO sqlite_sequence
            SELECT 'events', seq FROM sqlite_sequence WHERE name = 'answers'""",
        """INSERT INTO events SELECT *, CASE kind WHEN 'person' THEN person_of(labeler) END,
            (SELECT max(rowid) FROM instructions WHERE since < answers.id), NULL, NULL
            FROM answers""",
        "DROP TABLE answers",
        # Those that stand. The + keeps SQLite from an index in which nearly all would match.
        """CREATE VIEW answers AS SELECT * FROM events AS given WHERE +takes_back IS NULL
            AND NOT EXISTS (SELECT 1 FROM events WHERE takes_back = given.id)""",
        # JSON: the `messages` and `chat_template_kwargs` of a prompt that is more than a text.
        "CREATE TABLE conversations (query INTEGER PRIMARY KEY REFERENCES queries, fields TEXT)",
        "CREATE INDEX by_query ON events (query)",
        *(
            f"""CREATE TRIGGER no_{change}_in_{table} BEFORE {change} ON {table} BEGIN
                SELECT raise(ABORT, '{table} are only ever added');
            END"""
            for table in ("events", "steps", "instructions")
            for change in ("update", "delete")
        ),
        "DELETE FROM leases",
    ),
    (
        # Files of versions 2 and 3 also have counters, in these tables and in `queries`.
        *(f"DROP TRIGGER IF EXISTS {name}" for name in ("before_event", "after_event")),
        f"CREATE TABLE bare_queries {_QUERIES}",
        "INSERT INTO bare_queries SELECT id, prompt, responses, sources, wanted FROM queries",
        *(f"DROP TABLE IF EXISTS {name}" for name in ("queries", "people", "totals", "needs")),
        "ALTER TABLE bare_queries RENAME TO queries",
        # Counting reads these, and not the tables.
        "DROP INDEX by_query",
        "CREATE INDEX by_query ON events (query, person, best, takes_back)",
        "CREATE INDEX by_person ON events (person, best)",
        "CREATE INDEX picks ON events (query, best) WHERE best IS NOT NULL",
        "CREATE INDEX undos ON events (query, takes_back) WHERE takes_back IS NOT NULL",
        "CREATE INDEX wants ON queries (id, wanted)",
    ),
)
NEWEST = len(_VERSIONS)


@contextlib.contextmanager
def transaction(path: Path, write: bool = False) -> Iterator[sqlite3.Connection]:
    """A connection whose changes are on the disk when the block ends."""
    try:
        with contextlib.closing(sqlite3.connect(path, 60, isolation_level=None)) as db:
            db.execute("PRAGMA synchronous = EXTRA")  # FULL may lose a commit to a power cut.
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield db
            db.commit()
    except sqlite3.DatabaseError as error:
        raise OSError(f"could not use {path}: {error}") from error


def version_of(path: Path) -> int:
    """The file's version, or 0 if there is no file or it is empty."""
    if not path.is_file():
        return 0
    with transaction(path) as db:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version or db.execute("SELECT 1 FROM sqlite_master").fetchone():
            check_version(path, version, NEWEST)
    return version


def upgrade(path: Path) -> None:
    """Makes the file, or brings it to the newest version, in one transaction."""
    with transaction(path, write=True) as db:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        db.create_function("person_of", 1, person_of)
        for statements in _VERSIONS[version:]:
            for statement in statements:
                db.execute(statement)
        db.execute(f"PRAGMA user_version = {NEWEST}")


def check_whole(path: Path) -> None:
    """Raises if the file's structure is damaged."""
    with transaction(path) as db:
        if (found := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise UserValueError(f"{path} is damaged: {' '.join(found.split())}")


def check_locks(folder: Path) -> None:
    """Raises if the folder has no locks, which SQLite would report as a "disk I/O error"."""
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            raise UserValueError(
                f"{folder} is on a file system without locks ({error.strerror}), which the "
                "labels' database needs: choose an --out on a local disk"
            ) from error
