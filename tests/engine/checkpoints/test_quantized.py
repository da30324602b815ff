"""Checkpoints that other libraries quantized, against what those libraries make of them."""

import json
import logging
import shutil
import tracemalloc
from collections import deque

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.checkpoints.quantized.storage import Storage
from slipstream_engine.checkpoints.reading import read_checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions
from slipstream_engine.quantization import quantize
from tests.engine.checkpoints.test_converted import convert
from tests.reference import FAMILIES, IDS, QUANTIZED, digest
from tests.support.embedders import modules
from tests.support.folders import refused, tensors_of
from tests.support.recipes import as_floats
from tests.support.scoring import score

SAMPLES = sorted(path.name for path in QUANTIZED.iterdir())
UP = "model.layers.0.mlp.up_proj"
OUT_ZEROS = "model.layers.0.self_attn.o_proj.qzeros"
BLOCKS, SCALES = (f"model.layers.0.mlp.experts.down_proj_{x}" for x in ("blocks", "scales"))
DOWN_ORDER = "model.layers.0.mlp.down_proj.g_idx"


def expected(name):
    return json.loads((QUANTIZED / name / "expected.json").read_text())


def changed(name, folder, edit=None, **settings):
    """A copy, with `settings` in its quantization_config."""
    shutil.copytree(QUANTIZED / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    if edit:
        edit(tensors := load_file(folder / "model.safetensors"))
        save_file(tensors, folder / "model.safetensors")
    return folder


def recipes_of(model, **options):
    tensors = tensors_of(model, **options).items()
    return {name.removeprefix("layers/0/"): x.recipe for name, x in tensors if x.values.ndim == 2}


def digests_of(model, source=None):
    config, found = find_model(str(model)).model_config(), {}
    for name, tensor in tensors_of(model, source).items():
        if tensor.values.ndim == 2:
            weights = tensor.values if tensor.recipe == "none" else as_floats(tensor)
            found[name] = digest(name, weights[:, : config.tensors()[name][1]])
    return found


def peak_of_reading(model):
    checkpoint = find_model(str(model))
    stream = read_checkpoint(checkpoint, checkpoint.model_config(), EngineOptions())
    next(stream)
    tracemalloc.start()
    deque(stream, maxlen=0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


@pytest.fixture
def unconverted(monkeypatch):
    """What the kernels cannot keep stays in floats, as it is before any rounding of ours."""
    monkeypatch.setattr(Storage, "quantization", lambda self, asked: "none")


@pytest.mark.parametrize("name", SAMPLES)
def test_the_weights_are_exactly_those_of_the_library(name, unconverted):
    assert digests_of(QUANTIZED / name) == expected(name)["digests"]


def test_an_embedding_model_may_be_quantized_as_a_bare_decoder(tmp_path, unconverted):
    def bare(tensors):
        tensors.update({name.removeprefix("model."): tensors.pop(name) for name in list(tensors)})

    config = changed("compressed-mixed", tmp_path, bare) / "config.json"
    config.write_text(config.read_text().replace('"model.', '"'))
    (tmp_path / "modules.json").write_text(json.dumps(modules("Transformer", "Pooling")))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text("{}")
    digests = expected("compressed-mixed")["digests"]
    assert digests_of(tmp_path) == {name: x for name, x in digests.items() if name != "head"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shards"),
    [
        *[("compressed-phi3", 1), ("compressed-mixed", 2), ("awq", 2), ("compressed-experts", 1)],
        *[("mxfp4", 2), ("compressed-qwen3.5-moe", 2), ("compressed-gemma4-moe", 1)],
    ],
)
def test_they_score_as_in_transformers(name, shards, unconverted):
    layout = {"tensor_parallel_size": shards, "cpu_kernels": "reference"}
    found = score(QUANTIZED / name, ids=IDS[:16], **layout)
    np.testing.assert_allclose(found[:, 3:6], expected(name)["scores"], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq", "awq-experts", "compressed-w8a8", "mxfp4"])
def test_the_cpu_kernels_take_them(name):
    """These kernels round their activations, so they are only close."""
    found = score(QUANTIZED / name, ids=IDS[:16])
    assert np.abs(found[:, 3:6] - expected(name)["scores"]).mean() < 0.03


def test_each_matrix_is_kept_converted_or_left_and_one_line_says_so(caplog):
    caplog.set_level(logging.INFO)
    kept = {"head": "int8", "value": "none", "down": "int4-g128"}
    kept |= {"attention_out": "int4-g64", "gate": "int4-g32", "up": "int4-g32"}
    for asked, becomes in [("none", "int8"), ("w8a8", "w8a8")]:
        converted = dict.fromkeys(("embedding", "query", "key"), becomes)
        assert recipes_of(QUANTIZED / "compressed-mixed", quantization=asked) == kept | converted
    assert "1 converted from int4 in groups of 16 to w8a8" in caplog.text
    assert set(recipes_of(QUANTIZED / "compressed-w8a8", quantization="int4").values()) == {
        "int8",
        "none",
    }
    assert (
        "Matrices of this compressed-tensors checkpoint: 7 kept as int8, 2 left unquantized; "
        "--quantization changes none of them; its quantization of activations is not applied"
    ) in caplog.messages


def test_fp8_becomes_what_its_exact_weights_would(monkeypatch):
    found = tensors_of(QUANTIZED / "fp8-experts")
    monkeypatch.setattr(Storage, "quantization", lambda self, asked: "none")
    exact = tensors_of(QUANTIZED / "fp8-experts")[name := "layers/0/experts/2/expert_down"]
    np.testing.assert_equal(found[name], quantize(exact.values, "int8"))
    assert found["layers/0/attention_out"].recipe == found["layers/0/router"].recipe == "none"


@pytest.mark.parametrize("name", ["gptq", "compressed-mixed", "awq-experts", "mxfp4"])
def test_random_weights_have_the_same_recipes_and_shapes(name):
    real, dummy = (
        {key: [np.shape(x) for x in tensor[1:]] + [tensor.recipe] for key, tensor in found.items()}
        for found in (
            tensors_of(QUANTIZED / name),
            tensors_of(QUANTIZED / name / "config.json", load_format="dummy"),
        )
    )
    assert real == dummy


def test_a_conversion_keeps_everything(tmp_path):
    out = convert(model := QUANTIZED / "compressed-mixed", tmp_path / "out")
    np.testing.assert_equal(tensors_of(out), tensors_of(model))


def test_the_sample_of_format_version_2_with_groups_opens():
    """It was made from awq-experts, and must never be written again."""
    assert digests_of("tests/samples/checkpoint-v2-awq") == expected("awq-experts")["digests"]


def test_the_sample_of_format_version_2_with_mxfp4_opens():
    """It was made from mxfp4, and must never be written again."""
    assert digests_of("tests/samples/checkpoint-v2-mxfp4") == expected("mxfp4")["digests"]


def test_beside_mxfp4_the_other_matrices_follow_the_option_even_after_a_conversion(tmp_path):
    found = recipes_of(model := QUANTIZED / "mxfp4", quantization="w8a8")
    assert {recipe for name, recipe in found.items() if "expert" in name} == {"mxfp4"}
    assert (found["query"], found["embedding"], found["router"]) == ("w8a8", "w8a8", "none")
    out = convert(model, tmp_path / "out")
    np.testing.assert_equal(*(tensors_of(x, quantization="w8a8") for x in (out, model)))
    assert find_model(str(out)).model_config() == find_model(str(model)).model_config()


def test_a_stack_of_mxfp4_is_unpacked_an_expert_at_a_time(tmp_path):
    def enlarge(tensors):
        for name, array in tensors.items():
            if ".mlp." in name:
                tensors[name] = np.concatenate([array] * 16)

    config = json.loads((changed("mxfp4", tmp_path, enlarge) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_local_experts": 48}))
    assert peak_of_reading(tmp_path) < 48 * 192 * 32  # A stack's weights, at a byte for each.


def test_quantized_tensors_of_multi_token_prediction_are_skipped(tmp_path, unconverted):
    def add(tensors):
        copies = {x.replace("model.language_model", "mtp"): y.copy() for x, y in tensors.items()}
        tensors.update(copies)

    name = "compressed-qwen3.5-moe"
    assert digests_of(changed(name, tmp_path, add)) == expected(name)["digests"]


def test_experts_that_a_quantizer_left_stacked_load_once_the_config_says_so(tmp_path):
    def stack(tensors):
        for name in [x for x in tensors if ".experts." in x]:
            del tensors[name]
            module = name.partition(".experts.")[0]
            tensors[f"{module}.experts.gate_up_proj"] = np.ones((2, 64, 32), np.float16)
            tensors[f"{module}.experts.down_proj"] = np.ones((2, 32, 32), np.float16)

    name, skipped = "awq-qwen3.5-moe", ["_attn", "shared_expert", "experts"]
    refused(changed(name, tmp_path, stack), "the weights stack them in * list them")
    found = recipes_of(changed(name, tmp_path, stack, modules_to_not_convert=skipped))
    assert found["layers/1/experts/1/expert_up"] == "none"


def test_another_config_need_not_say_how_the_weights_are_stored(tmp_path):
    config = json.loads((QUANTIZED / "awq/config.json").read_text()) | {"quantization_config": None}
    (other := tmp_path / "other.json").write_text(json.dumps(config))
    found = digests_of(QUANTIZED / "awq", {"hf_config_path": str(other)})
    assert found == expected("awq")["digests"]
    (changed("awq", tmp_path / "cut") / "config.json").write_text("{")
    refused(
        tmp_path / "cut", "qweight, but * no quantization_config", {"hf_config_path": str(other)}
    )
    assert tensors_of(tmp_path / "cut", {"hf_config_path": str(QUANTIZED / "awq")})


def test_fp8_scales_may_be_named_weight_scale(tmp_path, unconverted):
    name, file = "fp8-phi3", "model.safetensors"
    content = (QUANTIZED / name / file).read_bytes().replace(b'_scale_inv"', b'_scale"    ')
    (changed(name, tmp_path) / file).write_bytes(content)
    assert digests_of(tmp_path) == expected(name)["digests"]


def test_a_quantized_kv_cache_alone_leaves_a_plain_model(tmp_path):
    settings = {"config_groups": {}, "format": "dense", "kv_cache_scheme": {"type": "float"}}
    config = json.loads((FAMILIES / "qwen3/config.json").read_text())
    config["quantization_config"] = settings | {"quant_method": "compressed-tensors"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    scale = {"model.layers.0.self_attn.k_scale": np.ones(1, np.float32)}
    save_file(
        load_file(FAMILIES / "qwen3/model.safetensors") | scale, tmp_path / "model.safetensors"
    )
    np.testing.assert_equal(
        *(tensors_of(x, quantization="w8a8") for x in (tmp_path, FAMILIES / "qwen3"))
    )


def test_modules_that_span_shards_are_read_one_at_a_time(tmp_path):
    config = json.loads((QUANTIZED / "awq/config.json").read_text())
    config |= {"intermediate_size": 4096, "num_hidden_layers": 24, "layer_types": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = {}
    for name, array in load_file(QUANTIZED / "awq/model.safetensors").items():
        if ".mlp." in name:
            array = np.tile(array, (64, 1) if "down_proj" in name else (1, 64))
        tensors |= {name.replace(".0.", f".{layer}."): array for layer in range(24)}
    file_of = {name: name.rpartition(".")[2] + ".safetensors" for name in tensors}
    for file in set(file_of.values()):
        save_file({x: tensors[x] for x in tensors if file_of[x] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    # The MLPs' 72 matrices take 36 times this product in the files.
    assert peak_of_reading(tmp_path) < 10 * 4096 * 64


def one_group(**weights):
    return {"config_groups": {"only": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "is bitsandbytes"),
        ("awq", {"quant_method": "mxfp4"}, "only for gpt-oss, and this model is qwen2"),
        ("mxfp4", {"quant_method": "fp8"}, "can be MXFP4 or floats, but not FP8"),
        ("awq", {"quant_method": None}, "is missing"),
        ("awq", {"version": "GEMV"}, "version gemv"),
        ("awq", {"zero_point": False}, "zero_point false"),
        ("awq", {"group_size": "big"}, "group_size"),
        ("gptq", {"bits": 3}, "3-bit weights"),
        ("gptq", {"dynamic": {"up": {"bits": 2}}}, "2-bit weights"),
        ("gptq", {"dynamic": {"-:(": {}}}, "is no regex"),
        ("gptq", {"checkpoint_format": "marlin"}, "format marlin"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype int16"),
        ("fp8-phi3", {"fmt": "e5m2"}, "fmt e5m2"),
        ("fp8-phi3", {"scale_fmt": "ue8m0"}, "scale_fmt ue8m0"),
        ("compressed-phi3", one_group() | {"format": "nvfp4-pack-quantized"}, "format nvfp4"),
        ("compressed-phi3", one_group(num_bits=4, type="float"), "FP4 weights"),
        ("compressed-phi3", one_group(num_bits=4, type="nf4"), "value 'nf4'"),
        ("compressed-phi3", one_group(strategy="tensor_group"), "strategy tensor_group"),
        ("compressed-phi3", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("compressed-phi3", {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_a_scheme_that_we_lack_is_named_from_the_config_alone(tmp_path, name, settings, message):
    (changed(name, tmp_path, **settings) / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=message):
        find_model(str(tmp_path)).model_config()


@pytest.mark.parametrize(
    ("edit", "settings", "message"),
    [
        (None, {"group_size": 32}, "qzeros is int32 .1, 8.*groups of 32.*implies int32 .2, 8."),
        (None, {"modules_to_not_convert": None}, "no model.layers.0.self_attn.k_proj.qweight"),
        (None, {"modules_to_not_convert": ["k_proj", "up"]}, "up_proj.qweight, but .* unquantized"),
        (lambda x: x.pop(f"{UP}.scales"), {}, f"have no {UP}.scales"),
        (lambda x: x.update({f"{UP}.lora": x[f"{UP}.scales"]}), {}, "lora, for which the config"),
        (lambda x: x.update({f"{UP}.weight": x[f"{UP}.scales"]}), {}, "weight is stored too"),
    ],
)
def test_headers_that_contradict_the_config_stop_the_first_read(tmp_path, edit, settings, message):
    checkpoint = find_model(str(changed("awq", tmp_path, edit, **settings)))
    with pytest.raises(SetupError, match=message):
        next(read_checkpoint(checkpoint, checkpoint.model_config(), EngineOptions()))


@pytest.mark.parametrize(
    ("name", "edit", "settings", "message"),
    [
        (
            "gptq",
            lambda x: x[OUT_ZEROS].put(0, 1),
            {},
            "has zero points, but the config calls it symmetric",
        ),
        ("gptq", lambda x: x[f"{UP}.qzeros"].fill(0x66666666), {"sym": True}, "confuses gptq"),
        ("gptq-v2-act-order", None, {"desc_act": False}, "g_idx reorders the inputs"),
        ("gptq-v2-act-order", lambda x: x[DOWN_ORDER].put(0, 9), {}, "g_idx names a group"),
        ("gptq", lambda x: x.update({f"{UP}.bias": np.ones(256, "f2")}), {}, "it has a bias"),
        ("awq", lambda x: x[f"{UP}.scales"].put(3, np.inf), {}, "up holds NaN or infinity"),
        ("compressed-mixed", lambda x: x[f"{UP}.weight_shape"].put(1, 31), {}, "weight_shape is"),
        ("mxfp4", lambda x: x[SCALES].put(7, 255), {}, "down_proj: it has a scale of 255, * NaN"),
        ("mxfp4", lambda x: x[SCALES].put(7, 253), {}, "253, which overflows"),
        ("mxfp4", lambda x: x.update({BLOCKS: x[BLOCKS][:, 1:]}), {}, "blocks is uint8 * MXFP4"),
        ("mxfp4", lambda x: x.pop(SCALES), {}, f"have no {SCALES}"),
        ("mxfp4", None, {"modules_to_not_convert": ["experts"]}, "blocks, but * unquantized"),
    ],
)
def test_content_that_contradicts_it_is_named(tmp_path, name, edit, settings, message):
    refused(changed(name, tmp_path, edit, **settings), message)
