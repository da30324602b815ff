"""Writes calls as a model does, for a template that cannot."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from slipstream_server.text.tools.output_spec import (
    ARGS,
    BEGIN_ONE,
    END_ONE,
    END_THINK,
    SEPARATOR,
    ToolCallFormat,
)


def spell_calls(call_format: ToolCallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    """Each function has a `name` and `arguments`."""
    opener, closer = call_format.opener, call_format.closer
    pairs = [(each["name"], _json(each["arguments"])) for each in functions]
    key = "parameters" if call_format is ToolCallFormat.LLAMA else "arguments"
    objects = [f'{{"name": {_json(name)}, "{key}": {arguments}}}' for name, arguments in pairs]
    match call_format:
        case ToolCallFormat.HERMES:
            return "\n".join(f"{opener}\n{each}\n{closer}" for each in objects)
        case ToolCallFormat.LLAMA:
            return "; ".join(objects)
        case ToolCallFormat.MISTRAL:
            return "".join(f"{opener}{name}{ARGS}{arguments}" for name, arguments in pairs)
        case ToolCallFormat.DEEPSEEK:
            calls = (
                f"{BEGIN_ONE}function{SEPARATOR}{name}\n```json\n{arguments}\n```{END_ONE}"
                for name, arguments in pairs
            )
            return opener + "\n".join(calls) + closer
        case _:
            return f"{opener.removesuffix('[')}[{', '.join(objects)}]{closer}"


def _json(value: Any) -> str:
    """Escapes the end of thinking, since templates drop all that comes before it in an answer."""
    return json.dumps(value, ensure_ascii=False).replace(END_THINK, END_THINK.replace("/", r"\/"))
