"""The runner of `make gpu-check`, with stages that need no GPU."""

import sys

from scripts import gpu_check
from scripts.gpu_check import Step


def test_a_stage_that_fails_stops_no_other_and_all_are_on_the_page(tmp_path, monkeypatch, capsys):
    def python(name, code, seconds=60, **options):
        return Step(name, seconds, (sys.executable, "-c", code), **options)

    stages = {
        "missing": [Step("missing", 60, ("no-such-program",))],
        "hangs": [python("hangs", "import time; time.sleep(60)", seconds=1)],
        "tests": [python("tests", "print('noise'); print('3 passed in 1s')")],
        "table": [python("table", "print('a | 1')", tabulates=True)],
    }
    monkeypatch.setattr(gpu_check, "stages", lambda _: stages)
    monkeypatch.setattr(gpu_check, "build_step", lambda: python("build", "exit('no nvcc')"))
    monkeypatch.setattr(gpu_check, "machine_step", lambda: python("machine", ""))
    assert gpu_check.main([str(tmp_path)]) == 1
    page = (tmp_path / "summary.txt").read_text()
    assert capsys.readouterr().out.endswith(page)
    for text in (
        "    no nvcc",
        "missing: FAILED",
        "at its time limit",
        "    3 passed",
        "    a | 1",
    ):
        assert text in page
    assert "noise" not in page
