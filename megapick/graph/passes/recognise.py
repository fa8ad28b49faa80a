"""Finding the convolutions and products whose weights are constant."""

import re
from typing import Any

import torch
from torch.fx import Graph, Node

from megapick.core.operators import signatures
from megapick.core.operators.convolution import gives_channels_last
from megapick.core.operators.signatures import Call
from megapick.core.problem import HALF_DTYPES, Geometry, MatmulParams
from megapick.graph import ir
from megapick.graph.ir import Layer, Trait, aten
from megapick.graph.ir.weights import Part, Recipe
from megapick.runtime.devices import DEVICES

FLOATS = (torch.float64, torch.float32, *HALF_DTYPES)

# The names of the input, the weight and the bias among each product's arguments.
_PRODUCTS = {
    "linear": ("input", "weight", "bias"),
    "addmm": ("mat1", "mat2", "self"),
    "mm": ("self", "mat2", ""),
    "matmul": ("self", "other", ""),
}


def recognise_layers(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.einsum.default):
        _as_linear(node)
    for node in graph.nodes:
        name, is_conv = ir.operator_name(node), ir.has(node, Trait.CONVOLUTION)
        if (not is_conv and name not in _PRODUCTS) or ir.info(node).follows_from_sizes:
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
            ir.info(node).layer = _layer(node, call, weight, bias)
            if name == "linear":
                ir.known_layer(node).quantized = ir.info(given["weight"]).quantized
    ir.drop_unused(graph)


def _layer(node: Node, call: Call, weight: torch.Tensor, bias: torch.Tensor | None) -> Layer:
    value, device = ir.Value.of(weight), DEVICES[weight.device]
    assert value is not None
    assert device is not None
    assert isinstance(call.params, Geometry | MatmulParams)
    layer = Layer(call.op, call.params, value, Recipe((Part(weight),)), bias)
    if isinstance(call.params, Geometry):
        input = ir.info(node).eager_inputs[0] or ir.known_value(node.args[0])
        details = (call.params, value.dtype, device)
        layer.is_channels_last_in_eager = gives_channels_last(input.spec, value.spec, *details)
    return layer


def _as_linear(node: Node) -> None:
    """Write an `einsum` with one constant operand, and no batch of matrices, as `linear`."""
    equation, operands = node.args[0], list(node.args[1])  # type: ignore[arg-type]
    terms = re.fullmatch(r"([a-z.]+),([a-z.]+)->([a-z.]*)", str(equation).replace(" ", ""), re.I)
    if not terms or sum(map(ir.is_constant, operands)) != 1 or not all(map(ir.value_of, operands)):
        return
    place = ir.is_constant(operands[0])
    source, weight = operands[place], ir.constant_of(operands[not place])
    input, own, theirs = ir.known_value(source), terms[1 + place], terms[2 - place]
    ellipsis = "".join(chr(0x100 + axis) for axis in range(len(input.sizes) - len(own) + 3))
    own, result = own.replace("...", ellipsis), terms[3].replace("...", ellipsis)
    rows, columns = ([a for a in term if a in result] for term in (own, theirs))
    summed = [axis for axis in own if axis not in result]
    axes = dict(zip(own, input.axes, strict=True))
    is_product = sorted(theirs) == sorted(columns + summed) and len(axes) == len(own)
    if not (is_product and summed and columns) or sorted(result) != sorted(rows + columns):
        return
    weight = weight.permute([theirs.index(axis) for axis in columns + summed])
    if list(weight.shape[len(columns) :]) != [axes[axis][0] for axis in summed]:
        return  # a summed axis is broadcast
    widths = weight.shape[: len(columns)]
    with node.graph.inserting_before(node):
        matrix = ir.add_constant(node.graph, weight.reshape(widths.numel(), -1))
    width, depth = ir.known_value(matrix).axes
    outer = [axes[axis] for axis in rows]
    steps: list[Any] = [
        (aten.permute.default, [axes[a] for a in summed], [own.index(a) for a in rows + summed]),
        (aten.flatten.using_ints, [depth], len(rows)),
        (aten.linear.default, [width], matrix),
        (aten.unflatten.int, list(zip(widths, widths, strict=True)), -1, list(widths)),
    ]
    for target, inner, *arguments in steps:
        source = ir.insert(node, target, input.with_axes(outer + inner), source, *arguments)
    node.target, node.kwargs = aten.permute.default, {}
    node.args = (source, [(rows + columns).index(axis) for axis in result])


def _stand_in_for(source: Any, node: Node, weight: Any, bias: Any) -> torch.Tensor | None:
    """A tensor of the input's shape, if megapick covers these operands."""
    input, output = ir.value_of(source), ir.value_of(node)
    if input is None or output is None or not input.spec.numel or not output.spec.numel:
        return None
    if input.dtype != output.dtype or input.dtype not in FLOATS or not DEVICES[input.location]:
        return None
    for constant in (weight,) if bias is None else (weight, bias):
        value = ir.Value.of(constant)
        if type(constant) is not torch.Tensor or value is None or value.kind != input.kind:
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
