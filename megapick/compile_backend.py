"""`torch.compile(backend="megapick")`: the passes of `optimize`, on each graph that Dynamo finds.

Dynamo passes the weights as arguments, and they stay the user's to change. So a program, which
holds folded copies, runs only once its weights are known to be the same.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from megapick.core import state
from megapick.dispatch.routing import routing
from megapick.errors import SettingError, suppress, warn_once
from megapick.graph.capture.signature import (
    Signature,
    any_requires_grad,
    is_plain_inference,
    kind_of,
    signature,
)
from megapick.graph.capture.variant import Variant, Variants, make_variant
from megapick.graph.ir.symbols import OutsideGuards, size_of
from megapick.graph.planning.planner import Options
from megapick.runtime import packing, torch_internals

_MOST_CAPTURES = 4  # for one set of weights; what none of them serves runs operator by operator
_MOST_SHARERS = 4  # of one first weight
_MODES = (None, "default", "reduce-overhead")


class _WithWeights(nn.Module):
    """A graph as a function of those arguments that are not weights."""

    def __init__(
        self,
        graph: nn.Module,
        weights: dict[int, torch.Tensor],
        numbers: list[int],
        sizes: dict[int, tuple[int, int]],
    ) -> None:
        super().__init__()
        self.numbers, self.sizes = numbers, sizes
        self.graph = graph
        self.places = list(weights)
        for place, weight in weights.items():
            # As parameters, which a dry run shares where it would copy a buffer.
            setattr(self, f"weight_{place}", nn.Parameter(weight.detach(), requires_grad=False))

    def forward(self, *inputs: Any) -> Any:
        arguments = list(inputs)
        for place in sorted([*self.places, *self.sizes]):
            arguments.insert(place, getattr(self, f"weight_{place}", None))
        for place, (tensor, axis) in self.sizes.items():
            arguments[place] = arguments[tensor].size(axis)
        for place in self.numbers:
            arguments[place] = SimpleNamespace(
                item=partial(lambda number: number, arguments[place])
            )
        return self.graph(*arguments)


@dataclass
class _Programs:
    """For one set of weights. Dynamo shares a graph among all the instances of a class."""

    owner: "weakref.ref[torch.Tensor]"
    kinds: Hashable
    trusts_torch: bool
    watch: packing.Watch
    variants: dict[Signature, Variants] = field(default_factory=dict)


def _options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    if mode not in _MODES:
        raise SettingError(
            f"the megapick back end has no mode {mode!r}: it takes 'default' and "
            "'reduce-overhead', and tunes as mp.set_execution_strategy says"
        )
    if unknown := sorted(set(options or ()) - set(Options._fields)):
        raise SettingError(
            f"the megapick back end has no option {unknown[0]!r}: it takes "
            f"{' and '.join(Options._fields)}, and mp.configure takes the settings"
        )
    return Options.checked(**{"cuda_graph": mode == "reduce-overhead", **(options or {})})


def _sizes_among(graph: torch.fx.Graph) -> dict[int, tuple[int, int]]:
    """The arguments that are the length of another's axis. As numbers, export would fix them."""
    traced = [node.meta.get("example_value") for node in graph.find_nodes(op="placeholder")]
    axes = {
        size_of(length): (place, axis)
        for place, tensor in enumerate(traced)
        if isinstance(tensor, torch.Tensor) and not tensor.is_nested
        for axis, length in enumerate(tensor.shape)
        if isinstance(length, torch.SymInt)
    }
    sizes = {place: size_of(x) for place, x in enumerate(traced) if isinstance(x, torch.SymInt)}
    return {place: axes[size] for place, size in sizes.items() if size and size in axes}


