"""Sends a workload's conversations when they are due, and times the answers."""

import asyncio
import contextlib
import gc
import hashlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slipstream_bench.load import grpc_client, openai_client
from slipstream_bench.load.client import Client, Message, RequestFailed, Served, Stream, Usage
from slipstream_bench.load.prompts import Content, Conversation, make_prompts, plain_ids
from slipstream_bench.load.watch import Watch, local_server
from slipstream_bench.load.workload import Workload
from slipstream_engine.errors import SetupError

Progress = Callable[[int, int], None]  # Requests that have ended, and all of them.

EARLIER_TURN = "an earlier turn failed"

_TRIAL_LENGTH = 4
_TOKENS_A_WORD = 0.75  # At the least. Few tokenizers have a token for several words.
_LOOP_TURNS_TO_SEND = 5  # To connect, and to write a request.


@dataclass(frozen=True, kw_only=True)
class Target:
    url: str
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None
    label: str | None = None
    chips: int | None = None
    timeout: float = 600
    pid: int | None = None  # Of a server that we started.
    facts: dict[str, Any] = field(default_factory=dict)  # What we know and it does not say.


class Answer(NamedTuple):
    """Times are seconds from when the request was due."""

    first_token: float
    last_token: float
    gaps: NDArray[np.float64]  # [arrivals - 1]
    usage: Usage
    asked_tokens: int
    sent_tokens: int | None = None  # Not known for a prompt of text.
    least_tokens: int = 0  # A server that counts fewer in the prompt has cut it.


@dataclass(kw_only=True)
class Run:
    served: Served
    chips: int | None
    dataset_sha256: str | None = None
    skipped_prompts: int = 0
    doubts: dict[str, str] = field(default_factory=dict)
    duration: float = 0
    answers: list[Answer] = field(default_factory=list)
    failures: list[RequestFailed] = field(default_factory=list)
    cut_short: bool = False
    peak_memory_bytes: int | None = None
    front_end_cpu_seconds: float | None = None
    generator_cpu_share: float = 0
    generator_lag: float = 0
    send_delay: float = 0  # The sum of the times by which we sent requests late.


async def run_load(
    target: Target,
    workload: Workload,
    progress: Progress = lambda *_: None,
    *,
    needs_chips: bool = False,
) -> Run:
    """On a signal to stop, returns what it has."""
    protocol = grpc_client if target.url.startswith(grpc_client.SCHEME) else openai_client
    async with protocol.connect(target.url, workload, target.api_key) as client:
        served = await client.describe(target.model)
        chips, vocab_size = (
            target.chips or served.facts.get("chips"),
            served.facts.get("vocab_size"),
        )
        if not chips and (needs_chips or workload.per_chip):
            need = "--price" if needs_chips else "a workload for each chip"
            raise SetupError(
                f"{need} needs the number of chips, which the server does not report; give --chips"
            )
        workload = workload.on(chips or 1)
        # An answer comes back as text, so a history that holds one is text.
        as_text = workload.api == "chat" or workload.turns > 1 or bool(workload.dataset)
        ids = list(plain_ids(vocab_size)[: min(_TRIAL_LENGTH, workload.input_len)])
        trial = await _try_once(client, target, "Hello" if as_text else ids, workload.output_len)
        # The trial's count shows what the server's template adds to a prompt.
        room = served.max_model_len and served.max_model_len - (trial.prompt_tokens or 0)
        chats, skipped, doubts = make_prompts(workload, vocab_size, room=room, as_text=as_text)
        run = Run(served=served, chips=chips, skipped_prompts=skipped, doubts=doubts)
        if workload.dataset:  # Now, since the file may change or go while the run lasts.
            run.dataset_sha256 = hashlib.sha256(Path(workload.dataset).read_bytes()).hexdigest()
        sender = _Sender(client, run, target.timeout, chats, progress)
        watch = Watch(target.pid or local_server(target.url))
        gc.freeze()  # Or a full collection would walk every prompt, while tokens wait.
        watching = asyncio.create_task(watch.run())
        sending = asyncio.create_task(sender.send_all(workload))
        with _on_signals(sending.cancel):
            await asyncio.wait([sending])
        watching.cancel()
        gc.unfreeze()
        run.cut_short = sending.cancelled()
        if not run.cut_short:
            sending.result()
        watch.sample_memory()
        run.peak_memory_bytes = watch.peak_memory_bytes
        run.front_end_cpu_seconds = watch.front_end_cpu_seconds
        run.generator_cpu_share, run.generator_lag = watch.generator_cpu_share, watch.generator_lag
    return run


