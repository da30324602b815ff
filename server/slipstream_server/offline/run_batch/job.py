"""One run of a batch, from checking its files to its last line."""

import contextlib
import dataclasses
import hashlib
import logging
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_server.config.caps import Caps
from slipstream_server.config.options import ServerOptions
from slipstream_server.errors import ServiceError
from slipstream_server.launch.placement import assign_replicas
from slipstream_server.offline.background import BackgroundService
from slipstream_server.offline.opening import (
    PreparedModel,
    Restarts,
    open_processes,
    open_service,
    prepare_model,
)
from slipstream_server.offline.progress import progress_bar
from slipstream_server.offline.run_batch.answering import answer_lines
from slipstream_server.offline.run_batch.input_file import InputFile, Line
from slipstream_server.offline.run_batch.output_file import OutputFile, Reply
from slipstream_server.service.service import Service

log = logging.getLogger(__name__)

# A batch holds back its own lines, so the service need refuse none for want of room.
_UNLIMITED = ("max_queued_requests", "max_pending_bytes", "max_grammar_bytes")
# A run may go on with other values of any other option, such as a smaller batch or more chips.
_CHANGE_ANSWERS = (
    *("skip_tokenizer_init", "rope_order", "dtype", "quantization", "kv_cache_dtype"),
    *("load_format", "max_model_len", "logprobs_mode", "seed", "generation_config"),
    *("reasoning_parser", "tool_call_parser"),
    # These decide which lines are refused, and an earlier run's refusals would stay in the output.
    *("served_model_name", "max_logprobs", *(field.name for field in dataclasses.fields(Caps))),
)


class Summary(NamedTuple):
    lines: int
    failures: int
    seconds: float  # From when the model was ready.


def run_batch(
    model: str,
    input_path: str,
    output_path: str,
    source: SourceOptions,
    engine: EngineOptions,
    server: ServerOptions,
    *,
    overwrite: bool = False,
) -> Summary:
    """Goes on from where the output ends. Raises SetupError for whatever ends the whole run."""
    _check_paths(input_path, output_path)
    unlimited: dict[str, Any] = dict.fromkeys(_UNLIMITED, sys.maxsize)
    server, restarts = dataclasses.replace(server, **unlimited), Restarts(server.max_restarts)
    with _errors_named(), contextlib.ExitStack() as stack:
        given = stack.enter_context(InputFile(input_path, server.max_request_bytes))
        total = given.check()
        output = stack.enter_context(OutputFile(output_path))
        lines = given.lines() if overwrite else output.skip_answered(given.lines())
        found = prepare_model(model, source, engine, server)
        # With the same seed again, a resumed run would draw for its lines as the first did.
        seed = None if server.seed is None else server.seed + (output.count << 32)
        resumed = dataclasses.replace(server, seed=seed)
        assignments = assign_replicas(found.checkpoint, options=engine)
        replicas = open_processes(found, assignments, server, restarts)
        background = BackgroundService(open_service(found, resumed, replicas))
        stack.callback(background.close)
        # Only loading gives the weights their checksums, and shortens a context that does not fit.
        as_loaded = dataclasses.replace(engine, max_model_len=background.call(_max_model_len))
        output.begin(_digest(found, source, as_loaded, server))
        if output.count:
            log.info("Resuming after line %d of %s", output.count, output_path)
        began = time.monotonic()
        with _reporting(output, total, server.stats_interval) as on_reply:
            background.call(lambda x: answer_lines(x, server, restarts, lines, on_reply))
        return Summary(output.count, output.failures, time.monotonic() - began)


def _check_paths(input_path: str, output_path: str) -> None:
    for path in (input_path, output_path):
        if "://" in path:
            raise SetupError("a batch's input and output are local files, and cannot be URLs")
    if all(map(os.path.isfile, paths := (input_path, output_path))) and os.path.samefile(*paths):
        raise SetupError(f"{output_path} is the input; name another file for the output")


async def _max_model_len(service: Service) -> int:
    return service.limits.max_model_len


def _digest(
    model: PreparedModel, source: SourceOptions, engine: EngineOptions, server: ServerOptions
) -> str:
    """Files count by their content, so a model may move, but not be trained further in place."""
    options = vars(source) | vars(engine) | vars(server)
    facts = [
        {name: options[name] for name in _CHANGE_ANSWERS},
        sorted(filter(None, model.checkpoint.identity.files.values())),
        sorted(model.checkpoint.identity.weights.values()),
        model.text.template.source,
        {x.name: x.digest for x in model.adapters.served},
    ]
    return hashlib.blake2b(msgspec.json.encode(facts), digest_size=8).hexdigest()


@contextlib.contextmanager
def _reporting(
    output: OutputFile, total: int | None, interval: float
) -> Iterator[Callable[[Line, Reply], None]]:
    """Yields what takes each reply. Progress is a bar on a terminal, and otherwise lines."""
    has_bar, due = bool(total) and sys.stderr.isatty(), time.monotonic() + interval

    def on_reply(line: Line, reply: Reply) -> None:
        nonlocal due
        output.add(line, reply)
        advance()
        if not has_bar and time.monotonic() >= due:
            due, of = time.monotonic() + interval, f" of {total}" if total else ""
            log.info("Finished %d%s lines, %d with an error", output.count, of, output.failures)

    with progress_bar((total or 0) - output.count, has_bar) as advance:
        yield on_reply


@contextlib.contextmanager
def _errors_named() -> Iterator[None]:
    try:
        yield
    except ServiceError as error:
        raise SetupError(f"{error}. The same command resumes the batch") from error
    except sqlite3.OperationalError as error:
        raise SetupError(
            f"cannot keep a temporary file ({error}); set TMPDIR to a folder with room"
        ) from error
