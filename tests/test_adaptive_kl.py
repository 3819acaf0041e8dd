import json
import math
from pathlib import Path

import pytest
import torch

from rlhf_ext import AdaptiveKL


@pytest.mark.parametrize(
    ("kl", "beta"), [(6, 0.2), (6.6, 0.202), (12, 0.204), (math.inf, 0.204), (-3, 0.196)]
)
def test_one_update(kl, beta):
    controller = AdaptiveKL(0.2, 6)
    controller.update(kl, 1000)
    assert controller.beta == pytest.approx(beta, rel=1e-12)


def test_beta_survives_a_resume(tmp_path):
    first = AdaptiveKL(0.2, 6)
    first.update(torch.tensor(12.0), 1000)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second = AdaptiveKL(1, 100, horizon=5)
    second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert second.beta == pytest.approx(0.204, rel=1e-12)
    second.update(12, 1000)
    assert second.beta == pytest.approx(0.20808, rel=1e-12)


def test_format_version_1_loads():
    controller = AdaptiveKL(1, 1)
    sample = Path(__file__).with_name("formats") / "adaptive_kl_v1.json"
    controller.load_state_dict(json.loads(sample.read_text()))
    assert repr(controller) == "AdaptiveKL(beta=0.204, target=6.0, horizon=10000.0)"


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda c: c.update(math.nan, 10), "kl must be a number, got nan"),
        (lambda c: c.update(torch.ones(3), 10), r"kl must be the batch's mean, got shape \[3\]"),
        (lambda c: c.update(1, -1), "episodes must be at least 0"),
        (lambda c: c.update(1, 50_000), "episodes must be below 50000"),
        (lambda c: c.load_state_dict({"beta": 1}), "lacks"),
        (lambda c: c.load_state_dict({**c.state_dict(), "version": 2}), "format version 2"),
        (lambda c: c.load_state_dict({**c.state_dict(), "beta": 9, "target": 0}), "target must"),
        (lambda c: AdaptiveKL(-1, 6), "beta must be"),
        (lambda c: AdaptiveKL(1, 6, 0), "horizon must be finite and above 0"),
    ],
)
def test_bad_input_changes_nothing(action, message):
    controller = AdaptiveKL(0.2, 6)
    with pytest.raises(ValueError, match=message):
        action(controller)
    assert controller.state_dict() == AdaptiveKL(0.2, 6).state_dict()
