"""Our own format: written, read back, damaged, and kept from an earlier version."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

from slipstream_engine.checkpoints import writing
from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.errors import SetupError
from slipstream_engine.models import recipes
from slipstream_engine.options import EngineOptions
from tests.reference import FAMILIES
from tests.support.folders import copy_of, refused, tensors_of
from tests.support.recipes import as_floats, rotated
from tests.support.scoring import assert_as_transformers, score

SAMPLES = Path(__file__).parents[2] / "samples"
QWEN = FAMILIES / "qwen2"
UP = "model.layers.1.mlp.up_proj.weight"


def convert(model, out, quantization="none", overwrite=False):
    options, files = EngineOptions(quantization=quantization), [model / "config.json"]
    small = {file.name: file.read_bytes() for file in files}
    writing.write_converted(find_model(str(model)), options, small, str(out), overwrite=overwrite)
    return out


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("recipe", ["none", "int8", "w8a8", "int4"])
def test_it_holds_what_quantizing_at_load_gives(tmp_path, recipe, monkeypatch):
    monkeypatch.setattr(writing, "_PART_BYTES", 8000)
    out = convert(QWEN, tmp_path / "a 100% #1", recipe)
    assert len(list(out.glob("weights/*"))) > 1
    np.testing.assert_equal(tensors_of(out), tensors_of(QWEN, quantization=recipe))


@pytest.mark.parametrize("layout", [{}, {"tensor_parallel_size": 2, "cpu_kernels": "reference"}])
def test_int8_gives_the_same_logits_on_any_layout(tmp_path, layout):
    found = score(convert(QWEN, tmp_path / "out", "int8"), **layout)
    np.testing.assert_array_equal(found, score(QWEN, quantization="int8", **layout))


def test_it_does_not_tell_where_it_was_written(tmp_path):
    written = contents(convert(QWEN, tmp_path / "out"))
    assert not [path for path, content in written.items() if bytes(tmp_path) in content]


def test_orbax_itself_reads_it(tmp_path):
    tree = ocp.PyTreeCheckpointer().restore(convert(QWEN, tmp_path / "out") / "weights/00000")
    original = load_file(QWEN / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    np.testing.assert_array_equal(tree["layers"]["1"]["up"], original)


@pytest.mark.parametrize(
    ("version", "recipe", "error"),
    [(1, "none", 1e-7), (1, "int8", 0.01), (1, "w8a8", 0.01), (1, "int4", 0.1), (2, "int4", 0.1)],
)
def test_the_samples_of_each_format_version_open(version, recipe, error):
    """These folders were made from the qwen2 family's, and must never be written again."""
    found, originals = tensors_of(SAMPLES / f"checkpoint-v{version}-{recipe}"), tensors_of(QWEN)
    assert found.keys() == originals.keys() and found["layers/0/up"].recipe == recipe
    for name, tensor in found.items():
        original = np.float64(originals[name].values)
        weights = np.float64(tensor.values) if tensor.recipe == "none" else as_floats(tensor)
        weights = rotated(weights) if tensor.recipe == "w8a8" else weights
        difference = weights[..., : original.shape[-1]] - original
        assert np.linalg.norm(difference) < error * np.linalg.norm(original), name


@pytest.mark.slow
def test_int4_of_version_1_keeps_its_answers_whatever_the_rule_is(monkeypatch):
    """The scores are those of the code that wrote the sample."""
    monkeypatch.setattr(recipes, "_loses_most", lambda config, role, layer: role == "down")
    released = [-6.76798, -5.69144, -4.55072, -5.45631, -4.02866, -4.66797]
    found = score(SAMPLES / "checkpoint-v1-int4", cpu_kernels="reference")
    np.testing.assert_allclose(found[::12, 3], released, atol=1e-4)


