"""A problem: everything about a call that bears on which algorithm is best, and no data."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from megapick.core.device import BackendFlags, Device
from megapick.migrations import pickles

# Operands: conv and matmul (input, weight, bias or scaling[, residual]);
# the two gradients (grad_output, input, weight); attention (query, key, value, mask).
# Those of BatchNorm are in its module.
Op = Literal[
    "conv",
    "conv_input_grad",
    "conv_weight_grad",
    "matmul",
    "attention",
    "attention_grad",
    "batch_norm",
    "batch_norm_grad",
]

# "changing": packing is paid on every call. "hashed": a packed copy is reused while the weight's
# bytes hash the same. "frozen": it is reused while the weight's version counter stands still.
# "fixed": nothing ever writes to it, so it is packed once and never checked.
Weights = Literal["changing", "hashed", "frozen", "fixed"]

# Narrower than a layer's dtype. `core/operators/narrow.py` says what each means.
Precision = Literal["bfloat16", "int8_weights", "int8", "int8_stored", "int8_symmetric"]
# Those that `optimize` chooses among, from the widest. The others come with a quantized model.
PRECISIONS: tuple[Precision, ...] = ("bfloat16", "int8_weights", "int8")

# Of each operand, or None where it is the problem's own, which is also the output's.
Dtypes = tuple[torch.dtype | None, ...]
SAME_DTYPES: Dtypes = (None,) * 4

LARGEST_TENSOR_BYTES = 32 << 30  # that a file may describe
FULL_ALIGNMENT = 16
HALF_DTYPES = (torch.float16, torch.bfloat16)


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int = FULL_ALIGNMENT  # of the first element, in bytes; tracked on GPUs only

    @classmethod
    def dense(cls, shape: Sequence[int], channels_last: bool = False) -> "TensorSpec":
        shape = tuple(shape)
        return cls(shape, _dense_strides(shape, channels_last))

    @classmethod
    def in_order(cls, shape: Sequence[int], order: Sequence[int]) -> "TensorSpec":
        """Dense, with these axes from the outermost to the innermost."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(order):
            strides[axis] = step
            step *= shape[axis]
        return cls(tuple(shape), tuple(strides))

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the outermost to the innermost."""
        keys = [(-step, size == 1) for size, step in zip(self.shape, self.strides, strict=True)]
        return tuple(sorted(range(len(keys)), key=keys.__getitem__))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def is_contiguous(self) -> bool:
        return self.has_strides(_dense_strides(self.shape, False))

    @property
    def is_channels_last(self) -> bool:
        """Dense with channels innermost. A tensor may be this and contiguous as well."""
        return len(self.shape) > 2 and self.has_strides(_dense_strides(self.shape, True))

    @property
    def has_channels_last_strides(self) -> bool:
        """For a dense spec: which format it was made in, even where the two coincide."""
        return self.strides != _dense_strides(self.shape, False)

    @property
    def may_overlap(self) -> bool:
        """Whether two elements may share memory, as in an expanded tensor."""
        reach = 0
        for step, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and step <= reach:
                return True
            reach += (size - 1) * step
        return False

    def has_strides(self, strides: Sequence[int]) -> bool:
        """Compare strides, but for those of size-1 dimensions, which mean nothing."""
        return self.strides == strides or all(
            size == 1 or mine == theirs
            for size, mine, theirs in zip(self.shape, self.strides, strides, strict=True)
        )

    def swapped(self, first: int = -2, second: int = -1) -> "TensorSpec":
        shape, strides = list(self.shape), list(self.strides)
        shape[first], shape[second] = shape[second], shape[first]
        strides[first], strides[second] = strides[second], strides[first]
        return TensorSpec(tuple(shape), tuple(strides), self.alignment)


@functools.lru_cache(256)
def _dense_strides(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    inner_to_outer = list(reversed(range(len(shape))))
    if channels_last:
        inner_to_outer.remove(1)
        inner_to_outer.insert(0, 1)
    strides, step = [0] * len(shape), 1
    for axis in inner_to_outer:
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


class Geometry(NamedTuple):
    """The arguments of a convolution of any rank, in the order of `torch.convolution`."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    @classmethod
    def plain(cls, rank: int) -> "Geometry":
        return cls((1,) * rank, (0,) * rank, (1,) * rank, False, (0,) * rank, 1)


class MatmulParams(NamedTuple):
    """The arguments of a matrix product."""

    transposed: bool = False  # the right operand is stored as (columns, depth), as in `linear`


class AttentionParams(NamedTuple):
    is_causal: bool = False
    scale: float | None = None
    has_bool_mask: bool = False
    order: tuple[int, ...] = (0, 1, 2)  # of the output's batch, heads and rows, outermost first
    # As after `masked_fill`: where the mask is not zero, it takes the score's place.
    mask_replaces: bool = False


class NormParams(NamedTuple):
    eps: float = 1e-5


Params = Geometry | MatmulParams | AttentionParams | NormParams


def params_as_data(params: Params) -> dict[str, Any]:
    """A field that stored keys were made without is left out unless it is set."""
    return {k: v for k, v in params._asdict().items() if v or k != "mask_replaces"}


