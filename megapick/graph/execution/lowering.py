"""What runs a layer or an attention at each shape: its winner, or else a kernel for any size."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from megapick.algorithms import rules
from megapick.algorithms.compiled.attention import AttentionCall, FusedAttention
from megapick.core import operators, state
from megapick.core.algorithm import Plan, Runner
from megapick.core.operators import convolution, epilogue, signatures, sizes
from megapick.core.problem import Geometry, Problem, TensorSpec, Weights
from megapick.core.trial import Limits
from megapick.errors import OutsideGuardsError, suppress, warn_once
from megapick.graph import ir
from megapick.graph.execution import per_sample
from megapick.graph.execution.decisions import Decisions, Winner
from megapick.graph.execution.memory import WeightBlock
from megapick.runtime import layouts, prepared, registry
from megapick.runtime.devices import DEVICES
from megapick.runtime.prepared import Choice, Operand, PreparedCall
from megapick.selection import candidates

Tensor = torch.Tensor
Shape = tuple[int, ...]

_MANY_ROWS = 256  # so that the rule picks the kernel that large batches need


class Shared(dict[Hashable, Any]):
    """What a model's repeated blocks work out once for each shape."""

    is_dry_run = False  # then no problem is tuned, recorded or missed

    def __init__(self) -> None:
        self.untuned = Counter[Problem]()  # of the layers in C that are not at their tuned size


class InPython(NamedTuple):
    function: Callable[..., Tensor]
    layouts: Sequence[TensorSpec | None]  # of its operands
    overwriting: Callable[..., Tensor] | None = None  # for a residual that nothing else needs


class Lowering(ABC):
    def __init__(self, node: Node, sources: Sequence[Any]) -> None:
        self.node, self.sources = node, sources

    @abstractmethod
    def lower(
        self, operands: list[Any], shape: Shape, shared: Shared
    ) -> PreparedCall | InPython | None:
        """A C function, another function, or None to leave it to the node's own operator."""


def spec_of(tensor: Tensor) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.stride())


def problem_of(
    layer: ir.Layer, node: Node, channels_last: bool, shape: Shape | None = None
) -> Problem:
    """For an input of this shape, or else the example's."""
    input = ir.known_value(node.args[0])
    device = DEVICES[input.location]
    assert device is not None
    is_last = channels_last and not ir.is_stem_conv(node)
    specs = [
        TensorSpec.dense(shape or input.spec.shape, is_last),
        layer.weight.dense(channels_last),
        None if layer.bias is None else TensorSpec.dense(layer.bias.shape),
    ]
    make = partial(operators.make_problem, layer.op, layer.params)
    problem = make(specs, input.dtype, device, "fixed", layer.activation, True, layer.precision)
    return replace(problem, operands=(*specs, problem.output)) if len(node.args) > 1 else problem


def _in_c(runner: Runner) -> PreparedCall | None:
    return runner if isinstance(runner, PreparedCall) and runner.is_c_function else None


