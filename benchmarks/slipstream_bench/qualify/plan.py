"""Chooses the stages for a machine, with the most informative first."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from slipstream_bench.qualify import (
    attention,
    logprobs,
    machine,
    serving,
    speed,
    sweep,
    transformers_peer,
)
from slipstream_bench.qualify.sizes import SWEEP_FLAGS, SWEEP_SHAPES, Sizes
from slipstream_bench.qualify.stage import PALLAS_LOGPROBS, SELF_CHECK, StageSpec
from slipstream_bench.recipes.schema import Flags
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.planning.hardware import CHIP_BOUNDS, CHIPS, HARDWARE, Hardware, needs_a_flag

KINDS = ("doctor", "self-check", "logprobs", "layouts", "steps", "load", "sweep", "shapes")


class Host(NamedTuple):
    platform: str
    devices: int
    generation: str | None = None  # Only a TPU has one.

    @property
    def hardware(self) -> Hardware | None:
        """The matching TPU host, if the cost model has prices for it."""
        alike = (x for x in HARDWARE if (x.generation, x.chips) == (self.generation, self.devices))
        return next(alike, None)

    @property
    def layouts(self) -> list[tuple[int, int]]:
        """Pairs of replicas and devices per replica. A layout that needs a flag comes last."""
        if self.platform == "cpu":  # JAX splits the CPU into two devices, to test the collectives.
            return [(1, 1), (1, 2)]
        # Chips of other generations are never pinned, so they have a single replica.
        pins = self.platform == "gpu" or self.generation in CHIPS
        sizes = [x for x in (1, self.devices, *CHIP_BOUNDS) if x in (1, 2, 4, 8)]
        found = [(self.devices // x if pins else 1, x) for x in sizes if self.devices % x == 0]
        return sorted(dict.fromkeys(found), key=lambda layout: needs_a_flag(*layout))


def stages_for(host: Host, sizes: Sizes) -> Iterator[StageSpec]:
    plan, on_tpu = _Planner(host, sizes), host.platform == "tpu"
    first_layout, *other_layouts = host.layouts
    yield StageSpec("doctor", "doctor", "", machine.doctor, limit=30, least=0)
    pallas = {"tpu_kernels": "pallas"} if on_tpu else {}
    for stage in (
        plan.self_check(SELF_CHECK, {"the model's heads": plan.attention(sizes.model, pallas)}),
        plan.logprobs(PALLAS_LOGPROBS if on_tpu else "logprobs", pallas),
        plan.layout(*first_layout),
    ):
        yield stage._replace(essential=True)
    yield plan.steps("steps on one device", {"tensor_parallel_size": 1})
    if on_tpu:
        yield plan.logprobs("logprobs, xla", {"tpu_kernels": "xla"})
    if host.platform == "gpu" and transformers_peer.is_installed():
        yield plan.transformers()
    yield plan.load()
    yield from (plan.layout(*layout) for layout in other_layouts)
    if on_tpu:
        yield plan.sweep()
    if host.hardware:
        yield plan.projected_load(host.hardware)
    if host.platform != "cpu":
        cases = {
            "an int8 cache": plan.attention(sizes.model, pallas | {"kv_cache_dtype": "int8"}),
            "Gemma 2's windows and capped scores": plan.attention("gemma-2-2b", pallas),
            "Phi-3's heads of 96": plan.attention("phi-3-mini", pallas),
        }
        yield plan.self_check("self-check of other shapes", cases)._replace(kind="shapes")
        cases = {
            "Gemma 4's heads of 256 and 512": plan.attention("gemma-4-26b-a4b", pallas),
            "Qwen3.5's Gated DeltaNet": plan.attention("qwen3.5-9b", pallas),
            "gpt-oss's sinks and experts": plan.attention("gpt-oss-20b", pallas),
        }
        yield plan.self_check("self-check of other layers", cases)._replace(kind="shapes")
    if (widest := max(size for _, size in host.layouts)) > 1 and host.platform != "cpu":
        yield plan.steps(f"steps over {widest} devices", {"tensor_parallel_size": widest})
    if on_tpu:
        yield plan.steps("steps with xla", {"tensor_parallel_size": 1, "tpu_kernels": "xla"})


class _Planner(NamedTuple):
    """Builds the stages. None has been timed on a chip, so each limit is several times the expected
    time, but short enough that a stage which hangs leaves time for the others."""

    host: Host
    sizes: Sizes

    def engine(self, flags: Flags) -> EngineSpec:
        made_up = {"load_format": "dummy", "quantization": self.sizes.quantization}
        return EngineSpec("", self.sizes.model, {"device": self.host.platform} | made_up | flags)

    def attention(self, model: str, flags: Flags) -> EngineSpec:
        return EngineSpec("", model, self.engine(self.sizes.attention_flags | flags).flags)

    def self_check(self, label: str, cases: dict[str, EngineSpec]) -> StageSpec:
        run = functools.partial(attention.self_check, cases)
        return StageSpec("self-check", label, self.sizes.model, run, 90 + 60 * len(cases), least=25)

    def logprobs(self, label: str, flags: Flags) -> StageSpec:
        reference, device = logprobs.stored_reference(), {"device": self.host.platform}
        run = functools.partial(logprobs.logprobs, reference, device | flags)
        return StageSpec("logprobs", label, reference.model, run, limit=180, least=25)

    def layout(self, replicas: int, size: int) -> StageSpec:
        flags = {"device": self.host.platform} | self.sizes.layout_flags
        run = functools.partial(serving.layout, flags, replicas, size)
        label = f"layout {replicas} x {size}"
        return StageSpec("layouts", label, serving.LAYOUT_MODEL, run, limit=240, least=25)

    def steps(self, label: str, flags: Flags) -> StageSpec:
        engine = self.engine(self.sizes.step_flags | flags)
        run = functools.partial(speed.steps, engine, self.sizes.grid, self.host.hardware)
        return StageSpec("steps", label, engine.model, run, limit=270, least=45)

    def transformers(self) -> StageSpec:
        run = functools.partial(transformers_peer.decodes, self.engine({}), self.sizes.grid)
        return StageSpec(
            "steps", "steps in transformers", self.sizes.model, run, limit=150, least=30
        )

    def load(self) -> StageSpec:
        run = functools.partial(serving.load, self.engine(self.sizes.load_flags), self.sizes.load)
        return StageSpec("load", "load", self.sizes.model, run, limit=600, least=75)

    def projected_load(self, hardware: Hardware) -> StageSpec:
        run = functools.partial(speed.projected_load, self.engine(self.sizes.load_flags), hardware)
        return StageSpec(
            "load", "the load's projection", self.sizes.model, run, limit=120, least=20
        )

    def sweep(self) -> StageSpec:
        engine = self.engine(SWEEP_FLAGS | {"tpu_kernels": "pallas"})
        run = functools.partial(sweep.sweep, engine, SWEEP_SHAPES)
        return StageSpec("sweep", "sweep of the kernel", engine.model, run, limit=240, least=45)
