"""Ray's set-up hook for OpenRLHF, which has no plugins.

It must import neither torch nor OpenRLHF: Ray has yet to tell the worker which GPUs are its own.
"""

import importlib
import os
import pkgutil

from _rlhf_ext_hooks import EARLIER_HOOK, OPENRLHF_EXPERIENCE, after_import


def set_up() -> None:
    """Arranges for OpenRLHF to be patched on import, then runs the job's earlier hook, if any."""
    for module in ("openrlhf.models", OPENRLHF_EXPERIENCE):
        after_import(module, _patch)
    if earlier := os.environ.get(EARLIER_HOOK):
        pkgutil.resolve_name(earlier)()


def _patch() -> None:
    adapter = importlib.import_module("rlhf_ext.integrations.openrlhf")
    # An adapter that is still being imported patches when it gets to its end.
    getattr(adapter, "_patch_worker", lambda: None)()
