"""What a stage is given, and what it gives back."""

import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from slipstream_bench.results.records import Check, Result, StageResult
from slipstream_bench.targets.engines import Engine

SELF_CHECK, PALLAS_LOGPROBS = "self-check", "logprobs, pallas"
_FRAMES = 5  # The innermost ones of each traceback.

# A stage may be stopped at any time, so it gives what it has so far. Of the results of one kind,
# and of the checks of one subject, the last is kept.
Findings = Iterator[Check | Result]


class Turn(NamedTuple):
    """A stage's time with the chips."""

    earlier: Sequence[Result]  # Of the stages before it.
    deadline: float  # By `time.monotonic`, which the processes of a machine share.
    folder: Path  # Its own, which is deleted afterwards.

    @property
    def log_file(self) -> Path:
        return self.folder / "log"

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def stages(self) -> list[StageResult]:
        return [result for result in self.earlier if isinstance(result, StageResult)]

    @property
    def is_pallas_broken(self) -> bool:
        verdicts = [x.verdict for x in self.stages if x.label in (SELF_CHECK, PALLAS_LOGPROBS)]
        return verdicts == ["failed", "failed"]

    def on_working_kernels(self, engine: Engine) -> Engine:
        """Once Pallas has failed both its stages, no later start spends time on trying it."""
        if self.is_pallas_broken:
            return Engine(engine.label, engine.model, engine.flags | {"tpu_kernels": "xla"})
        return engine


class Stage(NamedTuple):
    kind: str  # As --stage names it.
    label: str
    model: str
    run: Callable[[Turn], Findings]  # It is pickled, and runs in a process of its own.
    limit: float  # Seconds, after which it has failed.
    least: float  # With fewer seconds than this left, it could not end, so it is not begun.
    essential: bool = False  # Without it, a run has not shown that the machine serves rightly.


def start_checks(facts: Mapping[str, Any]) -> Iterator[Check]:
    """What a start gave up or found wrong, from an engine's or a server's account of itself."""
    for name, warning in facts["fallbacks"].items():
        yield Check(f"fallback: {name}", "degraded", warning)
    if faults := facts["program_faults"]:
        yield Check("compiled programs", "degraded", "; ".join(faults))


def log_error(error: BaseException) -> None:
    """A compiler's reason is often in the later lines of an error, or in its cause."""
    traceback.print_exception(error, limit=-_FRAMES)
