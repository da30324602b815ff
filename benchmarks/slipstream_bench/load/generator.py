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
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from slipstream_bench.load import grpc_client, openai_client
from slipstream_bench.load.client import (
    Content,
    LoadClient,
    LoadMessage,
    RequestFailed,
    ServedModel,
    Stream,
    TokenCounts,
    Tools,
)
from slipstream_bench.load.datasets import digest_of, has_text, read_dataset
from slipstream_bench.load.draft_counts import DraftCounts
from slipstream_bench.load.prompts import Conversation, make_prompts, plain_ids
from slipstream_bench.load.watch import ResourceMonitor, local_server
from slipstream_bench.load.workload import Workload
from slipstream_engine.errors import SetupError

Progress = Callable[[int, int], None]  # Takes the numbers of finished and of all requests.

EARLIER_TURN = "an earlier turn failed"

_TRIAL_LENGTH = 4
_TOKENS_A_WORD = 0.75  # A lower bound, since few tokenizers have a token for several words.
_LOOP_TURNS_TO_SEND = 5  # The event loop needs this many to connect and to write a request.


@dataclass(frozen=True, kw_only=True)
class Target:
    url: str
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None
    label: str | None = None
    chips: int | None = None
    timeout: float = 600
    pid: int | None = None  # The server's process, if we started it.
    facts: dict[str, Any] = field(default_factory=dict)  # Settings that it does not report.
    adapters: tuple[str, ...] = ()  # Its load is spread over these, unless a workload names others.

    @property
    def protocol(self) -> Literal["HTTP", "gRPC"]:
        return "gRPC" if self.url.startswith(grpc_client.SCHEME) else "HTTP"


class Answer(NamedTuple):
    """All the choices of a request. Times are seconds from when it was due."""

    first_token: float
    last_token: float
    gaps: NDArray[np.float64]  # [arrivals - choices], each within one choice
    usage: TokenCounts
    asked_tokens: int  # Over all its choices.
    sent_tokens: int | None = None  # Not known for a prompt of text.
    least_tokens: int = 0  # If the server counts fewer prompt tokens, it truncated the prompt.
    due: float = 0  # This one is from the start of the run.
    text_digest: bytes = b""
    choices: int = 1
    cut_choices: int = 0  # Those that the server said had reached the limit on their length.


@dataclass(kw_only=True)
class LoadRun:
    served: ServedModel
    chips: int | None
    dataset_sha256: str | None = None
    prompts_sha256: str | None = None
    skipped_prompts: int = 0
    doubts: dict[str, str] = field(default_factory=dict)
    duration: float = 0
    chats: int = 0
    last_due: float = 0  # When the last chat arrived, in seconds from the start.
    answers: list[Answer] = field(default_factory=list)
    failures: list[RequestFailed] = field(default_factory=list)
    cut_short: bool = False
    speculation: DraftCounts | None = None
    peak_memory_bytes: int | None = None
    front_end_cpu_seconds: float | None = None
    generator_cpu_share: float = 0
    generator_lag: float = 0
    send_delay: float = 0  # The total of the seconds by which requests were sent late.


async def run_load(
    target: Target,
    workload: Workload,
    progress: Progress = lambda *_: None,
    *,
    needs_chips: bool = False,
) -> LoadRun:
    """On a stop signal, returns the answers so far."""
    protocol = grpc_client if target.protocol == "gRPC" else openai_client
    dialogues = read_dataset(Path(workload.dataset)) if workload.dataset else []
    async with protocol.connect(target.url, workload, target.api_key) as client:
        served = await client.describe(target.model)
        chips = target.chips or served.facts.get("chips")
        vocab_size = served.facts.get("vocab_size")
        if not chips and (needs_chips or workload.per_chip):
            need = "--price" if needs_chips else "a workload for each chip"
            raise SetupError(
                f"{need} needs the number of chips, which the server does not report; give --chips"
            )
        adapters = workload.lora_modules or target.adapters
        workload = msgspec.structs.replace(workload.on(chips or 1), lora_modules=adapters)
        # Answers come back as text, so a prompt that includes earlier answers must be text.
        as_text = has_text(dialogues) if dialogues else workload.turns > 1
        as_text = as_text or workload.api == "chat"
        ids = list(plain_ids(vocab_size)[: min(_TRIAL_LENGTH, workload.input_len)])
        prompt: Content = "Hello" if as_text else ids
        trial = await _try_once(client, target, prompt, workload.output_len)
        for adapter in dict.fromkeys(adapters):
            await _try_once(client, target, prompt, 1, adapter)
        # The trial's count shows what the server's template adds to a prompt.
        room = served.max_model_len and served.max_model_len - (trial.prompt_tokens or 0)
        chats, skipped, doubts = make_prompts(
            workload, vocab_size, room=room, as_text=as_text, dialogues=dialogues
        )
        run = LoadRun(served=served, chips=chips, skipped_prompts=skipped, doubts=doubts)
        run.chats, run.last_due = len(chats), chats[-1].due
        if workload.dataset:  # Hash the file now, since it may change during the run.
            run.dataset_sha256 = hashlib.sha256(Path(workload.dataset).read_bytes()).hexdigest()
            run.prompts_sha256 = digest_of(dialogues)
        sender = _Sender(client, run, target.timeout, chats, progress, workload.api == "chat")
        drafted = await client.draft_counts()
        watch = ResourceMonitor(target.pid or local_server(target.url))
        gc.freeze()  # Otherwise a full collection would walk every prompt while tokens wait.
        watching = asyncio.create_task(watch.run())
        sending = asyncio.create_task(sender.send_all(workload))
        with on_stop_signals(lambda: sending.get_loop().call_soon_threadsafe(sending.cancel)):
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
        if drafted and not run.cut_short and (now := await client.draft_counts()):
            run.speculation = now.since(drafted)
    return run


