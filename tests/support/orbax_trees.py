"""Hugging Face folders rewritten, by Orbax itself, as MaxText checkpoints and Gemma releases.

This shares no code with the loader, so that a mistake in one does not cancel out in the other.
"""

import json
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from safetensors import safe_open

PADDING = 128  # Gemma 1 and 2 have 256,128 rows for their 256,000 tokens.


class Source:
    """A Hugging Face folder. Weights come out as float32, and kernels with their inputs first."""

    def __init__(self, folder):
        self.config = json.loads((Path(folder) / "config.json").read_text())
        # Numpy knows bfloat16 by name once JAX is imported.
        self.file = safe_open(Path(folder) / "model.safetensors", "np")
        self.family = self.config["model_type"]
        self.width = self.config["hidden_size"]
        self.depth = self.config["num_hidden_layers"]
        self.heads = self.config["num_attention_heads"]
        self.head_size = self.config.get("head_dim") or self.width // self.heads

    def weight(self, name):
        return self.file.get_tensor(f"{name}.weight").astype(np.float32)

    def of_layer(self, i, name):
        return self.weight(f"model.layers.{i}.{name}")

    def attention(self, i):
        """Query, key and value are [width, heads, head size], and output has the width last."""
        q, k, v, out = (self.of_layer(i, f"self_attn.{x}_proj").T for x in "qkvo")
        q, k, v = (x.reshape(self.width, -1, self.head_size) for x in (q, k, v))
        return q, k, v, out.reshape(self.heads, self.head_size, self.width)

    def mlp(self, i):
        return [self.of_layer(i, f"mlp.{x}_proj").T for x in ("gate", "up", "down")]

    def embedding(self):
        padding = PADDING if self.family in ("gemma", "gemma2") else 0
        return np.pad(self.weight("model.embed_tokens"), ((0, padding), (0, 0)))


def write_maxtext(
    hf_folder,
    run_folder,
    *,
    scanned,
    optimizer_state=False,
    nnx=False,
    interleaved=False,
    dtype=np.float32,
    use_ocdbt=True,
    use_zarr3=True,
    edit=None,
):
    """Write a Llama, Mistral or Gemma 1 as step 0 of a run, and return the `items` folder.

    The weights are under params/params. With `nnx` they are at the root, or under `model` when
    there is optimizer state. `edit` gets the whole tree, to change in place.
    """
    weights = maxtext_weights(Source(hf_folder), scanned, nnx, interleaved)
    weights = jax.tree.map(lambda x: np.asarray(x, dtype, order="C"), weights)
    tree = (nnx_state if nnx else linen_state)(weights, optimizer_state)
    if edit:
        edit(tree)
    run_folder = Path(run_folder).resolve()
    with ocp.CheckpointManager(
        run_folder,
        item_names=("items",),
        item_handlers={
            "items": ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
        },
        options=ocp.CheckpointManagerOptions(enable_async_checkpointing=False),
    ) as manager:
        # Forced, so that a second write to one folder fails instead of being skipped.
        manager.save(0, args=ocp.args.Composite(items=ocp.args.PyTreeSave(tree)), force=True)
    return run_folder / "0" / "items"


def maxtext_weights(source, scanned, nnx, interleaved):
    assert source.family in ("llama", "mistral", "gemma"), source.family
    embedding = source.embedding()
    decoder = {"decoder_norm": maxtext_norm(source, source.weight("model.norm"))}
    if source.family == "gemma":
        embedding *= source.width**0.5
    else:
        tied = source.config.get("tie_word_embeddings")
        decoder["logits_dense"] = {"kernel": (embedding if tied else source.weight("lm_head")).T}

    layers = [maxtext_layer(source, i, interleaved) for i in range(source.depth)]
    if scanned:
        decoder["layers"] = jax.tree.map(lambda *arrays: np.stack(arrays, axis=1), *layers)
    elif nnx:
        decoder["layers"] = {str(i): layer for i, layer in enumerate(layers)}
    else:
        decoder |= {f"layers_{i}": layer for i, layer in enumerate(layers)}
    return {"token_embedder": {"embedding": embedding}, "decoder": decoder}


def maxtext_layer(source, i, interleaved):
    q, k, v, out = source.attention(i)
    if interleaved:
        q, k = interleave(q), interleave(k)
    attention = {"query": q / source.head_size**0.5, "key": k, "value": v, "out": out}
    mlp = zip(("wi_0", "wi_1", "wo"), source.mlp(i), strict=True)
    first, second = "pre_self_attention_layer_norm", "post_self_attention_layer_norm"
    if source.family == "gemma":
        first, second = "pre_self_attention_norm", "pre_ffw_norm"
    return {
        "self_attention": {name: {"kernel": x} for name, x in attention.items()},
        "mlp": {name: {"kernel": x} for name, x in mlp},
        first: maxtext_norm(source, source.of_layer(i, "input_layernorm")),
        second: maxtext_norm(source, source.of_layer(i, "post_attention_layernorm")),
    }


