"""Starts an engine with only the programs that a stage will call, since a TPU compiles slowly."""

import contextlib
from collections.abc import Collection, Iterator
from unittest import mock

from slipstream_engine.contract import Limits


@contextlib.contextmanager
def only_programs_for(tokens: Collection[int], rows: Collection[int]) -> Iterator[None]:
    """Keeps the buckets that steps of these sizes use, if they have no logits processors."""
    from slipstream_engine.runtime import programs  # Late, since it imports JAX.
    from slipstream_engine.weights.model import Model

    every = programs.start_up_programs

    def needed(model: Model, limits: Limits) -> list[programs.Program]:
        offered = every(model, limits)
        chosen = {
            next((x for x in offered if x.kind == kind and x.size >= count), None)
            for kind, counts in (("forward", tokens), ("sample", rows))
            for count in counts
        }
        largest = {x.kind: x for x in offered}  # A start runs these to prove its memory plan.
        return [x for x in offered if x in chosen or x == largest[x.kind]]

    # An executor that lacks programs cannot serve, so the engine has no setting for this.
    with mock.patch.object(programs, "start_up_programs", needed):
        yield
