"""Checks the accuracy of the load generator and of `compare` on this machine.

Run it as `python -m slipstream_bench.calibrate`, with nothing else running.

The comparison with vLLM's tool in docs/benchmarking.md is run separately, with these commands in
turns. Give vLLM's tool a new seed for each run, or the prefix cache answers. The `vllm` command
that `make peers` installs does not start, so call `main` in `vllm.benchmarks.serve` there.

    slipstream-bench run --input-len 64 --output-len 64 --num-prompts 16 --max-concurrency 4
    vllm bench serve --base-url http://127.0.0.1:8000 --model HuggingFaceTB/SmolLM2-135M-Instruct \\
      --dataset-name random --random-input-len 64 --random-output-len 64 --num-prompts 16 \\
      --max-concurrency 4 --ignore-eos --temperature 0 --percentile-metrics ttft,tpot,itl,e2el \\
      --seed 11
"""

import dataclasses
import re
import sys

import click

from slipstream_bench.load.generator import Target
from slipstream_bench.load.workload import Workload
from slipstream_bench.measures.load import interleaved, measure_in_full
from slipstream_bench.reports.caveats import doubt_notes
from slipstream_bench.reports.comparison import comparison
from slipstream_bench.reports.tables import Table, number
from slipstream_bench.results.files import collect
from slipstream_bench.targets import servers
from slipstream_bench.targets.mock_server import FIRST_TOKEN_SECONDS, GAP_SECONDS
from slipstream_engine.errors import SetupError
from slipstream_server.cli.command import SETTINGS, run_command
from slipstream_server.processes.spawn import allow_open_files

_STREAMS, _WAVES, _TOKENS = 256, 8, 64
_TOLERANCE = 0.05
_STEP_MS, _SLOWDOWN, _ROUNDS = 20, 1.1, 6


def _is_accurate() -> bool:
    workload = Workload(num_prompts=_STREAMS * _WAVES, max_concurrency=_STREAMS, output_len=_TOKENS)
    mock = servers.Launch([sys.executable, "-P", "-m", "slipstream_bench.targets.mock_server"])
    with servers.started(mock, "the mock") as target:
        result = measure_in_full(target, workload)
    whole = FIRST_TOKEN_SECONDS + (_TOKENS - 1) * GAP_SECONDS
    seconds = {"ttft": FIRST_TOKEN_SECONDS, "tpot": GAP_SECONDS, "itl": GAP_SECONDS, "e2el": whole}
    truth = {"output_throughput": _STREAMS * _TOKENS / whole} | {
        f"{kind}_{name}_ms": 1000 * each
        for name, each in seconds.items()
        for kind in ("mean", "median", "p90", "p99")
    }
    errors, rows = [], []
    for key, true in truth.items():
        found = getattr(result, key)
        errors.append(error := found / true - 1)
        rows.append(
            {"Figure": key, "True": number(true), "Found": number(found), "Error": f"{error:+.1%}"}
        )
    click.echo(f"{Table(rows).markdown(aligned=True)}\n")
    for note in doubt_notes([result]):
        click.echo(f"{note}\n")
    return all(abs(error) <= _TOLERANCE for error in errors)


def _compared(first: Target, second: Target) -> str:
    workload = Workload(num_prompts=16, max_concurrency=16, input_len=32, output_len=_TOKENS)
    results = collect(interleaved([first, second], workload, _ROUNDS), lambda _: None)
    sides = {x.label or "": [y for y in results if y.label == x.label] for x in (first, second)}
    click.echo(f"{(text := comparison(sides, paired=True))}\n")
    return text


@click.command("calibrate", context_settings=SETTINGS)
def _calibrate() -> None:
    """Measure a mock of known timing. Then compare a server with itself, and with a slower one.

    \b
    Example:
      python -m slipstream_bench.calibrate
    """
    allow_open_files()
    checks = {f"the figures are within {_TOLERANCE:.0%}": _is_accurate()}
    with (
        servers.started(servers.mock_executor(1, _STEP_MS, 16), "as it is") as plain,
        servers.started(servers.mock_executor(1, _STEP_MS * _SLOWDOWN, 16), "slowed") as slowed,
    ):
        itself = _compared(plain, dataclasses.replace(plain, label="itself"))
        checks["a server is like itself"] = not re.search(", slower|, faster|no ratio", itself)
        checks["a slowdown of 10% is found"] = ", slower" in _compared(plain, slowed)
    if failed := [name for name, holds in checks.items() if not holds]:
        raise SetupError(f"these checks failed: {'; '.join(failed)}")
    click.echo(f"All hold: {', '.join(checks)}.")


if __name__ == "__main__":
    run_command(_calibrate)
