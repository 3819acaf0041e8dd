"""What a trainer's function is, read from its source."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

# What these hold changes no result, or differs between versions of Python.
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "msg"}


def _tree(function: Callable[..., Any]) -> ast.AST:
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


def fingerprint(function: Callable[..., Any]) -> str:
    """Hashes a function's code, ignoring its layout, annotations and messages."""
    return hashlib.sha256(" ".join(_words(_tree(function))).encode()).hexdigest()[:8]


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


def options_read(function: Callable[..., Any]) -> set[str]:
    """The attributes and keys that a function reads from its `self` or its `config`."""
    found = set()
    for node in ast.walk(_tree(function)):
        match node:
            case (
                ast.Attribute(ast.Name("self" | "config"), name)
                | ast.Subscript(ast.Name("config"), ast.Constant(str(name)))
                | ast.Call(ast.Attribute(ast.Name("config"), "get"), [ast.Constant(str(name)), *_])
                | ast.Call(ast.Name(), [ast.Name("self" | "config"), ast.Constant(str(name)), *_])
            ):
                found.add(name)
    return found - {"get"}
