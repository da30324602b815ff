"""The waiting server, where a prompt's first token can break a step."""

import os
import time
from pathlib import Path

from slipstream_bench import waiting
from slipstream_engine.contract import NO_TOKEN
from slipstream_engine.errors import SetupError

RAISES, HANGS, CRASHES, NOT_FINITE = 666, 667, 668, 669
BROKEN_FILE = "BROKEN_FILE"  # A variable. While the file that it names exists, no replica starts.


class FaultyExecutor(waiting.WaitingExecutor):
    def __init__(self, *arguments):
        if Path(os.environ.get(BROKEN_FILE, "/no/such/file")).exists():
            raise SetupError("the chip has gone")
        super().__init__(*arguments)

    def sample(self, plan, masks=None):
        firsts = {span.slot: span.tokens[0] for span in plan.spans if span.start == 0}
        if RAISES in firsts.values():
            raise RuntimeError("the chip halted")
        if HANGS in firsts.values():
            time.sleep(3600)
        if CRASHES in firsts.values():
            os._exit(7)
        step = super().sample(plan, masks)
        for index, row in enumerate(plan.rows):
            if firsts.get(row.slot) == NOT_FINITE:
                step.tokens[index] = NO_TOKEN
        return step


if __name__ == "__main__":
    from tests.support import faulty  # Under a name that the replicas can import.

    waiting.main(faulty.FaultyExecutor)
