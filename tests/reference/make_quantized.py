"""Writes quantized/: small random models that each format's own library has quantized.

Beside each is expected.json, with a digest of every matrix as that library dequantizes it in
float32, and the scores that transformers gives those weights. Run it from the project's root:

    python -m tests.reference.make_quantized FOLDER_NAME ...

It needs torch, transformers 5.27 and the folder's library: compressed-tensors 0.21 (0.11 for
act-order, which later versions lack), autoawq 0.2.9, gptqmodel 7.7 or auto-gptq 0.7.1 with optimum.
On two cores, gptqmodel needs GPTQMODEL_CPU_WORKERS=2.
"""

import importlib.util
import json
import re
import shutil
import sys
import tempfile
import types
from functools import partial
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.reference import IDS, QUANTIZED, digest
from tests.reference import make_families as families
from tests.reference.make_families import auto_class, build, phi3, scores

DENSE = {"hidden_size": 32, "head_dim": 16, "intermediate_size": 64, "num_hidden_layers": 1}
TIED = DENSE | {"tie_word_embeddings": True}
WIDE = TIED | {"intermediate_size": 256}
PHI3 = TIED | {"head_dim": 8} | phi3(3, partial_rotary_factor=0.75)
MIXTRAL = TIED | {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 32}
QWEN3_MOE = TIED | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TWO_LAYERS = TIED | {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TWO_EXPERTS = {"num_experts": 2, "moe_intermediate_size": 32}
# Two shards cut these experts inside a block.
GPT_OSS = families.GPT_OSS | TIED | {"num_local_experts": 3, "intermediate_size": 96}
QWEN3_5 = (
    families.QWEN3_5
    | TWO_LAYERS
    | {
        "layer_types": ["linear_attention", families.FULL],
        "tie_word_embeddings": False,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 4,
        "rope_parameters": families.QWEN3_5["rope_parameters"] | {"mrope_section": [2, 1, 1]},
    }
)
QWEN3_5_MOE = (
    QWEN3_5 | TWO_EXPERTS | {"num_experts_per_tok": 1, "shared_expert_intermediate_size": 32}
)
GEMMA4 = (
    families.GEMMA4
    | TWO_LAYERS
    | {
        "layer_types": [families.SLIDING, families.FULL],
        "global_head_dim": 32,
    }
)
GEMMA4_MOE = (
    GEMMA4 | families.KEYS_AS_VALUES | TWO_EXPERTS | {"enable_moe_block": True, "top_k_experts": 1}
)
GEMMA4_SHARING = GEMMA4 | {
    "layer_types": [families.FULL] * 2,
    "num_kv_shared_layers": 1,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": families.SMALL["vocab_size"],
}


def unstacked(state):
    """With a tensor for each expert's matrix, into which quantizers split a layer's stacks."""
    found = {}
    for name, weights in state.items():
        module, _, stack = name.rpartition(".experts.")
        if weights.ndim < 3 or not module:
            found[name] = weights
            continue
        kinds = stack.split("_")[:-1]
        for expert, matrix in enumerate(weights):
            for kind, piece in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                found[f"{module}.experts.{expert}.{kind}_proj.weight"] = piece
    return found


def as_modules(source):
    """The model with a module for each matrix in its files, as transformers 4 had for experts."""
    root = torch.nn.Module()
    for name, weights in unstacked(load_file(source / "model.safetensors")).items():
        *path, leaf = name.split(".")
        node = root
        for part in path:
            if not hasattr(node, part):
                module = (
                    torch.nn.ModuleList() if part in ("layers", "experts") else torch.nn.Module()
                )
                if part.startswith("embed_tokens"):
                    module = torch.nn.Embedding(*weights.shape)
                elif part == path[-1] and re.search(r"proj|(head|gate|w[123])$", part):
                    module = module if "norm" in part else torch.nn.Linear(1, 1, bias=False)
                node.add_module(part, module)
            node = getattr(node, part)
        setattr(node, leaf, torch.nn.Parameter(weights, requires_grad=False))
        if weights.ndim == 2:
            node.out_features, node.in_features = weights.shape
    return root


def save(state, source, folder, quantization_config=None):
    config = json.loads((source / "config.json").read_text())
    config |= {"quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(
        {name: x.contiguous().clone() for name, x in state.items()}, folder / "model.safetensors"
    )


def compressed(source, folder, groups, ignore=("lm_head",), **more):
    """Rounds to the nearest level, since calibration does not change the format."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model, groups = as_modules(source), {f"group_{i}": x for i, x in enumerate(groups)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    if is_tied := not hasattr(model, "lm_head"):  # The library lists the Linears that it skipped.
        model.lm_head = torch.nn.Linear(1, 1, bias=False)
    quantization.apply_quantization_config(model, config)
    modules = {x: y for x, y in model.named_modules() if hasattr(y, "quantization_scheme")}
    for module in modules.values():
        args, weights = module.quantization_scheme.weights, module.weight.data
        if hasattr(module, "weight_g_idx"):
            order = torch.randperm(weights.shape[1])
            module.weight_g_idx[order] = (torch.arange(len(order)) // args.group_size).int()
            weights = weights[:, order]
        grid = module.weight_scale.shape
        block = args.block_structure or (len(weights) // grid[0], args.group_size or -1)
        tiles = [
            tile
            for rows in weights.split(block[0])
            for tile in (rows.split(block[1], dim=1) if block[1] > 0 else [rows])
        ]
        low, high = (torch.stack([f(x) for x in tiles]).view(grid) for f in (torch.min, torch.max))
        module.weight_scale.data, module.weight_zero_point.data = calculate_qparams(low, high, args)
        if hasattr(module, "input_scale"):
            module.input_scale.fill_(0.05)
    compressor = ModelCompressor.from_pretrained_model(model, **more)
    if is_tied:
        del model.lm_head
    compressor.compress_model(model)
    save(model.state_dict(), source, folder)
    compressor.update_config(folder)
    for module in modules.values():
        module.weight_scale.data = module.weight_scale.float()
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight.data for name, module in modules.items()}


def group(target, bits, strategy, **more):
    outer = {key: more.pop(key) for key in ("input_activations",) if key in more}
    return {"targets": [target], "weights": {"num_bits": bits, "strategy": strategy} | more} | outer


def awq(source, folder, size, skipped):
    from awq.models._config import AwqConfig
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.module import exclude_layers_to_not_quantize, get_named_linears
    from awq.utils.packing_utils import dequantize_gemm

    model, quantizer = as_modules(source).half(), AwqQuantizer.__new__(AwqQuantizer)
    vars(quantizer).update(w_bit=4, group_size=size, zero_point=True, version="gemm")
    quantizer._apply_quant(
        model, exclude_layers_to_not_quantize(get_named_linears(model), [*skipped, "lm_head"])
    )
    config = AwqConfig(q_group_size=size, modules_to_not_convert=skipped)
    save(model.state_dict(), source, folder, config.to_transformers_dict())
    return {
        f"{name}.weight": dequantize_gemm(x.qweight, x.qzeros, x.scales.float(), 4, size).T
        for name, x in model.named_modules()
        if hasattr(x, "qweight")
    }


def gptqmodel(source, folder, **settings):
    """The library's whole procedure, calibrated on random tokens."""
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    words = tokenizers.models.WordLevel({str(x): x for x in range(101)}, "1")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    ).save_pretrained(source)
    config = QuantizeConfig(**settings, device="cpu", offload_to_disk=False)
    model = GPTQModel.load(str(source), config)
    rows = torch.randint(3, 101, (16, 1, 64))
    chats = [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in rows]
    model.quantize(chats, backend=BACKEND.TORCH)
    model.save(str(written := source / "written"))
    for name in ("config.json", "model.safetensors"):
        shutil.copy(written / name, folder)
    model, weights = GPTQModel.load(str(written), device="cpu", backend=BACKEND.TORCH), {}
    stored = load_file(folder / "model.safetensors")
    for name, module in model.model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = stored[f"{name}.scales"].float()  # Loading may have rounded them.
            weights[f"{name}.weight"] = module.dequantize_weight().T
    return weights


