"""The plugin that every `import verl` loads. It reports its own errors, as verl hides them."""

import importlib
import warnings
from typing import NoReturn

from _rlhf_ext_hooks import after_import, asked_for

_ALGORITHMS = "verl.trainer.ppo.core_algos"


def _load_adapter() -> None:
    """Imports the adapter, which registers its loss, and patches verl if the environment asks."""
    try:
        importlib.import_module("rlhf_ext.integrations.verl")
        return
    except Exception as error:
        cause = str(error)
    if asked_for("verl"):
        warnings.warn(f"rlhf_ext has not patched verl: {cause}", RuntimeWarning, stacklevel=1)

    def refuse(*_: object, **__: object) -> NoReturn:
        raise ImportError(cause)

    # Whatever went wrong must not break a run that never asks for this loss.
    algorithms = importlib.import_module(_ALGORITHMS)
    getattr(algorithms, "POLICY_LOSS_REGISTRY", {}).setdefault("rlhf_ext", refuse)


if asked_for("verl"):
    _load_adapter()
else:
    after_import(_ALGORITHMS, _load_adapter)
