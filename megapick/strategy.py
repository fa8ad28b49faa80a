"""The execution strategy and how it is spelled."""

import enum
import warnings
from collections.abc import Mapping

VARIABLE = "MEGENGINE_EXECUTION_STRATEGY"
DEPRECATED_VARIABLE = "MEGENGINE_CONV_EXECUTION_STRATEGY"


class Strategy(enum.Flag):
    """How an algorithm is chosen. Combine members with ``|``, for `set_execution_strategy`.

    HEURISTIC goes by rule, PROFILE by timing, and REPRODUCIBLE admits only what repeats its bits.
    """

    HEURISTIC = 1
    PROFILE = 2
    REPRODUCIBLE = 4


def parse_strategy(option: Strategy | str) -> Strategy:
    """Return HEURISTIC or PROFILE, with or without REPRODUCIBLE."""
    if isinstance(option, str):
        option = _from_words(option)
    elif not isinstance(option, Strategy):
        raise TypeError(
            "a strategy is a megapick.Strategy or a string such as 'PROFILE_REPRODUCIBLE', "
            f"not {type(option).__name__}"
        )
    method = Strategy.PROFILE if Strategy.PROFILE in option else Strategy.HEURISTIC
    return method | (option & Strategy.REPRODUCIBLE)


def _from_words(text: str) -> Strategy:
    strategy = Strategy(0)
    for word in text.strip().upper().split("_"):
        if word not in Strategy.__members__:
            valid = ", ".join(Strategy.__members__)
            raise ValueError(f"{text!r} is not a strategy: join any of {valid} with '_'")
        strategy |= Strategy[word]
    return strategy


def strategy_from_environment(environment: Mapping[str, str]) -> Strategy:
    if environment.get(DEPRECATED_VARIABLE, "").strip():
        # Python hides a DeprecationWarning that is raised while a library is imported.
        warnings.warn(
            f"{DEPRECATED_VARIABLE} is deprecated and ignored; set {VARIABLE}",
            FutureWarning,
            stacklevel=2,
        )
    text = environment.get(VARIABLE, "")
    if not text.strip():
        return Strategy.HEURISTIC
    try:
        return parse_strategy(text)
    except ValueError as error:
        raise ValueError(f"{VARIABLE}: {error}") from None
