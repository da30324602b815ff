"""Closed-loop load: a fixed number of clients, each sending anew as soon as it is answered."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from slipstream_bench.client import Answer, RequestFailed, api_root, complete, list_models
from slipstream_bench.workload import Workload, random_prompts
from slipstream_engine.errors import SetupError

_WARM_UP_LENGTH = 4


@dataclass(kw_only=True)
class Run:
    model: dict[str, Any]  # The server's entry in /v1/models.
    duration: float = 0
    answers: list[Answer] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


async def run_load(
    base_url: str,
    model_name: str | None,
    workload: Workload,
    *,
    timeout: float,
    lengths: Sequence[tuple[int, int]] = (),  # Of each prompt and answer, if they differ.
    on_request_done: Callable[[], None] = lambda: None,
) -> Run:
    root = api_root(base_url)
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("OPENAI_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    async with aiohttp.ClientSession(
        # aiohttp's default would cap the concurrency at 100. A kept connection that the server
        # has meanwhile closed would count as its failure.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=timeout),
        headers=headers,
    ) as session:
        run = Run(model=_choose(await list_models(session, root), model_name))
        vocab_size = run.model.get("slipstream", {}).get("vocab_size")
        warm_up, *prompts = random_prompts(workload, 1 + workload.num_prompts, vocab_size)

        async def send(prompt: list[int], length: int) -> Answer:
            body = {
                "model": run.model["id"],
                "prompt": prompt,
                "max_tokens": length,
                "temperature": workload.temperature,
                "ignore_eos": True,
            }
            return await complete(session, root, body)

        async def client() -> None:
            for prompt, (input_len, output_len) in unsent:
                try:
                    run.answers.append(await send(prompt[:input_len], output_len))
                except RequestFailed as error:
                    run.failures.append(str(error))
                on_request_done()

        try:
            await send(warm_up[:_WARM_UP_LENGTH], min(_WARM_UP_LENGTH, workload.output_len))
        except RequestFailed as error:
            raise SetupError(f"a trial request to {root}/completions failed: {error}") from error
        lengths = lengths or [(workload.input_len, workload.output_len)] * len(prompts)
        unsent = zip(prompts, lengths, strict=True)
        started = time.perf_counter()
        clients = min(workload.max_concurrency, workload.num_prompts)
        await asyncio.gather(*(client() for _ in range(clients)))
        run.duration = time.perf_counter() - started
    return run


def _choose(models: list[dict[str, Any]], name: str | None) -> dict[str, Any]:
    if name is None and not models:
        raise SetupError("the server lists no model; name one with --model")
    return next((model for model in models if name in (None, model["id"])), {"id": name})
