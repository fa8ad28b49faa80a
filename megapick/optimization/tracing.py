"""A model's traces: running it under Dynamo, and deciding whether to trace it once more."""

import enum
import types
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from megapick.core import state
from megapick.errors import logger, reraise_if_fatal, warn_once
from megapick.graph.capture.autocast import Autocast
from megapick.graph.capture.to_aten import TurnsGradientsOn
from megapick.optimization import snapshot
from megapick.optimization.calls import Arguments, Call, Signature
from megapick.optimization.compiled_graph import CALLS_OWN, CompiledGraph
from megapick.optimization.owner import Declined, Owner
from megapick.runtime import layouts, torch_internals
from megapick.runtime.observation import OPTIMIZING, observing
from megapick.runtime.torch_internals import dynamo, pytree

_EXPLODES = "the arithmetic of its sizes grows without bound"
_MOST_TRACES = 64  # of one function
_MOST_WASTED = 8  # successive traces of a whole model that no second call has used


def _call_forward(model: nn.Module, args: Any, kwargs: Any, keywords: tuple[str, ...]) -> Any:
    """Dynamo would not guard the order of the keywords, which a model may depend on."""
    return model.forward(*args, **{name: kwargs[name] for name in keywords})


class NotWhole(Exception):
    """The model is not one graph for this call. Nothing has run yet."""


class OpenAxes(enum.Enum):
    """Those whose lengths a trace leaves symbolic."""

    ALL = enum.auto()
    BATCH = enum.auto()
    NONE = enum.auto()


class _Way(NamedTuple):
    """Each has a tracer, and so a cache of traces, of its own."""

    is_whole: bool  # or else graph breaks are allowed
    modes: Hashable  # what Dynamo's guards do not cover


@dataclass
class Traced:
    graph: CompiledGraph
    why: str  # it was traced
    is_whole: bool
    keywords: tuple[str, ...]
    uses: int = 0
    has_served: bool = False
    changes_the_model: bool = False  # or a global: it stores to more than its arguments
    # Of a whole one, for `save`:
    side_effects: list[str] = field(default_factory=list)
    example: Arguments | None = None
    reads_strides: bool = False
    autocast: Autocast = field(default_factory=Autocast.current)


