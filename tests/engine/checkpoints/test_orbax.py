"""MaxText's and Gemma's trees, written by code that shares nothing with the readers."""

import functools
import json
import logging
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from slipstream_engine.checkpoints.fetching import fetch_weights
from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.options import SourceOptions
from tests.reference import FAMILIES, from_transformers
from tests.support import tiny_model
from tests.support.folders import copy_of, refused, tensors_of
from tests.support.orbax_trees import write_gemma, write_maxtext
from tests.support.scoring import assert_as_transformers, score

MAXTEXT_LAYOUTS = [
    {"scanned": scanned, "optimizer_state": state, "nnx": nnx}
    for scanned in (True, False)
    for state in (True, False)
    for nnx in (True, False)
]
GEMMA_LAYOUTS = [("gemma", False), ("gemma2", False), ("gemma2", True), ("gemma3", True)]
MISTRAL = FAMILIES / "mistral"


def with_config(folder, **more):
    return {"hf_config_path": str(folder)} | more


def assert_same_weights(tree, folder, **more):
    found, expected = tensors_of(tree, with_config(folder, **more)), tensors_of(folder)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(np.float32(found[name].values), np.float32(tensor.values), 1e-6)


@pytest.mark.parametrize("layout", MAXTEXT_LAYOUTS, ids=str)
def test_each_maxtext_layout_holds_the_same_weights(tmp_path, layout, caplog):
    items = write_maxtext(MISTRAL, tmp_path, **layout, use_zarr3=layout["nnx"])
    with caplog.at_level(logging.INFO, "slipstream_engine"):
        assert_same_weights(items, MISTRAL)
    assert "of training state" in caplog.text or not layout["optimizer_state"]


@pytest.mark.slow
@pytest.mark.usefixtures("default_xla_flags")
@pytest.mark.parametrize("layout", MAXTEXT_LAYOUTS, ids=str)
def test_smollm2_in_each_maxtext_layout_scores_as_transformers(tmp_path, layout):
    reference, interleaved = from_transformers(), layout["optimizer_state"] != layout["nnx"]
    tensors_of(reference["model"])  # Downloads it.
    original = find_model(reference["model"]).config
    # Dividing by 8 is exact in bfloat16, which keeps the optimizer's state small.
    options = {"interleaved": interleaved, "dtype": ml_dtypes.bfloat16}
    items = write_maxtext(original, tmp_path / "run", **layout, **options)
    source = with_config(reference["model"])
    ids = reference["prose"]["ids"][:97]
    found = score(items, source, ids[:-1], max_model_len=128)[range(96), ids[1:]]
    shutil.rmtree(tmp_path / "run")
    np.testing.assert_allclose(found, reference["prose"]["logprobs"][:96], atol=1e-3)


def test_gemma_in_maxtext_scores_as_transformers(tmp_path):
    step = write_maxtext(FAMILIES / "gemma", tmp_path, scanned=True, use_ocdbt=False).parent
    assert_as_transformers(score(step, with_config(FAMILIES / "gemma")), "gemma")


@pytest.mark.parametrize(("name", "transposed"), GEMMA_LAYOUTS)
def test_each_gemma_layout_scores_as_transformers(tmp_path, name, transposed):
    write_gemma(FAMILIES / name, tmp_path, gating_transposed=transposed, use_ocdbt=name != "gemma")
    assert_as_transformers(score(tmp_path, with_config(FAMILIES / name)), name)


def test_a_gemma_release_has_its_tokenizer_beside_it_and_may_see_images(tmp_path):
    def add_vision(tree):
        tree["SigLiPFromPatches_0/siglip_encoder/embedding"] = {"bias": np.ones(3, "f")}
        tree["transformer/embedder/mm_input_projection"] = {"w": np.ones((3, 24), "f")}

    gemma = FAMILIES / "gemma3"
    release = write_gemma(gemma, tmp_path / "4b-it", gating_transposed=True, edit=add_vision)
    assert_same_weights(release, gemma)
    (tmp_path / "tokenizer.model").touch()
    assert find_model(str(release), SourceOptions(**with_config(gemma))).tokenizer == tmp_path
    text = tiny_model.write(tmp_path / "text")  # What a flag brings comes first.
    assert find_model(str(release), SourceOptions(**with_config(text))).tokenizer == text
    larger = copy_of("gemma3", tmp_path / "larger", vocab_size=101 + 64)
    refused(release, "64 tokens for images*a preset", with_config(larger))
    refused(release, "is a Gemma release, and the config is for mistral", with_config(MISTRAL))
    refused(release, "layer_0/attn/kv_einsum has shape", with_config(FAMILIES / "gemma2"))


