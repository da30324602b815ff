"""Holds the LoRA adapters' slots on the devices, and writes to them."""

from collections.abc import Mapping

import numpy as np
from jax.stages import Compiled

from slipstream_engine.contract import AdapterLoad, Limits
from slipstream_engine.runtime import programs
from slipstream_engine.weights import adapters
from slipstream_engine.weights.model import Model


class AdapterSlots:
    def __init__(
        self, model: Model, limits: Limits, compiled: Mapping[programs.Program, Compiled]
    ) -> None:
        self.stacks = list(programs.allocator(model, adapters.slot_types(model, limits.lora))())
        self._kernels, self._compiled = model.kernels, compiled
        self._places = adapters.places(model, limits.lora)
        self._sources = adapters.adapted_sources(model) if limits.lora else []
        self._types = adapters.slot_types(model, limits.lora, only_one=True)

    def load(self, load: AdapterLoad) -> None:
        slot, layer, matrices = load
        stack, first_slot = self._places[layer]
        new = adapters.pack_layer(self._kernels, self._sources[layer], self._types[stack], matrices)
        program = self._compiled[programs.Program("load_adapter", stack)]
        self.stacks[stack] = program(self.stacks[stack], np.int32(first_slot + slot), new)

    def warm_up(self, stack: int) -> None:
        self.load(AdapterLoad(0, self._places.index(adapters.Place(stack, 0)), {}))
