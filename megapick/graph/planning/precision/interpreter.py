"""Running a graph by torch's operators, with a look at each layer's input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from megapick.core import operators
from megapick.core.operators import epilogue
from megapick.core.operators.narrow import by_channel
from megapick.core.problem import Geometry
from megapick.graph import ir
from megapick.graph.ir.symbols import Symbols
from megapick.runtime import layouts
from megapick.runtime.devices import DEVICES

# From a layer's node, input and weight to its sums.
Visitor = Callable[[Node, Tensor, Tensor], Tensor]


def run(
    graph: Graph,
    symbols: Symbols,
    inputs: Sequence[Any],
    visit: Visitor,
    visit_operand: Callable[[Node, Tensor], Tensor] = lambda node, operand: operand,
) -> list[Any]:
    """By torch's operators, which autograd can follow. `visit_operand` is for attention."""
    sizes = symbols.at(inputs)
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        info, target = ir.info(node), node.target
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            break
        if ir.is_constant(node):
            values[node] = info.constant
        elif info.size is not None:
            values[node] = sizes[info.size]
        elif info.layer:
            sums = visit(node, args[0], info.layer.recipe.make())
            values[node] = _finished(info.layer, sums, *args[1:])
        elif info.attention:
            operands = [visit_operand(node, one) for one in args[:3]]
            values[node] = _run_attention(info.attention, [*operands, args[3]])
        elif node.op != "placeholder":
            values[node] = target(*args, **kwargs)
        for source in node.all_input_nodes:
            if max(source.users) is node:
                del values[source]
    return list(args[0])


def sums_of(node: Node, input: Tensor, weight: Tensor) -> Tensor:
    params = ir.known_layer(node).params
    if isinstance(params, Geometry):
        return torch.convolution(input, weight, None, *params)
    return F.linear(input, weight)


def _finished(layer: ir.Layer, sums: Tensor, *residual: Tensor) -> Tensor:
    scale, shift = (
        by_channel(row, len(layer.weight.sizes)) for row in layer.scale_and_shift().to(sums.dtype)
    )
    output = sum(residual, torch.addcmul(shift, sums, scale))
    return epilogue.ACTIVATIONS[layer.activation](output) if layer.activation else output


def _run_attention(params: Any, operands: Sequence[Any]) -> Tensor:
    device = DEVICES[operands[0].device]
    assert device is not None
    specs = [None if one is None else layouts.spec_of(one, device) for one in operands]
    problem = operators.make_problem("attention", params, specs, operands[0].dtype, device)
    return operators.torch_runner(problem)(*operands)


def by_pixels(node: Node, input: Tensor) -> Tensor:
    """A row for each pixel or token."""
    input = input.detach().movedim(ir.known_layer(node).channel_axis, -1)
    return input.reshape(-1, input.shape[-1]).float()
