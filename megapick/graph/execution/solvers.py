"""What runs a layer or an attention at each shape: its choice at the example, for any size."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from megapick.algorithms import rules
from megapick.algorithms.compiled.few_rows import FewRows
from megapick.core import operators, state
from megapick.core.algorithm import TORCH, Plan, Runner
from megapick.core.operators import epilogue, sizes
from megapick.core.problem import Problem, TensorSpec, Weights
from megapick.core.state import Epoch
from megapick.core.trial import Limits
from megapick.errors import NotTunedError, suppress, warn_once
from megapick.graph import ir
from megapick.graph.execution import shipment
from megapick.graph.execution.memory import WeightBlock
from megapick.graph.execution.shipment import Winner
from megapick.graph.ir.symbols import OutsideGuards
from megapick.graph.passes import layout
from megapick.runtime import layouts, prepared, registry
from megapick.runtime.devices import DEVICES
from megapick.runtime.prepared import Choice, Operand, PreparedCall
from megapick.selection import by_rule, candidates, selector
from megapick.tuning import ranking
from megapick.tuning.verify import UnexpectedLayout

Tensor = torch.Tensor
Shape = tuple[int, ...]

_FEW_ROWS = 8


class Shared(dict[Hashable, Any]):
    """What a model's repeated blocks work out once for each shape."""

    is_rehearsal = False  # then no problem is tuned, recorded or missed


class InPython(NamedTuple):
    function: Callable[..., Tensor]
    layouts: Sequence[TensorSpec | None]  # of its operands
    overwriting: Callable[..., Tensor] | None = None  # for a residual that nothing else needs


class Solver(ABC):
    choice: Choice | None = None  # at the example, if it has a problem
    winner: Winner | None = None  # what a saved model keeps of that

    def __init__(self, node: Node, sources: Sequence[Any]) -> None:
        self.node, self.sources = node, sources

    @abstractmethod
    def solve(
        self, operands: list[Any], shape: Shape, shared: Shared
    ) -> PreparedCall | InPython | None:
        """A C function, another function, or None to leave it to the node's own operator."""


class Context(NamedTuple):
    epoch: Epoch
    limits: Limits
    weights: WeightBlock
    winners: Mapping[str, Winner]  # that came with a saved model


def spec_of(tensor: Tensor) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.stride())


def problem_of(
    layer: ir.Layer, node: Node, channels_last: bool, shape: Shape | None = None
) -> Problem:
    """For an input of this shape, or else the example's."""
    input = ir.known_value(node.args[0])
    device = DEVICES[input.location]
    assert device is not None
    is_last = channels_last and not layout.is_stem_conv(node)
    specs = [
        TensorSpec.dense(shape or input.spec.shape, is_last),
        layer.weight.dense(channels_last),
        None if layer.bias is None else TensorSpec.dense(layer.bias.shape),
    ]
    make = partial(operators.make_problem, layer.op, layer.params)
    problem = make(specs, input.dtype, device, "fixed", layer.activation, in_graph=True)
    return replace(problem, operands=(*specs, problem.output)) if len(node.args) > 1 else problem


def _in_c(runner: Runner) -> PreparedCall | None:
    return runner if isinstance(runner, PreparedCall) and runner.is_c_function else None


def _has_few_rows(problem: Problem) -> bool:
    is_product = problem.op == "matmul" and problem.dtype == torch.float32
    return is_product and problem.input.numel <= _FEW_ROWS * problem.input.shape[-1]


