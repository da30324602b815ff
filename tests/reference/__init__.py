import json
import zlib
from pathlib import Path

FAMILIES = Path(__file__).with_name("families")
QUANTIZED = Path(__file__).with_name("quantized")
ADAPTERS = Path(__file__).with_name("adapters")
EMBEDDINGS = Path(__file__).with_name("embeddings")
TEXTS = ["a", " Hé, what is a slipstream? ", "The air behind a fast vehicle moves with it. " * 2]
IDS = [(37 * index**2 + 5 * index + 11) % 101 for index in range(72)]
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "A city's weather now.",
        "parameters": _CITY,
    },
}


def from_transformers():
    return json.loads(Path(__file__).with_name("transformers.json").read_text())


def family_scores(name, which="whole"):
    return json.loads((FAMILIES / name / "scores.json").read_text())[which]


def digest(name, weights):
    """Of a matrix's float32 values. Partial RoPE reorders queries and keys, so they are sorted."""
    rows = [(row + 0).tobytes() for row in weights.astype("<f4")]  # Adding turns -0 into 0.
    rows = sorted(rows) if name.endswith(("query", "key")) else rows
    return f"{zlib.crc32(b''.join(rows)):08x}"


def stored_chats(name):
    return json.loads((Path(__file__).with_name("chats") / f"{name}.json").read_text())


def with_fixed_date(template):
    """A template that prints today's date would give other prompts and answers each day."""
    return "{% macro strftime_now(pattern) %}1 July 2025{% endmacro %}" + template
