"""Reads the text of a compiled program, as far as an audit needs."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?$")
_ARRAY = re.compile(r"([a-z]+\d*\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")

CONTROL_FLOW = ("while", "conditional", "call")


class Array(NamedTuple):
    dtype: str  # As HLO spells it: s8, bf16, f32.
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Instruction:
    name: str
    opcode: str  # For a custom call, its target.
    results: tuple[Array, ...]
    operands: tuple[str, ...]
    calls: tuple[str, ...]  # Its fused computation, loop body or branches.


class Module:
    def __init__(self, text: str) -> None:
        self.entry: list[Instruction] = []  # Unfused instructions, whose results are stored.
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

    def unfused(self) -> Iterator[list[Instruction]]:
        """The entry, and the bodies of its loops, branches and calls, whose results are stored."""
        waiting, seen = [self.entry], set[str]()
        while waiting:
            yield (instructions := waiting.pop())
            called = {name for x in instructions if x.opcode in CONTROL_FLOW for name in x.calls}
            waiting += [self.computations.get(name, []) for name in sorted(called - seen)]
            seen |= called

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
    )


@functools.lru_cache(4096)  # Layers repeat the same few types.
def _array(dtype: str, sizes: str) -> Array:
    return Array(dtype, tuple(map(int, re.findall(r"\d+", sizes))))
