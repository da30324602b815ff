"""A first start on a chip that goes wrong, with the interpreter standing in for the chip."""

import logging
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.error_handling import MosaicError

from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.tpu import attention
from slipstream_engine.kernels.tpu.ops import XlaKernels
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.working_memory import blocking_of
from slipstream_engine.platform import devices
from slipstream_engine.runtime import compilation, programs
from slipstream_engine.speculative_config import SpeculativeConfig
from slipstream_engine.startup import fallbacks, load
from slipstream_engine.startup.load import load_executor
from slipstream_engine.weights import model
from tests.reference import from_transformers
from tests.support import interpreted_tpu, tiny_model
from tests.support.driver import request, run

SMALL = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 160}
NO_MEMORY = (
    "RESOURCE_EXHAUSTED: Error loading program 'jit_forward': Attempting to reserve 412.00M at the "
    "bottom of memory. That was not possible. There are 95.21M free, 0B reserved."
)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model.write_gemma(tmp_path_factory.mktemp("gemma"))


@pytest.fixture
def start(folder, monkeypatch, caplog):
    interpreted_tpu.install(setattr=monkeypatch.setattr)
    caplog.set_level(logging.WARNING, "slipstream_engine")
    return lambda **options: load_executor(str(folder), EngineOptions(**SMALL | options))


def assert_right(executor):
    expected = from_transformers()["tiny_gemma"]
    (answer,), _ = run(executor, [request(expected["ids"], 0, score_prompt=True, logprobs=0)])
    found = [entry.chosen for entry in answer.prompt.logprobs]
    np.testing.assert_allclose(found, expected["logprobs"], atol=1e-3)


def only_warning(executor, caplog, kind):
    (warning,) = caplog.messages
    assert executor.info.fallbacks == {kind: warning}
    return warning


@slow
def test_a_sound_kernel_is_kept_and_nothing_is_said(start, caplog):
    executor = start(speculative_config=SpeculativeConfig(method="ngram", num_speculative_tokens=3))
    assert executor.info.kernels == "pallas"
    model = executor.model
    assert blocking_of(model, executor.limits, 16, model.config.attention[0]).short_tile == 8
    assert not (caplog.messages or executor.info.fallbacks)
    assert_right(executor)


@slow
def test_a_kernel_that_gives_finite_wrong_numbers_gives_way(start, monkeypatch, caplog):
    attend = attention.attend

    def zeros_past_the_first_page(qkv, rotation, pages, spans, *others):
        mixed, pages = attend(qkv, rotation, pages, spans, *others)
        return jnp.where(spans.positions[:, None] == 128, 0, mixed), pages

    monkeypatch.setattr(attention, "attend", zeros_past_the_first_page)
    executor = start()
    assert executor.info.kernels == "xla"
    warning = only_warning(executor, caplog, "kernels")
    assert "pallas attention disagrees" in warning and "at position 128" in warning
    assert_right(executor)
    monkeypatch.setattr(attention, "attend", lambda qkv, _, pages, *others: (qkv[:, :96], pages))
    with pytest.raises(SetupError, match=r"disagrees .* --tpu-kernels auto or xla"):
        start(tpu_kernels="pallas")


@pytest.mark.slow
def test_a_kernel_that_mosaic_refuses_gives_way(start, monkeypatch, caplog):
    def refused(*_):
        raise MosaicError("INTERNAL: Mosaic failed to compile TPU kernel: Unsupported cast\nat ...")

    monkeypatch.setattr(attention, "attend", refused)
    executor = start()
    assert executor.info.kernels == "xla" and executor.info.program_faults == ()
    assert "Unsupported cast" in only_warning(executor, caplog, "kernels")
    assert_right(executor)
    with pytest.raises(SetupError, match=r"does not compile .*Unsupported cast\); --tpu-kernels"):
        start(tpu_kernels="pallas")


@slow
def test_a_kernel_that_is_refused_only_inside_the_model_gives_way(start, monkeypatch, caplog):
    lower = programs.lower_forward

    def out_of_vector_memory(served, *others):
        if served.kernels.name == "pallas":
            raise jax.errors.JaxRuntimeError(
                "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem while allocating"
            )
        return lower(served, *others)

    monkeypatch.setattr(programs, "lower_forward", out_of_vector_memory)
    executor = start()
    assert "vmem" in only_warning(executor, caplog, "kernels")
    assert_right(executor)


@slow
def test_with_no_attention_that_is_right_nothing_is_served(start, monkeypatch):
    attend = XlaKernels.attend

    def halved(*arguments):
        mixed, pages = attend(*arguments)
        return mixed / 2, pages

    monkeypatch.setattr(XlaKernels, "attend", halved)
    with pytest.raises(SetupError, match="the xla attention disagrees"):
        start(tpu_kernels="xla")


@slow
def test_a_compiler_option_that_is_refused_is_dropped(start, monkeypatch, caplog):
    options = {"xla_tpu_enable_deduplicated_calls": "ENABLED"} | interpreted_tpu.KNOWN_OPTION
    monkeypatch.setattr(model, "TPU_COMPILER_OPTIONS", options)
    executor = start(tpu_kernels="xla")
    warning = only_warning(executor, caplog, "compiler_options")
    assert "xla_tpu_enable_deduplicated_calls (INVALID_ARGUMENT" in warning
    assert executor.model.compiler_options == interpreted_tpu.KNOWN_OPTION
    assert_right(executor)