class _OfProblem(Lowering):
    def __init__(self, node: Node, decisions: Decisions) -> None:
        super().__init__(node, node.args)
        self._decisions, self._limits = decisions, decisions.limits
        self._tuned: Problem | None = None

    def _decide(self, problem: Problem) -> Problem:
        """Returns the problem that the winner was chosen on."""
        if self._tuned is None:
            self._winner: Winner = self._decisions.winner(self.node, problem)
            operands = self._winner.operands
            is_other = operands and operands != problem.operands
            self._tuned = sizes.like(problem, list(operands or ())) if is_other else problem
        return self._tuned

    def _is_tuned(self, problem: Problem) -> bool:
        """Another thread count only divides the work anew, unless that would take a compiler."""
        tuned, winner = self._decide(problem), self._winner
        if problem.operands != winner.operands:
            return False
        with suppress(registry.CannotRebuild):
            trial = registry.trial_of(problem, winner.plan)
            is_allowed = trial.is_torch or not self._limits.objection(trial)
            return is_allowed and (problem == tuned or not trial.attributes.compiled)
        return False

    def _c_function(self, problem: Problem) -> PreparedCall | None:
        """Another size has not been verified, so only kernels for any size may serve it."""
        if self._is_tuned(problem):
            return _in_c(prepared.build(problem, self._winner.plan))
        if problem.device.kind != "cpu":
            return None
        if self._limits.batch_invariant:
            return self._for_every_batch(problem)
        for plan in self._decisions.plans(problem, self._decide(problem), self._winner):
            if call := self._kernel_of(problem, plan):
                return call
        return self._by_rule(problem)

    def _kernel_of(self, problem: Problem, plan: Plan) -> PreparedCall | None:
        step, *inner = plan
        source = state.process.sources.get((None, step.source))
        if inner or not (source and source.is_for_any_size and source.supports(problem)):
            return None
        if source.supported_part(problem) != problem:
            return None
        if step.source in self._winner.refused and step.source != self._winner.plan[0].source:
            return None
        for algorithm in source.algorithms(problem):  # none where it cannot win
            # The tuned size has met every other limit.
            if self._limits.workspace_limit is None or not self._limits.objection(
                registry.new_trial(problem, algorithm)
            ):
                return _in_c(algorithm.prepare(problem))
        return None

    def _for_every_batch(self, problem: Problem) -> PreparedCall | None:
        with suppress(registry.CannotRebuild):
            return self._if_for_any_size(problem, plan_for_every_batch(problem, self._limits))
        return None

    def _by_rule(self, problem: Problem) -> PreparedCall | None:
        return self._if_for_any_size(problem, candidates.by_rule(problem, self._limits).plan)

    def _if_for_any_size(self, problem: Problem, plan: Plan) -> PreparedCall | None:
        refused = self._winner.refused
        is_fit = len(plan) == 1 and registry.is_for_any_size(plan) and plan[0].source not in refused
        return _in_c(prepared.build(problem, plan)) if is_fit else None

    def _choice(self, problem: Problem, plan: Plan) -> Choice:
        trial = registry.trial_of(problem, plan)
        return Choice(problem, plan, self._limits.reproducible, "planned", (trial,))


def plan_for_every_batch(problem: Problem, limits: Limits) -> Plan:
    """The rule's pick for a batch of one fixed size, so that the real one cannot sway it."""
    if problem.op == "attention":
        trials = limits.admitted(candidates.by_name(problem, FusedAttention.name))
        return (trials[0] if trials else candidates.torch_trial(problem)).plan
    input = problem.input
    if problem.is_conv:
        spec = TensorSpec.dense((1, *input.shape[1:]), input.has_channels_last_strides)
    else:
        spec = TensorSpec.dense((_MANY_ROWS, input.shape[-1]))
    return candidates.by_rule(sizes.like(problem, [spec, *problem.operands[1:3]]), limits).plan


