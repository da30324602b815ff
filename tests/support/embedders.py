"""Changed copies of the embedding model that sentence-transformers saved."""

import json
import shutil

from tests.reference import EMBEDDINGS

VECTORS = json.loads((EMBEDDINGS / "vectors.json").read_text())
POOLING, WHOLE = "1_Pooling/config.json", "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
PROMPTED = {WHOLE: {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}}


def modules(*kinds):
    """In the spelling of older versions, which published models have."""
    return [
        {"path": f"{at}_{kind}" * bool(at), "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]


def embedder(folder, files=()):
    """A dict is merged into the file of its name, and anything else replaces that."""
    shutil.copytree(EMBEDDINGS, folder, dirs_exist_ok=True)
    for name, content in dict(files).items():
        if isinstance(content, dict):
            content = json.loads((folder / name).read_text()) | content
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder
