"""The `compare` command."""

import contextlib
import dataclasses
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from slipstream_bench.commands import flags
from slipstream_bench.commands.load import refuse_failures
from slipstream_bench.commands.saving import result_saver
from slipstream_bench.load.client import KEY_VARIABLE
from slipstream_bench.load.generator import Target
from slipstream_bench.load.watch import local_server
from slipstream_bench.measures.load import interleaved
from slipstream_bench.reports.comparison import comparable, comparison
from slipstream_bench.results.files import collect, read_results
from slipstream_bench.results.records import LoadResult, of_type
from slipstream_bench.targets import commits, servers
from slipstream_engine.errors import SetupError

log = logging.getLogger(__name__)


@click.command(short_help="Compare servers, commits or stored results.")
@click.argument("sides", nargs=-1, required=True)
@click.option("--rounds", type=click.IntRange(min=2), default=6, help="Runs of each.")
@click.option("--model", help="The model to ask a server for, or for a commit to serve.")
@click.option(
    "--serve-flags",
    type=shlex.split,
    metavar="FLAGS",
    help="Flags of `slipstream serve`, for each commit.",
)
@flags.key_flag("Once for each URL, in their order, with - for none.", multiple=True)
@flags.server_flags
@flags.pace_flags
@flags.workload_flags
@flags.out_flag
def compare(sides: tuple[str, ...], **given: Any) -> None:
    """Compare servers, commits or stored results with the first of them.

    Each of SIDES is a URL, a commit (or . for the working tree), or a file or folder of results.
    Servers and commits take turns.

    \b
    Examples:
      slipstream-bench compare http://127.0.0.1:8000 http://127.0.0.1:8001
      slipstream-bench compare main . --model HuggingFaceTB/SmolLM2-135M-Instruct
      slipstream-bench compare before.json after.json
    """
    stored = [x for x in sides if x != commits.WORKING_TREE and Path(x).exists()]
    for side in sides:
        if not (side in stored or _is_url(side) or side == "." or commits.is_commit(side)):
            raise SetupError(
                f"{side} is no file or commit, and a URL starts with http:// or grpc://"
            )
    if not stored:
        _live(sides, **given)
    elif len(stored) < len(sides):
        raise click.UsageError("stored results cannot take turns with a server; use `run --out`")
    elif unused := [name.replace("_", "-") for name in given if flags.was_typed(name)]:
        raise click.UsageError(f"--{unused[0]} is for servers and commits, not stored results")
    else:
        sources = dict(zip(_distinct(sides), map(_whole_runs, sides), strict=True))
        texts = (comparison(each, paired=False) for each in comparable(sources))
        click.echo("\n\n".join(texts))


def _live(
    sides: Sequence[str],
    rounds: int,
    model: str | None,
    serve_flags: list[str] | None,
    api_key: Sequence[str],
    chips: int | None,
    timeout: float,
    out: Path | None,
    **given: Any,
) -> None:
    if len(sides) < 2:
        raise click.UsageError("give at least two servers or commits")
    if not model and not all(map(_is_url, sides)):
        raise click.UsageError("a commit needs --model, to serve it")
    workload, keys = flags.take_workload(given), iter(_keys(sides, api_key))
    # A result must hold no host name, so a URL is labelled by its position.
    labels = _distinct([f"server {n}" if _is_url(x) else x for n, x in enumerate(sides, 1)])

    def text(results: Sequence[LoadResult]) -> str:
        whole = {
            x: [run for run in results if run.label == x and not run.cut_short] for x in labels
        }
        if not (done := min(map(len, whole.values()))):
            return "No round reached its end, so there is nothing to compare."
        return comparison({x: runs[:done] for x, runs in whole.items()}, paired=True)

    save = result_saver([workload.dataset, workload.tokenizer], text, out)
    with contextlib.ExitStack() as stack:
        targets = []
        for side, label in zip(sides, labels, strict=True):
            if _is_url(side):
                log.info("%s is %s", label, side)
                target = Target(
                    url=side, api_key=next(keys), model=model, label=label, pid=local_server(side)
                )
            else:
                log.info("Starting %s", label)
                environment = stack.enter_context(commits.checked_out(side))
                launch = servers.slipstream(model or "", serve_flags or [], environment)
                target = stack.enter_context(servers.started(launch, label))
            targets.append(dataclasses.replace(target, chips=chips, timeout=timeout))
        refuse_failures(collect(interleaved(targets, workload, rounds), save))


def _keys(sides: Sequence[str], given: Sequence[str]) -> list[str | None]:
    """Returns one key for each URL, so that no server is sent another's key."""
    urls = sum(map(_is_url, sides))
    if not given or not (urls or flags.was_typed("api_key")):
        return [None] * urls
    if len(given) != urls:
        raise click.UsageError(
            f"each URL needs a key of its own (URLs: {urls}, keys: {len(given)}). Repeat "
            f"--api-key, or put spaces between the keys in {KEY_VARIABLE}; - stands for none"
        )
    return [None if key == "-" else key for key in given]


def _is_url(side: str) -> bool:
    return "://" in side


def _distinct(names: Sequence[str]) -> list[str]:
    return [x if x not in names[:at] else f"{x} ({at + 1})" for at, x in enumerate(names)]


def _whole_runs(path: str) -> list[LoadResult]:
    runs = of_type(LoadResult, read_results(Path(path)))
    if not (whole := [run for run in runs if not run.cut_short]):
        raise SetupError(f"{path} holds no run under load that reached its end")
    if len(whole) < len(runs):
        log.warning("%s: left out %d runs that were interrupted", path, len(runs) - len(whole))
    return whole
