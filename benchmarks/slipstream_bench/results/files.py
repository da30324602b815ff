"""A result file is JSON: one result, or a list of them with one on each line."""

import contextlib
import json
import logging
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from slipstream_bench.common.outputs import Kind
from slipstream_bench.results.doubts import with_doubts
from slipstream_bench.results.migrations import upgraded
from slipstream_bench.results.records import FORMAT_VERSION, LoadResult, R, Record, Result, of_type
from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import read_text

log = logging.getLogger(__name__)

_START_BYTES = 1 << 16


def collect(measuring: Generator[R, None, None], keep: Callable[[list[R]], None]) -> list[R]:
    """Always passes the results so far to `keep`. If measuring ends early, they are partial."""
    results: list[R] = []
    try:
        with contextlib.closing(measuring):
            for result in measuring:
                results.append(result)
                if isinstance(result, LoadResult) and result.cut_short:
                    raise KeyboardInterrupt
    except BaseException:
        if results:
            keep([msgspec.structs.replace(result, partial=True) for result in results])
        raise
    keep(results)
    return results


def ended_well(results: Sequence[Record]) -> bool:
    """A run in which no answer was as long as asked has measured nothing of its workload."""
    runs = of_type(LoadResult, results)
    is_spoiled = any(run.failed or 0 < run.completed == run.wrong_length for run in runs)
    return not (is_spoiled or any(result.partial for result in results))


def encoded(results: Sequence[Record]) -> bytes:
    lines = [msgspec.json.encode(with_doubts(result)) for result in results]
    if len(lines) == 1:
        return msgspec.json.format(lines[0]) + b"\n"
    return b"[\n" + b",\n".join(lines) + b"\n]\n"


def _holds_results(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    # Look at the start first, so that we do not read gigabytes of weights only to refuse them.
    if b'"format_version"' in start or len(start) < _START_BYTES:
        with contextlib.suppress(SetupError, RecursionError, ValueError):
            read_results(path)
            return True
    return False


RESULTS = Kind("a result of slipstream-bench", _holds_results)


def result_files(path: Path) -> list[Path]:
    """Returns the file itself, or the complete results in a folder."""
    if not path.is_dir():
        return [path]
    partial = set(path.glob("*.partial*.json"))
    for file in sorted(partial):
        log.warning("Leaving out %s, which is of a run that did not end well", file)
    return sorted(set(path.glob("*.json")) - partial)


def read_results(path: Path) -> list[Result]:
    """Reads a file of any format version, or all the files in a folder."""
    if path.is_dir():
        return [result for file in result_files(path) for result in read_results(file)]
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}, line {error.lineno}: this is not JSON: {error.msg}") from error
    return [_result(each, path) for each in (content if isinstance(content, list) else [content])]


def _result(content: Any, path: Path) -> Result:
    version = content.get("format_version") if isinstance(content, dict) else None
    if version is None:
        raise SetupError(f"{path} is not a result of slipstream-bench: it has no format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise SetupError(
            f"{path} has format_version {version}; this release reads 1 to {FORMAT_VERSION}"
        )
    try:
        if version > 1 and (missing := {"date", "environment"} - content.keys()):
            raise KeyError(min(missing))  # Otherwise they would default to today and this machine.
        result: Result = msgspec.convert(upgraded(content), Result)
    except KeyError as error:
        raise SetupError(f"{path} is not a whole result: it has no {error}") from error
    except (msgspec.ValidationError, TypeError, ZeroDivisionError) as error:
        raise SetupError(f"{path} is not a whole result: {error}") from error
    return result
