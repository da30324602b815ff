"""A rate that was only offered is never shown as one that was achieved."""

import asyncio
import random

import pytest

from slipstream_bench.measures.sweep import Sweep
from slipstream_bench.reports.sweeps import sweep_report
from slipstream_bench.reports.words import workload_text
from slipstream_bench.results.files import read_results
from slipstream_bench.results.pace import Pace, pace_doubts
from tests.bench.support import at_once, call, made_up, mock, workload


def test_a_server_that_falls_behind_is_shown_with_the_rate_that_it_achieved(tmp_path):
    one_by_one = asyncio.Lock()

    async def answer(body):
        async with one_by_one:
            await asyncio.sleep(0.04)
        async for event in at_once(body):
            yield event

    with mock(answer) as url:
        load = "--request-rate", 500, "--num-prompts", 12, "--out", tmp_path / "a.json"
        shown = call("run", "--base-url", url, *load)
    (result,) = read_results(tmp_path / "a.json")
    (row,) = (x.split() for x in shown.splitlines() if x.startswith("Requests/s"))
    assert float(row[1]) <= 25 and row[2:] == ["answered", "500", "offered"]
    listed = call("report", tmp_path / "a.json")
    assert all("the server fell behind" in text for text in (shown, listed, str(result.doubts)))
    assert f"| {row[1]} " in listed and "500 a second offered" in listed


def queued(count, rate, slots, seconds, rng):
    """Gives the doubts of a queue whose answers take `seconds` on average."""
    due, free_at, paces = 0.0, [0.0] * slots, []
    for _ in range(count):
        due, tokens = due + rng.expovariate(rate), rng.randint(50, 150)
        start = max(due, free_at.pop(0))
        free_at = sorted([*free_at, start + seconds * tokens / 100])
        paces.append(Pace(due, start - due, seconds / 100, tokens))
    return {*pace_doubts(workload(request_rate=rate), count, due, free_at[-1], paces)}


@pytest.mark.parametrize(
    ("count", "slots", "seconds", "doubts"),
    [
        (32, 1, 0.25, {"fell behind"}),
        (2000, 16, 1, {"fell behind"}),
        (2000, 32, 1, set()),
        (32, 32, 5, {"short run"}),
    ],
)
def test_only_a_growing_wait_is_falling_behind(count, slots, seconds, doubts):
    for seed in range(5):
        assert queued(count, 20, slots, seconds, random.Random(seed)) == doubts


def test_a_batch_that_slows_all_its_requests_alike_may_have_fallen_behind():
    paces = [Pace(at / 20, 0.1, 0.03, 200) for at in range(32)]
    (doubt,) = pace_doubts(workload(request_rate=20), 32, 1.6, 8, paces).values()
    assert "ended at 4 a second, so the server fell behind, or the run is too short" in doubt


def test_a_rate_that_the_server_did_not_keep_is_not_within_the_limits():
    def point(rate, **more):
        load = workload(request_rate=rate, goodput={"ttft": 1e9})
        return made_up(workload=load, completed=9, good_requests=9, **more)

    points = [point(2), point(20, doubts={"fell behind": "it did"})]
    shown = sweep_report(Sweep(over="rate", loads=[2, 20]), points)
    assert "within the limits is 2," in shown and "20 is not, since the server fell" in shown


def test_clients_without_work_are_not_counted():
    assert "4 prompts, 4 clients" in workload_text(workload(num_prompts=4, max_concurrency=16))
