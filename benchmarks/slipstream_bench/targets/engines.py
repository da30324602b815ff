"""An engine by its model and flags, and what it would be on a TPU host."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from slipstream_bench.load.workload import Workload
from slipstream_bench.recipes.schema import Flags, options_from
from slipstream_bench.results.records import public_name
from slipstream_engine.checkpoints.locate import Checkpoint, find_model, find_tokenizer
from slipstream_engine.contract import EngineInfo, Limits, Sampling
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_engine.planning.cost_model import CostModel
from slipstream_engine.planning.hardware import CHIPS, Hardware
from slipstream_engine.planning.records import Layout
from slipstream_server.service.generation_defaults import (
    GenerationDefaults,
    read_generation_defaults,
)


class Planned(NamedTuple):
    layout: Layout
    info: EngineInfo  # Of one replica.
    costs: CostModel


@dataclass(frozen=True)
class Engine:
    label: str
    model: str
    flags: Flags

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        return find_model(self.model, options_from(SourceOptions, self.flags))

    @functools.cached_property
    def config(self) -> ModelConfig:
        return read_config(self.checkpoint.config)

    @functools.cached_property
    def options(self) -> EngineOptions:
        return self.checkpoint.settle(options_from(EngineOptions, self.flags))

    @functools.cached_property
    def default_sampling(self) -> Sampling:
        """What its server takes for the settings that a request leaves out."""
        uses_file = self.flags.get("generation_config") != "none"
        found = (
            read_generation_defaults(self.checkpoint.generation)
            if uses_file
            else GenerationDefaults()
        )
        return found.sampling

    def with_own_tokenizer(self, workload: Workload) -> Workload:
        """A data set is measured with the model's tokenizer, unless the workload names one."""
        if not workload.dataset or workload.tokenizer:
            return workload
        try:
            find_tokenizer(self.model)
        except SetupError as error:
            cause = f"{self.model} has no tokenizer to measure a data set with; pass --tokenizer"
            raise SetupError(cause) from error
        return msgspec.structs.replace(workload, tokenizer=self.model)

    @property
    def public_name(self) -> str:
        return public_name(self.model)

    def with_flags(self, **flags: Any) -> "Engine":
        """They must not change which files the model is, since those are not looked for again."""
        other = Engine(self.label, self.model, self.flags | flags)
        vars(other).update(checkpoint=self.checkpoint)
        return other

    def layout_on(self, hardware: Hardware) -> Layout:
        from slipstream_engine.planning.plan import layout_on  # Late, since it imports JAX.

        return layout_on(self.config, self.options, hardware)

    def planned_on(self, hardware: Hardware) -> Planned:
        from slipstream_engine.planning.priced_layouts import cost_model_of  # Likewise.

        options, layout = self.options, self.layout_on(hardware)
        dtype = options.dtype.replace("auto", "bfloat16")
        chips, memory = layout.tensor_parallel_size, layout.memory
        info = EngineInfo(
            platform="tpu",
            device=CHIPS[hardware.generation].device_kind,
            chips=chips,
            dtype=dtype,
            quantization=options.quantization,
            kv_cache_dtype=options.kv_cache_dtype.replace("auto", dtype),
            dummy_weights=True,
            kernels=options.tpu_kernels.replace("auto", "pallas"),
            weight_bytes=memory.weight_bytes * chips,
            cache_bytes=memory.cache_bytes * chips,
        )
        return Planned(layout, info, cost_model_of(self.config, options, hardware, layout))


def facts_of(info: EngineInfo, limits: Limits, replicas: int = 1) -> dict[str, Any]:
    """Under the names that a server gives them."""
    return dataclasses.asdict(info) | dataclasses.asdict(limits) | {"replicas": replicas}
