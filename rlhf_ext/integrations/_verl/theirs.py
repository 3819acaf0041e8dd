"""The modules of verl that the adapter reaches into."""

from rlhf_ext.integrations._host import Host

HOST = Host("verl", "verl", "0.9.1")
ALGORITHMS, FUNCTIONAL = "verl.trainer.ppo.core_algos", "verl.utils.torch_functional"
CORRECTION = "verl.trainer.ppo.rollout_corr_helper"
FUSED = "verl.utils.experimental.torch_functional"
