"""One self-erasing line on a terminal, once tuning has gone on long enough to look like a hang."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from megapick.core import state
from megapick.core.problem import Problem

QUIET_SECONDS = 1.0


@contextlib.contextmanager
def progress(problem: Problem, number: int, spent: float) -> Iterator[Callable[[str], None]]:
    """Yields a function that names the current step. `spent` is the tuning time so far."""
    if not state.process.shows_progress or not (sys.stderr is not None and sys.stderr.isatty()):
        yield lambda step: None
        return

    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    start = time.monotonic() - spent
    # No refresh thread: it would disturb the timing.
    live = Live(
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )

    def show(step: str) -> None:
        elapsed = time.monotonic() - start
        if elapsed >= QUIET_SECONDS:
            line = f"megapick: tuning problem {number} ({elapsed:.0f} s): {problem}: {step}"
            live.start()
            live.update(Text(line, style="dim", no_wrap=True, overflow="ellipsis"), refresh=True)

    try:
        yield show
    finally:
        live.stop()
