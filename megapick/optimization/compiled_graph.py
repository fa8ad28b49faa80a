"""The one table of programs: for each of Dynamo's graphs, by weights, flags and example."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from megapick.core import state
from megapick.errors import (
    OutsideGuardsError,
    logger,
    reraise_if_fatal,
    summarise,
    suppress,
    warn_once,
)
from megapick.graph import ir
from megapick.graph.capture import torchao
from megapick.graph.capture.sizes import CannotLower
from megapick.graph.capture.to_aten import NothingToGain, lower
from megapick.graph.planning import reference, tuned_plan
from megapick.graph.planning.planner import NO_LAYERS, Outcome, Planner, lengths_of
from megapick.optimization.owner import Declined, Owner
from megapick.optimization.variant import Variant, flags_of, outlasts, undisturbed
from megapick.optimization.weight_sets import WeightSet, WeightSets
from megapick.report import GraphReport
from megapick.runtime import layouts, torch_internals
from megapick.runtime.devices import DEVICES
from megapick.runtime.observation import OPTIMIZING, observing
from megapick.runtime.torch_internals import dynamo
from megapick.selection import selector

_MOST_SUCCESSIVE_CHANGES = 3  # of the weights, after which packing them for each call is given up

# What a whole model is called with is an input, even if it is a parameter or a module.
CALLS_OWN = ("L['args']", "L['kwargs']")

Lengths = tuple[int, ...]  # of all axes of all inputs


class CompiledGraph:
    def __init__(
        self,
        owner: Owner,
        module: GraphModule,
        examples: Sequence[Any],
        name_of: Callable[[str], str],
        is_whole: bool = False,
    ) -> None:
        """Call it inside Dynamo's trace. It is planned at its first call."""
        dynamo.finish(module)
        self.unpacked = torchao.unpack(module, examples)  # its callers pass the arguments through
        module, examples = self.unpacked.module, self.unpacked.arguments(examples)
        self._owner, self.module, self.calls = owner, module, 0
        self.report = GraphReport(owner.name, "operators", "it has not been called")
        self._examples: list[Lengths] = []  # that it is tuned on
        self.weight_places: list[int] = []  # among its arguments
        self.failure: type[Exception] | None = None  # that kept it from being lowered
        self._refusal: Declined | None = None
        try:
            self._lowered = lower(module, examples, name_of, CALLS_OWN if is_whole else ())
        except Exception as error:
            reraise_if_fatal(error)
            logger.info("lowering %s failed", owner.name, exc_info=True)
            why = str(error) if isinstance(error, CannotLower) else f"it raised {summarise(error)}"
            has_weights = any(isinstance(x, torch.nn.Parameter) for x in examples)
            is_a_loss = has_weights and not isinstance(error, NothingToGain)
            self.failure = type(error)
            self._refusal = Declined(why, owner.by_operators(why) if is_a_loss else None)
            self.report = GraphReport(owner.name, "operators", why)
            return
        self.weight_places = self._lowered.weights
        self.weight_sets = WeightSets(owner, self._lowered, None if is_whole else examples)
        values = map(ir.value_of, self._lowered.graph.find_nodes(op="placeholder"))
        locations = {value.location for value in values if value}
        self._devices = [device for location in locations if (device := DEVICES[location])]

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.answer(arguments)
        except Declined as error:
            declined = error
        return self._owner.answer_without_program(declined, lambda: self.module.forward(*arguments))

    def answer(self, arguments: Sequence[Any], is_real: bool = True) -> list[Any]:
        """By a program. Raises `Declined` if there is none for this call."""
        variant, inputs = self.variant_for(arguments)
        if variant.precision and is_real and variant.precision.wants(inputs):
            is_final = variant.precision.is_final or self._must_keep_its_bits()
            variant = self.checked_variant(arguments, may_choose_again=not is_final)
        try:
            function = variant.function_for(inputs)
            if function and self._lowered.written:
                _check_apart([arguments[place] for place in self._lowered.written], inputs)
            outputs = variant.run(function, inputs) if function else None
        except Exception as error:
            self._reraise_if_fatal(error)
            is_foreseen = isinstance(error, OutsideGuardsError)
            why = str(error) if is_foreseen else f"its program raised {summarise(error)}"
            warning = f"{self._owner.name} runs operator by operator on some inputs, since {why}"
            raise Declined(why, warning) from None
        report, caveat = variant.outcome.report, variant.outcome.warning
        if outputs is None:
            chosen = "operators" if report.why == NO_LAYERS else report.chosen
            raise Declined(report.why, caveat, chosen)
        self.calls += 1
        if written := self._lowered.written:
            outputs = self._write_back([arguments[place] for place in written], outputs)
        if caveat:
            warn_once(caveat, caveat)
        return outputs

    def calibrate(self, calls: Sequence[Sequence[Any]]) -> None:
        """On the arguments of these calls, unless another graph of its weights has chosen."""
        weights = self.weight_sets.find(calls[0])
        weights.samples[:] = [[arguments[place] for place in weights.inputs] for arguments in calls]
        self.variant_for(calls[0])

    def checked_variant(self, arguments: Sequence[Any], may_choose_again: bool) -> Variant:
        """Measures a narrow program's error on this call, which is held out until it fails."""
        with state.optimizing_lock:
            variant, inputs = self.variant_for(arguments)
            weights = self.weight_sets.find(arguments)
            precision, function = variant.precision, None
            with suppress(OutsideGuardsError):
                function = variant.function_for(inputs)
            if precision is None or function is None:
                return variant
            with observing(OPTIMIZING), undisturbed(self._devices):
                if precision.holds_on(
                    inputs, function, self._captured(arguments, weights).reference
                ):
                    return variant
            if not may_choose_again:
                why = f"on some calls {self._owner.name} is over the limit on its error"
                warn_once(why, f"{why}; give optimize() a calibration with calls like those")
                return variant
            weights.samples.append(layouts.copies(inputs))
            precision.refute()
            return self.variant_for(arguments)[0]

    @property
    def writes(self) -> bool:
        """To an input or a buffer."""
        return not self._refusal and bool(self._lowered.written)

    def _write_back(self, targets: list[torch.Tensor], outputs: list[Any]) -> list[Any]:
        """A program writes to nothing, so that it can be tried, timed and run again."""
        for target, value in zip(targets, outputs[-len(targets) :], strict=True):
            target.copy_(value)
        if not set(self._lowered.written).isdisjoint(self.weight_places):
            self._owner.note_edit()  # another graph may hold it as a constant
        return outputs[: -len(targets)]

    def variant_for(
        self, arguments: Sequence[Any], is_example: bool = False
    ) -> tuple[Variant, list[Any]]:
        """With the program's inputs. An example is tuned on, however near another is."""
        if self._refusal:
            raise Declined(self._refusal.why, self._refusal.warning)
        if why := torch_internals.why_not_plain():
            raise Declined(why, chosen="plain")
        weights = self.weight_sets.find(arguments)
        if weights.changes > _MOST_SUCCESSIVE_CHANGES and not self._must_keep_its_bits():
            why = "its weights change between all calls, and would be packed for each"
            raise Declined(why, self._owner.by_operators(why))
        inputs = [arguments[place] for place in weights.inputs]
        variants = weights.variants.setdefault(flags_of(self._devices), [])
        lengths = lengths_of(inputs) if is_example else self._nearest_example(inputs)
        for variant in variants:
            if variant.lengths == lengths and variant.is_allowed():
                return variant, inputs
        with state.optimizing_lock:
            lengths = lengths if is_example else self._nearest_example(inputs)
            for variant in [one for one in variants if one.lengths == lengths]:
                if variant.is_allowed():
                    return variant, inputs  # another thread has seen to it
                variants.remove(variant)
                self._owner.forget_plan(variant.outcome.tuned_plan)
            variants.append(self._new_variant(arguments, weights, lengths, is_example))
            return variants[-1], inputs

    def _must_keep_its_bits(self) -> bool:
        return any(selector.wants_reproducible(state.current, one) for one in self._devices)

    def _nearest_example(self, inputs: Sequence[Any]) -> Lengths:
        if len(self._examples) == 1:
            return self._examples[0]
        own = lengths_of(inputs)
        return min(self._examples, key=lambda one: tuned_plan.distance(one, own), default=own)

    def _captured(self, arguments: Sequence[Any], weights: WeightSet) -> reference.Captured:
        constants = {place: arguments[place].detach() for place in weights.constants}
        return reference.captured(self.module.forward, self._lowered, constants)

    def planner(self, arguments: Sequence[Any], weights: WeightSet, is_example: bool) -> Planner:
        captured = self._captured(arguments, weights)
        given = (arguments[place] for place in weights.inputs)
        inputs = [x.detach() if torch.is_tensor(x) else x for x in given]
        return Planner(self._owner.name, captured, inputs, self._owner.options, is_example)

    @observing(OPTIMIZING)
    def _new_variant(
        self, arguments: Sequence[Any], weights: WeightSet, lengths: Lengths, is_example: bool
    ) -> Variant:
        owner, epoch, planner = self._owner, state.current, None
        with undisturbed(self._devices):
            try:
                planner = self.planner(arguments, weights, is_example)
                planner.lengths = lengths
                if owner.options.precision and ir.layers(planner.graph):
                    weights.precision = owner.precisions.choose_and_apply(
                        planner, weights.samples, epoch
                    )
                outcome = self._solve(planner, epoch)
            except Exception as error:
                self._reraise_if_fatal(error)
                logger.info("planning %s failed", owner.name, exc_info=True)
                why = f"it raised {summarise(error)}"
                if planner and not planner.accepts_example():  # a bad call is no example
                    raise Declined(why) from None
                report = GraphReport(owner.name, "operators", why)
                outcome = Outcome(None, report, owner.by_operators(why))
        owner.keep_plan(outcome.tuned_plan, epoch)
        if outcome.tuned_plan and outcome.tuned_plan.outline:
            lengths = outcome.tuned_plan.lengths
        self._note_example(lengths)
        self.report = outcome.report
        inputs = [arguments[place] for place in weights.inputs]
        variant = Variant(outcome, inputs, lengths, epoch, self._devices)
        if weights.precision and outcome.program:
            variant.precision, variant.choice = weights.precision, weights.precision.choice
        return variant

    def _solve(self, planner: Planner, epoch: state.Epoch) -> Outcome:
        """From a plan that the model has already, if one is for this graph."""
        plans = [known for known in self._owner.plans if not known.epoch or outlasts(known.epoch)]
        own = planner.tuned_plans_among([known.tuned_plan for known in plans])
        for one in own:
            if one.outline:
                self._note_example(one.lengths)
        if planner.is_example:
            own = [one for one in own if one.lengths == planner.lengths]
        is_saved = any(
            known.tuned_plan is one and not known.epoch for known in plans for one in own
        )
        return planner.solve(epoch, own, is_saved)

    def _note_example(self, lengths: Lengths) -> None:
        if lengths not in self._examples:
            self._examples.append(lengths)

    def _reraise_if_fatal(self, error: Exception) -> None:
        """Or if it has left one of this graph's devices unusable."""
        reraise_if_fatal(error)
        for device in self._devices:
            device.raise_if_lost()


def _check_apart(written: list[torch.Tensor], inputs: Sequence[Any]) -> None:
    """A program would not see a write to one input in another."""
    own = set(map(id, written))
    storages = [(x.untyped_storage(), id(x) in own) for x in inputs if ir.has_strides(x)]
    end_of_any = end_of_written = 0
    for start, size, is_written in sorted((s.data_ptr(), s.nbytes(), w) for s, w in storages):
        if size and start < (end_of_any if is_written else end_of_written):
            raise OutsideGuardsError("it writes to an input that shares its memory with another")
        end_of_any = max(end_of_any, start + size)
        end_of_written = max(end_of_written, start + size) if is_written else end_of_written


def plain_name(text: str) -> str:
    """Dynamo's name for something, or a text with such names, as the user would write them."""
    text = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", text)
    text = re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", text)
    return re.sub(r"^(model|self)(\.|$)", "", text)
