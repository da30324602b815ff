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
GEMMA4 = GEMMA2 | HEAD_NORMS | {"layer_scale": "model.layers.{layer}.layer_scalar"}
GEMMA4_PER_LAYER = {
    "per_layer_embedding": "model.embed_tokens_per_layer.weight",
    "per_layer_projection": "model.per_layer_model_projection.weight",
    "per_layer_norm": "model.per_layer_projection_norm.weight",
    **in_layer(
        "weight",
        input_gate="per_layer_input_gate",
        input_out="per_layer_projection",
        input_out_norm="post_per_layer_input_norm",
    ),
}
GPT_OSS = LLAMA | in_layer("sinks", sinks="self_attn")
QWEN3_5 = (
    LLAMA
    | HEAD_NORMS
    | in_layer("A_log", delta_a_log="linear_attn")
    | in_layer("dt_bias", delta_dt_bias="linear_attn")
    | in_layer(
        "weight",
        output_gate="self_attn.q_proj",
        **{f"delta_{x}": "linear_attn.in_proj_qkv" for x in ("query", "key", "value")},
        **{f"delta_{x}_conv": "linear_attn.conv1d" for x in ("query", "key", "value")},
        **{f"delta_{x}": f"linear_attn.in_proj_{x}" for x in "zba"},
        delta_gain="linear_attn.norm",
        delta_out="linear_attn.out_proj",
    )
)
QWEN3_5_SHARED_EXPERT = in_layer(
    "weight", **{role: f"mlp.shared_expert.{role}_proj" for role in ("gate", "up", "down")}
)


def biases(*roles: str) -> dict[str, str]:
    return {f"{role}_bias": LLAMA[role].removesuffix("weight") + "bias" for role in roles}


def _experts(module: str, router: str, gate: str, up: str, down: str) -> dict[str, str]:
    names = {"router": router, "expert_gate": gate, "expert_up": up, "expert_down": down}
    prefix = f"model.layers.{{layer}}.{module}".rstrip(".")
    return {role: f"{prefix}.{name}" for role, name in names.items()}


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
QWEN3_5_EXPERTS = tuple(
    spelling | in_layer("weight", shared_gate="mlp.shared_expert_gate")
    for spelling in QWEN3_EXPERTS[::-1]
)
GPT_OSS_EXPERTS = (
    _experts("mlp", "router.weight", *_FUSED)
    | in_layer("bias", router_bias="mlp.router")
    | in_layer("gate_up_proj_bias", expert_gate_bias="mlp.experts", expert_up_bias="mlp.experts")
    | in_layer("down_proj_bias", expert_down_bias="mlp.experts"),
)
_GEMMA4_ROUTING = (
    in_layer("scale", router_norm="router")
    | in_layer("per_expert_scale", router_scales="router")
    | in_layer(
        "weight",
        experts_norm="pre_feedforward_layernorm_2",
        experts_out_norm="post_feedforward_layernorm_2",
        shared_out_norm="post_feedforward_layernorm_1",
    )
)
GEMMA4_EXPERTS = tuple(
    _experts("", "router.proj.weight", *names) | _GEMMA4_ROUTING
    for names in (_FUSED, _separate("gate_proj", "up_proj", "down_proj"))
)
