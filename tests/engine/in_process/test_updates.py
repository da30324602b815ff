"""New weights, written over random ones, against a fresh load of the same checkpoint."""

import json
import re
import shutil
import zlib
from types import SimpleNamespace

import jax
import ml_dtypes
import numpy as np
import pytest
from jax._src.sharding_impls import GSPMDSharding
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file, save_file

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.checkpoints.reading import read_checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.in_process import on_device, updates
from slipstream_engine.in_process.on_device import DeviceWriter, lower_write, quantize_traced
from slipstream_engine.in_process.on_host import HostWriter
from slipstream_engine.in_process.places import places_of
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_engine.platform.devices import mesh_of
from slipstream_engine.quantization import (
    INT4_GROUPS,
    MXFP4_BIAS,
    MXFP4_MAGNITUDES,
    ZERO_STEPS,
    quantize,
)
from slipstream_engine.weights.loader import load_weights
from slipstream_engine.weights.model import make_model
from tests.reference import EMBEDDINGS, FAMILIES, QUANTIZED
from tests.support import scoring

EVERY_FAMILY = sorted(x.name for x in FAMILIES.iterdir())
EVERY_QUANTIZED = sorted(x.name for x in QUANTIZED.iterdir())
KEY = "model.layers.0.self_attn.k_proj.weight"


def loaded(folder, shards=1, **options):
    """An executor's model and weights, with no program."""
    checkpoint = find_model(str(folder), SourceOptions(skip_tokenizer_init=True))
    config, options = checkpoint.model_config(), checkpoint.resolve(EngineOptions(**options))
    model = make_model(config, mesh_of(jax.devices()[:shards]), "cpu", options)
    weights = load_weights(model, read_checkpoint(checkpoint, config, options))
    return SimpleNamespace(model=model, weights=weights, checkpoint=checkpoint)


def update(executor, weights):
    model = executor.model
    writer = (DeviceWriter if model.kernels.name == "reference" else HostWriter)([executor])
    if isinstance(weights, dict):
        checked = updates.from_arrays(model.config, weights, writer.fetch)
    else:
        served, source = executor.checkpoint, SourceOptions()
        checked = updates.from_checkpoint(weights, served, source, model.config, model.quantization)
    writer.write(checked.read())


def tensors_of(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def scattered(tensors):
    """As a trainer has them: on other devices, and split along any axis that divides."""
    mesh = Mesh(np.array(jax.devices()[3:0:-2]), ("fsdp",))

    def place(index, array):
        axes = [at for at, size in enumerate(array.shape) if size % 2 == 0]
        spec = [None] * axes[index % len(axes)] + ["fsdp"] if axes else []
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*spec)))

    return {name: place(*at) for name, at in zip(tensors, enumerate(tensors.values()), strict=True)}


def bytes_of(executor):
    """By shard, since JAX keeps the first copy that it makes of a whole array."""
    shards = (each.data for x in jax.tree.leaves(executor.weights) for each in x.addressable_shards)
    return [zlib.crc32(np.array(shard).tobytes()) for shard in shards]


