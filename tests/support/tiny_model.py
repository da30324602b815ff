"""A small random Llama with Llama 3.1's RoPE scaling, or a Gemma, as a Hugging Face folder.

Its sizes are awkward on purpose: nothing is a multiple of a kernel's block, the vocabulary does
not divide by the shards, and four shards outnumber the KV heads.
"""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "vocab_size": 1001,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 4.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
    "tie_word_embeddings": False,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
BOS, EOS, END_OF_TURN = 256, 257, 258
WORDS = {"aE": 259, "Db": 260}  # Tokens of two letters. Ids below 256 are the bytes.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)


def tensors(mlp_width=100):
    rng = np.random.RandomState(0)  # Unlike the newer generators, its stream never changes.

    def matrix(outputs, inputs):
        return rng.normal(0, 1.5 / inputs**0.5, (outputs, inputs)).astype(np.float32)

    def gain():
        return rng.uniform(0.5, 1.5, 72).astype(np.float32)

    found = {
        "model.embed_tokens.weight": 4 * matrix(1001, 72),
        "model.norm.weight": gain(),
        "lm_head.weight": matrix(1001, 72),
    }
    for layer in range(2):
        for name, tensor in {
            "input_layernorm": gain(),
            "post_attention_layernorm": gain(),
            "self_attn.q_proj": matrix(96, 72),
            "self_attn.k_proj": matrix(24, 72),
            "self_attn.v_proj": matrix(24, 72),
            "self_attn.o_proj": matrix(72, 96),
            "mlp.gate_proj": matrix(mlp_width, 72),
            "mlp.up_proj": matrix(mlp_width, 72),
            "mlp.down_proj": matrix(72, mlp_width),
        }.items():
            found[f"model.layers.{layer}.{name}.weight"] = tensor
    # Zeros, as pruning and untrained tokens leave them: a row, a channel and a whole value head.
    found["model.embed_tokens.weight"][7] = 0
    found["model.layers.0.mlp.up_proj.weight"][3] = 0
    found["model.layers.1.self_attn.v_proj.weight"][:12] = 0
    return found


def tokenizer():
    """Byte-level, and like Llama's it adds BOS."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocab = {chr(byte): byte for byte in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}
    vocab |= {"<s>": BOS, "</s>": EOS, "<eot>": END_OF_TURN} | WORDS
    built = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    built.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = tokenizers.decoders.ByteLevel()
    built.add_special_tokens(["<s>", "</s>", "<eot>"])
    built.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return built


def write(folder, weights=None, **config_changes):
    folder.mkdir(exist_ok=True)
    save_file(weights or tensors(), folder / "model.safetensors", {"format": "pt"})
    tokenizer().save(str(folder / "tokenizer.json"))
    for name, content in {
        "config.json": CONFIG | config_changes,
        "generation_config.json": {"eos_token_id": [EOS, END_OF_TURN]},
        "tokenizer_config.json": {
            "bos_token": "<s>",
            "eos_token": {"content": "</s>"},
            "chat_template": TEMPLATE,
        },
    }.items():
        (folder / name).write_text(json.dumps(content, indent=1))
    return folder


def write_first_layer(folder, whole):
    """A smaller model that often agrees with the one in `whole`, and has its tokenizer."""
    weights = {name: x for name, x in tensors().items() if "layers.1." not in name}
    write(folder, weights, num_hidden_layers=1)
    (folder / "tokenizer.json").write_bytes((whole / "tokenizer.json").read_bytes())
    return folder


def write_gemma(folder):
    weights = {name: x - (x.ndim == 1) for name, x in tensors().items() if name != "lm_head.weight"}
    weights["model.embed_tokens.weight"] /= 8  # Gemma scales it up again.
    # Like the config of Google's release, this names plain GELU and means the tanh form.
    config = {"hidden_act": "gelu", "rope_scaling": None, "tie_word_embeddings": True}
    return write(folder, weights, model_type="gemma", **config)
