"""PEFT's files, read into factors or refused. tests/engine/runtime compares the scores."""

import functools
import json
import logging
import os
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from slipstream_engine.checkpoints.huggingface import read_huggingface
from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.checkpoints.peft import find_adapter, read_adapter
from slipstream_engine.checkpoints.peft_config import LoraConfig
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import plain_name
from slipstream_engine.options import SourceOptions
from tests.engine.checkpoints.test_bucket import run
from tests.reference import ADAPTERS, FAMILIES
from tests.support.adapters import ATTENTION, module_shapes, write_adapter
from tests.support.bucket import serve_bucket
from tests.support.folders import copy_of, tune_in_place
from tests.support.hub import NAME, TOKEN, serve_hub, sha1, use_hub
from tests.support.orbax_trees import write_maxtext

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MISTRAL = FAMILIES / "mistral"
LAYER = "base_model.model.model.layers.1"
A, B = (f"{LAYER}.self_attn.q_proj.lora_{factor}.weight" for factor in "AB")
ZEROS = np.zeros((4, 24), np.float32)


@functools.cache
def base_of(model):
    return find_model(str(model))


def find(source, model=MISTRAL, max_rank=8):
    return find_adapter(str(source), base_of(model), max_rank)


def read(source, model=MISTRAL, dtype="float32"):
    found = find(source, model)
    return read_adapter(found.location, found.digest, base_of(model).model_config(), dtype)


def added(layers, dtype="float32"):
    """What the adapter adds to each matrix, [outputs, inputs], by plain name."""
    found = {}
    for layer, matrices in enumerate(layers):
        for role, (rank, *factors) in matrices.items():
            a, b = (np.float32(np.frombuffer(x, dtype)).reshape(rank, -1) for x in factors)
            found[plain_name(role, layer)] = b.T @ a
    return found


def refused(source, message, **settings):
    """Each `*` in the message stands for any text."""
    with pytest.raises(SetupError, match=".*".join(map(re.escape, message.split("*")))) as caught:
        find(source, **settings)
    assert str(source) in str(caught.value)


def renamed(old, new):
    def edit(tensors):
        tensors.update({name.replace(old, new): tensors.pop(name) for name in list(tensors)})

    return edit


def without(part):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]


def holding(name, array=ZEROS):
    return lambda tensors: tensors.update({name: array})


@pytest.mark.parametrize("family", sorted(x.name for x in FAMILIES.iterdir()))
def test_attention_can_be_adapted_in_every_family(tmp_path, family):
    model = FAMILIES / family
    found = added(read(write_adapter(tmp_path, model, targets=ATTENTION), model))
    roles = ("/query", "/key", "/value", "/output_gate", "/attention_out")
    shapes = base_of(model).model_config().tensors()
    assert {name: x.shape for name, x in found.items()} == {
        name: shape for name, shape in shapes.items() if name.endswith(roles)
    }


@pytest.mark.parametrize("family", ["phi3-partial", "gemma4", "qwen3.5-moe"])
def test_factors_add_what_merging_them_into_the_checkpoint_adds(tmp_path, family):
    model = FAMILIES / family
    targets = sorted({module.rpartition(".")[2] for module in module_shapes(model)})
    adapter = write_adapter(tmp_path / "adapter", model, targets=targets)
    factors = load_file(adapter / WEIGHTS)

    def merge(tensors):
        for module in module_shapes(model):
            a, b = (factors[f"base_model.model.{module}.lora_{x}.weight"] for x in "AB")
            tensors[f"{module}.weight"] = np.float32(tensors[f"{module}.weight"]) + 2 * b @ a

    config, found = base_of(model).model_config(), added(read(adapter, model))
    before = dict(read_huggingface(model, config))
    for name, after in read_huggingface(copy_of(family, tmp_path / "merged", merge), config):
        change = np.float32(after) - np.float32(before[name])
        np.testing.assert_allclose(found.get(name, 0), change, atol=1e-6)


