"""A guided search: always try a neighbour of the best point that still has one."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def best_first(
    leaders: Callable[[], Iterable[T]], neighbours: Callable[[T], Iterable[T]], seen: set[T]
) -> Iterator[T]:
    """Yield points that are not in `seen`, adding them to it.

    The caller measures each before asking for the next, and `leaders` ranks what has been
    measured. So the search moves on as soon as a point improves on the best, and falls back on
    the runners-up when the best is exhausted.
    """
    untried: dict[T, Iterator[T]] = {}
    while True:
        for leader in leaders():
            if leader not in untried:
                untried[leader] = iter(neighbours(leader))
            point = next((near for near in untried[leader] if near not in seen), None)
            if point is not None:
                seen.add(point)
                yield point
                break
        else:
            return
