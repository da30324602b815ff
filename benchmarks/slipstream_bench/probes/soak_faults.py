"""What the soak adds to ordinary traffic: agents' odd requests, and clients that misbehave."""

import contextlib
import os
import random
import socket
import tempfile
from collections.abc import Iterator
from typing import Any

from slipstream_bench.probes.unread import post_and_never_read
from slipstream_bench.targets.servers import Launch
from slipstream_engine.errors import SetupError

_CHAT = "/v1/chat/completions"
_USER = {"role": "user", "content": "Hi"}
_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_CUT_HISTORY = [
    _USER,
    {"role": "assistant", "content": "Wait.", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "cut \ud83d"},
    _USER,
]
_LOOSE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": _LOOSE}}]
_ODD_REQUESTS: list[tuple[str, dict[str, Any]]] = [
    (_CHAT, {"messages": _CUT_HISTORY}),
    (_CHAT, {"messages": [_USER], "stop": ["\n<|im_start|>"], "return_token_ids": True}),
    (_CHAT, {"messages": [_USER], "tools": _TOOLS, "tool_choice": "required"}),
    ("/v1/responses", {"input": "Hi", "tools": [{"type": "web_search"}]}),
    ("/v1/completions", {"prompt": "Hi", "guided_choice": [f"word{n}" for n in range(2000)]}),
]
_CHOICES = 8
UNREAD_COMPLETIONS = 2 * _CHOICES  # The server may finish so many for each `misbehaving`.


def odd_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    """Returns a path and a body that the server must answer."""
    path, body = rng.choice(_ODD_REQUESTS)
    return path, body | {"max_output_tokens" if "input" in body else "max_tokens": 2}


@contextlib.contextmanager
def misbehaving(url: str, grpc_address: str) -> Iterator[None]:
    """Clients that hang up on large work, that never read, and that never speak."""
    scored = {"prompt": list(range(1000, 1040)), "echo": True, "logprobs": 20, "max_tokens": 1}
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            post_and_never_read(url, "/tokenize", {"prompt": "word " * 15_000}).close()
        for stream in (False, True):
            body = scored | {"n": _CHOICES, "stream": stream}
            stack.enter_context(post_and_never_read(url, "/v1/completions", body))
        for address in (url, grpc_address):
            port = int(address.rpartition(":")[2])
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        yield


@contextlib.contextmanager
def with_unread_log(launch: Launch) -> Iterator[Launch]:
    """Gives the server a pipe for its stderr, which is read only to explain a failure."""
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(pipe := f"{folder}/log")
        with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as log:
            redirect = ["sh", "-c", 'exec "$@" 2>"$0"', pipe]
            try:
                yield launch._replace(command=[*redirect, *launch.command])
            except SetupError as error:
                lines = (log.read() or b"").decode(errors="replace").splitlines()
                raise SetupError(f"{error}{' '.join(lines[-3:])}") from error
