"""The `slipstream-bench` command."""

import signal

import click

from slipstream_bench.commands import compare, engine, flags, load, qualify, size, summary
from slipstream_bench.common.progress import show_progress
from slipstream_bench.load.generator import stop_signals
from slipstream_server.cli.command import SETTINGS, run_command
from slipstream_server.processes.spawn import allow_open_files


@click.group(
    "slipstream-bench",
    cls=flags.TakesAdapterNames,
    context_settings=SETTINGS,
    commands=[
        load.run,
        load.sweep,
        engine.step,
        compare.compare,
        engine.project,
        size.size,
        qualify.qualify,
        summary.reproduce,
        summary.report,
    ],
)
def _bench() -> None:
    """Measure an LLM server, and turn the results into tables.

    \b
    Example:
      slipstream-bench run --base-url http://127.0.0.1:8000
    """


def main() -> None:
    show_progress()
    allow_open_files()
    # Treat every stop signal as Ctrl-C, which stops our servers and saves what was measured.
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)
    run_command(_bench)
