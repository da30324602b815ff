"""Holds the LoRA adapters' slots on the devices, and writes to them."""

from collections.abc import Mapping

import jax
import numpy as np
from jax.stages import Compiled

from slipstream_engine.contract import AdapterLoad, Limits
from slipstream_engine.runtime import programs
from slipstream_engine.weights import adapters
from slipstream_engine.weights.model import Model, zeros_of


class AdapterSlots:
    def __init__(
        self, model: Model, limits: Limits, compiled: Mapping[programs.Program, Compiled]
    ) -> None:
        self.layers = list(jax.tree.map(zeros_of, adapters.slot_types(model, limits.lora)))
        self._compiled, self._programs = compiled, programs.adapter_programs(model, limits)
        self._sources = adapters.adapted_sources(model) if limits.lora else []
        self._types = programs.one_adapter_types(model, limits)

    def load(self, load: AdapterLoad) -> None:
        slot, layer, matrices = load
        new = adapters.pack_layer(self._sources[layer], self._types[layer], matrices)
        program = self._compiled[self._programs[layer]]
        self.layers[layer] = program(self.layers[layer], np.int32(slot), new)
