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
from slipstream_bench.qualify.stage import Findings, StageContext, start_checks
from slipstream_bench.recipes.schema import Flags
from slipstream_bench.results.doubts import fell_short
from slipstream_bench.results.records import Check
from slipstream_bench.targets import servers
from slipstream_bench.targets.engines import EngineSpec

LAYOUT_MODEL = "two-layers"
# No small real model has Llama's head size and also splits over eight chips.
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


def layout(flags: Flags, replicas: int, size: int, context: StageContext) -> Findings:
    """Dummy weights are the same on any number of chips, so all layouts must score alike."""
    (folder := context.folder / LAYOUT_MODEL).mkdir()
    (folder / "config.json").write_text(json.dumps(_LAYOUT_CONFIG))
    own = {
        "load_format": "dummy",
        "data_parallel_size": replicas,
        "tensor_parallel_size": size,
        "enable_prefix_caching": False,  # Otherwise the router would favour one replica.
    }
    with _serving(EngineSpec("", str(folder), flags | own), context) as (target, checks):
        yield from checks
        # The router sends each request to the replica with the least work.
        answers: list[tuple[float, ...]] = []
        with ThreadPoolExecutor(2 * replicas) as pool:
            for _ in range(_MOST_ROUNDS):
                answers += pool.map(_prompt_logprobs, [target.url] * 2 * replicas)
                if not (idle := replicas - _replicas_that_answered(target.url)):
                    break
            else:
                yield Check("replicas", "failed", f"{idle} of {replicas} never answered")
    scored = ((x.label, y.logprobs) for x in context.stages for y in x.checks if y.logprobs)
    label, expected = next(scored, ("its own first answer", answers[0]))
    found = [logprob for answer in answers for logprob in answer]
    yield (check := agreement("answers", found, expected * len(answers), f"against {label}"))
    if check.verdict == "passed" and expected is answers[0]:
        yield Check("baseline", "note", "later layouts are compared with this", logprobs=expected)


def load(engine: EngineSpec, workload: Workload, context: StageContext) -> Findings:
    with _serving(engine, context) as (target, checks):
        yield from checks
        warm_up(target, workload.reseeded("warm-up"))
        yield (result := measure(target, workload))
    yield Check(
        "requests",
        "failed" if fell_short([result]) else "passed",
        "; ".join([f"{result.completed} were answered", *result.doubts.values()]),
        {"output tokens/s": result.output_throughput},
    )


@contextlib.contextmanager
def _serving(engine: EngineSpec, context: StageContext) -> Iterator[tuple[Target, list[Check]]]:
    launch = context.on_working_kernels(engine).launch(
        max_restarts=0,  # A restart would hide the failure that we are looking for.
        # The server must time out, and name or work around what hangs, before this stage ends.
        start_timeout=round(max(_LEAST_START_TIMEOUT, 0.7 * context.seconds_left)),
    )
    start = time.monotonic()
    # The server stays in our process group, so it cannot outlive a SIGKILL and keep the chips.
    with servers.started(launch, "the server", log_file=context.log_file, detached=False) as target:
        seconds = time.monotonic() - start
        facts = servers.fetch_facts(target.url)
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
