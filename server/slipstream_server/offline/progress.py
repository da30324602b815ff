"""The progress bar of a call."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


@contextlib.contextmanager
def progress_bar(prompts: int, use_tqdm: bool | None) -> Iterator[Callable[[], None]]:
    """Yields a function to call for each finished prompt, on any thread."""
    console = Console(stderr=True)
    if not (console.is_terminal if use_tqdm is None else use_tqdm):
        yield lambda: None
        return
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=use_tqdm is None,  # A loop of many calls would fill the screen with full bars.
        refresh_per_second=4,
        # Calls on several threads would put the caller's streams back in the wrong order.
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("Answering prompts", total=prompts)
        yield lambda: bar.advance(task)
