"""Carries a patch into Ray's workers, through the runtime environment of the job."""

import functools
import inspect
import json
import os
import warnings
from collections.abc import Callable
from typing import Any

from _rlhf_ext_hooks import asked_for, driver_variable, inherited, openrlhf_worker

_HOOK = "worker_process_setup_hook"
# The hook is given by name: vLLM starts Ray again with an actor's environment, and Ray refuses
# that if the hook is a function.
_OUR_HOOK = f"{openrlhf_worker.__name__}.set_up"
_MODULES, _PLUGIN = "VERL_USE_EXTERNAL_MODULES", "_rlhf_ext_hooks.verl_plugin"
_carried: set[str] = set()


def carry(host: str) -> None:
    """Makes later calls of `ray.init` start workers that patch `host` too."""
    import ray

    if ray.is_initialized() and host not in _carried and not _reaches_workers(host):
        _warn(host, "Ray is already running. Patch before ray.init()")
    _carried.add(host)
    if not getattr(ray.init, "carries_rlhf_ext", False):
        ray.init = _carrying(ray.init)


def drop(host: str) -> None:
    """Undoes `carry`, so that the workers of later jobs do not patch `host`."""
    import ray

    _carried.discard(host)
    if not _carried and getattr(ray.init, "carries_rlhf_ext", False):
        ray.init = ray.init.__wrapped__


def _reaches_workers(host: str) -> bool:
    import ray

    if inherited(host) or not (host == "verl" and asked_for(host)):
        return inherited(host)
    # The variable may have come from the driver's shell alone.
    context = ray.get_runtime_context()
    in_worker = context.worker.mode == ray.WORKER_MODE
    return in_worker or "RLHF_EXT_PATCH" in context.runtime_env.get("env_vars", {})


def _warn(host: str, cause: str) -> None:
    message = f"{host} is patched in this process, but Ray's workers may not be: {cause}."
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _carrying(init: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(init)
    def carrying_init(*args: Any, runtime_env: Any = None, **kwargs: Any) -> Any:
        job = dict(runtime_env or getattr(kwargs.get("job_config"), "runtime_env", None) or {})
        marks = {driver_variable(host): "1" for host in _carried}
        job["env_vars"] = {**(job.get("env_vars") or {}), **marks}
        if "openrlhf" in _carried:
            _add_hook(job)
        if "verl" in _carried and not _verl_has_plugins():
            _add_module(job["env_vars"])
        return init(*args, runtime_env=job, **kwargs)

    carrying_init.carries_rlhf_ext = True  # type: ignore[attr-defined]
    return carrying_init


def _submitted() -> dict[str, Any]:
    """The runtime environment from `ray job submit`. Ray refuses a driver that sets it again."""
    return json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}


def _verl_has_plugins() -> bool:
    import verl

    return "verl.plugins" in inspect.getsource(verl)


def _add_module(variables: dict[str, str]) -> None:
    """Has the workers of a verl before 0.9 import our plugin as one of the user's modules."""
    submitted = (_submitted().get("env_vars") or {}).get(_MODULES)
    if submitted is None:
        earlier = variables.get(_MODULES, os.environ.get(_MODULES))
        variables[_MODULES] = f"{earlier},{_PLUGIN}" if earlier else _PLUGIN
    elif "rlhf_ext" not in submitted:
        _warn("verl", f"the job sets {_MODULES}. Add rlhf_ext.integrations.verl to it")


def _add_hook(job: dict[str, Any]) -> None:
    earlier = job.get(_HOOK)
    if callable(earlier) or _submitted().get(_HOOK):
        del job["env_vars"][driver_variable("openrlhf")]
        _warn("openrlhf", f"the job has a {_HOOK}. Give that to ray.init() instead, by its name")
    elif earlier != _OUR_HOOK:
        job[_HOOK] = _OUR_HOOK
        if earlier:
            job["env_vars"][openrlhf_worker.EARLIER_HOOK] = earlier
