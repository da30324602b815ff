"""An `LLM` on the caller's devices, with the real engine."""

import concurrent.futures
import contextlib
import gc
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from slipstream_engine.errors import SetupError
from slipstream_engine.platform import host
from slipstream_engine.runtime.executor import JaxExecutor
from slipstream_server import LLM
from tests.reference import FAMILIES, IDS
from tests.support import tiny_model
from tests.support.adapters import write_adapter

SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 8, "max_model_len": 128}
PROMPTS = [IDS[:50], IDS[:40] + IDS[:5]]  # They share two pages.


def answers(llm, prompts=PROMPTS, **settings):
    settings = {"max_tokens": 6, "logprobs": 2, "temperature": 0.8, "seed": 1} | settings
    return llm.generate(prompts, ignore_eos=True, **settings)


def drawn(results):
    return [(x.token_ids, x.logprobs, x.top_logprobs) for x in results]


def retrained(folder, target):
    """Returns other weights for the model, and a checkpoint of them."""
    rng, old = np.random.default_rng(0), load_file(folder / "model.safetensors")
    new = {name: (x * rng.uniform(0.5, 1.5, x.shape)).astype(x.dtype) for name, x in old.items()}
    shutil.copytree(folder, target)
    save_file(new, target / "model.safetensors")
    return new, target


@contextlib.contextmanager
def compilations():
    """Lists every trace, lowering and compile in the block, on any thread."""
    seen = []

    def listener(event, *_, **__):
        seen.extend([event] * event.startswith("/jax/core/compile/"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def live_bytes():
    gc.collect()
    return sum(x.nbytes for x in jax.live_arrays())


@pytest.fixture(scope="module")
def shared(tiny_folder):
    with LLM(tiny_folder, devices=jax.devices()[1:2], **SMALL) as llm:
        yield llm


@pytest.fixture
def llm(shared, tiny_folder):
    yield shared
    shared.wake_up()
    shared.update_weights(tiny_folder)


@pytest.mark.parametrize(
    ("family", "count", "options"),
    [
        (None, 2, {"quantization": "int8"}),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (None, 1, {}),
                (None, 1, {"quantization": "int8"}),
                (None, 2, {}),
                (None, 2, {"data_parallel_size": 2}),
                (None, 1, {"speculative_config": {"method": "ngram"}}),
                ("gemma4", 1, {}),
                ("qwen3.5", 1, {}),
            ]
        ),
    ],
)
@pytest.mark.usefixtures("largest_buckets")
def test_an_update_equals_a_fresh_load_and_compiles_nothing(
    tiny_folder, tmp_path, family, count, options
):
    folder = FAMILIES / family if family else tiny_folder
    options = SMALL | options | {"devices": jax.devices()[:count], "skip_tokenizer_init": True}
    new, checkpoint = retrained(folder, tmp_path / "new")
    on_devices = jax.device_put(new, jax.devices()[-1])
    with compilations() as seen, LLM(checkpoint, **options) as fresh:
        expected = drawn(answers(fresh))
    assert seen
    with LLM(folder, **options) as llm, compilations() as seen:
        answers(llm)
        before = answers(llm)
        assert before[0].usage.cached_tokens and drawn(before) != expected
        assert llm.update_weights(on_devices) == llm.weights_version == 1
        after, again = answers(llm), answers(llm)
        assert drawn(after) == drawn(again) == expected
        assert not after[0].usage.cached_tokens and again[0].usage.cached_tokens
        assert [x[0].weights_version for x in (before, after)] == [0, 1]
        llm.sleep()
        llm.update_weights(folder)
        llm.wake_up()
        assert drawn(answers(llm)) == drawn(before)
    assert not seen
    np.testing.assert_equal(jax.device_get(on_devices), new)


def test_no_answer_mixes_versions(llm, tiny_folder, tmp_path):
    new, _ = retrained(tiny_folder, tmp_path / "new")
    versions = [load_file(tiny_folder / "model.safetensors"), new]
    expected, is_over = {}, threading.Event()
    for weights in versions:
        parity = llm.update_weights(weights) % 2
        expected[parity] = drawn(answers(llm, max_tokens=30))

    def ask():
        found = []
        while not is_over.is_set():
            found.append(answers(llm, max_tokens=30))
        return found

    with concurrent.futures.ThreadPoolExecutor() as pool:
        askers = [pool.submit(ask) for _ in range(3)]
        for weights in versions * 4:
            time.sleep(0.01)
            llm.update_weights(weights)
        is_over.set()
    calls = [call for asker in askers for call in asker.result()]
    assert len({call[0].weights_version for call in calls}) > 2
    for call in calls:
        assert drawn(call) == expected[call[0].weights_version % 2]


def test_a_bad_update_keeps_the_version_and_the_cache(llm):
    before, version = drawn(answers(llm)), llm.weights_version
    with pytest.raises(ValueError, match="no tensor wq"):
        llm.update_weights({"wq": np.zeros(1)})
    with pytest.raises(ValueError, match="there is no folder"):
        llm.update_weights("/no/such/folder")
    with pytest.raises(TypeError, match="must be a mapping"):
        llm.update_weights([1])
    after = answers(llm)
    assert drawn(after) == before and after[0].usage.cached_tokens
    assert llm.weights_version == version
    llm.reset_prefix_cache()
    assert not answers(llm)[0].usage.cached_tokens


