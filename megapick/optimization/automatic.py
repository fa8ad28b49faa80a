"""`enable(optimize=True)`: a program's models go through `optimize` once that will pay.

It takes the place of `nn.Module.__call__`, since a hook cannot replace a call. What it knows of a
model is kept on the model, so that the two are freed together, but is left out of its copies.
"""

import functools
import statistics
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from megapick.core import state
from megapick.core.state import counters
from megapick.errors import logger, warn_once
from megapick.graph.planning.planner import Options
from megapick.optimization import optimize
from megapick.optimization.drop_in import OptimizedModule, call_method, runner_of
from megapick.optimization.method_calls import library_of
from megapick.runtime import torch_internals
from megapick.runtime.devices import DEVICES
from megapick.selection import selector

_ATTRIBUTE = "_megapick_usage"
_TIMES_THE_COST = 3  # that a model has run before it switches, so the switch adds a third at most
_MOST_LOSS_A_CALL = 0.1  # as a share of that cost, so that a few slow traces cannot undo it
# About what `optimize` takes:
_SECONDS = 1.5
_FOR_A_MODULE = 0.02  # seconds
_FOR_A_WEIGHT = 1e-8  # seconds, for each of its numbers
_CALLS = 12  # of the model
_RECENT_CALLS = 15  # of one size, whose median is its speed
_NEVER = (torch.jit.ScriptModule, torch.fx.GraphModule)


@dataclass
class _Patches:
    precision: str | None = None
    originals: dict[tuple[type, str], Any] = field(default_factory=dict)


_PATCHES = state.Slot(_Patches)


class Times(NamedTuple):
    seconds: float
    saved: float  # by tuned operators


class _Kind(NamedTuple):
    """Of calls whose times can be compared. Each field is an octave."""

    elements: int  # of the inputs
    threads: int  # that are in a model at once, and wait for one another


def _kind_of(elements: int) -> _Kind:
    return _Kind(elements.bit_length(), (counters.models_running or 1).bit_length())


class Usage:
    """Of one model."""

    def __init__(self, model: nn.Module) -> None:
        self.model_id = id(model)  # a shallow copy of the model has this object too
        self.fast: OptimizedModule | None = None
        modules, weights = len(list(model.modules())), list(model.parameters())
        self.is_given_up = modules == 1 or not any(weight.dim() > 1 for weight in weights)
        self._fixed_cost = _SECONDS + _FOR_A_MODULE * modules
        self._fixed_cost += _FOR_A_WEIGHT * sum(weight.numel() for weight in weights)
        self.calls = 0
        self._seconds = 0.0  # their time
        self._times_per_element: dict[_Kind, deque[Times]] = {}  # before the switch
        self._gained = 0.0  # seconds, after it

    def __reduce__(self) -> Any:
        return OrderedDict, ()  # which `torch.load` accepts under weights_only

    @property
    def _cost(self) -> float:
        return self._fixed_cost + _CALLS * self._seconds / max(1, self.calls)

    @property
    def is_worth_optimizing(self) -> bool:
        return self._seconds >= _TIMES_THE_COST * self._cost

    def note_plain_call(self, elements: int, seconds: float, saved: float) -> None:
        self.calls += 1
        self._seconds += seconds
        recent = self._times_per_element.setdefault(_kind_of(elements), deque(maxlen=_RECENT_CALLS))
        recent.append(Times(seconds / elements, saved / elements))

    def expected(self, elements: int) -> Times | None:
        """Of the model as it ran before the switch, going by this octave of sizes or the next.

        The one below would promise too much: a small call's time goes to reading the weights, and
        does not grow with its size.
        """
        known = self._times_per_element
        recent = known.get(_kind_of(elements)) or known.get(_kind_of(2 * elements))
        if not recent:
            return None
        columns = zip(*recent.copy(), strict=True)
        return Times(*(statistics.median(column) * elements for column in columns))

    def note_optimized_call(self, seconds: float, expected: float) -> bool:
        """Whether it may stay: until its losses exceed its gains by the cost of the switch.

        All calls count, so that a busy spell of the machine does not undo a long job's switch.
        """
        self._gained += max(expected - seconds, -_MOST_LOSS_A_CALL * self._cost)
        return self._gained > -self._cost


def start(precision: str | None) -> None:
    state.process[_PATCHES].precision = Options.checked(precision=precision).precision
    _patch(nn.Module, "__call__", _calling)


def stop() -> None:
    originals = state.process[_PATCHES].originals
    while originals:
        (kind, name), original = originals.popitem()
        setattr(kind, name, original)


