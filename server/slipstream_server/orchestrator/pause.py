"""Holds the loop still once it has no sequence, so that another thread may change the executor."""

import threading


class Pause:
    def __init__(self) -> None:
        self.began = threading.Event()
        self._ended = threading.Event()

    def hold(self) -> None:
        """The loop calls this."""
        self.began.set()
        self._ended.wait()

    def end(self) -> None:
        self._ended.set()
