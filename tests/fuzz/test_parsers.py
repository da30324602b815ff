"""Our own parsers, on random and damaged input, against plain references.

Each runs a few hundred seeded cases, or with --fuzz-seconds for that long on a fresh seed.
"""

import asyncio
import contextlib
import io
import itertools
import json
import random
import time
from types import SimpleNamespace
from unittest import mock

import aiohttp
import pytest

from slipstream_bench.load import openai_client
from slipstream_bench.load.client import LoadMessage, RequestFailed, Stream
from slipstream_bench.load.workload import Workload
from slipstream_server.cli.chat.client import ChatError, Client
from slipstream_server.service.json_shape import shape_of
from slipstream_server.text.tokenizers.detokenizer import Detokenizer, StopStrings
from slipstream_server.text.tokenizers.tokenizer import load_tokenizer
from tests.server.text.tokenizers.test_sentencepiece import LLAMA, load
from tests.server.text.tools.test_output_parser import CALLS, NO_CALLS, read
from tests.support import tiny_model


@pytest.fixture
def cases(request):
    """Gives a generator of random numbers for each case. A failure prints its seed."""
    seconds, seeds = request.config.getoption("fuzz_seconds"), []

    def each():
        deadline, first = time.monotonic() + (seconds or 0), time.time_ns() if seconds else 0
        for count in itertools.count():
            if count >= 400 and time.monotonic() > deadline:
                return print(f"{count:,} cases")
            seeds[:] = [first + count]
            yield random.Random(first + count)

    yield each()
    print(f"The last seed was {seeds}")


def split(rng, whole):
    cuts = [0, *sorted(rng.choices(range(len(whole) + 1), k=rng.randrange(20))), len(whole)]
    return [whole[start:end] for start, end in itertools.pairwise(cuts)]


def damaged(rng, whole, additions):
    for _ in range(rng.randrange(5)):
        at, other = (rng.randrange(len(whole) + 1) for _ in range(2))
        added = rng.choice([*additions, whole[other : other + rng.randrange(40)]])
        whole = whole[:at] + added + whole[at + rng.choice([0, 0, 1, 5, 1000]) :]
    return whole


def any_json(rng, depth=0):
    kinds = [None, True, 0, -1.5, 2**70, "", 'a"\\', "[{,:é", "stop"]
    if depth < 4 and rng.random() < 0.5:
        items = [any_json(rng, depth + 1) for _ in range(rng.randrange(4))]
        return items if rng.random() < 0.5 else {f'k"{n}]': x for n, x in enumerate(items)}
    return rng.choice(kinds)


def test_stop_strings(cases):
    for rng in cases:
        letters = rng.choice(["ab", "aab", "abc😀"])
        stops = [
            "".join(rng.choices(letters, k=rng.randint(1, 9))) for _ in range(rng.randrange(5))
        ]
        text = expected = "".join(rng.choices(letters, k=rng.randrange(60)))
        for end in range(len(text) + 1):
            if ending := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                expected = text[: end - max(ending)]
                break
        filtered, sent, seen = StopStrings(stops), "", ""
        for part in split(rng, text):
            sent, seen = sent + filtered.add(part), seen + part
            if filtered.found:
                break
            could_grow = (x for x in range(len(seen)) if any(y.startswith(seen[x:]) for y in stops))
            assert sent == seen[: next(could_grow, None)]
        assert sent + filtered.flush() == expected


def test_streamed_text(cases, tiny_folder, tmp_path):
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(model_proto=LLAMA)
    kinds = [
        (load_tokenizer(tiny_folder), tiny_model.tokenizer().decode, 270, lambda byte: byte),
        (load(tmp_path), pieces.decode, len(pieces), lambda x: pieces.piece_to_id(f"<0x{x:02X}>")),
    ]
    for rng in cases:
        tokenizer, library, size, id_of = rng.choice(kinds)
        tokens = list(map(id_of, "".join(rng.choices("aé日😀 ", k=rng.randrange(12))).encode()))
        tokens = damaged(rng, tokens, [[rng.randrange(size)] for _ in range(4)])
        detokenizer = Detokenizer(tokenizer, starts_text=True)
        assert "".join(map(detokenizer.add, tokens)) + detokenizer.flush() == library(tokens)


