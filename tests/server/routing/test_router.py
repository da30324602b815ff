"""Several replicas behind one port, over executors that the tests can watch."""

import dataclasses
import logging
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from slipstream_server.orchestrator.messages import Adapter, Update
from slipstream_server.routing.balancer import Balancer, FrontEndRank
from tests.support.driver import request
from tests.support.fake_executor import limits
from tests.support.live import wait_until

COMPLETE = "/v1/completions"
SHAPE = {
    "max_model_len": 400,
    "max_sequences": 8,
    "max_step_tokens": 128,
    "max_prefill_beside_decodes": 128,
    "page_size": 16,
    "page_count": 200,
}
SYSTEM = list(range(300, 364))


def ask(server, prompt, max_tokens):
    status, reply = server.post(COMPLETE, prompt=prompt, max_tokens=max_tokens)
    assert status == 200, reply
    return reply


@pytest.mark.parametrize("system", [[], SYSTEM], ids=["bare", "with a system prompt"])
def test_later_turns_of_a_chat_find_their_prefix(start, system):
    server = start(shape=SHAPE, replicas=8, step_seconds=0.004)

    def chat(seed):
        """Whether each later turn found all the full pages of the turn before."""
        rng, history, hits = random.Random(seed), list(system), []
        for turn in range(4):
            expected = (len(history) - 1) // 16 * 16
            history += rng.choices(range(256), k=rng.randint(8, 30))
            reply = ask(server, history, rng.randint(10, 30))
            history += reply["choices"][0]["text"].encode()
            if turn:
                hits.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= expected)
        return hits

    with ThreadPoolExecutor(24) as pool:
        hits = [hit for each in pool.map(chat, range(64)) for hit in each]
    assert sum(hits) >= 0.9 * len(hits)
    assert all(server.by_replica("generated_tokens_total", 8))


@pytest.mark.slow
@pytest.mark.parametrize("clients", [8, 32])
def test_one_system_prompt_for_all_still_spreads_evenly(start, clients):
    server = start(shape=SHAPE, replicas=8, step_seconds=0.004)
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda n: ask(server, [*SYSTEM, n, n], 12), range(400)))
    shares = [tokens / (12 * 400) for tokens in server.by_replica("generated_tokens_total", 8)]
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert shares == pytest.approx([1 / 8] * 8, rel=0.25) and cached.count(0) == 8