@pytest.mark.parametrize("stored", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-7), ("bfloat16", 2e-3)])
def test_any_float_type_is_read_as_the_models(tmp_path, stored, dtype, error):
    write_adapter(tmp_path, MISTRAL, use_rslora=True, lora_alpha=3)
    tensors = {name: x.astype(stored) for name, x in load_file(tmp_path / WEIGHTS).items()}
    save_file(tensors, tmp_path / WEIGHTS)
    found = added(read(tmp_path, dtype=dtype), dtype)["layers/1/query"]
    np.testing.assert_allclose(
        found, 1.5 * np.float32(tensors[B]) @ np.float32(tensors[A]), 0, error
    )
    assert find(tmp_path).size == sum(x.nbytes for x in tensors.values())


@pytest.mark.parametrize("family", ["gemma3", "gemma3-vision"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("model.layers", "model.language_model.layers"),
        ("model.layers", "language_model.model.layers"),
        ("base_model.model.", ""),
        (".weight", ".default.weight"),
    ],
)
def test_other_spellings_of_the_names_are_read_alike(tmp_path, family, old, new):
    model = FAMILIES / family
    plain = read(write_adapter(tmp_path, model), model)
    assert read(write_adapter(tmp_path, model, edit=renamed(old, new)), model) == plain


@pytest.mark.parametrize("module", ["block_sparse_moe.gate", "mlp.gate"])
def test_a_router_may_have_factors_under_either_name_or_none(tmp_path, module):
    model, a, b = FAMILIES / "mixtral", np.ones((4, 24), np.float32), np.ones((5, 4), np.float32)
    router = {f"{LAYER}.{module}.lora_A.weight": a, f"{LAYER}.{module}.lora_B.weight": b}
    write_adapter(tmp_path, model, targets=["q_proj", "gate"], edit=lambda x: x.update(router))
    found = added(read(tmp_path, model))
    assert (found["layers/1/router"] == 8).all() and "layers/0/router" not in found


def test_factors_that_play_no_part_in_text_are_left_out_with_a_notice(tmp_path, caplog):
    caplog.set_level(logging.INFO, "slipstream_engine")
    find(ADAPTERS / "gemma3-vision/attention", FAMILIES / "gemma3-vision")
    assert re.search("Leaving out the 6 tensors .* for the vision model", caplog.text)
    shared = holding("base_model.model.model.layers.4.self_attn.k_proj.lora_A.weight")
    find(write_adapter(tmp_path, FAMILIES / "gemma4", edit=shared), FAMILIES / "gemma4")
    assert "layers that share another's keys" in caplog.text


def test_patterns_give_ranks_as_in_peft():
    """PEFT chose these files' shapes."""
    model = FAMILIES / "llama3"
    layers = read(ADAPTERS / "llama3/patterns", model)
    ranks = [[layer[role].rank for role in ("query", "key", "value", "up")] for layer in layers]
    assert ranks == [[5, 5, 2, 2], [1, 5, 2, 2]]
    refused(ADAPTERS / "llama3/patterns", "is 4; *--max-lora-rank 5", model=model, max_rank=4)


@pytest.mark.parametrize(
    "settings",
    [
        {"bias": "all", "task_type": "CAUSAL_LM", "lora_dropout": 0.1, "fan_in_fan_out": True},
        {"init_lora_weights": "eva", "eva_config": {"rho": 2.0}, "rank_pattern": None},
        {"target_modules": "all-linear", "unsloth_fixed": True},
        {"target_modules": "^(?!.*vision).*proj"},
        {"layers_to_transform": [], "use_something_new": False, "something_config": None},
        {"alpha_pattern": {"(.*)*(.*)*(.*)*!": 1}},  # Backtracking would never end.
    ],
    ids=str,
)
def test_harmless_settings_change_nothing(tmp_path, settings, caplog):
    plain = read(write_adapter(tmp_path, MISTRAL))
    assert read(write_adapter(tmp_path, MISTRAL, **settings)) == plain and not caplog.text