def saved(folder, original, tensors, **config):
    folder.mkdir()
    content = json.loads((original / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(content | config))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_every_family_ends_with_the_bytes_of_a_fresh_load(family):
    folder = FAMILIES / family
    for shards, quantization in [(1, "none"), (2, "int8"), (1, "w8a8"), (2, "int4")]:
        options = {"shards": shards, "quantization": quantization}
        executor, fresh = loaded(folder, load_format="dummy", **options), loaded(folder, **options)
        assert bytes_of(executor) != bytes_of(fresh)
        update(executor, scattered(tensors_of(folder)) if shards > 1 else tensors_of(folder))
        assert bytes_of(executor) == bytes_of(fresh), options


@pytest.mark.parametrize(
    ("family", "quantization", "shards"),
    [
        ("mixtral-fused", "int8", 2),
        *(
            pytest.param(family, *rest, marks=pytest.mark.slow)
            for family in ("gemma4-moe", "gpt-oss-odd", "phi3-partial", "qwen3.5-moe")
            for rest in (("none", 1), ("int8", 2))
        ),
    ],
)
def test_an_accelerator_writes_the_same_bytes_without_the_host(
    family, quantization, shards, monkeypatch
):
    folder = FAMILIES / family
    options = {"shards": shards, "quantization": quantization, "cpu_kernels": "reference"}
    executor, given = loaded(folder, load_format="dummy", **options), scattered(tensors_of(folder))
    fetched, kind = [], type(next(iter(given.values())))
    value = kind._value
    with monkeypatch.context() as patch:  # A CPU's transfers are exempt from JAX's guard.
        spy = property(lambda array: fetched.append(array.size) or value.fget(array))
        patch.setattr(kind, "_value", spy)
        update(executor, given)
    assert set(fetched) == {1}  # Each tensor's largest magnitude.
    assert bytes_of(executor) == bytes_of(loaded(folder, **options))
    for name, array in tensors_of(folder).items():
        np.testing.assert_array_equal(given[name], array)


def held_as(kind, array):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = Mesh(np.reshape(jax.devices()[:3:-1], (2, 2)), ("x", "y"), (axis_type,) * 2)
    split = NamedSharding(mesh, PartitionSpec(None, ("y", "x")))
    if kind == "offloaded":
        split = split.with_memory_kind("pinned_host")
    if kind == "no mesh":
        split = GSPMDSharding(list(mesh.devices.flat), split._to_xla_hlo_sharding(2))
    with jax.enable_x64(kind == "float64"):
        return jax.device_put(array.astype(np.float64 if kind == "float64" else np.float32), split)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_an_array_may_be_held_in_any_way_and_donated_afterwards(kernels):
    executor = loaded(FAMILIES / "llama3", 2, cpu_kernels=kernels)
    key, expected = tensors_of(FAMILIES / "llama3")[KEY], bytes_of(executor)
    for kind in ("explicit", "offloaded", "no mesh", "float64"):
        update(executor, {KEY: held_as("explicit", -key)})
        assert bytes_of(executor) != expected
        update(executor, {KEY: (given := held_as(kind, key))})
        if kind == "explicit":
            jax.jit(jax.numpy.negative, donate_argnums=0)(given)
            assert given.is_deleted()
        assert bytes_of(executor) == expected, kind


@pytest.mark.parametrize("at", [0, 77, -1])
def test_one_nan_is_found_in_a_large_array_on_a_device(tmp_path, at):
    """XLA reduces a large array in another way than a small one."""
    wide = saved(tmp_path / "wide", FAMILIES / "llama3", {}, intermediate_size=4096)
    config = find_model(str(wide), SourceOptions(skip_tokenizer_init=True)).model_config()
    array = np.ones((4096, 24), np.float32)
    array.flat[at] = np.nan
    weights = {"model.layers.0.mlp.up_proj.weight": jax.numpy.array(array)}
    with pytest.raises(ValueError, match="holds NaN"):
        updates.from_arrays(config, weights, lambda x: x)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_updated_weights_score_as_transformers_does(kernels):
    folder = FAMILIES / "llama3"
    executor = scoring.load(folder, load_format="dummy", cpu_kernels=kernels)
    update(executor, jax.device_put(tensors_of(folder)))
    logprobs = np.concatenate(list(scoring.logprobs_of(executor, scoring.IDS)))
    scoring.assert_as_transformers(logprobs, "llama3")


@pytest.mark.parametrize(
    ("kernels", "quantization"),
    [("auto", "none"), ("auto", "int8"), ("auto", "int4"), ("reference", "int4")],
)
def test_one_tensor_leaves_those_that_it_is_fused_with(tmp_path, kernels, quantization):
    folder, options = FAMILIES / "llama3", {"quantization": quantization, "cpu_kernels": kernels}
    executor, tensors = loaded(folder, 2, **options), tensors_of(folder)
    new = {KEY: np.asfortranarray(tensors[KEY][::-1], np.float64)}
    update(executor, new)
    changed = saved(tmp_path / "new", folder, tensors | {KEY: tensors[KEY][::-1].copy()})
    assert bytes_of(executor) == bytes_of(loaded(changed, 2, **options))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_a_tensor_of_many_blocks_is_rounded_and_packed_as_in_a_load(tmp_path, dtype):
    folder, rng = FAMILIES / "llama3", np.random.default_rng(0)
    tensors = tensors_of(folder)
    for name, array in tensors.items():
        if ".mlp." in name:
            shape = [size if size == len(tensors[KEY].T) else 30_001 for size in array.shape]
            tensors[name] = rng.normal(size=shape).astype(dtype)
            tensors[name][3] = 0
    wide = saved(tmp_path / "wide", folder, tensors, intermediate_size=30_001)
    executor = loaded(wide, quantization="int8", load_format="dummy")
    update(executor, tensors)
    assert bytes_of(executor) == bytes_of(loaded(wide, quantization="int8"))


@pytest.mark.parametrize("name", EVERY_QUANTIZED)
def test_a_quantized_checkpoint_is_written_as_it_is_stored(name):
    executor = loaded(QUANTIZED / name, load_format="dummy")
    update(executor, QUANTIZED / name)
    assert bytes_of(executor) == bytes_of(loaded(QUANTIZED / name))


def restored(tensor):
    recipe, *arrays = tensor
    values, scales = (np.asarray(x).astype(np.float32) for x in arrays[:2])
    if recipe not in INT4_GROUPS:
        return values * scales[:, None]
    groups = values.reshape(*scales.shape, -1)
    if recipe == "mxfp4":
        groups = np.sign(groups) * MXFP4_MAGNITUDES[abs(groups).astype(int)]
        return (groups * 2 ** (scales - MXFP4_BIAS)[..., None]).reshape(values.shape)
    zeros = np.asarray(tensor.zeros)[..., None] / ZERO_STEPS
    return ((groups - zeros) * scales[..., None]).reshape(values.shape)


@pytest.mark.parametrize("recipe", ["w8a8", *INT4_GROUPS])
def test_a_device_rounds_as_the_host_does(recipe, monkeypatch):
    monkeypatch.setattr(on_device, "_ELEMENTS_AT_ONCE", 1)  # Two runs and part of a third.
    weights = np.random.default_rng(0).normal(size=(72, 300)).astype(np.float32)
    weights[5] = 0
    on_host = restored(quantize(weights, recipe))
    arrays = jax.jit(lambda x: quantize_traced(x, recipe)[1:])(weights)
    traced = restored(quantize(weights, recipe)._make((recipe, *arrays)))
    assert np.isclose(traced, on_host, atol=1e-4).mean() > 0.99
    if recipe != "w8a8":  # Its weights are rotated.
        assert np.std(on_host[:, :300] - weights) < 0.13


@pytest.mark.parametrize("quantization", ["int8", "w8a8", "int4"])
def test_a_device_needs_less_scratch_than_the_tensor_takes(tmp_path, quantization):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336}
    folder = saved(tmp_path / "large", FAMILIES / "llama3", {}, **sizes)
    checkpoint = find_model(str(folder), SourceOptions(skip_tokenizer_init=True))
    options = checkpoint.resolve(EngineOptions(quantization=quantization, cpu_kernels="reference"))
    model = make_model(checkpoint.model_config(), mesh_of(jax.devices()[:2]), "cpu", options)
    place = places_of(model)["layers/1/down"]
    types = (model.replicated(place.part.shape, np.float32), None, None)
    memory = lower_write(model, place, "none", types).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 3 * 4096 * 14336


