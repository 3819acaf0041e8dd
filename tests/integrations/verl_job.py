"""A Ray job whose worker runs verl's steps. With "patch" as its argument, the driver patches."""

import sys

import ray
import torch

from tests.integrations.comparing import with_ops_seen
from tests.integrations.processes import local_ray


@ray.remote
class Worker:
    def run(self):
        from tests.integrations import verl_steps

        return verl_steps.patched_names(), *with_ops_seen(verl_steps.step)


if __name__ == "__main__":
    if "patch" in sys.argv:
        from rlhf_ext.integrations.verl import patch

        patch()
    from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

    with local_ray(runtime_env=get_ppo_ray_runtime_env()):
        names, results, seen = ray.get(Worker.remote().run.remote())
    torch.save((names, results, sorted(seen)), sys.argv[1])