class _Sender:
    def __init__(
        self,
        client: Client,
        run: Run,
        timeout: float,
        chats: list[Conversation],
        progress: Progress,
    ) -> None:
        self._client, self._run, self._timeout, self._chats = client, run, timeout, chats
        self._progress, self._total = progress, sum(len(chat.turns) for chat in chats)
        self._start = 0.0

    async def send_all(self, workload: Workload) -> None:
        self._progress(0, self._total)
        places = asyncio.Semaphore(workload.max_concurrency or len(self._chats))
        self._start = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for chat in self._chats:
                due = self._start + chat.due
                while (early := due - time.perf_counter()) > 0:
                    await asyncio.sleep(early)
                await places.acquire()
                # In a closed loop a request is due when a client is free. An arrival is due when
                # it arrives, so a server that falls behind cannot hide the wait.
                if workload.max_concurrency and not workload.request_rate:
                    due = time.perf_counter()
                elif not workload.max_concurrency:
                    self._run.send_delay += time.perf_counter() - due
                talking = group.create_task(self._converse(chat, due))
                talking.add_done_callback(lambda _: places.release())
                # One at a time, or each request of a burst would be charged for our sending of
                # all the others.
                for _ in range(_LOOP_TURNS_TO_SEND):
                    await asyncio.sleep(0)

    async def _converse(self, chat: Conversation, due: float) -> None:
        run, messages = self._run, [Message("system", chat.system)] if chat.system else []
        for index, turn in enumerate(chat.turns):
            messages.append(Message("user", turn.content))
            stream = Stream()
            try:
                usage = await _send(self._client, messages, turn.output_len, stream, self._timeout)
            except RequestFailed as error:
                unsent = RequestFailed(EARLIER_TURN, str(error))
                run.failures += [error, *[unsent] * (len(chat.turns) - index - 1)]
                self._ended()
                return
            sent = None if isinstance(turn.content, str) else len(chat.system) + len(turn.content)
            times = _token_times(stream, usage.output_tokens) - due  # [arrivals]
            end = stream.arrivals[-1] - due
            least = int(_TOKENS_A_WORD * len(str(turn.content).split())) if sent is None else sent
            run.answers.append(
                Answer(times[0], end, np.diff(times), usage, turn.output_len, sent, least)
            )
            messages.append(Message("assistant", "".join(stream.texts)))
            due = self._ended()

    def _ended(self) -> float:
        now = time.perf_counter()
        self._run.duration = now - self._start
        self._progress(len(self._run.answers) + len(self._run.failures), self._total)
        return now


def _token_times(stream: Stream, tokens: int) -> NDArray[np.float64]:
    """Chunks without text are tokens too, unless there are more chunks than tokens. Then the
    server announced its end, or its start, in a chunk of its own."""
    first, last = 0, len(stream.texts)
    tokens = max(1, tokens)
    if last > tokens and not stream.texts[-1]:
        last -= 1
    while last - first > tokens and not stream.texts[first]:
        first += 1
    return np.array(stream.arrivals[first:last])


async def _send(
    client: Client, messages: list[Message], max_tokens: int, stream: Stream, timeout: float
) -> Usage:
    try:
        async with asyncio.timeout(timeout):
            return await client.send(messages, max_tokens, stream)
    except TimeoutError as error:
        raise RequestFailed(
            "timeout", f"no whole answer in {timeout:g} s; see --timeout"
        ) from error


async def _try_once(client: Client, target: Target, prompt: Content, output_len: int) -> Usage:
    """So that what would fail every request is said once, and at once."""
    length = min(_TRIAL_LENGTH, output_len)
    try:
        return await _send(client, [Message("user", prompt)], length, Stream(), target.timeout)
    except RequestFailed as error:
        raise SetupError(f"a trial request to {target.url} failed: {error}") from error


def stop_signals() -> list[signal.Signals]:
    """A dropped terminal stops a run too, except under nohup."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hangs_up]


@contextlib.contextmanager
def _on_signals(act: Callable[[], object]) -> Iterator[None]:
    loop, is_main = (
        asyncio.get_running_loop(),
        threading.current_thread() is threading.main_thread(),
    )
    numbers = stop_signals() if is_main else []
    before = {x: signal.signal(x, lambda *_: loop.call_soon_threadsafe(act)) for x in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
