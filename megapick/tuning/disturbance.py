"""Measuring again while the machine is busy with other work."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from megapick.core.device import Timer

T = TypeVar("T")

BUSY = "the machine stayed busy with other work"

# Under REPRODUCIBLE more is at stake, and processes that start together soon wait their turns.
_LONGEST_WAIT = {False: 3.0, True: 15.0}
_SHARE_FOR_WAITING = 0.1  # of the process's time, on a machine that is never quiet
_PAUSES = (0, 0, 0.01, 0.05, 0.1)  # the last is repeated


@dataclass
class _Patience:
    spent: float = 0.0
    when: float = -math.inf

    def spend(self, seconds: float) -> float:
        """Returns what is spent, less what has come back with time."""
        now = time.monotonic()
        self.spent = max(0, self.spent - (now - self.when) * _SHARE_FOR_WAITING) + seconds
        self.when = now
        return self.spent


_patience = _Patience()


class Steady:
    """Afterwards `timer.was_disturbed` says whether the repetitions were in vain."""

    def __init__(self, timer: Timer, reproducible: bool) -> None:
        self._timer, self._longest = timer, _LONGEST_WAIT[reproducible]
        self.waited = 0.0

    def __call__(self, measure: Callable[[], T]) -> T:
        start, tries = self._timer.now(), 0
        result = measure()
        while self._timer.was_disturbed and _patience.spend(0) < self._longest:
            if pause := _PAUSES[min(tries, len(_PAUSES) - 1)]:
                time.sleep(pause)
                measure()  # wakes the threads
            lost, tries = self._timer.now() - start, tries + 1
            self.waited += lost
            _patience.spend(lost)
            start, result = start + lost, measure()
        return result
