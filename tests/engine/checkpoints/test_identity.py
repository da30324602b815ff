"""A model that was found once is read again only if its files hold what they held."""

import os
import shutil

import pytest

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.checkpoints.reading import read_checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions, SourceOptions
from tests.engine.checkpoints.test_converted import SAMPLES
from tests.reference import FAMILIES
from tests.support import tiny_model
from tests.support.folders import copy_of, tune_in_place
from tests.support.orbax_trees import write_gemma, write_maxtext


def loader(model, load_format="auto", **source):
    """Gives what starts a load, as each process does with the checkpoint that it is handed."""
    checkpoint = find_model(str(model), SourceOptions(**source))
    config = checkpoint.model_config()
    options = checkpoint.resolve(EngineOptions(load_format=load_format))
    return lambda: read_checkpoint(checkpoint, config, options)


def refuses(tensors, message):
    with pytest.raises(SetupError, match=message):
        list(tensors)


def test_weights_count_by_their_content_alone(tmp_path):
    first, link = copy_of("llama2", tmp_path / "first"), tmp_path / "current"
    link.symlink_to(first)
    load = loader(link)
    assert list(load())
    link.unlink()
    link.symlink_to(shutil.copytree(first, tmp_path / "copy", copy_function=shutil.copy))
    assert list(load())
    tune_in_place(link / "model-00002-of-00002.safetensors")
    refuses(load(), "current/model-00002-of-00002.safetensors have changed")


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("config.json", "changed"),
        ("generation_config.json", "vanished"),
        ("tokenizer.json", "changed"),
        ("tokenizer_config.json", "changed"),
        ("chat_template.jinja", "appeared"),
        ("additional_chat_templates/tool_use.jinja", "appeared"),
    ],
)
def test_a_small_file_that_differs_is_named(tmp_path, load_format, name, how):
    load, path = loader(tiny_model.write(tmp_path), load_format), tmp_path / name
    (tmp_path / "tokenizer.model").write_text("This is never read, and nor is a README.")
    next(begun := load())
    path.parent.mkdir(exist_ok=True)
    path.unlink() if how == "vanished" else path.write_text("{}")
    for tensors in (begun, load()):
        refuses(tensors, f"{name} has {how}")


def test_a_first_load_does_not_take_half_of_each_model(tmp_path):
    next(tensors := loader(tiny_model.write(tmp_path))())
    tune_in_place(tmp_path / "model.safetensors")
    refuses(tensors, "model.safetensors changed while the model was being read")


def test_another_recipe_over_a_conversion_is_refused(tmp_path):
    load = loader(shutil.copytree(SAMPLES / "checkpoint-v1-int8", tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    shutil.copytree(SAMPLES / "checkpoint-v1-w8a8", tmp_path / "model")
    refuses(load(), "slipstream.json has changed")


@pytest.mark.parametrize(
    "write",
    [
        lambda model, to: write_maxtext(model, to, scanned=False),
        lambda model, to: write_gemma(model, to, gating_transposed=False, use_ocdbt=False),
    ],
    ids=["MaxText", "Gemma"],
)
def test_an_orbax_tree_is_held_to_the_same(tmp_path, write):
    tuned = copy_of("gemma", tmp_path / "tuned")
    tune_in_place(tuned / "model.safetensors")
    tree, other = write(FAMILIES / "gemma", tmp_path / "one"), write(tuned, tmp_path / "other")
    load = loader(tree, hf_config_path=str(tuned))
    next(tensors := load())
    os.utime(tree / "_METADATA", (0, 0))
    refuses(tensors, "_METADATA changed while")
    next(tensors := load())
    (tree / "serve.log").write_text("Loading weights")
    assert list(tensors)
    shutil.rmtree(tree)
    other.rename(tree)
    refuses(load(), f"the weights in {tree} have changed")