def compile_graph(
    graph: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = _options(mode, options)
    if torch_internals.WHY_UNSUPPORTED:
        return graph
    # With dynamic shapes, a float such as BatchNorm's epsilon arrives wrapped in a tensor.
    numbers = [
        place
        for place, node in enumerate(graph.graph.find_nodes(op="placeholder"))
        if node.users
        and all(user.target == "item" for user in node.users)
        and examples[place].is_cpu
    ]
    places = [
        place
        for place, example in enumerate(examples)
        if place not in numbers
        and (isinstance(example, nn.Parameter) or torch_internals.is_static_input(example))
        # On a GPU nothing tells when BatchNorm has changed its statistics, so they are not folded.
        and (example.is_cpu or not packing.may_be_statistics(example))
    ]
    sizes = _sizes_among(graph.graph)
    others = [place for place in range(len(examples)) if place not in (*places, *sizes)]
    known: dict[int, dict[Hashable, _Programs]] = {}  # by the first weight, and then by all
    # A program would not leave the mode as the graph does.
    grad_modes = graph.graph.find_nodes(op="call_function", target=torch_internals.set_grad_enabled)
    last_grad_mode = grad_modes[-1].args[0] if grad_modes else None

    def programs_for(weights: list[torch.Tensor]) -> _Programs | None:
        """None for a call whose weights cannot be vouched for, or have only just changed."""
        kinds, key = signature(weights), id(weights[0])
        if kinds is None:
            return None
        sharers, ids = known.setdefault(key, {}), tuple(map(id, weights))
        trusts_torch, old = state.current.settings.frozen_weights, sharers.get(ids)
        is_alike = old and (old.kinds, old.trusts_torch) == (kinds, trusts_torch)
        if old and is_alike and not old.watch.sees_change(weights):
            return old
        owner = weakref.ref(weights[0], lambda _: known.pop(key, None))
        has_changed = is_alike or (old is None and bool(sharers))
        sharers.pop(ids, None)
        new = _Programs(owner, kinds, trusts_torch, packing.Watch(weights, trusts_torch))
        state.remember(sharers, ids, new, _MOST_SHARERS)
        if new.watch.is_blind:
            advice = "set frozen_weights, and make them outside inference_mode"
            warn_once("blind", f"a graph with weights on a GPU runs operator by operator: {advice}")
        # Weights that change between all calls would otherwise be packed for each.
        return None if has_changed or new.watch.is_blind else new

    def programs_of_call(arguments: Sequence[Any]) -> _Programs | None:
        if not places or not is_plain_inference(arguments):
            return None
        if last_grad_mode not in (None, torch.is_grad_enabled()):
            return None
        if any(node.args[0] for node in grad_modes[:-1]) and any_requires_grad(arguments):
            return None
        return programs_for([arguments[place] for place in places])

    def variant_for(arguments: Sequence[Any], inputs: list[Any], variants: Variants) -> Variant:
        if variant := variants.current():
            return variant
        with state.tuning_lock:
            if variant := variants.current():
                return variant
            weights = {place: arguments[place] for place in places}
            module = _WithWeights(graph, weights, numbers, sizes)
            variant = make_variant("a compiled graph", module, tuple(inputs), {}, chosen, variants)
            if variant.model and variant.model.returns_views:
                # The code after a graph break may write to one output and read another.
                variant.program, variant.at_other_shapes = None, ""
            variants.add(variant).warn()
        return variant

    def run(*arguments: Any) -> Any:
        inputs = [arguments[i].item() if i in numbers else arguments[i] for i in others]
        if (call := signature(inputs)) is not None and (programs := programs_of_call(arguments)):
            known = programs.variants
            for example, variants in () if call in known else known.copy().items():
                if kind_of(example) == kind_of(call) and (variant := variants.current()):
                    with suppress(OutsideGuards):
                        return variant.run_at_another_shape(inputs)
            if call in known or len(known) < _MOST_CAPTURES:
                variant = variant_for(arguments, inputs, known.setdefault(call, Variants()))
                if variant.program:
                    return variant.run(inputs)
                if variant.report.chosen == "plain":
                    return graph(*arguments)
        with routing():
            return graph(*arguments)

    return run
