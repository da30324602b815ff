"""GRPO in plain JAX, with Slipstream sampling on the trainer's own devices.

It teaches a small Llama to name the largest of three numbers. For a task of your own, pass other
problems and another reward to `train`.

    python examples/grpo.py >curve.jsonl
"""

import argparse
import functools
import json
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
from safetensors.flax import load_file

from slipstream_server import LLM, Result

Weights = dict[str, jax.Array]  # By Hugging Face's names, which `update_weights` takes.


class Problem(NamedTuple):
    prompt: str
    answer: str


class Settings(NamedTuple):
    steps: int = 30
    prompts_per_step: int = 8
    group_size: int = 6
    max_tokens: int = 4
    temperature: float = 1.0
    learning_rate: float = 3e-5
    clip: float = 0.2
    eval_every: int = 5
    seed: int = 0


class Batch(NamedTuple):
    tokens: jax.Array  # [batch, length]: a prompt, its answer, then padding.
    positions: jax.Array  # [batch, max_tokens]: where the answer's tokens are.
    mask: jax.Array  # [batch, max_tokens]: false after the answer's end.
    logprobs: jax.Array  # [batch, max_tokens]: as sampled.
    advantages: jax.Array  # [batch, 1]


def largest_number_problems(count: int) -> list[Problem]:
    """No two have the same numbers, so a held-out problem is no reordering of a trained one."""
    rng, found = random.Random(0), dict[frozenset[int], Problem]()
    while len(found) < count:
        a, b, c = numbers = rng.sample(range(10, 100), 3)
        problem = Problem(f"Of {a}, {b} and {c}, the largest is", str(max(numbers)))
        found[frozenset(numbers)] = problem
    return list(found.values())


def starts_with_answer(problem: Problem, result: Result) -> float:
    return float(re.match(rf"\s*{problem.answer}\b", result.text) is not None)


def load(model: str) -> tuple[dict[str, Any], Weights]:
    folder = Path(model)
    if not folder.is_dir():
        wanted = ["config.json", "model*.safetensors"]
        folder = Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("attention_bias") or config.get("mlp_bias"):
        raise ValueError(f"this example's forward pass is Llama's with no biases, unlike {model}'s")
    weights: Weights = {}
    for path in folder.glob("model*.safetensors"):
        weights |= {name: x.astype(jnp.float32) for name, x in load_file(path).items()}
    if config.get("tie_word_embeddings"):
        weights.pop("lm_head.weight", None)
    return config, weights


def rope_frequencies(config: dict[str, Any], head_size: int) -> jax.Array:  # [head_size / 2]
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    plain: jax.Array = rope.get("rope_theta", 1e4) ** -(jnp.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return plain
    if kind != "llama3":
        raise ValueError(f"this example's forward pass has no RoPE of type {kind}")
    turns = plain * rope["original_max_position_embeddings"] / (2 * jnp.pi)
    band = jnp.array([rope["low_freq_factor"], rope["high_freq_factor"]])
    return plain * jnp.interp(turns, band, jnp.array([1 / rope["factor"], 1]))


def forward(
    config: dict[str, Any],
    weights: Weights,
    tokens: jax.Array,  # [batch, length]
    positions: jax.Array,  # [batch, wanted]
) -> jax.Array:  # [batch, wanted, vocab]: the logits at those positions.
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    angles = jnp.arange(tokens.shape[1])[:, None, None] * rope_frequencies(config, head_size)
    cos, sin = jnp.cos(angles), jnp.sin(angles)  # [length, 1, head_size / 2]

    def linear(name: str, x: jax.Array) -> jax.Array:
        return jnp.einsum("...i,oi->...o", x, weights[f"{name}.weight"])

    def norm(name: str, x: jax.Array) -> jax.Array:
        scale = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config["rms_norm_eps"])
        return x * scale * weights[f"{name}.weight"]

    def rotate(x: jax.Array) -> jax.Array:  # [batch, length, heads, head_size]
        one, two = jnp.split(x, 2, -1)
        return jnp.concatenate([one * cos - two * sin, two * cos + one * sin], -1)

    x = weights["model.embed_tokens.weight"][tokens]  # [batch, length, hidden]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        h = norm(f"{layer}.input_layernorm", x)
        q, k, v = (
            linear(f"{layer}.self_attn.{name}_proj", h).reshape(*tokens.shape, -1, head_size)
            for name in "qkv"
        )
        h = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += linear(f"{layer}.self_attn.o_proj", h.reshape(*tokens.shape, -1))
        h = norm(f"{layer}.post_attention_layernorm", x)
        h = jax.nn.silu(linear(f"{layer}.mlp.gate_proj", h)) * linear(f"{layer}.mlp.up_proj", h)
        x += linear(f"{layer}.mlp.down_proj", h)
    x = norm("model.norm", jnp.take_along_axis(x, positions[..., None], 1))
    return linear("lm_head" if "lm_head.weight" in weights else "model.embed_tokens", x)


