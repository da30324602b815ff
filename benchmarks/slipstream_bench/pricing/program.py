"""Walks a compiled program, and adds up the cost of its instructions."""

import collections
import re
from collections.abc import Sequence

from slipstream_bench.pricing.rules import Cost, Rules, Work
from slipstream_bench.pricing.sampler import Section, section_within
from slipstream_bench.pricing.work import FREE, Scope, WorkCounter, scope_of, unpriced
from slipstream_engine.planning.hlo import Array, Instruction, Module

_PALLAS = "tpu_custom_call"
_ATTENTION = "paged_attention"
# These are paid for at the other end of the pair.
_OTHER_ENDS = ("copy-start", "slice-start", "all-reduce-start")


class ProgramCosts:
    """The attention kernels are only listed, since their cost depends on the step."""

    def __init__(self, text: str, rules: Rules, *, samples: bool, largest_scatter: int = 0) -> None:
        # For one run of each section, by part.
        self.costs: dict[tuple[Section, str], Cost] = collections.defaultdict(Cost)
        self.attention_operands: list[tuple[Array, ...]] = []  # By layer.
        self._module, self._rules, self._samples = Module(text), rules, samples
        self._counter = WorkCounter(self._module, largest_scatter)
        self._walk(self._module.entry, Section.ALWAYS, 1)

    def _walk(self, instructions: Sequence[Instruction], section: Section, times: int) -> None:
        scope = scope_of(instructions)
        for each in instructions:
            if each.opcode in FREE or each.opcode in _OTHER_ENDS:
                continue
            if each.opcode in ("call", "conditional", "while"):
                self._follow(each, section, times)
            elif each.opcode == _PALLAS and each.name.startswith(_ATTENTION):
                operands = tuple(scope[name].results[0] for name in each.operands)
                self.attention_operands += [operands] * times
            else:
                part, cost = self._price(each, scope)
                self.costs[section, part] = self.costs[section, part].plus(cost, times)

    def _follow(self, control: Instruction, section: Section, times: int) -> None:
        def walk(attribute: str, section: Section, times: int) -> None:
            name = control.find(rf"\b{attribute}=%([\w.-]+)") or ""
            self._walk(self._module.computations[name], section, times)

        if control.opcode == "call":
            walk("to_apply", section, times)
            return
        if trips := control.find(r'"known_trip_count":\{"n":"(\d+)"'):
            walk("condition", section, times * (int(trips) + 1))
            walk("body", section, times * int(trips))
            return
        inner = section_within(section, control) if self._samples else None
        if inner is None:
            raise unpriced(control)
        if control.opcode == "while":
            walk("condition", section, times)  # It runs once more than the body.
            walk("condition", inner, times)
            walk("body", inner, times)
            return
        listed = re.findall(r"%([\w.-]+)", control.find(r"branch_computations=(\{.*?\})") or "")
        if len(listed) != 2:
            raise unpriced(control)
        skipped, taken = (self._module.computations[name] for name in listed)
        self._walk(skipped, section, times)  # It only fills in defaults, so every step pays for it.
        self._walk(taken, inner, times)

    def _price(self, instruction: Instruction, scope: Scope) -> tuple[str, Cost]:
        results, rules = instruction.results, self._rules
        if instruction.opcode in ("all-reduce", "all-reduce-done"):
            return "all-reduces", rules.all_reduce(sum(array.stored_bytes for array in results))
        if instruction.opcode in ("copy-done", "slice-done"):
            # The estimate of whatever uses the copy leaves out its way from HBM.
            start = scope[instruction.operands[0]]
            source, target = scope[start.operands[0]].results[0], results[0]
            moved = target.stored_bytes * (source.in_hbm + target.in_hbm)
            return "prefetches", rules.unestimated(Work(moved, elementwise=target.elements))
        work = self._counter.work(instruction, scope)
        if work.bf16_operations or work.int8_operations:
            part = "logits" if self._samples else "matmuls"
        else:
            part = "sampling" if self._samples else "other"
        # An estimate of zero is the field's default.
        cycles = int(instruction.find(r'"estimated_cycles":"(\d+)"') or 0)
        return part, rules.estimated(cycles, work) if cycles else rules.unestimated(work)