def maxtext_norm(source, scale):
    return {"scale": scale + 1 if source.family == "gemma" else scale}


def interleave(x):
    """Hugging Face rotates channel j with j + d/2; this moves the pair to 2j and 2j + 1."""
    return x.reshape(*x.shape[:-1], 2, -1).swapaxes(-1, -2).reshape(x.shape)


def adam(params, count):
    """The moments have the weights' names and shapes, but values that would ruin the model."""
    moments = {
        "mu": jax.tree.map(lambda x: np.full_like(x, -3), params),
        "nu": jax.tree.map(lambda x: np.full_like(x, 9), params),
    }
    return moments | {"count": count}


def linen_state(weights, optimizer_state):
    params, zero = {"params": weights}, np.zeros((), np.int32)
    if not optimizer_state:
        return {"step": 0, "params": params, "opt_state": {}}  # As the converters leave it.
    # AdamW is a chain: the moments, weight decay (which has no state) and the schedule.
    chain = [adam(params, zero), None, {"count": zero}]
    return {"step": zero, "params": params, "opt_state": chain}


def nnx_state(weights, optimizer_state):
    zero = np.zeros((), np.int32)
    # A module's random streams are saved among its weights.
    stream = {"count": np.zeros((), np.uint32), "key": np.zeros(2, np.uint32)}
    rngs = {"rngs": {"aqt": stream, "dropout": stream, "params": stream}}
    tree = weights | {"decoder": weights["decoder"] | {"dropout": rngs}}
    if optimizer_state:
        chain = {"0": adam(weights, zero), "2": {"count": zero}}
        tree = {"model": tree, "optimizer": {"step": np.zeros((), np.uint32), "opt_state": chain}}
    return jax.tree.map(lambda x: {"value": x}, tree)


def write_gemma(hf_folder, folder, *, gating_transposed, use_ocdbt=True, edit=None):
    """Write a Gemma 1, 2 or 3 as Google releases it, and return the folder.

    The gating is [2, MLP width, width] if `gating_transposed`, and else [2, width, MLP width].
    `edit` gets the tree, {"transformer/...": {leaf: array}}, to change in place.
    """
    source = Source(hf_folder)
    assert source.family in ("gemma", "gemma2", "gemma3_text"), source.family
    tree = {
        "transformer/embedder": {"input_embedding": source.embedding()},
        "transformer/final_norm": {"scale": source.weight("model.norm")},
    }
    for i in range(source.depth):
        for name, leaves in gemma_layer(source, i, gating_transposed).items():
            tree[f"transformer/layer_{i}/{name}"] = leaves
    tree = jax.tree.map(np.ascontiguousarray, tree)
    if edit:
        edit(tree)
    folder = Path(folder).resolve()
    if folder.exists():
        folder.rmdir()  # Orbax insists on making the folder, and pytest hands out empty ones.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_zarr3=False)
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder, tree)
    return folder


def gemma_layer(source, i, gating_transposed):
    *qkv, out = source.attention(i)
    q, k, v = (x.swapaxes(0, 1) for x in qkv)
    gate, up, down = source.mlp(i)
    kernels = {
        "attn/attn_vec_einsum": out,
        "mlp/gating_einsum": np.stack([gate.T, up.T] if gating_transposed else [gate, up]),
        "mlp/linear": down,
    }
    if len(k) == len(q):
        kernels["attn/qkv_einsum"] = np.stack([q, k, v])
    else:
        kernels |= {"attn/q_einsum": q, "attn/kv_einsum": np.stack([k, v])}

    norms = {"pre_attention_norm": "input_layernorm"}
    if source.family == "gemma":
        # Hugging Face's name means the MLP's input here, but the attention's output from Gemma 2.
        norms["pre_ffw_norm"] = "post_attention_layernorm"
    else:
        norms["post_attention_norm"] = "post_attention_layernorm"
        norms["pre_ffw_norm"] = "pre_feedforward_layernorm"
        norms["post_ffw_norm"] = "post_feedforward_layernorm"
    if source.family == "gemma3_text":
        norms |= {"attn/_query_norm": "self_attn.q_norm", "attn/_key_norm": "self_attn.k_norm"}
    layer = {name: {"w": x} for name, x in kernels.items()}
    return layer | {name: {"scale": source.of_layer(i, hf)} for name, hf in norms.items()}
