"""The strategy and settings in force, and the places where each layer keeps what it remembers."""

import functools
import os
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from megapick.core.algorithm import Source
from megapick.core.device import Timer
from megapick.core.trial import EAGER, Limits, Mode
from megapick.strategy import Strategy

if TYPE_CHECKING:  # they warn through this module
    from megapick.core.settings import Settings
    from megapick.report import Report

MOST_CACHED = 2048  # more than a large model has problems; each takes some kilobytes

K = TypeVar("K")
V = TypeVar("V")


class Slot(Generic[V]):
    """Something that a module remembers. The module declares it, and a `Scope` holds its value.

    So no module has a mutable global, and a new epoch, or a test, starts afresh.
    """

    def __init__(self, make: Callable[[], V]) -> None:
        self.make = make


class Scope(dict[Slot[Any], Any]):
    def __missing__(self, slot: Slot[V]) -> V:
        return self.setdefault(slot, slot.make())

    if TYPE_CHECKING:  # at run time a lookup is dict's own, which a cache hit can afford

        def __getitem__(self, slot: Slot[V]) -> V: ...


@dataclass(frozen=True, slots=True)
class Epoch:
    """A strategy and settings, with their caches.

    A change installs a new epoch, so a tuning in flight fills only the old caches.
    """

    strategy: Strategy
    settings: "Settings"
    # The call cache, by the devices, dtypes, sizes and strides of a call's operands.
    calls: dict[Hashable, Any] = field(default_factory=dict)
    caches: Scope = field(default_factory=Scope)  # they outlast a change of REPRODUCIBLE alone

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


class Process(Scope):
    """What outlasts an epoch. Tests install one with their own algorithms and timer."""

    def __init__(self, sources: dict[tuple[str | None, str], Source] | None = None) -> None:
        # The registry, by operator and name. The operator is None for built-in algorithms.
        self.sources = sources or {}
        self.cpu_timer: Timer | None = None  # in place of the clock
        self.warned: set[Hashable] = set()
        self.shows_progress = True
        self.observers: tuple[Any, ...] = ()  # see `runtime.observation`; every call asks for them


@dataclass(slots=True)
class Routing:
    """megapick's kernels in torch's dispatcher."""

    for_threads: list[Any] = field(default_factory=list)  # at keys that only `routing` turns on
    for_process: list[Any] = field(default_factory=list)  # at keys that every thread passes
    is_enabled: bool = False


@dataclass(slots=True)
class Counters:
    problems_profiled: int = 0
    problems_waiting: int = 0  # for `tuning_share` to allow their search
    store_hits: int = 0
    tuning_seconds: float = 0.0
    packing_seconds: float = 0.0  # of the weights whose copies are kept
    # Estimates. The first goes by each choice's measured lead over torch, less routing's own time.
    seconds_saved: float = 0.0
    seconds_saved_by_optimize: float = 0.0  # beyond that, and less its traces
    models_optimized: int = 0
    seconds_not_compared: float = 0.0  # in calls of algorithms that never raced torch
    # In all threads. Calls that overlap share one stretch of the job's time.
    calls_running: int = 0
    models_running: int = 0


class Thread(threading.local):
    in_users_algorithm = False  # which may call the function that it stands for
    is_explaining = False  # then a problem gets a full search
    is_inside_model = False  # under `enable(optimize=True)`
    is_internal = False  # then `explain` does not report its calls
    packs_without_room = False
    was_routed: bool | None = None  # before its `routing` blocks, as a backward pass's worker is
    expected_problems: tuple[int, int, float] | None = None  # those before, their number, and when
    # While there are observers: the time of the calls within the present one, the forward call
    # whose gradients are being computed, and why the last call went to torch.
    observed_seconds = 0.0
    differentiated: "Report | None" = None
    why_not_covered: str | None = None
    optimized_call: Any = None  # what the innermost call of an optimized model is for
    grown_caches: list[Any] | None = None  # in that call; see graph/execution/growth.py

    def __init__(self) -> None:
        self.method_calls: dict[int, Any] = {}  # of optimized models, by the id of their owner
        self.routing_blocks: set[object] = set()  # a token for each that is open


current: Epoch  # `megapick.api` reads the first from the environment
process = Process()
routing = Routing()
counters = Counters()
thread = Thread()

# One `optimize` or `tune_kernel` at a time. They run the user's code, which may wait for a thread
# that needs the tuning lock, as a backward pass on a GPU does. So this one is taken first.
optimizing_lock = threading.RLock()
# One tuning at a time: two would spoil each other's timings. Re-entrant, because a candidate
# may itself call megapick.
tuning_lock = threading.RLock()
change_lock = threading.Lock()


def _reset_locks() -> None:
    global optimizing_lock, tuning_lock, change_lock
    optimizing_lock, tuning_lock = threading.RLock(), threading.RLock()
    change_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)


def set_strategy(strategy: Strategy) -> None:
    global current
    with change_lock:
        if Strategy.PROFILE in strategy ^ current.strategy:
            current = Epoch(strategy, current.settings)
        elif strategy != current.strategy:
            current = replace(current, strategy=strategy, calls={})


def advance_epoch(changes: Mapping[str, object] | None = None) -> None:
    """Empty the caches, and change these settings."""
    global current
    with change_lock:
        current = Epoch(current.strategy, current.settings.changed(changes or {}))


def remember(cache: dict[K, V], key: K, value: V, most: int | None = None) -> V:
    """Add to a bounded cache. If another thread was first, its value is the one returned."""
    most = most or MOST_CACHED
    if len(cache) >= most:
        for oldest in list(cache)[: most // 4]:
            cache.pop(oldest, None)
    return cache.setdefault(key, value)


@functools.lru_cache(256, typed=True)
def shared(value: K) -> K:
    """One object for equal values. What each new size keeps brings on a full garbage collection."""
    return value
