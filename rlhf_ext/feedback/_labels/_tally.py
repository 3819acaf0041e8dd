"""The one query that counts a store's labels and queries, from its events."""

import sqlite3
import time
from dataclasses import dataclass

# A query that has as many labels as it wants is finished, unless an answer was taken back. Nearly
# all are so, and a merge of two indexes sets them aside. Only the others are tallied.
_TALLY = """
WITH others (id, wanted) AS (
    SELECT id, wanted FROM queries INDEXED BY wants
    EXCEPT SELECT query, count(*) FROM events INDEXED BY picks WHERE best IS NOT NULL GROUP BY query
    UNION SELECT query, (SELECT wanted FROM queries INDEXED BY wants WHERE id = query)
        FROM events INDEXED BY undos WHERE takes_back IS NOT NULL
    ORDER BY 1, 2
), tally AS (
    SELECT others.id, wanted, count(best) AS labels, count(given.id) AS seen,
        total(person = :who) AS own
    FROM others LEFT JOIN events AS given INDEXED BY by_query
        ON query = others.id AND +takes_back IS NULL
        AND given.id NOT IN (SELECT takes_back FROM events WHERE takes_back IS NOT NULL)
    GROUP BY others.id
)"""
_COUNTS = f"""{_TALLY}, undone AS (
    SELECT person FROM events
    WHERE id IN (SELECT takes_back FROM events WHERE takes_back IS NOT NULL) AND best IS NOT NULL
), reserved AS (
    SELECT query FROM leases WHERE labeler != :who AND until > :now
)
SELECT
    (SELECT count(*) FROM queries) AS made,
    count(*) FILTER (WHERE labels = 0) AS unanswered,
    count(*) FILTER (WHERE labels = 0 AND seen > 0) AS skipped,
    count(*) FILTER (WHERE seen < wanted) AS waiting,
    total(max(wanted - seen, 0)) AS missing,
    (SELECT count(*) FROM events INDEXED BY picks WHERE best IS NOT NULL)
        - (SELECT count(*) FROM undone) AS labels,
    (SELECT count(*) FROM events INDEXED BY by_person WHERE person = :who AND best IS NOT NULL)
        - (SELECT count(*) FROM undone WHERE person = :who) AS own_labels,
    count(*) FILTER (WHERE seen < wanted AND NOT own) AS open,
    coalesce(
        -- The one that they have open. One that they took back is theirs even if it is finished.
        min(id) FILTER (WHERE id = (SELECT query FROM leases WHERE labeler = :who) AND NOT own AND (
            seen + (SELECT count(*) FROM reserved WHERE query = tally.id) < wanted
            OR EXISTS (SELECT 1 FROM events WHERE query = tally.id AND +person = :who)
        )),
        min(id) FILTER (WHERE seen < wanted AND NOT own
            AND seen + (SELECT count(*) FROM reserved WHERE query = tally.id) < wanted)
    ) AS next
FROM tally"""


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

        Another query is asked in the place of a skipped one.
        """
        return self.made - self.skipped


@dataclass(frozen=True)
class Progress:
    """How far all labelers are, and how far one person is."""

    counts: Counts
    labels: int  # All that stand, which is what an export has.
    missing: int  # The answers that the queries made so far still want.
    own_labels: int
    open: int  # The queries that want an answer, and have none of this person's.
    next: int | None  # The id of the one to show them, unless others have all those open.


def progress(db: sqlite3.Connection, person: str = "") -> Progress:
    """Counts in one query."""
    row = db.execute(_COUNTS, {"who": person, "now": time.time()}).fetchone()
    made, unanswered, skipped, waiting, missing, labels, own_labels, open, next = row
    counts = Counts(made, made - unanswered, skipped, waiting)
    return Progress(counts, labels, int(missing), own_labels, open, next)


def waiting(db: sqlite3.Connection, most: int) -> list[tuple[int, int]]:
    """The first queries that want more answers: each one's id, and its answers and skips so far."""
    find = f"{_TALLY} SELECT id, seen FROM tally WHERE seen < wanted ORDER BY id LIMIT :most"
    return db.execute(find, {"who": "", "most": most}).fetchall()
