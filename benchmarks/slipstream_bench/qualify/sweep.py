"""The stage that looks for the Pallas kernel's fastest settings, changing one at a time."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from slipstream_bench.qualify.attention import checked, on_one_device
from slipstream_bench.qualify.stage import Findings, StageContext, log_error
from slipstream_bench.recipes.schema import Flags, as_words
from slipstream_bench.results.records import FASTEST, Check, StepShape
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.errors import KernelFault, SetupError
from slipstream_engine.platform.progress import enter_stage

# The likeliest gains come first. Without bounds checks a faulty kernel can halt the chip, so they
# are turned off last, and only for a setting that has passed with them.
_CHANGES: tuple[tuple[str, Any], ...] = (
    ("tpu_kv_pages_per_block", 4),
    ("tpu_unroll", True),
    ("tpu_kv_pages_per_block", 8),
    ("tpu_kv_pages_per_block", 2),
    ("tpu_queries_per_block", 32),
    ("tpu_kv_pages_per_block", 16),
    ("tpu_queries_per_block", 128),
    ("tpu_queries_per_block", 64),
    ("tpu_queries_per_block", 16),
    ("tpu_kv_pages_per_block", 1),
    ("tpu_bounds_checks", False),
)
_LEAST_GAIN = 0.02  # A smaller gain may be noise.
_MARGIN = 1.3  # A trial starts only if there is time for this many times the slowest so far.

Milliseconds = dict[str, float]  # By shape.


def sweep(engine: EngineSpec, shapes: Mapping[str, StepShape], context: StageContext) -> Findings:
    from slipstream_bench.qualify.attention_timing import attention_seconds  # Late: it needs JAX.

    def timed(flags: Flags) -> Milliseconds:
        enter_stage(f"timing {_flags_text(flags)}")
        setup = on_one_device(engine.with_flags(**flags))
        found = attention_seconds(setup.model, setup.plan.limits, shapes)
        return {f"ms for {name}": 1000 * seconds for name, seconds in found.items()}

    def check(flags: Flags) -> Check:
        return checked(_flags_text(flags), on_one_device(engine.with_flags(**flags)))

    if context.is_pallas_broken:
        yield Check(FASTEST, "failed", "not tried, since the Pallas kernel has failed twice")
        return
    on_one_device(engine)  # Open the chips now, so that it does not count in the first trial.
    yield from search(timed, check, lambda: context.seconds_left)


def search(
    timed: Callable[[Flags], Milliseconds],
    check: Callable[[Flags], Check],
    seconds_left: Callable[[], float],
) -> Iterator[Check]:
    """The self-check compiles several programs, so only a setting that would win gets one."""
    best: Flags | None = None
    best_ms = default_ms = slowest_trial = 0.0

    def fastest() -> Check:
        if best is None:
            return Check(FASTEST, "failed", "no setting passed; serve with --tpu-kernels xla")
        gain = {"time over the default's": best_ms / default_ms} if default_ms else {}
        return Check(FASTEST, "passed", _flags_text(best), gain)

    changes = [{}, *({name: value} for name, value in _CHANGES)]
    for done, change in enumerate(changes):
        if seconds_left() < _MARGIN * slowest_trial:
            yield Check("other settings", "cut", f"no time for {_flags_text(*changes[done:])}")
            break
        if best is None and "tpu_bounds_checks" in change:
            continue
        flags, start = (best or {}) | change, time.monotonic()
        try:
            figures = timed(flags)
        except SetupError as error:
            log_error(error)
            if isinstance(error, KernelFault) and error.while_running:
                yield Check(_flags_text(flags), "failed", f"{error}; it may have halted the chip")
                break
            # A refused setting is harmless, unless it is the default.
            yield Check(_flags_text(flags), "note" if flags else "failed", str(error))
            continue
        ms = sum(figures.values())
        default_ms = default_ms if flags else ms
        if best is not None and ms > (1 - _LEAST_GAIN) * best_ms:
            yield Check(_flags_text(flags), "note", "no faster, so not checked", figures)
        elif (found := check(flags)).verdict == "passed":
            best, best_ms = flags, ms
            yield Check(_flags_text(flags), "passed", "it passed the self-check", figures)
            yield fastest()
        else:
            yield Check(_flags_text(flags), "failed", found.detail, figures)
        slowest_trial = max(slowest_trial, time.monotonic() - start)
    yield fastest()


def _flags_text(*settings: Flags) -> str:
    return ", ".join(" ".join(as_words(flags)) or "the default settings" for flags in settings)
