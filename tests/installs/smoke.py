"""Checks an installed rlhf_ext. The argument, `cuda` or `no-cuda`, is how it should be built."""

import sys
from pathlib import Path

import torch

import rlhf_ext
from rlhf_ext import _backend
from rlhf_ext._cli import main
from rlhf_ext._data import OPENINGS, read_prompts

home = Path(rlhf_ext.__file__).parent
assert not (home.parent / "setup.py").exists(), f"{home} is a checkout"
assert Path(_backend.cpu.__file__).parent == home
assert (home / "py.typed").exists()
assert len(read_prompts(OPENINGS)) > 100

advantages, _ = rlhf_ext.gae(torch.tensor([0.0, 1]), torch.tensor([0.5, 0.25]), gamma=0.5, lam=0.5)
assert advantages.tolist() == [-0.1875, 0.75]
logprobs = torch.zeros(2, requires_grad=True)
rlhf_ext.ppo_loss(logprobs, torch.zeros(2), advantages)[0].backward()
assert logprobs.grad.tolist() == [0.09375, -0.375]

with_cuda = sys.argv[1] == "cuda"
assert ("architectures" in _backend.cuda_build) == with_cuda
registered = torch._C._dispatch_has_kernel_for_dispatch_key("rlhf_ext::gae", "CUDA")
assert registered == (with_cuda and torch.version.cuda is not None), _backend.no_cuda

print(home)
sys.exit(main(["info"]))
