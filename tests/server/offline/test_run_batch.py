"""`slipstream run-batch`, mostly over an executor that repeats the last token."""

import contextlib
import gzip
import json
import shutil
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import psutil
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from slipstream_engine.errors import SetupError
from slipstream_server.cli.run_batch import run_batch
from slipstream_server.offline.run_batch.input_file import InputFile
from slipstream_server.offline.run_batch.output_file import OutputFile, Reply
from tests.reference import EMBEDDINGS, TEXTS
from tests.support import embedders, live

JOB, OTHER_JOB = "0" * 16, "1" * 16
COMMAND = """
import functools, sys
from slipstream_server.cli.main import main
from slipstream_server.launch.replicas import Assignment
from slipstream_server.offline.run_batch import job
from tests.support.fake_executor import FakeExecutor, limits

build = functools.partial(FakeExecutor, limits(max_model_len=512, page_count=512))
code = f"build(lambda context: context[-1], {sys.argv.pop(1)})"
replica = Assignment(open_executor=functools.partial(eval, code, {"build": build}))
job.assign_replicas = lambda *_, options: [replica]
main()
"""


def request(name, url="/v1/completions", **body):
    body = body or {"prompt": "a", "max_tokens": 1}
    return json.dumps({"custom_id": str(name), "method": "POST", "url": url, "body": body})


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), errors="surrogateescape")
    return path


