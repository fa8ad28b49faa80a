"""`torch.compile(backend="megapick")`: the passes of `optimize`, on each graph that Dynamo finds.

Dynamo passes the weights as arguments, and they stay the user's to change. So a program, which
holds folded copies, runs only once its weights are known to be the same.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from megapick import packing, state
from megapick.graph import snapshot
from megapick.graph.variant import Variant, is_plain_inference, make_variant, signature
from megapick.interception import routing

_MOST_SHAPES = 4  # for one set of weights; later ones have their operators tuned one by one


class _WithWeights(nn.Module):
    """A graph as a function of those arguments that are not weights."""

    def __init__(
        self, graph: nn.Module, weights: dict[int, torch.Tensor], numbers: list[int]
    ) -> None:
        super().__init__()
        self.numbers = numbers
        self.graph = graph
        self.places = list(weights)
        for place, weight in weights.items():
            self.register_buffer(f"weight_{place}", weight.detach())

    def forward(self, *inputs: Any) -> Any:
        arguments = list(inputs)
        for place in self.places:
            arguments.insert(place, getattr(self, f"weight_{place}"))
        for place in self.numbers:
            arguments[place] = SimpleNamespace(
                item=partial(lambda number: number, arguments[place])
            )
        return self.graph(*arguments)


@dataclass
class _Programs:
    """For one set of weights. Dynamo shares a graph among all the instances of a class."""

    owner: "weakref.ref[torch.Tensor] | None"
    stamp: object
    variants: dict[Hashable, Variant] = field(default_factory=dict)


def compile_graph(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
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
        and (isinstance(example, nn.Parameter) or hasattr(example, "_dynamo_static_input_type"))
    ]
    others = [place for place in range(len(examples)) if place not in places]
    known: dict[int, _Programs] = {}

    def programs_for(weights: list[torch.Tensor]) -> _Programs | None:
        """None for a call whose weights cannot be vouched for, or have only just changed."""
        stamp, key = _stamp(weights), id(weights[0])
        if stamp is None:
            return None
        programs = known.get(key)
        if programs is None or programs.stamp != stamp:
            known[key] = _Programs(weakref.ref(weights[0], lambda _: known.pop(key, None)), stamp)
            # Weights that change between all calls would otherwise be packed for each.
            return None if programs else known[key]
        return programs

    def variant_for(arguments: Sequence[Any], inputs: list[Any]) -> Variant | None:
        kind = signature(inputs)
        if not places or kind is None or not is_plain_inference(arguments):
            return None
        weights = [arguments[place] for place in places]
        programs = programs_for(weights)
        if programs is None or (
            kind not in programs.variants and len(programs.variants) >= _MOST_SHAPES
        ):
            return None
        if kind not in programs.variants or not programs.variants[kind].is_current():
            module = _WithWeights(graph, dict(zip(places, weights, strict=True)), numbers)
            variant = make_variant("a compiled graph", module, tuple(inputs), {}, cuda_graph=False)
            if variant.returns_views:
                # The code after a graph break may write to one output and read another.
                variant.program = None
            programs.variants[kind] = variant
            variant.warn()
        return programs.variants[kind]

    def run(*arguments: Any) -> Any:
        inputs = [arguments[i].item() if i in numbers else arguments[i] for i in others]
        variant = variant_for(arguments, inputs)
        if variant and variant.program:
            return variant.run(inputs)
        if variant and variant.report.chosen == "plain":
            return graph(*arguments)
        with routing():
            return graph(*arguments)

    return run


def _stamp(weights: list[torch.Tensor]) -> object:
    """Equal for equal weights. None where telling would stall a GPU."""
    kinds = signature(weights)
    if kinds is None:
        return None
    if state.current.settings.frozen_weights and not any(w.is_inference() for w in weights):
        places = [(id(weight), weight.data_ptr()) for weight in weights]
        return kinds, places, snapshot.versions(weights), packing.generation()
    return (kinds, snapshot.digest(weights)) if all(weight.is_cpu for weight in weights) else None
