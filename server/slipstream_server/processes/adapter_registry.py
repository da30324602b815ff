"""The one list of LoRA adapters. The supervisor keeps it, since it outlives every other process.

A front end serves from a copy, and asks for changes here, where they take their turns.
"""

import logging
from collections import deque
from collections.abc import Iterable, Mapping

from slipstream_server.processes import control
from slipstream_server.processes.channel import Channel
from slipstream_server.processes.control import ChangeAdapter, Refusal, ServedAdapter

log = logging.getLogger(__name__)

_FrontEnd = Channel[control.FromChild]


def _refusal_of(
    change: ChangeAdapter, adapters: Mapping[str, ServedAdapter], limit: int
) -> Refusal | None:
    old = adapters.get(change.name)
    if not change.adapter:
        return None if old else "unknown"
    if not old:
        return "full" if len(adapters) >= limit else None
    is_repeat = change.if_taken == "accept_same" and old.digest == change.adapter.digest
    return None if is_repeat or change.if_taken == "replace" else "taken"


class AdapterRegistry:
    def __init__(self, adapters: Iterable[ServedAdapter], limit: int) -> None:
        self._adapters, self._limit = {each.name: each for each in adapters}, limit
        self._version = 0
        self._seen: dict[_FrontEnd, int] = {}  # The version that each front end serves.
        # Each answer waits until every front end serves the version on which it was based.
        self._answers: deque[tuple[int, _FrontEnd, control.AdapterAnswer]] = deque()

    def receive(self, front_end: _FrontEnd, message: control.FromChild | None) -> None:
        """None says that the front end has gone."""
        match message:
            case control.WatchAdapters():
                self._seen[front_end] = self._version  # It serves nothing until it has the list.
                front_end.send(control.AdaptersChanged(self._version, dict(self._adapters)))
            case control.AdaptersSeen(version):
                self._seen[front_end] = version
            case ChangeAdapter():
                answer = self._change(message)
                self._answers.append((self._version, front_end, answer))
            case None:
                self._seen.pop(front_end, None)
        while self._answers and all(x >= self._answers[0][0] for x in self._seen.values()):
            _, asker, answer = self._answers.popleft()
            asker.send(answer)

    def _change(self, change: ChangeAdapter) -> control.AdapterAnswer:
        if refusal := _refusal_of(change, self._adapters, self._limit):
            return control.AdapterAnswer(refusal)
        name, new = change.name, change.adapter
        old = self._adapters.get(name)
        if old and new and (old.location, old.digest) == (new.location, new.digest):
            return control.AdapterAnswer(None, old, old)  # A client may load before each use.
        if new:
            self._adapters[name] = new
            log.info(
                "%s the adapter %s from %r", "Replaced" if old else "Loaded", name, new.location
            )
        else:
            del self._adapters[name]
            log.info("Unloaded the adapter %s", name)
        self._version += 1
        for front_end in self._seen:
            front_end.send(control.AdaptersChanged(self._version, {name: new}))
        return control.AdapterAnswer(None, old, new)
