"""The load generator, against mocks whose behaviour is known and against our own server.

A slow machine can only lengthen a time, so times have lower bounds alone.
"""

import asyncio
import getpass
import itertools
import os
import signal
import socket
import statistics
import subprocess
import sys
import threading

import numpy as np
import pytest

from slipstream_bench.load import openai_client
from slipstream_bench.load.client import RequestFailed, ServedModel, TokenCounts
from slipstream_bench.load.generator import Answer, LoadRun, Target
from slipstream_bench.load.prompts import make_prompts
from slipstream_bench.load.watch import ResourceMonitor
from slipstream_bench.measures.load import measure
from slipstream_bench.measures.sweep import Sweep
from slipstream_bench.results.doubts import doubts_of
from slipstream_bench.results.figures import summarize
from slipstream_bench.results.files import read_results
from slipstream_server.launch import front_ends
from tests.bench.support import (
    COMMAND,
    END,
    TOKEN,
    at_once,
    bench,
    call,
    jetstream,
    made_up,
    mock,
    scripted,
    usage,
    workload,
)
from tests.support import live
from tests.support.fake_executor import FakeExecutor, limits


def against(answer, **shape):
    with mock(answer) as url:
        return measure(Target(url=url), workload(**shape))


@pytest.fixture(scope="module")
def server(tiny_folder):
    with live.in_thread(tiny_folder, FakeExecutor(limits(page_count=500))) as started:
        yield started


def test_a_chunk_with_only_the_role_is_not_the_first_token():
    async def answer(body):
        yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
        await asyncio.sleep(0.2)
        yield {"choices": [{"delta": {"content": "a"}, "finish_reason": "length"}]}
        yield usage()

    assert against(answer, api="chat").median_ttft_ms >= 199


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_a_keep_alive_is_neither_a_token_nor_the_first(api):
    alive = b": keep-alive\n\n"
    token = {"choices": [{"delta": {"content": "a"}}]} if api == "chat" else TOKEN
    events = alive, 0.1, alive[:5], 0.01, alive[5:], token, alive, alive, token, END, alive
    result = against(scripted(*events, usage(output=100)), api=api)
    assert result.median_ttft_ms >= 109 and (result.completed, result.total_events) == (1, 3)


def test_ids_are_sent_and_counts_come_from_usage():
    prompts = []

    async def answer(body):
        prompts.append(body["prompt"])
        for event in ({"choices": [{"text": " " * 100}]}, END, usage(1024, 100)):
            yield event

    result = against(answer, input_len=1024)
    assert [type(token) for token in prompts[0]] == [int] * 1024
    assert (result.total_input_tokens, result.total_output_tokens) == (1024, 100)


def test_the_server_sees_exactly_the_concurrency_and_no_prompt_twice():
    prompts, open_now, seen, all_here = [], [0], [], asyncio.Event()

    async def answer(body):
        prompts.append(tuple(body["prompt"]))
        open_now[0] += 1
        seen.append(open_now[0])
        if open_now[0] == 256:
            all_here.set()
        await all_here.wait()
        open_now[0] -= 1
        for event in (TOKEN, END, usage()):
            yield event

    result = against(answer, num_prompts=300, max_concurrency=256)
    assert max(seen) == 256 and result.completed == len(set(prompts)) == 300


@pytest.mark.parametrize(
    ("events", "kind"),
    [
        ([TOKEN, {"error": {"message": "on fire"}}], "error in the stream"),
        ([TOKEN, {"choices": [{"finish_reason": "error"}]}, usage()], "error in the stream"),
        ([TOKEN, usage()], "broken stream"),
        ([TOKEN, END], "no usage"),
        ([TOKEN, {"choices": 3}], "unreadable event"),
    ],
)
def test_a_broken_stream_is_a_failure_and_not_a_short_success(events, kind):
    async def answer(body):
        for event in events:
            yield event

    result = against(answer)
    assert (result.completed, result.total_output_tokens, result.failures) == (0, 0, {kind: 1})


def test_an_event_may_be_long_and_one_beyond_the_readers_limit_is_a_failure(monkeypatch):
    answer = scripted({"choices": [{"text": "a" * 2**21}]}, END, usage())
    assert against(answer).completed == 1
    monkeypatch.setattr(openai_client, "_BUFFER_BYTES", 2**16)
    assert against(answer).failures == {"unreadable event": 1}


