"""Measuring again while the machine is busy with other work, and seeing through short stalls."""

import math
import statistics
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
_STALLED, _ALIKE = 1.5, 1.3  # as factors
_SHORTEST_STALL = 2e-4

# How long a busy machine has been waited for, and when that was last so.
_WAITED = state.Slot(lambda: (0.0, -math.inf))


def shows_stalls(samples: dict[int, Sample], warm_seconds: float) -> bool:
    colds, loops, _ = zip(*samples.values(), strict=True)
    return _is_stall(max(colds), min(colds)) or _is_stall(max(loops), min(warm_seconds, *loops))


def without_stalls(samples: dict[int, Sample], warm_seconds: float) -> dict[int, Sample]:
    _, *loops = _steadied([warm_seconds, *(sample.loop for sample in samples.values())])
    pairs = zip(samples.values(), loops, strict=True)
    colds = _steadied([loop if one.cold == one.loop else one.cold for one, loop in pairs])
    return dict(zip(samples, map(Sample, colds, loops), strict=True))


def _steadied(times: list[float]) -> list[float]:
    """Stalls only add, and are erratic. So the call's own time is one that recurs."""

    def count_alike(seconds: float) -> int:
        return sum(seconds / _ALIKE <= other <= seconds * _ALIKE for other in times)

    own = statistics.median(times)
    # Where most agree, the few below them met a faster machine, and the rivals may not have.
    if count_alike(own) < max(3, len(times) / 2):
        own = min((seconds for seconds in times if count_alike(seconds) > 1), default=math.inf)
    return [own if _is_stall(seconds, own) else seconds for seconds in times]


def _is_stall(seconds: float, own: float) -> bool:
    return _SHORTEST_STALL < seconds - own < LONGEST_STALL and seconds > _STALLED * own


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
