"""Timing each call for `profile`, and naming its algorithm for torch's profiler."""

import contextlib
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from megapick.core import state
from megapick.core.state import counters
from megapick.errors import suppress
from megapick.report import GraphReport, Report
from megapick.runtime import torch_internals

_CALLS_NAMED = 256  # of one subject, since a layer is found by a walk up the stack


class Untuned(NamedTuple):
    operator: str
    why: str


OPTIMIZING = Untuned("optimize", "capturing and planning count as tuning")

Subject = Report | GraphReport | Untuned


@dataclass
class Tally:
    subject: Subject
    calls: int = 0
    seconds: float = 0.0
    layers: dict[str, None] = field(default_factory=dict)


class Observer:
    def __init__(self) -> None:
        self.tallies: dict[Hashable, Tally] = {}
        # By the id of a model, which may be unhashable, and may die.
        self._paths: dict[int, tuple[weakref.ref[nn.Module], dict[int, str]]] = {}

    def add(self, subject: Subject, seconds: float) -> None:
        tally = self.tallies.setdefault(_key_of(subject), Tally(subject))
        tally.calls += 1
        tally.seconds += seconds
        if tally.calls <= _CALLS_NAMED:
            tally.layers.update(dict.fromkeys(self._layers()))

    def _layers(self) -> list[str]:
        if forward := state.thread.differentiated:
            tally = self.tallies.get(_key_of(forward))
            return list(tally.layers) if tally else []
        if not (modules := torch_internals.modules_being_called()):
            return []
        layer, model = modules[0], modules[-1]
        known = self._paths.get(id(model))
        if known is None or known[0]() is not model:
            known = self._paths[id(model)] = weakref.ref(model), {}
            with suppress(TypeError):
                known[1].update((id(module), path) for path, module in model.named_modules())
        return [known[1].get(id(layer)) or type(layer).__name__]


def _key_of(subject: Subject) -> Hashable:
    if isinstance(subject, Report):
        return subject.problem, subject.chosen
    return subject if isinstance(subject, Untuned) else id(subject)


@contextlib.contextmanager
def observing(subject: Subject) -> Iterator[None]:
    """The time of any observed call or tuning inside it is not its own."""
    thread, outer, observers = state.thread, state.thread.observed_seconds, state.process.observers
    tuning, thread.observed_seconds = counters.tuning_seconds, 0.0
    start = _now() if observers else 0.0
    try:
        with _named_for_profiler(subject):
            yield
    finally:
        seconds = _now() - start - (counters.tuning_seconds - tuning) if observers else 0.0
        for observer in observers:
            observer.add(subject, max(0.0, seconds - thread.observed_seconds))
        thread.observed_seconds = outer + max(0.0, seconds)


def observed(subject: Subject, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with observing(subject):
        return function(*args, **kwargs)


def left_to_torch(operator: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a call that has just been turned down."""
    why, state.thread.why_not_covered = state.thread.why_not_covered, None
    return observed(Untuned(operator, why or "nothing beats torch"), function, *args, **kwargs)


def _now() -> float:
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    return time.perf_counter()


def _named_for_profiler(subject: Subject) -> contextlib.AbstractContextManager[Any]:
    if isinstance(subject, Untuned) or not torch_internals.is_profiler_on():
        return contextlib.nullcontext()
    return torch_internals.profiler_range(f"megapick::{subject.chosen}")