def test_stored_recipes_and_zero_points_outlast_the_rule(tmp_path, monkeypatch):
    tensors = tensors_of(model := FAMILIES / "granitemoe", quantization="int4")
    for tensor in (x for x in tensors.values() if x.recipe == "int4"):
        tensor.zeros[:] = np.random.default_rng(0).integers(-128, 128, tensor.zeros.shape)
    with mock.patch.object(writing, "read_checkpoint", return_value=tensors.items()):
        out = convert(model, tmp_path / "out", "int4")
    monkeypatch.setattr(recipes, "_loses_most", lambda config, role, layer: True)
    np.testing.assert_equal(tensors_of(out), tensors)
    dummy = tensors_of(out, load_format="dummy")
    assert all(dummy[name].recipe == tensor.recipe for name, tensor in tensors.items())


def test_the_sample_of_format_version_2_with_experts_opens():
    """It was made from the granitemoe family's folder, and must never be written again."""
    original = tensors_of(FAMILIES / "granitemoe", quantization="int8")
    np.testing.assert_equal(tensors_of(SAMPLES / "checkpoint-v2-experts"), original)


def test_a_sample_scores_as_transformers():
    assert_as_transformers(score(SAMPLES / "checkpoint-v1-none"), "qwen2")


def test_only_plain_weights_take_another_recipe(tmp_path):
    plain, rounded = SAMPLES / "checkpoint-v1-none", SAMPLES / "checkpoint-v1-int8"
    np.testing.assert_equal(*(tensors_of(x, quantization="int4") for x in (plain, QWEN)))
    refused(rounded, "is stored in int8, so it cannot become int4", quantization="int4")


def test_nothing_is_overwritten_unasked_and_only_a_conversion_when_asked(tmp_path):
    out, other = convert(QWEN, tmp_path / "out"), copy_of("qwen2", tmp_path / "other")
    before = contents(tmp_path)
    with pytest.raises(SetupError, match="pass --overwrite"):
        convert(QWEN, out, "int8")
    with pytest.raises(SetupError, match="is no converted checkpoint"):
        convert(QWEN, other, overwrite=True)
    with pytest.raises(SetupError, match=r"cannot write .*Not a directory"):
        convert(QWEN, other / "config.json", overwrite=True)
    assert contents(tmp_path) == before
    assert find_model(str(convert(QWEN, out, "int8", overwrite=True))).quantization == "int8"
    assert sorted(tmp_path.iterdir()) == [other, out]


@pytest.mark.parametrize(
    "name",
    [
        *("README.md", "original/config.json", "weights/mine.bin", "weights/00000/epoch.pt"),
        *("weights/00000/d/notes", "weights/00007/_METADATA", "tokenizer.json", "config.json"),
    ],
)
def test_overwrite_spares_a_folder_with_anything_else_in_it(tmp_path, name):
    out = convert(QWEN, tmp_path / "out")
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(SetupError, match="which is no part of a converted checkpoint"):
        convert(QWEN, out, overwrite=True)
    assert contents(tmp_path) == before


