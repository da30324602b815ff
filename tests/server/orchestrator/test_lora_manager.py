"""Adapters' slots and the host's tier, with an executor whose keys depend on a slot's content."""

import dataclasses
import random
import threading
from concurrent.futures import Future

import pytest

from slipstream_engine.contract import NO_ADAPTER, LoraLimits, LoraMatrix
from slipstream_server.orchestrator import lora_manager
from slipstream_server.orchestrator.adapter_store import AdapterStore
from slipstream_server.orchestrator.engine_core import EngineCore
from slipstream_server.orchestrator.messages import Adapter
from tests.support.driver import Answer, choices, request
from tests.support.fake_executor import FakeExecutor, hashed_token, limits, speculation
from tests.support.live import wait_until
from tests.support.random_load import random_limits

LAYERS, BROKEN = 3, 13


class LoraExecutor(FakeExecutor):
    def __init__(self, shape):
        super().__init__(shape)
        self.slots = [[None] * LAYERS for _ in range(shape.lora.slots)]
        self.loaded = []

    def execute(self, plan):
        for slot, layer, matrices in plan.adapter_loads:
            self.slots[slot][layer] = number = matrices["query"].a[0]
            self.loaded += [number] * (layer == 0)
        return super().execute(plan)

    def stored(self, plan, span, token):
        slot = plan.adapter_slots[plan.spans.index(span)] if plan.adapter_slots else NO_ADAPTER
        (number,) = {0} if slot == NO_ADAPTER else set(self.slots[slot])
        return token + 1000 * number


def with_adapter(number, asked, name=None, location=""):
    adapter = Adapter(name or f"a{number}", location, str(number)) if number else None
    return dataclasses.replace(asked, adapter=adapter)


def expected(asked):
    shift, tokens = 1000 * int(asked.adapter.digest if asked.adapter else 0), []
    while len(tokens) < asked.max_tokens:
        tokens.append(hashed_token([token + shift for token in (*asked.prompt, *tokens)]))
    return tokens


def layers_of(adapter):
    if adapter.digest == str(BROKEN) or adapter.location == "gone":
        raise OSError("its files are gone")
    return [{"query": LoraMatrix(1, bytes([int(adapter.digest)]), b"")}] * LAYERS


class Replica:
    """A read ends when the test says so, or at once."""

    def __init__(self, shape, slots, *, reads_at_once=True, by_priority=False):
        self.executor = LoraExecutor(
            dataclasses.replace(shape, lora=LoraLimits(slots=slots, rank=1))
        )
        self.core = EngineCore(self.executor, fetch_adapter=self.fetch, by_priority=by_priority)
        self.reads, self.reads_at_once, self.answers, self.errors = [], reads_at_once, {}, {}

    def fetch(self, adapter):
        self.reads.append((adapter, future := Future()))
        if self.reads_at_once:
            self.end_read()
        return future

    def end_read(self, index=0):
        adapter, future = self.reads.pop(index)
        try:
            future.set_result(layers_of(adapter))
        except OSError as error:
            future.set_exception(error)

    def add(self, asked):
        self.answers[asked.id] = answer = Answer()
        self.core.add(asked)
        return answer

    def turn(self):
        for update in self.core.turn():
            self.answers[update.request_id].add(update)
            self.errors[update.request_id] = update.adapter_error

    def finish(self):
        for _ in range(5000):
            if not self.core.is_idle:
                self.turn()
            elif self.reads:
                self.end_read()
            else:
                return
        pytest.fail("the requests do not end")


@pytest.fixture(autouse=True)
def a_layer_a_step(monkeypatch):
    monkeypatch.setattr(lora_manager, "_BYTES_A_STEP", 1)


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 300), marks=pytest.mark.slow)], ids=str
)
def test_random_adapters_aborts_and_slow_reads(seeds):
    hits = 0
    for seed in seeds:
        rng = random.Random(seed)
        shape = dataclasses.replace(
            random_limits(rng), speculation=speculation() if seed % 2 else None
        )
        replica, asked, aborted = (
            Replica(shape, rng.randint(1, 3), reads_at_once=False, by_priority=seed % 3 == 2),
            [],
            set(),
        )
        for _ in range(80):
            if rng.random() < 0.4:
                prompt = [1] * rng.randint(1, min(20, shape.max_model_len - 1))
                first = request(prompt, rng.randint(1, min(9, shape.max_model_len - len(prompt))))
                # One name for all, as when an adapter is replaced.
                first = with_adapter(rng.choice([0, 1, 1, 2, 3, 4, 5, BROKEN]), first, "same")
                first = dataclasses.replace(first, priority=len(prompt) % 3)
                for each in choices(first, rng.choice([1, 1, 3])):
                    asked.append(each)
                    replica.add(each)
            if asked and rng.random() < 0.1:
                aborted.add(victim := rng.choice(asked).id)
                replica.core.abort(victim)
            if replica.reads and rng.random() < 0.3:
                replica.end_read(rng.randrange(len(replica.reads)))
            replica.turn()
        replica.finish()
        for each in (x for x in asked if x.id not in aborted):
            answer = replica.answers[each.id]
            if each.adapter and each.adapter.digest == str(BROKEN):
                assert (answer.finish, replica.errors[each.id]) == ("error", "its files are gone")
            else:
                assert answer.tokens == expected(each), f"seed {seed}"
        stats, adapters = replica.core.stats(), replica.core.lora.stats()
        assert not (stats.waiting or stats.pages_in_use or adapters.running or adapters.waiting)
        hits += stats.prefix_hit_tokens > 0
    assert hits > len(seeds) / 2