class _OfProblem(Solver):
    choice: Choice
    winner: Winner

    def __init__(self, node: Node, context: Context) -> None:
        super().__init__(node, node.args)
        self._context, self._is_chosen = context, False

    def _choose(self, problem: Problem, shared: Shared) -> None:
        epoch, limits, _, winners = self._context
        try:
            if winner := winners.get(ir.key_of(self.node)):
                if (problem, winner) not in shared:
                    shared[problem, winner] = shipment.choice_of(problem, winner.plan, limits)
                self.choice = shared[problem, winner]
            else:
                self.choice = selector.select(problem, epoch, limits.mode)
        except NotTunedError as error:
            if not ir.info(self.node).may_be_untuned:
                raise
            warn_once("untuned", f"{error}; the rule chooses: record and tune again")
            self.choice = by_rule.choose(problem, limits, "nothing is stored")
        self.winner, self._is_chosen = winner or Winner.of(self.choice), True

    def _c_function(self, problem: Problem) -> PreparedCall | None:
        """At another size nothing is timed or verified, so only kernels for any size may serve."""
        if problem == self.choice.problem:
            return _in_c(self.choice.runner)
        if problem.device.kind != "cpu":
            return None
        step, *inner = self.choice.plan
        source = state.process.sources.get((None, step.source))
        if source and source.needs_large_images:
            kinds = map(sizes.image_kind, (problem, self.choice.problem))
            if any(map(operator.gt, *kinds)) and (call := self._by_rule(problem)):
                return call
        if _has_few_rows(self.choice.problem) and (call := self._after_few_rows(problem)):
            return call
        if source and source.is_for_any_size and not inner and source.supports(problem):
            limits = self._context.limits
            for algorithm in source.algorithms(problem):
                # The example's size has met every other limit.
                if limits.workspace_limit is None or not limits.objection(
                    registry.new_trial(problem, algorithm)
                ):
                    return _in_c(algorithm.prepare(problem))
        return self._by_rule(problem)

    def _after_few_rows(self, problem: Problem) -> PreparedCall | None:
        """A packed copy gains nothing on few rows, where memory sets the pace, but on more."""
        limits, winner = self._context.limits, self.choice.plan[0].source
        if limits.batch_invariant or limits.force:
            return None
        if not _has_few_rows(problem):
            return self._by_rule(problem) if winner == FewRows.name else None
        if winner != TORCH or problem.nbytes(problem.weight) <= ranking.MUCH_MEMORY:
            return None
        trials = limits.admitted(candidates.by_name(problem, FewRows.name))
        return self._if_for_any_size(problem, trials[0].plan) if trials else None

    def _by_rule(self, problem: Problem) -> PreparedCall | None:
        plan = candidates.by_rule(problem, self._context.limits).plan
        return self._if_for_any_size(problem, plan)

    def _if_for_any_size(self, problem: Problem, plan: Plan) -> PreparedCall | None:
        refused = self.winner.refused
        is_fit = len(plan) == 1 and registry.is_for_any_size(plan) and plan[0].source not in refused
        return _in_c(prepared.build(problem, plan)) if is_fit else None


class LayerSolver(_OfProblem):
    def __init__(self, node: Node, context: Context, channels_last: bool) -> None:
        super().__init__(node, context)
        self._layer, self._channels_last = ir.known_layer(node), channels_last
        self._forms: dict[Hashable, Tensor] = {}  # of its weight, by its packing or its layout
        bias = self._layer.bias
        self._bias = None if bias is None else context.weights.own(bias.contiguous())
        self._at_example: InPython | None = None
        # Release 0.1.0 tuned those with one spatial axis only with their channels first.
        ir.info(node).may_be_untuned |= channels_last and len(self._layer.weight.sizes) == 3

    def solve(self, operands: list[Any], shape: Shape, shared: Shared) -> PreparedCall | InPython:
        if not self._is_chosen:
            self._choose(problem_of(self._layer, self.node, self._channels_last), shared)
        key = (self.choice, operands[0].shape)
        if key not in shared:
            problem = problem_of(self._layer, self.node, self._channels_last, tuple(key[-1]))
            shared[key] = problem, self._c_function(problem)
            if shared[key][1] and problem.is_conv and not shared.is_rehearsal:
                self._warn_if_under_filter(problem)
        problem, call = shared[key]
        if any(operand.shape != problem.output.shape for operand in operands[1:]):
            raise OutsideGuards("a residual is broadcast")
        if call is None:
            return self._in_python(problem, shared)
        input, weight, _, residual = call.inputs
        inputs = (input, self._packed(weight, problem), self._bias, residual and _second(residual))
        return call.with_inputs(inputs)

    def _warn_if_under_filter(self, problem: Problem) -> None:
        kind, usual = map(sizes.image_kind, (problem, self.choice.problem))
        if kind.is_under_filter and not (usual.is_under_filter or kind.is_tiny):
            why = f"the image of {problem} is far smaller than the filter, and torch may be faster"
            warn_once("under filter", f"{why}; prepare() such an input to tune for it")

    def _packed(self, operand: Operand, problem: Problem) -> Tensor:
        packer: Any = operand.convert
        recipe = packer.recipe if packer else problem.weight
        if (packed := self._forms.get(recipe)) is None:
            packed = self._laid_out(problem)
            block = self._context.weights
            packed = block.keep(packer.pack(packed)) if packer else block.own(packed)
            packed = self._forms.setdefault(recipe, packed)
        return packed

    def _laid_out(self, problem: Problem) -> Tensor:
        with torch.inference_mode(False):
            return layouts.fitter(problem)(self._layer.make_weight(), problem.weight)

    def _in_python(self, problem: Problem, shared: Shared) -> InPython:
        if problem != self.choice.problem or not self._is_choice_sound(shared):
            ours = self._around_our_kernel(problem)
            return ours or self._as_in_eager(problem, shared.is_rehearsal)
        if self._at_example is None:
            own = self.choice.own_copy()
            into = problem.residual and prepared.build_overwriting(problem, own.plan)
            self._at_example = self._with_constants(problem, own.run, into)
        return self._at_example

    def _is_choice_sound(self, shared: Shared) -> bool:
        """The selector takes torch's operator on trust, which holds only in eager's layout."""
        choice, problem = self.choice, self.choice.problem
        if self._at_example or not problem.is_conv or choice.plan[0].name != TORCH:
            return True
        if self._channels_last == self._layer.is_channels_last_in_eager:
            return True
        if any(trial.is_torch and trial.keeps_windows for trial in choice.report.trials):
            return True
        if (key := (TORCH, problem)) not in shared:
            shared[key] = False
            with suppress(UnexpectedLayout):
                shared[key] = by_rule.verified(problem, candidates.torch_trial(problem)).is_verified
        return shared[key]

    def _around_our_kernel(self, problem: Problem) -> InPython | None:
        """The rule's rewrite, such as to float32, if no library's kernel is inside it."""
        if problem.device.kind != "cpu":
            return None
        alone, limits = replace(problem.unfused, weights="frozen"), self._context.limits
        trial = candidates.by_rule(alone, limits)
        if not registry.is_for_any_size(trial.plan[-1:]):
            return None
        if trial.plan[0].source in self.winner.refused:
            return None
        choice = Choice(alone, trial.plan, limits.reproducible, "the rule's", (trial,))
        choice.avoids_cliff = rules.is_cliff(alone)
        return self._with_constants(problem, epilogue.after(choice.run, problem), None)

    def _as_in_eager(self, planned: Problem, is_rehearsal: bool) -> InPython:
        """As a converted layer runs. In another layout, torch may meet a fault of oneDNN's."""
        layer = self._layer
        problem = problem_of(layer, self.node, layer.is_channels_last_in_eager, planned.input.shape)
        weights: Weights = "frozen" if problem.device.kind == "cpu" else "changing"
        alone = replace(problem.unfused, weights=weights, in_graph=False)
        run = operators.torch_runner(alone)
        try:
            run = run if is_rehearsal else selector.select(alone, self._context.epoch).run
        except NotTunedError as error:  # the model may find its own layers tuned
            raise OutsideGuards(str(error)) from None
        return self._with_constants(problem, epilogue.after(run, problem), None)

    def _with_constants(self, problem: Problem, run: Runner, into: Runner | None) -> InPython:
        fit, weight = layouts.fitter(problem), self._packed(Operand(1), problem)
        bias = self._bias
        if bias is not None and problem.bias:
            bias = fit(bias, problem.bias)

        def call(solve: Runner, input: Tensor, residual: Tensor | None = None) -> Tensor:
            if residual is None:
                return solve(fit(input, problem.input), weight, bias)
            return solve(fit(input, problem.input), weight, bias, fit(residual, problem.operand(3)))

        specs = (problem.input, problem.residual)
        return InPython(partial(call, run), specs, into and partial(call, into))


