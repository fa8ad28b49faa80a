"""Calling a model under Dynamo: as one graph if it is one, and otherwise piece by piece."""

import contextlib
import enum
import inspect
import re
import types
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from megapick.core import state
from megapick.dispatch.routing import routing
from megapick.errors import logger, reraise_if_fatal, warn_once
from megapick.graph.capture.autocast import Autocast
from megapick.optimization import snapshot
from megapick.optimization.owner import Declined, Owner
from megapick.optimization.programs import CompiledGraph, plain_name
from megapick.report import GraphReport, TraceReport
from megapick.runtime import layouts, torch_internals
from megapick.runtime.observation import OPTIMIZING, observing
from megapick.runtime.torch_internals import dynamo, pytree

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Intercept = Callable[["Traced", Sequence[Any]], Any]  # takes the place of a whole graph's call

_EXPLODES = "the arithmetic of its sizes grows without bound"
_MOST_TRACES = 64  # of one function
_MOST_WASTED = 8  # successive traces of a whole model that no second call has used


def _call_forward(model: nn.Module, args: Any, kwargs: Any, keywords: tuple[str, ...]) -> Any:
    """Dynamo would not guard the order of the keywords, which a model may depend on."""
    return model.forward(*args, **{name: kwargs[name] for name in keywords})


class OpenAxes(enum.Enum):
    """Those whose lengths a trace leaves symbolic."""

    ALL = enum.auto()
    BATCH = enum.auto()
    NONE = enum.auto()


class NotWhole(Exception):
    """The model is not one graph for this call. Nothing has run yet."""


@dataclass
class Call:
    """What the present call of a model is for."""

    arguments: Arguments
    records_gradients: bool = False
    is_example: bool = False
    has_marked_axes: bool = False  # then the others are fixed
    intercept: Intercept | None = None
    is_made_up: bool = False  # an example that the user has not given
    has_traced: bool = False


@dataclass
class Traced:
    graph: CompiledGraph
    why: str  # it was traced
    is_whole: bool
    keywords: tuple[str, ...]
    side_effects: list[str] = field(default_factory=list)
    example: Arguments | None = None  # of a whole one, for `save`
    autocast: Autocast = field(default_factory=Autocast.current)
    uses: int = 0


