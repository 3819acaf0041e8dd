"""Swaps functions into a trainer, all of them or none, and out again."""

import sys
from collections.abc import Container, Mapping, Sequence
from types import ModuleType
from typing import Any

from rlhf_ext.integrations._counts import say
from rlhf_ext.integrations._host import Host, locate

Swaps = Mapping[str, tuple[Any, Any]]  # The trainer's function and ours, by "module:name".


class Patch:
    """The replacements that are in place in a trainer, and in its `registries` of functions."""

    def __init__(self, host: Host, registries: Sequence[dict[str, Any]] = ()) -> None:
        self._host, self._registries = host, registries
        self.applied: dict[str, tuple[Any, Any]] = {}

    def apply(self, swaps: Swaps | None = None) -> None:
        """Makes `swaps`, by default those that the host has probes for."""
        swaps = swaps or {target: (p.theirs, p.ours) for target, p in self._host.probes.items()}
        for target, both in swaps.items():
            if getattr(*locate(target)) not in both:
                raise RuntimeError(
                    f"something else has replaced {target.replace(':', '.')}, so rlhf_ext has "
                    f"left {self._host} as it is"
                )
        for target, (theirs, ours) in swaps.items():
            self._exchange(target, theirs, ours)
        self.applied |= swaps

    def undo(self) -> None:
        while self.applied:
            target, (theirs, ours) = self.applied.popitem()
            self._exchange(target, ours, theirs)

    def announce(self, where: str = "", among: Container[str] | None = None) -> None:
        """Prints to stderr which functions were patched, of all or of those `among`."""
        served = [t for t, (_, ours) in self.applied.items() if not getattr(ours, "refusal", None)]
        served = [t for t in served if among is None or t in among]
        say(f"patched {self._host}{where}: {', '.join(t.partition(':')[2] for t in served)}")

    def _exchange(self, target: str, old: Any, new: Any) -> None:
        owner, name = locate(target)
        # Other modules may have imported it by name. A private name is swapped only where it is.
        modules = [
            module
            for path, module in list(sys.modules.items())
            if path.partition(".")[0] == self._host.package and isinstance(module, ModuleType)
        ]
        for holder in (owner,) if name.startswith("_") else (owner, *modules):
            held = vars(holder).get(name)
            if held is old:
                setattr(holder, name, new)
            elif isinstance(held, staticmethod) and held.__func__ is old:
                setattr(holder, name, staticmethod(new))
        # What is registered under our own name is no part of the patch, and outlives it.
        for registry in self._registries:
            registry.update(
                {key: new for key, held in registry.items() if held is old and key != "rlhf_ext"}
            )
