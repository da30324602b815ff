"""What becomes of a tool's schema in a template that rewrites it in a syntax of its own."""

import copy
import secrets
from collections.abc import Sequence
from typing import Any

from slipstream_server.text.grammars.schema_faults import subschemas

# Gemma 4's template takes a parameter with one of these names for that keyword, and leaves it out.
_KEYWORDS = ("description", "nullable", "properties", "required", "type")
DISGUISE = f" {secrets.token_hex(8)}"  # The space sorts first, so the names keep their order.


def disguised(tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Such parameters get `DISGUISE` after their names, which must be taken out of the prompt."""
    tools = copy.deepcopy(list(tools))
    for tool in tools:
        for _, schema in subschemas(tool["function"]["parameters"]):
            if isinstance(listed := schema.get("properties"), dict):
                schema["properties"] = {
                    f"{key}{DISGUISE}" if key in _KEYWORDS else key: each
                    for key, each in listed.items()
                }
    return tools


def unknown_keywords(source: str, tools: Sequence[dict[str, Any]]) -> list[str]:
    """The keywords of these tools that the template never mentions, such as `$ref`."""
    schemas = (x for tool in tools for _, x in subschemas(tool["function"]["parameters"]))
    return sorted(key for key in {str(key) for x in schemas for key in x} if key not in source)
