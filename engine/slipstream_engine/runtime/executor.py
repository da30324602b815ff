"""Runs step plans on the devices, and owns the state that lives there."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled
from numpy.typing import NDArray

from slipstream_engine.contract import (
    EngineInfo,
    History,
    Limits,
    Logprobs,
    Masks,
    PendingStep,
    Row,
    Sampling,
    StepPlan,
    StepResult,
)
from slipstream_engine.kernels.interface import Matrix
from slipstream_engine.models import decoder
from slipstream_engine.models.parameters import Weights
from slipstream_engine.platform import compile_cache, host
from slipstream_engine.platform.progress import enter_stage, note_progress
from slipstream_engine.runtime import batch, compilation, programs
from slipstream_engine.runtime.adapter_slots import AdapterSlots
from slipstream_engine.runtime.programs import WITH_PROCESSORS, Program, ProgramFilter
from slipstream_engine.runtime.static_spans import static_span
from slipstream_engine.sampling.records import Sampled
from slipstream_engine.weights.model import Model, device_bytes, zeros_of


class JaxExecutor:
    def __init__(
        self,
        model: Model,
        limits: Limits,
        weights: Weights[Matrix, jax.Array],
        *,
        dummy: bool = False,
        select_programs: ProgramFilter = list,
    ) -> None:
        self.limits = limits
        self.info = _describe(model, limits, dummy)
        self.model = model
        self.weights = weights
        wanted = select_programs(programs.start_up_programs(model, limits))
        with compile_cache.compile_lock(repr((model.config, limits, self.info))):
            self.programs = compilation.compile_programs(model, limits, wanted)
            self._new_cache = programs.allocator(model, model.cache_types(limits))
        self._cache = self._new_cache()
        self._last_tokens = zeros_of(programs.last_tokens_type(model, limits))
        # These empty inputs stay on the device, so a step that does not need them transfers
        # nothing.
        self._empty_table = zeros_of(programs.whole_table_type(model, limits))
        sizes = [size for kind, size in wanted if kind == WITH_PROCESSORS]
        self._counts: Any = zeros_of(programs.counts_type(model, limits)) if sizes else None
        self._no_biases = {size: zeros_of(programs.biases_type(model, size)) for size in sizes}
        self._none_banned = {size: zeros_of(programs.banned_type(model, size)) for size in sizes}
        self._adapters = AdapterSlots(model, limits, self.programs)
        self._hidden: Any = None  # [max rows, width], from the last forward
        self.draft: JaxExecutor | None = None  # Start-up sets it, if there is a draft model.

    def execute(self, plan: StepPlan) -> PendingStep:
        if plan.draft:
            assert self.draft
            return self.draft.execute(plan._replace(draft=False))
        for load in plan.adapter_loads:
            self._adapters.load(load)
        if plan.spans:
            self._forward(plan, sum(len(span.tokens) for span in plan.spans))
        if not (plan.sample and plan.rows):
            return _StepInFlight((), self._hidden)
        return self._sample(plan, plan.masks, len(plan.rows))

    def warm_up(self) -> None:
        """Runs every program once, because a program may allocate its memory only on first use.

        Each bucket runs one token and padding. That writes to the first pages and slot, which are
        overwritten before any sequence reads them.
        """
        if self.draft:
            self.draft.warm_up()
        span, history = static_span(self.limits, 0, 0, (0,), 1, 1), History((0,), ())
        plain = StepPlan((span,), (Row(0, 0, 0, Sampling(logprobs=0)),))
        penalized = Sampling(presence_penalty=1, logit_bias=((0, 1),))
        processed = StepPlan((span,), (Row(0, 0, 0, penalized, history=history),))
        enter_stage("running each program once", "run_programs")
        for kind, size in self.programs:
            if kind in ("forward", "copy"):
                self._forward(plain._replace(page_copies=((0, 0),) * (kind == "copy")), size)
                jax.block_until_ready((self._hidden, self._cache))
            elif kind == "sample":
                self._sample(plain, None, size).result()
            elif kind == WITH_PROCESSORS:  # The row's history also runs `recount`.
                self._sample(processed, {0: b"\xff"}, size).result()
            elif kind == "load_adapter":
                self._adapters.warm_up(size)
            note_progress()
        if self.model.platform == "cpu":
            return
        # Reach peak memory as serving does: two steps in flight, with all programs loaded.
        in_flight = []
        largest, masks = (plain, None) if self._counts is None else (processed, {0: b"\xff"})
        for _ in range(2):
            self._forward(largest, self.limits.max_step_tokens)
            in_flight.append(self._sample(largest, masks, self.limits.max_step_rows))
        for step in in_flight:
            step.result()

    def sleep(self) -> None:
        """Frees the cache. No step may run until `wake_up`."""
        jax.block_until_ready((self._hidden, self._cache))
        self._cache = ()
        if self.draft:
            self.draft.sleep()

    def wake_up(self) -> None:
        self._cache = jax.block_until_ready(self._new_cache())
        if self.draft:
            self.draft.wake_up()

    def close(self) -> None:
        """Drops every array and program, so the executor is of no further use."""
        vars(self).clear()

    def _forward(self, plan: StepPlan, tokens: int) -> None:
        size, forward = self._smallest("forward", tokens)
        packed, whole_table = batch.pack_forward(plan, self.limits, size)
        self._hidden, self._cache = forward(
            self.weights,
            self._cache,
            self._last_tokens,
            packed,
            self._empty_table if whole_table is None else whole_table,
            *self._adapters.stacks,
        )
        for pair in plan.page_copies:
            copy = self.programs[Program("copy")]
            self._cache = copy(self._cache, np.array(pair, np.int32))

    def _sample(self, plan: StepPlan, masks: Masks | None, rows: int) -> PendingStep:
        with_processors = masks or batch.needs_processors(plan)
        size, program = self._smallest(WITH_PROCESSORS if with_processors else "sample", rows)
        packed = batch.pack_sample(plan, self.limits, size)
        arguments = (decoder.head_of(self.weights), self._hidden, self._last_tokens, packed)
        if with_processors:
            self._recount(plan.rows)
            biases, banned = batch.pack_biases(plan, size), self._none_banned[size]
            sampled, self._last_tokens, self._counts = program(
                *arguments,
                self._counts,
                batch.pack_processors(plan, masks or {}, self.limits, size),
                self._no_biases[size] if biases is None else biases,
                batch.pack_banned(masks, banned.shape) if masks else banned,
            )
        else:
            sampled, self._last_tokens = program(*arguments)
        sampled.tokens.copy_to_host_async()
        return _StepInFlight(plan.rows, sampled)

    def logits(self, plan: StepPlan) -> NDArray[np.float32]:
        """The last step's logits, [rows, vocab], to measure quality. The first call compiles."""
        padded = np.asarray(self._logits(decoder.head_of(self.weights), self._hidden))
        return padded[: len(plan.rows), : self.limits.vocab_size]

    def _recount(self, rows: tuple[Row, ...]) -> None:
        recount = self.programs[Program("recount")]
        for row in rows:
            if row.history:
                own = batch.pack_counts(row.history, self._counts.size // self.limits.max_sequences)
                self._counts = recount(self._counts, np.int32(row.slot), own)

    def _smallest(self, kind: str, count: int) -> tuple[int, Compiled]:
        """The first bucket that holds `count`, and its program."""
        return next(
            (program.size, compiled)
            for program, compiled in self.programs.items()
            if program.kind == kind and program.size >= count
        )

    @functools.cached_property
    def _logits(self) -> Compiled:
        return programs.lower_logits(self.model, self.limits).compile()


@dataclass(frozen=True)
class _StepInFlight:
    rows: tuple[Row, ...]
    output: Sampled | jax.Array  # The hidden states, for a step that samples nothing.

    def result(self) -> StepResult:
        rows, sampled = self.rows, self.output
        if not isinstance(sampled, Sampled):
            # Wait anyway, so that the host cannot queue a whole long prompt ahead of the device.
            sampled.block_until_ready()
            return StepResult([], [])
        tokens = np.asarray(sampled.tokens)[: len(rows)].tolist()
        logprobs: list[Logprobs | None] = [None] * len(rows)
        if asking := [index for index, row in enumerate(rows) if row.sampling.logprobs is not None]:
            _, chosen, top_tokens, top_logprobs = jax.device_get(sampled)
            for index in asking:
                wanted = np.s_[index, : rows[index].sampling.logprobs]
                ids, values = top_tokens[wanted].tolist(), top_logprobs[wanted].tolist()
                while values and values[-1] == -math.inf:  # A cut or a mask left fewer tokens.
                    values.pop()
                top = tuple(zip(ids, values, strict=False))
                logprobs[index] = Logprobs(float(chosen[index]), top)
        return StepResult(tokens, logprobs)


def _describe(model: Model, limits: Limits, dummy: bool) -> EngineInfo:
    assert isinstance(model.mesh, jax.sharding.Mesh)
    on_cpu = model.platform == "cpu"
    cache = model.cache_types(limits)
    return EngineInfo(
        platform=model.platform,
        device=host.processor_name() if on_cpu else model.mesh.devices.flat[0].device_kind,
        chips=1 if on_cpu else model.mesh.size,
        dtype=model.dtype.name,
        quantization=model.quantization,
        kv_cache_dtype=model.dtype.name if model.kv_cache_dtype == "auto" else model.kv_cache_dtype,
        dummy_weights=dummy,
        kernels=model.kernels.name,
        weight_bytes=device_bytes(model.weight_types()) * model.mesh.size,
        cache_bytes=device_bytes(cache) * model.mesh.size,
    )
