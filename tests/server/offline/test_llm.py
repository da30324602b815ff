"""The Python class. Its replicas are real processes, over a fake executor in all but one test."""

import asyncio
import concurrent.futures
import functools
import json
import math
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from slipstream_server import LLM, Usage
from slipstream_server.config.caps import DEFAULT_CAPS
from slipstream_server.launch.replicas import Assignment
from slipstream_server.offline import llm as llm_module
from tests.support import live
from tests.support.fake_executor import FakeExecutor, limits
from tests.support.tiny_model import BOS, EOS

ROOT = live.ROOT
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALLS = '<think>Hm</think>So<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}<tool_call>{% endif %}{# <think></think> #}{{ extra }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}[assistant]"
)
# Run in the replica. After "!" it says CALLS, and otherwise repeats the last token.
NEXT_TOKEN = f"""lambda context: (
    [*{CALLS.encode()}, {EOS}, {EOS}][context[::-1].index(33) - len("[assistant]")]
    if 33 in context else context[-1]
)"""


def fake(step_seconds=0):
    shape = limits(max_model_len=4096, page_count=1024, max_step_tokens=256)
    code = f"build(({NEXT_TOKEN}), {step_seconds})"
    return functools.partial(eval, code, {"build": functools.partial(FakeExecutor, shape)})


def open_over(folder, open_executor, **options):
    one = Assignment(open_executor=open_executor, environment={"PYTHONPATH": ROOT})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm_module, "assign_replicas", lambda *_: [one])
        return LLM(folder, **options)


def replicas():
    return set(psutil.Process().children())


def service_of(llm):
    return llm._background._service


def interrupt_once(condition):
    def watch():
        live.wait_until(condition)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with open_over(tiny_folder, fake(), chat_template=TEMPLATE) as llm:
        yield llm


