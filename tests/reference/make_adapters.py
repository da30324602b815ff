"""Writes adapters/: random LoRA adapters that PEFT saved for families/, and its scores in float32.

Run it from the project's root, in an environment with torch, transformers and peft:

    python -m tests.reference.make_adapters
"""

import json
import shutil
import zlib

import peft
import torch

from tests.reference import ADAPTERS, FAMILIES, IDS
from tests.reference.make_families import MODELS, auto_class

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
ALL_LINEAR = {"target_modules": "all-linear"}
PATTERNS = {
    # The first key that matches counts, and a key matches only whole parts at a name's end.
    "rank_pattern": {"proj": 7, "^model.layers.1.self_attn.q_proj": 1, "[qk]_proj": 5, "mlp": 6},
    "alpha_pattern": {r"layers\.0\..*down_proj": 9, "^v_proj": 50, "down_proj|k_proj": 1.5},
}
ONE_LAYER = {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}
# By the family's folder and the adapter's name: its config, and the dtype of its file.
CONFIGS = {
    "llama3/patterns": (ALL_LINEAR | PATTERNS, torch.float32),
    "llama3/rslora": ({"r": 8, "use_rslora": True, "init_lora_weights": "gaussian"}, torch.float16),
    "llama3/one-layer": (ONE_LAYER | {"r": 3, "lora_dropout": 0.1}, torch.bfloat16),
    "llama3/regex": (
        {"target_modules": r".*\.(o|gate|down)_proj", "exclude_modules": ["0.mlp.gate_proj"]},
        torch.bfloat16,
    ),
    "phi3/all-linear": (ALL_LINEAR, torch.bfloat16),
    "phi3-partial/all-linear": (ALL_LINEAR, torch.bfloat16),
    "granite/all-linear": (ALL_LINEAR, torch.bfloat16),
    "gemma3-vision/attention": ({"target_modules": ATTENTION}, torch.bfloat16),
    "gemma4/all-linear": (ALL_LINEAR, torch.bfloat16),
    "gemma4-moe/text": ({"target_modules": r".*language_model\..*proj"}, torch.bfloat16),
    "qwen3.5/all-linear": (ALL_LINEAR, torch.bfloat16),
    "qwen3.5-moe/shared-expert": (
        {"target_modules": r".*\.(q_proj|in_proj_z|shared_expert_gate|shared_expert\..*proj)"},
        torch.bfloat16,
    ),
    "gpt-oss/attention": ({"target_modules": ATTENTION}, torch.bfloat16),
    "mixtral/attention": ({"target_modules": ATTENTION}, torch.bfloat16),
}


def base_model(name):
    return auto_class(MODELS[name][0]).from_pretrained(
        FAMILIES / name,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
    )


def scores(model):
    """The logprob of each token of IDS after the first, and of the greedy token after them."""
    logprobs = model(input_ids=torch.tensor([IDS])).logits[0].log_softmax(-1)
    chosen = logprobs[range(len(IDS)), [*IDS[1:], logprobs[-1].argmax().item()]]
    return [round(value, 5) for value in chosen.tolist()]


@torch.no_grad()
def main():
    shutil.rmtree(ADAPTERS, ignore_errors=True)
    found = {}
    for path, (settings, dtype) in CONFIGS.items():
        family, folder = path.partition("/")[0], ADAPTERS / path
        base = base_model(family)
        found[family], base.name_or_path = scores(base), family
        model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "lora_alpha": 3} | settings))
        torch.manual_seed(zlib.crc32(path.encode()))
        for name, weights in model.named_parameters():
            if "lora_" in name:
                weights.normal_(0, 0.5 / weights.shape[1] ** 0.5)
        model.to(dtype).save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink()
        found[path] = scores(peft.PeftModel.from_pretrained(base_model(family), folder))
    (ADAPTERS / "scores.json").write_text(json.dumps(found, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
