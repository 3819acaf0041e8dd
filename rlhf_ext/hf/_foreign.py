"""Finds the user's own code in a model: hooks, replaced functions and classes.

Such code may depend on a tensor's shape, or act only from some column on. No probe on a few tokens
can rule that out, so it gets the batch in the shape that the user gave.
"""

import functools
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from rlhf_ext._torch_private import global_hooks, hooks_of

# The packages whose layers and hooks are left to the probe.
_LIBRARIES = frozenset(
    "abc builtins contextlib functools typing rlhf_ext torch transformers accelerate peft trl "  # noqa: SIM905
    "deepspeed wandb kernels liger_kernel flash_attn fla causal_conv1d mamba_ssm apex "
    "transformer_engine bitsandbytes torchao compressed_tensors gptqmodel awq hqq optimum".split()
)
_FUNCTIONS = (FunctionType, MethodType, functools.partial)


class Foreign(NamedTuple):
    """A function, object or class of the user's, and the module that runs it."""

    module: nn.Module
    code: Any

    @property
    def name(self) -> str:
        return getattr(self.code, "__name__", type(self.code).__name__)

    @property
    def identity(self) -> Any:
        """The same for two closures of one function."""
        return getattr(self.code, "__code__", None) or self.name


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def foreign_code(parts: list[nn.Module]) -> list[Foreign]:
    """The user's code that a forward pass through these modules may run. The first is the root."""
    found = [Foreign(parts[0], code) for code in _users(global_hooks())]
    for module in parts:
        attached: list[Any] = [x for x in vars(module).values() if isinstance(x, _FUNCTIONS)]
        attached += [vars(module).get("forward"), *hooks_of(module)]
        of_class = _users_in_class(type(module), type(module).forward)  # type: ignore[arg-type]
        found += [Foreign(module, code) for code in (*of_class, *_users(attached))]
    return found


@functools.lru_cache(1024)
def _users_in_class(kind: type, forward: Any) -> list[Any]:
    """The class, if it adds methods of the user's, or else a `forward` that was patched into it."""
    for base in kind.__mro__:
        methods = {name for name, x in vars(base).items() if isinstance(x, FunctionType)}
        if not is_library(base.__module__) and methods - {"__init__"}:
            return [base]
    return list(_users([forward]))


def _users(candidates: Iterable[Any]) -> Iterator[Any]:
    """Those of the candidates that are the user's code, and the user's code that others wrap."""
    for code in filter(callable, candidates):
        if isinstance(code, functools.partial):
            arguments = (*code.args, *code.keywords.values())
            inner = [code.func, *(x for x in arguments if isinstance(x, _FUNCTIONS))]
            yield from [code] if any(_users(inner)) else []
        elif isinstance(code, MethodType):
            yield from [code] if any(_users([code.__func__])) else []
        elif not is_library(_home(code)):
            yield code
        else:
            yield from _users([getattr(code, "__wrapped__", None)])


def _home(code: Any) -> str | None:
    """The module that defines it. `functools.wraps` makes `__module__` name another."""
    if isinstance(code, FunctionType):
        return code.__globals__.get("__name__")
    return type(code).__module__
