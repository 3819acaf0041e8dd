"""Finds a trainer's functions, and checks that they are those an adapter was tested against."""

import ast
import dataclasses
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# What these hold changes no result, or differs between versions of Python.
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "msg"}


def fingerprint(function: Callable[..., Any]) -> str:
    """Hashes a function's code, ignoring its layout, annotations and messages."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    return hashlib.sha256(" ".join(_words(tree)).encode()).hexdigest()[:8]


def _words(node: object) -> Iterator[str]:
    if isinstance(node, list):
        yield "["
        for item in node:
            yield from _words(item)
        yield "]"
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):  # A docstring.
        yield type(node).__name__
        if not isinstance(node, ast.Raise | ast.JoinedStr):
            for field, value in ast.iter_fields(node):
                if field not in _IGNORED_FIELDS:
                    yield from _words(value)


def locate(target: str) -> tuple[Any, str]:
    """Resolves "module:function" or "module:Class.method" to (its module or class, its name)."""
    module, _, path = target.partition(":")
    *classes, name = path.split(".")
    return functools.reduce(getattr, classes, importlib.import_module(module)), name


@dataclasses.dataclass(frozen=True)
class Host:
    """The host: the other trainer (verl, TRL...) that an adapter is for, and its tested version."""

    package: str
    distribution: str
    tested: str

    def __str__(self) -> str:
        try:
            return f"{self.distribution} {importlib.metadata.version(self.distribution)}"
        except importlib.metadata.PackageNotFoundError:
            return self.distribution

    def load(self, expected: Mapping[str, str]) -> dict[str, Any]:
        """Imports the trainer's functions, and raises ImportError if any is not as it was tested.

        `expected` maps each "module:name" to its known fingerprints. The result is keyed by the
        dotted name after the colon.
        """
        if importlib.util.find_spec(self.package) is None:
            raise ModuleNotFoundError(
                f"this adapter needs {self.distribution}, which is not installed; it was tested "
                f"with version {self.tested}",
                name=self.package,
            )
        found, changed = {}, []
        for target, known in expected.items():
            module, _, name = target.partition(":")
            try:
                found[name] = getattr(*locate(target))
                same = self._owns(found[name]) and fingerprint(found[name]) in known.split()
            except ImportError as error:
                if not f"{module}.".startswith(f"{error.name}."):
                    raise ImportError(
                        f"{self} is installed, but {module} does not import: {error}"
                    ) from error
                same = False
            except (
                AttributeError,
                KeyError,
                OSError,
                TypeError,
                SyntaxError,
            ):  # Gone, or has no source.
                same = False
            if not same:
                changed.append(name)
        if changed:
            raise self.mismatch(changed)
        return found

    def _owns(self, function: Any) -> bool:
        """Whether `function`, and all that it wraps, come from the trainer or from torch.

        The fingerprint is of the innermost function, and would miss a third party's wrapper.
        """
        package = function.__globals__["__name__"].partition(".")[0]
        inner = getattr(function, "__wrapped__", None)
        return package in (self.package, "torch") and (inner is None or self._owns(inner))

    def mismatch(self, names: list[str]) -> ImportError:
        """Makes the error for functions that differ from those the adapter was tested against."""
        return ImportError(
            f"{self} does not have the {', '.join(names)} that rlhf_ext was tested against, so the "
            f"results could differ, and nothing was changed. Install {self.distribution} "
            f"{self.tested}, or go on without the adapter."
        )
