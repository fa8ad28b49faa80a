"""The tensors and the geometry in a line of a workload."""

import math
import re
from typing import Any

import torch

from megapick.core.operators import (
    attention,
    attention_gradient,
    batch_norm,
    convolution,
    matmul,
    signatures,
)
from megapick.core.operators.convolution import padded_shape
from megapick.core.problem import (
    FULL_ALIGNMENT,
    LARGEST_TENSOR_BYTES,
    AttentionParams,
    Geometry,
    NormParams,
    Op,
    TensorSpec,
)
from megapick.store.fields import FieldError, only, part, typed, whole

MOST_AXES = 16
ATTENTION_OPERANDS = ("query", "key", "value", "mask")


def _numbers(value: Any, least: int) -> tuple[int, ...]:
    if len(typed(value, list)) > MOST_AXES:
        raise ValueError(f"more axes than the limit of {MOST_AXES}")
    return tuple(map(whole(least), value))


def tensor_spec(
    value: Any, usual: tuple[int, ...] | None, is_last: bool, dtype: torch.dtype, kind: str
) -> TensorSpec:
    """From a shape, or from an object with its strides, or from `true` for the usual shape."""
    if isinstance(value, dict):
        only(value, TensorSpec._fields)
        shape = part(value, "shape", lambda sizes: _numbers(sizes, 1))
    else:
        shape, value = usual if value is True and usual is not None else _numbers(value, 1), {}
    dense = TensorSpec.dense(shape, is_last and len(shape) > 2)
    strides = part(value, "strides", lambda steps: _numbers(steps, 0), dense.strides)
    if len(strides) != len(shape):
        raise FieldError("strides", "needs one number for each axis")
    alignment = part(value, "alignment", whole(dtype.itemsize, FULL_ALIGNMENT), FULL_ALIGNMENT)
    if FULL_ALIGNMENT % alignment:
        raise FieldError("alignment", "must be a power of two")
    spec = TensorSpec(shape, strides, alignment if kind == "cuda" else FULL_ALIGNMENT)
    check_size("shape", max(spec.numel, spec.span), dtype, "the tensor")
    return spec


def check_size(field: str, elements: int, dtype: torch.dtype, what: str) -> None:
    if elements * dtype.itemsize > LARGEST_TENSOR_BYTES:
        raise FieldError(
            field, f"{what} is larger than the limit of {LARGEST_TENSOR_BYTES >> 30} GiB"
        )


def product_shape(label: str, input: TensorSpec, weight: TensorSpec) -> tuple[int, ...]:
    right = weight.shape[::-1] if label == "linear" else weight.shape
    shape = matmul.output_shape(input.shape, right)
    if shape is None or (label == "linear" and len(right) != 2):
        raise FieldError(
            "weight", f"{list(weight.shape)} does not fit the input {list(input.shape)}"
        )
    return shape


def attention_of(
    data: dict[str, Any], label: str, dtype: torch.dtype, kind: str
) -> tuple[AttentionParams, tuple[TensorSpec | None, ...]]:
    def scale(value: Any) -> float:
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise ValueError("must be a finite number")
        return float(value)

    params = AttentionParams(
        part(data, "is_causal", lambda value: typed(value, bool), False),
        part(data, "scale", scale, None),
        part(data, "has_bool_mask", lambda value: typed(value, bool), False),
        part(data, "order", lambda value: _numbers(value, 0), (0, 1, 2)),
        part(data, "mask_replaces", lambda value: typed(value, bool), False),
    )
    if sorted(params.order) != [0, 1, 2]:
        raise FieldError("order", "needs each of 0, 1 and 2 once")

    def tensor(name: str) -> TensorSpec:
        own = torch.bool if name == "mask" and params.has_bool_mask else dtype
        return part(data, name, lambda value: tensor_spec(value, None, False, own, kind))

    is_gradient = label == "attention_grad"
    query, key, value = map(tensor, ATTENTION_OPERANDS[:3])
    mask = None if data.get("mask") is None else tensor("mask")
    queries = attention_gradient.queries_in(query.shape) if is_gradient else query.shape
    if why := attention.why_unfit(queries, key.shape, value.shape, mask and mask.shape):
        raise FieldError("query", why)
    if params.mask_replaces and (
        not mask or params.has_bool_mask or query.shape[1] != key.shape[1]
    ):
        raise FieldError("mask_replaces", "needs a mask of numbers, and a key for every head")
    if mask and params.is_causal:
        raise FieldError("is_causal", "does not go with a mask")
    is_fit = not (query.shape[2] % 2 or params.mask_replaces) and query.shape[3] == value.shape[3]
    if is_gradient and not (is_fit and (dtype, kind) == (torch.float32, "cpu")):
        raise FieldError("query", "needs a gradient's row for each query's, in float32 on a CPU")
    check_size("value", math.prod(query.shape[:3]) * value.shape[3], dtype, "the output")
    return params, (query, key, value, mask)


