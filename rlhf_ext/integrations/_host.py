"""Finds a trainer's functions, and checks that an adapter gives their results."""

import dataclasses
import functools
import importlib
import importlib.metadata
import importlib.util
from collections.abc import Mapping
from typing import Any

from rlhf_ext.integrations._counts import say
from rlhf_ext.integrations._probe import Probe
from rlhf_ext.integrations._source import fingerprint, options_read


def locate(target: str) -> tuple[Any, str]:
    """Resolves "module:function" or "module:Class.method" to (its module or class, its name)."""
    module, _, path = target.partition(":")
    *classes, name = path.split(".")
    return functools.reduce(getattr, classes, importlib.import_module(module)), name


@dataclasses.dataclass
class Host:
    """The host: the other trainer (verl, TRL...) that an adapter is for, and its tested version."""

    package: str
    distribution: str
    tested: str
    # The functions whose code is not as it was tested, until `verify`. None if there is no such.
    _unseen: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        try:
            return f"{self.distribution} {importlib.metadata.version(self.distribution)}"
        except importlib.metadata.PackageNotFoundError:
            return self.distribution

    def load(self, expected: Mapping[str, str], optional: bool = False) -> dict[str, Any]:
        """Imports the trainer's functions. Call `verify` before using the adapter.

        `expected` maps each "module:name" to its known fingerprints. The result is keyed by the
        dotted name after the colon. A function that is missing raises ImportError, or if
        `optional` is left out.
        """
        if importlib.util.find_spec(self.package) is None:
            raise ModuleNotFoundError(
                f"this adapter needs {self.distribution}, which is not installed; it was tested "
                f"with version {self.tested}",
                name=self.package,
            )
        found, missing = {}, []
        for target, known in expected.items():
            name = target.partition(":")[2]
            if function := self._find(target, optional):
                found[name] = function
                if fingerprint(function) not in known.split():
                    self._unseen[name] = function
            else:
                missing.append(name)
        if missing and not optional:
            raise self.mismatch(missing)
        self._unseen |= dict.fromkeys(missing)
        return found

    def _find(self, target: str, optional: bool) -> Any:
        """The function, or None if it is gone, has no source, or is not the trainer's own."""
        module = target.partition(":")[0]
        try:
            function = getattr(*locate(target))
            return function if self._owns(function) and fingerprint(function) else None
        except ImportError as error:
            if not (optional or f"{module}.".startswith(f"{error.name}.")):
                raise ImportError(
                    f"{self} is installed, but {module} does not import: {error}"
                ) from error
        except (AttributeError, KeyError, OSError, TypeError, SyntaxError):
            pass
        return None

    def _owns(self, function: Any) -> bool:
        """Whether `function`, and all that it wraps, come from the trainer or from torch.

        The fingerprint is of the innermost function, and would miss a third party's wrapper.
        """
        package = function.__globals__["__name__"].partition(".")[0]
        inner = getattr(function, "__wrapped__", None)
        return package in (self.package, "torch") and (inner is None or self._owns(inner))

    def verify(self, probes: Mapping[str, Probe]) -> None:
        """Runs the probe of each function whose code, or whose helpers' code, is new to us.

        One that disagrees raises ImportError, or if it is optional is left to the trainer.
        """
        unseen = self._unseen
        covered = {part for name, probe in probes.items() for part in (name, *probe.helpers)}
        if unprobed := [name for name in unseen if unseen[name] and name not in covered]:
            raise self.mismatch(unprobed)

        agreed, refused = [], []
        for name, probe in probes.items():
            if probe.theirs is None or unseen.keys().isdisjoint((name, *probe.helpers)):
                continue
            # A new option would be off in the probe, and then be ignored when it is on.
            new = options_read(unseen[name]) - {*probe.options} if unseen.get(name) else set()
            if not (cause := f"it reads {min(new)}" if new else probe.difference()):
                agreed.append(name)
            elif probe.optional:
                probe.ours.refusal = f"in {self} it is not as it was tested ({cause})"
                say(f"{name} is left to the trainer: {probe.ours.refusal}")
            else:
                refused.append(f"{name} ({cause})")
        if refused:
            raise self.mismatch(refused)
        self._unseen = {}  # Only now: an import that was refused may be tried again.
        if agreed:
            say(f"{self} has code that is new to us, and agrees on a probe: {', '.join(agreed)}")

    def mismatch(self, names: list[str]) -> ImportError:
        """Makes the error for functions that differ from those the adapter was tested against."""
        return ImportError(
            f"{self} does not have the {', '.join(names)} that rlhf_ext was tested against, so the "
            f"results could differ, and nothing was changed. Install {self.distribution} "
            f"{self.tested}, or go on without the adapter."
        )