def make_batch(results: Sequence[Result], rewards: Sequence[float], settings: Settings) -> Batch:
    """`results` holds one group after another, as `generate` returns them."""
    starts = np.array([len(x.prompt_token_ids) for x in results])  # [batch]
    # Each new length compiles the step again, so lengths are rounded up.
    length = -(-(starts.max() + settings.max_tokens) // 4) * 4
    tokens = np.zeros((len(results), length), np.int32)
    logprobs = np.zeros((len(results), settings.max_tokens), np.float32)
    for row, result in enumerate(results):
        sequence = result.prompt_token_ids + result.token_ids
        tokens[row, : len(sequence)] = sequence
        logprobs[row, : len(result.logprobs)] = result.logprobs
    offsets = np.arange(settings.max_tokens)
    mask = offsets < np.array([[len(x.token_ids)] for x in results])
    groups = np.reshape(rewards, (-1, settings.group_size))  # [prompts, group_size]
    advantages = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-4)
    arrays = tokens, starts[:, None] + offsets, mask, logprobs, advantages.reshape(-1, 1)
    return Batch(*map(jnp.asarray, arrays))


def train_step(
    config: dict[str, Any],
    settings: Settings,
    weights: Weights,
    moments: tuple[Weights, Weights],
    step: int,
    batch: Batch,
) -> tuple[Weights, tuple[Weights, Weights], jax.Array]:
    """One step of Adam. It also returns how far its logprobs were from the sampler's, at most."""

    def loss(weights: Weights) -> tuple[jax.Array, jax.Array]:
        logits = forward(config, weights, batch.tokens, batch.positions - 1) / settings.temperature
        sampled = jnp.take_along_axis(batch.tokens, batch.positions, 1)[..., None]
        logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), sampled, -1)[..., 0]
        log_ratio = jnp.where(batch.mask, logprobs - batch.logprobs, 0)  # [batch, max_tokens]
        ratio = jnp.exp(log_ratio)
        clipped = ratio.clip(1 - settings.clip, 1 + settings.clip)
        gain = jnp.minimum(ratio * batch.advantages, clipped * batch.advantages)
        return -gain.mean(where=batch.mask), abs(log_ratio).max()

    grads, gap = jax.grad(loss, has_aux=True)(weights)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], grads)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, moments[1], grads)
    rate = settings.learning_rate * jnp.sqrt(1 - 0.99**step) / (1 - 0.9**step)
    weights = jax.tree.map(lambda w, m, s: w - rate * m / (s**0.5 + 1e-8), weights, mean, square)
    return weights, (mean, square), gap


def train(
    model: str,
    problems: Sequence[Problem],
    held_out: Sequence[Problem],
    reward: Callable[[Problem, Result], float],
    settings: Settings,
) -> Iterator[dict[str, float]]:
    """Yields a row of the curve before the first step and after each."""
    if settings.group_size < 2 or settings.temperature <= 0:
        raise ValueError("GRPO compares answers, so it needs group_size > 1 and temperature > 0")
    config, weights = load(model)
    moments = jax.tree.map(jnp.zeros_like, (weights, weights))
    update = jax.jit(functools.partial(train_step, config, settings), donate_argnums=(0, 1))
    rng = random.Random(settings.seed)
    llm = LLM(
        model,
        devices=jax.devices(),
        gpu_memory_utilization=0.3,
        dtype="float32",  # A few dozen small steps would mostly be rounded away in bfloat16.
        logprobs_mode="processed_logprobs",  # The loss needs them after the temperature.
        generation_config="none",  # The model's may set a cutoff, which the loss does not have.
    )

    def rollout(chosen: Sequence[Problem], n: int, **own: Any) -> tuple[list[Result], list[float]]:
        prompts = [x.prompt for x in chosen]
        results = llm.generate(prompts, n=n, max_tokens=settings.max_tokens, use_tqdm=False, **own)
        return results, [reward(chosen[row // n], x) for row, x in enumerate(results)]

    def evaluate() -> dict[str, float]:
        return {"held_out": float(np.mean(rollout(held_out, 1, temperature=0)[1]))}

    with llm:
        yield {"step": 0} | evaluate()
        for step in range(1, settings.steps + 1):
            results, rewards = rollout(
                rng.sample(problems, settings.prompts_per_step),
                settings.group_size,
                temperature=settings.temperature,
                seed=rng.getrandbits(31),
                logprobs=0,
            )
            llm.sleep()  # The step's activations take the KV cache's memory.
            batch = make_batch(results, rewards, settings)
            weights, moments, gap = update(weights, moments, step, batch)
            llm.update_weights(weights)
            llm.wake_up()
            row = {"step": step, "reward": float(np.mean(rewards)), "logprob_gap": float(gap)}
            is_due = step % settings.eval_every == 0 or step == settings.steps
            yield row | (evaluate() if is_due else {})


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs GRPO, and prints a line of JSON a step.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in Settings._field_defaults.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=type(default), default=default, help="default: %(default)s")
    given, start = vars(parser.parse_args()), time.monotonic()
    for name, value in given.items():
        if name not in ("model", "seed") and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    model, problems = given.pop("model"), largest_number_problems(5000)
    for row in train(model, problems[200:], problems[:200], starts_with_answer, Settings(**given)):
        row["seconds"] = round(time.monotonic() - start)
        print(json.dumps({name: round(x, 6) for name, x in row.items()}), flush=True)


if __name__ == "__main__":
    main()
