"""Runs step plans on the devices, and owns the state that lives there."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from numpy.typing import NDArray

from slipstream_engine import batch, devices, host, programs, sharding
from slipstream_engine.checkpoints.folder import fetch_weights, find_model
from slipstream_engine.checkpoints.tensors import Safetensors
from slipstream_engine.contract import (
    EngineInfo,
    Logprobs,
    PendingStep,
    Row,
    StepPlan,
    StepResult,
)
from slipstream_engine.kernels.interface import Matrix
from slipstream_engine.kernels.select import select_kernels
from slipstream_engine.loader import load_weights
from slipstream_engine.memory import MemoryPlan, plan_memory
from slipstream_engine.model import Model
from slipstream_engine.models import decoder
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions
from slipstream_engine.sampling import Sampled


def load_executor(name: str, options: EngineOptions) -> "JaxExecutor":
    """Loads a model from a hub name or a folder, and compiles every program."""
    folder = find_model(name)
    config = read_config(folder)
    sharding.check_shard_count(config, options.tensor_parallel_size)
    mesh = devices.open_mesh(options.device, options.tensor_parallel_size)
    devices.use_compile_cache()
    dtype = np.dtype(jnp.float32 if options.dtype == "float32" else jnp.bfloat16)
    kernels = select_kernels(
        devices.platform_of(mesh), dtype, options.cpu_kernels, options.cpu_threads
    )
    model = Model(
        config=config, mesh=mesh, kernels=kernels, dtype=dtype, quantization=options.quantization
    )
    plan = plan_memory(model, options, devices.free_memory(mesh))
    weights = load_weights(model, Safetensors(fetch_weights(name, folder)).read)
    return JaxExecutor(model, plan, weights)


class JaxExecutor:
    def __init__(
        self, model: Model, plan: MemoryPlan, weights: decoder.Weights[Matrix, jax.Array]
    ) -> None:
        self.limits = limits = plan.limits
        self.info = _describe(model, plan)
        self._model = model
        self._weights = weights
        self._head = decoder.head_of(weights)
        self._forward, self._sample = programs.compile_all(model, limits)
        self._cache = programs.new_cache(model, limits)
        slots = programs.last_tokens_type(model, limits)
        self._last_tokens = jax.device_put(np.zeros(slots.shape, slots.dtype), slots.sharding)
        self._hidden: jax.Array | None = None  # [max rows, width], from the last forward

    def forward(self, plan: StepPlan) -> None:
        size = _bucket(self._forward, sum(len(span.tokens) for span in plan.spans))
        self._hidden, self._cache = self._forward[size](
            self._weights,
            self._cache,
            self._last_tokens,
            batch.pack_forward(plan, self.limits, size),
        )

    def sample(self, plan: StepPlan) -> PendingStep:
        if not plan.rows:
            return _Pending(functools.partial(_no_rows, self._hidden))
        size = _bucket(self._sample, len(plan.rows))
        sampled, self._last_tokens = self._sample[size](
            self._head, self._hidden, self._last_tokens, batch.pack_sample(plan, self.limits, size)
        )
        sampled.tokens.copy_to_host_async()
        return _Pending(functools.partial(_read_result, plan.rows, sampled))

    def logits(self, plan: StepPlan) -> NDArray[np.float32]:
        """[rows, vocab] of the last `forward`, for measuring. The first call compiles."""
        padded = np.asarray(self._logits(self._head, self._hidden))
        return padded[: len(plan.rows), : self.limits.vocab_size]

    @functools.cached_property
    def _logits(self) -> Compiled:
        return programs.lower_logits(self._model, self.limits).compile()


@dataclass(frozen=True)
class _Pending:
    wait: Callable[[], StepResult]

    def result(self) -> StepResult:
        return self.wait()


def _no_rows(hidden: Any) -> StepResult:
    # Still waits, or the host would queue a whole long prompt ahead of the device.
    hidden.block_until_ready()
    return StepResult([], [])


def _read_result(rows: tuple[Row, ...], sampled: Sampled) -> StepResult:
    tokens = np.asarray(sampled.tokens)[: len(rows)].tolist()
    logprobs: list[Logprobs | None] = [None] * len(rows)
    if asking := [index for index, row in enumerate(rows) if row.sampling.logprobs is not None]:
        _, chosen, top_tokens, top_logprobs = jax.device_get(sampled)
        for index in asking:
            wanted = np.s_[index, : rows[index].sampling.logprobs]
            top = zip(top_tokens[wanted].tolist(), top_logprobs[wanted].tolist(), strict=True)
            logprobs[index] = Logprobs(float(chosen[index]), tuple(top))
    return StepResult(tokens, logprobs)


def _bucket(sizes: Iterable[int], count: int) -> int:
    return next(size for size in sizes if size >= count)


def _describe(model: Model, plan: MemoryPlan) -> EngineInfo:
    on_cpu = devices.platform_of(model.mesh) == "cpu"
    return EngineInfo(
        device=host.processor_name() if on_cpu else model.mesh.devices.flat[0].device_kind,
        chips=1 if on_cpu else model.mesh.size,
        dtype=model.dtype.name,
        quantization=model.quantization,
        kernels=model.kernels.name,
        weight_bytes=plan.weight_bytes * model.mesh.size,
        cache_bytes=plan.cache_bytes * model.mesh.size,
    )
