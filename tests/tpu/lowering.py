"""Lowers the engine's programs for a TPU without libtpu, and lists what they hold."""

import math
import re
from types import SimpleNamespace

import jax
from jax.sharding import AbstractDevice, AbstractMesh

from slipstream_engine.planning.hardware import CHIPS
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.runtime import programs
from slipstream_engine.weights.model import make_model


def model_for_a_tpu(job, monkeypatch):
    """From here to the test's end, `programs` lowers for a TPU."""

    def jit_for_a_tpu(function, **options):
        def lower(*types):
            return jax.jit(function, **options).trace(*types).lower(lowering_platforms=("tpu",))

        return SimpleNamespace(lower=lower)

    monkeypatch.setattr(programs, "jax", SimpleNamespace(**vars(jax) | {"jit": jit_for_a_tpu}))
    chip = AbstractDevice(CHIPS[job.hardware.generation].device_kind, 1, "tpu")
    mesh = AbstractMesh((job.layout.tensor_parallel_size,), (AXIS,), abstract_device=chip)
    return make_model(job.config, mesh, "tpu", job.options)


def operations(lowered):
    """Every operation of the StableHLO, with a function's body once for each call. They are
    valid only while the caller keeps `lowered`."""
    module = lowered.compiler_ir()
    functions = {x.attributes["sym_name"].value: x for x in module.body if x.regions}

    def within(outer):
        for block in (block for region in outer.regions for block in region):
            for each in block:
                yield each.operation
                is_call = each.operation.name == "func.call"
                yield from within(functions[each.attributes["callee"].value] if is_call else each)

    return list(within(functions["main"]))


def size_of(value):
    """In bytes."""
    bits = int(re.search(r"\d+", str(value.type.element_type))[0])
    return math.prod(value.type.shape) * bits // 8
