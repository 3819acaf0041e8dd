"""Hooks that verl and Ray load on rlhf_ext's behalf.

They are in a package of their own because importing rlhf_ext imports torch.
"""

import importlib.machinery
import os
import sys
from collections.abc import Callable
from typing import Any

OPENRLHF_EXPERIENCE = "openrlhf.trainer.ppo_utils.experience_maker"
EARLIER_HOOK = "RLHF_EXT_EARLIER_SETUP_HOOK"  # Holds the name of a job's own set-up hook.


def driver_variable(host: str) -> str:
    """The environment variable by which a Ray driver tells its workers that it patched `host`."""
    # Not RLHF_EXT_PATCH itself: Ray refuses a variable that both a job and its driver set.
    return f"RLHF_EXT_DRIVER_PATCHED_{host.upper()}"


def inherited(host: str) -> bool:
    """Whether this is a Ray worker whose driver has patched `host`."""
    return driver_variable(host) in os.environ


def asked_for(host: str) -> bool:
    """Whether this process's environment asks for the patch, or its driver did."""
    switch = os.environ.get("RLHF_EXT_PATCH", "")
    return switch.lower() in ("1", "true", "yes", "on") or inherited(host)


def after_import(submodule: str, callback: Callable[[], object]) -> None:
    """Calls `callback` once `submodule` is imported, which may be now or never."""
    if submodule in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(submodule, callback))


class _Watcher:
    """An import finder that calls `callback` after `submodule` has been executed."""

    def __init__(self, submodule: str, callback: Callable[[], object]) -> None:
        self._submodule, self._callback = submodule, callback

    def find_spec(self, name: str, path: Any = None, target: object = None) -> Any:
        spec: Any = name == self._submodule and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: object) -> None:
            execute(module)
            self._callback()

        spec.loader.exec_module = execute_and_call
        return spec
