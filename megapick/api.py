"""Setting the strategy and the settings, and adding algorithms. All of it is process-wide."""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from megapick.algorithms import user
from megapick.core import state
from megapick.core.algorithm import Attributes
from megapick.core.problem import Problem
from megapick.core.settings import Settings, settings_from_environment
from megapick.core.state import Epoch
from megapick.runtime import packing, registry
from megapick.runtime.c_compiler import FAULTS
from megapick.selection.winner import UNSTORED_CHOICES
from megapick.strategy import Strategy, parse_strategy, strategy_from_environment

FunctionT = TypeVar("FunctionT", bound=Callable[..., torch.Tensor])


def set_execution_strategy(option: Strategy | str) -> None:
    """Set how algorithms are chosen, for the whole process.

    HEURISTIC, the default, goes by rule and times nothing. PROFILE times the candidates at a
    problem's first call, and stores the result. Add REPRODUCIBLE to either for equal bits in every
    process. Give `Strategy` flags, or their names joined by ``_``.

    >>> mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    """
    state.set_strategy(parse_strategy(option))


def get_execution_strategy() -> Strategy:
    """The current `Strategy`: HEURISTIC or PROFILE, with or without REPRODUCIBLE."""
    return state.current.strategy


def set_conv_execution_strategy(option: Strategy | str) -> None:
    """Deprecated: use `set_execution_strategy`."""
    _warn_of_alias("set")
    set_execution_strategy(option)


def get_conv_execution_strategy() -> Strategy:
    """Deprecated: use `get_execution_strategy`."""
    _warn_of_alias("get")
    return get_execution_strategy()


def _warn_of_alias(verb: str) -> None:
    message = f"{verb}_conv_execution_strategy is deprecated; use {verb}_execution_strategy"
    warnings.warn(message, DeprecationWarning, stacklevel=3)


def execution_strategy(option: Strategy | str) -> "contextlib._GeneratorContextManager[None]":
    """Set the strategy for a block or a decorated function, and restore it afterwards.

    Meanwhile it holds for every thread.

    >>> with mp.execution_strategy("PROFILE"):
    ...     model(x)
    """
    return _strategy_scope(parse_strategy(option))


@contextlib.contextmanager
def _strategy_scope(strategy: Strategy) -> Iterator[None]:
    before = get_execution_strategy()
    state.set_strategy(strategy)
    try:
        yield
    finally:
        state.set_strategy(before)


def clear_algorithm_cache() -> None:
    """Forget the choices and packed weights held in memory. The profile store stays."""
    state.advance_epoch()
    state.process[UNSTORED_CHOICES].clear()
    packing.forget()


def configure(**settings: object) -> None:
    """Change settings for the whole process, and empty the algorithm cache.

    `get_settings` shows them all, and docs/reference/settings.md says what they do. Each can also
    be set by a variable, such as ``MEGAPICK_CACHE_DIR``. If any is refused, with a `SettingError`,
    none changes.

    >>> mp.configure(frozen_weights=True, workspace_limit="512MiB")
    """
    state.advance_epoch(settings)
    state.process[FAULTS].clear()
    packing.apply_settings()


def get_settings() -> Settings:
    """The current settings, as an object with a read-only attribute for each. See `configure`."""
    return state.current.settings


@contextlib.contextmanager
def options(**settings: object) -> Iterator[None]:
    """`configure` for a block or a decorated function. Meanwhile it holds for every thread.

    >>> with mp.options(allow_transforms=False):
    ...     model(x)
    """
    before = get_settings()
    configure(**settings)
    try:
        yield
    finally:
        configure(**{name: getattr(before, name) for name in settings})


def register(
    operator: str,
    *,
    name: str | None = None,
    reproducible: bool = False,
    transform: bool = False,
    supports: Callable[[Problem], bool] | None = None,
    version: str | None = None,
) -> Callable[[FunctionT], FunctionT]:
    """Decorate a function to make it a candidate under PROFILE, verified and timed like any other.

    `operator` is "conv1d" to "conv_transpose3d", "linear" or "matmul", and the function takes the
    arguments of torch's, by position. It replaces an earlier one of the same `name`. Declare it
    `reproducible` if equal operands give equal bits, and a `transform` if, like Winograd or FFT, it
    has larger rounding errors. `supports` takes a `Problem` and says whether to try it.
    Stored trials are made afresh when the function's code changes, or `version` if it is given.

    >>> @mp.register("matmul", reproducible=True)
    ... def by_einsum(a, b):
    ...     return torch.einsum("...ij,...jk->...ik", a, b)
    """
    if operator not in user.OPERATORS:
        raise ValueError(f"unknown operator {operator!r}; choose from {', '.join(user.OPERATORS)}")
    if supports is not None and not callable(supports):
        raise TypeError("supports must be a function that takes the problem")

    def add(function: FunctionT) -> FunctionT:
        if not callable(function):
            raise TypeError(f"register decorates a function, not {type(function).__name__}")
        chosen_name = getattr(function, "__name__", "") if name is None else name
        if not isinstance(chosen_name, str) or not re.fullmatch(r"[^>:,*?[]+", chosen_name):
            raise ValueError(f"{chosen_name!r} cannot name an algorithm: leave out > : , * ? and [")
        attributes = Attributes(bool(reproducible), bool(transform))
        algorithm = user.UsersAlgorithm(
            operator, chosen_name, function, attributes, supports, version
        )
        registry.add(algorithm, operator)
        state.advance_epoch()
        return function

    return add


def unregister(operator: str, name: str) -> None:
    """Remove an algorithm that `register` added. Raises a ValueError if there is none."""
    registry.remove(name, operator)
    state.advance_epoch()


def _read_environment() -> Epoch:
    try:
        return Epoch(strategy_from_environment(os.environ), settings_from_environment(os.environ))
    except ValueError as error:
        # The command imports this before it can catch anything, and owes its user one line.
        is_module = (
            sys.argv[:1] == ["-m"] and "megapick" in sys.orig_argv[: -len(sys.argv) + 1 or None]
        )
        if is_module or os.path.basename("".join(sys.argv[:1])) == "megapick":
            print(f"megapick: error: {error}", file=sys.stderr)
            sys.exit(2)
        raise


state.current = _read_environment()
