"""A workload: problems as JSON Lines, one to a line, short enough to write by hand."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch
import xxhash

from megapick.core.device import ATTENTION_FLAGS, BackendFlags
from megapick.core.operators import convolution, epilogue, matmul, narrow
from megapick.core.problem import (
    HALF_DTYPES,
    AttentionParams,
    Geometry,
    MatmulParams,
    Params,
    Precision,
    TensorSpec,
)
from megapick.store import lines
from megapick.store.fields import FieldError, one_of, only, part, typed, whole
from megapick.workload.job import Job
from megapick.workload.operands import (
    ATTENTION_OPERANDS,
    attention_of,
    batch_norm_of,
    check_size,
    geometry_of,
    product_shape,
    tensor_spec,
)

KIND = "workload"
FORMAT_VERSION = 1
MOST_THREADS = 1024

_ATTENTIONS = ("attention", "attention_grad")
_NORMS = ("batch_norm", "batch_norm_grad")
OPS = (
    "linear",
    "matmul",
    *_ATTENTIONS,
    *_NORMS,
    *(
        f"{stem}{rank}d{gradient}"
        for gradient in ("", "_input_grad", "_weight_grad")
        for stem in ("conv", "conv_transpose")
        for rank in (1, 2, 3)
    ),
)
DTYPES = (
    *("float32", "float16", "bfloat16", "float64", "complex64", "complex128"),
    *("int64", "int32", "int16", "int8", "uint8"),
)
_FIELDS = ("op", "dtype", "device", "weights", "threads", "switches", "format", "precision")
_OF_LAYERS = ("input", "weight", "bias")
_OF_OTHERS = {
    **dict.fromkeys(_ATTENTIONS, (*ATTENTION_OPERANDS, *AttentionParams._fields)),
    **dict.fromkeys(_NORMS, ("input", "eps")),
}
_OF_FORWARD = ("scale", "residual", "activation")
_OF_CONVOLUTIONS = ("stride", "padding", "dilation", "output_padding", "groups", "layout")
_FLAGS: dict[str, Callable[[Any], Any]] = {
    "precision": one_of("ieee", "tf32", "bf16", "float16"),
    "product_precision": one_of("ieee", "tf32", "bf16", "float16"),
    "split_sums": one_of("any", "wide", "none"),
    "disabled_attention": lambda names: tuple(map(one_of(*ATTENTION_FLAGS), typed(names, list))),
    **dict.fromkeys(
        ("vendor_enabled", "deterministic", "benchmark", "fills_memory"), lambda v: typed(v, bool)
    ),
}


def read(path: str | os.PathLike[str], threads: int | None = None) -> Sequence[Job]:
    """The distinct problems, for so many `threads` if given. Raises `FileError` at a bad line."""

    def job_of(data: dict[str, Any]) -> Job:
        return replace(parse(data), threads=threads) if threads else parse(data)

    def digest(job: Job) -> int:
        return xxhash.xxh3_128_intdigest(repr(job).encode())

    return lines.read(Path(path), KIND, FORMAT_VERSION, job_of, digest)


def parse(data: dict[str, Any]) -> Job:
    label = part(data, "op", one_of(*OPS))
    is_conv = label.startswith("conv")
    gradient = "".join(re.findall(r"_(?:input|weight)_grad$", label))
    own = _OF_LAYERS + _OF_CONVOLUTIONS * is_conv + (("grad_output",) if gradient else _OF_FORWARD)
    only(data, _FIELDS + _OF_OTHERS.get(label, own))
    dtype = getattr(torch, part(data, "dtype", _dtype, "float32"))
    kind = part(
        data, "device", lambda d: one_of("cpu", "cuda")(re.sub(r":\d+$", "", str(d))), "cpu"
    )
    op: Any = "conv" + gradient if is_conv else label.replace("linear", "matmul")
    if not dtype.is_floating_point and (op != "matmul" or kind != "cpu" or "activation" in data):
        raise FieldError("dtype", "integers and complex numbers are for plain products on a CPU")
    params: Params
    if label in _ATTENTIONS:
        params, operands = attention_of(data, label, dtype, kind)
        kinds: tuple[str, ...] = ("changing", "fixed")
    elif label in _NORMS:
        (params, operands), kinds = batch_norm_of(data, op, dtype, kind), ("changing",)
    else:
        params, operands = _layer(data, label, bool(gradient), dtype, kind)
        kinds = ("changing", *(() if gradient else ("constant", "hashed", "frozen", "fixed")))
    usual = "changing" if gradient or label in ("matmul", *_OF_OTHERS) else "constant"
    precision: Any = part(data, "precision", one_of(*get_args(Precision)), None)
    if precision:
        operands = _narrow_operands(precision, op, params, operands, dtype, kind)
    return Job(
        op,
        params,
        operands,
        dtype,
        kind,
        part(data, "weights", one_of(*kinds), usual),
        part(data, "activation", one_of(*epilogue.ACTIVATIONS), None),
        part(data, "switches", _flags, None),
        part(data, "threads", whole(1, MOST_THREADS), None),
        precision,
    )


def _narrow_operands(
    precision: Precision, op: str, params: Params, operands: Any, dtype: torch.dtype, kind: str
) -> tuple[TensorSpec | None, ...]:
    if kind == "cpu" and (op, precision, dtype) == ("attention", "bfloat16", torch.float32):
        return operands
    is_layer = kind == "cpu" and op in ("conv", "matmul")
    if not (is_layer and narrow.covers(precision, params, operands[1].shape, dtype)):
        raise FieldError("precision", f"such a problem cannot be in {precision}")
    input, weight, _, *residual = operands
    return input, weight, narrow.spec_of_scales(precision, params, weight.shape), *residual


def _layer(
    data: dict[str, Any], label: str, gradient: bool, dtype: torch.dtype, kind: str
) -> tuple[Any, tuple[TensorSpec | None, ...]]:
    is_conv = label.startswith("conv")
    is_last = part(data, "layout", one_of("contiguous", "channels_last"), "") == "channels_last"

    def tensor(name: str, shape: tuple[int, ...] | None = None) -> Any:
        return part(data, name, lambda value: tensor_spec(value, shape, is_last, dtype, kind))

    input, weight = tensor("input"), tensor("weight")
    if is_conv:
        params: Params = geometry_of(data, label, input, weight, dtype)
        assert isinstance(params, Geometry)
        shape = convolution.output_shape(input.shape, weight.shape, params)
    else:
        params, shape = MatmulParams(label == "linear"), product_shape(label, input, weight)
    check_size("weight", math.prod(shape), dtype, "the output")

    bias = (
        tensor("bias", shape[1:2] if is_conv else shape[-1:])
        if data.get("bias") not in (None, False)
        else None
    )
    if bias and label == "matmul":
        if (len(input.shape), len(weight.shape)) != (2, 2) or matmul.broadcast(
            bias.shape, shape
        ) != shape:
            raise FieldError("bias", "matmul takes one as addmm does; use linear for other ranks")
    elif bias and (gradient or bias.shape != (shape[1:2] if is_conv else shape[-1:])):
        raise FieldError("bias", "does not fit: leave it out of a gradient, and else write true")
    if part(data, "scale", lambda value: typed(value, bool), False):
        if bias or label == "matmul" or dtype not in HALF_DTYPES:
            raise FieldError("scale", "is for a layer in half precision, in the place of its bias")
        bias = TensorSpec.dense((2, shape[1] if is_conv else shape[-1]))
    extra = "grad_output" if gradient else "residual"
    spec = tensor(extra, shape) if data.get(extra) not in (None, False) else None
    if spec and spec.shape != shape:
        raise FieldError(extra, f"must have the output's shape, {list(shape)}")
    operands: tuple[TensorSpec | None, ...]
    if gradient:
        operands = (spec or TensorSpec.dense(shape, is_last), input, weight)
    else:
        operands = (input, weight, bias, *([spec] if spec else []))
    return params, operands


def _dtype(value: Any) -> str:
    return one_of(*DTYPES)(
        value.lower().removeprefix("torch.") if isinstance(value, str) else value
    )


def _flags(data: Any) -> BackendFlags:
    only(data, tuple(_FLAGS))
    return BackendFlags(**{name: part(data, name, _FLAGS[name]) for name in data})
