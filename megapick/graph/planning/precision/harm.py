"""How much each layer's rounding would harm the outputs.

Rounding errors are small and independent. So a layer's harm is the sum of their squares, each
weighed by the squared gradient of a random projection of the outputs. One backward pass gives that
for all layers, where trying them one by one would take a forward pass each.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from megapick.core.operators.narrow import by_channel
from megapick.core.problem import Precision
from megapick.errors import suppress
from megapick.graph.ir.symbols import Symbols
from megapick.graph.ir.weights import NarrowWeight
from megapick.graph.passes.quantization import sums_of_means
from megapick.graph.planning.precision.errors import SHORTEST_CENTRED
from megapick.graph.planning.precision.interpreter import by_pixels, run, sums_of

HarmByNode = dict[tuple[Node, Precision], float]

# So that layers which no gradient reaches, as behind an argmax, are still ranked.
_WEIGHT_OF_LOCAL_ERROR = 1e-4


def harms(
    graph: Graph,
    symbols: Symbols,
    samples: Sequence[Sequence[Any]],
    options: Mapping[Node, Mapping[Precision, NarrowWeight]],
) -> HarmByNode:
    """In proportion to the squared error that each option would add to the outputs."""
    found: HarmByNode = defaultdict(float)

    def weigh(
        node: Node, tensor: Tensor, errors_of: Callable[..., Tensor], gradient: Tensor | None
    ) -> None:
        """Without a gradient, by the error's size beside the tensor's."""
        by = _WEIGHT_OF_LOCAL_ERROR**0.5 / tensor.norm() if gradient is None else gradient
        for precision, weight in options[node].items():
            found[node, precision] += _weighed(errors_of(tensor, precision, weight), by)

    def watch(node: Node, input: Tensor, weight: Tensor) -> Tensor:
        if not (options.get(node) and input.numel()):
            return sums_of(node, input, weight)
        weigh(node, by_pixels(node, input), _errors_of_input, None)
        input = _with_hook(input, partial(of_input, node))
        weight = (weight.clone() if weight.is_inference() else weight.detach()).requires_grad_()
        weight.register_post_accumulate_grad_hook(partial(of_weight, node))
        # A weight is rounded so that its errors cancel on the mean.
        drift = sums_of_means(weight.float(), next(iter(options[node].values())).means)
        drift = by_channel((drift - drift.detach()).to(input.dtype), weight.dim())
        return sums_of(node, input, weight) - drift

    def watch_operand(node: Node, operand: Tensor) -> Tensor:
        def of_operand(values: Tensor, gradient: Tensor) -> None:
            found[node, "bfloat16"] += _weighed(values.bfloat16() - values, gradient)

        return _with_hook(operand, of_operand)

    def of_input(node: Node, input: Tensor, gradient: Tensor) -> None:
        weigh(node, by_pixels(node, input), _errors_of_input, by_pixels(node, gradient))

    def of_weight(node: Node, weight: Tensor) -> None:
        weigh(node, weight.detach(), _errors_of_weight, weight.grad)
        weight.grad = None  # or all of them would be held at once

    generator = torch.Generator().manual_seed(0)
    for inputs in samples:
        with suppress(RuntimeError), torch.enable_grad():  # an operator may have no gradient
            outputs = run(graph, symbols, inputs, watch, watch_operand)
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
    """As in `Errors`, a shift of a row counts by the row's size, and the rest by its spread."""
    values = output.detach().nan_to_num(0, 0, 0)
    noise = torch.randn(output.shape, generator=generator, dtype=output.dtype)
    if not output.dim() or output.shape[-1] < SHORTEST_CENTRED or output.is_complex():
        return noise / _size(values)
    shift, spread = noise.mean(-1, True), values - values.median(-1, True).values
    return shift / _size(values) + (noise - shift) / _size(spread)


def _size(values: Tensor) -> float:
    """About their norm, but for a mask's huge numbers."""
    sizes = values.abs().float()
    return float(sizes.median() or sizes.mean() or 1) * values.numel() ** 0.5


def _errors_of_weight(weight: Tensor, precision: Precision, rounded: NarrowWeight) -> Tensor:
    return rounded.dequantized() - weight


def _errors_of_input(pixels: Tensor, precision: Precision, rounded: NarrowWeight) -> Tensor:
    if precision != "int8":
        return pixels.bfloat16().float() - pixels
    smoothed = pixels * rounded.smoothing
    step = (smoothed.amax(1, True).clamp(min=0) - smoothed.amin(1, True).clamp(max=0)) / 255
    return ((smoothed / step).round() * step - smoothed) / rounded.smoothing
