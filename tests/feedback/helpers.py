import json
import random
from dataclasses import replace
from pathlib import Path

from rlhf_ext._data import text_of
from rlhf_ext.feedback._labels import Query, Store
from tests.train import toys

asked = []


def pick(prompt, responses):
    """A labeler who likes what `toys.goodness` does."""
    asked.append((prompt, responses))
    scores = toys.goodness([prompt] * len(responses), responses)
    return scores.index(max(scores))


def as_text(label):
    """The label with its prompt and its responses as plain text."""
    responses = tuple(map(text_of, label.responses))
    return replace(label, prompt=text_of(label.prompt), responses=responses)


def preferences(count, size=4):
    """Rows of our export's form, each with one response that is better than the rest."""
    chance, rows = random.Random(0), []
    while len(rows) < count:
        prompt, *responses = (
            " " + " ".join(chance.choices(toys.WORDS[2:], k=3)) for _ in range(size + 1)
        )
        scores = toys.goodness([], responses)
        if scores.count(max(scores)) == 1:
            rows.append(
                {
                    "prompt": prompt.strip(),
                    "responses": responses,
                    "best": scores.index(max(scores)),
                }
            )
    return rows


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def summary_of(out):
    return json.loads((Path(out) / "summary.json").read_text())


def store_of(folder, count, wanted=1):
    store = Store(folder, create=True)
    sources = ("policy", "policy", "reference", "reference")
    store.add(
        [
            Query(i, f"prompt {i}", tuple(f"{i}{x}" for x in "abcd"), sources, wanted)
            for i in range(count)
        ]
    )
    return store
