"""Weights that the model stores in int8. The other passes see them as floats."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from megapick.core.operators import narrow
from megapick.core.problem import MatmulParams, Precision
from megapick.graph import ir
from megapick.graph.ir.weights import DEQUANTIZE, NarrowWeight, Quantized
from megapick.graph.passes import quantization


def fold(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=DEQUANTIZE):
        if all(map(ir.is_constant, node.all_input_nodes)):
            arguments: list[Any] = list(map(ir.constant_of, node.args))
            with graph.inserting_before(node):
                constant = ir.add_constant(graph, DEQUANTIZE(*arguments))
            ir.info(constant).quantized = _as_narrow(*arguments)
            ir.replace(node, constant)


def _as_narrow(
    values: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype, rounds_input: bool
) -> Quantized | None:
    """None if no kernel takes such a weight, which then runs as floats."""
    precision: Precision = "int8_symmetric" if rounds_input else "int8_stored"
    (filters, depth), (down, across) = values.shape, scales.shape
    is_covered = narrow.covers(precision, MatmulParams(transposed=True), values.shape, dtype)
    has_whole_blocks = across == 1 or depth // across % narrow.BLOCK == 0
    if not (is_covered and has_whole_blocks) or (zeros is not None and zeros.any()):
        return None
    scales = scales.float().repeat_interleave(filters // down, 0)
    count = 0 if rounds_input else math.ceil(depth / narrow.BLOCK)
    if across == 1:
        scale, blocks = scales[:, 0], scales.new_ones(count, filters)
    else:
        scale, blocks = scales.new_ones(filters), scales.t().repeat_interleave(count // across, 0)
    smoothing, means = scales.new_ones(depth), scales.new_zeros(depth)
    return Quantized(precision, NarrowWeight(values, scale, smoothing, blocks, means))


def narrow_layers(graph: Graph) -> dict[Node, ir.Layer]:
    return {
        node: quantization.narrowed(layer, *layer.quantized)
        for node, layer in ir.layers(graph)
        if layer.quantized
    }
