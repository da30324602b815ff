"""Counts the bytes and operations of one instruction of a compiled program."""

import math
from collections.abc import Iterator, Mapping, Sequence

from slipstream_bench.pricing.rules import Work
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.hlo import Array, Instruction, Module

Scope = Mapping[str, Instruction]  # A computation's instructions, by name.


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


# These give data another name, and do not touch it. ConcatBitcast joins slices that were
# prefetched side by side.
FREE = _names(
    "parameter constant tuple get-tuple-element bitcast opt-barrier ConcatBitcast AllocateBuffer "
    "AssumeGatherIndicesInBound GatherScatterIndicesBitpacked"
)
_TAKING = _names("gather slice dynamic-slice")
_ARRANGING = _TAKING | _names(
    "broadcast concatenate copy dynamic-update-slice pad reshape reverse transpose"
)
_ELEMENTWISE = _names(
    "abs add and bitcast-convert clamp compare convert cosine divide exponential floor iota "
    "is-finite log log-plus-one logistic maximum minimum multiply negate not or partition-id power "
    "reduce-precision remainder round-nearest-afz round-nearest-even rsqrt select shift-left "
    "shift-right-arithmetic shift-right-logical sign sine sqrt subtract tanh xor"
)


def scope_of(instructions: Sequence[Instruction]) -> Scope:
    return {each.name: each for each in instructions}


def unpriced(instruction: Instruction) -> SetupError:
    return SetupError(
        f"no price is known for {instruction.opcode} (%{instruction.name} in the compiled program)"
    )


class WorkCounter:
    def __init__(self, module: Module, largest_scatter: int) -> None:
        self._module = module
        self._largest_scatter = largest_scatter  # In elements of the array that it updates.

    def work(self, instruction: Instruction, scope: Scope) -> Work:
        moved: float = sum(array.stored_bytes for array in instruction.results if array.in_hbm)
        for name in dict.fromkeys(instruction.operands):
            for array in scope[name].results:
                if array.in_hbm:
                    moved += min(array.stored_bytes, self._bytes_taken(instruction, name))
        _, bf16, int8, elementwise = map(
            sum, zip(Work(), *self._operations(instruction, scope), strict=True)
        )
        # Even one that only rearranges has to write each element of its result.
        written = sum(array.elements for array in instruction.results)
        return Work(moved, bf16, int8, max(elementwise, written))

    def _bytes_taken(self, user: Instruction, name: str) -> float:
        """How much of an operand is read, or infinity for all of it."""
        if user.opcode in _TAKING and user.operands[0] == name:
            return user.results[0].stored_bytes
        if user.opcode != "fusion":
            return math.inf
        fused = self._fused(user)
        return sum(
            self._bytes_taken_within(fused, each)
            for each in fused
            if each.parameter is not None and user.operands[each.parameter] == name
        )

    def _bytes_taken_within(self, fused: Sequence[Instruction], source: Instruction) -> float:
        users = [each for each in fused if source.name in each.operands]
        if not users:  # It is the fusion's result.
            return math.inf
        return sum(
            self._bytes_taken_within(fused, user)
            if user.opcode == "bitcast"
            else self._bytes_taken(user, source.name)
            for user in users
        )

    def _operations(self, instruction: Instruction, scope: Scope) -> Iterator[Work]:
        opcode = instruction.opcode
        if opcode == "fusion":
            inner = scope_of(self._fused(instruction))
            for each in inner.values():
                yield from self._operations(each, inner)
        elif opcode == "convolution":
            left, right = (scope[name].results[0] for name in instruction.operands)
            count = 2 * _products(instruction, left, right)
            # The matrix unit does not mix int8 with bf16.
            in_int8 = left.dtype == right.dtype == "s8"
            yield Work(int8_operations=count) if in_int8 else Work(bf16_operations=count)
        elif opcode in _ELEMENTWISE:
            yield Work(elementwise=instruction.results[0].elements)
        elif opcode == "reduce" or (
            opcode == "scatter" and instruction.results[0].elements <= self._largest_scatter
        ):
            operands = (scope[name].results[0] for name in instruction.operands)
            yield Work(elementwise=sum(array.elements for array in operands))
        elif opcode not in FREE and opcode not in _ARRANGING:
            raise unpriced(instruction)

    def _fused(self, fusion: Instruction) -> Sequence[Instruction]:
        return self._module.computations[fusion.calls[0]]


def _products(convolution: Instruction, left: Array, right: Array) -> int:
    """The TPU compiler writes every matmul as a convolution, with any axes beyond the usual three
    as spatial ones. Each of those is as long as its longest appearance."""
    labels = convolution.find(r"dim_labels=(\w+_\w+->\w+)")
    if labels is None:
        raise unpriced(convolution)
    arrays = (left, right, convolution.results[0])
    inputs, weights, outputs = (
        dict(zip(axes, array.shape, strict=True))
        for axes, array in zip(labels.replace("->", "_").split("_"), arrays, strict=True)
    )
    spatial = (max(inputs[x], weights[x], outputs[x]) for x in outputs if x.isdigit())
    return outputs["b"] * outputs["f"] * weights["i"] * math.prod(spatial)