@dataclass(frozen=True)
class Problem:
    """All that bears on which algorithm is best for a call, and none of its data.

    `label` names the operator as torch does. `input`, `weight`, `bias` and `output` each have a
    `shape` and `strides`, and a convolution's `geometry` has its stride, padding, dilation and
    groups. In attention `input` is the query and `weight` the key. `Report.problem` is one, and
    so is the argument of a registered `supports`.
    """

    op: Op
    params: Params
    operands: tuple[TensorSpec | None, ...]
    output: TensorSpec
    dtype: torch.dtype
    device: Device
    flags: BackendFlags
    weights: Weights = "changing"
    activation: str | None = None  # applied last, after the bias and the residual
    # A layer of an optimized model, or a part of one. It has one size for good, and the model as a
    # whole must beat torch, so it needs no margin. Files say so by "fixed" weights.
    in_graph: bool = False
    operand_dtypes: Dtypes = SAME_DTYPES  # they follow from the rest, so no stored key has them
    precision: Precision | None = None

    __setstate__ = pickles.set_state

    def operand(self, index: int) -> TensorSpec:
        spec = self.operands[index]
        assert spec is not None
        return spec

    @property
    def is_gradient(self) -> bool:
        return self.op in ("conv_input_grad", "conv_weight_grad")

    @property
    def input(self) -> TensorSpec:
        return self.operand(1 if self.is_gradient else 0)

    @property
    def weight(self) -> TensorSpec:
        """The filter of a convolution, or the right operand of a product."""
        return self.operand(2 if self.is_gradient else 1)

    @property
    def bias(self) -> TensorSpec | None:
        is_layer = self.op in ("conv", "matmul")
        return self.operands[2] if is_layer and not self.operand_dtypes[2] else None

    @property
    def scaling(self) -> TensorSpec | None:
        """In the place of a layer's bias: a row of scales and one of shifts, both float32.

        Half precision has too few digits for a BatchNorm to be folded into the weight.
        """
        return self.operands[2] if self.operand_dtypes[2] and not self.is_narrow else None

    @property
    def is_narrow(self) -> bool:
        """Whether it is a layer with a narrow weight, and its scales in the place of a bias."""
        return self.precision is not None and self.is_product

    @property
    def residual(self) -> TensorSpec | None:
        return self.operands[3] if len(self.operands) > 3 and not self.is_attention else None

    @property
    def mask(self) -> TensorSpec | None:
        return self.operands[3] if self.is_attention else None

    def dtype_of(self, operand: int) -> torch.dtype:
        return self.operand_dtypes[operand] or self.dtype

    @property
    def is_linear(self) -> bool:
        """Whether it is a product whose right operand is stored transposed."""
        return isinstance(self.params, MatmulParams) and self.params.transposed

    @property
    def is_integer(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    @property
    def is_conv(self) -> bool:
        return isinstance(self.params, Geometry)

    @property
    def is_product(self) -> bool:
        """Whether it is a matrix product, a convolution or a gradient of one."""
        return isinstance(self.params, Geometry | MatmulParams)

    @property
    def is_attention(self) -> bool:
        """Or its gradient."""
        return isinstance(self.params, AttentionParams)

    @property
    def is_norm(self) -> bool:
        return isinstance(self.params, NormParams)

    @property
    def is_fused(self) -> bool:
        return bool(self.scaling or self.residual or self.activation)

    @property
    def unfused(self) -> "Problem":
        """Without the scaling, the residual and the activation."""
        if not self.is_fused:
            return self
        if self.is_narrow:
            return replace(self, operands=self.operands[:3], activation=None)
        operands, dtypes = (self.input, self.weight, self.bias), self.operand_dtypes[:2]
        return replace(
            self, operands=operands, operand_dtypes=(*dtypes, None, None), activation=None
        )

    @property
    def has_constant_weight(self) -> bool:
        return self.weights != "changing"

    @property
    def geometry(self) -> Geometry:
        assert isinstance(self.params, Geometry)
        return self.params

    def nbytes(self, *specs: TensorSpec) -> int:
        return sum(spec.numel for spec in specs) * self.dtype.itemsize

    @property
    def label(self) -> str:
        """The operator as torch names it, such as ``conv_transpose2d`` or ``linear``."""
        if isinstance(self.params, MatmulParams):
            return "linear" if self.params.transposed else "matmul"
        if not isinstance(self.params, Geometry):
            return self.op
        stem = "conv_transpose" if self.params.transposed else "conv"
        return f"{stem}{len(self.params.stride)}d{self.op.removeprefix('conv')}"

    def __str__(self) -> str:
        words = [self.label, _show(self.input), *([] if self.is_norm else [_show(self.weight)])]
        if isinstance(self.params, Geometry):
            plain = Geometry.plain(len(self.params.stride))._asdict()
            for name, value in self.params._asdict().items():
                if name != "transposed" and value != plain[name]:
                    values = value if isinstance(value, tuple) else (value,)
                    words.append(f"{name}={','.join(map(str, values))}")
        extras: dict[str | None, object] = {"bias": self.bias, "scale": self.scaling}
        extras |= {"residual": self.residual, self.activation: self.activation}
        extras |= {"mask": self.mask, "causal": getattr(self.params, "is_causal", None)}
        words += [f"+{name}" for name, present in extras.items() if present]
        words += [str(self.dtype).removeprefix("torch.")]
        words += [f"as {self.precision}"] if self.precision else []
        return " ".join([*words, str(self.device)])

    def as_data(self) -> dict[str, Any]:
        """The problem as plain data. Equal devices share results, so the index is left out."""
        return {
            "op": self.op,
            "params": params_as_data(self.params),
            "operands": [spec and spec._asdict() for spec in self.operands],
            "output": self.output._asdict(),
            "dtype": str(self.dtype).removeprefix("torch."),
            "device": self.device.kind,
            "switches": self.flags.as_data(),
            "weights": self.weights,
            "activation": self.activation,
            **({"precision": self.precision} if self.precision else {}),
        }


def _show(spec: TensorSpec) -> str:
    layout = "" if spec.is_contiguous else ":last" if spec.is_channels_last else ":strided"
    return "x".join(map(str, spec.shape)) + layout
