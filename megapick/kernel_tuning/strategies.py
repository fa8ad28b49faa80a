"""Which configurations to try, in what order, and when to stop."""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

from megapick.kernel_tuning.space import Config, Space
from megapick.tuning.best_first import best_first

_OPTIONS = ("max_fevals", "time_limit", "fraction", "seed")
_SHARE_OF_RANDOM_STARTS = 0.2

Times = Mapping[Config, float]


def _brute_force(
    space: Space, times: Times, budget: int, shuffled: list[Config]
) -> Iterator[Config]:
    return iter(space.configs)


def _random_sample(
    space: Space, times: Times, budget: int, shuffled: list[Config]
) -> Iterator[Config]:
    return iter(shuffled)


def _best_first(
    space: Space, times: Times, budget: int, shuffled: list[Config]
) -> Iterator[Config]:
    starts = shuffled[: math.ceil(budget * _SHARE_OF_RANDOM_STARTS)]
    yield from starts
    seen = set(starts)
    for restart in [*shuffled, None]:
        # A failed configuration ranks last, and still leads to its neighbours.
        yield from best_first(lambda: sorted(times, key=times.__getitem__), space.neighbours, seen)
        if len(seen) == len(shuffled):
            return
        if restart is not None and restart not in seen:  # restrictions may cut the space in two
            seen.add(restart)
            yield restart


# Each with the share of the space that it tries unless told otherwise.
_STRATEGIES = {
    "brute_force": (_brute_force, 1.0),
    "random_sample": (_random_sample, 0.1),
    "best_first": (_best_first, 0.1),
}


class Search:
    def __init__(self, name: str | None, options: Mapping[str, Any], space: Space) -> None:
        name = name or "brute_force"
        if name not in _STRATEGIES:
            raise ValueError(f"unknown strategy {name!r}; choose from {', '.join(_STRATEGIES)}")
        for option, value in options.items():
            if option not in _OPTIONS:
                raise ValueError(
                    f"unknown strategy option {option!r}; choose from {', '.join(_OPTIONS)}"
                )
            most = 1 if option == "fraction" else math.inf
            if option != "seed" and not (isinstance(value, Real) and 0 < float(value) <= most):
                raise ValueError(f"{option} must be above 0 and at most {most}, not {value!r}")
        self._order, usual_fraction = _STRATEGIES[name]
        is_bounded = "max_fevals" in options or "time_limit" in options
        fraction = options.get("fraction", 1.0 if is_bounded else usual_fraction)
        # Rounded first: 0.1 * 30 is a little over 3.
        share = math.ceil(round(fraction * len(space.configs), 6))
        self._budget = max(1, int(min(share, options.get("max_fevals", math.inf))))
        self._time_limit = options.get("time_limit", math.inf)
        # Seeded by default, so that a search that was interrupted takes the same path again.
        self._random = random.Random(options.get("seed", 0))
        self._space = space

    def run(
        self, measure: Callable[[Config], dict[str, Any]], is_simulated: bool
    ) -> list[dict[str, Any]]:
        times: dict[Config, float] = {}
        outcomes, start, simulated = [], time.perf_counter(), 0.0
        shuffled = self._random.sample(self._space.configs, len(self._space.configs))
        for config in self._order(self._space, times, self._budget, shuffled):
            outcome = measure(config)
            outcomes.append(outcome)
            times[config] = outcome.get("time", math.inf)
            simulated += outcome.pop("seconds", 0.0)
            elapsed = simulated if is_simulated else time.perf_counter() - start
            if len(outcomes) >= self._budget or elapsed >= self._time_limit:
                break
        return outcomes