def _patch(kind: type, name: str, around: Callable[[Any], Callable[..., Any]]) -> None:
    originals = state.process[_PATCHES].originals
    if (kind, name) not in originals:
        original = originals[kind, name] = vars(kind)[name]
        setattr(kind, name, functools.wraps(original)(around(original)))


def _calling(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        thread = state.thread
        if torch.compiler.is_compiling() or thread.is_inside_model or not _is_inference(module):
            return original(module, *args, **kwargs)
        usage = _usage_of(module)
        thread.is_inside_model = True
        counters.models_running += 1
        try:
            if usage is None or usage.is_given_up:
                return original(module, *args, **kwargs)
            is_stand_in = isinstance(module, OptimizedModule)  # as an encoder is, in `generate`
            if usage.fast is None and not is_stand_in:
                _consider(usage, module)
            model = module if usage.fast is None or is_stand_in else usage.fast
            start, tuning, saved = (
                time.perf_counter(),
                counters.tuning_seconds,
                counters.seconds_saved,
            )
            output = original(model, *args, **kwargs)
            seconds = time.perf_counter() - start - (counters.tuning_seconds - tuning)
            _note_call(
                usage, model, [*args, *kwargs.values()], seconds, counters.seconds_saved - saved
            )
            return output
        finally:
            thread.is_inside_model = False
            counters.models_running -= 1

    return call


def _generating(original: Callable[..., Any]) -> Callable[..., Any]:
    """On the stand-in, all steps need one hash of the weights, and not one each."""

    def generate(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        usage = None if isinstance(model, OptimizedModule) else _usage_of(model)
        if usage is None or usage.fast is None or model.training or state.thread.is_inside_model:
            return original(model, *args, **kwargs)
        return call_method(usage.fast, original, args, kwargs)

    return generate


def _is_inference(module: nn.Module) -> bool:
    """A hook of its own would be given the stand-in, so then its children count instead."""
    if torch.is_grad_enabled() or module.training or state.thread.optimized_call:
        return False
    return not (torch_internals.has_forward_hooks(module) or torch_internals.why_not_plain())


def _usage_of(model: nn.Module) -> Usage | None:
    """None for one that is compiled or has no weights yet. A stand-in has its model's."""
    if isinstance(model, OptimizedModule):  # whose own `__dict__` would hand out its weights
        usage = vars(runner_of(model).model).get(_ATTRIBUTE)
        return usage if isinstance(usage, Usage) else None
    if isinstance(model, _NEVER) or torch_internals.is_compiled(model):
        return None
    usage = vars(model).get(_ATTRIBUTE)
    if not isinstance(usage, Usage) or usage.model_id != id(model):
        if any(map(nn.parameter.is_lazy, model.parameters())):
            return None
        usage = vars(model)[_ATTRIBUTE] = Usage(model)
    return usage


def _must_keep_its_bits() -> bool:
    cpu = DEVICES[torch.device("cpu")]
    return cpu is not None and selector.wants_reproducible(state.current, cpu)


def _consider(usage: Usage, model: nn.Module) -> None:
    is_due = not usage.calls if _must_keep_its_bits() else usage.is_worth_optimizing
    if not is_due or any(module.training for module in model.modules()):
        return
    usage.fast = optimize(model, copy=False, precision=state.process[_PATCHES].precision)
    counters.models_optimized += 1
    logger.info("%s now runs through optimize", type(model).__name__)
    owner = next((kind for kind in type(model).__mro__ if "generate" in vars(kind)), None)
    if owner and library_of(vars(owner)["generate"]):
        _patch(owner, "generate", _generating)


def _note_call(
    usage: Usage, model: nn.Module, arguments: list[Any], seconds: float, saved: float
) -> None:
    elements = max(1, _count_elements(arguments))
    if not isinstance(model, OptimizedModule):
        usage.note_plain_call(elements, seconds, saved)
    elif (expected := usage.expected(elements)) is not None:
        threads = counters.models_running
        counters.seconds_saved_by_optimize += (expected.seconds - seconds) / threads
        counters.seconds_saved += (max(0.0, expected.saved) - saved) / threads
        may_stay = usage.note_optimized_call(seconds, expected.seconds)
        if model is usage.fast and not (may_stay or _must_keep_its_bits()):
            name = runner_of(model).owner.name
            usage.fast, usage.is_given_up = None, True
            warn_once((name, "back"), f"{name} was slower through optimize, and goes back")
    else:
        counters.seconds_not_compared += seconds


def _count_elements(values: Iterable[Any]) -> int:
    """Of the tensors among the arguments, and in a mapping of features."""
    groups = (value.values() if isinstance(value, Mapping) else [value] for value in values)
    return sum(one.numel() for group in groups for one in group if isinstance(one, torch.Tensor))