def test_overwrite_spares_a_folder_that_only_looks_like_a_conversion(tmp_path):
    (tmp_path / "weights/00000").mkdir(parents=True)
    for name in ("config.json", "weights/00000/epoch.pt"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(SetupError, match="is no converted checkpoint"):
        convert(QWEN, tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_a_released_conversion_is_replaced_and_keeps_its_modes(tmp_path):
    out = Path(shutil.copytree(SAMPLES / "checkpoint-v1-int4", tmp_path / "out"))
    for path in (out, *out.rglob("*")):
        path.chmod(0o750 if path.is_dir() else 0o640)
    (out / "config.json").chmod(0o600)
    assert find_model(str(convert(QWEN, out, "int8", overwrite=True))).quantization == "int8"
    modes = {path: path.stat().st_mode & 0o777 for path in (out, *out.rglob("*"))}
    assert modes.pop(out / "config.json") == 0o600
    assert all(mode == (0o750 if path.is_dir() else 0o640) for path, mode in modes.items())


def test_a_released_conversion_that_was_edited_loses_no_edit(tmp_path):
    out = Path(shutil.copytree(SAMPLES / "checkpoint-v1-int4", tmp_path / "out"))
    (out / "chat_template.jinja").write_text("{{ mine }}")
    convert(QWEN, out, overwrite=True)
    (kept,) = tmp_path.glob("out.replaced-*/chat_template.jinja")
    assert kept.read_text() == "{{ mine }}" and not kept.with_name("config.json").exists()


def test_the_source_is_never_the_output(tmp_path, monkeypatch):
    source = Path(shutil.copytree(SAMPLES / "checkpoint-v1-none", tmp_path / "models/source"))
    (tmp_path / "link").symlink_to(source)
    (view := tmp_path / "view").mkdir()  # A folder of links, as in the hub's cache.
    for path in source.iterdir():
        (view / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    spellings = ("models/source/", "link", "view/../link/.", "models", "link/weights/int4")
    for model, out in [*((source, x) for x in spellings), (Path("link"), source), (view, source)]:
        with pytest.raises(SetupError, match=r"overlaps .* which the conversion reads"):
            convert(model, out, "int4", overwrite=True)
    assert contents(tmp_path) == before
    convert(source, "models/source-int4", "int4")


def test_places_that_cannot_take_it_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for out, cause in [(".", "the working folder"), ("s3://bucket/out", "a folder or a gs://")]:
        with pytest.raises(SetupError, match=cause):
            convert(QWEN, out)
    assert not list(tmp_path.iterdir())
    (tmp_path / "slipstream.json").write_text('{"port": 8000}')
    with pytest.raises(SetupError, match="is no converted checkpoint"):
        convert(QWEN, tmp_path, overwrite=True)


def test_an_interruption_leaves_what_was_there(tmp_path, monkeypatch):
    out, save = convert(QWEN, tmp_path / "out"), writing._save
    before = contents(tmp_path)

    def save_and_stop(folder, arrays):
        save(folder, arrays)
        # What a kill at this moment would leave.
        refused(folder.parents[1], "has no config.json")
        raise KeyboardInterrupt

    monkeypatch.setattr(writing, "_save", save_and_stop)
    for target in (out, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            convert(QWEN, target, "int8", overwrite=True)
    assert contents(tmp_path) == before and list(tmp_path.iterdir()) == [out]


def test_weights_that_are_not_finite_are_neither_written_nor_read(tmp_path):
    bad = copy_of("qwen2", tmp_path / "bad", lambda x: x[UP].put(50, np.inf))
    with pytest.raises(SetupError, match="layers/1/up holds NaN or infinity"):
        convert(bad, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [bad]
    for recipe, part in [("none", "values"), ("int8", "scales"), ("int4", "scales")]:
        tensors = tensors_of(QWEN, quantization=recipe)
        getattr(tensors["layers/1/up"], part).put(3, np.nan)
        with mock.patch.object(writing, "read_checkpoint", return_value=tensors.items()):
            refused(convert(QWEN, tmp_path / recipe, recipe), "layers/1/up holds NaN or infinity")


def test_damage_and_a_later_version_are_named(tmp_path):
    out = Path(shutil.copytree(SAMPLES / "checkpoint-v1-none", tmp_path / "copy"))
    data = max(out.glob("weights/**/d/*"), key=lambda path: path.stat().st_size)
    row = tensors_of(out)["layers/0/up"].values[0].tobytes()
    data.write_bytes(data.read_bytes().replace(row, bytes(len(row))))
    refused(out, "layers/0/up in * does not match its checksum")
    data.write_bytes(data.read_bytes()[:1000])
    refused(out, "cannot read * in *weights/00000: OUT_OF_RANGE")
    (out / "slipstream.json").rename(out / "aside")
    refused(out, "without slipstream.json it is no whole converted checkpoint")
    (out / "aside").rename(out / "slipstream.json")
    (out / "stray.safetensors").touch()
    shutil.rmtree(out / "weights")
    refused(out, "weights/00000 is missing")
    (out / "slipstream.json").write_text(json.dumps({"format_version": 3}))
    refused(out, "has format version 3*upgrade")
    (out / "slipstream.json").write_text("{")
    refused(out, "slipstream.json is damaged")
