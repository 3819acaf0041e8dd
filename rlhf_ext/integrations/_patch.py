"""Swaps functions into a trainer, all of them or none, and out again."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from rlhf_ext.integrations._counts import say
from rlhf_ext.integrations._host import Host, locate

Function = Callable[..., Any]


@dataclasses.dataclass
class Patch:
    """A set of replacements for a trainer's functions, which can be applied and undone."""

    host: Host
    originals: Mapping[str, Function]  # As Host.load gives them.
    replacements: Mapping[str, Function]  # By "module:name".
    registries: Sequence[dict[str, Function]] = ()  # The trainer's tables of these functions.
    everywhere: bool = True  # Also in the trainer's modules that have imported one by name.
    applied: bool = False

    def check(self) -> None:
        """Raises if something else has already replaced one of the functions."""
        for target, original, replacement in self._swaps():
            if getattr(*locate(target)) not in (original, replacement):
                raise RuntimeError(
                    f"something else has replaced {target.replace(':', '.')}, so rlhf_ext has "
                    f"left {self.host} as it is"
                )

    def apply(self) -> None:
        self.check()
        for target, original, replacement in self._swaps():
            self._exchange(target, original, replacement)
        self.applied = True

    def undo(self) -> None:
        for target, original, replacement in self._swaps():
            self._exchange(target, replacement, original)
        self.applied = False

    def _swaps(self) -> list[tuple[str, Function, Function]]:
        return [
            (target, self.originals[target.partition(":")[2]], replacement)
            for target, replacement in self.replacements.items()
        ]

    def _exchange(self, target: str, old: Function, new: Function) -> None:
        owner, name = locate(target)
        modules = [
            module
            for path, module in list(sys.modules.items())
            if path.partition(".")[0] == self.host.package and isinstance(module, ModuleType)
        ]
        for holder in (owner, *modules) if self.everywhere else (owner,):
            if vars(holder).get(name) is old:
                setattr(holder, name, new)
        # What is registered under our own name is no part of the patch, and outlives it.
        for registry in self.registries:
            registry.update(
                {key: new for key, held in registry.items() if held is old and key != "rlhf_ext"}
            )


def apply_all(*patches: Patch) -> None:
    """Applies all of `patches`, or raises and applies none."""
    for patch in patches:
        patch.check()
    for patch in patches:
        patch.apply()


def announce(*patches: Patch, reaches: str, where: str = "") -> None:
    """Prints to stderr which functions were patched, and which trainers call them."""
    names = [
        target.partition(":")[2]
        for patch in patches
        for target, ours in patch.replacements.items()
        if not getattr(ours, "refusal", None)
    ]
    say(f"patched {patches[0].host}{where}: {', '.join(names)}. That reaches {reaches}.")
