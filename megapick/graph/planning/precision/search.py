"""Each layer starts in its fastest precision. The most harmful widen until the limit holds."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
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
from megapick.graph.passes.quantization import LayerChoice, NarrowWeight
from megapick.graph.planning.planner import Planner
from megapick.graph.planning.precision import harm
from megapick.graph.planning.precision.choice import PrecisionChoice
from megapick.graph.planning.precision.errors import DEFAULT_LIMITS, Errors, Limit
from megapick.runtime import packing
from megapick.selection import candidates, selector
from megapick.strategy import Strategy

Sample = Sequence[Any]  # a program's inputs
Assignment = dict[str, Precision | None]  # by the hash of a layer's weight
Weights = dict[tuple[str, LayerChoice], NarrowWeight]

_LEAST_GAIN = 1.05  # over a wider precision
_USUAL_SPEED = 1e11  # multiplications a second, to set an untimed layer beside timed ones
_SHARE_OF_LIMIT = 0.85  # that the calibration may use, since other inputs will differ
_MOST_ROUNDS = 8  # after which every layer stays wide
_SAMPLES_FOR_HARM = 3
_TIMES_THE_MODELS_ERROR = 1.5  # in half precision, where even a wide program differs by percents


class Layers:
    """A graph's layers that can be narrower, by the hash of their weights."""

    def __init__(self, planner: Planner, weights: Weights) -> None:
        """`weights` holds the narrow ones, for all the graphs of a model."""
        self.planner, self._weights = planner, weights
        self.nodes: dict[str, list[Node]] = defaultdict(list)
        for node, layer in ir.layers(planner.wide_graph):
            if layer.weight.location.type == "cpu":
                weight = layer.recipe.make()
                if all(end.isfinite() for end in weight.aminmax()):
                    kind = repr((layer.params, weight.shape, weight.stride(), weight.dtype))
                    digest = packing.hash_of([weight, torch.tensor(list(kind.encode()))])
                    self.nodes[digest.hex()].append(node)

    def layer(self, key: str) -> ir.Layer:
        return ir.known_layer(self.nodes[key][0])

    def weight(self, key: str, choice: LayerChoice) -> NarrowWeight:
        if (key, choice) not in self._weights:
            self._weights[key, choice] = quantization.narrow_weight(self.layer(key), choice)
        return self._weights[key, choice]

    def apply(self, chosen: Mapping[str, LayerChoice | None]) -> None:
        """To the planner's graph."""
        self.planner.narrow(
            {
                node: quantization.narrowed(
                    ir.known_layer(node), choice.precision, self.weight(key, choice)
                )
                for key, nodes in self.nodes.items()
                if (choice := chosen.get(key))
                for node in nodes
            }
        )


