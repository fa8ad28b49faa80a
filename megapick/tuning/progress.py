"""One self-erasing line on a terminal, once tuning has gone on long enough to look like a hang."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

from megapick.core import state
from megapick.core.problem import Problem

QUIET_SECONDS = 1.0  # a shorter wait needs no explaining


@contextlib.contextmanager
def expecting(problems: int) -> Iterator[None]:
    """For a caller that knows how many it will meet. Those in the store take no time."""
    before = state.thread.expected_problems
    state.thread.expected_problems = (state.counters.problems_profiled, problems, time.monotonic())
    try:
        yield
    finally:
        state.thread.expected_problems = before


class Progress:
    def __init__(self, problem: Problem, number: int, spent: float) -> None:
        """`spent` is the tuning time so far."""
        self._problem, self._number, self._start = problem, number, time.monotonic() - spent
        self._is_shown = state.process.shows_progress and sys.stderr and sys.stderr.isatty()
        self._live: Any = None

    def show(self, step: str) -> None:
        elapsed = time.monotonic() - self._start
        if not self._is_shown or elapsed < QUIET_SECONDS:
            return
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if self._live is None:
            # No refresh thread: it would disturb the timing.
            self._live = Live(
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        line = f"megapick: tuning problem {self._position(elapsed)}: {self._problem}: {step}"
        self._live.update(Text(line, style="dim", no_wrap=True, overflow="ellipsis"), refresh=True)

    def _position(self, elapsed: float) -> str:
        if (expected := state.thread.expected_problems) is None:
            return f"{self._number} ({elapsed:.0f} s)"
        before, total, start = expected
        done, spent = self._number - 1 - before, time.monotonic() - start
        left = f", about {spent / done * (total - done):.0f} s left" if 0 < done < total else ""
        return f"{done + 1} of {max(total, done + 1)} ({spent:.0f} s{left})"

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