def replies(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def lines_of(path, longest=1000):
    with InputFile(str(path), longest) as given:
        return given.check(), list(given.lines())


def fill(source, out, job=JOB):
    """Answers what is left of a batch, with no model, and returns the positions that were."""
    with InputFile(str(source), 1000) as given, OutputFile(str(out)) as output:
        lines = list(output.skip_answered(given.lines()))
        output.begin(job)
        for line in reversed(lines):
            output.add(line, Reply(200, b"{}"))
    return [line.position for line in lines]


@pytest.fixture
def three(tmp_path):
    return write(tmp_path / "in", map(request, "abc"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(
    "form", ["\ufeff{}\r\n{}\r\n{}\r\n", "\n{}\n \t\n\r\n{}\n{}", "{}\r\ufeff{}\r {} \r\r"]
)
def test_a_file_from_another_system_reads_as_a_clean_one(form, three, tmp_path):
    (other := tmp_path / "other").write_bytes(form.format(*map(request, "abc")).encode())
    count, lines = lines_of(other)
    assert count == 3
    assert [x._replace(number=x.position + 1) for x in lines] == lines_of(three)[1]


@pytest.mark.parametrize(
    ("text", "custom_id", "cause"),
    [
        (request("b")[:-1], None, "one whole JSON object"),
        ("[]", None, "Expected `object`"),
        ('{"custom_id": "b"}', "b", "missing required field `method`"),
        (request("b").replace('"b"', "7"), 7, "$.custom_id"),
        (request("b").replace("POST", "GET"), "b", "'GET'"),
        (request("b").replace('"url"', '"n": 2, "url"'), "b", "unknown field `n`"),
        (request("b", prompt="a", stream=True), "b", "cannot be streamed"),
        (request("b", "/v1/embeddings?api-version=1"), "b", "a route's path alone"),
        (request("b", "http://localhost/v1/completions"), "b", "a route's path alone"),
        (request("a"), "a", "also that of line 1"),
        (request("b").replace('"a"', '"\udce9"'), "b", "not UTF-8"),
        (request("b", prompt="a", temperature=float("nan")), "b", "one whole JSON object"),
        (request("b", prompt="a" * 30_000), None, "--max-request-bytes"),
        ('{"body":' + "[" * 9000, None, "one whole JSON object"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_line_spoils_only_itself(text, custom_id, cause, tmp_path):
    path = write(tmp_path / "in", [request("a"), text, request("c")])
    count, (first, bad, last) = lines_of(path, 10_000)
    assert (count, first.request.custom_id, last.request.custom_id) == (3, "a", "c")
    assert (bad.number, bad.custom_id, last.number) == (2, custom_id, 3) and cause in bad.request


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "no requests$"),
        (f"{request('a')}\r\n".encode("utf-16"), "Line 1: it is not UTF-8"),
        (gzip.compress(request("a").encode(), mtime=0), "uncompressed"),
        (json.dumps([json.loads(request("a"))], indent=1).encode(), "got `array`"),
        (b'\n{"prompt": "a"}\n', "Line 2: .*a line is"),
    ],
    ids=["blank", "utf-16", "gzip", "array", "bodies"],
)
def test_a_file_in_another_format_is_refused_whole(content, cause, tmp_path):
    (path := tmp_path / "in").write_bytes(content)
    with pytest.raises(SetupError, match=cause):
        lines_of(path)


def test_bad_lines_may_come_before_the_first_request(tmp_path):
    count, lines = lines_of(write(tmp_path / "in", ["[", "x", request("a")]))
    assert count == 3 and [x.custom_id for x in lines] == [None, None, "a"]


def test_a_run_goes_on_from_wherever_the_file_was_cut(three, out):
    assert fill(three, out) == [0, 1, 2]
    whole = out.read_bytes()
    assert [x["custom_id"] for x in replies(out)] == list("abc")
    one = len(whole) // 3
    for size in (0, 5, 25, one - 1, one, one + 1, one + 40, len(whole) - 1, len(whole)):
        out.write_bytes(whole[:size] + b"\0" * (size % 2) * (size < len(whole)))
        assert fill(three, out) == [0, 1, 2][size // one :]
        assert out.read_bytes() == whole
    assert fill(write(three, map(request, "abcd")), out) == [3]


@pytest.mark.parametrize(
    ("names", "job", "change", "cause"),
    [
        ("abc", OTHER_JOB, bytes, "another model"),
        ("axc", JOB, bytes, "differs at line 2"),
        ("bac", JOB, bytes, "differs at line 1"),
        ("ab", JOB, bytes, "more lines than the input"),
        ("abc", JOB, lambda _: b"my notes", "is not the output"),
        ("abcd", JOB, lambda x: x + b"my notes\n", "line 4 that this job did not write"),
        ("abcd", JOB, lambda x: x + b"my notes", "ends in a line"),
        ("abc", OTHER_JOB, lambda x: x[:60], "ends in a line"),
    ],
)
def test_what_is_not_this_jobs_is_left_alone(names, job, change, cause, three, out):
    fill(three, out)
    out.write_bytes(before := change(out.read_bytes()))
    with pytest.raises(SetupError, match=f"{cause}.*--overwrite"):
        fill(write(three, map(request, names)), out, job)
    assert out.read_bytes() == before


def test_the_command_takes_vllms_spellings_and_a_servers_config(tmp_path):
    words = ["-i", "a", "--output_file=b", "--model", "m", "-tp", "2", "--enforce-eager"]
    flags = run_batch.make_context("run-batch", words).params
    assert (flags["input_file"], flags["output_file"], flags["model"]) == ("a", "b", "m")
    assert flags["tensor_parallel_size"] == 2 and not flags["enable_log_requests"]
    (path := tmp_path / "a.yaml").write_text("port: 1\napi-key: SECRET\nmax-num-seqs: 3")
    context = run_batch.make_context("run-batch", [*words[:-1], "--config", str(path)])
    assert context.params == flags | {"max_num_seqs": 3}
    assert context.meta["slipstream.notices"] == [
        f"{key} in {path} has no effect: only `serve` uses it" for key in ("port", "api-key")
    ]


def test_two_runs_cannot_share_an_output(three, out):
    with OutputFile(str(out)), pytest.raises(SetupError, match="another run is writing"):
        fill(three, out)


def test_a_full_disk_is_named(three):
    with pytest.raises(SetupError, match="cannot write to /dev/full: No space"):
        fill(three, "/dev/full")


@pytest.mark.slow
def test_replies_that_wait_for_a_slow_first_line_take_no_memory(tmp_path, out):
    source, count = write(tmp_path / "in", map(request, range(20_000))), 20_000
    reply, process = Reply(200, b'"%b"' % (b"x" * 4000)), psutil.Process()
    before = process.memory_info().rss
    tracemalloc.start()
    with InputFile(str(source), 1000) as given, OutputFile(str(out)) as output:
        output.begin(JOB)
        first = next(lines := given.lines())
        for line in lines:
            output.add(line, reply)
        grown = process.memory_info().rss - before
        output.add(first, reply)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000 and grown < 20e6 < out.stat().st_size / 4
    assert [x["custom_id"] for x in replies(out)] == list(map(str, range(count)))


@pytest.fixture
def begin(tiny_folder, out):
    with contextlib.ExitStack() as stack:

        def begin(source, *flags, step_seconds=0, model=tiny_folder):
            words = [step_seconds, "run-batch", "-i", source, "-o", out, "--model", model, *flags]
            command = [sys.executable, "-c", COMMAND, *map(str, words)]
            return stack.enter_context(live.running(command, {"PYTHONPATH": live.ROOT}))

        yield begin


def ends(process, status=0):
    assert process.wait(120) == status, process.log()
    assert "Traceback" not in process.log()
    return process.log()


@pytest.mark.slow
def test_each_route_answers_in_openais_shape_beside_bad_lines(begin, tmp_path, out):
    messages = [{"role": "user", "content": "Hi"}]
    lines = [
        request("long", prompt="a", max_tokens=200),
        "{",
        request("chat", "/v1/chat/completions", messages=messages, max_tokens=2, n=40),
        request("range", prompt="a", temperature=-1),
        request("response", "/v1/responses/", input="Hi", max_output_tokens=16),
        request("model", prompt="a", model="other"),
        request("route", "/v1/nothing"),
        request("surrogate", prompt="\ud83d b", max_tokens=2),
    ]
    assert "8 lines, 4 with an error" in ends(begin(write(tmp_path / "in", lines)))
    found = {x["custom_id"]: x for x in replies(out)}
    assert list(found) == ["long", None, "chat", "range", "response", "model", "route", "surrogate"]
    statuses = [x["response"]["status_code"] for x in found.values()]
    assert statuses == [200, 400, 200, 400, 200, 404, 404, 200]
    assert [x["error"] is None for x in found.values()] == [x == 200 for x in statuses]
    body = {name: x["response"]["body"] for name, x in found.items()}
    assert Completion.model_validate(body["long"]).choices[0].text == "a" * 200
    assert len(ChatCompletion.model_validate(body["chat"]).choices) == 40
    assert Response.model_validate(body["response"]).usage.output_tokens == 16
    assert found["range"]["error"]["message"].startswith("line 4: temperature")
    assert found["model"]["error"]["code"] == "model_not_found"


@pytest.mark.slow
def test_a_run_survives_a_kill_an_interrupt_and_a_lost_replica(begin, tmp_path, out):
    asked = [(chr(97 + at % 26), 1 + at * 7 % 20) for at in range(400)]
    lines = (request(at, prompt=x, max_tokens=count) for at, (x, count) in enumerate(asked))
    source = write(tmp_path / "in", lines)
    out.touch()

    def started():
        size, process = out.stat().st_size, begin(source, step_seconds=0.01)
        live.wait_until(lambda: out.stat().st_size > size + 3000, 120)
        return process

    for number, status in ((signal.SIGKILL, -9), (signal.SIGTERM, 130), (signal.SIGINT, 130)):
        (process := started()).send_signal(number)
        assert " 503 in " not in ends(process, status)
    kept = out.read_bytes().rpartition(b"\n")[0]
    assert kept.count(b"\n") < 300
    process = started()
    for child in psutil.Process(process.pid).children():
        child.kill()
    assert "Resuming after" in ends(process)
    assert out.read_bytes().startswith(kept)
    assert [
        (x["custom_id"], x["response"]["body"]["choices"][0]["text"]) for x in replies(out)
    ] == [(str(at), x * count) for at, (x, count) in enumerate(asked)]


@pytest.mark.slow
def test_only_a_change_that_alters_answers_stops_a_resume(begin, three, out, tiny_folder, tmp_path):
    ends(begin(three))
    whole, moved = out.read_bytes(), shutil.copytree(tiny_folder, tmp_path / "moved")
    ends(begin(three, "--max-num-seqs", 2, "--max-model-len", 512, model=moved))
    assert "other settings" in ends(begin(three, "-q", "int8"), 1)
    assert "is the input" in ends(begin(out, "--overwrite"), 1)
    assert "no folder" in ends(begin(three, "--overwrite", model="./nowhere"), 1)
    assert "has no requests" in ends(begin(write(tmp_path / "blank", [""])), 1)
    assert out.read_bytes() == whole
    write(three, [request("a", prompt="a", max_tokens=1, model="theirs")])
    assert "no line was answered" in ends(begin(three, "--overwrite"), 1)
    assert [x["error"]["code"] for x in replies(out)] == ["model_not_found"]
    assert "other settings" in ends(begin(three, "--served-model-name", "theirs"), 1)


@pytest.mark.slow
def test_a_real_model_answers_a_pipe_and_other_weights_cannot_resume(
    tiny_folder, three, out, tmp_path
):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    words = [sys.executable, "-m", "slipstream_server", "run-batch", model, "-i", "-"]
    words += ["-o", out, "--max-num-batched-tokens", "2"]

    def run(*more):
        given = three.read_text()
        return subprocess.run([*words, *more], input=given, capture_output=True, text=True)

    assert run().returncode == 0
    assert [x["response"]["body"]["usage"]["completion_tokens"] for x in replies(out)] == [1] * 3
    # A small cache shortens the context, though no flag names it.
    assert "other settings" in run("--kv-cache-memory-bytes", "24K").stderr
    assert json.loads(run("-o", "-").stdout.splitlines()[2])["custom_id"] == "c"
    weights = next(model.glob("*.safetensors"))
    content = bytearray(weights.read_bytes())
    content[-4] ^= 1
    weights.write_bytes(content)
    assert "another model" in run().stderr


@pytest.mark.slow
def test_embeddings_are_those_of_sentence_transformers(tmp_path, out):
    lines = [request(at, "/v1/embeddings", input=text) for at, text in enumerate(TEXTS)]
    words = [sys.executable, "-m", "slipstream_server", "run-batch", EMBEDDINGS, "-o", out]
    words += ["-i", write(tmp_path / "in", [request("completion"), *lines])]
    subprocess.run([*words, "--dtype", "float", "--max-num-batched-tokens", "2"], check=True)
    refused, *answered = replies(out)
    assert "cannot generate" in refused["error"]["message"]
    found = [x["response"]["body"]["data"][0]["embedding"] for x in answered]
    np.testing.assert_allclose(found, embedders.VECTORS["saved"], atol=1e-4)
