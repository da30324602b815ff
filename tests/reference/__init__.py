import json
from pathlib import Path

FAMILIES = Path(__file__).with_name("families")
IDS = [(37 * index**2 + 5 * index + 11) % 101 for index in range(72)]


def from_transformers():
    return json.loads(Path(__file__).with_name("transformers.json").read_text())


def family_scores(name, which="whole"):
    return json.loads((FAMILIES / name / "scores.json").read_text())[which]
