"""The tiny Llama's forward pass in NumPy's float64. It shares no code with the engine."""

import functools

import numpy as np
from scipy.special import expit, softmax

from tests.support import tiny_model

_CONFIG, _tensors = tiny_model.CONFIG, functools.cache(tiny_model.tensors)


def logits(ids):
    """[tokens, vocab]."""
    weights = {name: x.astype(np.float64) for name, x in _tensors().items()}
    x = weights["model.embed_tokens.weight"][list(ids)]
    for index in range(_CONFIG["num_hidden_layers"]):
        own = {n.split(".")[-2]: w for n, w in weights.items() if f".layers.{index}." in n}
        x = x + _attention(_norm(x, own["input_layernorm"]), own) @ own["o_proj"].T
        normed = _norm(x, own["post_attention_layernorm"])
        gate, up = normed @ own["gate_proj"].T, normed @ own["up_proj"].T
        x = x + (gate * expit(gate) * up) @ own["down_proj"].T
    return _norm(x, weights["model.norm.weight"]) @ weights["lm_head.weight"].T


def _norm(x, gain):
    return gain * x / np.sqrt((x**2).mean(axis=1, keepdims=True) + _CONFIG["rms_norm_eps"])


def _attention(x, weights):
    count, size = len(x), _CONFIG["head_dim"]
    q, k, v = ((x @ weights[f"{name}_proj"].T).reshape(count, -1, size) for name in "qkv")
    k, v = (np.repeat(each, q.shape[1] // each.shape[1], axis=1) for each in (k, v))
    scores = np.einsum("qhd,khd->hqk", _rotated(q), _rotated(k)) / size**0.5
    attended = softmax(np.where(np.tri(count), scores, -np.inf), axis=2)
    return np.einsum("hqk,khd->qhd", attended, v).reshape(count, -1)


def _rotated(x):
    """Of [tokens, heads, size]. Llama 3.1 slows the frequencies that turn least in its context."""
    scaling, half = _CONFIG["rope_scaling"], x.shape[2] // 2
    frequencies = _CONFIG["rope_theta"] ** -(np.arange(half) / half)
    turns = scaling["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
    frequencies *= kept + (1 - kept) / scaling["factor"]
    angles = np.arange(len(x))[:, None, None] * frequencies
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=2)