@pytest.mark.parametrize("module", [front_ends.MODULE, "slipstream_server.front_ends.process"])
def test_the_front_ends_of_this_and_of_older_commits_are_found(module):
    spin = "import sys, time\ninput()\nwhile time.process_time() < 0.5: pass\nprint(flush=True)"
    words = [sys.executable, "-c", f"{spin}\nsys.stdin.read()", module]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        monitor = ResourceMonitor(os.getpid())
        child.stdin.write(b"\n")
        child.stdout.readline()
        assert monitor.front_end_cpu_seconds > 0.2


def test_an_arrival_is_timed_from_when_it_was_due():
    """All five are due at once and served one by one, so the last waits for the other four."""

    async def answer(body):
        await asyncio.sleep(0.1)
        async for event in at_once(body):
            yield event

    result = against(answer, num_prompts=5, request_rate=1e6, max_concurrency=1)
    assert result.p99_ttft_ms >= 480 and result.mean_ttft_ms >= 290


def test_arrivals_are_poisson():
    due = [
        chat.due for chat in make_prompts(workload(num_prompts=4000, request_rate=50), None).chats
    ]
    waits = np.diff(due)
    assert (waits.mean(), waits.std()) == pytest.approx((0.02, 0.02), rel=0.06)


def test_lognormal_lengths_have_their_means_and_limits_whatever_the_prompts_say():
    load = workload(num_prompts=2000, lengths="lognormal", input_len=110, output_len=305)
    first, second = (make_prompts(each, None).chats for each in (load, load.reseeded(1)))
    lengths = [
        [(len(x.turns[0].content), x.turns[0].output_len) for x in y] for y in (first, second)
    ]
    assert lengths[0] == lengths[1] and first != second
    inputs, outputs = zip(*lengths[0], strict=True)
    assert (np.mean(inputs), np.mean(outputs)) == pytest.approx((110, 305), abs=0.1)
    assert max(outputs) == 1024 and statistics.stdev(np.log(inputs)) == pytest.approx(1, abs=0.05)


def test_each_turn_of_a_chat_sends_the_history_and_its_shared_prefix():
    seen = []

    async def answer(body):
        seen.append(body["messages"])
        yield {
            "choices": [{"delta": {"content": f"answer {len(seen)}"}, "finish_reason": "length"}]
        }
        yield usage()

    against(answer, api="chat", turns=2, num_prompts=2, max_concurrency=1, prefix_len=5)
    assert [x["role"] for x in seen[1]] == ["system", "user", "assistant", "user"]
    assert seen[1][:3] == [*seen[0], {"role": "assistant", "content": "answer 1"}]
    assert seen[2][0] == seen[0][0] and seen[2][1] != seen[0][1]


def test_the_arithmetic():
    answers = [Answer(t, 3 * t, np.full(10, t / 5), TokenCounts(10, 4, 11), 11) for t in (1, 2, 6)]
    served = ServedModel("/home/someone/model", "owner", {})
    failures = [RequestFailed("timeout", "of a.host")]
    run = LoadRun(served=served, chips=4, duration=3, answers=answers, failures=failures)
    result = summarize(run, Target(url=""), workload(goodput={"ttft": 2000, "tpot": 300}), 1.2)
    assert (result.model_id, result.failures) == ("model", {"timeout": 1})
    assert (result.mean_ttft_ms, result.median_ttft_ms, result.median_tpot_ms) == (3000, 2000, 400)
    assert (result.output_throughput, result.total_token_throughput_per_chip) == (11, 21 / 4)
    assert (result.total_cached_tokens, result.p99_itl_ms, result.good_requests) == (12, 1200, 1)
    assert result.cost_per_million_output_tokens == pytest.approx(4 * 1.2 / (11 * 3600) * 1e6)


@pytest.mark.parametrize(
    ("changes", "doubt"),
    [
        ({"generator_cpu_share": 0.95}, "the generator may be the limit"),
        ({"generator_lag_ms": 40}, "the generator may be the limit"),
        ({"wrong_length": 2}, "ignore_eos"),
        ({"total_cached_tokens": 300}, "prefix cache"),
    ],
)
def test_a_doubtful_run_gets_a_warning(changes, doubt):
    assert not doubts_of(made_up()) and doubt in str(doubts_of(made_up(**changes)))


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_our_server_describes_itself_and_the_result_names_nobody(server, tmp_path, protocol):
    url = server.url if protocol == "http" else f"grpc://{server.grpc_address}"
    load = ["--input-len", 20, "--output-len", 5, "--num-prompts", 6, "--price", 1]
    shown = bench("run", "--base-url", url, *load, "--out", tmp_path / "out.json").stdout
    (result,), text = read_results(tmp_path / "out.json"), (tmp_path / "out.json").read_text()
    assert (result.total_input_tokens, result.total_output_tokens) == (120, 30)
    assert (result.total_cached_tokens, result.chips, result.label) == (0, 2, "slipstream")
    assert result.server["page_count"] == 500 and "jax" in result.server["environment"]["packages"]
    assert result.peak_memory_bytes > 10**7 and "Cost of a million" in shown
    for private in ('"/', "127.0.0.1", f'"{socket.gethostname()}"', f'"{getpass.getuser()}"'):
        assert private not in text


