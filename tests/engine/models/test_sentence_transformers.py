"""An embedding model's files: each setting is honoured, or refused by name."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.checkpoints.writing import write_converted
from slipstream_engine.contract import Pooling
from slipstream_engine.errors import SetupError
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions
from tests.reference import EMBEDDINGS
from tests.support.embedders import POOLING, PROMPTED, TRANSFORMER, WHOLE, embedder, modules
from tests.support.folders import copy_of, refused, tensors_of

OWN_CODE = [*modules("Transformer"), {"path": "1_Pooling", "type": "mine.Pooling"}]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules.json": modules("Transformer", "Pooling", "Dense")}, "module 2, Dense, is not"),
        ({"modules.json": modules("Transformer", "WeightedLayerPooling")}, "WeightedLayerPooling"),
        ({"modules.json": OWN_CODE}, "mine.Pooling, is not supported"),
        ({"modules.json": [{"type": "a", "path": "../b"}]}, "outside its own"),
        ({"modules.json": "[1"}, "is no list of modules"),
        ({"modules.json": []}, "architectures names Qwen3Model*modules.json"),
        ({POOLING: {"pooling_mode": ["mean", "max"]}}, "pooling_mode*only one of"),
        ({POOLING: {"embedding_dimension": 25}}, "embedding_dimension=25"),
        ({POOLING: {"pooling_mode": "mean", "include_prompt": False}} | PROMPTED, "include_prompt"),
        ({"2_Normalize/config.json": {"module_input_name": "token_embeddings"}}, "in Normalize"),
        ({TRANSFORMER: {"do_lower_case": True}}, "do_lower_case=True"),
        ({TRANSFORMER: {"modality_config": {"image": {"method": "a"}}}}, "modality_config, image"),
        ({WHOLE: {"truncate_dim": 8}}, "truncate_dim"),
        ({WHOLE: {"default_prompt_name": "other"}}, "not among the prompts"),
        ({"config.json": {"auto_map": {"AutoModel": "a.Qwen3Model"}}}, "own code"),
        ({"config.json": {"is_causal": False}}, "only causal attention"),
    ],
)
def test_what_would_change_the_vectors_is_refused(tmp_path, files, message):
    refused(embedder(tmp_path, files), message)


def test_the_older_files_of_published_models(tmp_path):
    flags = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    files = {
        "modules.json": modules("Transformer", "Pooling", "Normalize"),
        POOLING: json.dumps({"word_embedding_dimension": 24, "include_prompt": True} | flags),
        TRANSFORMER: json.dumps({"max_seq_length": 100, "do_lower_case": False}),
        "config.json": {"architectures": ["Qwen3ForCausalLM"]},
    }
    (embedder(tmp_path, files) / "2_Normalize/config.json").unlink()
    config = read_config(tmp_path)
    assert config.pooling == Pooling(mode="lasttoken", dimensions=24, normalize=True)
    assert config.max_positions == 100


def test_a_reranker_is_still_a_language_model(tmp_path):
    copy_of("qwen3", tmp_path)
    (tmp_path / "modules.json").write_text(json.dumps(modules("Transformer", "LogitScore")))
    assert read_config(tmp_path).pooling is None


def test_tensors_may_have_the_prefix_and_a_head(tmp_path):
    bare = load_file(embedder(tmp_path) / "model.safetensors")
    whole = {f"model.{name}": x for name, x in bare.items()}
    save_file(
        whole | {"lm_head.weight": -bare["embed_tokens.weight"]}, tmp_path / "model.safetensors"
    )
    expected, found = tensors_of(EMBEDDINGS), tensors_of(tmp_path)
    assert "head" not in found and found.keys() == expected.keys()
    assert all(np.array_equal(found[name].values, expected[name].values) for name in found)


def test_it_is_not_converted_into_a_language_model(tmp_path):
    with pytest.raises(SetupError, match="is an embedding model"):
        write_converted(
            find_model(str(EMBEDDINGS)), EngineOptions(), {}, str(tmp_path), overwrite=True
        )
