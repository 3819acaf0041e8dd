"""Carries a patch into Ray's workers, through the runtime environment of the job."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from _rlhf_ext_hooks import asked_for, driver_variable, inherited

Job = dict[str, Any]  # A runtime environment.
_carried: dict[str, Callable[[Job], None] | None] = {}


def carry(host: str, adjust: Callable[[Job], None] | None = None) -> None:
    """Makes later calls of `ray.init` start workers that patch `host` too.

    Their environment says so. `adjust` may add to the job whatever will read that.
    """
    import ray

    if ray.is_initialized() and host not in _carried and not _reaches_workers(host):
        warn(host, "Ray is already running. Patch before ray.init()")
    _carried[host] = adjust
    if not getattr(ray.init, "carries_rlhf_ext", False):
        ray.init = _carrying(ray.init)


def drop(host: str) -> None:
    """Undoes `carry`, so that the workers of later jobs do not patch `host`."""
    import ray

    _carried.pop(host, None)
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


def warn(host: str, cause: str) -> None:
    """Warns that the workers may run the trainer's own code."""
    message = f"{host} is patched in this process, but Ray's workers may not be: {cause}."
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _carrying(init: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(init)
    def carrying_init(*args: Any, runtime_env: Any = None, **kwargs: Any) -> Any:
        job = dict(runtime_env or getattr(kwargs.get("job_config"), "runtime_env", None) or {})
        marks = {driver_variable(host): "1" for host in _carried}
        job["env_vars"] = {**(job.get("env_vars") or {}), **marks}
        for adjust in filter(None, _carried.values()):
            adjust(job)
        return init(*args, runtime_env=job, **kwargs)

    carrying_init.carries_rlhf_ext = True  # type: ignore[attr-defined]
    return carrying_init