class Traces:
    def __init__(self, owner: Owner, signature: Signature, run_graph: Callable[..., Any]) -> None:
        """`run_graph` is a method that takes a trace and its graph's arguments."""
        self.made: list[Traced] = []
        self.breaks: dict[Hashable, str] = {}  # why the model is not one graph, by a call's wording
        self._owner, self._signature = owner, signature
        self._run_graph = weakref.WeakMethod(run_graph)
        self._tracers: dict[_Way, dynamo.Tracer] = {}
        self._attempts = Counter[Hashable]()  # by way and function
        self._given_up: dict[Hashable, str] = {}  # the same
        self._open_axes = OpenAxes.ALL
        self._asks_for_grad_mode = False
        self._in_progress: dynamo.Trace | None = None

    def run_whole(self, model: nn.Module, call: Call) -> Any:
        """One trace serves under `no_grad`, `inference_mode`, `routing` and any thread count."""
        if call.records_gradients and self._asks_for_grad_mode:
            raise NotWhole("it calls torch.is_grad_enabled; call it under torch.no_grad()")
        modes = (
            Autocast.current(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            torch_internals.global_hooks(),
        )
        with torch_internals.in_one_mode():
            return self._run(_Way(True, modes), model, call)

    def run_pieces(self, model: nn.Module, call: Call) -> Any:
        """In the caller's own modes. The model's Python runs between the graphs."""
        return self._run(_Way(False, torch_internals.global_hooks()), model, call)

    def _run(self, way: _Way, model: nn.Module, call: Call) -> Any:
        if way not in self._tracers:
            try:
                backend, on_frame = _weakly(self._compile), _weakly(self._on_frame, way)
                self._tracers.setdefault(way, dynamo.Tracer(_call_forward, backend, on_frame))
            except (ImportError, AttributeError) as error:
                why = f"Dynamo has changed in torch {torch.__version__}: {error}"
                raise Declined(why, self._owner.by_operators(why)) from error
        args, kwargs = call.arguments
        return self._tracers[way].run(model, args, kwargs, tuple(kwargs))

    def _on_frame(self, way: _Way, code: types.CodeType, attempt: dynamo.Attempt) -> None:
        """For a frame that no trace serves. Unless this makes one, it runs as it is."""
        call, key = state.thread.optimized_call, (way, id(code))
        if way.is_whole and code is not self._tracers[way].code:
            return  # it only helps to rebuild the outputs
        if way.is_whole and call.wording in self.breaks:
            raise NotWhole(self.breaks[call.wording])
        if why := self._why_no_more(way, key):
            warning = f"{self._owner.name} runs operator by operator on new kinds of calls: {why}"
            if way.is_whole:
                raise Declined(why, warning)
            warn_once(warning, warning)
            return
        self._attempts[key] += 1
        try:
            self._trace(attempt, way.is_whole, call)
        except Exception as error:
            reraise_if_fatal(error)
            logger.info("tracing %s failed", self._owner.name, exc_info=True)
            if way.is_whole:
                self._attempts[key] -= 1  # a bad input must not use up the traces
                raise NotWhole(dynamo.why_failed(error)) from None

    def _why_no_more(self, way: _Way, key: Hashable) -> str | None:
        latest = [one for one in self.made if one.is_whole][-_MOST_WASTED:] if way.is_whole else []
        is_wasteful = sum(one.uses < 2 for one in latest) == _MOST_WASTED
        if is_wasteful or self._attempts[key] >= _MOST_TRACES:
            cause = self.made[-1].why if self.made else "its traces fail"
            self._given_up.setdefault(key, f"it needs too many traces, the last for this: {cause}")
        return self._given_up.get(key)

    @observing(OPTIMIZING)
    def _trace(self, attempt: dynamo.Attempt, is_whole: bool, call: Call) -> None:
        while True:
            is_symbolic = self._open_axes is OpenAxes.ALL and not call.has_marked_axes
            trace = self._in_progress = dynamo.Trace(is_whole, is_symbolic, call.records_gradients)
            if is_whole:
                trace.seal = self._owner
            opens_batch = self._open_axes is OpenAxes.BATCH
            try:
                with dynamo.batch_marked(call.arguments if opens_batch else ()):
                    attempt(trace)
                self._asks_for_grad_mode |= trace.asks_for_grad_mode
                return
            except dynamo.SizesExplode:
                if self._open_axes is OpenAxes.NONE:
                    raise RuntimeError(_EXPLODES) from None
                self._open_axes = OpenAxes.NONE if opens_batch else OpenAxes.BATCH

    def _compile(self, module: Any, examples: list[Any]) -> Callable[..., Any]:
        call, trace, name_of = (
            state.thread.optimized_call,
            self._in_progress,
            self._signature.name_of,
        )
        assert trace is not None
        graph = CompiledGraph(self._owner, module, examples, name_of, trace.is_whole)
        keywords = tuple(call.arguments[1])
        traced = Traced(graph, self._why_traced(trace, keywords), trace.is_whole, keywords)
        if trace.is_whole:
            if graph.failure is TurnsGradientsOn:
                raise NotWhole(graph.report.why)
            dynamo.drop_guard_on_global_state()
            changed = dynamo.side_effects()
            traced.side_effects = list(map(name_of, changed))
            traced.reads_strides = trace.reads_strides
            weights = [examples[place] for place in graph.weight_places if place < len(examples)]
            traced.changes_the_model = not all(name.startswith(CALLS_OWN) for name in changed)
            if traced.changes_the_model or not snapshot.owns_all(dynamo.first_argument(), weights):
                self._owner.expose()
            with torch_internals.dispatch_modes_suspended():
                traced.example = _copy_of(call.arguments)
        self.made.append(traced)
        logger.info("%s is traced: %s", self._owner.name, traced.why)
        return _weakly(self._call_graph, len(self.made) - 1)

    def _call_graph(self, index: int, *arguments: Any) -> Any:
        self.made[index].uses += 1
        run_graph = self._run_graph()
        assert run_graph is not None
        return run_graph(self.made[index], self.made[index].graph.unpacked.arguments(arguments))

    def _why_traced(self, trace: dynamo.Trace, keywords: tuple[str, ...]) -> str:
        known = [one.keywords for one in self.made] if trace.is_whole else []
        if known and keywords not in known:
            differing = ", ".join(sorted(set(keywords) ^ set(known[0])))
            why = f"the keywords differed: {differing or 'in their order'}"
        elif causes := list(dict.fromkeys(map(self._signature.name_of, trace.causes))):
            why = f"a guard failed: {' or '.join(causes[:2])}"
        elif known:
            why = "autocast, determinism, the default dtype or a global hook differed"
        else:
            why = "the first call"
        return why if self._open_axes is OpenAxes.ALL else f"{why}; sizes are fixed: {_EXPLODES}"


def _weakly(method: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """Dynamo's caches outlive the model, on the code of its classes, and must not keep it."""
    return partial(_call_weakly, weakref.WeakMethod(method), *first)


def _call_weakly(method: "weakref.WeakMethod[Any]", *arguments: Any) -> Any:
    return method()(*arguments)  # type: ignore[misc]


def _copy_of(arguments: Arguments) -> Arguments | None:
    """None unless they are tensors and plain values."""
    leaves, structure = pytree.tree_flatten(arguments)
    is_plain = all(torch.is_tensor(leaf) or not snapshot.holds_any(leaf) for leaf in leaves)
    return pytree.tree_unflatten(layouts.copies(leaves), structure) if is_plain else None