class PrecisionSearch:
    def __init__(
        self, layers: Layers, samples: Sequence[Sample], epoch: Epoch, limits: Limits
    ) -> None:
        self._layers, self._planner, self._samples = layers, layers.planner, samples
        self._epoch, self._limits = epoch, limits
        assert self._planner.options.precision is not None
        self._asked: Precision = self._planner.options.precision
        self._smoothings: dict[str, str] = {}

    def run(
        self, known: Mapping[str, LayerChoice | None], keeps_smoothing: bool
    ) -> PrecisionChoice:
        """A `known` layer is made no narrower, and stays as it is if the limit allows."""
        if keeps_smoothing:
            self._smoothings = {
                k: one.smoothing for k, one in known.items() if one and one.smoothing
            }
        costs = {key: self._costs(key, known) for key in self._layers.nodes}
        fastest = {key: _fastest(own) for key, own in costs.items()}
        fastest |= {k: one and one.precision for k, one in known.items() if k in costs}
        limit, assignment = self._limit(), dict(fastest)
        target, harms = limit.amount * _SHARE_OF_LIMIT, None
        for round in range(_MOST_ROUNDS + 1):
            errors = self._errors(assignment)
            if limit.measure(errors) <= target or not any(assignment.values()):
                break
            harms = harms or self._harms(costs)
            # A little more each round, since harms only predict the error.
            share = max(0.1, (target / limit.measure(errors)) ** 2) * 0.9**round
            _widen(assignment, costs, harms, share if round < _MOST_ROUNDS - 1 else 0)
        sensitive = sum(assignment[key] != _fastest(own) for key, own in costs.items())
        return PrecisionChoice(self._choices(assignment), limit, errors, sensitive=sensitive)

    def _limit(self) -> Limit:
        if (tolerance := self._planner.options.tolerance) is not None:
            return Limit(tolerance, is_of_largest=True)
        layers = ir.layers(self._planner.wide_graph)
        is_half = any(layer.weight.dtype in HALF_DTYPES for _, layer in layers)
        own = _TIMES_THE_MODELS_ERROR * self._errors({}).rms if is_half else 0
        return Limit(math.hypot(DEFAULT_LIMITS[self._asked], own), is_of_largest=False)

    def _costs(
        self, key: str, known: Mapping[str, LayerChoice | None]
    ) -> dict[Precision | None, float]:
        """Of the wide layer, and of each precision that is allowed and faster."""
        layer, node = self._layers.layer(key), self._layers.nodes[key][0]
        narrowest = known[key] and known[key].precision if key in known else self._asked  # type: ignore[union-attr]
        allowed = PRECISIONS[: PRECISIONS.index(narrowest) + 1] if narrowest else ()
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
        costs = {name: self._seconds(problem) for name, problem in problems.items()}
        if not all(costs.values()):
            costs = {
                name: rules.expected_cost(one) / _USUAL_SPEED for name, one in problems.items()
            }
        return {p: cost for p, cost in costs.items() if not p or cost * _LEAST_GAIN < costs[None]}

    def _seconds(self, problem: Problem) -> float:
        """0 if it may not be timed."""
        epoch, settings = self._epoch, self._epoch.settings
        may_time = Strategy.PROFILE in epoch.strategy and settings.may_tune
        if settings.batch_invariant or not may_time:
            return 0
        return selector.select(problem, epoch).report.seconds or 0

    @cached_property
    def _peaks(self) -> dict[Node, torch.Tensor]:
        planner = self._planner
        with planner.reference.same_random_numbers():
            return harm.peaks(planner.wide_graph, planner.captured.symbols, self._samples)

    def _choice(self, key: str, precision: Precision) -> LayerChoice:
        if precision == "bfloat16":
            return LayerChoice(precision)
        if key not in self._smoothings:
            seen = [self._peaks[node] for node in self._layers.nodes[key] if node in self._peaks]
            weight = self._layers.layer(key).recipe.make()
            self._smoothings[key] = (
                quantization.smoothing_for(weight, reduce(torch.maximum, seen)) if seen else ""
            )
        return LayerChoice(precision, self._smoothings[key])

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

    def _harms(
        self, costs: Mapping[str, Mapping[Precision | None, float]]
    ) -> dict[tuple[str, Precision | None], float]:
        planner, nodes = self._planner, self._layers.nodes
        options = {
            node: {p: self._layers.weight(key, self._choice(key, p)) for p in costs[key] if p}
            for key in costs
            for node in nodes[key]
        }
        samples = list(map(planner.with_small_batch, self._samples[-_SAMPLES_FOR_HARM:]))
        with planner.reference.same_random_numbers():
            found = harm.harms(planner.wide_graph, planner.captured.symbols, samples, options)
        return {
            (key, p): sum(found[node, p] for node in nodes[key]) if p else 0
            for key in costs
            for p in (None, *PRECISIONS)
        }


def _fastest(costs: Mapping[Precision | None, float]) -> Precision | None:
    best: Precision | None = None
    for precision in PRECISIONS:
        if precision in costs and costs[precision] * _LEAST_GAIN < costs[best]:
            best = precision
    return best


def _widen(
    assignment: Assignment,
    costs: Mapping[str, Mapping[Precision | None, float]],
    harms: Mapping[tuple[str, Precision | None], float],
    share: float,
) -> None:
    """Until that share of the harm is left, by the steps that remove the most for their time."""

    def harm_left() -> float:
        return sum(harms[one] for one in assignment.items())

    def best_step(key: str) -> tuple[float, Precision | None]:
        now, order = assignment[key], (None, *PRECISIONS)
        spent, steps = costs[key].get(now, 0), []
        for wider in order[: order.index(now)]:
            if wider in costs[key]:
                lost = max(costs[key][wider] - spent, spent * (_LEAST_GAIN - 1), 1e-12)
                steps.append(((harms[key, now] - harms[key, wider]) / lost, wider))
        return max(steps, key=lambda step: step[0])

    allowed = share * harm_left()
    steps = {key: best_step(key) for key, precision in assignment.items() if precision}
    while steps and (harm_left() > allowed or not allowed):
        key = max(steps, key=lambda key: steps[key][0])
        assignment[key] = steps.pop(key)[1]
        if assignment[key]:
            steps[key] = best_step(key)