class LayerLowering(_OfProblem):
    def __init__(self, node: Node, decisions: Decisions, block: WeightBlock) -> None:
        super().__init__(node, decisions)
        self._layer, self._channels_last = ir.known_layer(node), bool(ir.info(node).channels_last)
        self._block = block
        self.packed: dict[Hashable, Tensor] = {}  # its weight, by the way that it was packed
        self._plain: dict[TensorSpec, Tensor] = {}
        bias = self._layer.bias
        self._bias = None if bias is None else block.own(bias.contiguous())
        self._at_example: InPython | None = None

    def lower(self, operands: list[Any], shape: Shape, shared: Shared) -> PreparedCall | InPython:
        layer, input = self._layer, operands[0]
        if any(operand.dtype != layer.weight.dtype for operand in operands):
            raise OutsideGuardsError(f"{self.node} is given another dtype than its weight's")
        # Repeated blocks have equal keys, and so work out their kernel once.
        is_stem = ir.is_stem_conv(self.node)
        key = (layer.kind, self._channels_last, is_stem, len(operands), input.shape)
        if key not in shared:
            self._check(input)
            shared[key] = problem_of(layer, self.node, self._channels_last, tuple(input.shape))
        problem = shared[key]
        self._decide(problem)
        if (key, self._winner) not in shared:
            shared[key, self._winner] = self._c_function(problem)
            if shared[key, self._winner] and problem.is_conv and not shared.is_dry_run:
                self._warn_if_under_filter(problem)
        if any(operand.shape != problem.output.shape for operand in operands[1:]):
            raise OutsideGuardsError("a residual is broadcast")
        if (call := shared[key, self._winner]) is None:
            return self._in_python(problem, shared)
        if problem.operands != self._winner.operands:
            shared.untuned[problem] += 1
        input, weight, _, residual = call.inputs
        inputs = (input, self._weight(weight, problem), self._bias, residual and _second(residual))
        return call.with_inputs(inputs)

    def _check(self, input: Tensor) -> None:
        """The kernels trust their sizes, and a graph may have come from a file."""
        params = self._layer.params
        weight = torch.empty(self._layer.weight.spec.shape, device="meta")
        if isinstance(params, Geometry):
            call = signatures.CONVOLUTION.normalise(input, weight, None, *params)
        else:
            call = signatures.LINEAR.normalise(input, weight, None)
        if call is None or call.params != params:
            raise OutsideGuardsError(f"{self.node} cannot take the shape {tuple(input.shape)}")

    def _warn_if_under_filter(self, problem: Problem) -> None:
        kind, usual = map(convolution.image_kind, (problem, self._decide(problem)))
        if kind.is_under_filter and not (usual.is_under_filter or kind.is_tiny):
            why = f"the image of {problem} is far smaller than the filter, and torch may be faster"
            warn_once("under filter", f"{why}; prepare() such an input to tune for it")

    def _weight(self, operand: Operand, problem: Problem) -> Tensor:
        packer: Any = operand.convert
        if packer is None:
            if problem.weight not in self._plain:
                self._plain.setdefault(problem.weight, self._block.own(self._laid_out(problem)))
            return self._plain[problem.weight]
        if packer.recipe not in self.packed:
            packed = self._decisions.packed_weight(self.node, packer)
            if packed is None:
                packed = self._block.keep(packer.pack(self._laid_out(problem)))
            self.packed.setdefault(packer.recipe, packed)
        return self.packed[packer.recipe]

    def _laid_out(self, problem: Problem) -> Tensor:
        with torch.inference_mode(False):
            return layouts.fitter(problem)(self._decisions.plain_weight(self.node), problem.weight)

    def _in_python(self, problem: Problem, shared: Shared) -> InPython:
        if not self._is_tuned(problem):
            if problem.is_narrow:
                warn_once("widened weight", f"no kernel takes {problem}, so torch runs it slowly")
                return self._with_constants(problem, operators.torch_runner(problem), None)
            ours = self._around_our_kernel(problem)
            return ours or self._as_in_eager(problem, shared.is_dry_run)
        if self._at_example is None:
            plan = self._winner.plan
            into = problem.residual and prepared.build_overwriting(problem, plan)
            self._at_example = self._with_constants(problem, self._choice(problem, plan).run, into)
        return self._at_example

    def _around_our_kernel(self, problem: Problem) -> InPython | None:
        """The rule's rewrite, such as to float32, if no library's kernel is inside it."""
        if problem.device.kind != "cpu" or self._limits.batch_invariant:
            return None
        alone = replace(problem.unfused, weights="frozen")
        plan = candidates.by_rule(alone, self._limits).plan
        if not registry.is_for_any_size(plan[-1:]) or plan[0].source in self._winner.refused:
            return None
        choice = self._choice(alone, plan)
        choice.avoids_slow_path = rules.is_slow_path(alone)
        return self._with_constants(problem, epilogue.after(choice.run, problem), None)

    def _as_in_eager(self, planned: Problem, is_dry_run: bool) -> InPython:
        """As a converted layer runs. In another layout, torch may meet a fault of oneDNN's."""
        layer = self._layer
        problem = problem_of(layer, self.node, layer.is_channels_last_in_eager, planned.input.shape)
        weights: Weights = "frozen" if problem.device.kind == "cpu" else "changing"
        alone = replace(problem.unfused, weights=weights, in_graph=False)
        run = operators.torch_runner(alone) if is_dry_run else self._decisions.runner(alone)
        finished = epilogue.after(run, problem)
        if self._limits.batch_invariant and problem.activation not in (None, "relu", "relu6"):
            unfinished = epilogue.after(run, replace(problem, activation=None))
            activate = per_sample.by_rows(epilogue.ACTIVATIONS[str(problem.activation)])
            finished = lambda *operands: activate(unfinished(*operands))  # noqa: E731
        return self._with_constants(problem, finished, None)

    def _with_constants(self, problem: Problem, run: Runner, into: Runner | None) -> InPython:
        fit, weight = layouts.fitter(problem), self._weight(Operand(1), problem)
        bias = self._bias
        if bias is not None and problem.bias:
            bias = fit(bias, problem.bias)

        def call(function: Runner, input: Tensor, residual: Tensor | None = None) -> Tensor:
            if residual is None:
                return function(fit(input, problem.input), weight, bias)
            return function(
                fit(input, problem.input), weight, bias, fit(residual, problem.operand(3))
            )

        specs = (problem.input, problem.residual)
        return InPython(partial(call, run), specs, into and partial(call, into))