def test_weights_that_were_mxfp4_stay_exact():
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 8, (8, 6, 32)).clip(max=np.arange(8)[:, None, None])
    signed = MXFP4_MAGNITUDES[levels] * rng.choice([-1, 1], levels.shape)
    weights = (signed * 2.0 ** rng.integers(-20, 20, (8, 6, 1))).reshape(8, -1)
    np.testing.assert_array_equal(restored(quantize(weights, "mxfp4")), weights)


def deleted(array):
    (gone := jax.numpy.array(array)).delete()
    return gone


def with_one(value):
    def change(array):
        array = array.astype(np.float32)
        array[-1, -1] = value
        return array

    return change


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (with_one(np.nan), ValueError, "holds NaN or infinity"),
        (lambda x: jax.numpy.array(with_one(np.nan)(x)), ValueError, "holds NaN or infinity"),
        (with_one(-np.inf), ValueError, "holds NaN or infinity"),
        (with_one(3e38), ValueError, "holds 3e+38, which is too large"),
        (np.transpose, ValueError, "it is transposed"),
        (lambda x: x.astype(np.int8), TypeError, "is in int8"),
        (lambda x: x.tolist(), TypeError, "not a list"),
        (deleted, ValueError, "has been deleted"),
    ],
)
def test_a_bad_last_tensor_changes_nothing(kernels, change, error, message):
    executor = loaded(FAMILIES / "llama3", load_format="dummy", cpu_kernels=kernels)
    before, tensors = bytes_of(executor), tensors_of(FAMILIES / "llama3")
    tensors[KEY] = change(tensors.pop(KEY))
    with pytest.raises(error, match=f"{KEY}.*{re.escape(message)}"):
        update(executor, tensors)
    assert bytes_of(executor) == before