def test_an_unknown_number_gets_one_warning(tmp_path, caplog):
    read(write_adapter(tmp_path, MISTRAL, lorap_emb_lr=1e-6))
    assert caplog.text.count("lorap_emb_lr") == 1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("peft_type", kind) for kind in ("ADALORA", "IA3", None)),
        *(("init_lora_weights", x) for x in ("pissa_niter_4", "olora", "corda", "loftq", "new")),
        *((key, True) for key in ("use_dora", "lora_bias", "use_qalora", "use_something_new")),
        ("modules_to_save", ["lm_head"]),
        ("trainable_token_indices", [0]),
        ("target_parameters", ["gate_up_proj"]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("alora_invocation_tokens", [5]),
        *((key, {"a": 1}) for key in ("use_bdlora", "arrow_config", "kasa_config", "new_config")),
        *(("r", rank) for rank in (0, 2.5, None, 10**400)),
        ("lora_alpha", float("nan")),
        ("rank_pattern", {"(": 4}),
        ("rank_pattern", {str(x): 4 for x in range(5000)}),
        ("alpha_pattern", {"(?!k)._proj": 4}),
        ("target_modules", 7),
    ],
    ids=lambda x: str(x)[:24],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, key, value):
    refused(write_adapter(tmp_path, MISTRAL, **{key: value}), key)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (dict.clear, "no factors"),
        (without(B), "lacks model.layers.1.self_attn.q_proj.lora_B"),
        (without("layers.1."), "targets model.layers.1.self_attn.q_proj (and 6 more)*lacks"),
        (renamed("layers.1.", "layers.2."), "layers.2.*no such matrix*another base"),
        (renamed("model.layers.1", "model.language_model.layers.1"), "under both"),
        (holding(A.replace(".weight", ".default.weight")), "q_proj.lora_A twice"),
        (holding("base_model.model.lm_head.lora_A.weight"), "lm_head*cannot be adapted"),
        (holding("base_model.model.model.embed_tokens.weight"), "embed_tokens*cannot be adapted"),
        (holding(f"{LAYER}.mlp.experts.0.up_proj.lora_A.weight"), "experts cannot be adapted"),
        (holding(f"{LAYER}.mlp.up_proj.base_layer.bias"), "(bias, lora_bias)"),
        (holding(f"{LAYER}.input_layernorm.weight"), "input_layernorm*not a LoRA factor"),
        (holding(A, np.zeros((3, 24), np.float32)), "[3, 24]*[4, 24]"),
        (holding(A, np.zeros(0, np.float32)), "shape [0]"),
        (holding(A, np.zeros((4, 24), np.int8)), "stored as I8"),
        (holding(A, np.full((4, 24), np.nan, np.float16)), "1.self_attn.q_proj holds NaN"),
        (holding(B, np.full((32, 4), -3e38, np.float32)), "infinity, or is scaled to it"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_wrong_tensors_are_refused(tmp_path, edit, message):
    refused(write_adapter(tmp_path, MISTRAL, edit=edit), message)


@pytest.mark.parametrize(
    "settings",
    [{"layers_to_transform": 0}, {"exclude_modules": ".*1.mlp.*"}, {"target_modules": ["q_proj"]}],
    ids=str,
)
def test_factors_that_peft_would_pass_over_are_refused(tmp_path, settings):
    refused(write_adapter(tmp_path, MISTRAL, **settings), "its config does not target")


def test_shapes_refuse_another_base_and_a_name_only_warns(tmp_path, caplog):
    write_adapter(tmp_path, FAMILIES / "llama2", base_model_name_or_path="org/other")
    refused(tmp_path, "has shape [32, 4]*[16, 4]*another base model (it names org/other)")
    find(write_adapter(tmp_path, MISTRAL, base_model_name_or_path="org/Mistral"))
    assert not caplog.text
    find(write_adapter(tmp_path, MISTRAL, base_model_name_or_path="org/other"))
    assert "was trained on 'org/other'" in caplog.text


@pytest.mark.parametrize(
    ("name", "is_another"),
    [
        ("unsloth/Meta-Llama-3.1-8B-Instruct-unsloth-bnb-4bit", False),
        ("/models/llama-3.1-8b-instruct-quantized.w4a16/", False),
        ("/cache/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/0e9e39f", False),
        ("meta-llama/Llama-3.1-8B", True),
        ("meta-llama/Meta-Llama-3-8B-Instruct", True),
    ],
)
def test_a_copy_of_the_base_is_known_by_its_name(name, is_another):
    settings = LoraConfig(base_model_name_or_path=name)
    assert settings.names_another_base("meta-llama/Llama-3.1-8B-Instruct") == is_another


def test_a_converted_or_quantized_base_takes_the_same_adapter(tmp_path):
    for model in ("tests/samples/checkpoint-v2-int4", "tests/reference/quantized/gptq"):
        layers = read(write_adapter(tmp_path, model), model)
        assert [len(layer) for layer in layers] == [7] * base_of(model).model_config().layers


@pytest.mark.slow
def test_a_maxtext_base_takes_the_same_adapter(tmp_path):
    tree = write_maxtext(MISTRAL, tmp_path / "run", scanned=True, interleaved=True)
    base = find_model(str(tree), SourceOptions(hf_config_path=str(MISTRAL)))
    found = find_adapter(str(write_adapter(tmp_path, MISTRAL)), base, 4)
    assert read_adapter(*found[:2], base.model_config(), "float32") == read(tmp_path)


def with_header(folder, edit):
    content = (folder / WEIGHTS).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    edit(header := json.loads(content[8:end]))
    text = json.dumps(header).encode()
    (folder / WEIGHTS).write_bytes(len(text).to_bytes(8, "little") + text + content[end:])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (CONFIG, lambda x: x[:-1], "not valid JSON"),
        (CONFIG, lambda x: b"[" * 100_000, "not valid JSON"),
        (CONFIG, lambda x: b"[]", "JSON object"),
        (CONFIG, lambda x: x + b" " * 2**20, "larger than 1 MiB"),
        (WEIGHTS, lambda x: b"", "cut short"),
        (WEIGHTS, lambda x: x[:100], "cut short"),
        (WEIGHTS, lambda x: x[:-1], "cut short"),
        (WEIGHTS, lambda x: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (WEIGHTS, lambda x: b"<!DOCTYPE html>", "does not start with"),
        (WEIGHTS, lambda x: x[:8] + b"\xff" + x[9:], "broken header"),
        (WEIGHTS, lambda x: x.replace(b"[0,", b'["",'), "broken header"),
    ],
)
def test_a_broken_file_is_refused(tmp_path, name, change, message):
    file = write_adapter(tmp_path, MISTRAL) / name
    file.write_bytes(change(file.read_bytes()))
    refused(tmp_path, message)


