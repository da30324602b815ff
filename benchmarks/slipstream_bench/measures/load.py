"""Measures a server under load, or several servers in interleaved rounds."""

import logging
import time
from collections import Counter
from collections.abc import Generator, Sequence

import msgspec
import uvloop

from slipstream_bench.common.progress import progress_bar
from slipstream_bench.load.generator import Target, run_load
from slipstream_bench.load.watch import cpu_seconds, process_tree
from slipstream_bench.load.workload import Workload
from slipstream_bench.results.doubts import fell_short, with_doubts
from slipstream_bench.results.figures import summarize
from slipstream_bench.results.records import LoadResult
from slipstream_engine.errors import SetupError

log = logging.getLogger(__name__)

_WARM_UP_PROMPTS, _WARM_UP_TOKENS = 16, 16
_IDLE_SHARE, _IDLE_SECONDS, _IDLE_TRIES = 0.1, 0.25, 40


def measure(target: Target, workload: Workload, price: float | None = None) -> LoadResult:
    with progress_bar(target.label or "Requests") as progress:
        run = uvloop.run(run_load(target, workload, progress, needs_chips=price is not None))
    for cause, _ in Counter(map(str, run.failures)).most_common(3):
        log.warning("requests failed with %s", cause)
    return summarize(run, target, workload, price)


def warned_of(result: LoadResult) -> LoadResult:
    """Logs the doubts of a result. Those of a series of runs are shown once, below its table."""
    for doubt in result.doubts.values():
        log.warning("%s", doubt)
    return result


def measure_in_full(target: Target, workload: Workload) -> LoadResult:
    """Like `measure`, but raises if a request failed or was short, or the run was interrupted."""
    result = warned_of(measure(target, workload))
    if result.cut_short:
        raise KeyboardInterrupt
    if result.failed:
        raise SetupError(f"{result.failed} requests to {result.label} failed")
    if fell_short([result]):
        raise SetupError(f"{result.label} did not do the work: {'; '.join(result.doubts.values())}")
    return result


def interleaved(
    targets: Sequence[Target], workload: Workload, rounds: int, price: float | None = None
) -> Generator[LoadResult, None, None]:
    """Every other round goes backwards, so that a steady drift favours no server."""
    for index, target in enumerate(targets):
        warm_up(target, workload.reseeded("warm-up", index), price)
    for round_ in range(rounds):
        for target in targets[:: -1 if round_ % 2 else 1]:
            disturbed = _await_idle(targets)
            result = measure(target, _in_round(workload, round_, target), price)
            speed = result.output_throughput
            log.info("Round %d of %d, %s: %.1f tokens/s", round_ + 1, rounds, target.label, speed)
            yield with_doubts(result, disturbed)


def _in_round(workload: Workload, round_: int, target: Target) -> Workload:
    if workload.ignore_eos:
        # Each run has fresh prompts of the same lengths, since two targets may be one server.
        return workload.reseeded(round_, target.label)
    # Here the prompts decide the work, so all servers get the same ones. Each round chooses anew
    # from a data set, so that an interval covers the luck of that choice.
    shape_seed = workload.shape_seed + round_
    return msgspec.structs.replace(workload.reseeded(round_), shape_seed=shape_seed)


def warm_up(target: Target, workload: Workload, price: float | None = None) -> None:
    """Makes a short untimed run, in which a server touches its memory and compiles lazily."""
    clients = workload.max_concurrency or _WARM_UP_PROMPTS
    short = msgspec.structs.replace(
        workload,
        num_prompts=min(workload.num_prompts, clients, _WARM_UP_PROMPTS),
        request_rate=None,
        turns=1,
        output_len=min(workload.output_len, _WARM_UP_TOKENS),
        own_output_lens=False,
    )
    if uvloop.run(run_load(target, short, needs_chips=price is not None)).cut_short:
        raise KeyboardInterrupt


def _await_idle(targets: Sequence[Target]) -> dict[str, str]:
    """Some servers spin for a while after their last request, which would slow the next server.
    Returns a doubt if one does not stop."""
    processes = [process for target in targets for process in process_tree(target.pid)]
    if len(targets) < 2 or not processes:
        return {}
    for _ in range(_IDLE_TRIES):
        before = cpu_seconds(processes)
        time.sleep(_IDLE_SECONDS)
        if cpu_seconds(processes) - before < _IDLE_SHARE * _IDLE_SECONDS:
            return {}
    log.warning(doubt := "a server keeps a core busy while it is idle, which slows the others")
    return {"busy neighbour": doubt}
