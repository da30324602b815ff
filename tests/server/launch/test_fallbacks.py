"""Replicas that cannot open their chips, and what a server tells of its fallbacks."""

import functools
import json
import sys

import psutil
import pytest

from slipstream_engine.checkpoints.identity import ModelIdentity
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_engine.platform.progress import Stage
from slipstream_protos import jetstream_pb2 as pb
from slipstream_server.config.options import ServerOptions
from slipstream_server.launch.fallbacks import start_replicas
from slipstream_server.offline.opening import Restarts, open_processes, open_service, prepare_model
from slipstream_server.processes.supervisor import Supervisor
from tests.support import interpreted_tpu, live, starts
from tests.support.driver import request, run
from tests.support.live import wait_until


def pair(stage, how, *, falls_back=True):
    """The first would wait for ever, and the second fails."""
    earlier = [x.pid for x in psutil.Process().children()]
    way_down = {"fallback": starts.assignment(starts.alone, earlier)} if falls_back else {}
    return [
        starts.assignment(starts.wait_for_another, **way_down),
        starts.assignment(starts.fail, stage, how, remedy="Try one replica", **way_down),
    ]


def start(assignments):
    with Supervisor(ServerOptions()) as supervisor:
        return start_replicas(supervisor, assignments, ModelIdentity())


def described(server):
    return json.loads(server.fetch("/v1/models")[1])["data"][0]["slipstream"]


@pytest.mark.parametrize(("how", "cause"), [("crash", "was killed"), ("hang", "hung")])
def test_one_replica_takes_over_once_the_others_have_gone(how, cause, caplog, monkeypatch):
    if how == "hang":
        monkeypatch.setattr(ServerOptions, "opening_timeout", 0.2)
    (engine,) = start(pair(starts.OPENING, how))
    (warning,) = caplog.messages
    assert f"while opening the TPU, replica 1 {cause}" in warning
    assert engine.info.fallbacks == {"layout": warning}


def test_the_offline_service_falls_back_too(caplog):
    options = ServerOptions()
    model = prepare_model("llama-3-8b", SourceOptions(), EngineOptions(), options)
    replicas = open_processes(model, pair(starts.OPENING, "error"), options, Restarts(0))
    with open_service(model, options, replicas) as found:
        assert found.replica_count == 1 and "No such device" in found.info.fallbacks["layout"]
    assert caplog.text.count("Falling back to one replica") == 1


def test_a_failure_in_another_stage_is_no_reason_to_fall_back():
    with pytest.raises(SetupError, match=r"^while loading weights, replica 1 failed: .*device$"):
        start(pair(Stage("loading weights"), "error"))


def test_a_forced_layout_ends_with_what_to_try():
    with pytest.raises(SetupError, match=r"opening the TPU, .*No such device\. Try one replica$"):
        start(pair(starts.OPENING, "error", falls_back=False))


THREE_REPLICAS = """
import pathlib, sys
from slipstream_server.launch import server
from slipstream_server.telemetry import logs
from slipstream_server.config import options
from tests.support import starts
logs.start_logging("text")
replicas = [starts.assignment(starts.described_in, pathlib.Path(x)) for x in sys.argv[1:]]
server.serve("llama-3-8b", options.ServerOptions(port=0, grpc_port=0), lambda _: replicas)
"""


@pytest.mark.slow
def test_the_log_the_metrics_and_the_description_cover_every_replica_as_it_is_now(tmp_path):
    cause = "it fails at /home/ann/x.py:3 (see '/home/ann lee/y' and gs://ann/z)."
    fell = {"kernels": "xla", "fallbacks": {"kernels": cause}, "program_faults": ["a copy"]}
    files = [tmp_path / name for name in "abc"]
    for file, changes in zip(files, ({"kernels": "pallas"}, fell, fell), strict=True):
        file.write_text(json.dumps(changes))

    def metric(kind):
        return [server.metric("fallback", replica=x, kind=kind) for x in "012"]

    words = [sys.executable, "-c", THREE_REPLICAS, *map(str, files)]
    with live.started(words, {"PYTHONPATH": live.ROOT}) as server:
        assert server.log().count(cause) == server.log().count("a copy") == 1
        assert metric("kernels") == server.by_replica("program_faults", 3) == [0, 1, 1]
        assert metric("layout") == [0, 0, 0]
        facts = described(server)
        assert (facts["kernels"], facts["program_faults"]) == ("pallas and xla", ["a copy"])
        assert facts["fallbacks"] == {"kernels": "it fails at PATH (see PATH and PATH)."}

        for file in files:
            file.write_text(json.dumps({"kernels": "pallas"}))
        files[0].write_text(json.dumps({"kernels": "pallas", "fallbacks": {"cache_size": "less"}}))
        for replica in live.children(server, "replica"):
            replica.kill()
        wait_until(lambda: server.metric("replica_restarts_total") == 3)
        assert (metric("kernels"), metric("cache_size")) == ([0, 0, 0], [1, 0, 0])
        facts = described(server)
        assert (facts["kernels"], facts["fallbacks"]) == ("pallas", {"cache_size": "less"})
        by_grpc = json.loads(server.stub.Describe(pb.DescribeRequest()).model_json)
        assert by_grpc["slipstream"] == facts


