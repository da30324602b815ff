"""An executor that answers with the rank of a request's adapter, and `slipstream serve` over it."""

import functools
import os
import sys

from slipstream_engine.contract import NO_ADAPTER, LoraLimits
from tests.support import live
from tests.support.fake_executor import FakeExecutor, limits

KEY = "none"  # It is the one that `live.Client` sends.
IMPORTS = {"PYTHONPATH": f"{live.ROOT}:{os.environ.get('PYTHONPATH', '')}"}


def _rank_as_digit(context):
    """A context that has the keys of two adapters gives a question mark."""
    rank, *others = {key // 10_000 for key in context}
    return ord("?" if others else str(rank))


class RankExecutor(FakeExecutor):
    def __init__(self, slots=2, step_seconds=0):
        shape = limits(max_model_len=2048, page_count=2048, lora=LoraLimits(slots=slots, rank=8))
        super().__init__(shape, _rank_as_digit, step_seconds)
        self._ranks = {NO_ADAPTER: 0}

    def execute(self, plan):
        self._ranks |= {x.slot: x.matrices["query"].rank for x in plan.adapter_loads}
        return super().execute(plan)

    def stored(self, plan, span, token):
        slot = plan.adapter_slots[plan.spans.index(span)] if plan.adapter_slots else NO_ADAPTER
        return token + 10_000 * self._ranks[slot]


def as_processes(model, *flags, env=None):
    """The real command, with two replicas."""
    command = (sys.executable, "-c", f"import {__name__} as x; x.main()")
    env = IMPORTS | (env or {})
    flags = ("--data-parallel-size", 2, *flags)
    return live.as_process(model, *flags, command=command, env=env | {"SLIPSTREAM_API_KEY": KEY})


def main():
    from slipstream_server.cli import main as cli
    from slipstream_server.launch import placement
    from slipstream_server.launch.replicas import Assignment

    one = Assignment(open_executor=functools.partial(RankExecutor, step_seconds=0.002))
    placement.assign_replicas = lambda *_: [one, one]
    cli.main()
