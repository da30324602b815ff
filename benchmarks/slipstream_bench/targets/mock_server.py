"""A mock server with known timing, which shares no code with the generator or with our server.

It writes HTTP directly, since any time that it takes would be mistaken for the generator's error.
Run it as `python -m slipstream_bench.targets.mock_server --port PORT`.
"""

import argparse
import asyncio
import json
import re
from typing import Any

import uvloop

FIRST_TOKEN_SECONDS = 0.2
GAP_SECONDS = 0.05


def _event(content: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


_HEAD = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"
_OPENING, _TOKEN = (_event({"choices": [{"text": text}]}) for text in ("", " a"))
_LAST = _event({"choices": [{"text": " a", "finish_reason": "length"}]})


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self._transport, self._received, self._loop = transport, b"", asyncio.get_running_loop()

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, ended, body = self._received.partition(b"\r\n\r\n")
        length = re.search(rb"content-length: *(\d+)", head.lower())
        if ended and not length:
            self._end(_HEAD + b'{"data": [{"id": "mock"}]}')
        elif ended and length and len(body) == int(length[1]):
            self._first, self._request = self._loop.time() + FIRST_TOKEN_SECONDS, json.loads(body)
            self._transport.write(_HEAD + _OPENING)
            self._loop.call_at(self._first, self._token, 1)

    def _token(self, number: int) -> None:
        if self._transport.is_closing():
            return
        if number < self._request["max_tokens"]:
            self._transport.write(_TOKEN)
            self._loop.call_at(self._first + number * GAP_SECONDS, self._token, number + 1)
        else:
            usage = {"prompt_tokens": len(self._request["prompt"]), "completion_tokens": number}
            self._end(_LAST + _event({"choices": [], "usage": usage}))

    def _end(self, last: bytes) -> None:
        self._transport.write(last)
        self._transport.close()


async def _serve(port: int) -> None:
    loop = asyncio.get_running_loop()
    await (await loop.create_server(_Connection, "127.0.0.1", port, backlog=1024)).serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    uvloop.run(_serve(parser.parse_args().port))