def test_tool_calls(cases):
    marks = [*'§ "{}[]\\<,:\n', "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "</think>"]
    for rng in cases:
        call_format, text, *_ = rng.choice(CALLS + [x for x in NO_CALLS if len(x[1]) < 999])
        opening = rng.choice(["", "<think>\nhm\n</think>\n\n", "hm </think>"])
        text = damaged(rng, opening + text, [*marks, json.dumps(any_json(rng))])
        shape = {"reasoning": rng.choice(["never", "optional", "open"])}
        whole = read([text], call_format, **shape)
        assert read(split(rng, text), call_format, **shape) == whole, text
        assert all(name in ("f", "get.it") for name, _ in whole[2]), text
        json.dumps(whole, ensure_ascii=False).encode()  # It can be sent.


def as_the_load_generator_reads(parts):
    async def send():
        content = aiohttp.StreamReader(mock.Mock(), 2**16, loop=asyncio.get_running_loop())
        for part in parts:
            content.feed_data(part)
        content.feed_eof()
        response = SimpleNamespace(status=200, content=content)
        session = SimpleNamespace(post=lambda *_, **__: contextlib.nullcontext(response))
        client = openai_client.OpenAiClient(session, "", Workload())
        return await client.send([LoadMessage("user", "a")], 1, stream)

    stream = Stream()
    try:
        usage = asyncio.run(send())
    except RequestFailed:
        return None
    return "".join(stream.texts), usage


def as_the_terminal_reads(raw):
    client = Client("127.0.0.1:1", None)
    client._opener = SimpleNamespace(open=lambda *_, **__: io.BytesIO(raw))
    try:
        return "".join(piece.content + piece.reasoning for piece in client.answer({}))
    except ChatError:
        return None


def test_event_streams(cases):
    for rng in cases:
        words = rng.choices(["a", "é😀", "\n\n", "data: ", '"', "\u2028"], k=rng.randint(1, 6))
        events = [{"choices": [{"delta": {"content": word}}]} for word in words]
        events[-1]["choices"][0]["finish_reason"] = "stop"
        events.append({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 2}})
        is_sound = rng.random() < 0.3
        if not is_sound and rng.random() < 0.5:  # Well-formed, with one part of the wrong type.
            event = rng.choice(events[:-1])
            holder = rng.choice([event, event["choices"][0], event["choices"][0]["delta"]])
            holder[rng.choice([*holder, "error", "usage"])] = any_json(rng)
        ending, start = rng.choice(["\n\n", "\r\n\r\n", "\n\n: ping\n\n"]), rng.choice(["", " "])
        lines = [*(json.dumps(event, ensure_ascii=False) for event in events), "[DONE]"]
        raw = "".join(f"data:{start}{line}{ending}" for line in lines).encode()
        if not is_sound:
            raw = damaged(rng, raw, [b"\n", b"\xff", b"data:", b'"', b"null", b"[" * 2000])
        found, typed = as_the_load_generator_reads([raw]), as_the_terminal_reads(raw)
        assert as_the_load_generator_reads(split(rng, raw)) == found
        if is_sound:
            assert found[0] == typed == "".join(words)


def test_the_shape_of_json(cases, monkeypatch):
    def plain(value):
        if not isinstance(value, dict | list):
            return 0, 0
        inner = list(map(plain, value.values() if isinstance(value, dict) else value))
        deepest = max((depth for depth, _ in inner), default=0)
        more = 32 + 3 * len(value) if isinstance(value, dict) else 0
        return 1 + deepest, max(1, len(value)) + more + sum(count for _, count in inner)

    monkeypatch.setattr("slipstream_server.service.json_shape._AT_ONCE", 7)
    for rng in cases:
        assert shape_of(json.dumps(value := any_json(rng)).encode()) == plain(value)
