"""The policy "priority", in the scheduler and through a server."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from slipstream_protos import jetstream_pb2 as pb
from slipstream_server.orchestrator.engine_core import EngineCore
from slipstream_server.routing.balancer import Balancer
from tests.support.driver import choices, request
from tests.support.fake_executor import FakeExecutor, limits
from tests.support.live import wait_until
from tests.support.random_load import expected_tokens, random_limits, simulate


def ranked(priority, prompt, max_tokens):
    return replace(request(prompt, max_tokens), priority=priority)


def arrivals(shape, timetable, **policy):
    """The turns at which each request's tokens came. `timetable` has requests by their turn."""
    core = EngineCore(FakeExecutor(shape), **{"by_priority": True} | policy)
    turns, tokens, turn = {}, {}, 0
    while turn <= max(timetable) or not core.is_idle:
        for asked in timetable.get(turn, ()):
            core.add(asked)
        for update in core.turn():
            turns.setdefault(update.request_id, []).append(turn)
            tokens.setdefault(update.request_id, []).extend(update.tokens)
        turn += 1
        assert turn < 5000
    for asked in (x for each in timetable.values() for x in each):
        assert tokens[asked.id] == expected_tokens(asked)
    return turns, core.stats()


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 400), marks=pytest.mark.slow)])
def test_random_load_leaks_no_page_and_changes_no_answer(seeds):
    assert sum(simulate(x, x % 4 == 3, by_priority=True).preemptions for x in seeds)


@pytest.mark.parametrize("seed", range(30))
def test_the_most_urgent_request_waits_no_longer_than_on_an_idle_server(seed):
    rng = random.Random(seed)
    shape = random_limits(rng)
    shape = replace(shape, max_step_tokens=shape.max_step_tokens + 20, max_step_rows=20)

    def drawn(priority, token, longest):
        length = rng.randint(1, min(longest, shape.max_model_len - 1))
        return ranked(priority, [token] * length, rng.randint(1, shape.max_model_len - length))

    load = [drawn(rng.randint(1, 3), 20 + index, 60) for index in range(12)]
    urgent, at = drawn(0, 1, 20), rng.randint(1, 12)
    alone, _ = arrivals(shape, {at: [urgent]})
    beside, _ = arrivals(shape, {0: load, at: [urgent]})
    assert beside[urgent.id] == alone[urgent.id]


def test_requests_start_by_priority_and_then_by_arrival_but_only_under_the_policy():
    asked = [ranked(x, [at] * 3, 2) for at, x in enumerate([5, -1, 0, 5, -1])]
    for by_priority, order in [(True, [1, 4, 2, 0, 3]), (False, [0, 1, 2, 3, 4])]:
        turns, _ = arrivals(limits(max_sequences=1), {0: asked}, by_priority=by_priority)
        assert list(turns) == [asked[at].id for at in order]


def test_a_burst_and_its_choices_take_their_slots_in_one_step_and_no_more():
    load = [ranked(1 + at, [at] * 2, 30) for at in range(4)]
    burst = [*choices(ranked(0, [7] * 9, 3), 2), ranked(0, [8] * 3, 3)]
    turns, stats = arrivals(limits(), {0: load, 9: burst})
    assert [turns[x.id][0] for x in burst] == [10] * 3 and stats.preemptions == 3
    assert turns[load[0].id] == list(range(1, 31))


def test_a_decode_that_needs_a_page_takes_it_from_the_least_urgent_and_not_the_newest():
    older, newer = ranked(1, [1] * 4, 20), ranked(0, [2] * 4, 20)
    turns, stats = arrivals(limits(page_count=7, max_model_len=28), {0: [older], 2: [newer]})
    assert stats.preemptions and turns[newer.id] == list(range(3, 23))


def test_an_urgent_prompt_interrupts_a_long_one_and_spares_only_streams_as_urgent():
    shape, long = limits(max_prefill_beside_decodes=2), ranked(1, [1] * 60, 1)
    for stream, steps in [(1, 2), (0, 15)]:
        urgent = ranked(0, [2] * 30, 1)
        turns, _ = arrivals(shape, {0: [ranked(stream, [3], 60), long], 2: [urgent]})
        assert turns[urgent.id] == [2 + steps]


def test_the_router_looks_past_less_urgent_work():
    for by_priority, expected in [(True, 0), (False, 1)]:
        router = Balancer(2, limits(), queue=9, prefix_caching=False, by_priority=by_priority)
        assert [router.place([ranked(1, [1], 60)]), router.place([ranked(0, [2], 5)])] == [0, 1]
        assert router.place([ranked(0, [3], 5)]) == expected


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_a_queue_that_is_full_of_less_urgent_requests_has_room_up_to_a_bound(start, policy):
    server = start(shape={"max_sequences": 1}, max_queued=1, scheduling_policy=policy)
    server.executor.unblocked.clear()
    priorities = [9, 9, 9, 8, 8, 8, 7, 6, 5, 4, 3]
    body = {"prompt": "a", "max_tokens": 9, "stream": True}
    replies = [server.send(priority=x, **body).getresponse() for x in priorities]
    taken = [x for x, reply in zip(priorities, replies, strict=True) if reply.status == 200]
    assert taken == ([9, 9, 8, 8, 7, 6, 5, 4] if policy == "priority" else [9, 9])


def test_every_protocol_passes_its_priority_on(start):
    server = start(shape={"max_sequences": 1}, scheduling_policy="priority", step_seconds=0.002)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "priority": -1}
    decode = pb.DecodeRequest(text_content={"text": "a"}, max_tokens=1, priority=-1)
    for count, ask in enumerate(
        [
            lambda: server.post("/v1/chat/completions", **chat),
            lambda: server.post("/v1/responses", input="Hi", max_tokens=1, priority=-1),
            lambda: list(server.stub.Decode(decode)),
        ],
        1,
    ):
        server.executor.unblocked.clear()
        stream = server.send(prompt="a", max_tokens=50, stream=True).getresponse()
        wait_until(lambda: server.executor.blocked)
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(ask)
            wait_until(lambda: server.metric("outstanding_tokens") > 52)
            server.executor.unblocked.set()
            answer.result()
        stream.read()
        assert server.metric("preemptions_total") == count
    assert server.post("/v1/completions", prompt="a", priority=2**63)[0] == 400
