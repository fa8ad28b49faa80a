"""torch's convolutions, matrix products and attention, with their arguments and results."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from megapick.core import state
from megapick.core.operators import signatures
from megapick.dispatch import arrays, attention
from megapick.dispatch import custom_ops as custom_ops  # defines the operators that `trace` records
from megapick.dispatch.proxy import dispatch
from megapick.dispatch.routing import routing
from megapick.runtime.observation import left_to_torch

Tensor = torch.Tensor
Sizes = int | Sequence[int]

_CONV1D, _CONV2D, _CONV3D = signatures.CONV.values()
_TRANSPOSE1D, _TRANSPOSE2D, _TRANSPOSE3D = signatures.CONV_TRANSPOSE.values()


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d`, by the algorithm that the strategy chooses.

    It has torch's arguments, results, gradients and errors, and also takes NumPy or CuPy arrays.
    Unless `weight` is being trained it counts as constant, and may be kept in a packed form.
    """
    return dispatch(_CONV1D, input, weight, bias, (stride, padding, dilation, groups))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`, by the algorithm that the strategy chooses.

    It has torch's arguments, results, gradients and errors, and also takes NumPy or CuPy arrays.
    Unless `weight` is being trained it counts as constant, and may be kept in a packed form.
    """
    return dispatch(_CONV2D, input, weight, bias, (stride, padding, dilation, groups))


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv3d`, by the algorithm that the strategy chooses.

    It has torch's arguments, results, gradients and errors, and also takes NumPy or CuPy arrays.
    Unless `weight` is being trained it counts as constant, and may be kept in a packed form.
    """
    return dispatch(_CONV3D, input, weight, bias, (stride, padding, dilation, groups))


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose1d`, by the algorithm that the strategy chooses.

    It has torch's arguments, results, gradients and errors, and also takes NumPy or CuPy arrays.
    Unless `weight` is being trained it counts as constant, and may be kept in a packed form.
    """
    arguments = (stride, padding, output_padding, groups, dilation)
    return dispatch(_TRANSPOSE1D, input, weight, bias, arguments)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`, by the algorithm that the strategy chooses.

    It has torch's arguments, results, gradients and errors, and also takes NumPy or CuPy arrays.
    Unless `weight` is being trained it counts as constant, and may be kept in a packed form.
    """
    arguments = (stride, padding, output_padding, groups, dilation)
    return dispatch(_TRANSPOSE2D, input, weight, bias, arguments)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose3d`, by the algorithm that the strategy chooses.

    It has torch's arguments, results, gradients and errors, and also takes NumPy or CuPy arrays.
    Unless `weight` is being trained it counts as constant, and may be kept in a packed form.
    """
    arguments = (stride, padding, output_padding, groups, dilation)
    return dispatch(_TRANSPOSE3D, input, weight, bias, arguments)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, by the algorithm that the strategy chooses.

    It has torch's arguments, results, gradients and errors, and also takes NumPy or CuPy arrays.
    Unless `weight` is being trained it counts as constant, and may be kept in a packed form.
    """
    return dispatch(signatures.LINEAR, input, weight, bias)


def matmul(
    input: Tensor,
    other: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.matmul`, by the algorithm that the strategy chooses.

    It has torch's arguments, results, gradients and errors, and also takes NumPy or CuPy arrays.
    `other` counts as a constant weight only if it is a Parameter that is not being trained.
    The two flags swap an operand's last two dimensions, and leave a vector as it is.
    """
    if transpose_a and input.ndim > 1:
        input = input.swapaxes(-1, -2)
    if transpose_b and other.ndim > 1:
        other = other.swapaxes(-1, -2)
    if out is not None:
        return torch.matmul(input, other, out=out)
    return dispatch(signatures.MATMUL, input, other, None)


def mm(input: Tensor, mat2: Tensor, *args: Any, **options: Any) -> Tensor:
    """`torch.mm`, by the algorithm that the strategy chooses.

    It has torch's arguments, results, gradients and errors, and also takes NumPy or CuPy arrays.
    `mat2` counts as a constant weight only if it is a Parameter that is not being trained.
    With `out` or `out_dtype`, torch answers.
    """
    if args or options:
        return torch.mm(input, mat2, *args, **options)
    return dispatch(signatures.MM, input, mat2, None)


def bmm(input: Tensor, mat2: Tensor, *args: Any, **options: Any) -> Tensor:
    """`torch.bmm`, by the algorithm that the strategy chooses.

    It has torch's arguments, results, gradients and errors, and also takes NumPy or CuPy arrays.
    `mat2` counts as a constant weight only if it is a Parameter that is not being trained.
    With `out` or `out_dtype`, torch answers.
    """
    if args or options:
        return torch.bmm(input, mat2, *args, **options)
    return dispatch(signatures.BMM, input, mat2, None)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *args: Any, **options: Any) -> Tensor:
    """`torch.addmm`, by the algorithm that the strategy chooses.

    It has torch's arguments, results, gradients and errors, and also takes NumPy or CuPy arrays.
    `mat2` counts as a constant weight only if it is a Parameter that is not being trained.
    With `beta`, `alpha`, `out` or `out_dtype`, torch answers.
    """
    if args or options or input is None:
        return torch.addmm(input, mat1, mat2, *args, **options)
    return dispatch(signatures.ADDMM, mat1, mat2, input)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's `scaled_dot_product_attention`, by the algorithm that the strategy chooses.

    It has torch's arguments, results, gradients and errors, and also takes NumPy or CuPy arrays.
    torch answers a call that records a gradient, has dropout, or is very brief.
    """
    operands = (query, key, value, attn_mask)
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    if not torch.compiler.is_dynamo_compiling():
        if not isinstance(query, Tensor) and (library := arrays.library_of(operands)):
            is_bool = getattr(attn_mask, "dtype", None) == "bool"  # and must stay so
            with arrays.as_tensors(library, operands[:3] if is_bool else operands) as tensors:
                mask = arrays.as_tensor(attn_mask) if is_bool else tensors[3]
                given = (tensors[0], tensors[1], tensors[2], mask, dropout_p, is_causal)
                return arrays.from_tensor(library, scaled_dot_product_attention(*given, **options))
        result = attention.attend(False, *operands, dropout_p, is_causal, **options)
        if result is not None:
            return result
        if state.process.observers:
            args = (*operands, dropout_p, is_causal)
            return left_to_torch("attention", F.scaled_dot_product_attention, *args, **options)
    return F.scaled_dot_product_attention(*operands, dropout_p, is_causal, **options)


def einsum(*args: Any) -> Any:
    """`torch.einsum`, with its products by the chosen algorithms.

    Where torch would copy a large operand to bring its axes in order, it is read where it lies.
    The gradients are torch's, unless the backward pass is routed.

    >>> mp.einsum("jk,ijkl->il", density, integrals)
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.einsum(*args)
    if args and isinstance(args[0], str):
        is_listed = len(args) == 2 and isinstance(args[1], list | tuple)
        places, args = slice(1, None), (args[0], *args[1]) if is_listed else args
    else:
        places = slice(0, -1, 2)  # each operand is followed by a list of its axes
    if args[places] and (library := arrays.library_of(args[places])):
        with arrays.as_tensors(library, args[places]) as tensors:
            given = list(args)
            given[places] = tensors
            # torch widens a sum of small integers, and NumPy does not.
            return arrays.from_tensor(library, einsum(*given).to(tensors[0].dtype))
    with routing():
        return torch.einsum(*args)
