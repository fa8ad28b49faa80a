"""The process-wide strategy and settings, and the algorithm cache that belongs to them."""

import os
import sys
import threading
from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from megapick.core.problem import Problem
from megapick.core.settings import Settings, settings_from_environment
from megapick.core.trial import EAGER, Limits, Mode
from megapick.runtime import c_compiler, packing
from megapick.runtime.devices import host_memory
from megapick.selection.choice import Choice
from megapick.strategy import Strategy, strategy_from_environment

MOST_CACHED = 2048
MOST_WEIGHTS = 8192
_ASSUMED_MEMORY = 8 << 30  # on Windows

K = TypeVar("K")
V = TypeVar("V")


@dataclass(frozen=True, slots=True)
class State:
    """One epoch. A change installs another, so a tuning in flight fills only the old caches."""

    strategy: Strategy
    settings: Settings
    # The algorithm cache, by problem, whether the choice had to be reproducible, and mode.
    choices: dict[tuple[Problem, bool, Mode], Choice] = field(default_factory=dict)
    # Shortcuts to those choices, by the raw signature of a call.
    routes: dict[Hashable, Any] = field(default_factory=dict)
    # The proxy's guess at the next call, by the id of its weight: the last call with that weight.
    guesses: dict[int, Any] = field(default_factory=dict)
    # The sizes at which each layer has been tuned, for the others to borrow from.
    layers: dict[Hashable, Any] = field(default_factory=dict)

    def limits(self, reproducible: bool, mode: Mode = EAGER) -> Limits:
        settings = self.settings
        return Limits(
            reproducible,
            settings.allow_transforms,
            settings.workspace_limit,
            settings.deny,
            settings.force,
            settings.op_compile,
            settings.batch_invariant,
            settings.keep_nans,
            mode,
        )


def _pass_on(settings: Settings) -> None:
    """The services below the algorithms cannot import this module."""
    limit = settings.packed_limit
    if limit is None:
        limit = (host_memory.total_bytes() or _ASSUMED_MEMORY) // 4
    packing.reconfigure(limit)
    c_compiler.reconfigure(settings.cache_dir)


def _from_environment() -> State:
    try:
        return State(strategy_from_environment(os.environ), settings_from_environment(os.environ))
    except ValueError as error:
        # The command imports this before it can catch anything, and owes its user one line.
        is_module = (
            sys.argv[:1] == ["-m"] and "megapick" in sys.orig_argv[: -len(sys.argv) + 1 or None]
        )
        if is_module or os.path.basename("".join(sys.argv[:1])) == "megapick":
            print(f"megapick: error: {error}", file=sys.stderr)
            sys.exit(2)
        raise


current = _from_environment()
_pass_on(current.settings)

# One tuning at a time: two would spoil each other's timings. Re-candidate, because a candidate
# may itself call megapick.
tuning_lock = threading.RLock()
_change_lock = threading.Lock()


# Set while `explain` makes its call, which searches a new problem in full.
is_explaining = ContextVar("is_explaining", default=False)


def _reset_locks() -> None:
    global tuning_lock, _change_lock
    tuning_lock, _change_lock = threading.RLock(), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)


def set_strategy(strategy: Strategy) -> None:
    global current
    with _change_lock:
        if Strategy.PROFILE in strategy ^ current.strategy:
            current = State(strategy, current.settings)
        elif strategy != current.strategy:
            current = replace(current, strategy=strategy, routes={}, guesses={})


def change_settings(changes: Mapping[str, object]) -> None:
    global current
    with _change_lock:
        current = State(current.strategy, current.settings.changed(changes))
        _pass_on(current.settings)


def advance_epoch() -> None:
    global current
    with _change_lock:
        current = State(current.strategy, current.settings)


def remember(cache: dict[K, V], key: K, value: V, most: int = MOST_CACHED) -> V:
    """Add to a bounded cache. If another thread was first, its value is the one returned."""
    if len(cache) >= most:
        for oldest in list(cache)[: most // 4]:
            cache.pop(oldest, None)
    return cache.setdefault(key, value)
