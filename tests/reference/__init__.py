import json
import zlib
from pathlib import Path

FAMILIES = Path(__file__).with_name("families")
QUANTIZED = Path(__file__).with_name("quantized")
IDS = [(37 * index**2 + 5 * index + 11) % 101 for index in range(72)]


def from_transformers():
    return json.loads(Path(__file__).with_name("transformers.json").read_text())


def family_scores(name, which="whole"):
    return json.loads((FAMILIES / name / "scores.json").read_text())[which]


def digest(name, weights):
    """Of a matrix's float32 values. Partial RoPE reorders queries and keys, so they are sorted."""
    rows = [(row + 0).tobytes() for row in weights.astype("<f4")]  # Adding turns -0 into 0.
    rows = sorted(rows) if name.endswith(("query", "key")) else rows
    return f"{zlib.crc32(b''.join(rows)):08x}"
