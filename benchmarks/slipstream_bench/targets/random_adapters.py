"""Gives a server LoRA adapters of random numbers, which cost as much as trained ones."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from slipstream_bench.targets.engines import EngineSpec
from slipstream_bench.targets.servers import Launch
from slipstream_engine.checkpoints.huggingface import layer_matrices
from slipstream_engine.models.config import ModelConfig

_STRENGTH = 0.05  # The size of a term beside that of its inputs.


def adapter_names(count: int) -> tuple[str, ...]:
    return tuple(f"random-{index}" for index in range(count))


@contextlib.contextmanager
def with_random_adapters(launch: Launch, engine: EngineSpec, count: int) -> Iterator[Launch]:
    """They have the engine's highest rank, and their files last as long as the context."""
    names = adapter_names(count)
    with tempfile.TemporaryDirectory(prefix="slipstream-adapters-") as root:
        for seed, name in enumerate(names):
            write_random_adapter(
                Path(root, name), engine.config, engine.options.max_lora_rank, seed
            )
        flags = [f"--lora-modules={name}={Path(root, name)}" for name in names]
        yield launch._replace(
            command=[*launch.command, *flags],
            facts={**launch.facts, "random_adapters": count},
            adapters=names,
        )


def write_random_adapter(folder: Path, config: ModelConfig, rank: int, seed: int) -> None:
    rng, tensors, modules = np.random.default_rng(seed), {}, layer_matrices(config)
    for module, matrix in modules.items():
        outputs, inputs = matrix.shape
        a = rng.normal(0, inputs**-0.5, (rank, inputs))
        b = rng.normal(0, _STRENGTH * rank**-0.5, (outputs, rank))
        tensors[f"base_model.model.{module}.lora_A.weight"] = a.astype(np.float16)
        tensors[f"base_model.model.{module}.lora_B.weight"] = b.astype(np.float16)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": [*modules]}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "adapter_model.safetensors")
