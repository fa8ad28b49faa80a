"""The operators of torch's that routing meets, and how each one's arguments become a product's."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from megapick.algorithms.cpu.libraries import has_quick_int_mm
from megapick.core import state
from megapick.core.operators import matmul, signatures
from megapick.core.operators.signatures import OpSignature
from megapick.dispatch import attention, batch_norm, einsum, rewritten
from megapick.runtime import torch_internals
from megapick.runtime.devices import DEVICES

Tensor = torch.Tensor
aten = torch.ops.aten

_TINY_MATRIX, _USES_OF_A_COPY = 1024, 256  # torch's call for each tiny one costs more than a copy

Bound = tuple[Any, Any, Any, tuple[Any, ...]]  # first, second, bias, and the other arguments


class Operator(NamedTuple):
    overload: Any
    signature: OpSignature
    bind: Callable[..., Bound | str]  # from the operator's arguments; text says why not
    finish: Callable[..., Tensor] | None = None  # takes the product, and the operator's arguments
    needs_bare: bool = False  # there is neither a gradient nor a cast of megapick's for it
    # Whether the product and `finish` beat torch's operator, though the product is torch's own.
    beats_torch: Callable[..., bool] | None = None
    with_factors: "Operator | None" = None  # for a call with alpha or beta


def _conv(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Bound:
    return input, weight, bias, (stride, padding, dilation, groups)


def _conv_transpose(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Bound:
    return input, weight, bias, (stride, padding, output_padding, groups, dilation)


def _convolution(input: Any, weight: Any, bias: Any, *geometry: Any) -> Bound:
    return input, weight, bias, geometry


def _traced_convolution(input: Any, weight: Any, bias: Any, *arguments: Any) -> Bound | str:
    *geometry, _, deterministic, _, allows_tf32 = arguments
    if input.is_cuda and (deterministic or not allows_tf32) and (gpu := DEVICES[input.device]):
        flags = gpu.flags("conv", input.dtype)
        if (deterministic and not flags.deterministic) or (
            not allows_tf32 and flags.precision == "tf32"
        ):
            return "it was traced under stricter flags of cuDNN's"
    return input, weight, bias, tuple(geometry)


def _conv_backward(grad: Any, input: Any, weight: Any, *arguments: Any) -> Bound:
    return grad, input, weight, arguments


def _product(input: Any, other: Any, bias: Any = None, *, out: Any = None) -> Bound | str:
    if out is not None:
        shape = (*input.shape[:-1], *other.shape[-1:])
        if type(out) is not Tensor or not torch_internals.is_dense(out):
            return "out is not a plain tensor"
        if (out.shape, out.dtype, out.device) != (shape, input.dtype, input.device):
            return "out has to be resized, or does not fit"
    return input, other, bias, ()


def _int_mm(input: Any, other: Any) -> Bound | str:
    is_valid = input.dtype == other.dtype == torch.int8 and input.is_cpu and other.is_cpu
    if not is_valid or has_quick_int_mm():
        return "torch's own kernel is oneDNN's or cuBLAS's"
    return input.int(), other.int(), None, ()


def _addmm(
    bias: Any, input: Any, other: Any, *, beta: Any = 1, alpha: Any = 1, out: Any = None, **_: Any
) -> Bound | str:
    if beta != 1 or alpha != 1:
        return "alpha or beta is given"
    return _product(input, other, bias, out=out)


def _addmm_activation(bias: Any, input: Any, other: Any, **options: Any) -> Bound | str:
    if _is_on_gpu(input) and not state.current.settings.batch_invariant:
        return "on a GPU torch fuses its activation, which would take a pass of its own"
    return _addmm(bias, input, other, **options)


def _scaled(total: Any, left: Any, right: Any, **factors: Any) -> Bound | str:
    """For ``beta * total + alpha * left @ right``, whose sum then takes a pass of its own."""
    if torch_internals.why_not_plain(total, left, right) or not total.is_floating_point():
        return "an operand is not a plain tensor of floats"
    if _is_on_gpu(total) and not state.current.settings.batch_invariant:
        return "on a GPU torch fuses the sum"
    if torch_internals.saved_tensors_hooks() or torch_internals.is_any_autocast_enabled():
        return "autocast or a checkpoint expects torch's own operator"
    shape = (*left.shape[:-1], *right.shape[-1:])
    if total.dtype != left.dtype or matmul.broadcast(total.shape, shape) != shape:
        return "what it adds to does not fit"
    if factors.get("alpha") == 0 or not all(type(x) in (int, float) for x in factors.values()):
        return "alpha is zero, or a factor is not a real number"
    if factors.get("beta") == 0 and total.requires_grad:
        return "what it ignores still gets a gradient"
    # In half precision the product would be rounded by itself, and might overflow or cancel.
    if total.itemsize < 4:
        return "its sum would be rounded twice"
    return left, right, None, ()


def _scaled_in_place(total: Any, left: Any, right: Any, **factors: Any) -> Bound | str:
    if total.shape != (*left.shape[:-1], *right.shape[-1:]) or total.requires_grad:
        return "what it adds to does not fit, or records a gradient"
    return _scaled(total, left, right, **factors)


def _sum(product: Tensor, total: Tensor, *_: Any, beta: float = 1, alpha: float = 1) -> Tensor:
    product = product if alpha == 1 else product.mul_(alpha)
    return product.add_(total, alpha=beta) if beta else product  # a NaN times zero is dropped


def _sum_in_place(
    product: Tensor, total: Tensor, *_: Any, beta: float = 1, alpha: float = 1
) -> Tensor:
    if not beta:
        return total.copy_(_sum(product, total, beta=0, alpha=alpha))
    return (total if beta == 1 else total.mul_(beta)).add_(product, alpha=alpha)


def _has_gaps(total: Tensor, *_: Any, **__: Any) -> bool:
    """torch then calls BLAS for each matrix of the batch."""
    return total.is_cpu and not total.is_contiguous() and total.dim() == 3 and len(total) > 1


def _is_dear_to_join(matrices: Tensor, uses: int) -> bool:
    """Whether putting them one under the other takes a copy that is too little used."""
    is_view = matrices.stride(0) == matrices.stride(1) * matrices.shape[1]
    is_tiny = matrices.shape[1] * matrices.shape[2] <= _TINY_MATRIX
    return not (is_view or is_tiny or uses >= _USES_OF_A_COPY)


def _summed_batch(bind: Callable[..., Bound | str]) -> Callable[..., Bound | str]:
    """`addbmm` is one product, whose depth runs through the batch."""

    def bind_as_one(total: Any, left: Any, right: Any, **factors: Any) -> Bound | str:
        if torch_internals.why_not_plain(total, left, right) or not left.dim() == right.dim() == 3:
            return "an operand is not a plain batch of matrices"
        if left.shape[::2] != right.shape[:2]:
            return "the batches do not fit"
        (rows, _), (_, columns) = left.shape[1:], right.shape[1:]
        if _is_dear_to_join(left.mT, columns) or _is_dear_to_join(right, rows):
            return "joining the batch would take longer than the product"
        return bind(total, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)

    return bind_as_one


def _mv(matrix: Any, vector: Any) -> Bound | str:
    if torch_internals.is_any_autocast_enabled():
        return "autocast would cast it as a linear layer"
    return (vector, matrix, None, ()) if vector.dim() == 1 else "it takes a vector"


def _addmv(bind: Callable[..., Bound | str]) -> Callable[..., Bound | str]:
    def bind_as_linear(total: Any, matrix: Any, vector: Any, **factors: Any) -> Bound | str:
        if (matrix.dim(), vector.dim()) != (2, 1) or torch_internals.why_not_plain(matrix):
            return "it takes a matrix and a vector"
        bound = bind(total, vector, matrix.t(), **factors)
        return bound if isinstance(bound, str) else _mv(matrix, vector)

    return bind_as_linear


def _is_on_gpu(tensor: Tensor) -> bool:
    device = DEVICES[tensor.device]
    return device is not None and device.kind == "cuda"


def _into(result: Tensor, *_: Any, out: Tensor, **__: Any) -> Tensor:
    return out.copy_(result)


def _activated(result: Tensor, *_: Any, use_gelu: bool = False, **__: Any) -> Tensor:
    if not use_gelu:
        return result.relu_()
    # As torch does, since cuBLASLt has only the one form.
    return aten.gelu_(result, approximate="tanh" if _is_on_gpu(result) else "none")


_SCALED_ADDMM = Operator(aten.addmm.default, signatures.MM, _scaled, _sum)
COMPOSITE = [
    *(
        Operator(overload, signatures.CONV[rank], _conv)
        for rank, packet in enumerate((aten.conv1d, aten.conv2d, aten.conv3d), start=1)
        for overload in (packet.default, packet.padding)
    ),
    Operator(aten.conv_transpose1d.default, signatures.CONV_TRANSPOSE[1], _conv_transpose),
    Operator(aten.conv_transpose2d.input, signatures.CONV_TRANSPOSE[2], _conv_transpose),
    Operator(aten.conv_transpose3d.input, signatures.CONV_TRANSPOSE[3], _conv_transpose),
    Operator(aten.linear.default, signatures.LINEAR, _product),
    Operator(aten.matmul.default, signatures.MATMUL, _product),
]
PRIMITIVE = [
    Operator(aten.convolution.default, signatures.CONVOLUTION, _convolution),
    Operator(torch_internals.CONVOLUTION, signatures.CONVOLUTION, _traced_convolution),
    Operator(aten.convolution_backward.default, signatures.CONV_BACKWARD, _conv_backward),
    Operator(aten.mm.default, signatures.MM, _product),
    Operator(torch_internals.INT_MM, signatures.MM, _int_mm),
    Operator(aten.bmm.default, signatures.BMM, _product),
    Operator(aten.addmm.default, signatures.ADDMM, _addmm, with_factors=_SCALED_ADDMM),
    Operator(aten.addmm_.default, signatures.MM, _scaled_in_place, _sum_in_place, needs_bare=True),
    Operator(aten.baddbmm.default, signatures.BMM, _scaled, _sum),
    Operator(
        aten.baddbmm_.default,
        signatures.BMM,
        _scaled_in_place,
        _sum_in_place,
        needs_bare=True,
        beats_torch=_has_gaps,
    ),
    Operator(aten.addbmm.default, signatures.MM, _summed_batch(_scaled), _sum),
    Operator(
        aten.addbmm_.default,
        signatures.MM,
        _summed_batch(_scaled_in_place),
        _sum_in_place,
        needs_bare=True,
    ),
    Operator(aten.mv.default, signatures.LINEAR, _mv),
    Operator(aten.addmv.default, signatures.LINEAR, _addmv(_scaled), _sum),
    Operator(
        aten.addmv_.default,
        signatures.LINEAR,
        _addmv(_scaled_in_place),
        _sum_in_place,
        needs_bare=True,
    ),
    Operator(aten.mm.out, signatures.MM, _product, _into, needs_bare=True),
    Operator(aten.bmm.out, signatures.BMM, _product, _into, needs_bare=True),
    Operator(aten.addmm.out, signatures.ADDMM, _addmm, _into, needs_bare=True),
    Operator(
        torch_internals.ADDMM_ACTIVATION,
        signatures.ADDMM,
        _addmm_activation,
        _activated,
        needs_bare=True,
    ),
]


def _einsum(equation: str, operands: list[Tensor], **_: Any) -> Tensor | None:
    plan = einsum.plan_for(equation, operands)
    return plan.run(operands) if plan else None


class Front(NamedTuple):
    """An operator that is more than one product, and so has a function of its own."""

    overload: Any
    answer: Callable[..., Any]  # gives None where torch is to answer
    is_brief: Callable[..., bool] | None = None  # then its parts are not worth routing either


COMPOSITE_FRONTS = [
    Front(aten.einsum.default, _einsum),
    Front(aten.batch_norm.default, batch_norm.normalise),
    Front(
        aten.scaled_dot_product_attention.default,
        partial(attention.attend, True),
        attention.is_brief,
    ),
    Front(aten.bilinear.default, rewritten.bilinear),
    Front(aten.lstm.data, rewritten.packed_lstm),
]
PRIMITIVE_FRONTS = [Front(torch_internals.FUSED_ATTENTION, rewritten.masked_self_attention)]
