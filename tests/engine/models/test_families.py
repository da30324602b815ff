"""Each family against transformers, and configs as they are spelled."""

import json
import logging
import math

import numpy as np
import pytest

from slipstream_engine.models import families
from slipstream_engine.models.families import gemma, read_config
from slipstream_engine.models.folder import presets
from tests.reference import FAMILIES, IDS
from tests.support import scoring
from tests.support.folders import copy_of, refused
from tests.support.scoring import assert_as_transformers, score

NAMES = sorted(folder.name for folder in FAMILIES.iterdir())
LAYOUTS = [
    {},
    {"tensor_parallel_size": 2},
    pytest.param({"tensor_parallel_size": 4, "cpu_kernels": "reference"}, marks=pytest.mark.slow),
]

OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling.OwnLlamaForCausalLM"}}
LINEAR = {"type": "linear", "factor": 2}


def config_json(name):
    return json.loads((FAMILIES / name / "config.json").read_text())


def test_every_family_has_a_model_from_transformers():
    assert {read_config(FAMILIES / name).family for name in NAMES} == families.FAMILIES.keys()


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_float32_matches_transformers_beyond_every_window_and_threshold(name, layout):
    assert_as_transformers(score(FAMILIES / name, **layout), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-moe", "gemma2"])
def test_norms_outside_the_kernels_give_the_same_bits_in_any_bucket(name, tmp_path, monkeypatch):
    folder, found = copy_of(name, tmp_path, hidden_size=512, head_dim=64), []
    for step in (2, 32):
        monkeypatch.setattr(scoring, "STEP", step)
        found.append(score(folder, ids=IDS[:32], load_format="dummy"))
    np.testing.assert_array_equal(*found)


@pytest.mark.slow
@pytest.mark.usefixtures("default_xla_flags")  # The quick ones fuse no multiply-add.
@pytest.mark.parametrize("name", ["gemma2", "gemma4", "gemma4-moe"])
def test_a_lone_row_has_the_bits_that_it_has_in_a_batch(name, tmp_path, monkeypatch):
    """The embedding's scale is the root of the width, and a power of two would hide a fused sum."""
    content, found = config_json(name), []
    content.get("text_config", content)["hidden_size"] = 192
    for folder, load_format in (
        (FAMILIES / name, "auto"),
        (copy_of(name, tmp_path, **content), "dummy"),
    ):
        for step in (1, 4):
            monkeypatch.setattr(scoring, "STEP", step)
            found.append(score(folder, ids=IDS[:8], load_format=load_format))
        np.testing.assert_array_equal(*found[-2:])


def test_plain_gelu_in_a_gemma_1_config_means_the_tanh_form(tmp_path, caplog):
    gemma._note_once.cache_clear()
    with caplog.at_level(logging.INFO, "slipstream_engine"):
        config = read_config(copy_of("gemma", tmp_path, hidden_act="gelu"))
    assert config == read_config(FAMILIES / "gemma") and config.activation == "gelu_tanh"
    assert "plain GELU" in caplog.text


def older(name, old_type):
    rope = dict(config_json(name)["rope_parameters"])
    del rope["rope_type"]
    rope.pop("partial_rotary_factor", None)
    return {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope | {"type": old_type}}


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("llama2", older("llama2", "linear")),
        ("llama3", older("llama3", "llama3")),
        ("qwen2", older("qwen2", "yarn")),
        ("phi3", older("phi3", "su")),
        ("phi3-partial", older("phi3-partial", "longrope")),
        ("gemma2", {}),
        (
            "gemma3",
            {
                "rope_theta": 1000,
                "rope_local_base_freq": 50,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
                "sliding_window_pattern": 3,
            },
        ),
    ],
)
def test_the_older_spelling_in_a_file_from_windows(tmp_path, name, spelling):
    copy_of(name, tmp_path, drop=("rope_parameters", "layer_types"), **spelling)
    text = json.dumps(json.loads((tmp_path / "config.json").read_text()), indent=2)
    (tmp_path / "config.json").write_text(f"\n{text}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert read_config(tmp_path) == read_config(FAMILIES / name)


def test_gemma_4s_published_spelling_of_its_global_heads(tmp_path):
    content = config_json("gemma4-moe")
    del content["text_config"]["per_layer_config"]
    content["text_config"] |= {"global_head_dim": 20, "num_global_key_value_heads": 1}
    assert read_config(copy_of("gemma4-moe", tmp_path, **content)) == read_config(
        FAMILIES / "gemma4-moe"
    )


def test_null_turns_off_what_is_on_by_default(tmp_path):
    def windows(**changes):
        return {x.window for x in read_config(copy_of("mistral", tmp_path, **changes)).attention}

    assert windows(sliding_window=None) == {None} and windows(drop=["sliding_window"]) == {4096}
    assert read_config(copy_of("gemma2", tmp_path, final_logit_softcapping=None)).logit_cap is None


def test_yarn_added_by_hand_extends_the_context(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    assert read_config(copy_of("qwen3", tmp_path, rope_scaling=yarn)).max_positions == 512


@pytest.mark.parametrize("key", ["attn_factor", "extrapolation_factor"])
def test_a_rope_key_that_transformers_ignores_is_ignored_aloud(tmp_path, caplog, key):
    yarn = config_json("qwen2")["rope_parameters"] | {key: 0.878}
    folder = copy_of("qwen2", tmp_path, rope_parameters=yarn)
    assert read_config(folder) == read_config(FAMILIES / "qwen2")
    assert f"Ignoring {key!r}" in caplog.text


def test_rope_scaling_added_by_hand_keeps_the_share_of_a_head_that_turns(tmp_path):
    folder = copy_of("phi3-partial", tmp_path, drop=["partial_rotary_factor"], rope_scaling=LINEAR)
    assert len(read_config(folder).attention[0].rope.frequencies) == 3


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama2", {"architectures": ["LLaMAForCausalLM"], "rope_interleaved": False}),
        ("llama2", {"architectures": ["FSDPLlamaForCausalLM"], "logit_scale": 1.0}),
        ("llama2", {"architectures": None, "sliding_window": None, "unsloth_fixed": True}),
        ("llama2", {"sliding_window": 16, "use_sliding_window": False}),
        ("llama2", {"sliding_window": 128}),  # As long as its context.
        ("llama2", OWN_CODE),  # Its weights were saved by transformers' own class.
        ("qwen3", {"sliding_window": 16}),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "org/a--modeling_phi3.Phi3ForCausalLM"}}),
    ],
)
def test_keys_that_change_no_output_change_nothing(tmp_path, name, changes):
    assert read_config(copy_of(name, tmp_path, **changes)) == read_config(FAMILIES / name)