@pytest.mark.slow
def test_it_agrees_with_the_server_on_a_real_model(tiny_folder, tiny_executor):
    small = {"device": "cpu", "dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 8}
    settings = {"max_tokens": 6, "seed": 3, "n": 2}
    with LLM(tiny_folder, **small, kv_cache_memory_bytes="4M") as llm:
        ours = llm.generate(["Hello", "Why"], logprobs=1, **settings) + llm.chat(HI, **settings)
        unseeded = llm.generate(["Same"] * 2, max_tokens=12, ignore_eos=True)
        assert not [x for x in psutil.Process().net_connections() if x.status == "LISTEN"]
    assert unseeded[0].token_ids != unseeded[1].token_ids
    executor = tiny_executor()
    executor.unblocked = threading.Event()  # What `in_thread` expects of an executor.
    with live.in_thread(tiny_folder, executor) as server:
        _, texts = server.post("/v1/completions", prompt=["Hello", "Why"], logprobs=1, **settings)
        _, chats = server.post("/v1/chat/completions", messages=HI, **settings)
    theirs = [x["text"] for x in texts["choices"]] + [
        x["message"]["content"] for x in chats["choices"]
    ]
    assert [result.text for result in ours] == theirs
    for result, choice in zip(ours[:4], texts["choices"], strict=True):
        assert result.logprobs == pytest.approx(choice["logprobs"]["token_logprobs"], abs=1e-4)
        assert all(0 < math.exp(max(top.values())) < 1 for top in result.top_logprobs)


def test_a_prompt_may_take_any_form(llm):
    for prompts in ("a", ["a"], [BOS, 97], [(BOS, 97)], np.array([[BOS, 97]]), iter(["a"])):
        (result,) = llm.generate(prompts, max_tokens=3, logprobs=2)
        assert (result.text, result.token_ids, result.finish_reason) == ("aaa", [97] * 3, "length")
        assert result.usage == Usage(prompt_tokens=2, cached_tokens=0, completion_tokens=3)
        assert result.top_logprobs == [{65: 0, 66: -0.5}] * 3
    assert llm.generate("a", add_special_tokens=False, stop="aa")[0].usage.prompt_tokens == 1
    assert llm.generate([]) == llm.chat([]) == []


def test_more_prompts_than_a_request_or_a_queue_holds_come_back_in_order(llm):
    tokens = [300 + index % 700 for index in range(DEFAULT_CAPS.max_completions + 100)]
    results = llm.generate([[token] for token in tokens], max_tokens=1, n=2)
    assert [result.token_ids for result in results] == [[x] for x in tokens for _ in range(2)]


def test_a_chat_has_reasoning_and_calls_and_can_go_on(llm):
    asked = [{"role": "user", "content": "Go!"}]
    called, plain = llm.chat([asked, HI], tools=TOOLS, max_tokens=100)
    assert (called.reasoning, called.text, called.finish_reason) == ("Hm", "So", "tool_calls")
    (call,) = called.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("f", {"a": 1})
    assert (plain.text, plain.tool_calls) == ("]" * 100, [])

    reply = {"role": "tool", "tool_call_id": call.id, "content": "2"}
    more = {"chat_template_kwargs": {"extra": "E"}, "max_tokens": 1}
    (later,) = llm.chat([*HI, called.message, reply], **more)
    shown = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
    assert later.usage.prompt_tokens == len(f"E[user]Hi[assistant]So{shown}[tool]2[assistant]")


@pytest.mark.parametrize(
    ("method", "given", "settings", "kind", "cause"),
    [
        ("generate", "a", {"temprature": 0}, TypeError, "did you mean temperature"),
        ("generate", "a", {"tools": TOOLS}, TypeError, "tools is not a setting"),
        ("generate", "a", {"top_p": 2}, ValueError, "^top_p: "),
        ("generate", "a", {"logprobs": 21}, ValueError, "^logprobs: "),
        ("generate", "a", {"guided_regex": "("}, ValueError, "regex"),
        ("generate", b"a", {}, TypeError, "must be a list, not bytes"),
        ("generate", ["a", None], {}, TypeError, "^prompt 1 must be a text"),
        ("generate", ["a", [1.5]], {}, TypeError, "^prompt 1 must be a text"),
        ("generate", ["a"] * 99 + [[5000]], {}, ValueError, "^prompt 99: .*vocabulary"),
        ("generate", ["a"] * 99 + ["a" * 4096], {}, ValueError, "^prompt 99: .*context length"),
        ("chat", "Hi", {}, TypeError, "messages must be a list, not str"),
        ("chat", HI, {"stream": True}, TypeError, "stream is not a setting"),
        ("chat", [HI, [{"role": "me"}]], {}, ValueError, "^conversation 1: messages.0.role"),
        ("chat", [HI] * 99 + [HI * 600], {}, ValueError, "^conversation 99: .*context length"),
    ],
)
def test_a_mistake_is_named_before_any_work(llm, method, given, settings, kind, cause):
    before = service_of(llm)._next_id
    with pytest.raises(kind, match=cause):
        getattr(llm, method)(given, max_tokens=1, **settings)
    assert service_of(llm)._next_id == before


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"quantisation": "int8"}, TypeError, "did you mean quantization"),
        ({"port": 8000}, TypeError, "port is not an option"),
        ({"quantization": "int3"}, ValueError, "^quantization: 'int3' is not one of"),
        ({"max_num_seqs": 0}, ValueError, "^max_num_seqs: "),
        ({"max_model_len": 1.5}, ValueError, "^max_model_len: "),
        ({"max_model_len": None}, RuntimeError, "there is no folder ./nowhere"),
    ],
)
def test_a_wrong_option_is_named_and_leaves_no_thread(options, kind, cause):
    before = set(threading.enumerate())
    with pytest.raises(kind, match=cause):
        LLM("./nowhere", **options)
    assert set(threading.enumerate()) <= before


def test_settings_may_be_tuples_or_numpy_values(llm):
    settings = {"guided_choice": ("yes",), "max_tokens": np.int64(9), "repeat_penalty": 1.1}
    assert llm.generate("a", **settings)[0].text == "yes"


def test_it_works_inside_a_running_loop_and_from_many_threads(llm):
    async def cell():
        return llm.generate("a", max_tokens=1)[0].text

    assert asyncio.run(cell()) == "a"
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        batches = pool.map(lambda x: llm.generate([x] * 20, max_tokens=2), "abcdefgh")
    assert [{x.text for x in batch} for batch in batches] == [{x * 2} for x in "abcdefgh"]


def test_it_outlives_the_thread_that_made_it_and_ends_when_dropped(tiny_folder):
    before, made = replicas(), []
    thread = threading.Thread(target=lambda: made.append(open_over(tiny_folder, fake())))
    thread.start()
    thread.join()
    live.wait_until(lambda: not Path(f"/proc/self/task/{thread.native_id}").exists())
    assert made[0].generate("a", max_tokens=1)[0].text == "a"
    made.clear()
    assert replicas() <= before


def test_ctrl_c_aborts_a_batch_and_close_ends_another(tiny_folder):
    before = replicas()
    llm = open_over(tiny_folder, fake(step_seconds=0.05))
    service = service_of(llm)
    interrupt_once(lambda: service._outputs._states)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 100)
    live.wait_until(lambda: not service._outputs._states)
    assert llm.generate("b", max_tokens=2)[0].text == "bb"

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(llm.generate, "a")
        live.wait_until(lambda: service._outputs._states)
        llm.close()
    assert "closed before it finished" in str(running.exception()) and replicas() <= before
    with pytest.raises(RuntimeError, match="is closed"):
        llm.generate("a")


