"""Finding the convolutions and products whose weights are constant."""

import re
from typing import Any

import torch
from torch.fx import Graph, Node

from megapick.core.operators import signatures
from megapick.core.operators.signatures import Call
from megapick.core.problem import HALF_DTYPES
from megapick.graph import ir
from megapick.graph.ir import Layer
from megapick.runtime.devices import DEVICES

_FLOATS = (torch.float64, torch.float32, *HALF_DTYPES)

# The names of the input, the weight and the bias among each product's arguments.
_PRODUCTS = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("mat1", "mat2", "self"),
    "mm": ("self", "mat2", ""),
    "matmul": ("self", "other", ""),
}


def recognise_layers(graph: Graph) -> None:
    for node in graph.nodes:
        name = ir.operator_name(node)
        is_conv = re.fullmatch(r"conv(_transpose)?[123]d|convolution", name)
        if not is_conv and name not in _PRODUCTS:
            continue
        given = ir.arguments(node)
        source, *constants = map(given.get, _PRODUCTS.get(name, _PRODUCTS["linear"]))
        weight, bias = map(ir.constant_of, constants)
        input = _stand_in_for(source, node, weight, bias)
        if input is None:
            continue
        if is_conv:
            call = _convolution(name, input, weight, bias, given)
        elif weight.dim() == 2 and given.get("alpha", 1) == given.get("beta", 1) == 1:
            weight = weight if name == "linear" else weight.t()
            call = signatures.LINEAR.normalise(input, weight, bias)
        else:
            continue
        if call and not call.unbatched and not call.extra_padding:
            node.target, node.args, node.kwargs = ir.layer, (source,), {}
            ir.info(node).layer = Layer(call.op, call.params, weight, bias)
    ir.drop_unused(graph)


def _stand_in_for(source: Any, node: Node, weight: Any, bias: Any) -> torch.Tensor | None:
    """A tensor of the input's shape, if megapick covers these operands."""
    input, output = ir.value_of(source), ir.value_of(node)
    if input is None or output is None or not input.spec.numel or not output.spec.numel:
        return None
    if input.dtype != output.dtype or input.dtype not in _FLOATS or not DEVICES[input.location]:
        return None
    for constant in (weight,) if bias is None else (weight, bias):
        value = ir.Value.of(constant)
        if type(constant) is not torch.Tensor or value is None or value[1:] != input[1:]:
            return None
    return torch.empty(input.spec.shape, dtype=input.dtype, device="meta")


def _convolution(
    name: str, input: torch.Tensor, weight: torch.Tensor, bias: Any, given: dict[str, Any]
) -> Call | None:
    if given.get("transposed", "transpose" in name):
        table = signatures.CONV_TRANSPOSE
        order = ["stride", "padding", "output_padding", "groups", "dilation"]
    else:
        table, order = signatures.CONV, ["stride", "padding", "dilation", "groups"]
    arguments = [tuple(a) if isinstance(a, list) else a for a in map(given.get, order)]
    return table[weight.dim() - 2].normalise(input, weight, bias, *arguments)