@pytest.mark.slow
@pytest.mark.parametrize(("clients", "pause"), [(24, 100), (200, 20), (256, 0), (460, 0)])
def test_chats_of_short_turns_stay_put_at_a_tpus_page_size_and_any_load(clients, pause):
    """In steps of virtual time, with clients that allow far longer answers than they get."""
    rng, shape = random.Random(0), limits(page_size=128, max_sequences=32, page_count=4000)
    router = Balancer(8, shape, queue=1024, prefix_caching=True)
    queues, held, hits, idle_slots = [[] for _ in range(8)], [set() for _ in range(8)], [], 0

    def pages(tokens):
        return tuple(tokens[: (len(tokens) - 1) // 128 * 128])

    def chat():
        while True:
            history = list(SYSTEM)
            for _ in range(12):
                earlier = pages(history)
                history += rng.choices(range(1000), k=rng.randint(5, 25))
                replica = router.place([asked := request(history, 1024)])
                if earlier:
                    hits.append(earlier in held[replica])
                queues[replica].append(asked.id)
                while queues[replica].index(asked.id) >= 32:
                    yield
                for left in reversed(range(rng.randint(10, 60))):
                    yield
                    history.append(token := rng.randrange(1000))
                    router.record([Update(asked.id, (token,), (), None if left else "stop", None)])
                queues[replica].remove(asked.id)
                held[replica].add(pages(history))
                yield from [None] * rng.randint(0, 2 * pause)

    chats = [chat() for _ in range(clients)]
    for _ in range(1500):
        for each in chats:
            next(each)
        used = sum(min(len(queue), 32) for queue in queues)
        idle_slots += min(sum(map(len, queues)), 256) - used
    assert sum(hits) >= 0.9 * len(hits) > 100
    assert idle_slots / 1500 < 0.05 * 256  # While some request waited for one.


def balancer(**changes):
    return Balancer(2, limits(page_count=1000, **changes), queue=1, prefix_caching=True)


def test_work_is_weighed_and_not_counted():
    router = balancer(max_sequences=9)
    heavy = request([1] * 300, 300)
    assert router.place([heavy]) == 0
    assert [router.place([request([n], 99)]) for n in range(7)] == [1] * 6 + [0]
    router.record([Update(heavy.id, (5,) * 250, (), None, None)])
    assert router.outstanding_work() == [150, 600]


def test_the_holder_of_a_prefix_is_preferred_until_it_is_much_busier():
    for other_work, expected in [(1000, 0), (2000, 1)]:
        router, first = balancer(), request([1] * 40, 1)
        assert router.place([first]) == 0
        router.record([Update(first.id, (5,), (), "length", None)])
        router.place([passing := request([2], 1)])
        assert router.place([request([3] * other_work, 1)]) == 0
        router.end(passing.id)
        assert router.place([request([1] * 50, 1)]) == expected


def test_a_free_slot_beats_less_work_and_room_in_a_queue_beats_a_refusal():
    router = balancer(max_sequences=2)
    placed = [router.place([request([n] * size, 1)]) for n, size in enumerate([900, *[1] * 5])]
    assert placed == [0, 1, 1, 0, 1, 0]


def test_a_batch_of_prompts_is_shared_out_and_refused_as_a_whole(start):
    server = start(replicas=2, max_queued=0)
    reply = ask(server, [[n] * 3 for n in range(8)], 2)
    assert len(reply["choices"]) == 8 and server.by_replica("prefill_tokens_total", 2) == [12, 12]
    status, _ = server.post(COMPLETE, prompt=[[n] for n in range(9)], max_tokens=60)
    assert status == 400
    assert len(server.post(COMPLETE, prompt=[1], n=6, max_tokens=2)[1]["choices"]) == 6
    for executor in server.executors:
        executor.unblocked.clear()
    with server.openai.completions.create(model="", prompt=[1], n=4, stream=True):
        assert server.post(COMPLETE, prompt=[[n] for n in range(6)])[0] == 429
    for executor in server.executors:
        executor.unblocked.set()
    wait_until(lambda: server.metric("outstanding_tokens") == 0)


def test_the_routers_counts_fall_to_zero_when_every_client_hangs_up(start):
    server = start(replicas=2)
    for executor in server.executors:
        executor.unblocked.clear()
    options = {"model": "org/tiny", "max_tokens": 9, "stream": True}
    streams = [server.openai.completions.create(prompt=[n], **options) for n in range(4)]
    assert server.by_replica("outstanding_tokens", 2) == [20, 20]
    for stream in streams:
        stream.close()
    wait_until(lambda: server.metric("outstanding_tokens") == 0)


def test_each_replicas_speed_shows_in_the_metrics_and_the_log(start, caplog):
    caplog.set_level(logging.INFO, "slipstream_server.routing.monitor")
    server = start(shape=SHAPE, replicas=2, step_seconds=0.01, stats_interval=0.2)
    options = {"model": "org/tiny", "max_tokens": 390, "stream": True}
    with server.openai.completions.create(prompt=[1], **options):
        speed = wait_until(lambda: server.metric("output_tokens_per_second_per_chip", replica="0"))
        assert speed <= 55  # A token takes 10 ms at least, and the executor claims two chips.
        assert server.metric("output_tokens_per_second_per_chip", replica="1") == 0
    assert (
        "per chip, 1 running, 0 waiting, cache" in caplog.text and "Replica 1: 0.0" in caplog.text
    )
    assert server.openai.models.list().data[0].slipstream["chips"] == 4


def test_the_speed_can_stay_out_of_the_log(start, caplog):
    caplog.set_level(logging.INFO, "slipstream_server.routing.monitor")
    server = start(shape=SHAPE, step_seconds=0.01, stats_interval=0.1, disable_log_stats=True)
    options = {"model": "org/tiny", "max_tokens": 390, "stream": True}
    with server.openai.completions.create(prompt=[1], **options):
        wait_until(lambda: server.metric("output_tokens_per_second_per_chip", replica="0"))
    assert "per chip" not in caplog.text


def test_front_ends_begin_apart_and_avoid_a_replica_that_another_has_filled():
    first, second = (
        Balancer(
            2,
            limits(max_sequences=4),
            queue=1,
            prefix_caching=True,
            front_end=FrontEndRank(number, 2),
        )
        for number in range(2)
    )
    assert [each.place([request([1], 9)]) for each in (first, second)] == [0, 1]
    first.observe(0, 1)
    first.observe(1, 4)
    assert [first.place([request([n], 500)]) for n in range(2, 5)] == [0, 0, 0]
    first.observe(1, 0)
    assert first.outstanding_work()[1] == 0 and first.place([request([5], 9)]) == 1


def test_a_replica_with_the_adapter_is_preferred_until_it_is_much_busier():
    def adapted(digest, prompt):
        return dataclasses.replace(request(prompt, 1), adapter=Adapter("a", "", digest))

    router = balancer(max_sequences=9)
    router.note_adapters(1, ["d"])
    assert [router.place([adapted("d", [n] * 599)]) for n in range(3)] == [1, 1, 0]
    # A replica that was sent an adapter counts as having it, though it has not yet said so.
    first, second = adapted("e", [7] * 900), adapted("e", [8])
    assert router.place([first]) == router.place([second]) == 0
    for each in (first, second):
        router.end(each.id)
    router.place([request([9] * 900, 1)])
    assert router.place([adapted("e", [8])]) == 1
