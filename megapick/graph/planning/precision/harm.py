"""What each layer sees on the calibration, and how much its rounding would harm the outputs.

Rounding errors are small and independent. So a layer's harm is the sum of their squares, each
weighed by the squared gradient of a random projection of the outputs. One backward pass gives that
for all layers, where trying them one by one would take a forward pass each.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from megapick.core import operators
from megapick.core.operators import epilogue
from megapick.core.problem import Geometry, Precision
from megapick.errors import suppress
from megapick.graph import ir
from megapick.graph.ir.symbols import Symbols
from megapick.graph.passes.quantization import NarrowWeight
from megapick.runtime import layouts
from megapick.runtime.devices import DEVICES

# It is given a layer's node, input and weight, and returns the two to multiply.
Visitor = Callable[[Node, Tensor, Tensor], tuple[Tensor, Tensor]]
Harms = dict[tuple[Node, Precision], float]

# So that layers which no gradient reaches, as behind an argmax, are still ranked.
_WEIGHT_OF_LOCAL_ERROR = 1e-4


def _run(graph: Graph, symbols: Symbols, inputs: Sequence[Any], visit: Visitor) -> list[Any]:
    """By torch's operators, which autograd can follow."""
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
            input, weight = visit(node, args[0], info.layer.recipe.make())
            values[node] = _run_layer(info.layer, input, weight, *args[1:])
        elif info.attention:
            values[node] = _run_attention(info.attention, args)
        elif node.op != "placeholder":
            values[node] = target(*args, **kwargs)
        for source in node.all_input_nodes:
            if max(source.users) is node:
                del values[source]
    return list(args[0])


def _run_layer(layer: ir.Layer, input: Tensor, weight: Tensor, *residual: Tensor) -> Tensor:
    if isinstance(layer.params, Geometry):
        sums = torch.convolution(input, weight, None, *layer.params)
    else:
        sums = F.linear(input, weight)
    scale, shift = layer.scale_and_shift().to(sums.dtype).view(2, -1, *[1] * (weight.dim() - 2))
    output = sum(residual, torch.addcmul(shift, sums, scale))
    return epilogue.ACTIVATIONS[layer.activation](output) if layer.activation else output


def _run_attention(params: Any, operands: Sequence[Any]) -> Tensor:
    device = DEVICES[operands[0].device]
    assert device is not None
    specs = [None if one is None else layouts.spec_of(one, device) for one in operands]
    problem = operators.make_problem("attention", params, specs, operands[0].dtype, device)
    return operators.torch_runner(problem)(*operands)


def _by_pixels(node: Node, input: Tensor) -> Tensor:
    """A row for each pixel or token."""
    input = input.detach().movedim(ir.known_layer(node).channel_axis, -1)
    return input.reshape(-1, input.shape[-1]).float()


def peaks(graph: Graph, symbols: Symbols, samples: Sequence[Sequence[Any]]) -> dict[Node, Tensor]:
    """The largest finite magnitude in each channel of each layer's input."""
    found: dict[Node, Tensor] = {}

    def note(node: Node, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if input.numel():
            own = _by_pixels(node, input).abs().nan_to_num_(0, 0).amax(0)
            found[node] = torch.maximum(found.get(node, own), own)
        return input, weight

    for inputs in samples:
        _run(graph, symbols, inputs, note)
    return found


def harms(
    graph: Graph,
    symbols: Symbols,
    samples: Sequence[Sequence[Any]],
    options: Mapping[Node, Mapping[Precision, NarrowWeight]],
) -> Harms:
    """In proportion to the squared error that each option would add to the outputs."""
    found: Harms = defaultdict(float)

    def weigh(
        node: Node, tensor: Tensor, errors_of: Callable[..., Tensor], gradient: Tensor | None
    ) -> None:
        """Without a gradient, by the error's size beside the tensor's."""
        by = _WEIGHT_OF_LOCAL_ERROR**0.5 / tensor.norm() if gradient is None else gradient
        for precision, weight in options[node].items():
            weighed = errors_of(tensor, precision, weight).mul_(by).nan_to_num_(0, 0, 0)
            found[node, precision] += float(weighed.square_().sum())

    def watch(node: Node, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if node not in options or not input.numel():
            return input, weight
        weigh(node, _by_pixels(node, input), _errors_of_input, None)
        input = input.view_as(input) if input.requires_grad else input.clone().requires_grad_()
        input.register_hook(partial(of_input, node, input.detach()))
        weight = (weight.clone() if weight.is_inference() else weight.detach()).requires_grad_()
        weight.register_post_accumulate_grad_hook(partial(of_weight, node))
        return input, weight

    def of_input(node: Node, input: Tensor, gradient: Tensor) -> None:
        weigh(node, _by_pixels(node, input), _errors_of_input, _by_pixels(node, gradient))

    def of_weight(node: Node, weight: Tensor) -> None:
        weigh(node, weight.detach(), _errors_of_weight, weight.grad)
        weight.grad = None  # or all of them would be held at once

    generator = torch.Generator().manual_seed(0)
    for inputs in samples:
        with suppress(RuntimeError), torch.enable_grad():  # an operator may have no gradient
            outputs = _run(graph, symbols, inputs, watch)
            outputs = [x for x in outputs if getattr(x, "requires_grad", False) and x.numel()]
            torch.autograd.backward(outputs, [_projection(x, generator) for x in outputs])
    return found


def _projection(output: Tensor, generator: torch.Generator) -> Tensor:
    values = output.detach().nan_to_num(0, 0, 0).abs().float()
    size = float(values.median() or values.mean() or 1) * output.numel() ** 0.5
    return torch.randn(output.shape, generator=generator, dtype=output.dtype) / size


def _errors_of_weight(weight: Tensor, precision: Precision, narrow: NarrowWeight) -> Tensor:
    return narrow.dequantized() - weight


def _errors_of_input(pixels: Tensor, precision: Precision, narrow: NarrowWeight) -> Tensor:
    if precision != "int8":
        return pixels.bfloat16().float() - pixels
    smoothed = pixels * narrow.smoothing
    step = (smoothed.amax(1, True).clamp(min=0) - smoothed.amin(1, True).clamp(max=0)) / 255
    return ((smoothed / step).round() * step - smoothed) / narrow.smoothing
