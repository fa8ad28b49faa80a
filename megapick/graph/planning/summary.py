"""A program as the rows of a report: one for each layer, and one for each other kind of work."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from megapick.algorithms.compiled import between
from megapick.core.device import Timer
from megapick.core.trial import Trial
from megapick.graph import ir
from megapick.graph.execution.program import Program
from megapick.graph.ir.pointwise import Pointwise
from megapick.graph.planning.plan import GraphPlan
from megapick.graph.planning.selecting import Selecting
from megapick.report import GraphReport, LayerReport
from megapick.runtime.prepared import Choice

_REMOVED = "folded away"


def _row_of(node: Node | None) -> str:
    if node is None:
        return "layout changes"
    if node.target in (ir.layer, ir.attention):
        return ir.key_of(node)
    is_fused = isinstance(node.target, Pointwise)
    return "elementwise" if is_fused else ir.operator_name(node) or "other operators"


def times(
    original: Program, program: Program, inputs: Sequence[Any], timer: Timer
) -> dict[str, list[float]]:
    """For each row, the seconds of the operators that it replaced, and its own."""
    rows: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    heirs: dict[str, str] = {}
    for node, seconds in program.seconds_of_work(inputs, timer):
        rows[_row_of(node)][1] += seconds
        heirs |= dict.fromkeys(ir.info(node).origins if node else (), _row_of(node))
    for node, seconds in original.seconds_of_work(inputs, timer):
        rows[heirs.get(ir.key_of(node) if node else "", _REMOVED)][0] += seconds
    return dict(rows)


def choices_of(program: Program) -> dict[str, Choice]:
    assert isinstance(program.decisions, Selecting)
    return program.decisions.choices


def report(
    title: str, plan: GraphPlan, chosen: str, why: str, program: Program | None = None
) -> GraphReport:
    layers, runners = {}, defaultdict(set)
    choices = choices_of(program) if program else {}
    for node, is_in_c in program.first.work if program and program.first else ():
        row = _row_of(node)
        if node and node.target in (ir.layer, ir.attention) and (choice := choices.get(row)):
            name, (before, after) = ir.info(node).path or row, plan.rows.get(row, (None, None))
            layers[node] = LayerReport(name, choice.report.chosen, before, after, choice.report)
        elif is_in_c is not None:
            runners[row].add(between.NAME if is_in_c else "torch")
    others = [
        LayerReport(f"({row})", " and ".join(sorted(names)), *plan.rows.get(row, (None, None)))
        for row, names in runners.items()
    ]
    if program and _REMOVED in plan.rows:
        others.append(LayerReport(f"({_REMOVED})", "", plan.rows[_REMOVED][0]))
    before, after = plan.seconds or (None, None)
    order = sorted(layers)
    return GraphReport(
        title, chosen, why, before, after, (*map(layers.__getitem__, order), *others)
    )


def chosen_trials(report: GraphReport) -> list[Trial]:
    return [
        trial
        for layer in report.layers
        for trial in (layer.report.trials if layer.report else ())
        if trial.name == layer.chosen
    ]