def _second(operand: Operand) -> Operand:
    return Operand(1, operand.layout)


class AttentionLowering(_OfProblem):
    def lower(self, operands: list[Any], shape: Shape, shared: Shared) -> PreparedCall | InPython:
        params: Any = ir.info(self.node).attention
        query, mask = operands[0], operands[3]
        if mask is not None and self._hides_nothing(mask, shared):
            operands = [*operands[:3], None]
        if operands[3] is None:
            params = params._replace(has_bool_mask=False, mask_replaces=False)
        device = DEVICES[query.device]
        assert device is not None
        specs = [None if t is None else layouts.spec_of(t, device) for t in operands]
        dtypes = tuple(None if t is None else t.dtype for t in operands)
        precision = ir.info(self.node).attention_precision
        if (key := (params, precision, dtypes, *specs)) not in shared:
            shapes: Any = [spec and spec.shape for spec in specs]
            if why := operators.attention.why_unfit(*shapes):
                raise OutsideGuardsError(f"in an attention, {why}")
            shared[key] = operators.make_problem(
                "attention", params, specs, query.dtype, device, "fixed", None, True, precision
            )
        problem = shared[key]
        if any(dtype not in (None, problem.dtype_of(i)) for i, dtype in enumerate(dtypes)):
            raise OutsideGuardsError("in an attention, the operands have different dtypes")
        self._decide(problem)
        is_softmax = ir.info(self.node).is_softmax
        if (chosen := (problem, self._winner, is_softmax)) not in shared:
            call = self._c_function(problem)
            if isinstance(call, AttentionCall) and is_softmax:
                call = call.algorithm.prepare(problem, is_softmax)
            shared[chosen] = call or self._in_python(problem)
        return shared[chosen]

    def _hides_nothing(self, mask: Tensor, shared: Shared) -> bool:
        """Under a trace, models spell out such a mask."""
        if (source := self.sources[3]) not in shared:
            is_fixed = ir.is_constant(source) or ir.info(source).follows_from_sizes
            visible = True if mask.dtype == torch.bool else 0
            shared[source] = is_fixed and bool((mask == visible).all())
        return shared[source]

    def _in_python(self, problem: Problem) -> InPython:
        if self._is_tuned(problem):
            run: Runner = self._choice(problem, self._winner.plan).run
        elif self._limits.batch_invariant:
            one = per_sample.attention_of_one(problem)
            run = per_sample.by_rows(operators.torch_runner(one), splits_all=True)
        else:
            run = operators.torch_runner(problem)
        if ir.info(self.node).is_softmax:
            run = partial(operators.attention.as_from_softmax, run, problem)
        if problem.mask:
            return InPython(run, ())
        return InPython(lambda query, key, value, *_: run(query, key, value, None), ())
