"""Where each family's Hugging Face checkpoint keeps the tensor of each role."""


def in_layer(kind: str, **modules: str) -> dict[str, str]:
    return {role: f"model.layers.{{layer}}.{module}.{kind}" for role, module in modules.items()}


LLAMA = {
    "embedding": "model.embed_tokens.weight",
    **in_layer(
        "weight",
        attention_norm="input_layernorm",
        query="self_attn.q_proj",
        key="self_attn.k_proj",
        value="self_attn.v_proj",
        attention_out="self_attn.o_proj",
        mlp_norm="post_attention_layernorm",
        gate="mlp.gate_proj",
        up="mlp.up_proj",
        down="mlp.down_proj",
    ),
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
}
HEAD_NORMS = in_layer("weight", query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
GEMMA2 = LLAMA | in_layer(
    "weight",
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)
PHI3 = LLAMA | in_layer(
    "weight",
    **dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj"),
    **dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
)


def biases(*roles: str) -> dict[str, str]:
    return {f"{role}_bias": LLAMA[role].removesuffix("weight") + "bias" for role in roles}


def _experts(module: str, router: str, gate: str, up: str, down: str) -> dict[str, str]:
    names = {"router": router, "expert_gate": gate, "expert_up": up, "expert_down": down}
    return {role: f"model.layers.{{layer}}.{module}.{name}" for role, name in names.items()}


def _separate(*projections: str) -> list[str]:
    return [f"experts.{{expert}}.{projection}.weight" for projection in projections]


# Published files have each family's first spelling. transformers holds the experts fused in memory,
# and trainers that save its state as it is write the last one.
_FUSED = ("experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj")
MIXTRAL_EXPERTS = (
    _experts("block_sparse_moe", "gate.weight", *_separate("w1", "w3", "w2")),
    _experts("mlp", "gate.weight", *_FUSED),
)
QWEN3_EXPERTS = (
    _experts("mlp", "gate.weight", *_separate("gate_proj", "up_proj", "down_proj")),
    _experts("mlp", "gate.weight", *_FUSED),
)
GRANITE_EXPERTS = (
    _experts(
        "block_sparse_moe",
        "router.layer.weight",
        "input_linear.weight",
        "input_linear.weight",
        "output_linear.weight",
    ),
    _experts("block_sparse_moe", "router.weight", *_FUSED),
)
