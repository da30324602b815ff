"""The stage that looks for the Pallas kernel's fastest settings, changing one at a time."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from slipstream_bench.qualify.attention import checked, on_one_device
from slipstream_bench.qualify.stage import Findings, Turn, log_error
from slipstream_bench.recipes.schema import Flags, as_words
from slipstream_bench.results.records import FASTEST, Check, StepShape
from slipstream_bench.targets.engines import Engine
from slipstream_engine.errors import KernelFault, SetupError
from slipstream_engine.platform.progress import enter_stage

# The likeliest gains come first. Without its checks a faulty kernel can halt the chip, so that
# comes last, and only on top of a setting that has passed with them.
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
_LEAST_GAIN = 0.02  # Less may be noise.
_MARGIN = 1.3  # Of the slowest trial so far, which the next must have time for.

Milliseconds = dict[str, float]  # By shape.


def sweep(engine: Engine, shapes: Mapping[str, StepShape], turn: Turn) -> Findings:
    from slipstream_bench.qualify.attention_timing import attention_seconds  # Late: it needs JAX.

    def timed(flags: Flags) -> Milliseconds:
        enter_stage(f"timing {_words(flags)}")
        setup = on_one_device(engine.with_flags(**flags))
        found = attention_seconds(setup.model, setup.plan.limits, shapes)
        return {f"ms for {name}": 1000 * seconds for name, seconds in found.items()}

    def check(flags: Flags) -> Check:
        return checked(_words(flags), on_one_device(engine.with_flags(**flags)))

    if turn.is_pallas_broken:
        yield Check(FASTEST, "failed", "not tried, since the Pallas kernel has failed twice")
        return
    on_one_device(engine)  # So that opening the chips is no part of the first trial's time.
    yield from search(timed, check, lambda: turn.seconds_left)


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
        return Check(FASTEST, "passed", _words(best), gain)

    changes = [{}, *({name: value} for name, value in _CHANGES)]
    for done, change in enumerate(changes):
        if seconds_left() < _MARGIN * slowest_trial:
            yield Check("other settings", "cut", f"no time for {_words(*changes[done:])}")
            break
        if best is None and "tpu_bounds_checks" in change:
            continue
        flags, start = (best or {}) | change, time.monotonic()
        try:
            figures = timed(flags)
        except SetupError as error:
            log_error(error)
            if isinstance(error, KernelFault) and error.while_running:
                yield Check(_words(flags), "failed", f"{error}; it may have halted the chip")
                break
            # A setting that is refused harms nobody, unless it is the one that all get.
            yield Check(_words(flags), "note" if flags else "failed", str(error))
            continue
        ms = sum(figures.values())
        default_ms = default_ms if flags else ms
        if best is not None and ms > (1 - _LEAST_GAIN) * best_ms:
            yield Check(_words(flags), "note", "no faster, so not checked", figures)
        elif (found := check(flags)).verdict == "passed":
            best, best_ms = flags, ms
            yield Check(_words(flags), "passed", "it passed the self-check", figures)
            yield fastest()
        else:
            yield Check(_words(flags), "failed", found.detail, figures)
        slowest_trial = max(slowest_trial, time.monotonic() - start)
    yield fastest()


def _words(*settings: Flags) -> str:
    return ", ".join(" ".join(as_words(flags)) or "the default settings" for flags in settings)
