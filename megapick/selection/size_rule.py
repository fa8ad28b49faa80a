"""The one rule for sizes, for eager calls and programs alike.

A size runs its class's ranking. A new class borrows the nearest one, and gets a brief search once
it has run long enough to pay for it.
"""

import math
import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from megapick.algorithms.rules import is_slow_path
from megapick.core import state
from megapick.core.operators import sizes
from megapick.core.problem import Problem
from megapick.core.state import Epoch
from megapick.errors import logger, reraise_if_fatal, summarise, warn_once
from megapick.runtime.prepared import Choice
from megapick.selection import rankings, winner
from megapick.selection.profiler import Profile
from megapick.selection.rankings import Ranking

# In doublings of the work. Farther away other algorithms win, and under REPRODUCIBLE a borrowed
# ranking stays for good.
REACH = 4
# A class runs this many times as long as its search will take, and the process then pauses as
# long. So searches take a tenth of the time at most, and no request gets many.
_PAYBACK = 10
# About what a brief search takes: so many seconds, and so many calls.
_SEARCH_SECONDS, _SEARCH_CALLS = 0.1, 50
# A right operand that is not constant may be another layer's weight, which deserves its own search,
# or may grow with the sequence. After so many shapes it is taken to grow.
_SIZES_OF_A_GROWING_PRODUCT = 4
_MOST_TUNED_SIZES = 64  # of one layer in memory, for each of `tuned_sizes`


@dataclass(slots=True)
class _Layer:
    """What this process knows of a layer's sizes."""

    rankings: dict[tuple[int, ...], Ranking] = field(default_factory=dict)  # by a class's octaves
    tuned: dict[Problem, Choice] = field(default_factory=dict)


_LAYERS = state.Slot(dict[Hashable, _Layer])
_NEXT_SEARCH = state.Slot(lambda: -math.inf)  # by `time.monotonic`


class SizeRule:
    """The rule, as it applies to one problem."""

    def __init__(self, profile: Profile, epoch: Epoch) -> None:
        self.profile, self.epoch = profile, epoch
        self._class = sizes.class_of(profile.problem)
        layers, key = epoch.caches[_LAYERS], (self._class.layer, profile.limits)
        self._layer = layers.get(key) or state.remember(layers, key, _Layer())

    def ranking(self) -> Ranking | None:
        """Its class's, from memory or from the store."""
        if ranking := self._layer.rankings.get(self._class.octaves):
            return ranking
        if ranking := rankings.load(self.profile):
            return self.adopt(ranking)
        return None

    def adopt(self, ranking: Ranking) -> Ranking:
        return self._layer.rankings.setdefault(self._class.octaves, ranking)

    def borrow(self, reach: float) -> Ranking | None:
        """From the nearest tuned size, or else from the nearest class that the store had."""
        problem, limits = self.profile.problem, self.profile.limits
        tuned = self._layer.tuned.copy()
        if problem.is_product and len(tuned) < _SIZES_OF_A_GROWING_PRODUCT:
            tuned = {size: one for size, one in tuned.items() if size.weight == problem.weight}
        if size := self._nearest(tuned, reach):
            return rankings.from_times(problem, limits, tuned[size])
        known = self._layer.rankings.copy().values()
        loaded = {one.loaded_for: one for one in known if one.loaded_for}
        if size := self._nearest(loaded, reach):
            why, other = "reused from another class of sizes", loaded[size]
            return Ranking(other.plans, why, is_timed=False, leads=other.leads)
        return None

    def _nearest(self, others: Iterable[Problem], reach: float) -> Problem | None:
        # torch may be hundreds of times slower on one side of a slow path's edge.
        is_slow = is_slow_path(self.profile.problem)
        distances = {
            other: self._class.distance(sizes.class_of(other))
            for other in others
            if is_slow_path(other) == is_slow
        }
        nearest = min(distances, key=distances.__getitem__, default=None)
        return nearest if nearest and distances[nearest] <= reach else None

    def lend(self, choice: Choice) -> Choice:
        """Let other sizes borrow from this problem's own choice, if it rests on timings."""
        if choice.report.seconds:
            self._layer.tuned.pop(choice.problem, None)
            most = _MOST_TUNED_SIZES * self.epoch.settings.tuned_sizes
            state.remember(self._layer.tuned, choice.problem, choice, most)
        return choice

    @property
    def is_among_first_sizes(self) -> bool:
        """Whether `tuned_sizes` asks for a search, though there is a size to borrow from."""
        return 0 < len(self._layer.tuned) < self.epoch.settings.tuned_sizes

    def charge(self, ranking: Ranking, seconds: float, calls: int = 1) -> Choice | None:
        """Count calls of so many seconds each.

        If the class has now paid for a search, it gets a new ranking, and this size's own winner is
        returned.
        """
        ranking.used_seconds += calls * seconds
        search = min(_SEARCH_SECONDS + _SEARCH_CALLS * seconds, self.epoch.settings.time_budget)
        if ranking.is_timed or ranking.used_seconds < _PAYBACK * search:
            return None
        # The call has its answer, so it does not wait for another thread's search.
        lock = state.tuning_lock
        if not (self._may_search() and lock.acquire(blocking=False)):
            return None
        try:
            start = time.monotonic()
            if ranking.is_timed or start < state.process[_NEXT_SEARCH]:
                return None
            ranking.is_timed = True
            choice = self._search(ranking)
            end = time.monotonic()
            state.process[_NEXT_SEARCH] = end + _PAYBACK * (end - start)
            return choice
        finally:
            lock.release()

    @property
    def is_outdated(self) -> bool:
        """Whether the strategy or a setting has changed since, as a program outlasts them."""
        return state.current.caches is not self.epoch.caches

    def _may_search(self) -> bool:
        settings = self.epoch.settings
        if self.is_outdated or not settings.may_tune or self.profile.problem.device.is_capturing():
            return False
        return winner.has_time_left(settings)

    def _search(self, ranking: Ranking) -> Choice | None:
        problem, limits = self.profile.problem, self.profile.limits
        profile = Profile(problem, limits, self.epoch.settings)
        try:
            choice = self.lend(winner.tuned(profile))
        except Exception as error:
            reraise_if_fatal(error)
            problem.device.raise_if_lost()
            logger.info("the search for %s failed", problem, exc_info=True)
            warn_once("search", f"the search for {problem} raised {summarise(error)}")
            return None
        timed = rankings.from_times(problem, limits, choice)
        if timed.plans:
            ranking.plans, ranking.why, ranking.leader = timed.plans, timed.why, None
            ranking.leads = timed.leads
            if not choice.doubt:
                rankings.save(profile, ranking)
        return choice
