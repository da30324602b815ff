"""The sign of life that a child sends its supervisor, and that hosts send one another."""

from collections.abc import Callable
from typing import Any

from slipstream_server.processes.channel import Channel, Message, start_thread

HEARTBEAT_SECONDS = 0.5


class Heartbeat(Message):
    """It says that its sender is healthy, or during start-up that it is making progress."""


def start_heartbeat(channel: Channel[Any], is_healthy: Callable[[], bool] = lambda: True) -> None:
    """Sends heartbeats until the channel closes, or until `is_healthy` returns false."""

    def beat() -> None:
        while not channel.closed.wait(HEARTBEAT_SECONDS) and is_healthy():
            channel.send(Heartbeat())

    start_thread(beat)
