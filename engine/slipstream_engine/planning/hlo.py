"""Reads the text of a compiled program, as far as an audit and a projection need."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from slipstream_engine.sizes import round_up

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?$")
_ARRAY = re.compile(r"([a-z]+\d*\w*)\[([\d,]*)\](?:\{([^}]*)\})?")
_NAME = re.compile(r"%([\w.-]+)")


class Array(NamedTuple):
    dtype: str  # As HLO spells it: s8, bf16, f32.
    shape: tuple[int, ...]
    stored_bytes: int  # With the padding that fills its tiles.
    in_hbm: bool  # Or in one of the small memories, such as vector memory.

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, kw_only=True)
class Instruction:
    name: str
    opcode: str  # For a custom call, its target.
    results: tuple[Array, ...]
    operands: tuple[str, ...]
    calls: tuple[str, ...]  # Its fused computation, loop body or branches.
    parameter: int | None  # Its number, if it is one.
    attributes: str  # All the text after the operands.

    def find(self, pattern: str) -> str | None:
        """The pattern's first group, in the attributes."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else None


class Module:
    def __init__(self, text: str) -> None:
        self.entry: list[Instruction] = []  # What is fused is not here: these results are stored.
        self.computations: dict[str, list[Instruction]] = {}
        current: list[Instruction] = []
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                current = self.computations[header[2]] = self.entry if header[1] else []
            elif parts := _INSTRUCTION.match(line):
                current.append(_instruction(*parts.groups("")))

    def everything(self) -> Iterator[Instruction]:
        for instructions in self.computations.values():
            yield from instructions

    def opcodes_within(self, instruction: Instruction) -> set[str]:
        inner = (each for name in instruction.calls for each in self.computations.get(name, ()))
        return {instruction.opcode}.union(*map(self.opcodes_within, inner))


def _instruction(name: str, types: str, opcode: str, operands: str, attributes: str) -> Instruction:
    target = re.search(r'custom_call_target="([^"]*)"', attributes)
    return Instruction(
        name=name,
        opcode=target[1] if target else opcode,
        results=tuple(_array(*parts) for parts in _ARRAY.findall(types)),
        operands=tuple(_NAME.findall(operands)),
        calls=tuple(_NAME.findall(attributes)),
        parameter=int(operands) if opcode == "parameter" else None,
        attributes=attributes,
    )


@functools.lru_cache(4096)  # Layers repeat the same few types.
def _array(dtype: str, sizes: str, layout: str) -> Array:
    """A layout such as 1,0:T(8,128)S(1) is the axes from the minor one, a tile and a memory."""
    shape = _numbers(sizes)
    order, _, details = layout.partition(":")
    minor_first = [shape[axis] for axis in _numbers(order)] or list(shape)
    tile = _numbers(found[1]) if (found := re.search(r"T\(([\d,]+)\)", details)) else ()
    minor_first += [1] * (len(tile) - len(minor_first))
    for axis, unit in enumerate(reversed(tile)):
        minor_first[axis] = round_up(minor_first[axis], unit)
    bits = next(iter(_numbers(dtype)), 8)  # Only pred has no number.
    return Array(dtype, shape, math.prod(minor_first) * bits // 8, in_hbm="S(" not in details)


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
