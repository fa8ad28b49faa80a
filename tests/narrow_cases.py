"""Random narrow layers, and what float64 says of them."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support import ACTIVATIONS

from megapick.core import operators
from megapick.core.problem import Geometry, MatmulParams, Problem, TensorSpec
from megapick.runtime import layouts
from megapick.runtime.devices import DEVICES

CPU = DEVICES[torch.device("cpu")]
KERNELS = {
    "c_int8": ["int8", "int8", "int8_symmetric"],
    "c_bfloat16": ["bfloat16"],
    "c_int8_widened": ["int8_weights", "int8_stored"],
    "c_int8_few_rows": ["int8_weights"],
}
LIBRARIES = {
    "onednn_int8": ["int8"],
    "as_bfloat16": ["bfloat16"],
    "torch": ["int8", "int8_weights"],
}
COUNTS = st.sampled_from([1, 2, 3, 5, 8, 16, 17, 33, 64, 70, 131])


class Case(NamedTuple):
    problem: Problem
    operands: list
    expected: torch.Tensor
    allowed: torch.Tensor  # for each element

    def check(self, actual):
        assert torch.equal(actual.isnan(), self.expected.isnan())
        assert ((actual - self.expected).abs() <= self.allowed)[~actual.isnan()].all()


@st.composite
def shapes(draw, precision):
    channels, filters = draw(COUNTS), draw(COUNTS)
    if precision not in ("int8", "bfloat16") or draw(st.booleans()):
        depth = draw(st.just(channels) | st.sampled_from([300, 2101]))
        rows = draw(st.integers(1, 9) | st.sampled_from([31, 150]))
        return MatmulParams(True), (rows, depth), (filters, depth)
    rank = draw(st.integers(1, 3))

    def per_axis(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    groups = draw(st.sampled_from([1, 1, 3])) if precision == "bfloat16" else 1
    window = per_axis(*[(1, 2, 40), (1, 1, 3, 7), (1, 2)][rank - 1])
    stride, padding, dilation = per_axis(1, 1, 2, 3), per_axis(0, 0, 1, 3), per_axis(1, 1, 2)
    sizes = per_axis(*[(1, 9, 400), (1, 2, 7, 21), (1, 4)][rank - 1])
    sizes = [n + gap * (k - 1) for n, gap, k in zip(sizes, dilation, window, strict=True)]
    geometry = Geometry(stride, padding, dilation, False, (0,) * rank, groups)
    input = (draw(st.integers(1, 2)), groups * channels, *sizes)
    return geometry, input, (groups * filters, channels, *window)


@st.composite
def layers(draw, name):
    precision = draw(st.sampled_from((KERNELS | LIBRARIES)[name]))
    params, shape, weight_shape = draw(shapes(precision))
    is_conv, (filters, depth, *_) = isinstance(params, Geometry), weight_shape
    dtype = draw(st.sampled_from([torch.float32, *[torch.bfloat16] * (precision != "bfloat16")]))
    is_on_levels = precision == "int8" and depth > 1 and draw(st.booleans())
    torch.manual_seed(0)

    # With the channels last, and every pixel at a size of its own.
    pixels = (shape[0], *shape[2:])
    smoothing = 0.5 ** torch.randint(3, shape[1:2])
    if is_on_levels:
        levels = torch.randint(256, (*pixels, shape[1]))
        levels[..., 0], levels[..., -1] = 255, 0
        smoothed = (levels - torch.randint(256, (*pixels, 1))) / 64
    else:
        smoothed = torch.randn(*pixels, shape[1]) + torch.randn(*pixels, 1)
    smoothed = (smoothed * 2.0 ** torch.randint(-6, 6, (*pixels, 1))).to(dtype)
    if draw(st.integers(0, 3)) == 0:
        smoothed.view(-1)[torch.randint(smoothed.numel(), ())] = draw(
            st.sampled_from([math.nan, -math.nan])
        )
    input = (smoothed / smoothing).to(dtype).movedim(-1, 1)
    input = input.contiguous() if draw(st.integers(0, 3)) == 0 else input

    weight = torch.randint(-128, 128, weight_shape, dtype=torch.int8)
    weight = weight.bfloat16() if precision == "bfloat16" else weight
    has_blocks = precision in ("int8_weights", "int8_stored")
    blocks = torch.rand(math.ceil(depth / 64) * has_blocks, filters) + 0.5
    scale, shift = torch.randn(filters) / 100, torch.randn(filters)
    operands = [input, weight, torch.cat([scale, shift, smoothing, blocks.flatten()])]

    def multiply(pixels, weight):
        x = pixels.double().movedim(-1, 1).contiguous()
        sums = torch.convolution(x, weight, None, *params) if is_conv else F.linear(x, weight)
        return sums.movedim(1, -1)

    wide = weight.double()
    if has_blocks:
        wide = wide * blocks[torch.arange(depth) // 64].t()
    smoothed = smoothed.float()
    rounding = smoothed.abs() * 2.0**-20
    if precision == "int8_symmetric":
        step = (smoothed.abs().amax(-1, True) / 127.5).clamp(min=2.0**-23)
        smoothed = (smoothed * (1 / step)).round().clamp(-128, 127) * step
    elif precision == "int8" and not is_on_levels:
        span = smoothed.amax(-1, True).clamp(min=0) - smoothed.amin(-1, True).clamp(max=0)
        rounding += span / 255 * 0.501
    elif precision != "int8" and (precision, dtype) != ("int8_stored", torch.float32):
        rounding = smoothed.abs() * 2.0**-7
    expected = (multiply(smoothed, wide) * scale + shift).movedim(-1, 1)
    # GELU and its kin are a little steeper than one.
    allowed = 1.5 * (multiply(rounding, wide.abs()) * scale.abs()).movedim(-1, 1) + 1e-5

    specs = [layouts.spec_of(one, CPU) for one in operands]
    specs[1] = TensorSpec.dense(weight_shape, is_conv)
    operands[1] = layouts.laid_out(weight, specs[1])
    if draw(st.booleans()):
        specs.append(TensorSpec.dense(expected.shape, is_conv))
        operands.append(layouts.laid_out(torch.randn(expected.shape).to(dtype), specs[3]))
        expected += operands[3]
    activation = draw(st.none() | st.sampled_from(list(ACTIVATIONS)))
    allowed += 4 * torch.finfo(dtype).eps * (expected.abs() + 4)
    expected = ACTIVATIONS[activation](expected) if activation else expected
    op = "conv" if is_conv else "matmul"
    problem = operators.make_problem(
        op, params, specs, dtype, CPU, "fixed", activation, True, precision
    )
    return Case(problem, operands, expected, allowed)
