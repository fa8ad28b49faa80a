"""Running totals since the process began."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    problems_profiled: int = 0
    store_hits: int = 0
    tuning_seconds: float = 0.0
    seconds_saved: float = 0.0  # an estimate, from the stored timings


counters = Counters()
