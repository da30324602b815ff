"""Writes families/: small random models saved by transformers, and their scores in float32.

Run it from the project's root, in an environment with torch and transformers:

    python -m tests.reference.make_families [FOLDER_NAME ...]
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers

from tests.reference import FAMILIES, IDS

SMALL = {
    "vocab_size": 101,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "eos_token_id": 2,
}
THRESHOLD = 32  # IDS is longer than this and every window.
STRETCH = {"factor": 4.0, "original_max_position_embeddings": THRESHOLD, "rope_theta": 100.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | STRETCH
LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0}
GEMMA3 = {
    "num_hidden_layers": 3,
    "sliding_window": 9,
    "query_pre_attn_scalar": 5,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": LINEAR,
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.01,  # Large enough to show if it is not scaled with the residual stream.
}
# Five experts are split by width, and an even number of them are shared out whole.
MIXTRAL = {"num_local_experts": 5, "intermediate_size": 20, "sliding_window": 14}
QWEN3_MOE = {
    "num_hidden_layers": 4,
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 7,
    "decoder_sparse_step": 2,
    "intermediate_size": 12,
}
GRANITE_MOE = GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 3, "intermediate_size": 13}
SMOLLM3 = {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 12}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "sliding_window": 11,
    "head_dim": 6,
    "global_head_dim": 20,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 6.0,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.35, "rope_theta": 300.0},
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    },
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_SHARING = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "intermediate_size": 12,
    "hidden_size_per_layer_input": 5,
    "vocab_size_per_layer_input": SMALL["vocab_size"],
}
GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 7,
    "intermediate_size": 12,
}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "head_dim": 12,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 3,
    "intermediate_size": 20,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [1, 1, 1],
        "mrope_interleaved": True,
    },
}
QWEN3_5_MOE = QWEN3_5 | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", FULL],
    "linear_conv_kernel_dim": 3,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7,
    "shared_expert_intermediate_size": 12,
}
GPT_OSS = {
    "sliding_window": 10,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 12,
    "swiglu_limit": 1.5,
    "rope_parameters": {"rope_type": "yarn", "truncate": False} | STRETCH,
}
# The smallest tower of each model that has one.
TOWER = {"hidden_size": 4, "intermediate_size": 4, "patch_size": 2}
ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER = TOWER | {
    "depth": 1,
    "num_heads": 1,
    "out_hidden_size": 4,
    "num_position_embeddings": 4,
}
GEMMA4_TOWER = {"num_key_value_heads": 1, "head_dim": 4, "position_embedding_size": 4}
WRAPPERS = {
    "gemma3": {"vision_config": TOWER | ONE_LAYER | {"image_size": 4}, "mm_tokens_per_image": 1},
    "gemma4": {"vision_config": TOWER | ONE_LAYER | GEMMA4_TOWER},
    "gemma4_unified": {
        "vision_config": {
            "patch_size": 1,
            "mm_embed_dim": 4,
            "mm_posemb_size": 4,
            "output_proj_dims": 4,
        },
        "audio_config": {"audio_embed_dim": 4},
    },
    "qwen3_5": {"vision_config": QWEN_TOWER},
    "qwen3_5_moe": {"vision_config": QWEN_TOWER},
}


def phi3(pairs, **more):
    rope = {
        "rope_type": "longrope",
        "short_factor": [1.0 + 0.1 * pair for pair in range(pairs)],
        "long_factor": [1.5 + pair for pair in range(pairs)],
    }
    own = {"hidden_size": 32, "original_max_position_embeddings": THRESHOLD}
    return own | {"rope_parameters": rope} | more


# By folder: the model_type, and how it differs from SMALL.
MODELS = {
    "llama2": ("llama", {"num_key_value_heads": 4, "rope_parameters": LINEAR}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 11}),
    "gemma": ("gemma", {"num_key_value_heads": 4}),
    "gemma2": (
        "gemma2",
        {
            "sliding_window": 10,
            "query_pre_attn_scalar": 5,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma3": ("gemma3_text", GEMMA3 | {"num_key_value_heads": 1}),
    "gemma3-vision": ("gemma3", GEMMA3),
    "qwen2": (
        "qwen2",
        {
            "rope_parameters": {"rope_type": "yarn"} | STRETCH,
            "use_sliding_window": True,
            "sliding_window": 13,
            "max_window_layers": 1,
        },
    ),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "phi3": ("phi3", phi3(4, sliding_window=20)),
    "phi3-partial": ("phi3", phi3(3, partial_rotary_factor=0.75, tie_word_embeddings=True)),
    "smollm3": ("smollm3", SMOLLM3),
    "granite": ("granite", GRANITE | {"mlp_bias": True}),
    "granitemoe": ("granitemoe", GRANITE_MOE | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", MIXTRAL),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE),
    "gemma4": ("gemma4_text", GEMMA4_SHARING),
    "gemma4-moe": ("gemma4", GEMMA4 | KEYS_AS_VALUES | GEMMA4_MOE),
    "gemma4-unified": ("gemma4_unified", GEMMA4 | KEYS_AS_VALUES),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "gpt-oss-odd": ("gpt_oss", GPT_OSS | {"num_local_experts": 3}),
    "qwen3.5": ("qwen3_5", QWEN3_5),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN3_5_MOE),
    # These are saved under the names that transformers has in memory.
    "granitemoe-fused": ("granitemoe", GRANITE_MOE | {"attention_bias": True}),
    "mixtral-fused": ("mixtral", MIXTRAL | {"num_local_experts": 4, "num_experts_per_tok": 1}),
    "qwen3.5-moe-fused": (
        "qwen3_5_moe",
        QWEN3_5_MOE | {"num_experts": 3, "moe_intermediate_size": 8},
    ),
    "qwen3-moe-fused": (
        "qwen3_moe",
        QWEN3_MOE | {"decoder_sparse_step": 1, "mlp_only_layers": [0, 3], "norm_topk_prob": True},
    ),
}

# For LongRoPE: a prompt's length in IDS, the tokens to generate, and the repetition penalty.
ANSWERS = {
    "below": (20, 13, 1.0),  # Its last token is drawn from exactly THRESHOLD tokens.
    "across": (22, 30, 1.0),
    "across with a penalty": (22, 30, 1.5),
    "at": (THRESHOLD, 3, 1.0),
    "just above": (THRESHOLD + 1, 3, 1.0),
    "above": (50, 6, 1.0),
}


def auto_class(family):
    is_wrapped = family in WRAPPERS
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if is_wrapped else 'CausalLM'}")


def build(family, changes):
    settings = json.loads(json.dumps(SMALL | changes))  # transformers changes what it is given.
    if family in WRAPPERS:
        settings = {"text_config": settings, **WRAPPERS[family]}
    model = auto_class(family).from_config(transformers.AutoConfig.for_model(family, **settings))
    torch.manual_seed(0)
    for name, weights in model.named_parameters():
        if weights.ndim > 1:
            weights.normal_(0, 1.5 / weights.shape[-1 if weights.ndim == 3 else 1] ** 0.5)
        else:  # Norms and biases that do something.
            weights.uniform_(-0.5, 0.5)
            has_offset = family.startswith(("gemma", "qwen3_5")) and not family.startswith("gemma4")
            is_gain = name.endswith(("weight", "scale")) and not has_offset
            weights += is_gain or name.endswith("linear_attn.norm.weight")
            weights -= 3 * name.endswith("A_log")  # A state then remembers a whole page.
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    return model


def scores(model, ids):
    """In each place, the logprobs of the first few tokens of the vocabulary."""
    logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)[:, 3:6]
    return [[round(value, 5) for value in row] for row in logprobs.tolist()]


def answer(model, length, count, penalty):
    """A prompt's logprobs and its greedy answer's, each token from a forward with no cache."""
    ids = torch.tensor([IDS[:length]])
    logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
    for _ in range(count):
        logits = model(ids).logits[:, -1]
        steered = transformers.RepetitionPenaltyLogitsProcessor(penalty)(ids, logits.clone())
        ids = torch.cat([ids, steered.argmax(-1, keepdim=True)], dim=1)
        logprobs.append(logits[0].log_softmax(-1)[ids[0, -1]].item())
    rounded = [round(value, 5) for value in logprobs]
    return {"prompt": length, "penalty": penalty, "ids": ids[0].tolist(), "logprobs": rounded}


@torch.no_grad()
def main():
    for name in sys.argv[1:] or MODELS:
        (family, changes), folder, old = MODELS[name], FAMILIES / name, name == "llama2"
        shutil.rmtree(folder, ignore_errors=True)
        model = build(family, changes).to(torch.float16 if old else torch.bfloat16)
        model.save_pretrained(
            folder,
            max_shard_size="20KB" if old else "1GB",
            save_original_format=not name.endswith("-fused"),
        )
        model = auto_class(family).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
        found = {"whole": scores(model, IDS)}
        if family == "phi3":
            found["answers"] = {key: answer(model, *asked) for key, asked in ANSWERS.items()}
        Path(folder, "scores.json").write_text(json.dumps(found, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
