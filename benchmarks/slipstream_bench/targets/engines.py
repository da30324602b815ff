"""An engine's model and flags, from which it can be loaded, served or planned for a TPU host."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from slipstream_bench.load.datasets import has_text, read_dataset
from slipstream_bench.load.workload import Workload
from slipstream_bench.recipes.schema import Flags, as_arguments, options_from
from slipstream_bench.results.records import public_name
from slipstream_bench.targets import servers
from slipstream_engine.checkpoints.locate import Checkpoint, find_model, find_tokenizer
from slipstream_engine.contract import EngineInfo, Limits, Sampling
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_engine.planning.cost_model import CostModel
from slipstream_engine.planning.hardware import CHIPS, Hardware
from slipstream_engine.planning.records import Layout
from slipstream_server.config.options import ServerOptions
from slipstream_server.service.model_text import defaults_of


class Planned(NamedTuple):
    layout: Layout
    info: EngineInfo  # Describes one replica.
    costs: CostModel


@dataclass(frozen=True)
class EngineSpec:
    label: str
    model: str
    flags: Flags

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        return find_model(self.model, options_from(SourceOptions, self.flags))

    @functools.cached_property
    def config(self) -> ModelConfig:
        return self.checkpoint.model_config()

    @functools.cached_property
    def options(self) -> EngineOptions:
        return self.checkpoint.resolve(options_from(EngineOptions, self.flags))

    @functools.cached_property
    def default_sampling(self) -> Sampling:
        """The settings that its server uses where a request leaves them out."""
        options = ServerOptions(generation_config=self.flags.get("generation_config", "auto"))
        return defaults_of(self.checkpoint, options).sampling

    def with_own_tokenizer(self, workload: Workload) -> Workload:
        """A data set is measured with the model's tokenizer, unless the workload names one."""
        if not workload.dataset or workload.tokenizer:
            return workload
        try:
            find_tokenizer(self.model)
        except SetupError as error:
            with contextlib.suppress(SetupError):
                if not has_text(read_dataset(Path(workload.dataset))):
                    return workload
            cause = f"{self.model} has no tokenizer to measure a data set with; pass --tokenizer"
            raise SetupError(cause) from error
        return msgspec.structs.replace(workload, tokenizer=self.model)

    @property
    def public_name(self) -> str:
        return public_name(self.model)

    def launch(self, environment: Mapping[str, str] = {}, **flags: Any) -> servers.Launch:
        return servers.slipstream(self.model, as_arguments(self.flags | flags), environment)

    def with_flags(self, **flags: Any) -> "EngineSpec":
        """The flags must not select other model files, since the checkpoint is reused."""
        other = EngineSpec(self.label, self.model, self.flags | flags)
        vars(other).update(checkpoint=self.checkpoint)
        return other

    def layout_on(self, hardware: Hardware) -> Layout:
        from slipstream_engine.planning.plan import layout_on  # Late, since it imports JAX.

        return layout_on(self.config, self.options, hardware)

    def planned_on(self, hardware: Hardware) -> Planned:
        from slipstream_engine.planning.priced_layouts import cost_model_of  # It imports JAX.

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
        return Planned(
            layout, info, cost_model_of(self.config, options, hardware.generation, layout)
        )


def facts_of(info: EngineInfo, limits: Limits, replicas: int = 1) -> dict[str, Any]:
    """Returns the engine's settings under the names that a server reports them by."""
    return dataclasses.asdict(info) | dataclasses.asdict(limits) | {"replicas": replicas}
