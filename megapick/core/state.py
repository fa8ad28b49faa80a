"""The home of all that megapick remembers in a process. Nothing else has a mutable global."""

from __future__ import annotations

import functools
import math
import os
import threading
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from megapick.core.algorithm import Source
from megapick.core.device import Timer
from megapick.core.problem import Problem
from megapick.core.trial import EAGER, Limits, Mode
from megapick.strategy import Strategy

if TYPE_CHECKING:  # the modules that fill the caches, and one that warns through this one
    from megapick.core.operators.sizes import SizeClass
    from megapick.core.settings import Settings
    from megapick.dispatch.call_cache import Entry, Listener
    from megapick.report import Report
    from megapick.runtime.observation import Observer
    from megapick.runtime.packing import PackedCopy
    from megapick.runtime.prepared import Choice
    from megapick.selection.size_classes import Ranking
    from megapick.selection.tuned_sizes import TunedSize
    from megapick.store.files import Store
    from megapick.workload.recording import Seen

MOST_CACHED = 2048

K = TypeVar("K")
V = TypeVar("V")


@dataclass(frozen=True, slots=True)
class Epoch:
    """A strategy and settings, with their caches.

    A change installs a new epoch, so a tuning in flight fills only the old caches.
    """

    strategy: Strategy
    settings: Settings
    # The algorithm cache, by problem, whether the choice had to be reproducible, and mode.
    choices: dict[tuple[Problem, bool, Mode], Choice] = field(default_factory=dict)
    # The call cache, by the devices, dtypes, sizes and strides of a call's operands.
    calls: dict[Hashable, tuple[Entry, ...]] = field(default_factory=dict)
    # The same for attention and BatchNorm, whose operands differ.
    others: dict[Hashable, Any] = field(default_factory=dict)
    # By layer: the sizes at which it has been tuned, for its other sizes to reuse.
    tuned_sizes: dict[Hashable, dict[Problem, TunedSize]] = field(default_factory=dict)
    # By class of sizes and limits: what the sizes that were not tuned run.
    rankings: dict[tuple[SizeClass, Limits], Ranking] = field(default_factory=dict)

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


@dataclass(slots=True)
class UncountedWrites:
    """Writes that advance no version counter, such as a fused optimiser's, each as a new token."""

    latest: object = None
    by_address: dict[int, object] = field(default_factory=dict)
    to_trained: object = None
    to_all: object = None


@dataclass(slots=True)
class Process:
    """What outlasts an epoch. Tests install one with their own algorithms and timer."""

    # The registry, by operator and name. The operator is None for built-in algorithms.
    sources: dict[tuple[str | None, str], Source] = field(default_factory=dict)
    cpu_timer: Timer | None = None  # in place of the clock
    warned: set[Hashable] = field(default_factory=set)
    shows_progress: bool = True

    # Reproducible requests that the rule had to answer. Never cleared: the bits must not change.
    sticky_fallbacks: set[Hashable] = field(default_factory=set)
    # Choices that could not be stored, with the algorithms that were tried. Without them, a busy
    # program that changes a setting for each request would tune for each request.
    unstored: dict[Hashable, tuple[list[Source], Choice]] = field(default_factory=dict)
    stores: dict[Path, Store] = field(default_factory=dict)
    recordings: dict[Path, Seen] = field(default_factory=dict)
    compiler_faults: dict[Hashable, tuple[float, str]] = field(default_factory=dict)  # when, how
    kernel_libraries: dict[Hashable, Any] = field(default_factory=dict)  # by cache folder
    # By process and device: the heartbeat file of each lock that is held.
    device_locks: dict[tuple[int, str], Path | None] = field(default_factory=dict)
    next_bought_search: float = -math.inf  # the earliest time for one
    # How long a busy machine has been waited for, and when that was last so.
    waited: tuple[float, float] = (0.0, -math.inf)

    # By the id of a weight's storage. Each step on these dicts is atomic, so there is no lock
    # for a finalizer or a fork to trip over.
    packed: dict[int, dict[Hashable, PackedCopy]] = field(default_factory=dict)
    exempt_from_packed_limit: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    kept_weights: weakref.WeakValueDictionary[bytes, Any] = field(  # of graphs, by their hash
        default_factory=weakref.WeakValueDictionary
    )
    kept_casts: weakref.WeakValueDictionary[int, Any] = field(  # storages, by the weight's id
        default_factory=weakref.WeakValueDictionary
    )
    arenas: weakref.WeakValueDictionary[None, Any] = field(  # the one pool of all programs
        default_factory=weakref.WeakValueDictionary
    )
    optimized_classes: weakref.WeakValueDictionary[int, type] = field(  # by the id of their base
        default_factory=weakref.WeakValueDictionary
    )
    writes: UncountedWrites = field(default_factory=UncountedWrites)
    memory_bytes: int | None = None  # that this process may use, once it has been read
    realigned_bytes: int = 0
    # cuDNN does not say that a CUDA graph may outlive the plans in it, so these are never freed.
    captured_plans: set[object] = field(default_factory=set)

    listeners: dict[object, Listener] = field(default_factory=dict)  # see `explain`
    observers: tuple[Observer, ...] = ()  # see `profile`


@dataclass(slots=True)
class Routing:
    """megapick's kernels in torch's dispatcher."""

    for_threads: list[Any] = field(default_factory=list)  # at keys that only `routing` turns on
    for_process: list[Any] = field(default_factory=list)  # at keys that every thread passes
    is_enabled: bool = False


@dataclass(slots=True)
class Counters:
    problems_profiled: int = 0
    store_hits: int = 0
    tuning_seconds: float = 0.0
    seconds_saved: float = 0.0  # an estimate, from the stored timings


class Thread(threading.local):
    in_users_algorithm = False  # which may call the function that it stands for
    is_explaining = False  # then a problem gets a full search
    is_internal = False  # then `explain` does not report its calls
    packs_without_room = False
    was_routed: bool | None = None  # before its `routing` blocks, as a backward pass's worker is
    expected_problems: tuple[int, int, float] | None = None  # those before, their number, and when
    # While there are observers: the time of the calls within the present one, the forward call
    # whose gradients are being computed, and why the last call went to torch.
    observed_seconds = 0.0
    differentiated: Report | None = None
    why_not_covered: str | None = None
    optimized_call: Any = None  # what the innermost call of an optimized model is for

    def __init__(self) -> None:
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
            current = replace(current, strategy=strategy, calls={}, others={})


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