def auto_gptq(source, folder, bits, size, listed):
    # The package as a whole needs an older transformers, and these two files do not.
    def part(path):
        root = Path(importlib.util.find_spec("auto_gptq").origin).parent
        spec = importlib.util.spec_from_file_location("part", root / path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    packing, rounding = map(
        part, ("nn_modules/qlinear/qlinear_cuda_old.py", "quantization/quantizer.py")
    )
    model, weights = as_modules(source).half(), {}
    for name, linear in list(model.named_modules()):
        if name.endswith(tuple(listed)):
            (quantizer := rounding.Quantizer()).configure(bits, perchannel=True, sym=False)
            quantizer.find_params(groups := linear.weight.float().view(-1, size), weight=True)
            linear.weight.data = quantizer.quantize(groups).view_as(linear.weight).half()
            outputs, inputs = linear.weight.shape
            module = packing.QuantLinear(bits, size, inputs, outputs, True, use_cuda_fp16=False)
            module.pack(
                linear, *(x.view(outputs, -1) for x in (quantizer.scale, quantizer.zero)), None
            )
            model.set_submodule(name, module)
    config = transformers.GPTQConfig(
        bits, group_size=size, sym=False, modules_in_block_to_quantize=[listed]
    )
    save(model.state_dict(), source, folder, config.to_dict())
    for name, module in model.float().named_modules():
        if hasattr(module, "qweight"):
            weights[f"{name}.weight"] = module(torch.eye(module.infeatures)).T
    return weights


def fp8(source, folder, block, skipped=None):
    """transformers quantizes a whole model only on a GPU, so this calls its two operations."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizers_utils import should_convert_module

    config = transformers.FineGrainedFP8Config(
        weight_block_size=block, modules_to_not_convert=skipped
    )
    owner = types.SimpleNamespace(quantization_config=config)
    state, weights = load_file(source / "model.safetensors"), {}
    for name in list(state):
        is_matrix = re.search(r"proj(_[a-z]+)?(\.weight)?$", name)
        if is_matrix and should_convert_module(name.removesuffix(".weight"), skipped):
            state |= (pair := Fp8Quantize(owner).convert({name: state[name]}))
            weights[name] = Fp8Dequantize(owner)._dequantize_one(*pair.values(), torch.float32)
    save(state, source, folder, config.to_dict())
    return weights


def mxfp4(source, folder):
    """transformers makes blocks only on a GPU, so these are random. It reads them on a CPU."""
    state = load_file(source / "model.safetensors")
    for name in (stacks := [name for name, weights in state.items() if weights.ndim == 3]):
        experts, inputs, outputs = state.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        state[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        state[f"{name}_scales"] = torch.randint(120, 125, shape, dtype=torch.uint8)
    skipped = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    save(state, source, folder, transformers.Mxfp4Config(skipped).to_dict())
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    return {name: model.get_parameter(name).data for name in stacks}


LINEAR_ATTENTION = "model.language_model.layers.0.linear_attn"
STATIC = {"num_bits": 8, "strategy": "tensor"}
UNEVEN = {"symmetric": False}
# By folder: the model_type, how it differs from SMALL, and what quantizes it.
MODELS = {
    "compressed-w8a8": (
        "qwen2",
        DENSE,
        partial(compressed, groups=[group("Linear", 8, "channel", input_activations=STATIC)]),
    ),
    "compressed-phi3": (
        "phi3",
        PHI3,
        partial(compressed, groups=[group("Linear", 4, "group", group_size=32, **UNEVEN)]),
    ),
    "compressed-mixed": (
        "llama",
        DENSE | {"intermediate_size": 256},
        partial(
            compressed,
            groups=[
                group("Linear", 4, "channel"),
                group("Embedding", 4, "group", group_size=32),
                group("lm_head", 8, "tensor"),
                group("re:.*q_proj", 4, "group", group_size=16),
                group("re:.*k_proj", 8, "group", group_size=16, **UNEVEN),
                group("re:.*o_proj", 4, "tensor", **UNEVEN),
                group("model.layers.0.mlp.down_proj", 4, "group", group_size=128),
            ],
            ignore=["re:.*v_proj$"],
        ),
    ),
    "compressed-fp8": (
        "llama",
        TIED,
        partial(
            compressed,
            groups=[
                group("Linear", 8, "channel", type="float"),
                group("re:.*[qk]_proj", 8, "tensor", type="float"),
                group("re:.*mlp", 8, "block", type="float", block_structure=[24, 24]),
            ],
            quantization_format="float-quantized",
        ),
    ),
    "compressed-experts": (
        "qwen3_moe",
        QWEN3_MOE,
        partial(
            compressed,
            groups=[group("Linear", 4, "group", group_size=32)],
            ignore=["lm_head", "model.layers.0.mlp.gate"],
        ),
    ),
    "compressed-act-order": (
        "llama",
        TIED,
        partial(
            compressed,
            groups=[group("Linear", 4, "group", group_size=32, actorder="group")],
            quantization_format="pack-quantized",
        ),
    ),
    "awq": ("qwen2", TIED | {"hidden_size": 64}, partial(awq, size=64, skipped=["k_proj"])),
    "awq-experts": ("mixtral", MIXTRAL, partial(awq, size=32, skipped=["gate"])),
    "gptq": (
        "llama",
        WIDE,
        partial(
            gptqmodel,
            bits=4,
            group_size=32,
            sym=False,
            desc_act=False,
            act_group_aware=False,
            dynamic={
                "-:.*v_proj": {},
                "+:.*o_proj": {"bits": 8, "group_size": -1, "sym": True},
                ".*down_proj": {"group_size": 256},
            },
        ),
    ),
    "gptq-v2-act-order": (
        "llama",
        DENSE | {"vocab_size": 128},
        partial(
            gptqmodel,
            bits=4,
            group_size=32,
            sym=False,
            desc_act=True,
            format="gptq_v2",
            lm_head=True,
            dynamic={".*q_proj": {"bits": 8}},
        ),
    ),
    "auto-gptq-experts": (
        "mixtral",
        MIXTRAL,
        partial(auto_gptq, bits=4, size=32, listed=["self_attn.q_proj", "w1", "w2", "w3"]),
    ),
    "fp8-experts": (
        "qwen3_moe",
        QWEN3_MOE,
        partial(fp8, block=(16, 8), skipped=["lm_head", "model.layers.0.mlp.gate", "o_proj"]),
    ),
    "fp8-fused": ("granitemoe", MIXTRAL, partial(fp8, block=(16, 8))),
    "fp8-phi3": ("phi3", PHI3, partial(fp8, block=None)),
    "mxfp4": ("gpt_oss", GPT_OSS, mxfp4),
    "compressed-qwen3.5-moe": (
        "qwen3_5_moe",
        QWEN3_5_MOE,
        partial(
            compressed,
            groups=[group("Linear", 4, "group", group_size=32, **UNEVEN)],
            ignore=["lm_head", "re:.*visual.*", "re:.*mlp.gate$", f"{LINEAR_ATTENTION}.in_proj_z"],
        ),
    ),
    "compressed-gemma4-moe": (
        "gemma4",
        GEMMA4_MOE,
        partial(
            compressed,
            groups=[group("Linear", 8, "channel", type="float")],
            ignore=["lm_head", "re:.*vision.*", "re:.*router"],
            quantization_format="float-quantized",
        ),
    ),
    "awq-qwen3.5-moe": (
        "qwen3_5_moe",
        QWEN3_5_MOE,
        partial(
            awq, size=32, skipped=["visual", "_attn", "shared_expert", "mlp.gate", "layers.0."]
        ),
    ),
    "fp8-qwen3.5": (
        "qwen3_5",
        QWEN3_5,
        partial(
            fp8,
            block=(16, 8),
            skipped=["model.visual", *(f"{LINEAR_ATTENTION}.in_proj_{x}" for x in "ab")],
        ),
    ),
    "gptq-qwen3.5": ("qwen3_5_text", QWEN3_5, partial(gptqmodel, bits=4, group_size=32)),
    "gptq-gemma4": ("gemma4_text", GEMMA4_SHARING, partial(gptqmodel, bits=4, group_size=32)),
}
ROLES = {
    "embed_tokens": ["embedding"],
    "lm_head": ["head"],
    "q_proj": ["query"],
    "k_proj": ["key"],
    "v_proj": ["value"],
    "qkv_proj": ["query", "key", "value"],
    "o_proj": ["attention_out"],
    "gate_proj": ["gate"],
    "up_proj": ["up"],
    "gate_up_proj": ["gate", "up"],
    "down_proj": ["down"],
    "gate": ["router"],
    "router": ["router"],
    "proj": ["router"],
    "shared_expert_gate": ["shared_gate"],
    "in_proj_qkv": ["delta_query", "delta_key", "delta_value"],
    **{f"in_proj_{x}": [f"delta_{x}"] for x in "zba"},
    "out_proj": ["delta_out"],
    "embed_tokens_per_layer": ["per_layer_embedding"],
    "per_layer_model_projection": ["per_layer_projection"],
    "per_layer_input_gate": ["input_gate"],
    "per_layer_projection": ["input_out"],
}


def matrices(model):
    """By plain name."""
    config = model.config.get_text_config()
    for name, weights in model.named_parameters():
        module = name.removesuffix(".weight").rpartition(".")[2]
        if not (roles := ROLES.get(module)) or re.search("visual|vision", name):
            continue
        layer = "".join(f"layers/{x}/" for x in re.findall(r"layers\.(\d+)", name))
        sizes = {"qkv_proj": [2, 1, 1], "in_proj_qkv": [1, 1, 2]}.get(module, [1] * len(roles))
        for index, matrix in enumerate(weights.view(-1, *weights.shape[-2:])):
            owner = layer + f"experts/{index}/expert_" * (weights.ndim == 3)
            pieces = matrix.split([len(matrix) * size // sum(sizes) for size in sizes])
            if config.model_type == "gpt_oss" and weights.ndim == 3:
                pieces = [matrix.T[first :: len(roles)] for first in range(len(roles))]
            elif config.model_type.startswith("qwen3_5") and module == "q_proj":
                halves = matrix.unflatten(0, (-1, 2, config.head_dim)).unbind(1)
                roles, pieces = ["query", "output_gate"], [x.flatten(0, 1) for x in halves]
            yield from zip((owner + role for role in roles), pieces, strict=True)


@torch.no_grad()
def main():
    for name in sys.argv[1:]:
        (family, changes, quantize), folder = MODELS[name], QUANTIZED / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as work:
            build(family, changes).to(torch.bfloat16).save_pretrained(
                source := Path(work), save_original_format=not name.endswith("-fused")
            )
            dequantized = quantize(source, folder)
            stored = load_file(folder / "model.safetensors") | dequantized
            state = {x: y.float() for x, y in load_file(source / "model.safetensors").items()}
            for key, weights in (
                state if state.keys() <= stored.keys() else unstacked(state)
            ).items():
                weights.copy_(stored[key])
            save_file(state, source / "model.safetensors")
            model = auto_class(family).from_pretrained(
                source,
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
            )
            digests = {x: digest(x, weights.detach().numpy()) for x, weights in matrices(model)}
            found = {"digests": digests, "scores": scores(model, IDS[:16])}
        (folder / "expected.json").write_text(json.dumps(found, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
