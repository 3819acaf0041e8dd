"""The time that the labelling page's server takes for a click, in a store of many labels."""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

from rlhf_ext.feedback._labels import Query, Store, _database
from rlhf_ext.feedback._page._server import create_app

AHEAD, CLICKS = 1000, 50


def filled(folder: Path, labels: int, answers: int) -> Store:
    """A store as a run with the usual share of repeats leaves it. 1% are skipped, and 1% undone."""
    chance, store, rows = random.Random(0), Store(folder, create=True), list[tuple[object, ...]]()
    wanted: list[int] = []
    while len(rows) < labels:
        wanted.append(5 if answers == 1 and chance.random() < 0.05 else answers)
        for person in chance.sample("abcde", wanted[-1]):
            rows.append((len(wanted) - 1, person, None if chance.random() < 0.01 else 0))
    texts = "word " * 60, ("word " * 25,) * 4, ("policy",) * 4
    store.add([Query(id, *texts, n) for id, n in enumerate(wanted + [answers] * AHEAD)])
    with _database.transaction(store.path, write=True) as db:
        columns = "events (query, kind, labeler, turn, person"
        db.executemany(f"INSERT INTO {columns}, best) VALUES (?1, 'person', ?2, 0, ?2, ?3)", rows)
        undone = "SELECT query, kind, labeler, turn, person, id FROM events WHERE id % 100 = 0"
        db.execute(f"INSERT INTO {columns}, takes_back) {undone}")
    return store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, default=100_000)
    parser.add_argument("--answers", type=int, default=1, choices=range(1, 6))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        client = create_app(filled(Path(folder), args.labels, args.answers), "t").test_client()
        client.get("/?token=t")
        state, seconds = client.post("/api/next", json={"labeler": "a"}).get_json(), []
        for _ in range(CLICKS):
            pick = {"labeler": "a", "query": state["query"]["id"], "choice": 0}
            start = time.perf_counter()
            state = client.post("/api/label", json=pick).get_json()
            seconds.append(time.perf_counter() - start)
    milliseconds = {f.__name__: round(1e3 * f(seconds), 1) for f in (statistics.median, max)}
    print(json.dumps({"labels": state["given"], **milliseconds}))


if __name__ == "__main__":
    main()
