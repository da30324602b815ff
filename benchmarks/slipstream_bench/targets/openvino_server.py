"""Serves OpenVINO GenAI's continuous batching as OpenAI's streamed completions.

The package has no server of its own. This runs in the peer's environment, so it imports nothing of
ours. It adds as little as it can to a step: `tokenizers` makes the text, since the peer's own
detokenizer would run a model for every token.
"""

import argparse
import asyncio
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
import openvino  # type: ignore[import-not-found]
import openvino_genai as genai  # type: ignore[import-not-found]
from aiohttp import web
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

# A step blocks the event loop. These turns let it take in a whole new request before the next.
_LOOP_TURNS = 8
# Each maps a key of a request to OpenVINO's name for it.
_SETTINGS = {
    "max_tokens": "max_new_tokens",
    "seed": "rng_seed",
    **{x: x for x in ("ignore_eos", "temperature", "top_p", "top_k", "repetition_penalty")},
}


class _Server:
    def __init__(self, flags: argparse.Namespace) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = flags.cache_size
        scheduler.max_num_batched_tokens = flags.max_num_batched_tokens
        properties = {"INFERENCE_NUM_THREADS": flags.threads}
        properties |= dict(each.split("=", 1) for each in flags.property)
        self._pipeline = genai.ContinuousBatchingPipeline(
            flags.folder, scheduler, "CPU", properties
        )
        self._tokenizer = Tokenizer.from_file(str(flags.folder / "tokenizer.json"))
        self._name, self._ids = flags.name, itertools.count()
        self._has_work, self._stepped = asyncio.Event(), asyncio.Event()

    async def step_forever(self) -> None:
        while await self._has_work.wait():
            self._pipeline.step()
            if not self._pipeline.has_non_finished_requests():
                self._has_work.clear()
            self._stepped.set()
            self._stepped.clear()
            for _ in range(_LOOP_TURNS):
                await asyncio.sleep(0)

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": self._name, "owned_by": "openvino"}]})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body, response = await request.json(), web.StreamResponse()
        if isinstance(prompt := body["prompt"], str):
            prompt = self._tokenizer.encode(prompt).ids
        ids = openvino.Tensor(np.array([prompt], np.int64))  # [1, tokens]
        handle = self._pipeline.add_request(next(self._ids), ids, self._config(body))
        self._has_work.set()

        async def send(event: dict[str, Any]) -> None:
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        await response.prepare(request)
        count, texts = 0, DecodeStream(skip_special_tokens=True)
        while handle.can_read() or handle.get_status() == genai.GenerationStatus.RUNNING:
            if not handle.can_read():
                await self._stepped.wait()
                continue
            for output in handle.read().values():
                for token in output.generated_ids:
                    count += 1
                    await send({"choices": [{"text": texts.step(self._tokenizer, token) or ""}]})
        # OpenVINO drops a request that its cache cannot hold, which must not pass for an answer.
        reason = "length" if count == body["max_tokens"] else "stop"
        reason = reason if handle.get_status() == genai.GenerationStatus.FINISHED else "error"
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        await send({"choices": [{"text": "", "finish_reason": reason}], "usage": usage})
        return response

    def _config(self, body: dict[str, Any]) -> Any:
        config = self._pipeline.get_config()
        config.do_sample = bool(body.get("temperature"))
        for key, name in _SETTINGS.items():
            if body.get(key):
                setattr(config, name, body[key])
        return config


async def _serve(flags: argparse.Namespace) -> None:
    server, app = _Server(flags), web.Application()
    app.add_routes([web.get(path, server.models) for path in ("/health", "/v1/models")])
    app.add_routes([web.post("/v1/completions", server.complete)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, flags.host, flags.port).start()
    await server.step_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--name", required=True)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--cache-size", type=int, default=1, help="In GB.")
    parser.add_argument("--max-num-batched-tokens", type=int, default=256)
    parser.add_argument("--property", action="append", default=[], metavar="NAME=VALUE")
    asyncio.run(_serve(parser.parse_args()))
