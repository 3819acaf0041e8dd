"""The plugin that every `import verl` loads. It reports its own errors, as verl hides them."""

import importlib
import warnings
from typing import Any

from _rlhf_ext_hooks import after_import, asked_for

_ALGORITHMS, _ADAPTER = "verl.trainer.ppo.core_algos", "rlhf_ext.integrations.verl"


def _policy_loss(*args: Any, **kwargs: Any) -> Any:
    """Imports the adapter on first use, so that a run that never asks for it is not touched."""
    return importlib.import_module(_ADAPTER).compute_policy_loss_vanilla(*args, **kwargs)


def _register() -> None:
    algorithms = importlib.import_module(_ALGORITHMS)
    getattr(algorithms, "POLICY_LOSS_REGISTRY", {}).setdefault("rlhf_ext", _policy_loss)


if asked_for("verl"):
    try:
        importlib.import_module(_ADAPTER)  # It then patches verl.
    except Exception as error:
        warnings.warn(f"rlhf_ext has not patched verl: {error}", RuntimeWarning, stacklevel=1)
after_import(_ALGORITHMS, _register)
