"""Reads the string below each field of a dataclass, which Python does not keep at run time."""

import ast
import dataclasses
import functools
import inspect
import itertools
import sys
from typing import Any


def documented_fields(kind: type) -> list[tuple[dataclasses.Field[Any], str]]:
    """Each field, inherited ones included, with its docstring on one line."""
    texts: dict[str, str] = {}
    for owner in reversed(kind.__mro__[:-1]):
        texts |= _docstrings_in(owner.__module__)[owner.__name__]
    fields = dataclasses.fields(kind)
    if missing := [field.name for field in fields if field.name not in texts]:
        raise TypeError(f"{kind.__name__}.{missing[0]} needs a docstring on the line below it")
    return [(field, texts[field.name]) for field in fields]


@functools.cache
def _docstrings_in(module: str) -> dict[str, dict[str, str]]:
    """By the name of each top-level class, and then of its field."""
    found: dict[str, dict[str, str]] = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            found[node.name] = texts = {}
            for pair in itertools.pairwise(node.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        texts[name] = " ".join(text.split())
    return found
