"""Writes embeddings/: a small random Qwen3 saved by sentence-transformers, and its vectors.

Run it from the project's root, in an environment with sentence-transformers:

    python -m tests.reference.make_embeddings
"""

import json
import shutil
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

from tests.reference import EMBEDDINGS, TEXTS
from tests.reference.make_families import SMALL
from tests.support import tiny_model

MODES = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"


def save_base(folder, template=None):
    torch.manual_seed(0)
    model = transformers.Qwen3Model(transformers.Qwen3Config(**SMALL | {"vocab_size": 261}))
    for weight in model.parameters():
        weight.data.uniform_(0.5, 1.5) if weight.ndim == 1 else weight.data.normal_(0, 0.3)
    model.save_pretrained(folder)
    backend = tiny_model.tokenizer()
    # Like Qwen3-Embedding's, it ends a text with the token that is pooled.
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", tiny_model.EOS)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="</s>", chat_template=template
    ).save_pretrained(folder)


def vectors(model):
    return [[round(x, 6) for x in model.encode(text).tolist()] for text in TEXTS]


def main():
    found = {}
    with tempfile.TemporaryDirectory() as base:
        save_base(base)
        for mode in MODES:
            found[mode] = vectors(
                SentenceTransformer(modules=[Transformer(base), Pooling(24, mode)])
            )
        shutil.rmtree(EMBEDDINGS, ignore_errors=True)
        whole = SentenceTransformer(modules=[Transformer(base), Pooling(24, MODES[0]), Normalize()])
        whole.save(str(EMBEDDINGS), create_model_card=False)
        found["saved"] = vectors(SentenceTransformer(str(EMBEDDINGS)))
        prompt = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
        found["prompted"] = vectors(SentenceTransformer(str(EMBEDDINGS), **prompt))
        # With a chat template, this library saves a model that renders each text as a message.
        save_base(base, TEMPLATE)
        modules = [Transformer(base), Pooling(24, MODES[0]), Normalize()]
        found["chat"] = vectors(chat := SentenceTransformer(modules=modules))
        found["prompted chat"] = vectors(SentenceTransformer(modules=modules, **prompt))
        chat.save(base, create_model_card=False)
        found["chat files"] = {
            name: Path(base, name).read_text()
            for name in ("sentence_bert_config.json", "chat_template.jinja")
        }
    (EMBEDDINGS / "vectors.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main()
