import pytest

from rlhf_ext._cli import main
from tests.train import toys


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the command on a toy model with a toy reward, into `tmp_path / "run"`."""
    usual = toys.flags(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda *flags: main([*usual, "--out", "run", *flags])