def test_popular_adapters_do_not_starve_another_and_the_base_never_waits():
    replica = Replica(limits(max_sequences=16, max_step_rows=16), slots=2)
    rare, waits = None, []
    for turn in range(40):
        replica.add(with_adapter(1 + turn % 2, request([1], 6)))
        if turn == 10:
            rare, base = replica.add(with_adapter(3, request([1], 1))), replica.add(request([1], 1))
        replica.turn()
        waits += [(not rare.finish, not base.finish)] if rare else []
    rare_turns, base_turns = map(sum, zip(*waits, strict=True))
    assert base_turns == 1 and 6 < rare_turns < 14


def test_a_running_stream_gets_a_token_in_every_turn_of_a_load():
    replica = Replica(limits(), slots=1, reads_at_once=False)
    stream, lengths = replica.add(request([1], 20)), []
    replica.turn()
    adapted = replica.add(with_adapter(1, request([1], 1)))
    for turn in range(10):
        if turn == 3:
            replica.end_read()
        replica.turn()
        lengths.append((len(stream.tokens), len(adapted.tokens)))
    assert lengths == [(1 + turn, turn >= 3 + LAYERS) for turn in range(10)]


def test_the_least_recently_used_adapter_gives_way():
    replica = Replica(limits(), slots=2)
    for number in (1, 2, 1, 3, 1, 2):
        replica.add(with_adapter(number, request([1], 2)))
        replica.finish()
    assert replica.executor.loaded == [1, 2, 3, 2]
    assert replica.core.lora.stats().on_device == ("1", "2")


def test_lost_files_do_not_fail_another_name_that_has_a_copy_of_them():
    replica = Replica(limits(), slots=1)
    asked = [with_adapter(1, request([1], 2), x, x) for x in ("gone", "copy")]
    lost, spared = map(replica.add, asked)
    replica.finish()
    assert lost.finish == "error" and spared.tokens == expected(asked[1])


def test_the_host_keeps_the_latest_and_reads_others_and_failures_again():
    read, changed = [], threading.Semaphore(0)
    store = AdapterStore(lambda x: read.append(int(x.digest)) or layers_of(x), 2, changed.release)
    for number in (1, 2, 1, 3, 1, 2, BROKEN, BROKEN):
        store.fetch(Adapter("", "", str(number))).exception()
    store.prefetch(Adapter("", "", "4"))
    assert read == [1, 2, 3, 2, BROKEN, BROKEN] and store.digests() == ["2"]
    assert all(changed.acquire(timeout=10) for _ in read)
    store.forget("2")
    store.close()
    assert store.digests() == []


def test_a_request_does_not_wait_behind_the_prefetches_of_a_start():
    read, unblocked = [], threading.Event()

    def slowly(adapter):
        read.append(adapter.digest)
        if adapter.digest != "9":
            unblocked.wait(10)
        return layers_of(adapter)

    store = AdapterStore(slowly, 10, lambda: None)
    adapters = [Adapter("", "", str(number)) for number in range(10)]
    for adapter in adapters:
        store.prefetch(adapter)
    store.forget("5")
    try:
        assert store.fetch(adapters[9]).result(timeout=5)
    finally:
        unblocked.set()
    wait_until(lambda: len(store.digests()) == 9)
    store.prefetch(Adapter("", "", "10"))  # It is read after whatever was still queued.
    wait_until(lambda: "10" in store.digests())
    assert sorted(map(int, read)) == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]


@pytest.mark.parametrize(("by_priority", "order"), [(False, "123"), (True, "231")])
def test_the_adapter_of_the_most_urgent_request_gets_the_slot_first(by_priority, order):
    replica = Replica(limits(), 1, reads_at_once=False, by_priority=by_priority)
    for number, priority in [(1, 2), (2, 0), (3, 1)]:
        replica.add(dataclasses.replace(with_adapter(number, request([1], 2)), priority=priority))
    replica.finish()
    adapters = [list(replica.answers).index(x) + 1 for x in replica.errors]
    assert "".join(map(str, adapters)) == order
