"""A run's figures, and the versioned JSON that stores them.

Keys take the names that `vllm bench serve` gives them. A result holds no host name, path or key.
"""

import datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from slipstream_bench.load import Run
from slipstream_bench.workload import Workload
from slipstream_engine import host
from slipstream_engine.checkpoints.folder import read_json
from slipstream_engine.errors import SetupError

FORMAT_VERSION = 1


class Result(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int
    date: str
    label: str
    model_id: str
    workload: Workload
    client_machine: str
    server: dict[str, Any]  # Its own account of its device and settings, where it gives one.
    chips: int
    duration: float
    completed: int
    failed: int
    total_input_tokens: int
    total_cached_tokens: int
    total_output_tokens: int
    output_throughput: float
    total_token_throughput: float
    # None where no request succeeded, or none had a second token.
    mean_ttft_ms: float | None
    median_ttft_ms: float | None
    p99_ttft_ms: float | None
    mean_tpot_ms: float | None
    median_tpot_ms: float | None
    p99_tpot_ms: float | None


def summarize(run: Run, workload: Workload, *, label: str | None, chips: int | None) -> Result:
    """Failed requests add to the duration, and to nothing else."""
    answers = run.answers
    inputs = sum(answer.prompt_tokens for answer in answers)
    outputs = sum(answer.output_tokens for answer in answers)
    per_token = [
        (answer.last_token - answer.first_token) / (answer.output_tokens - 1)
        for answer in answers
        if answer.output_tokens > 1
    ]
    server = run.model.get("slipstream", {})
    model_id = run.model["id"]
    return Result(
        format_version=FORMAT_VERSION,
        date=datetime.date.today().isoformat(),
        label=label or str(run.model.get("owned_by", "server")),
        model_id=Path(model_id).name if model_id.startswith(("/", ".", "~")) else model_id,
        workload=workload,
        client_machine=f"{host.usable_cores()} cores of {host.processor_name()}",
        server=server,
        chips=chips or server.get("chips", 1),
        duration=run.duration,
        completed=len(answers),
        failed=len(run.failures),
        total_input_tokens=inputs,
        total_cached_tokens=sum(answer.cached_tokens for answer in answers),
        total_output_tokens=outputs,
        output_throughput=outputs / run.duration,
        total_token_throughput=(inputs + outputs) / run.duration,
        **_milliseconds("ttft", [answer.first_token for answer in answers]),
        **_milliseconds("tpot", per_token),
    )


def write_result(result: Result, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(result)) + b"\n")


def read_result(path: Path) -> Result:
    content = read_json(path)
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise SetupError(
            f"{path} has format_version {version}; this release reads {FORMAT_VERSION}"
        )
    try:
        return msgspec.convert(content, Result)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} is not a benchmark result: {error}") from error


def _milliseconds(name: str, seconds: list[float]) -> dict[str, Any]:
    figures = [None] * 3
    if seconds:
        figures = (1000 * np.array([np.mean(seconds), *np.percentile(seconds, [50, 99])])).tolist()
    kinds = ("mean", "median", "p99")
    return {f"{kind}_{name}_ms": figure for kind, figure in zip(kinds, figures, strict=True)}
