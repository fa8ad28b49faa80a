"""What each layer sees on the calibration, and how much its rounding would harm the outputs.

Rounding errors are small and independent. So a layer's harm is the sum of their squares, each
weighed by the squared gradient of a random projection of the outputs. One backward pass gives that
for all layers, where trying them one by one would take a forward pass each.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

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
from megapick.graph.ir.weights import NarrowWeight
from megapick.graph.passes.quantization import sums_of_means
from megapick.runtime import layouts
from megapick.runtime.devices import DEVICES

# From a layer's node, input and weight to its sums.
Visitor = Callable[[Node, Tensor, Tensor], Tensor]
Harms = dict[tuple[Node, Precision], float]

# So that layers which no gradient reaches, as behind an argmax, are still ranked.
_WEIGHT_OF_LOCAL_ERROR = 1e-4


def _run(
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


def _sums(node: Node, input: Tensor, weight: Tensor) -> Tensor:
    params = ir.known_layer(node).params
    if isinstance(params, Geometry):
        return torch.convolution(input, weight, None, *params)
    return F.linear(input, weight)


def _by_filter(layer: ir.Layer, vector: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (len(layer.weight.sizes) - 2))


def _finished(layer: ir.Layer, sums: Tensor, *residual: Tensor) -> Tensor:
    scale, shift = (_by_filter(layer, row) for row in layer.scale_and_shift().to(sums.dtype))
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


class Channels(NamedTuple):
    """Sums over the pixels of a layer's input, without the values that are not finite."""

    fourth_powers: Tensor  # of each value's share of its pixel's largest
    sums: Tensor
    squares: Tensor
    pixels: int

    def and_(self, other: "Channels") -> "Channels":
        return Channels(*map(operator.add, self, other))

    @property
    def sizes(self) -> Tensor:
        """Between the RMS and the largest, which would follow a single pixel."""
        return (self.fourth_powers / self.pixels) ** 0.25

    @property
    def means(self) -> Tensor:
        """Shrunk by their uncertainty, since one huge token can make up all of such a mean."""
        means = self.sums / self.pixels
        uncertainty = self.squares / self.pixels**2
        return (means * (1 - uncertainty / means.square()).clamp(min=0)).nan_to_num(0, 0, 0)


def channels(
    graph: Graph, symbols: Symbols, samples: Sequence[Sequence[Any]]
) -> dict[Node, Channels]:
    found: dict[Node, Channels] = {}

    def note(node: Node, input: Tensor, weight: Tensor) -> Tensor:
        if input.numel():
            pixels = _by_pixels(node, input).nan_to_num(0, 0, 0)
            shares = (pixels / pixels.abs().amax(1, keepdim=True)).nan_to_num_(0)
            sums = shares.square_().square_().sum(0), pixels.sum(0), pixels.square_().sum(0)
            own = Channels(*sums, len(pixels))
            found[node] = found[node].and_(own) if node in found else own
        return _sums(node, input, weight)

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
            found[node, precision] += _weighed(errors_of(tensor, precision, weight), by)

    def watch(node: Node, input: Tensor, weight: Tensor) -> Tensor:
        if not (options.get(node) and input.numel()):
            return _sums(node, input, weight)
        weigh(node, _by_pixels(node, input), _errors_of_input, None)
        input = _with_hook(input, partial(of_input, node))
        weight = (weight.clone() if weight.is_inference() else weight.detach()).requires_grad_()
        weight.register_post_accumulate_grad_hook(partial(of_weight, node))
        # The layer's shift makes up for what the weight's errors do to the mean.
        drift = sums_of_means(weight.float(), next(iter(options[node].values())).means)
        drift = _by_filter(ir.known_layer(node), (drift - drift.detach()).to(input.dtype))
        return _sums(node, input, weight) - drift

    def watch_operand(node: Node, operand: Tensor) -> Tensor:
        def of_operand(values: Tensor, gradient: Tensor) -> None:
            found[node, "bfloat16"] += _weighed(values.bfloat16() - values, gradient)

        return _with_hook(operand, of_operand)

    def of_input(node: Node, input: Tensor, gradient: Tensor) -> None:
        weigh(node, _by_pixels(node, input), _errors_of_input, _by_pixels(node, gradient))

    def of_weight(node: Node, weight: Tensor) -> None:
        weigh(node, weight.detach(), _errors_of_weight, weight.grad)
        weight.grad = None  # or all of them would be held at once

    generator = torch.Generator().manual_seed(0)
    for inputs in samples:
        with suppress(RuntimeError), torch.enable_grad():  # an operator may have no gradient
            outputs = _run(graph, symbols, inputs, watch, watch_operand)
            outputs = [x for x in outputs if getattr(x, "requires_grad", False) and x.numel()]
            torch.autograd.backward(outputs, [_projection(x, generator) for x in outputs])
    return found


def _with_hook(tensor: Tensor, hook: Callable[[Tensor, Tensor], None]) -> Tensor:
    """The same values for one use. The hook gets them, and that use's gradient."""
    own = tensor.view_as(tensor) if tensor.requires_grad else tensor.clone().requires_grad_()
    own.register_hook(partial(hook, own.detach()))
    return own


def _weighed(errors: Tensor, gradient: Tensor) -> float:
    return float(errors.float().mul_(gradient).nan_to_num_(0, 0, 0).square_().sum())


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
