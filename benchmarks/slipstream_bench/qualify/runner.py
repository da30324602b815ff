"""Runs stages one at a time, each in its own process, within a budget of time."""

import contextlib
import functools
import logging
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from slipstream_bench.qualify.redaction import redacted, redacted_result
from slipstream_bench.qualify.stage import Findings, StageContext, StageSpec, log_error
from slipstream_bench.reports.qualification import check_text
from slipstream_bench.results.records import Check, Result, StageResult, Verdict, public_name
from slipstream_bench.targets.subprocess_runner import SubprocessTimeout, in_subprocess
from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.platform import progress

log = logging.getLogger(__name__)

_LOG_LINES, _LOG_LINES_OF_A_PASS, _LINE_LENGTH = 100, 30, 600
# A crash's stack addresses and the log lines of successful requests would crowd out the rest.
_NOISE = re.compile(r"\s*(PC: )?@ +0x|.*\[req_\w+\] \w+ \S+ 200 ")
_WORST_FIRST: tuple[Verdict, ...] = ("failed", "degraded", "cut")


class StageRunner:
    """`results` always has a record for every stage, so it can be saved at any time."""

    def __init__(self, stages: Sequence[StageSpec], seconds: float) -> None:
        self._stages, self._seconds = stages, seconds
        self._found: list[list[Result]] = [
            [_record(stage, "interrupted", cause="the run ended before this stage did")]
            for stage in stages
        ]

    @property
    def results(self) -> list[Result]:
        return [result for found in self._found for result in found]

    def run(self, after_each: Callable[[], None] = lambda: None) -> None:
        deadline = time.monotonic() + self._seconds
        for index, stage in enumerate(self._stages):
            left, name = deadline - time.monotonic(), f"[{index + 1}/{len(self._stages)}]"
            if left < stage.least:
                cause = f"not begun, with {max(left, 0):.0f} s of the budget left"
                self._found[index] = [_record(stage, "cut", cause=cause)]
                log.info("%s %s: %s", name, stage.label, cause)
            else:
                log.info("%s %s, for up to %.0f s", name, stage.label, min(left, stage.limit))
                self._run_stage(index, min(left, stage.limit))
            after_each()

    def _run_stage(self, index: int, seconds: float) -> None:
        stage, start = self._stages[index], time.monotonic()
        earlier = [result for found in self._found[:index] for result in found]
        checks: dict[str, Check] = {}
        measured: dict[object, Result] = {}
        ending: Verdict = "interrupted"
        cause = "the run was interrupted"
        with tempfile.TemporaryDirectory(prefix="slipstream-qualify-") as folder:
            context = StageContext(earlier, start + seconds, Path(folder))
            findings = in_subprocess(functools.partial(_with_log, stage.run, context), seconds)
            try:
                with contextlib.closing(findings):
                    for found in findings:
                        if isinstance(found, Check):
                            checks.pop(found.subject, None)
                            checks[found.subject] = found
                            log.info("    %s: %s", found.verdict, check_text(found))
                        else:
                            kind = type(found), getattr(found, "priced_by", None)
                            measured[kind] = msgspec.structs.replace(found, label=stage.label)
                ending, cause = "passed", ""
            except SubprocessTimeout as error:
                ending, cause = "failed", str(error)
                if seconds < stage.limit:
                    ending, cause = "cut", f"the budget ran out after {seconds:.0f} s of it"
            except SetupError as error:
                ending, cause = "failed", str(error)
            finally:  # Ctrl-C keeps this stage's findings too.
                verdicts = {ending, *(check.verdict for check in checks.values())}
                verdict = next((x for x in _WORST_FIRST if x in verdicts), ending)
                record = _record(
                    stage,
                    verdict,
                    cause=cause,
                    seconds=round(time.monotonic() - start, 1),
                    checks=tuple(checks.values()),
                    log=_last_lines(context.log_file, verdict),
                )
                self._found[index] = [redacted_result(x) for x in (record, *measured.values())]
        log.info("    %s in %.0f s%s", verdict.upper(), record.seconds, cause and f": {cause}")


def _record(stage: StageSpec, verdict: Verdict, **more: Any) -> StageResult:
    model, partial = public_name(stage.model), verdict == "interrupted"
    return StageResult(label=stage.label, model_id=model, verdict=verdict, partial=partial, **more)


def _with_log(run: Callable[[StageContext], Findings], context: StageContext) -> Findings:
    """Runs in the stage's process. Redirects the descriptors, since libtpu writes to them."""
    with context.log_file.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    progress.log.setLevel(logging.DEBUG)  # If a start hangs, its log then shows where.
    try:
        yield from run(context)
    except Exception as error:
        log_error(error)
        kind = "" if isinstance(error, SetupError) else f"{type(error).__name__}: "
        raise SetupError(kind + first_line(error)) from error


def _last_lines(file: Path, verdict: Verdict) -> tuple[str, ...]:
    lines = file.read_text(errors="replace").splitlines() if file.exists() else []
    kept = [x for x in lines if x.strip(" ^~") and not _NOISE.match(x)]
    count = _LOG_LINES_OF_A_PASS if verdict == "passed" else _LOG_LINES
    # Redact before truncating, since half a secret would not be recognised.
    return tuple(redacted(line)[:_LINE_LENGTH] for line in kept[-count:])
