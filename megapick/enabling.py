"""`enable` and `disable`: megapick for a whole process."""

import sys

from megapick.dispatch import routing
from megapick.errors import SettingError

_AUTOMATIC = "megapick.optimization.automatic"  # imported on demand, since Dynamo takes a second


def enable(*, optimize: bool = False, precision: str | None = None) -> None:
    """Route every thread of this process, present or future, until `disable` is called.

    The strategy stays as it is, so set PROFILE too if you want tuning. With `optimize=True`, an
    outermost module that is called in evaluation mode with no gradient also goes through
    `optimize`, with that `precision`, once it has run for several times what that will cost.

    >>> mp.set_execution_strategy("PROFILE")
    >>> mp.enable()
    """
    if precision is not None and not optimize:
        raise SettingError("precision is for optimized models, so it needs optimize=True")
    if optimize:
        from megapick.optimization import automatic

        automatic.start(precision)
    else:
        _stop_optimizing()
    routing.enable()


def disable() -> None:
    """Undo `enable`. `routing`, and megapick's own functions and layers, go on working."""
    _stop_optimizing()
    routing.disable()


def _stop_optimizing() -> None:
    if automatic := sys.modules.get(_AUTOMATIC):
        automatic.stop()
