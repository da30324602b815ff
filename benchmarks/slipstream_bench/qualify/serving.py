"""The stages that start a real server: one for each layout, and one under load."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from slipstream_bench.load.generator import Target
from slipstream_bench.load.workload import Workload
from slipstream_bench.measures.load import measure, warm_up
from slipstream_bench.qualify.logprobs import agreement
from slipstream_bench.qualify.stage import Findings, Turn, start_checks
from slipstream_bench.recipes.schema import Flags, as_arguments
from slipstream_bench.results.doubts import fell_short
from slipstream_bench.results.records import Check
from slipstream_bench.targets import servers
from slipstream_bench.targets.engines import Engine

LAYOUT_MODEL = "two-layers"
# It loads at once, has Llama's head size, and splits over eight chips, as no small real model does.
_LAYOUT_CONFIG = {
    "model_type": "llama",
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 256,
    "eos_token_id": 1,
}
_PROMPT = [(37 * index**2 + 11) % 4093 for index in range(40)]
_LEAST_START_TIMEOUT = 180  # A third of it is for opening the chips.
_MOST_ROUNDS = 20


def layout(flags: Flags, replicas: int, size: int, turn: Turn) -> Findings:
    """Dummy weights are the same on any number of chips, so all layouts must score alike."""
    (folder := turn.folder / LAYOUT_MODEL).mkdir()
    (folder / "config.json").write_text(json.dumps(_LAYOUT_CONFIG))
    own = {
        "load_format": "dummy",
        "data_parallel_size": replicas,
        "tensor_parallel_size": size,
        "enable_prefix_caching": False,  # Or the router would favour one replica.
    }
    with _serving(Engine("", str(folder), flags | own), turn) as (target, checks):
        yield from checks
        # The router gives each to the replica with the least work.
        answers: list[tuple[float, ...]] = []
        with ThreadPoolExecutor(2 * replicas) as pool:
            for _ in range(_MOST_ROUNDS):
                answers += pool.map(_prompt_logprobs, [target.url] * 2 * replicas)
                if not (idle := replicas - _replicas_that_answered(target.url)):
                    break
            else:
                yield Check("replicas", "failed", f"{idle} of {replicas} never answered")
    scored = ((x.label, y.logprobs) for x in turn.stages for y in x.checks if y.logprobs)
    label, expected = next(scored, ("its own first answer", answers[0]))
    found = [logprob for answer in answers for logprob in answer]
    yield (check := agreement("answers", found, expected * len(answers), f"against {label}"))
    if check.verdict == "passed" and expected is answers[0]:
        yield Check("baseline", "note", "later layouts are held against this", logprobs=expected)


def load(engine: Engine, workload: Workload, turn: Turn) -> Findings:
    with _serving(engine, turn) as (target, checks):
        yield from checks
        warm_up(target, workload.fresh("warm-up"))
        yield (result := measure(target, workload))
    yield Check(
        "requests",
        "failed" if fell_short([result]) else "passed",
        "; ".join([f"{result.completed} were answered", *result.doubts.values()]),
        {"output tokens/s": result.output_throughput},
    )


@contextlib.contextmanager
def _serving(engine: Engine, turn: Turn) -> Iterator[tuple[Target, list[Check]]]:
    own = {
        "max_restarts": 0,  # A restart would hide the failure that we are looking for.
        # The server must name a stage that hangs, or fall back from it, before this one ends.
        "start_timeout": round(max(_LEAST_START_TIMEOUT, 0.7 * turn.seconds_left)),
    }
    arguments = as_arguments(turn.on_working_kernels(engine).flags | own)
    launch, start = servers.slipstream(engine.model, arguments), time.monotonic()
    # In our own process group, it cannot outlive a SIGKILL of the run and keep the chips.
    with servers.started(launch, "the server", log_file=turn.log_file, detached=False) as target:
        seconds = time.monotonic() - start
        facts = json.loads(servers.fetch(f"{target.url}/v1/models"))["data"][0]["slipstream"]
        shape = "replicas: {replicas}, devices: {chips} x {device}, kernels: {kernels}"
        ready = Check("start", "passed", shape.format(**facts), {"seconds": seconds})
        yield target, [ready, *start_checks(facts)]


def _replicas_that_answered(url: str) -> int:
    families = text_string_to_metric_families(servers.fetch(f"{url}/metrics").decode())
    (tokens,) = (x for x in families if x.name == "slipstream_generated_tokens")
    return sum(sample.value > 0 for sample in tokens.samples)


def _prompt_logprobs(url: str) -> tuple[float, ...]:
    body: dict[str, Any] = {"prompt": _PROMPT, "echo": True, "logprobs": 0, "max_tokens": 8}
    reply = json.loads(servers.fetch(f"{url}/v1/completions", body | {"ignore_eos": True}))
    scores = reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(_PROMPT)]
    return tuple(math.nan if x is None else x for x in scores)
