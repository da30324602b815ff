"""Starts an engine with only the programs that a stage will call, since a TPU compiles slowly."""

from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # It imports JAX.
    from slipstream_engine.runtime.programs import Program, ProgramFilter


def only_programs_for(tokens: Collection[int], rows: Collection[int]) -> "ProgramFilter":
    """Keeps the buckets that steps of these sizes use, if they have no logits processors."""

    def needed(offered: list["Program"]) -> list["Program"]:
        chosen = {
            next((x for x in offered if x.kind == kind and x.size >= count), None)
            for kind, counts in (("forward", tokens), ("sample", rows))
            for count in counts
        }
        largest = {x.kind: x for x in offered}  # A start runs these to prove its memory plan.
        return [x for x in offered if x in chosen or x == largest[x.kind]]

    return needed
