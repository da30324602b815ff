"""Which matrices int4 keeps in eight bits, and what that costs."""

import json
import math

import pytest

from slipstream_engine.models.config import layer_of, plain_name, role_of
from slipstream_engine.models.families import read_config
from slipstream_engine.models.folder import presets
from slipstream_engine.models.recipes import recipe_for
from slipstream_engine.options import EngineOptions
from slipstream_engine.weights.model import abstract_model, device_bytes

KEYS = (
    "model_type",
    "vocab_size",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "num_local_experts",
    "num_experts_per_tok",
)
SHAPES = {
    "SmolLM2-135M": ("llama", 49152, 30, 576, 1536, 9, 3),
    "SmolLM2-360M": ("llama", 49152, 32, 960, 2560, 15, 5),
    "SmolLM2-1.7B": ("llama", 49152, 24, 2048, 8192, 32, 32),
    "SmolLM3-3B": ("smollm3", 128256, 36, 2048, 11008, 16, 4),
    "granite-3.1-1b-a400m": ("granitemoe", 49155, 24, 1024, 512, 16, 8, 32, 8),
    "one layer": ("llama", 128, 1, 1024, 4096, 16, 4),
    "mostly attention": ("llama", 128, 2, 1024, 1024, 16, 16),
    "few of many experts": ("mixtral", 128, 4, 1024, 512, 16, 16, 64, 2),
}


@pytest.fixture
def config(name, tmp_path):
    if name in presets():
        return read_config(presets()[name])
    content = dict(zip(KEYS, SHAPES[name], strict=False), tie_word_embeddings=True)
    (tmp_path / "config.json").write_text(json.dumps(content))
    return read_config(tmp_path)


@pytest.mark.parametrize("name", [*presets(), *SHAPES])
def test_int4_is_within_15_percent_of_four_and_a_half_bits_a_weight(config):
    plain = sum(
        math.prod(shape) * (8 if name.endswith(("embedding", "head")) else 4.5) / 8
        for name, shape in config.tensors().items()
    )
    model = abstract_model(config, 1, "tpu", EngineOptions(quantization="int4"))
    assert plain < device_bytes(model.weight_types()) <= 1.15 * plain


@pytest.mark.parametrize(
    ("name", "in_every_layer", "in_the_last"),
    [
        ("SmolLM2-360M", {"key", "value"}, {"gate", "up", "down"}),
        ("SmolLM2-1.7B", {"value"}, {"gate", "up", "down"}),
        ("llama-2-7b", {"value"}, set()),
        # These are exactly a tenth of the weights that a token reads.
        ("granite-3.1-1b-a400m", {"key", "value"}, {"expert_gate", "expert_up", "expert_down"}),
        ("one layer", {"key", "value"}, set()),
        ("mostly attention", set(), set()),
        # Its values are 1% of the stored weights, but 14% of those that a token reads.
        ("few of many experts", set(), set()),
    ],
)
def test_the_matrices_that_keep_eight_bits(config, in_every_layer, in_the_last):
    kept = [set() for _ in range(config.layers)]
    for role, layer in ((role_of(name), layer_of(name)) for name in config.tensors()):
        if recipe_for(config, plain_name(role, layer), "int4") == "int8":
            kept[layer].add(role)
    kept[0].remove("embedding")
    kept[0].discard("head")
    assert kept == [in_every_layer] * (config.layers - 1) + [in_every_layer | in_the_last]
