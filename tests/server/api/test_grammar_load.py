"""Many grammars at once, and large or slow ones, over real sockets."""

import gc
import hashlib
import json
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from slipstream_server.orchestrator.masks import GrammarCompiler
from slipstream_server.processes.sandbox import OutOfTime, Sandbox
from tests.support.live import wait_until

COMPLETE = "/v1/completions"


def ask(server, **body):
    return server.post(COMPLETE, **{"prompt": "a", "max_tokens": 20} | body)


def answer(server, **body):
    status, reply = ask(server, **body)
    assert status == 200, reply
    return reply["choices"][0]["text"]


def words(count, salt=""):
    return [hashlib.sha256(f"{salt} {n}".encode()).hexdigest()[:12] for n in range(count)]


@pytest.fixture
def compiles(monkeypatch):
    """Counts the replica's compiles. One with "slow" in it waits for `compiles.go`."""
    counts, compile_now = Counter(), GrammarCompiler.compile
    counts.go = threading.Event()

    def counting(self, grammar):
        counts[str(grammar)] += 1
        assert "slow" not in str(grammar) or counts.go.wait(60)
        return compile_now(self, grammar)

    monkeypatch.setattr(GrammarCompiler, "compile", counting)
    yield counts
    counts.go.set()


@pytest.fixture
def slow_trials(monkeypatch):
    """The trial of a grammar with "slow" in it outlasts its moment, and waits for `go`."""
    call, started = Sandbox.__call__, []

    def slowed(self, grammar, *others, **limit):
        if "slow" not in str(grammar):
            return call(self, grammar, *others, **limit)
        if limit.get("seconds") == 0.5:
            raise OutOfTime("took more than a moment")
        started.append(grammar)
        assert slowed.go.wait(60)
        error, _, *sizes = call(self, grammar)
        return error, 5, *sizes

    slowed.go, slowed.started = threading.Event(), started
    monkeypatch.setattr(Sandbox, "__call__", slowed)
    yield slowed
    slowed.go.set()


def test_a_quick_grammar_passes_slow_ones_in_the_front_end_and_the_replica(
    start, slow_trials, compiles
):
    server, patterns = start(grammar_timeout=60), [f"slow{n % 8}" for n in range(12)]
    with ThreadPoolExecutor(len(patterns)) as pool:
        slow = [pool.submit(answer, server, guided_regex=x) for x in patterns]
        wait_until(lambda: len(slow_trials.started) >= 2)
        assert answer(server, guided_regex="yes|no") in ("yes", "no")
        slow_trials.go.set()
        wait_until(lambda: len(slow_trials.started) >= 8 and len(compiles) >= 3)
        assert answer(server, guided_regex="up|down") in ("up", "down")
        assert not any(each.done() for each in slow)
        compiles.go.set()
        assert [each.result() for each in slow] == patterns
    assert len(slow_trials.started) == 8 and set(compiles.values()) == {1}


@pytest.mark.slow
def test_a_regex_passes_eight_schemas_of_5000_optional_properties(start):
    server = start(grammar_timeout=60)
    schemas = [{"properties": dict.fromkeys(words(5000, n), True)} for n in range(8)]
    large = [server.send(prompt="a", guided_json=schema) for schema in schemas]
    wait_until(lambda: len(server.service.grammars._running) > 4)
    assert answer(server, guided_regex="yes|no") in ("yes", "no")
    assert server.service.grammars._running  # The regex did not wait for them all.
    for connection in large:
        connection.close()


@pytest.mark.slow
def test_a_wait_in_the_front_end_has_a_limit(start, slow_trials):
    server = start(grammar_timeout=0.2)
    with ThreadPoolExecutor(2) as pool:
        for n in range(2):
            pool.submit(ask, server, guided_regex=f"slow{n}")
        wait_until(lambda: len(slow_trials.started) == 2)
        status, reply = ask(server, guided_regex="slow")
        slow_trials.go.set()
    assert status == 429 and "--grammar-timeout" in reply["error"]["message"]


@pytest.mark.slow
def test_a_compile_in_the_replica_has_a_limit(start, compiles):
    server = start(grammar_timeout=0.5)
    status, reply = ask(server, guided_regex="slow")
    assert status == 429 and "not compiled in time" in reply["error"]["message"]
    compiles.go.set()
    assert answer(server, guided_regex="slow") == "slow"


def test_equal_grammars_are_compiled_and_counted_once_and_others_are_bounded(start, compiles):
    """A choice of 5,000 words takes about 2 MiB, so three fit into the large grammars' half."""
    server, same = start(max_grammar_bytes=20 * 2**20), words(5000)
    server.executor.unblocked.clear()

    def queue(**body):
        return server.send(prompt="a", max_tokens=20, stream=True, **body).getresponse()

    equal = [queue(guided_choice=same) for _ in range(16)]
    assert {each.status for each in equal} == {200}
    others = [queue(guided_choice=words(5000, n)) for n in range(5)]
    assert (others[0].status, others[-1].status) == (200, 429)
    assert "--max-grammar-bytes" in json.load(others[-1])["error"]["message"]
    small = queue(guided_regex="yes|no")
    server.executor.unblocked.set()
    assert all(b'"stop"' in each.read() for each in (*equal, others[0], small))
    wait_until(server.is_empty)
    assert set(compiles.values()) == {1}
    assert answer(server, guided_choice=words(5000, 4)) in words(5000, 4)
    status, reply = ask(server, guided_choice=words(40_000))
    assert status == 400 and "--max-grammar-bytes" in reply["error"]["message"]


@pytest.mark.slow
def test_a_grammar_that_is_no_longer_counted_is_freed_without_the_collector(server, monkeypatch):
    class Watched:
        def __init__(self, matcher):
            self.deep_copy = matcher.deep_copy

    compile_now, alive = GrammarCompiler.compile, weakref.WeakSet()

    def watching(self, grammar):
        alive.add(matcher := Watched(compile_now(self, grammar)))
        return matcher

    monkeypatch.setattr(GrammarCompiler, "compile", watching)
    gc.disable()
    try:
        assert [answer(server, guided_regex=x) for x in words(20)] == words(20)
        wait_until(lambda: len(alive) == 8, seconds=5)
    finally:
        gc.enable()


def test_a_grammar_that_failed_one_request_serves_the_next(start, compiles):
    """A failure stays in the lexer that the copies of a grammar share."""
    server, keys = start(), dict.fromkeys(map(str, range(600)), True)
    schema = {"anyOf": [{"const": 7}, {"type": "object", "properties": keys}]}
    server.script(*b"{")
    assert ask(server, guided_json=schema)[0] == 400
    server.script(*b"7")
    assert [answer(server, guided_json=schema) for _ in range(2)] == ["7", "7"]
    assert list(compiles.values()) == [2]
