"""`profile`: did megapick help, and where is the rest of the time?"""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from megapick.core import state
from megapick.core.state import counters
from megapick.profiling import accounting
from megapick.profiling.summary import RunReport
from megapick.runtime.observation import Observer


@contextlib.contextmanager
def profile() -> Iterator[RunReport]:
    """Time all that megapick runs during a block, in any thread. The report is filled at its end.

    It routes nothing and sets no strategy. On a GPU it waits for each call.

    >>> with mp.profile() as run, mp.routing():
    ...     model(x)
    >>> print(run)
    """
    report, observer = RunReport(), Observer()
    _set_observing(observer, True)
    tuning, start = counters.tuning_seconds, time.perf_counter()
    try:
        yield report
    finally:
        report.seconds = time.perf_counter() - start
        report.tuning_seconds = counters.tuning_seconds - tuning
        _set_observing(observer, False)
        accounting.fill(report, list(observer.tallies.values()))


def _set_observing(observer: Observer, is_on: bool) -> None:
    """Calls are prepared anew, so that those which run torch need no check at other times."""
    with state.change_lock:
        others = tuple(one for one in state.process.observers if one is not observer)
        state.process.observers = (*others, observer) if is_on else others
        state.current = replace(state.current, calls={})
