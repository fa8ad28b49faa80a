"""For each of torch's functions, how its arguments become a problem's.

A call that is not plainly valid is not checked here. It goes to torch, which raises its own error.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from megapick.core.device import Family
from megapick.core.operators import convolution, matmul
from megapick.core.problem import Geometry, MatmulParams, Op, Params, TensorSpec

Tensor = torch.Tensor


class Call(NamedTuple):
    op: Op
    params: Params
    extra_padding: tuple[int, ...] = ()  # in the order of `F.pad`
    unbatched: bool = False
    # Beyond the three that the call cache knows. The caller hands them to the choice itself.
    more_operands: tuple[TensorSpec | None, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class OpSignature:
    """Both functions take (first, second, bias, *arguments)."""

    original: Callable[..., Tensor]
    normalise: Callable[..., Call | None]
    family: Family
    # When `second` is a constant weight: unless it is being trained; the same, if it is a Parameter
    # or a view of one; or as a compiled graph has found out.
    constant: Literal["untrained", "parameter", "always", "never"]
    is_primitive: bool = False  # torch calls it from its own operators and backward passes too
    is_bare: bool = False  # neither autocast nor autograd is left to do
    is_routed: bool = False  # the program called torch, not megapick
    defaults: tuple[int, ...] = ()  # of the arguments

    def bound_to(self, arguments: tuple[Any, ...]) -> Callable[..., Tensor]:
        """For valid arguments. Defaults are left out, since torch is slow to parse them."""
        original, given = self.original, list(arguments)
        while given and self.defaults and _is_all(given[-1], self.defaults[len(given) - 1]):
            given.pop()
        return (lambda *operands: original(*operands, *given)) if given else original


def _is_all(value: Any, number: int) -> bool:
    values = value if isinstance(value, tuple | list) else (value,)
    return all(is_whole(one) and one == number for one in values)


def is_whole(value: object) -> bool:
    return type(value) is int or isinstance(value, np.integer)


def are_well_typed(arguments: tuple[Any, ...]) -> bool:
    """``1.0`` and ``True`` find the cache entry of ``1``, yet torch refuses them."""
    for argument in arguments:
        kind = type(argument)
        if kind is int or kind is str:
            continue
        for value in argument if isinstance(argument, tuple | list) else (argument,):
            if type(value) is not int and not isinstance(value, np.integer):
                return False
    return True


def _per_axis(value: Any, rank: int, least: int) -> tuple[int, ...] | None:
    values = value if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, rank) or not all(map(is_whole, values)) or min(values) < least:
        return None
    return tuple(map(int, values)) * (rank // len(values))


def _conv(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
) -> Call | None:
    extra: tuple[int, ...] = ()
    if padding == "valid":
        padding = 0
    elif padding == "same":
        gaps = _per_axis(dilation, rank, 1)
        if gaps is None or weight.dim() != rank + 2 or _per_axis(stride, rank, 1) != (1,) * rank:
            return None
        totals = [gap * (kernel - 1) for gap, kernel in zip(gaps, weight.shape[2:], strict=True)]
        padding = tuple(total // 2 for total in totals)
        if any(total % 2 for total in totals):
            extra = tuple(side for total in reversed(totals) for side in (0, total % 2))
    return _convolution(
        rank, False, input, weight, bias, stride, padding, 0, groups, dilation, extra
    )


def _convolution(
    rank: int,
    transposed: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: Any,
    dilation: Any,
    extra: tuple[int, ...] = (),
) -> Call | None:
    stride, dilation = _per_axis(stride, rank, 1), _per_axis(dilation, rank, 1)
    padding, output_padding = _per_axis(padding, rank, 0), _per_axis(output_padding, rank, 0)
    if None in (stride, padding, dilation, output_padding) or not is_whole(groups) or groups < 1:
        return None
    if weight.dim() != rank + 2 or input.dim() not in (rank + 1, rank + 2):
        return None
    if not input.is_floating_point() or len(weight) % groups:
        return None
    # Some of torch's backends allow more and some refuse it, so that is left to them.
    if any(pad >= step for pad, step in zip(output_padding, stride, strict=True)):
        return None
    geometry = Geometry(stride, padding, dilation, transposed, output_padding, int(groups))
    channels, *sizes = input.shape[-rank - 1 :]
    if extra:
        sizes = [size + pad for size, pad in zip(sizes, reversed(extra[1::2]), strict=True)]
    shape = convolution.output_shape((1, channels, *sizes), weight.shape, geometry)
    if channels != (len(weight) if transposed else weight.shape[1] * groups) or min(shape) < 1:
        return None
    if bias is not None and bias.shape != shape[1:2]:
        return None
    return Call("conv", geometry, extra, unbatched=input.dim() == rank + 1)


def _any_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Call | None:
    """For `torch.convolution`, which takes no unbatched input."""
    if input.dim() != weight.dim() or input.dim() not in (3, 4, 5):
        return None
    arguments = (stride, padding, output_padding if transposed else 0, groups, dilation)
    return _convolution(input.dim() - 2, transposed, input, weight, bias, *arguments)


def _conv_backward(grad: Tensor, input: Tensor, weight: Tensor, *arguments: Any) -> Call | None:
    call = _any_convolution(input, weight, None, *arguments[1:-1])
    if call is None or not isinstance(call.params, Geometry):
        return None
    is_valid = grad.shape == convolution.output_shape(input.shape, weight.shape, call.params)
    return Call("conv_input_grad", call.params) if is_valid else None


def _matmul(rank: int | None, input: Tensor, other: Tensor, bias: Tensor | None) -> Call | None:
    """`mm`, `addmm` and `bmm` give a rank, and do not broadcast."""
    if rank and not (input.dim() == other.dim() == rank and input.shape[:-2] == other.shape[:-2]):
        return None
    shape = matmul.output_shape(input.shape, other.shape)
    if shape is None or (bias is not None and matmul.broadcast(bias.shape, shape) != shape):
        return None
    return Call("matmul", MatmulParams())


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Call | None:
    if weight.dim() != 2 or input.shape[-1:] != weight.shape[1:]:
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    return Call("matmul", MatmulParams(transposed=True))


def _without_bias(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda input, other, bias: function(input, other)


def _addmm(input: Tensor, other: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, input, other)


CONV = {
    rank: OpSignature(original, partial(_conv, rank), "conv", "untrained", defaults=(1, 0, 1, 1))
    for rank, original in enumerate((F.conv1d, F.conv2d, F.conv3d), start=1)
}
CONV_TRANSPOSE = {
    rank: OpSignature(
        original, partial(_convolution, rank, True), "conv", "untrained", defaults=(1, 0, 0, 1, 1)
    )
    for rank, original in enumerate(
        (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), start=1
    )
}
LINEAR = OpSignature(F.linear, _linear, "matmul", "untrained")
MATMUL = OpSignature(_without_bias(torch.matmul), partial(_matmul, None), "matmul", "parameter")
MM = OpSignature(_without_bias(torch.mm), partial(_matmul, 2), "matmul", "parameter")
BMM = OpSignature(_without_bias(torch.bmm), partial(_matmul, 3), "matmul", "parameter")
ADDMM = OpSignature(_addmm, partial(_matmul, 2), "matmul", "parameter")
CONVOLUTION = OpSignature(torch.convolution, _any_convolution, "conv", "parameter", True, True)
# Its operands are (grad_output, input, weight), and it returns three gradients.
CONV_BACKWARD = OpSignature(
    torch.ops.aten.convolution_backward.default, _conv_backward, "conv", "never", True, True
)


@cache
def varied(signature: OpSignature, **changes: Any) -> OpSignature:
    """The same object for the same changes, since the call cache compares by identity."""
    return replace(signature, **changes)


def of_layer(signature: OpSignature) -> OpSignature:
    """For a weight that is most likely computed anew on each call, unless it is a Parameter."""
    return varied(signature, constant="parameter")
