"""The ops in plain PyTorch, with the same signatures, checks and results.

They run on any device, and are what the compiled ops fall back to where there are no kernels.
"""

import functools
import inspect
import sys
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING

from rlhf_ext import ops

if TYPE_CHECKING:
    from rlhf_ext.ops import *  # noqa: F403

__all__ = []
__all__ += ops.__all__


def _without_kernels(op: FunctionType) -> FunctionType:
    """A copy of `op` that always takes its plain-PyTorch branch.

    An op asks `serves` whether the kernels take a call. The copy has the same code, and globals in
    which `serves` says no. Those form a module, as torch.compile looks globals up by its name.
    """
    scope = ModuleType(f"{__name__}._{op.__name__}")
    vars(scope).update(op.__globals__, __name__=scope.__name__, serves=lambda *_: False)
    sys.modules[scope.__name__] = scope
    # The copy needs a code object of its own, or the two would share torch.compile's cache.
    copy = FunctionType(op.__code__.replace(), vars(scope), None, op.__defaults__)
    functools.update_wrapper(copy, op)
    vars(copy).clear()
    copy.__kwdefaults__, copy.__module__ = op.__kwdefaults__, __name__
    copy.__doc__ = f"`rlhf_ext.{op.__name__}` in plain PyTorch.\n\n{inspect.getdoc(op)}"
    return copy


globals().update({name: _without_kernels(getattr(ops, name)) for name in __all__})