def test_failed_requests_fail_the_command(server):
    load = ["--input-len", 20, "--output-len", 50, "--num-prompts", 6]
    assert "6 requests failed" in call("run", "--base-url", server.url, *load, fails=True)


def test_a_jetstream_server_needs_none_of_our_fields():
    with jetstream() as url:
        result = measure(Target(url=url), workload(num_prompts=2))
    assert (result.total_input_tokens, result.total_output_tokens) == (16, 200)


@pytest.mark.slow
def test_the_same_sweep_twice_has_fresh_prompts_and_reports_cached_tokens(server, tmp_path):
    def cached(*flags):
        load = ["--input-len", 20, "--output-len", 2, "--num-prompts", 3, "--concurrency", "1,2"]
        out = tmp_path / "out.json"
        shown = bench("sweep", "--base-url", server.url, *load, "--out", out, *flags).stdout
        assert "Cached tokens" in shown
        return [result.total_cached_tokens for result in read_results(out)]

    assert cached() == cached() == cached("--seed", 1) == [0, 0]
    assert min(cached("--seed", 1)) > 0  # Asked for, and seen.


@pytest.mark.parametrize(("over", "highest"), [("concurrency", 5), ("rate", 5.5)])
def test_a_sweep_narrows_down_the_highest_load_within_the_limits(over, highest):
    def measured(load):
        within = (load.max_concurrency or load.request_rate) < 6
        return made_up(workload=load, completed=10, good_requests=10 if within else 9)

    sweep = Sweep(over=over, loads=[8, 2, 4])
    results = list(sweep.run(workload(goodput={"ttft": 1}), measured))
    assert list(map(sweep.load_of, sweep.bounds(results))) == [highest, 6]
    assert len({result.workload.seed for result in results}) == len(results)


def test_a_sweep_gives_its_verdict_a_plot_and_a_spreadsheet(tmp_path):
    files = ["--plot", tmp_path / "a.png", "--csv", tmp_path / "a.csv"]
    with mock() as url:
        load = ["--rate", "100,200", "--num-prompts", 4, "--goodput", "ttft:1e9"]
        shown = call("sweep", "--base-url", url, *load, *files)
    assert "The highest rate within the limits is 200," in shown
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 1 + 2


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_keeps_what_it_measured(tmp_path, number):
    count, stuck = itertools.count(), threading.Event()

    async def answer(body):
        if next(count) == 3:
            stuck.set()
            await asyncio.sleep(600)
        async for event in at_once(body):
            yield event

    with mock(answer) as url:
        flags = ["--base-url", url, "--max-concurrency", "1", "--out", tmp_path / "out.json"]
        command = ["env", "--default-signal", *COMMAND, "run", *flags]  # Even under nohup.
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert stuck.wait(120)
            process.send_signal(number)
            assert b"partial" in process.communicate()[0] and process.returncode == 130
    (result,) = read_results(tmp_path / "out.json")
    assert (result.partial, result.completed, result.failed) == (True, 3, 0)


def test_no_server_is_one_clear_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        failed = bench("run", "--base-url", f"127.0.0.1:{unused.getsockname()[1]}", status=1)
    (line,) = failed.stderr.splitlines()
    assert "cannot read http://127.0.0.1" in line


def test_a_closed_pipe_does_not_lose_the_result(tmp_path):
    with mock() as url:
        command = [*COMMAND, "run", "--base-url", url, "--out", tmp_path / "out.json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            process.stdout.close()
    assert read_results(tmp_path / "out.json")[0].completed == 32


def test_top_k_and_the_penalty_are_sent_only_if_they_are_given():
    bodies = []

    def answer(body):
        bodies.append(body)
        return at_once(body)

    with mock(answer) as url:
        flags = ["--base-url", url, "--num-prompts", 1, "--temperature", 0.5]
        call("run", *flags)
        call("run", *flags, "--top-k", 20, "--repetition-penalty", 1.05)
    sent = [(body.get("top_k"), body.get("repetition_penalty")) for body in (bodies[0], bodies[-1])]
    assert sent == [(None, None), (20, 1.05)]
