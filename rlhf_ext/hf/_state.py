"""A copy of what a forward pass may change in a model, so that the probe leaves no trace."""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_ext.hf._foreign import Foreign, is_library

_LARGEST = 2**20  # A larger tensor is a weight or a table.
_LONGEST = 2**12  # A longer list or dict is data.
_DEPTH = 3  # How far the state of the user's code is followed: hook, dict, list, tensor.
_TORCHS_OWN = frozenset(vars(nn.Module()))


class SavedState:
    """The model's buffers, and the variables and containers that the user's code in it reaches."""

    def __init__(self, parts: list[nn.Module], foreign: list[Foreign]) -> None:
        self._seen: set[int] = set()
        self._undo: list[Callable[[], object]] = []
        self._buffers = [_SavedBuffers(m) for m in parts if any(True for _ in m.buffers(False))]
        for module, code in foreign:
            self._save(module, _DEPTH)
            self._save(code, _DEPTH)

    def changed_buffers(self) -> list[Tensor]:
        """Copies of the buffers of each module in which one has changed."""
        changed = (saved.module for saved in self._buffers if saved.has_changed())
        return [buffer.clone() for module in changed for buffer in module.buffers(False)]

    def restore(self) -> None:
        for saved in self._buffers:
            if saved.has_changed():
                saved.restore()
        for undo in self._undo:
            undo()

    def _save(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth < 0:
            return
        self._seen.add(id(value))
        for held in self._save_one(value):
            self._save(held, depth - 1)

    def _save_one(self, value: Any) -> list[Any]:
        """Notes how to restore `value` itself, and returns what it holds."""
        if _is_small_tensor(value):
            self._undo.append(functools.partial(_put_back, value, value.detach().clone()))
        elif isinstance(value, list) and len(value) <= _LONGEST:
            self._undo.append(functools.partial(value.__setitem__, slice(None), list(value)))
            return value
        elif isinstance(value, dict) and len(value) <= _LONGEST:
            return self._save_entries(value, lambda _: True)
        elif isinstance(value, nn.Module):
            self._undo.append(_SavedBuffers(value).restore)
            return self._save_entries(vars(value), _is_own_attribute)
        elif isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        elif isinstance(value, FunctionType):
            return self._save_variables(value)
        elif hasattr(value, "__dict__") and not is_library(type(value).__module__):
            return self._save_entries(vars(value), lambda _: True)
        return []

    def _save_entries(self, table: dict[Any, Any], wanted: Callable[[Any], bool]) -> list[Any]:
        saved = _entries(table, wanted)
        self._undo.append(functools.partial(_reset, table, saved, wanted))
        return list(saved.values())

    def _save_variables(self, function: FunctionType) -> list[Any]:
        """Saves the variables of a function's closure, and the globals that it names."""
        if is_library(function.__globals__.get("__name__")):
            return []
        held = self._save_entries(function.__globals__, function.__code__.co_names.__contains__)
        for cell in function.__closure__ or ():
            try:
                held.append(contents := cell.cell_contents)
            except ValueError:  # The variable has no value yet.
                continue
            self._undo.append(functools.partial(setattr, cell, "cell_contents", contents))
        return [*held, *(function.__defaults__ or ())]


class _SavedBuffers:
    """One module's buffers, and the attributes that may go with them, such as a table's length."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._attributes = module, _entries(vars(module), _is_own_attribute)
        self._buffers = dict(module.named_buffers(recurse=False))
        self._values = [(x, x.clone()) for x in self._buffers.values() if _is_small_tensor(x)]

    def has_changed(self) -> bool:
        replaced = any(getattr(self.module, name) is not x for name, x in self._buffers.items())
        return replaced or not all(torch.equal(*pair) for pair in self._values)

    def restore(self) -> None:
        _reset(vars(self.module), self._attributes, _is_own_attribute)
        for name, buffer in self._buffers.items():
            setattr(self.module, name, buffer)
        for buffer, values in self._values:
            _put_back(buffer, values)


def _is_small_tensor(value: Any) -> bool:
    return type(value) is Tensor and not value.is_meta and value.numel() <= _LARGEST


def _is_own_attribute(name: str) -> bool:
    return name not in _TORCHS_OWN


def _entries(table: dict[Any, Any], wanted: Callable[[Any], bool]) -> dict[Any, Any]:
    return {key: value for key, value in table.items() if wanted(key)}


def _reset(table: dict[Any, Any], saved: dict[Any, Any], wanted: Callable[[Any], bool]) -> None:
    for added in _entries(table, wanted).keys() - saved.keys():
        del table[added]
    for key, value in saved.items():  # A subclass's `update` may add, as a Counter's does.
        if key not in table or table[key] is not value:
            table[key] = value


def _put_back(tensor: Tensor, values: Tensor) -> None:
    # Through `data`, or autograd would refuse a backward pass that has saved the tensor.
    if tensor.shape != values.shape:
        tensor.data = values.clone()
    elif not torch.equal(tensor, values):
        tensor.data.copy_(values)
