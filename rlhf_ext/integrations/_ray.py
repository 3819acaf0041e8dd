"""Carries a patch into Ray's workers, through the runtime environment of the job."""

# The set-up hook travels without the names that only its annotations use.
from __future__ import annotations

import functools
import importlib
import importlib.machinery
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

# By host: the modules after whose import a worker patches. verl needs none, as it has plugins.
_carried: dict[str, Sequence[str]] = {}


def _variable(host: str) -> str:
    # Not RLHF_EXT_PATCH itself: Ray refuses a variable that both a job and its driver set.
    return f"RLHF_EXT_DRIVER_PATCHED_{host.upper()}"


def inherited(host: str) -> bool:
    """Whether this is a worker whose driver has patched `host`."""
    return _variable(host) in os.environ


def asked_for(host: str) -> bool:
    """Whether this process's environment asks for the patch, or its driver did."""
    switch = os.environ.get("RLHF_EXT_PATCH", "")
    return switch.lower() in ("1", "true", "yes", "on") or inherited(host)


def carry(host: str, after_importing: Sequence[str] = ()) -> None:
    """From now on, `ray.init` has the job's workers patch `host` too."""
    import ray

    _carried[host] = after_importing
    if not getattr(ray.init, "carries_rlhf_ext", False):
        ray.init = _carrying(ray.init)


def warn_if_too_late(host: str) -> None:
    import ray

    if ray.is_initialized() and host not in _carried and not inherited(host):
        warnings.warn(
            f"Ray is already running, so {host} is patched in this process but not in its "
            "workers. Call patch() before ray.init().",
            RuntimeWarning,
            stacklevel=3,
        )


def drop(host: str) -> None:
    import ray

    _carried.pop(host, None)
    if not _carried and getattr(ray.init, "carries_rlhf_ext", False):
        ray.init = ray.init.__wrapped__


def _carrying(init: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(init)
    def carrying_init(*args: Any, runtime_env: Any = None, **kwargs: Any) -> Any:
        job = dict(runtime_env or getattr(kwargs.get("job_config"), "runtime_env", None) or {})
        for host, modules in _carried.items():
            job["env_vars"] = {**(job.get("env_vars") or {}), _variable(host): "1"}
            if modules:
                earlier = job.get("worker_process_setup_hook")
                job["worker_process_setup_hook"] = _setup_hook(host, modules, earlier)
        return init(*args, runtime_env=job, **kwargs)

    carrying_init.carries_rlhf_ext = True  # type: ignore[attr-defined]
    return carrying_init


def _setup_hook(host: str, modules: Sequence[str], earlier: Any) -> Callable[[], None]:
    # Ray sends a nested function by value, so a worker runs it without importing torch or the
    # host. It must not: Ray has yet to tell it which GPUs and how many threads are its own.
    def patch_after_import() -> None:
        class Finder:
            def find_spec(self, name: str, path: Any = None, target: object = None) -> Any:
                spec: Any = name in modules and importlib.machinery.PathFinder.find_spec(name, path)
                if not spec:
                    return None
                execute = spec.loader.exec_module

                def execute_and_patch(module: object) -> None:
                    execute(module)
                    adapter = importlib.import_module(f"rlhf_ext.integrations.{host}")
                    # An adapter that is still being imported patches when it gets to its end.
                    getattr(adapter, "_patch_worker", lambda: None)()

                spec.loader.exec_module = execute_and_patch
                return spec

        sys.meta_path.insert(0, Finder())
        if earlier is not None:
            (pkgutil.resolve_name(earlier) if isinstance(earlier, str) else earlier)()

    return patch_after_import