def test_half_an_update_is_never_served(llm, tiny_folder):
    weights = load_file(tiny_folder / "model.safetensors")
    before, reads = drawn(answers(llm)), []

    class Failing(dict):
        def __getitem__(self, name):
            reads.append(name)
            if len(reads) > len(self) + 4:
                raise MemoryError
            return -super().__getitem__(name)

    with pytest.raises(RuntimeError, match="failed part of the way"):
        llm.update_weights(Failing(weights))
    llm.update_weights({"model.norm.weight": weights["model.norm.weight"]})
    with pytest.raises(RuntimeError, match="pass its tensors again"):
        answers(llm)
    llm.update_weights(weights)
    assert drawn(answers(llm)) == before


def test_sleep_lends_the_caches_memory(llm):
    before, awake = drawn(answers(llm)), live_bytes()
    cache = llm._in_process._engine.executors[0].info.cache_bytes
    llm.sleep()
    llm.sleep()
    assert live_bytes() == awake - cache
    with pytest.raises(RuntimeError, match="asleep; call wake_up"):
        answers(llm)
    llm.wake_up()
    assert live_bytes() == awake and drawn(answers(llm)) == before


def test_the_callers_settings_neither_change_nor_matter(llm, tiny_folder):
    expected = drawn(answers(llm, presence_penalty=1))
    strict = {
        "jax_enable_x64": True,
        "jax_numpy_rank_promotion": "raise",
        "jax_numpy_dtype_promotion": "strict",
        "jax_default_matmul_precision": "bfloat16",
        "jax_threefry_partitionable": False,
        "jax_transfer_guard": "disallow",
        "jax_debug_nans": True,
    }
    original, threads, held = dict(jax.config.values), threading.active_count(), live_bytes()
    children = psutil.Process().children()
    try:
        for name, value in strict.items():
            jax.config.update(name, value)
        with jax.set_mesh(jax.make_mesh((4, 2), ("x", "y"))):
            settings = dict(jax.config.values)
            with LLM(tiny_folder, devices=jax.devices()[1:2], **SMALL) as own:
                own.update_weights(tiny_folder)
                assert drawn(answers(own, presence_penalty=1)) == expected
                assert psutil.Process().children() == children
            assert jax.config.values == settings
    finally:
        for name, value in original.items():
            if jax.config.values[name] != value:
                jax.config.update(name, value)
    assert live_bytes() == held
    deadline = time.monotonic() + 20
    while threading.active_count() > threads and time.monotonic() < deadline:
        time.sleep(0.02)
    assert threading.active_count() <= threads
    for method in (own.sleep, lambda: own.update_weights(tiny_folder), lambda: answers(own)):
        with pytest.raises(RuntimeError, match="closed"):
            method()


def test_a_failed_step_ends_every_call(tiny_folder, monkeypatch, caplog):
    caplog.set_level(logging.CRITICAL)
    with LLM(tiny_folder, devices=jax.devices()[1], **SMALL) as llm:
        monkeypatch.setattr(JaxExecutor, "execute", lambda *_: 1 / 0)
        for method in (lambda: answers(llm), lambda: answers(llm), llm.sleep):
            with pytest.raises(RuntimeError, match="a step failed: division by zero"):
                method()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"devices": []}, TypeError, "devices must be JAX's"),
        ({"devices": "tpu"}, TypeError, "devices must be JAX's"),
        ({"devices": [0, 0]}, TypeError, "devices must be JAX's"),
        ({"device": "cpu"}, ValueError, "device is for an LLM in processes of its own"),
        ({"tensor_parallel_size": 2}, ValueError, "needs 2 devices, and devices has 1"),
        ({"gpu_memory_utilization": 1e-7}, RuntimeError, "gpu_memory_utilization=1e-07 allows"),
    ],
)
def test_bad_options_are_named(tiny_folder, options, error, message):
    with pytest.raises(error, match=message):
        LLM(tiny_folder, **{"devices": jax.devices()[:1]} | options)


def test_a_process_that_holds_the_chips_is_told_what_to_pass(tiny_folder, tmp_path, monkeypatch):
    (tmp_path / "3").symlink_to("/dev/vfio/vfio")
    assert not host.holds_tpu(tmp_path)
    (tmp_path / "4").symlink_to("/dev/vfio/0")
    monkeypatch.setattr(host.holds_tpu, "__defaults__", (tmp_path,))
    with pytest.raises(RuntimeError, match=r"pass devices=jax.devices\(\)"):
        LLM(tiny_folder)


def press_ctrl_c():
    """From another thread. It returns once the main thread has had time to react."""
    time.sleep(0.1)  # Python misses a signal that comes just as a thread begins to wait for a lock.
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(0.2)


