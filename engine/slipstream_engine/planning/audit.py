"""Inspects a compiled TPU program for faults that would make it slow or too large."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
from jax.stages import Compiled

from slipstream_engine.kernels.interface import Matrix, Pages, States
from slipstream_engine.planning.hlo import CONTROL_FLOW, Array, Instruction, Module
from slipstream_engine.planning.matmuls import all_reduce_widths, matrices_in
from slipstream_engine.planning.records import CompiledProgram, MemoryPlan
from slipstream_engine.runtime.programs import WITH_PROCESSORS, Program, smallest_and_largest
from slipstream_engine.sizes import format_bytes
from slipstream_engine.weights import adapters, sharding
from slipstream_engine.weights.model import Model, device_bytes

_COLLECTIVES = ("all-", "collective-", "reduce-scatter", "ragged-all-", "send", "recv")
_ALL_REDUCES = ("all-reduce", "all-reduce-start")
_NAMES_ONLY = ("parameter", "tuple", "get-tuple-element", "bitcast")  # These move no data.
_COPIES = ("copy", "copy-start")
_PALLAS = "tpu_custom_call"
_HLO_TYPES = {"int4": "s4", "int8": "s8", "bfloat16": "bf16", "float32": "f32"}


def audit(model: Model, plan: MemoryPlan, program: Program, compiled: Compiled) -> CompiledProgram:
    module, memory = Module(compiled.as_text() or ""), compiled.memory_analysis()
    assert memory is not None
    faults = list(_widened_weights(module, model))
    if program.kind != "forward" or model.kernels.name == "pallas":  # XLA's attention scatters.
        faults += _sorting(module, model, plan)
    faults += _collectives(module, model, program)
    faults += _memory_faults(module, memory, model, plan, program)
    return CompiledProgram(
        kind=program.kind,
        size=program.size,
        argument_bytes=memory.argument_size_in_bytes,
        code_bytes=memory.generated_code_size_in_bytes,
        scratch_bytes=memory.temp_size_in_bytes,
        output_bytes=memory.output_size_in_bytes - memory.alias_size_in_bytes,
        all_reduces=len(_all_reduces(module)),
        faults=tuple(faults),
    )


def at_start_up(
    model: Model, plan: MemoryPlan, compiled: Mapping[Program, Compiled]
) -> tuple[str, ...]:
    """Finds memory faults in each kind's smallest and largest bucket, and names each once."""
    found: dict[str, Program] = {}
    for program in smallest_and_largest(compiled):
        if (memory := compiled[program].memory_analysis()) is None:
            continue  # JAX documents that a runtime may return no analysis.
        text = compiled[program].as_text() if program.kind == "forward" else ""
        for fault in _memory_faults(Module(text or ""), memory, model, plan, program):
            found.setdefault(fault, program)
    return tuple(f"in {x.kind} {x.size}, {fault}" for fault, x in found.items())


def unplanned_bytes(plan: MemoryPlan, compiled: Mapping[Program, Compiled]) -> int:
    """The bytes of code and scratch beyond the plan, as when layers do not share their code."""
    found = [memory for each in compiled.values() if (memory := each.memory_analysis())]
    code = sum(memory.generated_code_size_in_bytes for memory in found)
    scratch = max((memory.temp_size_in_bytes for memory in found), default=0)
    return int(max(0, code + scratch - plan.code_bytes - plan.scratch_bytes))


def _memory_faults(
    module: Module, memory: Any, model: Model, plan: MemoryPlan, program: Program
) -> Iterator[str]:
    if program.kind == "forward" and module.entry:
        yield from _cache_copies(module, model, plan)
        yield from _state_copies(module, model, plan)
        yield from _expert_copies(module, model)
    if program.kind in ("forward", "copy") and memory.alias_size_in_bytes < plan.cache_bytes:
        yield "the cache is not updated in place"
    if (
        program.kind in (WITH_PROCESSORS, "recount")
        and memory.alias_size_in_bytes < plan.counts_bytes
    ):
        yield "the counts are not updated in place"
    if program.kind == "load_adapter":
        stack = adapters.slot_types(model, plan.limits.lora)[program.size]
        if memory.alias_size_in_bytes < device_bytes(stack):
            yield "the adapters' slots are not updated in place"
    if memory.temp_size_in_bytes > plan.scratch_bytes:
        scratch = format_bytes(memory.temp_size_in_bytes)
        yield f"its scratch takes {scratch}, more than was set aside"


def _cache_copies(module: Module, model: Model, plan: MemoryPlan) -> Iterator[str]:
    shapes = _shapes_of([x for x in model.cache_types(plan.limits) if isinstance(x, Pages)])
    if not any(each.opcode == _PALLAS for each in module.entry):
        # XLA's attention scatters into the cache, and gathers from it in loops.
        if _copies_any(module, shapes):
            yield "the cache is copied"
        return
    # Pages must go into one attention kernel for each layer, and into nothing else.
    layers = len(model.config.softmax_attention)
    holders = {each.name for each in module.entry if shapes & {x.shape for x in each.results}}
    users = [
        each
        for each in module.entry
        if holders & {each.name, *each.operands} and each.opcode not in _NAMES_ONLY
    ]
    if others := [each.opcode for each in users if each.opcode != _PALLAS]:
        yield f"the cache is copied or read by a {others[0]}"
    elif len(users) != layers:
        yield f"{len(users)} kernels use the cache of {layers} layers"


