"""Two people label for a run that is going. They skip, undo and come late."""

import json
import subprocess
import sys
import time

import pytest

from build_tools.graph import ROOT
from rlhf_ext.feedback._labels import Store, export, version_of
from tests.browser import SCREENS, chromium
from tests.feedback.people import Person, server
from tests.train import toys

# It stops before its second step until a file appears, so that the page can be tried meanwhile.
HELD = """
import pathlib, sys, time
from rlhf_ext._cli import main
from rlhf_ext.train import PPOTrainer

def update(self, rollout, usual=PPOTrainer.update):
    while self.step and not pathlib.Path(sys.argv[1]).exists():
        time.sleep(0.05)
    return usual(self, rollout)

PPOTrainer.update = update
sys.exit(main(sys.argv[2:]))
"""


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_the_counts_agree_with_the_export_at_each_moment(tmp_path):
    out, people = tmp_path / "run", []
    flags = [flag for flag in toys.flags(tmp_path) if not flag.startswith("--reward")]
    flags += [f"--out={out}", "--labeler=people", "--total-labels=8", "--initial-labels=8"]
    flags += ["--repeat-share=0", "--reward-normalization-samples=8", "--temperature=2"]

    def assert_counts(left):
        """Every page's counts, once it has polled, are those of an export."""
        for person in people:
            person.settle()
        (path := tmp_path / "labels.jsonl").unlink(missing_ok=True)
        export(out, path)
        names = [json.loads(line)["labeler"] for line in path.read_text().splitlines()]
        for person in people:
            own = f"{names.count(person.name)} labelled, {left} left"
            text = f": {own}. Everyone: {len(names)} of {len(names) + left}."
            person.wait_for(f"#counts:has-text('{text}')")

    command = [sys.executable, "-c", HELD, str(tmp_path / "go"), *flags]
    with subprocess.Popen(command, cwd=ROOT) as run, chromium() as browser:
        try:
            until(lambda: version_of(out / "labels.db") and Store(out).counts().made == 8)
            with server(out) as process:

                def come(name, screen):
                    people.append(Person(browser, process.address, name, **SCREENS[screen]))
                    return people[-1]

                ann = come("Ann", "desktop")
                assert_counts(8)
                ann.press("s")
                until(lambda: Store(out).counts().made == 9)
                assert_counts(8)
                ann.press("u")
                assert_counts(9)
                ann.press("1")
                bo = come("Bo", "phone")
                assert_counts(8)
                bo.press("s")  # The ninth query has made up for it already.
                assert_counts(7)
                for left, (person, key) in zip(
                    [6, 5, 6], [(bo, "2"), (ann, "3"), (bo, "u")], strict=True
                ):
                    person.press(key)
                    assert_counts(left)
                for left in range(5, -1, -1):
                    person = next(
                        x for x in (people * 2)[left % 2 :] if x.page.is_visible("#query")
                    )
                    person.press("124"[left % 3])
                    assert_counts(left)

                until(lambda: Store(out).steps_marked() == 2)
                late = come("Cy", "phone")
                assert_counts(0)
                assert all("The work is done" in one.text("idle") for one in (late, ann, bo))
                ann.press("u")
                assert "too late for this run" in ann.text("notice")
                assert_counts(0)
                (tmp_path / "go").touch()
                assert run.wait(120) == 0
                late.wait_for("#run:has-text('The run is done')")
                assert_counts(0)
                assert toys.metrics_of(out)[-1]["labels_person"] == 8
        finally:
            run.kill()
