"""Writes families/: small random models saved by transformers, and their scores in float32.

Run it from the project's root, in an environment with torch and transformers:

    python -m tests.reference.make_families
"""

import json
import shutil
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


def build(family, changes):
    settings = json.loads(json.dumps(SMALL | changes))  # transformers changes what it is given.
    if family == "gemma3":
        sizes = {"hidden_size": 4, "intermediate_size": 4, "image_size": 4, "patch_size": 2}
        vision = sizes | {"num_hidden_layers": 1, "num_attention_heads": 1}
        settings = {"text_config": settings, "vision_config": vision, "mm_tokens_per_image": 1}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for name, weights in model.named_parameters():
        if weights.ndim > 1:
            weights.normal_(0, 1.5 / weights.shape[1] ** 0.5)
        else:  # Norms and biases that do something.
            weights.uniform_(-0.5, 0.5)
            weights += name.endswith("weight") and not family.startswith("gemma")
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
    shutil.rmtree(FAMILIES, ignore_errors=True)
    for name, (family, changes) in MODELS.items():
        folder, old = FAMILIES / name, name == "llama2"
        model = build(family, changes).to(torch.float16 if old else torch.bfloat16)
        model.save_pretrained(folder, max_shard_size="20KB" if old else "1GB")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        found = {"whole": scores(model, IDS)}
        if family == "phi3":
            found["answers"] = {key: answer(model, *asked) for key, asked in ANSWERS.items()}
        Path(folder, "scores.json").write_text(json.dumps(found, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
