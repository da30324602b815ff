"""Real replica processes, under the real command."""

import errno
import functools
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from slipstream_bench.targets.mock_executor import MockExecutor
from slipstream_engine.checkpoints.identity import ModelIdentity
from slipstream_engine.errors import SetupError
from slipstream_engine.platform import host
from slipstream_server.config.options import ServerOptions
from slipstream_server.launch.replicas import Assignment, replica_specs
from slipstream_server.processes.supervisor import Supervisor
from slipstream_server.service.input_processor import _seed_for
from tests.support import live
from tests.support.driver import request, run
from tests.support.live import are_gone, wait_until


def mock_server(replicas):
    return live.mock_server(replicas, 0.02)


def start(*assignments):
    with Supervisor(ServerOptions()) as supervisor:
        specs = replica_specs(supervisor, assignments, ModelIdentity(), {})
        supervisor.await_ready(list(map(supervisor.add, specs)))


def stream(server, max_tokens):
    return server.openai.completions.create(
        model="", prompt=[1], max_tokens=max_tokens, stream=True
    )


@pytest.mark.slow
def test_two_cpu_replicas_give_the_tokens_of_one_and_compute_each_prompt_once(
    tiny_folder, tiny_executor
):
    # Their lengths are powers of two, so a sum shows exactly which prompts are in it.
    prompts = [[n + 1] * 2**n for n in range(8)]
    sampling = {"temperature": 0.9, "seed": 5, "logprobs": 0}
    requests = [request(x, 40, **sampling | {"seed": _seed_for(x, 5, None)}) for x in prompts]
    one, _ = run(tiny_executor(), requests)
    flags = ["--dtype", "float32", "--max-num-batched-tokens", "4", "--data-parallel-size", "2"]
    flags += ["--skip-tokenizer-init"]  # An answer's text is then its ids.
    with live.as_process(tiny_folder, *flags) as server, ThreadPoolExecutor(8) as pool:

        def ask(prompt):
            body = {"prompt": prompt, "max_tokens": 40, "ignore_eos": True}
            _, reply = server.post("/v1/completions", **body, **sampling)
            return list(map(int, reply["choices"][0]["text"].split()))

        assert list(pool.map(ask, prompts)) == [answer.tokens for answer in one]
        first, second = map(int, server.by_replica("prefill_tokens_total", 2))
        assert first and second and first & second == 0 and first | second == 2**8 - 1
        workers = live.children(server, "replica")
        left, right = (set(worker.cpu_affinity()) for worker in workers)
        assert left.isdisjoint(right) or len(host.physical_cores()) < 2


@pytest.mark.slow
def test_the_compile_cache_can_be_turned_off(tiny_folder, tmp_path):
    flags = ["--max-num-batched-tokens", 1, "--cpu-kernels", "reference", "--no-compile-cache"]
    with live.as_process(tiny_folder, *flags, env={"XDG_CACHE_HOME": str(tmp_path)}) as server:
        assert server.post("/v1/completions", prompt="a")[0] == 200
    assert not list(tmp_path.glob("slipstream/*/xla/*"))


@pytest.mark.slow
def test_no_worker_outlives_a_killed_supervisor_even_if_it_is_stuck():
    with mock_server(3) as server:
        workers = psutil.Process(server.process.pid).children()
        assert len(workers) == 4  # With the front end.
        workers[0].suspend()  # So it cannot notice that its socket has closed.
        server.process.kill()
        wait_until(lambda: are_gone(workers))


def test_on_sigterm_to_every_process_old_work_finishes_and_new_work_gets_503():
    with mock_server(2) as server:
        streams = [stream(server, 100) for _ in range(2)]
        assert all(server.by_replica("outstanding_tokens", 2))
        workers = psutil.Process(server.process.pid).children()
        for process in (server.process, *workers):
            process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.fetch("/health")[0] == 503)
        assert server.post("/v1/completions", prompt=[1])[0] == 503
        assert [list(each)[-1].choices[0].finish_reason for each in streams] == ["length"] * 2
        assert server.process.wait(30) == 0 and are_gone(workers)
        assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (
            functools.partial(host.choose_platform, "tpu"),
            "replica 1 failed: --device tpu: .* no TPU",
        ),
        (functools.partial(os._exit, 3), "while starting, replica 1 ended with status 3"),
        (functools.partial(signal.raise_signal, signal.SIGKILL), "want of memory"),
    ],
)
def test_a_replica_that_cannot_start_ends_the_others_at_once(fault, cause):
    slow = Assignment(open_executor=functools.partial(time.sleep, 600))
    before = set(psutil.Process().children())
    with pytest.raises(SetupError, match=cause):
        start(slow, Assignment(open_executor=fault))
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
def test_a_process_that_cannot_be_made_is_named_or_tried_again(monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    one = Assignment(open_executor=functools.partial(MockExecutor, 0, 4))
    with Supervisor(ServerOptions()) as supervisor:
        (spec,) = replica_specs(supervisor, [one], ModelIdentity(), {})
        supervisor.await_ready([child := supervisor.add(spec)])
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "Popen", refuse)
            with pytest.raises(SetupError, match="replica 0 cannot start: Resource temporarily"):
                supervisor.add(spec)
            child.process.kill()
            wait_until(lambda: supervisor.poll() or "Replica 0 cannot start" in caplog.text)
        wait_until(lambda: supervisor.poll() or (child.channel and child.ready_at))


def test_a_worker_gets_its_environment():
    script = "import os; os._exit(int(os.environ['TPU_VISIBLE_CHIPS']))"
    one = Assignment(
        open_executor=functools.partial(exec, script), environment={"TPU_VISIBLE_CHIPS": "7"}
    )
    with pytest.raises(SetupError, match="status 7"):
        start(one)
