"""Turns Tunix's `RolloutConfig` into an `LLM`'s options and a call's settings."""

import dataclasses
from typing import Any

import jax
import numpy as np
from tunix.rl.rollout.base_rollout import RolloutConfig

_READ_BY_EACH_CALL = {
    *("max_tokens_to_generate", "max_prompt_length", "eos_tokens", "return_logprobs"),
    *("temperature", "top_p", "top_k", "seed"),
}
_READ_AT_THE_START = {"data_type", "tensor_parallel_size", "data_parallel_size", "kv_cache_size"}


def llm_options(config: RolloutConfig, context: int) -> dict[str, Any]:
    """Only those that `config` sets. `context` is the model's longest."""
    changed = _differences(config, RolloutConfig())
    if refused := changed - _READ_BY_EACH_CALL - _READ_AT_THE_START:
        raise ValueError(
            f"SlipstreamRollout cannot honour RolloutConfig's {', '.join(sorted(refused))}; "
            "it takes an LLM's options, such as gpu_memory_utilization, as keywords"
        )
    options = {x: getattr(config, x) for x in changed if x.endswith("_parallel_size")}
    if "data_type" in changed:
        options["dtype"] = np.dtype(config.data_type).name
    if "kv_cache_size" in changed:  # Tunix counts it in tokens of one sequence.
        options["max_model_len"] = min(config.kv_cache_size, context)
    return options


def call_settings(config: RolloutConfig, at_start: RolloutConfig, eos_id: int) -> dict[str, Any]:
    """A call's config may be another than the first, since Tunix has one for evaluation."""
    # A sequence that is too long for the first config's cache is refused when it comes.
    fixed = _differences(config, at_start) & _differences(config, RolloutConfig())
    if fixed := fixed - _READ_BY_EACH_CALL - {"kv_cache_size"}:
        raise ValueError(f"RolloutConfig's {min(fixed)} cannot change once the rollout has started")
    return {
        "max_tokens": config.max_tokens_to_generate,
        "temperature": config.temperature,
        "top_p": config.top_p,
        "top_k": config.top_k,
        "logprobs": 0 if config.return_logprobs else None,
        # Tunix's stop tokens replace the model's.
        "ignore_eos": True,
        "stop_token_ids": config.eos_tokens or [eos_id],
    }


def seeds(config: RolloutConfig, call: int, count: int) -> list[int]:
    """One for each prompt, or a group's copies of one prompt would all get the same answer."""
    seed = config.seed
    if isinstance(seed, jax.Array) and jax.numpy.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    entropy = None if seed is None else [x % 2**64 for x in np.ravel(seed).tolist()]
    states = np.random.SeedSequence(entropy, spawn_key=[call]).generate_state(count)  # [count]
    return list(map(int, states))


def _differences(one: RolloutConfig, other: RolloutConfig) -> set[str]:
    names = {field.name for field in dataclasses.fields(one)} - {"seed"}  # It may be an array.
    return {name for name in names if getattr(one, name) != getattr(other, name)}
