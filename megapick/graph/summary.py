"""A program as the rows of a report: one for each layer, and one for each other kind of work."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from megapick.core.device import Timer
from megapick.core.trial import Trial
from megapick.graph import ir, small_kernels
from megapick.graph.plan import GraphPlan
from megapick.graph.program import Program
from megapick.report import GraphReport, LayerReport

_RUNS = 3
_REMOVED = "folded away"


def _row_of(node: Node) -> str:
    if ir.info(node).choice:
        return ir.key_of(node)
    if ir.info(node).is_copy:
        return "layout changes"
    return ir.info(node).replaces or ir.operator_name(node) or "other operators"


def times(
    original: Program, program: Program, inputs: Sequence[Any], timer: Timer
) -> dict[str, list[float]]:
    """For each row, the seconds of the operators that it replaced, and its own."""
    rows: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    heirs = {name: _row_of(node) for node in program.operations for name in ir.info(node).origins}
    for node, seconds in zip(
        original.operations, original.seconds_of_operations(inputs, timer, _RUNS), strict=True
    ):
        rows[heirs.get(ir.key_of(node), _REMOVED)][0] += seconds
    for node, seconds in zip(
        program.operations, program.seconds_of_operations(inputs, timer, _RUNS), strict=True
    ):
        rows[_row_of(node)][1] += seconds
    return dict(rows)


def report(
    title: str, plan: GraphPlan, chosen: str, why: str, program: Program | None = None
) -> GraphReport:
    layers, others = [], {}
    for node in program.operations if program else ():
        row = _row_of(node)
        before, after = plan.rows.get(row, (None, None))
        if choice := ir.info(node).choice:
            name = ir.info(node).path or row
            layers.append(LayerReport(name, choice.report.chosen, before, after, choice.report))
        else:
            runs = small_kernels.NAME if ir.info(node).c_call else "torch"
            others[row] = LayerReport(f"({row})", runs, before, after)
    if program and _REMOVED in plan.rows:
        others[_REMOVED] = LayerReport(f"({_REMOVED})", "", plan.rows[_REMOVED][0])
    before, after = plan.seconds or (None, None)
    return GraphReport(title, chosen, why, before, after, (*layers, *others.values()))


def chosen_trials(report: GraphReport) -> list[Trial]:
    return [
        trial
        for layer in report.layers
        for trial in (layer.report.trials if layer.report else ())
        if trial.name == layer.chosen
    ]
