"""A server whose timing is known, and which shares no code with the generator or with ours.

Run it as `python -m slipstream_bench.timed_mock --port PORT`.
"""

import argparse
import asyncio
import json
from typing import Any

import uvloop
from aiohttp import web

FIRST_TOKEN_SECONDS = 0.2
GAP_SECONDS = 0.05


def _event(content: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


_OPENING, _TOKEN = (_event({"choices": [{"text": text}]}) for text in ("", " a"))
_LAST = _event({"choices": [{"text": " a", "finish_reason": "length"}]})


async def _complete(request: web.Request) -> web.StreamResponse:
    clock = asyncio.get_running_loop().time
    first, body = clock() + FIRST_TOKEN_SECONDS, await request.json()
    count, response = body["max_tokens"], web.StreamResponse()
    await response.prepare(request)
    await response.write(_OPENING)
    for index in range(count):
        await asyncio.sleep(first + index * GAP_SECONDS - clock())  # So lateness does not add up.
        await response.write(_TOKEN if index < count - 1 else _LAST)
    usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": count}
    await response.write(_event({"choices": [], "usage": usage}))
    return response


async def _models(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "mock"}]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    app = web.Application()
    app.add_routes([web.get("/health", _models), web.get("/v1/models", _models)])
    app.add_routes([web.post("/v1/completions", _complete)])
    port, loop = parser.parse_args().port, uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=port, backlog=1024, access_log=None, loop=loop)
