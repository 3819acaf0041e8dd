"""Other releases of the trainers: real ones, and copies with a planted change."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from build_tools.graph import ROOT
from tests.integrations.processes import run_python

PEERS = Path(sys.prefix).parent
# Each host's adapter, and the venv that has its dependencies.
HOSTS = {
    "rsl-rl-lib": ("rsl_rl", "torchrl"),
    "trl": ("trl", "trl"),
    "verl": ("verl", "verl"),
}
RELEASES = (ROOT / "requirements" / "releases.txt").read_text().splitlines()[1:]
PATCH = """
import sys
try:
    import rlhf_ext.integrations.{0} as adapter
    getattr(adapter, "patch", str)()
    print("checked", getattr(adapter, "_HOST", None) or adapter.HOST, file=sys.stderr)
except ImportError as error:
    print("refused:", error, file=sys.stderr)
"""


def run_with(release, *arguments, folder=None):
    paths = [folder or PEERS / "releases" / release, Path(__file__).with_name("stand_ins")]
    python = PEERS / HOSTS[release.partition("==")[0]][1] / "bin" / "python"
    return run_python(*arguments, python=python, PYTHONPATH=":".join(map(str, paths)))


def said_by(release, folder=None):
    code = PATCH.format(HOSTS[release.partition("==")[0]][0])
    return run_with(release, "-c", code, folder=folder).stderr


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_is_accepted_by_its_probe(release):
    said = said_by(release)
    assert "refused:" not in said
    left = re.findall(r"(\S+) is left to the trainer", said)
    assert left == ["compute_policy_loss_gspo"] * (release == "verl==0.9.0")
    assert f"checked {release.replace('==', ' ')}" in said


@pytest.mark.parametrize(
    ("release", "file", "old", "new", "message"),
    [
        (
            "rsl-rl-lib==5.4.1",
            "rsl_rl/algorithms/ppo.py",
            "std() + 1e-8",
            "std() + 1e-7",
            "refused:",
        ),
        (
            "trl==1.14.2",
            "trl/trainer/utils.py",
            "logits / temperature",
            "logits * temperature",
            "refused:",
        ),
        (
            "verl==0.9.0",
            "verl/trainer/ppo/core_algos.py",
            "min=-10, max=10",
            "min=-10, max=12",
            "refused:",
        ),
    ],
)
def test_a_planted_change_is_noticed(tmp_path, release, file, old, new, message):
    folder = shutil.copytree(PEERS / "releases" / release, tmp_path / "changed")
    source = (folder / file).read_text()
    assert old in source
    (folder / file).write_text(source.replace(old, new))
    (line,) = (line for line in said_by(release, folder).splitlines() if message in line)
    assert "it gives other results on a probe" in line


LAYER = """
import torch
from trl.trainer import utils
from rlhf_ext.integrations import call_counts, trl
trl.patch()
given = torch.randn(3, 8), torch.randn(37, 8), None, torch.arange(3), 1.0, 16, None, 1.0, ()
for fancy in (False, False, True):
    utils._ChunkedLogProbFunction.apply(*given, fancy)
print(call_counts()["trl.ChunkedLogProbFunction"])
"""


def test_a_planted_argument_matters_only_in_a_call_that_sets_it(tmp_path):
    folder = shutil.copytree(PEERS / "releases" / "trl==1.20.0", tmp_path / "changed")
    file = folder / "trl/kernels/chunked_logprob.py"
    source = file.read_text().replace("= OPTIONAL_OUTPUTS,", "= OPTIONAL_OUTPUTS, fancy=False,")
    # Its backward needs one more gradient.
    file.write_text(re.sub("if grad_bias is not None else None,", r"\g<0> None,", source))
    left = {"it is given fancy, an argument that rlhf_ext does not know": 1}
    printed = run_with("trl==1.20.0", "-c", LAYER, folder=folder).stdout
    assert printed.strip() == str({"served": 2, "left": left})


def test_the_rsl_rl_of_isaac_lab_learns():
    test = "tests/integrations/test_rsl_rl.py"
    assert " passed" in run_with("rsl-rl-lib==5.4.1", "-m", "pytest", "-q", test).stdout
