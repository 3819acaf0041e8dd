"""A Ray job in which each worker imports OpenRLHF by another route, and says what is patched."""

import json
import sys

import ray

from rlhf_ext.integrations.openrlhf import compute_approx_kl, patch
from tests.integrations.processes import local_ray

EXPERIENCE = "openrlhf.trainer.ppo_utils.experience_maker"


@ray.remote(max_calls=1)
def patched_after(module, pickled=None):
    import gc
    import importlib
    import pickle

    report = {"torch_came_early": "torch" in sys.modules, "own_hook_ran": not gc.isenabled()}
    if pickled:
        pickle.loads(pickled)
    importlib.import_module(module)
    models = sys.modules["openrlhf.models"]
    functions = [
        models.PolicyLoss.forward,
        models.ValueLoss.forward,
        models.utils.compute_approx_kl,
        models.actor.log_probs_from_logits,
    ]
    if maker := sys.modules.get(EXPERIENCE):
        cls = maker.RemoteExperienceMaker
        functions += [maker.compute_approx_kl, cls.get_advantages_and_returns]
    return report | {"patched": [f.__module__.startswith("rlhf_ext") for f in functions]}


@ray.remote
def rejoin():
    """As vLLM's engine does, from a new process with this worker's runtime environment."""
    import subprocess

    context = ray.get_runtime_context()
    code = f"import ray; ray.init({context.gcs_address!r}, runtime_env={dict(context.runtime_env)})"
    subprocess.run([sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    import pickle

    patch()
    # A hook of the user's own, which must still run.
    with local_ray(runtime_env={"worker_process_setup_hook": "gc.disable"}):
        routes = [(EXPERIENCE,), ("openrlhf.models", pickle.dumps(compute_approx_kl))]
        print(json.dumps(ray.get([patched_after.remote(*route) for route in routes])))
        ray.get(rejoin.remote())