SMALL = ["--dtype", "float32", "--skip-tokenizer-init", "--port", 0]
SMALL += ["--max-num-batched-tokens", 16, "--max-num-seqs", 4]


def assert_answers_as(executor, server):
    prompt = list(range(1, 40))
    (wanted,), _ = run(executor, [request(prompt, 12)])
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    text = server.post("/v1/completions", **body)[1]["choices"][0]["text"]
    assert list(map(int, text.split())) == wanted.tokens


SECOND_CHIP_IS_SHUT = """
import os
from slipstream_engine.platform import devices
from slipstream_engine import errors
def shut(*_):
    raise errors.SetupError("cannot open the TPU: open(/dev/vfio/1): No such device")
if os.environ.get("TPU_VISIBLE_CHIPS") == "1":
    devices.open_devices = shut
"""


@pytest.mark.slow
def test_a_replica_that_cannot_open_its_chip_ends_in_right_answers_or_an_error(
    tiny_folder, tiny_executor, tmp_path
):
    env = interpreted_tpu.environment(tmp_path / "site", 2, SECOND_CHIP_IS_SHUT)
    flags = [tiny_folder, "--tpu-kernels", "xla", *SMALL]
    with live.as_process(*flags, env=env) as server:
        assert_answers_as(tiny_executor(), server)
        (warning,) = [x for x in server.log().splitlines() if "No such device" in x]
        assert "Falling back to one replica" in warning and "Traceback" not in server.log()
        facts = described(server)
        assert (facts["replicas"], facts["chips"], [*facts["fallbacks"]]) == (1, 2, ["layout"])
        assert "/dev" not in facts["fallbacks"]["layout"]
        assert server.metric("fallback") == server.metric("fallback", kind="layout") == 1
    forced = live.command("serve", *flags, "--grpc-port", 0, "--data-parallel-size", 2, **env)
    last = forced.stderr.splitlines()[-1]
    assert forced.returncode == 1 and "No such device" in last and "leave out" in last


@pytest.mark.parametrize("stage", [starts.CHECKING, starts.COMPILING])
def test_a_kernel_that_crashes_one_replica_gives_way_in_all(caplog, tmp_path, stage):
    (file := tmp_path / "info").write_text(json.dumps({"kernels": "xla"}))
    with_xla = {"open_with_xla": functools.partial(starts.described_in, file)}
    crashing = starts.assignment(starts.fail, stage, "crash", **with_xla)
    engines = start([starts.assignment(starts.wait_for_another, **with_xla), crashing])
    (warning,) = caplog.messages
    assert f"while {stage.name}, replica 1 was killed" in warning
    assert [(x.info.kernels, x.info.fallbacks) for x in engines] == [
        ("xla", {"kernels": warning})
    ] * 2


def test_an_error_that_a_replica_explains_is_not_blamed_on_the_kernel():
    failing = starts.assignment(starts.fail, starts.COMPILING, "error", open_with_xla=print)
    with pytest.raises(SetupError, match="No such device"):
        start([failing])


def test_replicas_that_fail_with_both_attentions_become_one(tmp_path):
    (file := tmp_path / "info").write_text("{}")
    working, failing = (
        functools.partial(starts.described_in, file),
        functools.partial(starts.fail, starts.CHECKING, "error"),
    )
    one = starts.assignment(working, open_with_xla=working)
    (engine,) = start([starts.assignment(failing, open_with_xla=failing, fallback=one)] * 2)
    assert [*engine.info.fallbacks] == ["kernels", "layout"]


MOSAIC_ABORTS = """
import os
from slipstream_engine.kernels.tpu import attention
attention.attend = lambda *_: os._exit(134)
"""


@pytest.mark.slow
def test_a_kernel_that_ends_its_process_ends_in_right_answers_or_an_error(
    tiny_folder, tiny_executor, tmp_path
):
    env = interpreted_tpu.environment(tmp_path / "site", 1, MOSAIC_ABORTS)
    flags = [tiny_folder, *SMALL]
    with live.as_process(*flags, env=env) as server:
        assert_answers_as(tiny_executor(), server)
        assert server.log().count("status 134") == 1 and described(server)["kernels"] == "xla"
        assert server.metric("fallback") == server.metric("fallback", kind="kernels") == 1
    forced = live.command("serve", *flags, "--grpc-port", 0, "--tpu-kernels", "pallas", **env)
    assert forced.returncode == 1 and "while checking the pallas kernels" in forced.stderr
