"""`tuning_share`: a job may spend on tuning that share of its time, and half of what it has saved.

So a short one tunes few problems or none, and is never much slower than without megapick.
"""

import math
import time

from megapick.core import state
from megapick.core.settings import Settings
from megapick.core.state import counters

_LEAST_WORKED = 0.01  # seconds, so that a huge share lets even the first problem be tuned at once
_FREE_SECONDS, _SHARE_OF_SAVINGS = 0.05, 0.5

_FIRST_MISS = state.Slot(time.perf_counter)


def total_seconds(settings: Settings) -> float:
    if settings.tuning_share is None:
        return math.inf
    worked = time.perf_counter() - state.process[_FIRST_MISS] - counters.tuning_seconds
    saved = _SHARE_OF_SAVINGS * max(0, counters.seconds_saved)
    return _FREE_SECONDS + settings.tuning_share * max(_LEAST_WORKED, worked) + saved


def can_afford(settings: Settings, seconds: float) -> bool:
    return counters.tuning_seconds + seconds <= total_seconds(settings)
