import json
from pathlib import Path


def from_transformers():
    return json.loads(Path(__file__).with_name("transformers.json").read_text())
