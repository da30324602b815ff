"""The mock executor's server, where a prompt's first token can break a step."""

import os
import time
from pathlib import Path

from slipstream_bench.targets import mock_executor
from slipstream_engine.contract import NO_TOKEN
from slipstream_engine.errors import SetupError

RAISES, HANGS, CRASHES, NOT_FINITE = 666, 667, 668, 669
BROKEN_FILE = "BROKEN_FILE"  # A variable. While the file that it names exists, no replica starts.
STUCK_FILE, SLOW_FILE = "STUCK_FILE", "SLOW_FILE"  # Likewise, a start hangs, and steps crawl.


def _is_there(variable):
    return Path(os.environ.get(variable, "/no/such/file")).exists()


class FaultyExecutor(mock_executor.MockExecutor):
    def __init__(self, *arguments):
        time.sleep(3600 * _is_there(STUCK_FILE))
        if _is_there(BROKEN_FILE):
            raise SetupError("the chip has gone")
        super().__init__(*arguments)

    def execute(self, plan):
        firsts = {span.slot: span.tokens[0] for span in plan.spans if span.start == 0}
        if RAISES in firsts.values():
            raise RuntimeError("the chip halted")
        if HANGS in firsts.values():
            time.sleep(3600)
        if CRASHES in firsts.values():
            os._exit(7)
        time.sleep(0.3 * _is_there(SLOW_FILE))
        step = super().execute(plan)
        for index, row in enumerate(plan.rows):
            if firsts.get(row.slot) == NOT_FINITE:
                step.tokens[index] = NO_TOKEN
        return step


if __name__ == "__main__":
    from tests.support import faulty  # Under a name that the replicas can import.

    mock_executor.main(faulty.FaultyExecutor)