def test_names_are_checked():
    executor, tensors = loaded(FAMILIES / "gemma"), tensors_of(FAMILIES / "gemma")
    embedding = tensors["model.embed_tokens.weight"]
    for given, message in [
        ({}, "none of this model's tensors"),
        ({KEY.removesuffix("t"): tensors[KEY]}, f"did you mean {KEY}"),
        ({KEY: tensors[KEY], f"language_model.{KEY}": tensors[KEY]}, "are the same weights"),
        (tensors | {"lm_head.weight": -embedding}, "this model ties them"),
    ]:
        with pytest.raises(ValueError, match=message):
            update(executor, given)
    before = bytes_of(executor)
    update(executor, {"lm_head.weight": -embedding})
    assert bytes_of(executor) != before
    update(executor, tensors | {"lm_head.weight": embedding.copy()})
    assert bytes_of(executor) == before


def test_a_checkpoint_is_checked_whole_before_any_of_it_is_written(tmp_path):
    folder = FAMILIES / "llama3"
    executor, tensors = loaded(folder, load_format="dummy"), tensors_of(folder)
    before, last = bytes_of(executor), "model.norm.weight"
    nan = saved(tmp_path / "nan", folder, tensors | {last: tensors[last] * np.nan})
    other = saved(tmp_path / "other", folder, tensors, rms_norm_eps=0.5)
    short = saved(tmp_path / "short", folder, {KEY: tensors[KEY]})
    for path, error, message in [
        (nan, ValueError, "final_norm holds NaN"),
        (other, ValueError, "its config differs in norm_epsilon"),
        (short, SetupError, "have no tensor"),
        (tmp_path / "none", SetupError, "there is no folder"),
    ]:
        with pytest.raises(error, match=message):
            update(executor, path)
    assert bytes_of(executor) == before

    (bare := tmp_path / "bare").mkdir()
    shutil.copy(folder / "model.safetensors", bare)
    update(executor, bare)
    assert bytes_of(executor) == bytes_of(loaded(folder))


def test_an_embedding_model_takes_bare_names_and_leaves_out_a_head():
    executor, tensors = loaded(EMBEDDINGS, load_format="dummy"), tensors_of(EMBEDDINGS)
    update(executor, tensors)
    assert bytes_of(executor) == (expected := bytes_of(loaded(EMBEDDINGS)))
    head = {"lm_head.weight": -tensors["embed_tokens.weight"]}
    update(executor, head | {KEY: tensors[KEY.removeprefix("model.")]})
    assert bytes_of(executor) == expected