BACKWARDS = {"type": "llama3", "factor": 2, "low_freq_factor": 4, "high_freq_factor": 1}
LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}
TWO_THRESHOLDS = {
    "full_attention": LONGROPE | {"original_max_position_embeddings": 16},
    "sliding_attention": LONGROPE | {"original_max_position_embeddings": 32},
}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mistral", {"model_type": "jamba"}, "model_type 'jamba' is not supported"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok is 6, of 5 experts"),
        ("mixtral", {"num_experts": 8}, "num_experts and num_local_experts differ"),
        ("qwen3-moe", {"shared_expert_intermediate_size": 8}, "shared_expert_intermediate_size"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier"),
        ("llama2", {"residual_multiplier": 0.5}, "models with residual_multiplier"),
        ("smollm3", {"no_rope_layers": [1]}, "1 entries for 2 layers"),
        ("mistral", {"hidden_size": None}, "missing required field `hidden_size`"),
        ("mistral", {"num_hidden_layers": "two"}, "num_hidden_layers"),
        ("mistral", {"head_dim": 33}, "cannot have 33 elements"),
        ("mistral", {"hidden_act": "gelu"}, "activation 'gelu' is not supported"),
        ("mistral", {"is_causal": False}, "only causal attention"),
        ("mistral", {"partial_rotary_factor": 0.5}, "only for phi3"),
        ("mistral", {"rope_scaling": {"type": "dynamic"}}, "RoPE scaling 'dynamic'"),
        ("mistral", {"rope_scaling": {"factor": 8}}, "a factor, and no rope_type"),
        ("mistral", {"rope_scaling": {"type": "linear"}}, "needs a factor"),
        ("mistral", {"rope_scaling": LINEAR | {"rope_thetta": 9}}, "unknown field `rope_thetta`"),
        ("mistral", {"rope_scaling": {"mrope_section": [2, 2]}}, "unknown field `mrope_section`"),
        ("mistral", {"quantization": {"bits": 4}}, "MLX's format"),
        ("qwen2", {"layer_types": ["full_attention"]}, "1 entries for 2 layers"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("phi3", {"head_dim": 12}, "short_factor has 4 numbers, for 6 pairs"),
        ("phi3", {"rope_scaling": {"type": "su", "long_mscale": 1.2}}, "field `long_mscale`"),
        ("gemma2", {"hidden_activation": "gelu"}, "activation 'gelu' is not supported"),
        ("gemma3", {"rope_parameters": TWO_THRESHOLDS}, "one original_max_position_embeddings"),
        ("gemma3", {"rope_parameters": {"full_attention": {}, "factor": 4}}, "factor must be in"),
        ("mistral", {"rope_scaling": {"long_factor": [2] * 4}}, "long_factor, which rope_type"),
        ("llama2", {"rope_scaling": LINEAR | {"attention_factor": 2}}, "attention_factor, which"),
        ("llama2", {"rope_scaling": LINEAR | {"type": "yarn", "mscale": 2}}, "only together"),
        ("llama2", {"rope_scaling": BACKWARDS}, "high_freq_factor is below"),
        ("llama2", {"final_logit_softcapping": 30}, "final_logit_softcapping is supported only"),
        ("llama2", {"rope_traditional": True}, "rope_traditional"),
        ("llama2", {"logit_scale": 0.5}, "logit_scale"),
        ("llama2", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("mistral", {"interleaved_sliding_window": 8}, "interleaved_sliding_window"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_c"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "architectures names"),
        ("qwen3", {"architectures": ["Qwen3Model"]}, "architectures names Qwen3Model"),
        ("llama2", {"layer_types": ["linear_attention"] * 2}, "layer_types has 'linear_attention'"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 4}, "leaves layer 1 no cache of its kind"),
        ("gemma4", {"vocab_size_per_layer_input": 50}, "must equal vocab_size"),
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block needs num_experts"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "field `sliding_window`"),
        ("gemma4", {"per_layer_config": {"9": {"head_dim": 4}}}, "names layer 9, of 5"),
        ("gpt-oss", {"swiglu_limit": -1}, "swiglu_limit"),
        ("qwen3.5-moe", {"attn_output_gate": False}, "needs attn_output_gate"),
        ("qwen3.5-moe", {"linear_num_value_heads": 6}, "must be a multiple"),
        ("qwen3.5-moe", {"layer_types": ["linear_attention"] * 2}, "at least one layer of full"),
        ("qwen3.5-moe", {"layer_types": ["sliding_attention"] * 2}, "has 'sliding_attention'"),
        ("qwen3.5-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("llama2", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("llama2", {"rope_parameters": {"rope_theta": float("inf")}}, "rope_theta"),
        ("llama2", OWN_CODE | {"architectures": None}, "auto_map names"),
        ("llama2", OWN_CODE | {"architectures": ["OwnLlamaForCausalLM"]}, "auto_map names"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, name, changes, message):
    refused(copy_of(name, tmp_path, **changes), f"config.json: *{message}")


PARAMETERS = {
    "gemma-2b": 2_506_172_416,
    "gemma-7b": 8_537_680_896,
    "gemma-2-2b": 2_614_341_888,
    "gemma-2-9b": 9_241_705_984,
    "gemma-2-27b": 27_227_128_320,
    "gemma-3-1b": 999_885_952,
    # Hugging Face's copies of these have 64 more tokens, for images.
    "gemma-3-4b": 3_880_263_168 - 64 * 2560,
    "gemma-3-12b": 11_766_034_176 - 64 * 3840,
    "gemma-3-27b": 27_009_346_304 - 64 * 5376,
    "gemma-4-e4b": 7_463_013_376,
    "gemma-4-26b-a4b": 25_233_141_760,
    "gemma-4-31b": 30_697_345_280,
    "gpt-oss-20b": 20_914_757_184,
    "gpt-oss-120b": 116_829_156_672,
    "llama-2-7b": 6_738_415_616,
    "llama-2-13b": 13_015_864_320,
    "llama-3-8b": 8_030_261_248,
    "llama-3.1-8b": 8_030_261_248,
    "llama-3.1-70b": 70_553_706_496,
    "llama-3.2-1b": 1_235_814_400,
    "mistral-7b-v0.1": 7_241_732_096,
    "mistral-7b-v0.2": 7_241_732_096,
    "mistral-7b-v0.3": 7_248_023_552,
    "mixtral-8x7b": 46_702_792_704,
    "phi-3-mini": 3_821_079_552,
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-8b": 8_190_735_360,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3.5-9b": 8_953_803_264,
    "qwen3.5-27b": 26_895_998_464,
    "qwen3.5-35b-a3b": 34_660_610_688,
}


@pytest.mark.parametrize("preset", presets())
def test_a_preset_has_its_models_number_of_parameters(preset):
    tensors = read_config(presets()[preset]).tensors()
    # transformers holds Gemma 4's scale of a layer as a buffer.
    shapes = [shape for name, shape in tensors.items() if not name.endswith("/layer_scale")]
    assert sum(map(math.prod, shapes)) == PARAMETERS[preset]
    assert json.loads(presets()[preset].read_text())["eos_token_id"]
