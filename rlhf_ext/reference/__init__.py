"""The ops in plain PyTorch, with the same signatures, checks and results.

They run on any device, and are what the compiled ops fall back to where there are no kernels.
"""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rlhf_ext import _backend, ops

if TYPE_CHECKING:
    from rlhf_ext.ops import *  # noqa: F403

__all__ = []
__all__ += ops.__all__


def _twin_of(op: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the function that calls `op` with the kernels turned off."""

    def twin(*args: Any, **kwargs: Any) -> Any:
        earlier, _backend.thread.plain = _backend.thread.plain, True
        try:
            return op(*args, **kwargs)
        finally:
            _backend.thread.plain = earlier

    functools.update_wrapper(twin, op)
    twin.__module__ = __name__
    twin.__doc__ = f"`rlhf_ext.{op.__name__}` in plain PyTorch.\n\n{inspect.getdoc(op)}"
    # torch.compile keeps only a few graphs for each code object, so the twins must not share one.
    twin.__code__ = twin.__code__.replace(co_name=op.__name__)
    return twin


globals().update({name: _twin_of(getattr(ops, name)) for name in __all__})
