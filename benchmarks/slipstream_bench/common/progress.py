"""What a command shows on standard error while it works."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from slipstream_engine.platform.progress import log_to_stderr


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()  # Each run of a series may give the same warning.

    def emit(self, record: logging.LogRecord) -> None:
        if warning := "Warning: " * (record.levelno >= logging.WARNING):
            if record.getMessage() in self._warned:
                return
            self._warned.add(record.getMessage())
        with contextlib.suppress(OSError):  # A lost terminal must not stop us saving the results.
            # `sys.stderr` is looked up each time, since a progress bar replaces it.
            print(warning + record.getMessage(), file=sys.stderr)


def show_progress() -> None:
    log_to_stderr()
    logging.getLogger("slipstream_server").setLevel(logging.ERROR)
    log = logging.getLogger("slipstream_bench")
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [_Lines()], False


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Shows a bar if stderr is a terminal. Yields a function of the done and total counts."""
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(escape(description), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
