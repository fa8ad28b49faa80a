"""Hypothesis strategies for calls, over shapes, strides, dtypes and arguments."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from hypothesis import assume
from hypothesis import strategies as st

import megapick as mp

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
LAYOUTS = ["contiguous", "contiguous", "last", "last", "reversed", "sliced", "expanded", "odd_ones"]


def make_tensor(shape, layout, dtype):
    def values(*sizes):
        if dtype.is_floating_point:
            return torch.randn(sizes, dtype=torch.float64).to(dtype)
        return torch.randint(-50, 50, sizes).to(dtype)

    if layout == "last" and len(shape) > 1:
        return values(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    if layout == "reversed":
        return values(*shape[::-1]).permute(list(range(len(shape)))[::-1])
    if layout == "sliced":
        padded = values(*(n + 1 for n in shape[:-1]), 2 * shape[-1] + 1)
        return padded[(*[slice(1, None)] * (len(shape) - 1), slice(1, None, 2))]
    if layout == "expanded":
        return values(1, *shape[1:]).expand(shape)
    tensor = values(*shape)
    if layout == "odd_ones":
        steps = [7 if n == 1 else step for n, step in zip(shape, tensor.stride(), strict=True)]
        return tensor.as_strided(shape, steps)
    return tensor


@dataclass
class Case:
    name: str
    operands: list  # (shape, layout), or None
    dtype: torch.dtype
    options: dict = field(default_factory=dict)

    @property
    def ours(self):
        return getattr(mp, self.name)

    @property
    def torchs(self):
        return getattr(F, self.name, None) or getattr(torch, self.name)

    def tensors(self):
        torch.manual_seed(0)
        return [operand and make_tensor(*operand, self.dtype) for operand in self.operands]

    def in_float64(self, tensors):
        doubles = [t if t is None else t.double().contiguous() for t in tensors]
        return self.torchs(*doubles, **self.options)


@st.composite
def convolutions(draw, dtypes=FLOATS, transposed=None):
    style = draw(st.sampled_from(["any", "any", "any", "3x3", "1x1", "patches", "wide"]))
    rank = 2 if style == "3x3" else draw(st.integers(1, 2 if style == "wide" else 3))
    if transposed is None:
        transposed = style in ("any", "patches") and draw(st.booleans())

    def per_axis(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    groups = draw(st.sampled_from([1, 1, 2, 3])) if style in ("any", "wide") else 1
    channels = st.integers(32, 40) if style == "3x3" else st.sampled_from([1, 2, 3, 5, 18])
    ins, outs = draw(channels), draw(channels)
    kernel = {"3x3": (3, 3), "1x1": (1,) * rank}.get(style) or per_axis(1, 4)
    stride, padding, dilation = per_axis(1, 3), per_axis(0, 2), per_axis(1, 3)
    if style == "wide":
        kernel = per_axis(7, 12) if rank == 2 else per_axis(50, 70)
    if style in ("3x3", "wide") or draw(st.booleans()):
        stride = (1,) * rank
    if style in ("3x3", "patches") or draw(st.booleans()):
        dilation = (1,) * rank
    if style in ("1x1", "patches"):
        stride, padding = kernel if style == "patches" else stride, (0,) * rank
    if set(kernel) == {1} and set(stride) != {1}:
        ins = outs = 18  # with AVX2 and under 8 channels, oneDNN's weight gradient is wrong
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    reach = [gap * (taps - 1) + 1 for gap, taps in zip(dilation, kernel, strict=True)]
    if transposed:
        sizes = per_axis(1, 6)
        options["output_padding"] = tuple(draw(st.integers(0, step - 1)) for step in stride)
        for size, step, span, pad in zip(sizes, stride, reach, padding, strict=True):
            assume((size - 1) * step + span > 2 * pad)
        weight = (groups * ins, outs, *kernel)
    else:
        sizes = [
            max(1, span - 2 * pad) + extra
            for span, pad, extra in zip(reach, padding, per_axis(0, 9), strict=True)
        ]
        weight = (groups * outs, ins, *kernel)
        if set(stride) == {1} and draw(st.integers(0, 5)) == 0:
            options["padding"] = "same"
    batch = draw(st.sampled_from([(1,), (1,), (2,), (3,), ()]))
    layouts = st.sampled_from(LAYOUTS)
    operands = [
        ((*batch, groups * ins, *sizes), draw(layouts)),
        (weight, draw(layouts)),
        ((groups * outs,), draw(layouts)) if draw(st.booleans()) else None,
    ]
    name = f"conv{'_transpose' * transposed}{rank}d"
    dtype = draw(st.sampled_from(dtypes))
    assume(style != "wide" or dtype.itemsize > 2 or max(ins, outs) > 1)  # torch itself may hang
    return Case(name, operands, dtype, options)


@st.composite
def products(draw, dtypes=FLOATS):
    name = draw(st.sampled_from(["matmul", "matmul", "linear", "linear", "mm", "bmm", "addmm"]))
    m, k, n = (draw(st.sampled_from([1, 2, 5, 17, 40])) for _ in range(3))
    batch = tuple(draw(st.lists(st.integers(1, 4), max_size=2)))

    def broadcastable(shape):
        kept = shape[draw(st.integers(0, len(shape))) :]
        return tuple(draw(st.sampled_from([size, size, 1])) for size in kept)

    if name == "linear":
        shapes = [draw(st.sampled_from([(k,), (*batch, m, k)])), (n, k)]
        shapes.append((n,) if draw(st.booleans()) else None)
    elif name == "matmul":
        left, right = (*broadcastable(batch), m, k), (*broadcastable(batch), k, n)
        shapes = [draw(st.sampled_from([shape, shape, shape, (k,)])) for shape in (left, right)]
    elif name == "bmm":
        shapes = [(math.prod(batch), m, k), (math.prod(batch), k, n)]
    else:
        shapes = [broadcastable((m, n)) or (1,)] * (name == "addmm") + [(m, k), (k, n)]
    operands = [shape and (shape, draw(st.sampled_from(LAYOUTS))) for shape in shapes]
    return Case(name, operands, draw(st.sampled_from(dtypes)))