def run_out_of_memory(monkeypatch, kind, above_pages, code_bytes=0):
    """A kind of program compiles, and fails when it runs beside a cache of more pages."""
    compile_programs = compilation.compile_programs

    class Hungry:
        def __call__(self, *_):
            raise jax.errors.JaxRuntimeError(NO_MEMORY)

        def memory_analysis(self):
            return SimpleNamespace(generated_code_size_in_bytes=code_bytes, temp_size_in_bytes=0)

    def compile_hungry(served, limits, wanted):
        compiled = compile_programs(served, limits, wanted)
        hungry = [x for x in wanted if x.kind == kind and limits.page_count > above_pages]
        return compiled | dict.fromkeys(hungry, Hungry())

    monkeypatch.setattr(compilation, "compile_programs", compile_hungry)


@slow
def test_a_program_that_gets_no_memory_at_its_first_run_shrinks_the_cache(
    start, monkeypatch, caplog
):
    run_out_of_memory(monkeypatch, "steer", above_pages=3)
    executor = start(tpu_kernels="xla")
    assert executor.limits.page_count == 3 and executor.limits.max_model_len == 160
    warning = only_warning(executor, caplog, "cache_size")
    assert "The cache shrinks from" in warning and "Attempting to reserve" in warning
    assert_right(executor)
    with pytest.raises(SetupError, match=r"cannot get its memory .* --kv-cache-memory-bytes"):
        start(tpu_kernels="xla", kv_cache_memory_bytes=2**20)


@slow
def test_a_context_that_was_asked_for_is_not_cut_to_find_memory(start, monkeypatch):
    run_out_of_memory(monkeypatch, "forward", above_pages=1)
    with pytest.raises(SetupError, match=r"its memory .* may fit with --max-model-len 128"):
        start(tpu_kernels="xla", max_num_seqs=1)


@slow
def test_code_that_outgrows_the_plan_is_taken_from_the_cache_at_once(start, monkeypatch):
    run_out_of_memory(monkeypatch, "forward", above_pages=3, code_bytes=2**30)
    with pytest.raises(SetupError, match="and there is room for 0 B"):
        start(tpu_kernels="xla")


@pytest.mark.parametrize(
    ("error", "flag"),
    [(NO_MEMORY, r"--kv-cache-memory-bytes \d+"), ("INTERNAL: Core halted", "--tpu-kernels xla")],
)
def test_a_host_of_a_slice_does_not_try_again_alone(start, monkeypatch, error, flag):
    def failing(served, *_):
        with compilation.as_program_errors(served, running=True):
            raise jax.errors.JaxRuntimeError(error)

    monkeypatch.setattr(load, "check_attention", failing)
    monkeypatch.setattr(load, "Setup", lambda *given: fallbacks.Setup(*given[:-1], hosts=2))
    with pytest.raises(SetupError, match=f"give every host {flag}$"):
        start()


def test_chips_whose_links_fail_do_so_while_they_are_being_opened(monkeypatch):
    devices.check_links(jax.devices(), 4)
    with pytest.raises(SetupError, match="needs 2 chips, and this one has opened 1"):
        devices.check_links(jax.devices()[:1], 2)
    psum = jax.lax.psum
    monkeypatch.setattr(jax.lax, "psum", lambda x, axis: psum(x // 2, axis))
    with pytest.raises(SetupError, match="2 chips cannot work together: a sum over them is wrong"):
        devices.check_links(jax.devices(), 2)


@slow
def test_a_copy_of_the_cache_is_found_at_start_up(start, monkeypatch, caplog):
    attend = XlaKernels.attend

    def reading_the_old_cache(self, qkv, rotation, pages, *others):
        mixed, written = attend(self, qkv, rotation, pages, *others)
        old = pages.entries[jnp.int32(mixed[0, 0] > 0), 0, 0]
        return jnp.where(old == 12345, 0, mixed), written

    monkeypatch.setattr(XlaKernels, "attend", reading_the_old_cache)
    executor = start(tpu_kernels="xla")
    assert executor.info.program_faults == ("in forward 16, the cache is copied",)
    assert ["the cache is copied" in x for x in caplog.messages] == [True]


@pytest.mark.slow
def test_warming_up_runs_every_program(tiny_executor, monkeypatch):
    executor, ran = tiny_executor(), set()

    def noting(program, compiled):
        return lambda *arguments: ran.add(program) or compiled(*arguments)

    every = {program: noting(program, x) for program, x in executor.programs.items()}
    monkeypatch.setattr(executor, "programs", every)
    executor.warm_up()
    assert ran == set(every) and len({x.kind for x in ran}) == 5


def test_pallas_cannot_be_forced_where_there_is_no_tpu(folder):
    with pytest.raises(SetupError, match="pallas needs a TPU, and this is a CPU"):
        load_executor(str(folder), EngineOptions(device="cpu", tpu_kernels="pallas"))