def batch_norm_of(
    data: dict[str, Any], op: Op, dtype: torch.dtype, kind: str
) -> tuple[NormParams, tuple[TensorSpec | None, ...]]:
    def eps(value: Any) -> float:
        if type(value) is not float or not 0 < value < 1:
            raise ValueError("must be a number between 0 and 1")
        return value

    if (dtype, kind) != (torch.float32, "cpu"):
        raise FieldError("op", f"{op} is tuned only in float32 on a CPU")
    input = part(data, "input", lambda value: tensor_spec(value, None, False, dtype, kind))
    if math.prod(input.shape[2:]) == 1 or not input.is_contiguous:
        raise FieldError("input", "must be contiguous, with a batch, channels and several pixels")
    shapes = batch_norm.operand_shapes(op, input.shape)
    return NormParams(part(data, "eps", eps, NormParams().eps)), tuple(
        map(TensorSpec.dense, shapes)
    )


def geometry_of(
    data: dict[str, Any], label: str, input: TensorSpec, weight: TensorSpec, dtype: torch.dtype
) -> Geometry:
    rank = int(re.findall(r"\d", label)[0])
    for name, spec in [("input", input), ("weight", weight)]:
        if len(spec.shape) != rank + 2:
            raise FieldError(name, f"{label} needs {rank + 2} axes, not {len(spec.shape)}")

    def per_axis(name: str, least: int) -> tuple[int, ...]:
        values: tuple[int, ...] = part(
            data, name, lambda v: _numbers(v if isinstance(v, list) else [v], least), (least,)
        )
        if len(values) not in (1, rank):
            raise FieldError(name, f"needs one number, or {rank}")
        return values * (rank // len(values))

    geometry = Geometry(
        per_axis("stride", 1),
        per_axis("padding", 0),
        per_axis("dilation", 1),
        "transpose" in label,
        per_axis("output_padding", 0),
        part(data, "groups", whole(1), 1),
    )
    check_size("padding", math.prod(padded_shape(input.shape, geometry)), dtype, "the padded input")
    stride, padding, dilation, transposed, output_padding, groups = geometry
    stand_ins = (torch.empty(spec.shape, device="meta") for spec in (input, weight))
    if transposed:
        arguments = (stride, padding, output_padding, groups, dilation)
        call = signatures.CONV_TRANSPOSE[rank].normalise(*stand_ins, None, *arguments)
    else:
        call = signatures.CONV[rank].normalise(*stand_ins, None, stride, padding, dilation, groups)
    if call is None or call.params != geometry:
        complaint = (
            f"{list(weight.shape)} does not fit the input {list(input.shape)} with these arguments"
        )
        raise FieldError("weight", complaint)
    if transposed:
        shape = convolution.output_shape(input.shape, weight.shape, geometry)
        check_size("padding", math.prod(padded_shape(shape, geometry)), dtype, "the padded output")
    return geometry
