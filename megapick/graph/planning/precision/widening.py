"""The order in which layers are widened, and how far along it the error is within its limit."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from megapick.core.problem import Precision
from megapick.graph.planning.precision.errors import Errors, Limit

# All by the hash of a layer's weight. None stands for the wide layer.
Assignment = dict[str, Precision | None]
Costs = Mapping[str, Mapping[Precision | None, float]]
Harms = Costs

_MOST_TRIES = 6
_SMALL_GAIN = 1.02  # in time, for which no further program is tried
_LEAST_LOSS = 0.05  # of a layer's time, since noise can make a wider precision seem free


class Stage(NamedTuple):
    assignment: Assignment
    harm: float
    seconds: float


def stages(start: Assignment, costs: Costs, harms: Harms) -> list[Stage]:
    """Up to all wide. Each takes the step that removes the most harm for the time that it loses."""

    def seconds(key: str, precision: Precision | None) -> float:
        return costs[key].get(precision, costs[key][None])

    def best_step(key: str, now: Precision | None) -> tuple[float, Precision | None]:
        spent, steps = seconds(key, now), []
        for other, harm in harms[key].items():
            if other is None or harm < harms[key][now]:
                lost = max(seconds(key, other) - spent, _LEAST_LOSS * spent, 1e-12)
                steps.append(((harms[key][now] - harm) / lost, other))
        return max(steps, key=lambda step: step[0])

    def stage(assignment: Assignment) -> Stage:
        harm = sum(harms[key][precision] for key, precision in assignment.items())
        return Stage(assignment, harm, sum(seconds(*one) for one in assignment.items()))

    found = [stage(start)]
    steps = {key: best_step(key, precision) for key, precision in start.items() if precision}
    while steps:
        key = max(steps, key=lambda key: steps[key][0])
        _, precision = steps.pop(key)
        found.append(stage(found[-1].assignment | {key: precision}))
        if precision:
            steps[key] = best_step(key, precision)
    return found


def first_within(
    stages: list[Stage], limit: Limit, errors: Errors, errors_of: Callable[[Assignment], Errors]
) -> tuple[Assignment, Errors]:
    """A bisection that the harms guide. `errors` are the first stage's, which is over the limit."""
    over, within, at = 0, len(stages) - 1, 0
    best: Errors | None = None
    for tries in range(_MOST_TRIES):
        if within == over + 1 or stages[within].seconds < _SMALL_GAIN * stages[over].seconds:
            break
        error = limit.measure(errors)
        allowed = stages[at].harm * (limit.amount / error) ** 2 if error else 0
        at = next((i for i in range(over + 1, within) if stages[i].harm <= allowed), within - 1)
        if tries >= _MOST_TRIES // 2 or not 0 < error < 1:  # the harms have misled, or may
            at = (over + within) // 2
        errors = errors_of(stages[at].assignment)
        if limit.measure(errors) <= limit.amount:
            within, best = at, errors
        else:
            over = at
    return stages[within].assignment, best or errors_of(stages[within].assignment)
