"""Measuring again while the machine is busy with other work, and seeing through short stalls."""

import time
from collections.abc import Callable
from typing import TypeVar

from megapick.core import state
from megapick.core.device import Sample, Timer

T = TypeVar("T")

BUSY = "the machine stayed busy with other work"

# Under REPRODUCIBLE more is at stake, and processes that start together soon wait on the lock.
_LONGEST_WAIT = {False: 3.0, True: 15.0}
_SHARE_FOR_WAITING = 0.1  # of the process's time, on a machine that is never quiet
_PAUSES = (0, 0, 0.01, 0.05, 0.1)  # the last is repeated
# A hypervisor takes a core away for milliseconds. The other threads spin, so no clock shows it.
LONGEST_STALL = 0.02
_STALLED, _ALIKE = 1.5, 1.2  # times the best
_SHORTEST_STALL = 2e-4


def without_stalls(samples: dict[int, Sample], warm_seconds: float) -> dict[int, Sample]:
    """A stall only ever adds, so a call's best time stands in for one that is far above it."""
    loop = _best([warm_seconds, *(sample.loop for sample in samples.values())])
    cold = _best([loop if s.cold == s.loop else s.cold for s in samples.values()])

    def steadied(seconds: float, best: float) -> float:
        is_stalled = _SHORTEST_STALL < seconds - best < LONGEST_STALL and seconds > _STALLED * best
        return best if is_stalled else seconds

    return {r: Sample(steadied(s.cold, cold), steadied(s.loop, loop)) for r, s in samples.items()}


def _best(times: list[float]) -> float:
    """Stalls are erratic. Three alike in a row are a machine that has slowed down, for all."""
    last = times[-3:]
    return min(last if max(last) <= _ALIKE * min(last) else times)


def _count_waiting(seconds: float) -> float:
    """Returns the process's total, less what has been forgiven with time."""
    now, (total, when) = time.monotonic(), state.process.waited
    total = max(0, total - (now - when) * _SHARE_FOR_WAITING) + seconds
    state.process.waited = (total, now)
    return total


class Steady:
    """Afterwards `timer.was_disturbed` says whether the repetitions were in vain."""

    def __init__(self, timer: Timer, reproducible: bool) -> None:
        self._timer, self._longest = timer, _LONGEST_WAIT[reproducible]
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
