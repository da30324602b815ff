"""What a stage receives, and what it yields."""

import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from slipstream_bench.results.records import Check, Result, StageResult, of_type
from slipstream_bench.targets.engines import EngineSpec

SELF_CHECK, PALLAS_LOGPROBS = "self-check", "logprobs, pallas"
_FRAMES = 5  # The innermost ones of each traceback.

# A stage may be stopped at any time, so it yields findings as it goes. The runner keeps the last
# result of each kind, and the last check of each subject.
Findings = Iterator[Check | Result]


class StageContext(NamedTuple):
    """What a stage receives when it starts."""

    earlier: Sequence[Result]  # The results of the stages before it.
    deadline: float  # On the clock of `time.monotonic`, which a machine's processes share.
    folder: Path  # A scratch folder, which is deleted afterwards.

    @property
    def log_file(self) -> Path:
        return self.folder / "log"

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def stages(self) -> list[StageResult]:
        return of_type(StageResult, self.earlier)

    @property
    def is_pallas_broken(self) -> bool:
        verdicts = [x.verdict for x in self.stages if x.label in (SELF_CHECK, PALLAS_LOGPROBS)]
        return verdicts == ["failed", "failed"]

    def on_working_kernels(self, engine: EngineSpec) -> EngineSpec:
        """Switches to XLA's kernels once Pallas has failed both its stages, to save time."""
        if self.is_pallas_broken:
            return EngineSpec(engine.label, engine.model, engine.flags | {"tpu_kernels": "xla"})
        return engine


class StageSpec(NamedTuple):
    kind: str  # The name that --stage takes.
    label: str
    model: str
    run: Callable[[StageContext], Findings]  # It is pickled, and runs in a process of its own.
    limit: float  # The timeout, in seconds.
    least: float  # The stage is skipped if fewer seconds than this are left.
    essential: bool = False  # Without it, a run has not shown that the machine serves correctly.


def start_checks(facts: Mapping[str, Any]) -> Iterator[Check]:
    """Yields a check for each fallback and program fault that an engine or a server reports."""
    for name, warning in facts["fallbacks"].items():
        yield Check(f"fallback: {name}", "degraded", warning)
    if faults := facts["program_faults"]:
        yield Check("compiled programs", "degraded", "; ".join(faults))


def log_error(error: BaseException) -> None:
    """A compiler's reason is often in the later lines of an error, or in its cause."""
    traceback.print_exception(error, limit=-_FRAMES)
