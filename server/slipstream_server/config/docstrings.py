"""Reads the string below each field of a dataclass, which Python does not keep at run time."""

import ast
import dataclasses
import functools
import inspect
import itertools
import textwrap
from typing import Any


@functools.cache
def documented_fields(kind: type) -> list[tuple[dataclasses.Field[Any], str]]:
    """Each field, inherited ones included, with its docstring on one line."""
    texts = {}
    for owner in reversed(kind.__mro__[:-1]):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
        for pair in itertools.pairwise(ast.iter_child_nodes(definition)):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    texts[name] = " ".join(text.split())
    fields = dataclasses.fields(kind)
    if missing := [field.name for field in fields if field.name not in texts]:
        raise TypeError(f"{kind.__name__}.{missing[0]} needs a docstring on the line below it")
    return [(field, texts[field.name]) for field in fields]