def test_ctrl_c_while_loading_leaves_no_process(tiny_folder):
    before = replicas()

    def is_loading():
        return any(x.cpu_times().user > 0.05 for x in replicas() - before)

    interrupt_once(is_loading)
    with pytest.raises(KeyboardInterrupt):
        open_over(tiny_folder, functools.partial(time.sleep, 600))
    assert replicas() <= before


def test_a_batch_outlives_its_replica_and_an_error_carries_what_had_finished(tiny_folder):
    before, tokens = replicas(), list(range(300, 340))

    def after_some_answers(action):
        first = service._next_id

        def watch():
            live.wait_until(lambda: service._next_id > first + 20)
            action()

        threading.Thread(target=watch, daemon=True).start()

    def kill():
        (replicas() - before).pop().kill()

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def generate():
        return llm.generate([[token] for token in tokens], max_tokens=8)

    with open_over(tiny_folder, fake(step_seconds=0.01), max_restarts=1) as llm:
        service = service_of(llm)
        after_some_answers(kill)
        assert [result.token_ids for result in generate()] == [[x] * 8 for x in tokens]

        for action, kind in ((interrupt, KeyboardInterrupt), (kill, RuntimeError)):
            after_some_answers(action)
            with pytest.raises(kind) as raised:
                generate()
            kept = {x: y.token_ids for x, y in zip(tokens, raised.value.results, strict=True) if y}
            assert 12 <= len(kept) < 40 and all(ids == [x] * 8 for x, ids in kept.items())
        assert "--max-restarts is 1" in str(raised.value) or "has died" in str(raised.value)
        with pytest.raises(RuntimeError, match="--max-restarts is 1"):
            llm.generate("a")
    assert replicas() <= before


@pytest.mark.slow
def test_a_script_needs_no_guard_and_no_close(tiny_folder, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import os, sys, slipstream_server
assert "pydantic" not in sys.modules
from tests.server.offline.test_llm import fake, open_over, replicas
llm = open_over({str(tiny_folder)!r}, fake())
if not os.fork():
    try:
        llm.generate("a")
    except RuntimeError as error:
        sys.exit(print("fork" in str(error)))
os.wait()
print(llm.generate("a", max_tokens=2)[0].text, replicas().pop().pid)
""")
    run = subprocess.run(
        [sys.executable, script], env={"PYTHONPATH": ROOT}, capture_output=True, timeout=120
    )
    refused, text, pid = run.stdout.split()
    assert (run.returncode, refused, text) == (0, b"True", b"aa") and b"Error" not in run.stderr
    assert not psutil.pid_exists(int(pid))


def run_script(tmp_path, text):
    (script := tmp_path / "script.py").write_text(text)
    words = [sys.executable, script]
    run = subprocess.run(words, env={"PYTHONPATH": ROOT}, capture_output=True, timeout=120)
    assert run.returncode == 0 and b"Error" not in run.stderr, run.stderr.decode()
    return run.stdout.decode().split()


@pytest.mark.slow
@pytest.mark.parametrize("made", ["before", "after"])
def test_a_thread_goes_on_after_the_main_one_has_ended(tiny_folder, tmp_path, made):
    script = f"""
import threading
from tests.server.offline.test_llm import fake, open_over
def make():
    return open_over({str(tiny_folder)!r}, fake())
def work(llm):
    threading.main_thread().join()
    llm = llm or make()
    print(llm.generate("a", max_tokens=2)[0].text, llm.generate("a", guided_regex="yes")[0].text)
    print(llm.chat([{{"role": "user", "content": "Hi"}}], max_tokens=1)[0].finish_reason)
threading.Thread(target=work, args=[{"make()" if made == "before" else None}]).start()
"""
    assert run_script(tmp_path, script) == ["aa", "yes", "length"]


@pytest.mark.slow
def test_close_does_not_wait_for_a_forked_pool(tiny_folder, tmp_path):
    script = f"""
import multiprocessing
from slipstream_server.processes import supervisor
from tests.server.offline.test_llm import HI, fake, open_over, replicas
supervisor._STOP_SECONDS = 3600  # So the replica must end by itself.
llm = open_over({str(tiny_folder)!r}, fake())
llm.chat(HI, guided_regex="yes")
with multiprocessing.get_context("fork").Pool(2) as pool:
    llm.close()
    print(len(replicas()), *pool.map(abs, [-7]))
"""
    assert run_script(tmp_path, script) == ["2", "7"]
