"""The probe's load, against a real server. It asserts what was sent, and no time."""

import pytest
import uvloop

from slipstream_bench.probes.priority import first_token_seconds
from slipstream_engine.errors import SetupError
from tests.support import live
from tests.support.fake_executor import FakeExecutor, limits


def executor():
    shape = limits(max_model_len=320, page_count=400, max_sequences=2, max_step_tokens=64)
    return FakeExecutor(shape, step_seconds=0.001)


@pytest.mark.slow
def test_the_load_fills_every_slot_so_that_urgent_requests_must_preempt(tiny_folder):
    with live.in_thread(tiny_folder, executor(), scheduling_policy="priority") as server:
        waits = uvloop.run(first_token_seconds(server.url))
        assert server.metric("preemptions_total") > len(waits) / 2 > 0
        live.wait_until(server.is_empty)


@pytest.mark.slow
def test_a_load_that_is_refused_gives_no_figure(tiny_folder):
    with (
        live.in_thread(tiny_folder, executor(), max_queued=1) as server,
        pytest.raises(SetupError, match="got 429"),
    ):
        uvloop.run(first_token_seconds(server.url))
