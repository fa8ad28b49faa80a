"""torchao's int8 weights, as the plain tensors inside them and one operator of ours.

It imports nothing of torchao's. A kind of weight that is not known here stays as it is, and its
graph runs operator by operator.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from megapick.graph.ir.weights import DEQUANTIZE
from megapick.runtime.torch_internals import dynamo

_OTHER_PARTS = ("act_quant_scale", "act_quant_zero_point", "act_pre_scale")


class Unpacked(NamedTuple):
    module: GraphModule
    places: tuple[int, ...]  # of the weights among the arguments of Dynamo's graph

    def arguments(self, given: Sequence[Any]) -> Sequence[Any]:
        """The bytes take each weight's place. Its scales and zero points come last."""
        if not self.places:
            return given
        arguments = list(given)
        for place in self.places:
            arguments[place], *others = _parts(given[place])
            arguments += others
        return arguments


def _parts(weight: Any) -> list[Tensor]:
    return [part for part in (weight.qdata, weight.scale, weight.zero_point) if part is not None]


def _rounds_its_input(weight: Any) -> bool | None:
    """None unless it is a weight that is known."""
    kind = type(weight)
    if not kind.__module__.startswith("torchao.") or weight.dim() != 2 or not weight.is_cpu:
        return None
    if kind.__name__ == "IntxUnpackedToInt8Tensor":
        return False if weight.activation_quantization is None else None
    if kind.__name__ != "Int8Tensor" or any(
        getattr(weight, n, None) is not None for n in _OTHER_PARTS
    ):
        return None
    if (rule := weight.act_quant_kwargs) is None:
        return False
    is_by_rows = type(rule.granularity).__name__ == "PerRow" and rule.granularity.dim == -1
    is_usual = rule.mapping_type.name == "SYMMETRIC" and not getattr(rule, "reduce_range", False)
    has_whole_rows = weight.scale.shape[-1] == 1
    return True if is_by_rows and is_usual and has_whole_rows else None


def _is_weight_of_linear(weight: Node) -> bool:
    return all(
        user.target is F.linear and user.args[1:2] == (weight,) and user.args.count(weight) == 1
        for user in weight.users
    )


def unpack(module: GraphModule, examples: Sequence[Any]) -> Unpacked:
    """Call it inside Dynamo's trace."""
    placeholders = module.graph.find_nodes(op="placeholder")
    places = tuple(
        place
        for place, node in enumerate(placeholders)
        if _rounds_its_input(examples[place]) is not None and _is_weight_of_linear(node)
    )
    if not places:
        return Unpacked(module, ())
    graph = copy.deepcopy(module.graph)
    placeholders = graph.find_nodes(op="placeholder")
    last = placeholders[-1]
    for place in places:
        node, example = placeholders[place], examples[place]
        fakes, users, parts = _parts(dynamo.example_of(node)), list(node.users), [node]
        node.type = None
        for number in range(1, len(fakes)):
            with graph.inserting_after(last):
                last = graph.placeholder(f"{node.name}_{number}")
            last.meta = dict(node.meta)
            parts.append(last)
        for part, fake in zip(parts, fakes, strict=True):
            dynamo.set_example(part, fake)
        # Only by groups does torchao itself look at a weight's zero points.
        has_zeros = len(parts) == 3 and (
            example.scale.shape[-1] > 1 or not hasattr(example, "act_quant_kwargs")
        )
        arguments = (
            *parts[:2],
            parts[2] if has_zeros else None,
            example.dtype,
            _rounds_its_input(example),
        )
        for user in users:
            with graph.inserting_before(user):
                user.update_arg(1, graph.call_function(DEQUANTIZE, arguments))
    return Unpacked(GraphModule(module, graph), places)