def test_untrained_weights_of_llama_3_1_must_be_told_their_rope_order(tiny_folder, tmp_path):
    items = write_maxtext(tiny_folder, tmp_path, scanned=False, interleaved=True)
    refused(items, "pass --rope-order interleaved*Meta's*3.3", with_config(tiny_folder))
    assert_same_weights(items, tiny_folder, rope_order="interleaved")
    with pytest.raises(AssertionError):
        assert_same_weights(items, tiny_folder, rope_order="halves")


@pytest.mark.slow
@pytest.mark.parametrize(("order", "wrong"), [("halves", "interleaved"), ("interleaved", "halves")])
def test_trained_weights_show_their_rope_order(tmp_path, order, wrong):
    """Ten of SmolLM2's layers under Llama 3.3's scaling, for which both orders are in use."""
    fetch_weights(smol := find_model(from_transformers()["model"]))
    config = json.loads((smol.config / "config.json").read_text())
    weights = load_file(smol.config / "model.safetensors")
    weights = {k: x for k, x in weights.items() if not re.search(r"layers\.\d\d", k)}
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"][:100]
    config |= {"num_hidden_layers": 10, "vocab_size": 100, "head_dim": 64}
    config["rope_scaling"] = tiny_model.CONFIG["rope_scaling"]
    folder = tiny_model.write(tmp_path / "model", weights, **config)
    layout = {"scanned": order == "halves", "interleaved": order == "interleaved"}
    items = write_maxtext(folder, tmp_path / "run", **layout, dtype=ml_dtypes.bfloat16)
    assert_same_weights(items, folder)
    refused(items, f"trained with RoPE's order {order}", with_config(folder, rope_order=wrong))


def test_what_a_tree_needs_beside_it_is_named(tmp_path):
    items = write_maxtext(MISTRAL, tmp_path / "run", scanned=True)
    refused(items, "has no config: pass --hf-config-path*mistral-7b")
    refused(tmp_path / "run", f"give one, such as {items.parent}")
    refused(tmp_path / "run", f"give one, such as {items.parent}", with_config(MISTRAL))
    refused(items, "and not for qwen3", with_config(FAMILIES / "qwen3"))
    refused(items, "has shape [24], but the config implies [4096]", with_config("mistral-7b-v0.2"))
    tied = copy_of("mistral", tmp_path / "tied", tie_word_embeddings=True)
    refused(items, "differs from the embedding", with_config(tied))
    tiny_model.write(tmp_path / "text")
    options = SourceOptions(hf_config_path="mistral-7b-v0.2", tokenizer=str(tmp_path / "text"))
    assert find_model(str(items), options).tokenizer == tmp_path / "text"


def put(path, value):
    def edit(tree):
        *branches, leaf = path.split("/")
        node = functools.reduce(
            lambda node, key: node.setdefault(key, {}), branches, tree["params"]
        )
        node.pop(leaf) if value is None else node.update({leaf: value})

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (put("params/decoder/logits_dense", None), "no tensor decoder/logits_dense/kernel"),
        (put("params/decoder/layers/mlp/wo/bias", np.ones(24, "f")), "mlp/wo/bias*no place"),
        (put("params/decoder/layers/mlp/wo/kernel", np.ones((40, 2, 24), "i1")), "stored as int8"),
        (put("aqt/decoder/AqtDotGeneral_0/qvalue", np.ones(2, "i1")), "another format (AQT)"),
        (put("params/token_embedder", None), "neither MaxText's checkpoint nor a Gemma release"),
    ],
)
def test_a_wrong_tree_is_named(tmp_path, edit, message):
    refused(
        write_maxtext(MISTRAL, tmp_path, scanned=True, edit=edit), message, with_config(MISTRAL)
    )


@pytest.mark.parametrize("zarr3", [True, False])
def test_a_lost_or_cut_chunk_is_not_taken_for_zeros(tmp_path, zarr3):
    items = write_maxtext(MISTRAL, tmp_path, scanned=True, use_ocdbt=False, use_zarr3=zarr3)
    (chunk,) = (x for x in items.glob("*mlp.wo.kernel/**/0*") if x.is_file())
    chunk.write_bytes(chunk.read_bytes()[:-9])
    refused(items, "cannot read*mlp.wo.kernel", with_config(MISTRAL))
    chunk.unlink()
    refused(items, "cannot read*mlp.wo.kernel", with_config(MISTRAL))
