"""Writes random LoRA adapters in PEFT's format."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from slipstream_engine.models.families import read_config

ATTENTION = ("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj")
ATTENTION_AND_MLP = (*ATTENTION, "gate_proj", "up_proj", "gate_up_proj", "down_proj")


def module_shapes(model):
    """The [outputs, inputs] of each module in the layers, by its Hugging Face name."""
    config, shapes = read_config(Path(model)), {}
    for layer in range(config.layers):
        for role in set(config.roles(layer)) & set(config.tensor_names):
            name, shape = config.tensor_names[role], config.shape_of(role, layer)
            if "{layer}" in name and len(shape) == 2:
                module = name.format(layer=layer).removesuffix(".weight")
                shapes[module] = (shapes.get(module, (0,))[0] + shape[0], shape[1])
    return dict(sorted(shapes.items()))


def write_adapter(
    folder, model, seed=0, rank=4, targets=ATTENTION_AND_MLP, strength=0.3, edit=None, **settings
):
    """Writes an adapter for a model's folder or config, and returns the adapter's folder.

    It adds outputs of about `strength` times the size of a matrix's inputs. `edit` changes the
    dict of tensors in place, and `settings` go into adapter_config.json.
    """
    random, tensors = np.random.default_rng(seed), {}
    for module, (outputs, inputs) in module_shapes(model).items():
        if module.rpartition(".")[2] in targets:
            a = random.normal(0, inputs**-0.5, (rank, inputs))
            b = random.normal(0, strength / 2 * rank**-0.5, (outputs, rank))
            tensors[f"base_model.model.{module}.lora_A.weight"] = a.astype(np.float32)
            tensors[f"base_model.model.{module}.lora_B.weight"] = b.astype(np.float32)
    if edit:
        edit(tensors)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
