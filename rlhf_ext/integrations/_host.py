"""Finds a trainer's functions, and checks that an adapter gives their results."""

import functools
import importlib
import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from rlhf_ext.integrations._counts import note_left, say
from rlhf_ext.integrations._probe import Case, Probe
from rlhf_ext.integrations._serving import or_host

_F = TypeVar("_F", bound=Callable[..., Any])


def locate(target: str) -> tuple[Any, str]:
    """Resolves "module:function" or "module:Class.method" to (its module or class, its name)."""
    module, _, path = target.partition(":")
    *classes, name = path.split(".")
    return functools.reduce(getattr, classes, importlib.import_module(module)), name


class Host:
    """The other trainer (verl, TRL...) that an adapter is for, and its tested version."""

    def __init__(self, package: str, distribution: str, tested: str) -> None:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"this adapter needs {distribution}, which is not installed; it was tested with "
                f"version {tested}",
                name=package,
            )
        self.package, self.distribution, self.tested = package, distribution, tested
        self.probes: dict[str, Probe] = {}  # By the "module:name" of the trainer's function.

    def __str__(self) -> str:
        try:
            return f"{self.distribution} {importlib.metadata.version(self.distribution)}"
        except importlib.metadata.PackageNotFoundError:
            return self.distribution

    def find(self, target: str, optional: bool = False) -> Any:
        """Imports "module:name". If it is missing, that raises, or if `optional` gives None."""
        module, _, name = target.partition(":")
        try:
            return getattr(*locate(target))
        except ImportError as error:
            if not (optional or f"{module}.".startswith(f"{error.name}.")):
                raise ImportError(
                    f"{self} is installed, but {module} does not import: {error}"
                ) from error
        except AttributeError:
            pass
        if not optional:
            raise self.mismatch([name])
        return None

    def name_of(self, target: str) -> str:
        """What messages and counts call "module:name", such as "verl.kl_penalty"."""
        return f"{self.package}.{target.partition(':')[2]}"

    def replaces(
        self, target: str, cases: Callable[[], Iterable[Case]], **probing: Any
    ) -> Callable[[_F], _F]:
        """Decorates our function to stand in for `target`, and to fall back to it.

        `verify` will compare the two on `cases`. `probing` holds the other fields of a `Probe`. If
        this release lacks an optional `target`, our function stays as it is.
        """
        theirs = self.find(target, probing.get("optional", False))

        def decorate(function: Any) -> Any:
            if theirs is None:
                self.lacks(target)
                return function
            ours = or_host(theirs, self.name_of(target))(function)
            self.probes[target] = Probe(ours, theirs, cases, **probing)
            return ours

        return decorate

    def lacks(self, target: str, name: str | None = None) -> None:
        """Notes in `call_counts()`, under `name` or its own, that this release has no `target`."""
        note_left(name or self.name_of(target), f"{self} has no {target.replace(':', '.')}")

    def verify(self, *targets: str) -> None:
        """Compares each of our functions with the trainer's, or only those for `targets`.

        One that gives other results raises ImportError, or if it is optional is left to the
        trainer. One whose arguments cannot be bound is always left to the trainer.
        """
        refused = []
        for target in targets or self.probes:
            probe, name = self.probes[target], target.partition(":")[2]
            ours = probe.ours
            cause = ours.binding.obstacle or probe.difference()
            if cause and not ours.binding.obstacle and (extra := probe.extra_results()):
                ours.extra_results += extra
                cause = probe.difference()
            if cause and (probe.optional or ours.binding.obstacle):
                ours.refusal = f"in {self} it is not as it was tested ({cause})"
                say(f"{name} is left to the trainer: {ours.refusal}")
                note_left(ours.counted_as, ours.refusal)
            elif cause:
                refused.append(f"{name} ({cause})")
        if refused:
            raise self.mismatch(refused)

    def mismatch(self, names: list[str]) -> ImportError:
        """Makes the error for functions that differ from those the adapter was tested against."""
        return ImportError(
            f"{self} does not have the {', '.join(names)} that rlhf_ext was tested against, so the "
            f"results could differ, and nothing was changed. Install {self.distribution} "
            f"{self.tested}, or go on without the adapter."
        )
