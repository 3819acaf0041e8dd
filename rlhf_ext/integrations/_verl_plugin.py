"""The entry point that every `import verl` loads. verl hides its errors, so none is left to it."""

import warnings
from typing import NoReturn

from rlhf_ext.integrations import _ray


def _refuse_when_used(cause: str) -> None:
    if _ray.asked_for("verl"):
        warnings.warn(f"rlhf_ext has not patched verl: {cause}", RuntimeWarning, stacklevel=1)

    from verl.trainer.ppo.core_algos import register_policy_loss

    def refuse(*_: object, **__: object) -> NoReturn:
        raise ImportError(cause)

    register_policy_loss("rlhf_ext")(refuse)


try:
    import rlhf_ext.integrations.verl  # noqa: F401
except (ImportError, RuntimeError) as error:
    _refuse_when_used(str(error))
