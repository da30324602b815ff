"""The load generator, against mocks whose behaviour is known and against our own server."""

import asyncio
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as MockServer

from slipstream_bench.client import Answer
from slipstream_bench.load import Run, run_load
from slipstream_bench.report import markdown_table
from slipstream_bench.results import read_result, summarize
from slipstream_bench.workload import Workload
from slipstream_engine.errors import SetupError
from tests.support import live
from tests.support.fake_executor import FakeExecutor, limits

ROOT = Path(__file__).parents[2]
TOKEN = {"choices": [{"text": " "}]}
END = {"choices": [{"text": "", "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 8, "completion_tokens": 100}}


def workload(**changes):
    shape = {"input_len": 8, "output_len": 100, "num_prompts": 1, "max_concurrency": 1}
    return Workload(**shape | changes, temperature=0, seed=1)


def against_mock(answer, **shape):
    """`answer` is an async generator of events, for every request but the trial one."""

    async def models(request):
        return web.json_response({"data": [{"id": "mock"}]})

    async def trial():
        for event in (TOKEN, END, USAGE):
            yield event

    async def completions(request):
        body = await request.json()
        response = web.StreamResponse()
        await response.prepare(request)
        async for event in answer(body) if body["max_tokens"] == 100 else trial():
            await response.write(f": ping\r\ndata:{json.dumps(event)}\r\n\r\n".encode())
        return response

    async def main():
        app = web.Application()
        app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", completions)])
        async with MockServer(app, host="127.0.0.1") as server:
            return await run_load(str(server.make_url("/v1/")), None, workload(**shape), timeout=60)

    return asyncio.run(main())


def bench(*arguments):
    command = [sys.executable, "-m", "slipstream_bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_an_opening_chunk_is_no_token_and_counts_come_from_usage():
    async def answer(body):
        yield {"choices": [{"text": ""}]}
        await asyncio.sleep(0.2)
        for event in (TOKEN, END, USAGE):
            yield event

    (found,) = against_mock(answer).answers
    assert found.first_token >= 0.19 and found.output_tokens == 100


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
        for event in (TOKEN, END, USAGE):
            yield event

    run = against_mock(answer, num_prompts=300, max_concurrency=256)
    assert max(seen) == 256 and len(run.answers) == len(set(prompts)) == 300
    assert {len(prompt) for prompt in prompts} == {8}


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([TOKEN, {"error": {"message": "on fire"}}], "on fire"),
        ([TOKEN, USAGE], "broke off"),
        ([TOKEN, END], "no usage"),
    ],
)
def test_a_broken_stream_is_a_failure_and_not_a_short_success(events, cause):
    async def answer(body):
        for event in events:
            yield event

    run = against_mock(answer)
    assert run.answers == [] and cause in run.failures[0]


def test_the_arithmetic():
    counts = {"prompt_tokens": 10, "cached_tokens": 4, "output_tokens": 11}
    answers = [Answer(first_token=t, last_token=3 * t, **counts) for t in (1, 2, 6)]
    model = {"id": "/home/someone/model", "slipstream": {"chips": 4}}
    run = Run(model=model, duration=3, answers=answers, failures=["x"])
    result = summarize(run, workload(), label="a|b", chips=None)
    assert (result.mean_ttft_ms, result.total_cached_tokens) == (3000, 12)
    assert markdown_table([result]).splitlines()[2] == (
        "| model | 1, 1, 8/100 | a\\|b | 1 (1 requests failed) "
        "| 11.0 (11.0-11.0) | 2.8 | 21.0 (21.0-21.0) | 2,000 | 400 |"
    )


def test_the_command_against_our_server_sends_fresh_prompts_each_time(tiny_folder, tmp_path):
    out = tmp_path / "result.json"
    with live.in_thread(tiny_folder, FakeExecutor(limits(page_count=500))) as server:
        load = ["run", "--base-url", server.url, "--input-len", 20, "--num-prompts", 6]
        for _ in range(2):
            done = bench(*load, "--output-len", 5, "--out", out)
            assert done.returncode == 0 and "per chip" in done.stdout, done.stderr
        too_long = bench(*load, "--output-len", 50)
    result = read_result(out)
    assert (result.total_input_tokens, result.total_output_tokens) == (120, 30)
    assert (result.total_cached_tokens, result.chips, result.label) == (0, 2, "slipstream")
    assert too_long.returncode == 1 and "6 requests failed" in too_long.stderr


def test_no_server_is_one_clear_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        failed = bench("run", "--base-url", f"127.0.0.1:{unused.getsockname()[1]}")
    (line,) = failed.stderr.splitlines()
    assert failed.returncode == 1 and "cannot read http://127.0.0.1" in line


def test_results_of_each_format_version_open(tmp_path):
    sample = ROOT / "tests/samples/result-v1.json"
    assert read_result(sample).total_output_tokens == 384
    (tmp_path / "new.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(SetupError, match="format_version 99"):
        read_result(tmp_path / "new.json")


def test_the_summary_shows_the_stored_results():
    results = [read_result(path) for path in (ROOT / "benchmarks/results").glob("*.json")]
    assert results and markdown_table(results) in (ROOT / "summary.md").read_text()
