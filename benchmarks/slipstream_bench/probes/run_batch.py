"""What `slipstream run-batch` costs, beside the `LLM` class on the same work."""

import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from slipstream_bench.probes.rollouts import Figure
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_server import LLM
from slipstream_server.config.flags import build_options
from slipstream_server.config.options import ServerOptions
from slipstream_server.offline.arguments import check_options
from slipstream_server.offline.run_batch.job import run_batch

# There are twice as many lines as are submitted at once, so that reading later ones counts too.
_LINES, _SEQUENCES, _LENGTH = 64, 16, 128
_SETTINGS: dict[str, Any] = {"max_tokens": _LENGTH, "ignore_eos": True, "temperature": 0}


def run_batch_loss(engine: EngineSpec) -> Figure:
    """In percent of the class's throughput. Each turn loads the model anew, which is not timed."""
    engine = engine.with_flags(max_num_seqs=_SEQUENCES)
    prompts = [random.choices(range(engine.config.vocab_size), k=_LENGTH) for _ in range(_LINES)]
    # This order cancels a steady drift.
    times = [turn(engine, prompts) for turn in (_by_class, _by_file, _by_file, _by_class)]
    usual, own, tokens = times[0] + times[3], times[1] + times[2], 2 * _LINES * _LENGTH
    rates = {"LLM, tokens/s": tokens / usual, "run-batch, tokens/s": tokens / own}
    return 100 * (1 - usual / own), rates


def _by_class(engine: EngineSpec, prompts: list[list[int]]) -> float:
    with LLM(engine.model, **engine.flags) as llm:
        began = time.perf_counter()
        llm.generate(prompts, **_SETTINGS)
        return time.perf_counter() - began


def _by_file(engine: EngineSpec, prompts: list[list[int]]) -> float:
    flags, route = check_options(engine.flags), {"method": "POST", "url": "/v1/completions"}
    lines = (
        json.dumps(route | {"custom_id": str(at), "body": _SETTINGS | {"prompt": prompt}})
        for at, prompt in enumerate(prompts)
    )
    with tempfile.TemporaryDirectory() as folder:
        (requests := Path(folder, "in.jsonl")).write_text("\n".join(lines))
        summary = run_batch(
            engine.model,
            str(requests),
            str(requests.with_name("out.jsonl")),
            build_options(SourceOptions, flags),
            build_options(EngineOptions, flags),
            build_options(ServerOptions, flags),
        )
    if summary.failures:
        raise SetupError(f"run-batch refused {summary.failures} of {summary.lines} lines")
    return summary.seconds