class Runner:
    def __init__(self, model: nn.Module, owner: Owner) -> None:
        self.model, self.owner = model, owner
        self.traced: list[Traced] = []
        self.why_not_whole = ""
        self.main: Traced | None = None  # which the report is about
        self._tracers: dict[Hashable, dynamo.Tracer] = {}
        self._attempts = Counter[Hashable]()
        self._open_axes = OpenAxes.ALL
        self._asks_for_grad_mode = False
        self._given_up: dict[Hashable, str] = {}
        self._tracing: dynamo.Trace | None = None
        self._signature = _signature_of(model)

    def __call__(self, call: Call) -> Any:
        outer, state.thread.optimized_call = state.thread.optimized_call, call
        try:
            call.records_gradients = torch.is_grad_enabled()
            try:
                return self._as_a_whole(call)
            except NotWhole as error:
                why = str(error)
            except Declined as error:
                why, declined = "", error
            if why:
                return self._piece_by_piece(call, why)
            if call.intercept:
                raise declined
            args, kwargs = call.arguments
            # A trace has shown what the model's Python does with the weights.
            self.owner.is_private &= declined.chosen == "plain"
            forward = partial(self.model.forward, *args, **kwargs)
            return self.owner.answer_without_program(declined, forward)
        finally:
            state.thread.optimized_call = outer

    def _as_a_whole(self, call: Call) -> Any:
        args, kwargs = call.arguments
        if why := torch_internals.why_not_plain():
            self.owner.edits += 1  # no trace says what the model's Python does in this call
            raise Declined(why, chosen="plain")
        if call.records_gradients and _any_requires_grad((*args, *kwargs.values())):
            raise Declined("an input needs a gradient")
        if call.records_gradients and self._asks_for_grad_mode:
            raise NotWhole("it calls torch.is_grad_enabled; call it under torch.no_grad()")
        modes = (
            Autocast.current(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
        )
        with torch_internals.in_one_mode():
            output = self._tracer(modes).run(self.model, args, kwargs, tuple(kwargs))
        if call.has_traced and self.owner.is_private and snapshot.in_common(output, self.model):
            self.owner.is_private = False
        return output

    def _piece_by_piece(self, call: Call, why: str) -> Any:
        """In the caller's own modes. The model's Python runs between the graphs."""
        if call.intercept and (not call.is_example or (call.is_made_up and not self.why_not_whole)):
            raise Declined(f"it is not one graph: {why}")
        self.owner.is_private = False
        with (
            routing(),
            snapshot.leaving_no_trace(self.model)
            if call.is_example
            else nullcontext(self.model) as model,
        ):
            output = self._tracer(None).run(model, *call.arguments, tuple(call.arguments[1]))
        self.why_not_whole = self.why_not_whole or why
        warn_once(
            (self.owner.name, "pieces"),
            f"{self.owner.name} is optimized piece by piece: {self.why_not_whole}",
        )
        return output

    def _tracer(self, modes: Hashable) -> dynamo.Tracer:
        """`modes` is None for the one that allows graph breaks."""
        if modes not in self._tracers:
            # Dynamo's cache outlives the model, on the code of its class.
            compile, on_frame = (
                partial(_weakly, weakref.WeakMethod(m), modes)
                for m in (self._compile, self._on_frame)
            )
            try:
                self._tracers.setdefault(modes, dynamo.Tracer(_call_forward, compile, on_frame))
            except (ImportError, AttributeError) as error:
                why = f"Dynamo has changed in torch {torch.__version__}: {error}"
                raise Declined(why, self.owner.by_operators(why)) from error
        return self._tracers[modes]

    def _on_frame(self, modes: Hashable, code: types.CodeType, attempt: dynamo.Attempt) -> None:
        is_whole, key = modes is not None, (modes, id(code))
        if is_whole and code is not self._tracers[modes].code:
            return  # it only helps to rebuild the outputs
        if is_whole and self.why_not_whole:
            raise NotWhole(self.why_not_whole)
        wholes = [one for one in self.traced if one.is_whole][-_MOST_WASTED:]
        is_wasteful = (
            is_whole and len(wholes) == _MOST_WASTED and all(one.uses < 2 for one in wholes)
        )
        if key not in self._given_up and (is_wasteful or self._attempts[key] >= _MOST_TRACES):
            cause = self.traced[-1].why if self.traced else "its traces fail"
            self._given_up[key] = f"it needs too many traces, the last for this: {cause}"
        if why := self._given_up.get(key):
            warning = f"{self.owner.name} runs operator by operator on new kinds of calls: {why}"
            if is_whole:
                raise Declined(why, warning)
            warn_once(warning, warning)
            return
        self._attempts[key] += 1
        try:
            self._trace(attempt, is_whole)
        except Exception as error:
            reraise_if_fatal(error)
            logger.info("tracing %s failed", self.owner.name, exc_info=True)
            if is_whole:
                self._attempts[key] -= 1  # a bad input must not use up the traces
                raise NotWhole(dynamo.why_failed(error)) from None

    @observing(OPTIMIZING)
    def _trace(self, attempt: dynamo.Attempt, is_whole: bool) -> None:
        call = state.thread.optimized_call
        call.has_traced = True
        while True:
            is_symbolic = self._open_axes is OpenAxes.ALL and not call.has_marked_axes
            trace = self._tracing = dynamo.Trace(is_whole, is_symbolic, call.records_gradients)
            trace.seal = self.owner.seal if is_whole and self.owner.is_private else None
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

    def _compile(self, modes: Hashable, module: Any, examples: list[Any]) -> Callable[..., Any]:
        call, trace = state.thread.optimized_call, self._tracing
        assert trace is not None
        graph = CompiledGraph(self.owner, module, examples, self._name_of, trace.is_whole)
        keywords = tuple(call.arguments[1])
        why = self._why_traced(trace, keywords)
        traced = Traced(graph, why, trace.is_whole, keywords)
        if trace.is_whole:
            if graph.refusal and "gradients" in graph.refusal.why:
                raise NotWhole(graph.refusal.why)
            dynamo.drop_guard_on_global_state()
            traced.side_effects = list(map(self._name_of, dynamo.side_effects()))
            self.owner.is_private &= not traced.side_effects
            with torch_internals.dispatch_modes_suspended():
                traced.example = _kept(call.arguments)
        self.traced.append(traced)
        logger.info("%s is traced: %s", self.owner.name, why)
        return partial(_weakly, weakref.WeakMethod(self._run_graph), len(self.traced) - 1)

    def _why_traced(self, trace: dynamo.Trace, keywords: tuple[str, ...]) -> str:
        known = [one.keywords for one in self.traced] if trace.is_whole else []
        if known and keywords not in known:
            differing = ", ".join(sorted(set(keywords) ^ set(known[0])))
            why = f"the keywords differed: {differing or 'in their order'}"
        elif causes := list(dict.fromkeys(map(self._name_of, trace.causes))):
            why = f"a guard failed: {' or '.join(causes[:2])}"
        else:
            why = (
                "autocast, determinism or the default dtype differed" if known else "the first call"
            )
        return why if self._open_axes is OpenAxes.ALL else f"{why}; sizes are fixed: {_EXPLODES}"

    def _run_graph(self, index: int, *arguments: Any) -> Any:
        traced, call = self.traced[index], state.thread.optimized_call
        traced.uses += 1
        if not traced.is_whole:
            if call.is_example:
                with contextlib.suppress(Declined):
                    traced.graph.variant_for(arguments, is_example=not call.is_made_up)
            return traced.graph(*arguments)
        if call.intercept:
            return call.intercept(traced, arguments)
        if call.records_gradients and _any_requires_grad(arguments):
            why = "its weights need gradients; call it under torch.no_grad()"
            raise Declined(why, f"{self.owner.name} runs operator by operator: {why}")
        self.main = self.main or traced
        return traced.graph.answer(arguments)

    def _name_of(self, source: str) -> str:
        """Dynamo's name for something, or a text with such names, as the user knows them."""
        names = self.positional_names

        def argument(match: re.Match[str]) -> str:
            return names[int(match[1])] if int(match[1]) < len(names) else match[0]

        text = re.sub(r"\bargs\[(\d+)\]", argument, plain_name(source))
        return re.sub(r"\bkwargs\['(\w+)'\]", r"\1", text)

    @property
    def positional_names(self) -> list[str]:
        parameters = self._signature.parameters.values() if self._signature else ()
        return [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]

    def in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """One form for a call, whichever of its arguments were named, so it needs one trace."""
        forward = self.model.forward
        # A decorator could tell the difference.
        if kwargs and self._signature and not hasattr(forward, "__wrapped__"):
            with contextlib.suppress(TypeError):  # which the model will raise itself
                bound = self._signature.bind(*args, **kwargs)
                return bound.args, bound.kwargs
        return args, kwargs

    @property
    def report(self) -> GraphReport:
        rows = [
            TraceReport(one.graph.report.title, "optimized", one.why, one.graph.calls)
            for one in self.traced
            if one.graph.calls or one.graph.report.chosen == "optimized"
        ]
        rows += [
            TraceReport(self.owner.name, *key, calls) for key, calls in self.owner.fallbacks.items()
        ]
        if torch_internals.WHY_UNSUPPORTED:
            return GraphReport(self.owner.name, "plain", torch_internals.WHY_UNSUPPORTED)
        if self.main:
            return replace(self.main.graph.report, traces=tuple(rows))
        reports = [one.graph.report for one in self.traced if not one.is_whole]
        programs = [report for report in reports if report.chosen == "optimized"]
        why = self.why_not_whole and f"piece by piece: {self.why_not_whole}"
        why = why or next((why for _, why in self.owner.fallbacks), "it has not been called")
        layers = tuple(layer for report in programs for layer in report.layers)
        chosen = "optimized" if programs else "operators"
        return GraphReport(self.owner.name, chosen, why, layers=layers, traces=tuple(rows))


def _weakly(method: "weakref.WeakMethod[Any]", *arguments: Any) -> Any:
    return method()(*arguments)  # type: ignore[misc]


def _signature_of(model: nn.Module) -> inspect.Signature | None:
    try:
        return inspect.signature(model.forward)
    except ValueError as error:
        reraise_if_fatal(error)
        return None


def _any_requires_grad(values: Sequence[Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def _kept(arguments: Arguments) -> Arguments | None:
    """A copy of a call, if it is made of tensors and plain values."""
    leaves, structure = pytree.tree_flatten(arguments)
    is_plain = all(torch.is_tensor(leaf) or not snapshot.holds_any(leaf) for leaf in leaves)
    return pytree.tree_unflatten(layouts.copies(leaves), structure) if is_plain else None
