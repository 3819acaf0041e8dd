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

_RECOUNT = """UPDATE queries SET (labels, seen) = (
    SELECT count(best), count(*) FROM answers WHERE query = queries.id
)"""


def _tallying(event: str, row: str, sign: str) -> str:
    """A trigger that keeps the counts, so that a click takes no longer as labels pile up."""
    return f"""CREATE TRIGGER after_{event} AFTER {event} ON answers BEGIN
        {_RECOUNT} WHERE id = {row}.query;
        INSERT INTO people SELECT {row}.labeler, {sign}1, 0
        WHERE {row}.kind = 'person' AND {row}.best IS NOT NULL
        ON CONFLICT (labeler) DO UPDATE SET labels = labels {sign} 1;
    END"""


def _totalling(row: str, sign: str) -> str:
    """A statement that adds a query to the totals, or subtracts it."""
    return f"""UPDATE totals SET made = made {sign} 1,
        answered = answered {sign} ({row}.labels > 0),
        skipped = skipped {sign} ({row}.labels = 0 AND {row}.seen > 0),
        waiting = waiting {sign} ({row}.seen < {row}.wanted);"""


def _needing(row: str, sign: str) -> str:
    """Likewise, for the queries that need labels, and the needed labels that were given."""
    return f"""UPDATE needs SET open = open {sign} ({row}.labels < {row}.wanted),
        given = given {sign} min({row}.labels, {row}.wanted);"""


def _opening(sign: str) -> str:
    """Likewise, for each person who has answered an event's query, if that is unfinished."""
    return f"""UPDATE people SET open = open {sign} 1
        WHERE person IN (SELECT person FROM answers WHERE query = new.query)
        AND (SELECT labels < wanted FROM queries WHERE id = new.query);"""


RECOUNT_OPEN = """UPDATE people SET passed = 0, open = (
    SELECT count(DISTINCT query) FROM answers JOIN queries ON query = queries.id
    WHERE person = people.person AND queries.labels < wanted
)"""


def person_of(name: str) -> str:
    """What tells people apart: "Ann" and "ann" are one."""
    return unicodedata.normalize("NFKC", name).casefold()


# The statements that make each version of the format from the one before.
_VERSIONS = (
    (
        """CREATE TABLE queries (
            id INTEGER PRIMARY KEY,
            prompt TEXT NOT NULL,
            responses TEXT NOT NULL,  -- JSON.
            sources TEXT NOT NULL,  -- JSON: for each response, "policy" or "reference".
            wanted INTEGER NOT NULL  -- Answers.
        )""",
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
        # No query below `passed` needs that person.
        "CREATE TABLE people (labeler TEXT PRIMARY KEY, labels INTEGER, passed INTEGER)",
        """INSERT INTO people
            SELECT labeler, count(best), 0 FROM answers WHERE kind = 'person' GROUP BY labeler""",
        "ALTER TABLE queries ADD labels INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE queries ADD seen INTEGER NOT NULL DEFAULT 0",  # Labels and skips.
        _RECOUNT,
        _tallying("insert", "new", "+"),
        _tallying("delete", "old", "-"),
        """CREATE TRIGGER reopening AFTER DELETE ON answers BEGIN
            UPDATE people SET passed = min(passed, old.query);
        END""",
        """CREATE TABLE totals AS SELECT count(*) AS made, total(labels > 0) AS answered,
            total(labels = 0 AND seen > 0) AS skipped, total(seen < wanted) AS waiting
            FROM queries""",
        f"CREATE TRIGGER new_query AFTER INSERT ON queries BEGIN {_totalling('new', '+')} END",
        f"""CREATE TRIGGER changed_query AFTER UPDATE ON queries BEGIN
            {_totalling("old", "-")} {_totalling("new", "+")}
        END""",
        "CREATE INDEX unfinished ON queries (id) WHERE labels < wanted",
        "CREATE INDEX by_labeler ON answers (labeler, kind)",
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
        # The rest can be worked out from the events. `open` counts answers to unfinished queries.
        "DELETE FROM leases",
        "DROP TABLE people",
        """CREATE TABLE people (person TEXT PRIMARY KEY, name TEXT, labels INTEGER DEFAULT 0,
            passed INTEGER DEFAULT 0, open INTEGER DEFAULT 0)""",
        """INSERT INTO people (person, name, labels) SELECT person, min(labeler), count(best)
            FROM answers WHERE person IS NOT NULL GROUP BY person""",
        RECOUNT_OPEN,
        """CREATE TABLE needs AS SELECT total(labels < wanted) AS open,
            total(min(labels, wanted)) AS given FROM queries""",
        f"CREATE TRIGGER new_need AFTER INSERT ON queries BEGIN {_needing('new', '+')} END",
        f"""CREATE TRIGGER changed_need AFTER UPDATE ON queries BEGIN
            {_needing("old", "-")} {_needing("new", "+")}
        END""",
        f"""CREATE TRIGGER before_event BEFORE INSERT ON events BEGIN {_opening("-")} END""",
        f"""CREATE TRIGGER after_event AFTER INSERT ON events BEGIN
            {_RECOUNT} WHERE id = new.query;
            {_opening("+")}
            UPDATE people SET labels = labels + (new.best IS NOT NULL)
                - (SELECT count(best) FROM events WHERE id = new.takes_back)
                WHERE person = new.person;
            UPDATE people SET passed = min(passed, new.query) WHERE new.takes_back IS NOT NULL;
        END""",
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
