"""Answering a model's call: as one graph, or piece by piece, or else without a program."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from megapick.core import state
from megapick.dispatch.routing import routing
from megapick.errors import warn_once
from megapick.graph.execution import growth
from megapick.optimization import snapshot
from megapick.optimization.calls import Call, Purpose, Signature
from megapick.optimization.owner import Declined, Owner
from megapick.optimization.tracing import NotWhole, Traced, Traces
from megapick.report import GraphReport, TraceReport
from megapick.runtime import torch_internals


class ModelRunner:
    def __init__(self, model: nn.Module, owner: Owner) -> None:
        self.model, self.owner = model, owner
        self.signature = Signature(model.forward)
        self.traces = Traces(owner, self.signature, self._run_graph)
        self.main: Traced | None = None  # which the report is about
        self.parts: dict[
            str, tuple[ModelRunner, nn.Module]
        ] = {}  # its children's stand-ins, which it keeps alive

    def __call__(self, call: Call) -> Any:
        """Raises `Declined` if no program answers a call whose purpose is not to serve."""
        if method_call := self.owner.method_call:
            method_call.steps += 1
        outer, state.thread.optimized_call = state.thread.optimized_call, call
        try:
            # Each fallback runs outside the handler, or the model's own errors would be chained.
            try:
                with growth.in_place():
                    return self._as_a_whole(call)
            except NotWhole as error:
                fallback = partial(self._piece_by_piece, call, str(error))
            except Declined as declined:
                if call.purpose is not Purpose.SERVE:
                    raise
                fallback = partial(self._without_program, call, declined.with_traceback(None))
            return fallback()
        finally:
            state.thread.optimized_call = outer

    def _as_a_whole(self, call: Call) -> Any:
        args, kwargs = call.arguments
        if why := torch_internals.why_not_plain():
            raise Declined(why, chosen="plain")
        if call.records_gradients and _any_requires_grad((*args, *kwargs.values())):
            raise Declined("an input needs a gradient")
        output = self.traces.run_whole(self.model, call)
        may_be_exposed = call.is_first_of_trace and self.owner.is_private
        if may_be_exposed and not snapshot.shares_nothing((output, call.arguments), self.model):
            self.owner.expose()
        return output

    def _piece_by_piece(self, call: Call, why: str) -> Any:
        breaks = self.traces.breaks
        is_news = call.purpose is Purpose.PREPARE_OTHER_BATCH and call.wording not in breaks
        if is_news or call.purpose is Purpose.SAVE:
            raise Declined(f"it has a graph break: {why}")
        self.owner.expose()
        self.owner.note_edit()
        with routing(), growth.in_place(), contextlib.ExitStack() as stack:
            model = self.model
            if call.purpose is not Purpose.SERVE:
                model = stack.enter_context(snapshot.scratch_copy(model))
            output = self.traces.run_pieces(model, call)
        # Only now, since the trace of a bad input fails too.
        state.remember(breaks, call.wording, why)
        name = self.owner.name
        warn_once((name, "pieces"), f"{name} is optimized piece by piece: {why}")
        return output

    def _without_program(self, call: Call, declined: Declined) -> Any:
        if declined.chosen != "plain":  # or else a trace has shown what becomes of the weights
            self.owner.expose()
        args, kwargs = call.arguments
        forward = partial(self.model.forward, *args, **kwargs)
        return self.owner.answer_without_program(declined, forward)

    def _run_graph(self, traced: Traced, arguments: Sequence[Any]) -> Any:
        call = state.thread.optimized_call
        if not traced.is_whole:
            if call.purpose is Purpose.CALIBRATE and call.intercept:
                return call.intercept(traced, arguments)
            if call.purpose is not Purpose.SERVE:
                with contextlib.suppress(Declined):
                    traced.graph.variant_for(arguments, call.purpose is Purpose.PREPARE)
            return traced.graph(*arguments)
        if call.intercept:
            return call.intercept(traced, arguments)
        if call.records_gradients and _any_requires_grad(arguments):
            why = "its weights need gradients; call it under torch.no_grad()"
            raise Declined(why, f"{self.owner.name} runs operator by operator: {why}")
        self.main = self.main or traced
        outputs = traced.graph.answer(arguments)
        if traced.changes_the_model:
            self.owner.note_edit()
        call.is_first_of_trace, traced.has_served = not traced.has_served, True
        return outputs

    @property
    def report(self) -> GraphReport:
        name, made = self.owner.name, self.traces.made
        if torch_internals.WHY_UNSUPPORTED:
            return GraphReport(name, "plain", torch_internals.WHY_UNSUPPORTED)
        rows = [
            TraceReport(one.graph.report.title, "optimized", one.why, one.graph.calls)
            for one in self._all_traces()
            if one.graph.calls or one.graph.report.chosen == "optimized"
        ]
        rows += [TraceReport(name, *how, calls) for how, calls in self.owner.fallbacks.items()]
        precision = self.owner.precisions.report(str(self.owner.options.precision))
        if self.main:
            return replace(self.main.graph.report, traces=tuple(rows), precision=precision)
        pieces = [one.graph.report for one in made if not one.is_whole]
        programs = [report for report in pieces if report.chosen == "optimized"]
        whys = [f"piece by piece: {why}" for why in self.traces.breaks.values()]
        whys += [why for _, why in self.owner.fallbacks]
        return GraphReport(
            name,
            "optimized" if programs else "operators",
            whys[0] if whys else "it has not been called",
            layers=tuple(layer for report in programs for layer in report.layers),
            traces=tuple(rows),
            precision=precision,
        )

    def _all_traces(self) -> list[Traced]:
        """With those of the parts that its methods have called."""
        return self.traces.made + [
            one for runner, _ in self.parts.values() for one in runner._all_traces()
        ]


def _any_requires_grad(values: Iterable[Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)