@pytest.mark.parametrize("stage", ["checking", "writing"])
def test_after_ctrl_c_an_update_is_whole_or_absent_and_reads_no_more(llm, tiny_folder, stage):
    weights = load_file(tiny_folder / "model.safetensors")
    before, version, reads = drawn(answers(llm)), llm.weights_version, []
    negated = {name: -x for name, x in weights.items()}

    class Interrupted(dict):
        def __getitem__(self, name):
            reads.append(name)
            if len(reads) == (2 if stage == "checking" else len(self) + 4):
                press_ctrl_c()
            return super().__getitem__(name)

    with pytest.raises(KeyboardInterrupt):
        llm.update_weights(Interrupted(negated))
    assert llm.weights_version == version + (stage == "writing")
    for array in negated.values():  # The trainer goes on, and uses its buffers again.
        array[...] = 0
    after = drawn(answers(llm))
    if stage == "checking":
        assert after == before and llm.weights_version == version
    else:
        llm.update_weights({name: -x for name, x in weights.items()})
        assert after == drawn(answers(llm)) != before


def test_ctrl_c_withdraws_a_sleep_that_waits_for_a_call(llm):
    with llm._in_process.generating():
        threading.Timer(0.1, press_ctrl_c).start()
        with pytest.raises(KeyboardInterrupt):
            llm.sleep()
        assert answers(llm)
    assert answers(llm)


@pytest.mark.slow
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_load_that_ends_early_holds_no_memory_while_its_error_is_kept(
    tiny_folder, monkeypatch, error
):
    def warm_up(executor):
        if error is RuntimeError:
            raise SetupError("no luck")
        press_ctrl_c()

    held = live_bytes()
    monkeypatch.setattr(JaxExecutor, "warm_up", warm_up)
    with pytest.raises(error) as kept:
        LLM(tiny_folder, devices=jax.devices()[1:2], **SMALL)
    assert live_bytes() == held and kept.value


@pytest.mark.parametrize("error", [jax.errors.JaxRuntimeError, ValueError])
def test_a_wake_up_without_memory_stays_asleep_and_may_be_tried_again(llm, monkeypatch, error):
    def wake_up(executor, original=JaxExecutor.wake_up):
        original(executor)  # As when only the draft model's cache does not fit.
        raise error("RESOURCE_EXHAUSTED: Error allocating device buffer")

    before = drawn(answers(llm))
    llm.sleep()
    asleep = live_bytes()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="cache cannot have its"):
        patch.setattr(JaxExecutor, "wake_up", wake_up)
        llm.wake_up()
    assert live_bytes() == asleep
    llm.wake_up()
    assert drawn(answers(llm)) == before


@pytest.mark.slow
def test_an_accelerators_path_updates_beneath_an_adapter_and_a_draft_model(tiny_folder, tmp_path):
    new, checkpoint = retrained(tiny_folder, tmp_path / "new")
    (tmp_path / "draft").mkdir()
    options = SMALL | {
        "devices": jax.devices()[2:4],
        "cpu_kernels": "reference",
        "quantization": "int8",
        "enable_lora": True,
        "lora_modules": {"one": write_adapter(tmp_path / "one", tiny_folder)},
        "speculative_config": {
            "model": tiny_model.write_first_layer(tmp_path / "draft", tiny_folder)
        },
    }

    def in_turn(llm):
        """XLA's kernels round by the batch, and timing decides which steps two prompts share."""
        pairs = zip(PROMPTS, ["one", None], strict=True)
        return [drawn(answers(llm, [prompt], lora_request=name)) for prompt, name in pairs]

    with LLM(checkpoint, **options) as fresh:
        expected = in_turn(fresh)
    held = live_bytes()
    with LLM(tiny_folder, **options) as llm:
        assert in_turn(llm) != expected
        llm.update_weights(jax.device_put(load_file(tiny_folder / "model.safetensors")))
        with compilations() as seen:
            llm.sleep()
            llm.update_weights(jax.device_put(new))
            llm.wake_up()
            assert in_turn(llm) == expected
        assert not seen
    assert live_bytes() == held


_UPDATES = """
import sys, jax, psutil
from safetensors.numpy import load_file
from slipstream_server import LLM

folder, weights = sys.argv[1], load_file(f"{sys.argv[1]}/model.safetensors")
small = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "max_model_len": 32}
with LLM(folder, devices=jax.devices("cpu"), quantization="int8", **small) as llm:
    for _ in range(12):
        llm.update_weights(weights)
        print(psutil.Process().memory_info().rss)
"""


@pytest.mark.slow
def test_memory_is_flat_over_updates(tmp_path):
    """It takes a new process, since what malloc keeps depends on all that ran before."""
    width = 200_000
    tiny_model.write(tmp_path, tiny_model.tensors(width), intermediate_size=width)
    command, on_cpu = [sys.executable, "-c", _UPDATES, tmp_path], {"JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output(command, env=os.environ | on_cpu)
    resident = list(map(int, printed.split()))
    assert resident[-1] - resident[1] < width * tiny_model.CONFIG["hidden_size"], resident
