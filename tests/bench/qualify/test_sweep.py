import jax
import pytest

from slipstream_bench.qualify.attention import on_one_device
from slipstream_bench.qualify.attention_timing import attention_seconds
from slipstream_bench.qualify.sweep import search
from slipstream_bench.results.records import FASTEST, Check, StepShape
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.errors import KernelFault, SetupError
from slipstream_engine.kernels.tpu import ops
from tests.support import interpreted_tpu

PAGES = "tpu_kv_pages_per_block"


def timed(flags):
    """Eight pages are best, sixteen do not fit, and unrolling gains a quarter."""
    if flags.get(PAGES) == 16:
        raise SetupError("too much vector memory")
    ms = {None: 10, 1: 10, 2: 8, 4: 6, 8: 4}[flags.get(PAGES)]
    noise = 0.99 if "tpu_queries_per_block" in flags else 1
    return {"ms": ms * noise * (0.75 if flags.get("tpu_unroll") else 1)}


def searched(is_right, seconds_left=lambda: 1e9):
    found = search(timed, lambda x: Check("", "passed" if is_right(x) else "failed"), seconds_left)
    return {check.subject: check for check in found}


def test_it_names_the_fastest_flags():
    found = searched(lambda flags: True)
    assert found[FASTEST].detail == "--tpu-kv-pages-per-block 8 --tpu-unroll"
    assert list(found[FASTEST].figures.values()) == [pytest.approx(0.3)]
    assert {check.verdict for check in found.values()} == {"passed", "note"}


def test_a_fast_setting_that_is_wrong_is_not_named():
    found = searched(lambda flags: flags.get(PAGES) != 8)
    assert found[FASTEST].detail == "--tpu-kv-pages-per-block 4 --tpu-unroll"
    assert found["--tpu-kv-pages-per-block 8 --tpu-unroll"].verdict == "failed"


def test_a_kernel_that_is_always_wrong_never_runs_without_its_bounds_checks():
    found = searched(lambda flags: False)
    assert found[FASTEST].verdict == "failed" and "--tpu-kernels xla" in found[FASTEST].detail
    assert not any("bounds" in subject for subject in found)


def test_no_setting_runs_without_bounds_checks_before_it_has_passed_with_them():
    passed = []

    def quicker_unchecked(flags):
        checked = {name: x for name, x in flags.items() if name != "tpu_bounds_checks"}
        assert checked == flags or checked in passed
        return {"ms": timed(flags)["ms"] / (1 if checked == flags else 2)}

    *_, fastest = search(
        quicker_unchecked, lambda x: passed.append(x) or Check("", "passed"), lambda: 1e9
    )
    assert fastest.detail.endswith("--no-tpu-bounds-checks")


def test_it_stops_at_a_setting_that_may_have_halted_the_chip():
    def halting(flags):
        if flags.get("tpu_unroll"):
            raise KernelFault("a program fails to run", while_running=True)
        return timed(flags)

    *_, halted, fastest = search(halting, lambda flags: Check("", "passed"), lambda: 1e9)
    assert (halted.subject.split()[-1], halted.verdict) == ("--tpu-unroll", "failed")
    assert fastest.detail == "--tpu-kv-pages-per-block 4"


def test_without_time_it_names_the_best_so_far_and_what_is_left():
    left = iter([1e9, 1e9, -1])
    found = searched(lambda flags: True, lambda: next(left))
    assert found[FASTEST].detail == "--tpu-kv-pages-per-block 4"
    assert found["other settings"].verdict == "cut"
    assert found["other settings"].detail.startswith("no time for --tpu-unroll, ")


@pytest.mark.slow
def test_the_kernel_is_timed_with_the_settings_and_spans_that_are_asked(tiny_folder, monkeypatch):
    interpreted_tpu.install(setattr=monkeypatch.setattr)
    attention, seen = ops.attention, []

    def attend(
        qkv, rotation, pages, spans, scoring, sinks, tuning, interpret, real=attention.attend
    ):
        jax.debug.callback(
            lambda live, end: seen.append((tuning.kv_pages_per_block, int(live), int(end))),
            spans.live,
            spans.positions.max(),
        )
        return real(qkv, rotation, pages, spans, scoring, sinks, tuning, interpret)

    monkeypatch.setattr(attention, "attend", attend)
    flags = {"max_num_seqs": 2, "max_num_batched_tokens": 16, PAGES: 2}
    setup = on_one_device(EngineSpec("", str(tiny_folder), flags))
    shapes = {"decodes": StepShape(2, 1, 130), "chunk": StepShape(1, 16, 5)}
    assert attention_seconds(setup.model, setup.plan.limits, shapes).keys() == shapes.keys()
    assert set(seen) == {(2, 2, 130), (2, 1, 20)}
    with pytest.raises(SetupError, match="no room for many"):
        attention_seconds(setup.model, setup.plan.limits, {"many": StepShape(3, 1, 1)})