def _state_copies(module: Module, model: Model, plan: MemoryPlan) -> Iterator[str]:
    """The convolution's inputs are left out. They are small, and a step's own rows of them may have
    the shape of the whole array."""
    if _copies_any(module, _shapes_of([x.recurrent for x in _states_of(model, plan)])):
        yield "the recurrent states are copied"


def _states_of(model: Model, plan: MemoryPlan) -> list[States]:
    return [x for x in model.cache_types(plan.limits) if isinstance(x, States)]


def _shapes_of(types: Any) -> set[tuple[int, ...]]:
    return {array.sharding.shard_shape(array.shape) for array in jax.tree.leaves(types)}


def _copies_any(module: Module, shapes: set[tuple[int, ...]]) -> bool:
    copies = (each for each in module.everything() if each.opcode in _COPIES)
    return any(array.shape in shapes for each in copies for array in each.results)


def _expert_copies(module: Module, model: Model) -> Iterator[str]:
    """A step must read only the experts that were chosen."""
    if not (stacks := _values_of(x for x in matrices_in(model.weight_types()) if x.experts)):
        return
    sizes = {math.prod(stack.shape) for stack in stacks}
    for instructions in module.unfused():
        holders = {each.name for each in instructions if _is_given(each, stacks)}
        for each in instructions:
            if holders.isdisjoint(each.operands) or each.opcode in ("tuple", *CONTROL_FLOW):
                continue
            if each.opcode == "bitcast":
                holders.add(each.name)
                continue
            is_as_large = any(math.prod(array.shape) in sizes for array in each.results)
            # The loop's matmul is fused with its write to the results, which may be as large.
            if is_as_large and not module.opcodes_within(each) & {"convolution", "dot"}:
                yield "all the experts of a layer are copied"
                return


def _widened_weights(module: Module, model: Model) -> Iterator[str]:
    """Finds quantized weights that are widened outside a matmul or an embedding lookup.

    They are known by their types, because zero points and a cache can be int8 too.
    """
    quantized = _values_of(x for x in matrices_in(model.weight_types()) if x.recipe != "none")
    for instructions in module.unfused():
        weights: set[str] = set()
        for each in instructions:
            if _is_given(each, quantized):
                weights.add(each.name)
            elif weights & {*each.operands} and each.opcode not in ("tuple", *CONTROL_FLOW):
                if module.opcodes_within(each) & {"convolution", "dot", "gather"}:
                    continue
                # A copy that runs in the background also returns a scalar, to wait on.
                if {array.dtype for array in each.results if array.shape} not in ({"s8"}, {"s4"}):
                    yield f"{each.name} writes a widened copy of quantized weights"
                weights.add(each.name)


def _values_of(matrices: Iterable[Matrix]) -> set[Array]:
    arrays = (matrix.values for matrix in matrices)
    return {
        Array(_HLO_TYPES.get(x.dtype.name, x.dtype.name), x.sharding.shard_shape(x.shape))
        for x in arrays
    }


def _is_given(instruction: Instruction, arrays: set[Array]) -> bool:
    """Whether it names one of the arrays, as an argument of the program or of a loop's body."""
    is_name = instruction.opcode in ("parameter", "get-tuple-element")
    return is_name and len(instruction.results) == 1 and instruction.results[0] in arrays


def _sorting(module: Module, model: Model, plan: MemoryPlan) -> Iterator[str]:
    vocab = sharding.vocab_per_shard(model.config, model.mesh.size)
    # Each slot's last token is stored by a scatter, and so are the states of decodes.
    stored = {(plan.limits.max_sequences,), *_shapes_of(_states_of(model, plan))}
    for each in module.everything():
        if each.opcode == "sort":
            yield f"{each.name} sorts"
        elif each.opcode == "PartialReduce" or "topk" in each.opcode.lower():
            yield f"{each.name} takes a top-k"
        elif each.opcode == "scatter" and any(
            x.shape not in stored and math.prod(x.shape) >= vocab for x in each.results
        ):
            yield f"{each.name} scatters over the vocabulary"


def _collectives(module: Module, model: Model, program: Program) -> Iterator[str]:
    for each in module.everything():
        if each.opcode.startswith(_COLLECTIVES) and not each.opcode.startswith("all-reduce"):
            yield f"{each.name} is a collective other than an all-reduce"
    found = _all_reduces(module)
    if program.kind == "forward":
        expected = len(all_reduce_widths(model.config)) if model.mesh.size > 1 else 0
        # The compiler may join the sums of two embeddings, since neither waits for the other.
        if not expected - bool(model.config.per_layer_width) <= len(found) <= expected:
            yield f"it has {len(found)} all-reduces, where the layers and embedding need {expected}"
        return
    for each in found:
        if any(math.prod(x.shape) > program.size * sharding.VOCAB_UNIT for x in each.results):
            yield f"{each.name} exchanges more than {sharding.VOCAB_UNIT} numbers a row"


def _all_reduces(module: Module) -> list[Instruction]:
    return [each for each in module.everything() if each.opcode in _ALL_REDUCES]
