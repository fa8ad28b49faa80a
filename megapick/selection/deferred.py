"""A search waits until the job can afford it, and a `Duel` answers meanwhile."""

import time
from collections.abc import Callable

from torch import Tensor

from megapick.core import state
from megapick.core.operators import sizes
from megapick.core.problem import Problem
from megapick.core.settings import Settings
from megapick.core.state import counters
from megapick.core.trial import Limits
from megapick.runtime.prepared import Choice
from megapick.selection.duel import Duel
from megapick.selection.reused import Wrapper
from megapick.tuning.allowance import can_afford

# About what a brief search takes: so many seconds, and so many of torch's calls.
_SEARCH_SECONDS, _SEARCH_CALLS = 0.03, 25
_TORCHS_SPEED = 5e10  # multiplications a second
# A problem first runs for this share of its search's time, or tiny ones would use up the allowance.
_SHARE_USED = 0.05


def likely_cost(problem: Problem) -> float:
    """Of its search, before any call has been timed."""
    return _search_cost(sizes.work(problem) / _TORCHS_SPEED)


def _search_cost(call_seconds: float) -> float:
    return _SEARCH_SECONDS + _SEARCH_CALLS * call_seconds


class Deferred(Wrapper):
    is_provisional = True

    def __init__(
        self, inner: Choice, limits: Limits, settings: Settings, search: Callable[[], Choice]
    ) -> None:
        super().__init__(inner)
        self._settings, self._used_seconds = settings, 0.0
        self._search: Callable[[], Choice] | None = search
        self._duel = Duel(inner, limits)
        counters.problems_waiting += 1

    def run(self, *operands: Tensor | None) -> Tensor:
        if self._search is None:
            return self._inner.run(*operands)
        start = time.perf_counter()
        if self._duel.winner is None:
            output = self._duel.run(*operands)
            self._run_instead(self._duel.winner or self._inner)
        else:
            output = self._inner.run(*operands)
        self._charge(time.perf_counter() - start)
        return output

    def run_with_sums(self, *operands: Tensor) -> tuple[Tensor, Tensor] | None:
        start = time.perf_counter()
        both = self._inner.run_with_sums(*operands)
        if self._search and both:
            self._charge(time.perf_counter() - start)
        elif self._search and self.problem.is_norm:  # whose caller then runs torch's, out of sight
            self._charge(sizes.work(self.problem) / _TORCHS_SPEED)
        return both

    def _charge(self, seconds: float) -> None:
        self._used_seconds += seconds
        cost = _search_cost(self._duel.torch_seconds or seconds)
        if self._used_seconds < _SHARE_USED * cost or not can_afford(self._settings, cost):
            return
        # The call has its answer, so it does not wait for another thread's search.
        lock = state.tuning_lock
        if state.current.settings is self._settings and lock.acquire(blocking=False):
            try:
                if search := self._search:
                    self._search = None
                    counters.problems_waiting -= 1
                    self._retire_for(search())
            finally:
                lock.release()
