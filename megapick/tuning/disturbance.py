"""Measuring again while the machine is busy with other work."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from megapick.core import state
from megapick.core.device import Timer
from megapick.tuning import allowance

T = TypeVar("T")

BUSY = "the machine stayed busy with other work"

# Under REPRODUCIBLE more is at stake, and processes that start together soon wait on the lock.
_LONGEST_WAIT = {False: 3.0, True: 15.0}
_SHARE_FOR_WAITING = 0.1  # of the process's time, on a machine that is never quiet
_PAUSES = (0, 0, 0.01, 0.05, 0.1)  # the last is repeated
# A hypervisor takes a core away for milliseconds. The other threads spin, so no clock shows it.
LONGEST_STALL = 0.02

# How long a busy machine has been waited for, and when that was last so.
_WAITED = state.Slot(lambda: (0.0, -math.inf))


def _count_waiting(seconds: float) -> float:
    """Returns the process's total, less what has been forgiven with time."""
    now, (total, when) = time.monotonic(), state.process[_WAITED]
    total = max(0, total - (now - when) * _SHARE_FOR_WAITING) + seconds
    state.process[_WAITED] = (total, now)
    return total


class Steady:
    """Afterwards `timer.was_disturbed` says whether the repetitions were in vain."""

    def __init__(self, timer: Timer, reproducible: bool) -> None:
        self._timer, self._longest = timer, _LONGEST_WAIT[reproducible]
        if not reproducible:  # the other work may be the job's own threads, which never pause
            self._longest = min(self._longest, allowance.total_seconds(state.current.settings))
        self.waited = 0.0

    def __call__(self, measure: Callable[[], T]) -> T:
        start, tries = self._timer.now(), 0
        result = measure()
        while self._timer.was_disturbed and _count_waiting(0) < self._longest:
            if pause := _PAUSES[min(tries, len(_PAUSES) - 1)]:
                time.sleep(pause)
                measure()  # wakes the threads
            lost, tries = self._timer.now() - start, tries + 1
            self.waited += lost
            _count_waiting(lost)
            start, result = start + lost, measure()
        return result
