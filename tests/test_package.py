"""An sdist alone makes a wheel that works elsewhere. `make test-installs` tries other routes."""

import os
import subprocess
import sys
import zipfile

import pytest

from build_tools.graph import ROOT


@pytest.mark.slow
def test_sdist_to_wheel_without_nvcc(tmp_path):
    # Unoptimised, as only the packaging is in question.
    environment = {**os.environ, "CUDA_HOME": str(tmp_path / "none"), "CXXFLAGS": "-O0"}
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    build = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=tmp_path)
    assert build.returncode == 0, build.stdout[-3000:] + build.stderr[-3000:]
    assert "building rlhf_ext for the CPU only: nvcc was not found" in build.stdout + build.stderr

    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        folders = {name.split("/")[0].split("-")[0] for name in archive.namelist()}
        assert folders == {"rlhf_ext", "_rlhf_ext_hooks"}
        data = [
            p for kind in ("html", "js", "css", "txt") for p in ROOT.glob(f"rlhf_ext/**/*.{kind}")
        ]
        assert data
        assert {p.relative_to(ROOT).as_posix() for p in data} <= set(archive.namelist())
        archive.extractall(tmp_path / "site")
    check = subprocess.run(
        [sys.executable, ROOT / "tests" / "installs" / "smoke.py", "no-cuda"],
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert check.returncode == 0, check.stderr
    assert str(tmp_path / "site") in check.stdout