@dataclass
class _Sender:
    client: LoadClient
    run: LoadRun
    timeout: float
    chats: list[Conversation]
    progress: Progress
    has_chats: bool  # The route takes messages, and not one prompt.

    async def send_all(self, workload: Workload) -> None:
        self._total = sum(len(chat.turns) for chat in self.chats)
        self.progress(0, self._total)
        free_clients = asyncio.Semaphore(workload.max_concurrency or len(self.chats))
        self._start = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for chat in self.chats:
                due = self._start + chat.due
                while (early := due - time.perf_counter()) > 0:
                    await asyncio.sleep(early)
                await free_clients.acquire()
                # In a closed loop, a request is timed from when a client is free. In an open loop
                # it is timed from its arrival, so a server that falls behind cannot hide the wait.
                if workload.max_concurrency and not workload.request_rate:
                    due = time.perf_counter()
                elif not workload.max_concurrency:
                    self.run.send_delay += time.perf_counter() - due
                task = group.create_task(self._converse(chat, due))
                task.add_done_callback(lambda _: free_clients.release())
                # Send each request before starting the next. Otherwise every request of a burst
                # would be charged for the time that we take to send all the others.
                for _ in range(_LOOP_TURNS_TO_SEND):
                    await asyncio.sleep(0)

    async def _converse(self, chat: Conversation, due: float) -> None:
        messages = [LoadMessage("system", chat.system)] if chat.system else []
        for index, turn in enumerate(chat.turns):
            is_logged = self.has_chats and chat.request and not index
            messages += chat.request if is_logged else [LoadMessage("user", turn.content)]
            stream = Stream()
            try:
                usage = await _send(
                    self.client,
                    messages,
                    turn.output_len,
                    stream,
                    self.timeout,
                    chat.tools,
                    chat.adapter,
                )
            except RequestFailed as error:
                unsent = RequestFailed(EARLIER_TURN, str(error))
                self.run.failures += [error, *[unsent] * (len(chat.turns) - index - 1)]
                self._ended()
                return
            sent = None if isinstance(turn.content, str) else len(chat.system) + len(turn.content)
            least = int(_TOKENS_A_WORD * len(str(turn.content).split())) if sent is None else sent
            answer = _answer_of(stream, usage, turn.output_len, due)
            self.run.answers.append(
                answer._replace(sent_tokens=sent, least_tokens=least, due=due - self._start)
            )
            messages.append(LoadMessage("assistant", "".join(stream.texts)))
            due = self._ended()

    def _ended(self) -> float:
        now = time.perf_counter()
        self.run.duration = now - self._start
        self.progress(len(self.run.answers) + len(self.run.failures), self._total)
        return now


def _answer_of(stream: Stream, usage: TokenCounts, output_len: int, due: float) -> Answer:
    choices = [stream, *stream.later_choices]
    # A server counts only the tokens of all choices together.
    most = output_len if stream.later_choices else usage.output_tokens
    times = [_token_times(choice, most) - due for choice in choices]  # [arrivals] for each
    texts = "\0".join("".join(choice.texts) for choice in choices)
    return Answer(
        first_token=min(each[0] for each in times),
        last_token=max(choice.arrivals[-1] for choice in choices) - due,
        gaps=np.concatenate([np.diff(each) for each in times]),
        usage=usage,
        asked_tokens=output_len * len(choices),
        text_digest=hashlib.sha256(texts.encode()).digest(),
        choices=len(choices),
        cut_choices=sum(choice.reached_limit for choice in choices),
    )


def _token_times(stream: Stream, tokens: int) -> NDArray[np.float64]:
    """A chunk without text counts as a token, unless there are more chunks than tokens. In that
    case the server sent an extra empty chunk at the start or the end, which is dropped."""
    first, last = 0, len(stream.texts)
    tokens = max(1, tokens)
    if last > tokens and not stream.texts[-1]:
        last -= 1
    while last - first > tokens and not stream.texts[first]:
        first += 1
    return np.array(stream.arrivals[first:last])


async def _send(
    client: LoadClient,
    messages: list[LoadMessage],
    max_tokens: int,
    stream: Stream,
    timeout: float,
    tools: Tools = (),
    adapter: str | None = None,
) -> TokenCounts:
    try:
        async with asyncio.timeout(timeout):
            return await client.send(messages, max_tokens, stream, tools, adapter)
    except TimeoutError as error:
        detail = f"no whole answer in {timeout:g} s; see --timeout"
        raise RequestFailed("timeout", detail) from error


async def _try_once(
    client: LoadClient, target: Target, prompt: Content, output_len: int, adapter: str | None = None
) -> TokenCounts:
    """Sends one short request first, so that a fault that all would share is reported once."""
    messages, length = [LoadMessage("user", prompt)], min(_TRIAL_LENGTH, output_len)
    try:
        return await _send(client, messages, length, Stream(), target.timeout, adapter=adapter)
    except RequestFailed as error:
        raise SetupError(f"a trial request to {target.url} failed: {error}") from error


def stop_signals() -> list[signal.Signals]:
    """Includes SIGHUP, which a dropped terminal sends, except under nohup."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hangs_up]


@contextlib.contextmanager
def on_stop_signals(handle: Callable[[], object]) -> Iterator[None]:
    """Only the main thread can set signal handlers, so this does nothing in another."""
    numbers = stop_signals() if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, lambda *_: handle()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