def test_a_wrong_path_is_refused_and_a_pickle_is_never_read(tmp_path):
    refused(tmp_path / "absent", "no such folder")
    refused(tmp_path, f"no {CONFIG}")
    refused(write_adapter(tmp_path, MISTRAL) / WEIGHTS, "give the folder")
    (tmp_path / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    refused(tmp_path, "pickle*save_pretrained() converts it")
    os.mkfifo(tmp_path / WEIGHTS)
    refused(tmp_path, f"no {WEIGHTS}")


def test_a_huge_file_is_judged_by_its_header(tmp_path):
    """The files are sparse, and reading one whole would exhaust the memory."""
    huge, plain = 1 << 39, find(write_adapter(tmp_path, MISTRAL))
    os.truncate(tmp_path / WEIGHTS, huge)
    assert find(tmp_path) == plain
    for entry, message in [({"shape": [4, huge // 32]}, "has shape"), ({}, "do not fit its shape")]:
        entry |= {"data_offsets": [0, huge // 2]}
        with_header(write_adapter(tmp_path, MISTRAL), lambda x, entry=entry: x[A].update(entry))
        os.truncate(tmp_path / WEIGHTS, huge)
        refused(tmp_path, message)
        with pytest.raises(SetupError, match="have changed"):
            read_adapter(*plain[:2], base_of(MISTRAL).model_config(), "float32")
    (tmp_path / WEIGHTS).unlink()


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: tune_in_place(folder / WEIGHTS),
        lambda folder: write_adapter(folder, MISTRAL, lora_alpha=9),
        lambda folder: write_adapter(folder, MISTRAL, edit=renamed("gate_proj", "GATE")),
    ],
)
def test_changed_files_are_not_read_under_the_old_digest(tmp_path, change):
    first = find(folder := write_adapter(tmp_path / "first", MISTRAL))
    assert find(shutil.copytree(folder, tmp_path / "copy")).digest == first.digest
    change(folder)
    with pytest.raises(SetupError, match="have changed since it was loaded"):
        read_adapter(first.location, first.digest, base_of(MISTRAL).model_config(), "float32")


def test_a_link_that_moves_on_leaves_the_adapter_that_was_found(tmp_path):
    first, second = (write_adapter(tmp_path / str(x), MISTRAL, rank=x) for x in (1, 2))
    (latest := tmp_path / "latest").symlink_to(first)
    found = find(latest)
    latest.unlink()
    latest.symlink_to(second)
    layers = read_adapter(found.location, found.digest, base_of(MISTRAL).model_config(), "float32")
    assert (layers[0]["query"].rank, find(latest).rank) == (1, 2)


def test_the_hub_sends_only_what_can_be_used_and_an_adapter_keeps_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    old, new = (write_adapter(tmp_path / str(seed), MISTRAL, seed) for seed in range(2))
    (old / "adapter_model.bin").write_text("A pickle.")
    branches = {"main": old, "new": new}
    with serve_hub(branches) as (address, sent):
        use_hub(address, monkeypatch)
        refused(NAME, "--max-lora-rank 4", max_rank=2)
        with monkeypatch.context() as patch:
            patch.setattr("slipstream_engine.checkpoints.peft._ROOM_FOR_TOWERS", 0)
            refused(NAME, f"{WEIGHTS} has 15,* bytes", max_rank=4)
        assert sent == [CONFIG]
        first = find(NAME)
        assert sent == [CONFIG, WEIGHTS] and first.location.endswith(sha1(bytes(old)))
        branches["main"] = new
        assert find(NAME).digest == find(new).digest != first.digest
        with pytest.raises(SetupError, match=r"nor a model on the .* needs HF_TOKEN\)$"):
            find("org/other")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read(NAME) == read(new)
    assert read_adapter(*first[:2], base_of(MISTRAL).model_config(), "float32") == read(old)


@pytest.mark.slow
def test_a_bucket_gives_what_a_folder_does(tmp_path):
    folders = {x: write_adapter(tmp_path / "adapters" / x, MISTRAL) for x in ("a", "cut", "long")}
    os.truncate(folders["cut"] / WEIGHTS, 10_000)
    os.truncate(folders["long"] / CONFIG, 2**21)
    script = f"""
from slipstream_engine.checkpoints.peft import find_adapter, read_adapter
base = find_model({str(MISTRAL)!r})
for name in ("a/", "cut", "long", "absent"):
    try:
        found = find_adapter("gs://adapters/" + name, base, 4)
        print(*found[:2], len(read_adapter(*found[:2], base.model_config(), "float32")[1]))
    except SetupError as error:
        print(error)
"""
    with serve_bucket(tmp_path) as env:
        whole, cut, long, absent, _ = run(f"exec({script!r})", env, 60).stdout.splitlines()
    assert whole == f"gs://adapters/a {find(folders['a']).digest} 7"
    assert "cut short" in cut and "larger than" in long and f"no {CONFIG}" in absent
