"""The `slipstream-bench` command."""

import os
import secrets
from collections import Counter
from pathlib import Path
from typing import Any

import click
import uvloop
from rich.console import Console
from rich.progress import Progress

from slipstream_bench.load import Run, run_load
from slipstream_bench.report import describe, markdown_table
from slipstream_bench.results import read_result, summarize, write_result
from slipstream_bench.workload import Workload
from slipstream_engine.errors import SetupError
from slipstream_server.command import SETTINGS, allow_open_files, run_command

_COUNT = click.IntRange(min=1)


@click.group("slipstream-bench", context_settings=SETTINGS)
def _bench() -> None:
    """Measure an LLM server."""


@_bench.command()
@click.option("--base-url", default="http://127.0.0.1:8000", help="With or without /v1.")
@click.option("--model", help="The model to ask for.  [default: the server's first]")
@click.option("--input-len", type=_COUNT, default=128, help="Random token ids in each prompt.")
@click.option("--output-len", type=_COUNT, default=128, help="Tokens in each answer.")
@click.option("--num-prompts", type=_COUNT, default=32, help="Requests in all.")
@click.option("--max-concurrency", type=_COUNT, default=16, help="Requests at once.")
@click.option("--temperature", type=click.FloatRange(min=0), default=0.0, help="0 is greedy.")
@click.option("--seed", type=int, help="Of the prompts.  [default: new, so that no cache has them]")
@click.option("--chips", type=_COUNT, help="To divide by.  [default: what the server says, or 1]")
@click.option("--label", help="The server's name in tables.")
@click.option("--timeout", type=click.FloatRange(min=1), default=600, help="Seconds a request.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Save the result.")
def run(
    base_url: str,
    model: str | None,
    seed: int | None,
    chips: int | None,
    label: str | None,
    timeout: float,
    out: Path | None,
    **shape: Any,
) -> None:
    """Put closed-loop load on any OpenAI-compatible server.

    OPENAI_API_KEY is sent if it is set. The exit status is 1 if any request failed.

    \b
    Example:
      slipstream-bench run --input-len 128 --output-len 128 --num-prompts 32 --max-concurrency 16
    """
    if out and not os.access(out if out.exists() else out.parent, os.W_OK):
        raise SetupError(f"--out {out}: the folder does not exist, or cannot be written to")
    allow_open_files()
    workload = Workload(seed=secrets.randbits(32) if seed is None else seed, **shape)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Requests", total=workload.num_prompts)
        measured = uvloop.run(
            run_load(
                base_url,
                model,
                workload,
                timeout=timeout,
                on_request_done=lambda: progress.advance(bar),
            )
        )
    result = summarize(measured, workload, label=label, chips=chips)
    click.echo(describe(result))
    if out:
        write_result(result, out)
    _report_trouble(measured, workload)


@_bench.command()
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
def report(files: tuple[Path, ...]) -> None:
    """Print saved results as a Markdown table, with the median of repeated runs.

    \b
    Example:
      slipstream-bench report benchmarks/results/*.json
    """
    click.echo(markdown_table([read_result(path) for path in files]))


def _report_trouble(measured: Run, workload: Workload) -> None:
    if short := sum(answer.output_tokens != workload.output_len for answer in measured.answers):
        click.echo(
            f"Warning: {short} answers were not {workload.output_len} tokens long; "
            "the server may not know ignore_eos.",
            err=True,
        )
    if measured.failures:
        cause, count = Counter(measured.failures).most_common(1)[0]
        raise SetupError(f"{len(measured.failures)} requests failed, {count} of them with: {cause}")


def main() -> None:
    run_command(_bench)
