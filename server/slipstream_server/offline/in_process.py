"""The replicas of an `LLM` that has `devices`, and what a trainer does to them between calls."""

import contextlib
import functools
import gc
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_engine.platform import progress
from slipstream_server import worker
from slipstream_server.config.options import ServerOptions
from slipstream_server.offline.opening import PreparedModel, Restarts
from slipstream_server.processes.channel import start_thread
from slipstream_server.replica.thread import ReplicaThread
from slipstream_server.routing.replica_client import ReplicaClient
from slipstream_server.service.draft_vocabulary import check_draft_model
from slipstream_server.service.model_text import check_tokenizer

T = TypeVar("T")


class InProcess:
    """Calls run together, and a change runs alone. So all of a call's answers have one version."""

    _engine: "worker.InProcessEngine"

    def __init__(self) -> None:
        self.version = 0
        self._replicas: list[ReplicaThread] = []
        self._is_asleep = self._is_closed = False
        # A change holds the gate while it waits for the running calls, so new ones wait for it.
        self._gate, self._calls, self._call_ended = threading.Lock(), 0, threading.Condition()
        # malloc keeps freed memory for each thread, so a new one for each update would pile it up.
        self._changer = ThreadPoolExecutor(1, "slipstream-changes")

    @contextlib.contextmanager
    def open(
        self,
        model: PreparedModel,
        devices: Any,
        source: SourceOptions,
        engine: EngineOptions,
        options: ServerOptions,
        restarts: Restarts,
    ) -> Iterator[list[ReplicaClient]]:
        checkpoint, read_adapter = model.checkpoint, model.adapters.read_files
        check_tokenizer(checkpoint, engine)
        check_draft_model(checkpoint, engine)
        self._engine = _load(lambda: worker.open_in_process(checkpoint, source, engine, devices))
        try:
            fail = functools.partial(setattr, restarts, "failure")
            for executor in self._engine.executors:
                self._replicas.append(ReplicaThread(executor, options, read_adapter, fail))
            yield [ReplicaClient(x.listener.client_end, x.engine) for x in self._replicas]
        finally:
            self._is_closed = True
            self._changer.shutdown(wait=False)
            with self._gate:  # An update may be writing to the memory that this frees.
                for replica in self._replicas:
                    replica.stop()
                self._engine.close()

    @contextlib.contextmanager
    def generating(self) -> Iterator[int]:
        """Gives the version of the weights, which stay as they are within the block."""
        with self._gate, self._call_ended:
            if self._is_asleep:
                raise RuntimeError("this LLM is asleep; call wake_up() first")
            if self._engine.unwritten:
                raise RuntimeError("an update failed part of the way; pass its tensors again")
            self._calls += 1
        try:
            yield self.version
        finally:
            with self._call_ended:
                self._calls -= 1
                self._call_ended.notify_all()

    def update_weights(self, weights: Any) -> int:
        def update(checked: Any) -> int:
            with self._paused():
                try:
                    self._engine.apply(checked)
                except Exception as error:
                    raise RuntimeError(
                        f"the update failed part of the way ({first_line(error)}); "
                        "this LLM answers again once those tensors have been passed again"
                    ) from error
                self.version += 1
            return self.version

        return self._change(update, lambda: self._engine.check(weights))

    def sleep(self) -> None:
        def sleep(_: None) -> None:
            with self._paused():
                self._is_asleep = True
                self._engine.sleep()

        self._change(sleep)

    def wake_up(self) -> None:
        def wake_up(_: None) -> None:
            if self._is_asleep:
                with self._paused():
                    self._engine.wake_up()
                    self._is_asleep = False

        self._change(wake_up)

    def reset_prefix_cache(self) -> None:
        def reset(_: None) -> None:
            with self._paused():
                pass

        self._change(reset)

    def _change(self, work: Callable[[Any], T], check: Callable[[], Any] = lambda: None) -> T:
        """Ctrl-C cancels a change that has not begun, and waits for one that has.

        A change that went on behind the caller's back would read arrays that are no longer valid.
        """
        permit: Future[None] = Future()  # Either this thread cancels it, or the other one uses it.

        def alone() -> T:
            with self._gate:
                with self._call_ended:
                    self._call_ended.wait_for(lambda: permit.cancelled() or not self._calls)
                if self._is_closed:
                    raise RuntimeError("this LLM is closed")
                checked = None if permit.cancelled() else check()
                if not permit.set_running_or_notify_cancel():
                    raise CancelledError
                return work(checked)

        outcome: Future[T] = Future()
        try:
            self._changer.submit(_settle, outcome, alone)
            return outcome.result()
        finally:
            if not permit.cancel():
                wait([outcome])
            with self._call_ended:
                self._call_ended.notify_all()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Requests of an interrupted call may still be on their way, so the loops must wait too.

        The prefix cache is empty afterwards.
        """
        try:
            for replica in self._replicas:
                replica.pause()
            yield
        finally:
            for replica in () if self._is_asleep else self._replicas:
                replica.resume()


def _load(work: Callable[[], "worker.InProcessEngine"]) -> "worker.InProcessEngine":
    """After Ctrl-C, loading ends at its next sign of progress, and so frees the devices."""
    is_abandoned = threading.Event()

    def load() -> "worker.InProcessEngine":
        loader = threading.current_thread()

        def check(_: progress.Stage) -> None:
            if is_abandoned.is_set() and threading.current_thread() is loader:
                raise SetupError("loading was interrupted")

        with progress.listening(check):
            return work()

    outcome: Future[worker.InProcessEngine] = Future()
    start_thread(_settle, outcome, load)
    try:
        return outcome.result()
    except BaseException:
        is_abandoned.set()
        # The caller may load again at once, or exit, which a thread inside XLA would not survive.
        if not outcome.exception():
            outcome.result().close()
        gc.collect()
        raise


def _settle(outcome: Future[T], work: Callable[[], T]) -> None:
    """Not for the caller's thread, which may be in a mesh or a trace, and gets Ctrl-C."""
    try:
        with worker.default_jax_settings():
            outcome.set_result(work())
    except BaseException as error:
        _drop_locals(error)
        outcome.set_exception(error)


def _drop_locals(error: BaseException | None) -> None:
    """A notebook keeps the last error, and so would keep the arrays in its frames on the chips."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