def _second(operand: Operand) -> Operand:
    return Operand(1, operand.layout)


class AttentionSolver(_OfProblem):
    def solve(self, operands: list[Any], shape: Shape, shared: Shared) -> PreparedCall | InPython:
        params: Any = ir.info(self.node).attention
        query, mask = operands[0], operands[3]
        if mask is not None and self._hides_nothing(mask, shared):
            operands = [*operands[:3], None]
            params = params._replace(has_bool_mask=False, mask_replaces=False)
        device = DEVICES[query.device]
        assert device is not None
        specs = [None if t is None else layouts.spec_of(t, device) for t in operands]
        if self._is_chosen and (way := shared.get((self.choice, *specs))):
            return way
        shapes: Any = [spec and spec.shape for spec in specs]
        if why := operators.attention.why_unfit(*shapes):
            raise OutsideGuards(f"in an attention, {why}")
        make = partial(operators.make_problem, "attention", params, specs, query.dtype, device)
        if not self._is_chosen:
            self._choose(make("fixed", in_graph=True), shared)
        key = (self.choice, *specs)
        if key not in shared:
            problem = make("fixed", in_graph=True)
            shared[key] = self._c_function(problem) or self._in_python(problem)
        return shared[key]

    def _hides_nothing(self, mask: Tensor, shared: Shared) -> bool:
        """Under export, models spell out such a mask."""
        if (source := self.sources[3]) not in shared:
            is_fixed = ir.is_constant(source) or ir.info(source).follows_from_sizes
            shared[source] = is_fixed and bool((mask == (mask.dtype == torch.bool)).all())
        return shared[source]

    def _in_python(self, problem: Problem) -> InPython:
        is_example = problem == self.choice.problem
        run = self.choice.run if is_example else operators.torch_runner(problem)
        count = 3 + (problem.mask is not None)
        return InPython(lambda *operands: run(*(*operands[:count], None)[:4]), ())
