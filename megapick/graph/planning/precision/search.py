"""Each layer starts in its fastest precision. The most harmful widen until the limit holds."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from torch.fx import Node

from megapick.algorithms import rules
from megapick.core.caching import cached_property
from megapick.core.operators import narrow, sizes
from megapick.core.problem import HALF_DTYPES, PRECISIONS, Precision, Problem, TensorSpec
from megapick.core.state import Epoch
from megapick.core.trial import Limits
from megapick.graph import ir
from megapick.graph.execution.lowering import problem_of
from megapick.graph.passes import quantization
from megapick.graph.passes.quantization import LayerChoice
from megapick.graph.planning.precision import channels, harm, widening
from megapick.graph.planning.precision.choice import PrecisionChoice
from megapick.graph.planning.precision.errors import DEFAULT_LIMITS, Errors, Limit
from megapick.graph.planning.precision.layers import ATTENTION, Layers
from megapick.graph.planning.precision.widening import Assignment
from megapick.selection import candidates, selector
from megapick.strategy import Strategy

Sample = Sequence[Any]  # a program's inputs

_LEAST_GAIN = 1.05  # over a wider precision
_CLEAR_LEAD = 1.5  # of int8 by the rule. Timing the wider ones would only double the wait.
_USUAL_SPEED = 2e11  # multiplications a second, to set an untimed layer beside timed ones
_SHARE_OF_LIMIT = 0.85  # that the calibration may use, since other inputs will differ
_SAMPLES_FOR_HARM = 3
_TIMES_THE_MODELS_ERROR = 1.5  # in half precision, where even a wide program differs by percents


class PrecisionSearch:
    def __init__(
        self, layers: Layers, samples: Sequence[Sample], epoch: Epoch, limits: Limits
    ) -> None:
        self._layers, self._planner, self._samples = layers, layers.planner, samples
        self._epoch, self._limits = epoch, limits
        assert self._planner.options.precision is not None
        self._asked: Precision = self._planner.options.precision
        self._measured: dict[str, LayerChoice] = {}  # each with its smoothing and its means

    def run(
        self, known: Mapping[str, LayerChoice | None], measures_again: bool, limit: Limit | None
    ) -> PrecisionChoice:
        """A `known` layer is made no narrower, and stays as it is if the limit allows."""
        if not measures_again:
            self._measured = {key: one for key, one in known.items() if one}
        costs = {key: self._costs(key) for key in self._layers.nodes}
        if self._layers.attentions:
            costs[ATTENTION] = self._costs_of_attention()
        fastest = {key: _fastest(own) for key, own in costs.items()}
        start = fastest | {k: one and one.precision for k, one in known.items() if k in costs}
        limit, errors = limit or self._limit(), self._errors(start)
        limit_here = limit._replace(amount=limit.amount * _SHARE_OF_LIMIT)
        assignment = start
        if limit.measure(errors) > limit_here.amount and any(start.values()):
            stages = widening.stages(start, costs, self._harms(start, costs))
            assignment, errors = widening.first_within(stages, limit_here, errors, self._errors)
        sensitive = tuple(k for k in self._layers.nodes if _is_wider(assignment[k], fastest[k]))
        return PrecisionChoice(self._choices(assignment), limit, errors, sensitive=sensitive)

    def _limit(self) -> Limit:
        if (tolerance := self._planner.options.tolerance) is not None:
            return Limit(tolerance, is_of_largest=True)
        layers = ir.layers(self._planner.wide_graph)
        is_half = any(layer.weight.dtype in HALF_DTYPES for _, layer in layers)
        own = _TIMES_THE_MODELS_ERROR * self._errors({}).rms if is_half else 0
        return Limit(math.hypot(DEFAULT_LIMITS[self._asked], own), is_of_largest=False)

    def _costs(self, key: str) -> dict[Precision | None, float]:
        """The seconds of the wide layer, and of each precision that is allowed and faster."""
        layer, node = self._layers.layer(key), self._layers.nodes[key][0]
        allowed = PRECISIONS[: PRECISIONS.index(self._asked) + 1]
        wide = problem_of(layer, node, channels_last=layer.op == "conv")
        if self._asked == "int8_weights" and layer.op == "matmul":
            # It is for decoding, and the prompt, which comes first, must have the same weights.
            row = TensorSpec.dense((1, wide.input.shape[-1]))
            wide = sizes.like(wide, [row, *wide.operands[1:3]])
        problems: dict[Precision | None, Problem] = {
            precision: problem
            for precision in allowed
            if (problem := narrow.like(wide, precision))
            and not candidates.by_rule(problem, self._limits).is_torch
        }
        if not problems:
            return {None: 0}
        problems[None] = wide
        costs = {name: rules.expected_cost(one) / _USUAL_SPEED for name, one in problems.items()}
        runner_up = min(cost for name, cost in costs.items() if name != "int8")
        if costs.get("int8", math.inf) * _CLEAR_LEAD > runner_up:
            timed = {name: self._seconds(problem) for name, problem in problems.items()}
            costs = timed if all(timed.values()) else costs
        return {p: cost for p, cost in costs.items() if not p or cost * _LEAST_GAIN < costs[None]}

    def _costs_of_attention(self) -> dict[Precision | None, float]:
        """Never timed here: in bfloat16 it has the float32 kernel among its candidates too."""
        work = 0
        for node in self._layers.attentions:
            query, key = (ir.known_value(one).spec for one in node.args[:2])
            work += 2 * query.numel * key.shape[2]
        return {None: work / _USUAL_SPEED, "bfloat16": work / _USUAL_SPEED / 2}

    def _seconds(self, problem: Problem) -> float:
        """0 if it may not be timed."""
        epoch, settings = self._epoch, self._epoch.settings
        may_time = Strategy.PROFILE in epoch.strategy and settings.may_tune
        if settings.batch_invariant or not may_time:
            return 0
        return selector.select(problem, epoch).report.seconds or 0

    @cached_property
    def _channels(self) -> dict[Node, channels.Channels]:
        planner = self._planner
        with planner.reference.same_random_numbers():
            return channels.measure(planner.wide_graph, planner.captured.symbols, self._samples)

    def _choice(self, key: str, precision: Precision) -> LayerChoice:
        if key == ATTENTION:
            return LayerChoice(precision)
        choice = self._measured.get(key, LayerChoice(precision))._replace(precision=precision)
        lacks_smoothing = precision != "bfloat16" and not choice.smoothing
        if lacks_smoothing or not choice.means:
            nodes = self._layers.nodes[key]
            if seen := [self._channels[node] for node in nodes if node in self._channels]:
                sums = reduce(channels.Channels.and_, seen)
                choice = choice._replace(means=quantization.means_as_text(sums.means))
                if lacks_smoothing:
                    weight = self._layers.layer(key).recipe.make()
                    choice = choice._replace(
                        smoothing=quantization.smoothing_for(weight, sums.sizes)
                    )
        self._measured[key] = choice
        return choice._replace(smoothing="") if precision == "bfloat16" else choice

    def _choices(self, assignment: Assignment) -> dict[str, LayerChoice | None]:
        return {key: one and self._choice(key, one) for key, one in assignment.items()}

    @cached_property
    def _expected(self) -> list[list[Any]]:
        with self._planner.reference.same_random_numbers():
            return list(map(self._planner.reference, self._samples))

    def _errors(self, assignment: Assignment) -> Errors:
        self._layers.apply(self._choices(assignment))
        program, errors = self._planner.untuned(), Errors()
        for inputs, expected in zip(self._samples, self._expected, strict=True):
            with self._planner.reference.same_random_numbers():
                errors = errors.and_(Errors.of_call(program.dry_run(inputs), expected))
        return errors

    def _harms(self, start: Assignment, costs: widening.Costs) -> widening.Harms:
        planner, nodes = self._planner, self._layers.nodes
        options = {
            node: {
                precision: self._layers.weight(key, self._choice(key, precision))
                for precision in PRECISIONS
                if precision == start[key]
                or (precision in costs[key] and _is_wider(precision, start[key]))
            }
            for key in nodes
            for node in nodes[key]
        }
        samples = list(map(planner.with_small_batch, self._samples[-_SAMPLES_FOR_HARM:]))
        with planner.reference.same_random_numbers():
            found = harm.harms(planner.wide_graph, planner.captured.symbols, samples, options)
        harms: dict[str, dict[Precision | None, float]] = {key: {None: 0} for key in start}
        for key, own in nodes.items():
            harms[key] |= {p: sum(found[node, p] for node in own) for p in options[own[0]]}
        if attentions := self._layers.attentions:
            harms[ATTENTION]["bfloat16"] = sum(found[node, "bfloat16"] for node in attentions)
        return harms


def _is_wider(one: Precision | None, other: Precision | None) -> bool:
    order = (None, *PRECISIONS)
    return order.index(one) < order.index(other)


def _fastest(costs: Mapping[Precision | None, float]) -> Precision | None:
    best: Precision | None = None
    for precision in PRECISIONS:
        if precision in costs and costs[precision] * _LEAST_GAIN < costs[best]:
            best = precision
    return best
