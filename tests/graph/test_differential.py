"""Random small models: `optimize` and the back end against eager, on inputs but the example."""

import copy
import operator
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Net, layout, randomised
from torch import nn

import megapick as mp

C, SIDE = 16, 6
SHAPE = (2, C, SIDE, SIDE)


def last(function):
    return lambda m, x, *_: function(m, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def attend(m, x, other, mask):
    tokens = x.flatten(2).mT
    q, k, v = (f(tokens).unflatten(2, (2, -1)).transpose(1, 2) for f in (m.q, m.k, m.v))
    mixed = F.scaled_dot_product_attention(q, k, v, mask.flatten(1)[:, None, None] > 0)
    return mixed.transpose(1, 2).flatten(2).mT.unflatten(2, (SIDE, SIDE))


def write_through_a_view(m, x, other, mask):
    y = m.pointwise(x)
    y[:, :5] = other[:, 3:8]
    y.transpose(2, 3)[..., 0].mul_(2)
    return y


def read_before_a_write(m, x, other, mask):
    y = m.conv(x)
    before = y * 0.5
    return y.sub_(other).relu_() + before


# Each takes the parts, which they all share, two earlier values, and a mask of pixels.
STEPS = [
    lambda m, x, *_: m.conv(x),
    lambda m, x, *_: m.norm(m.conv(x)).relu_(),
    lambda m, x, *_: m.norm(m.pointwise(x)),
    lambda m, x, *_: F.silu(m.depthwise(x), inplace=True),
    lambda m, x, *_: F.conv_transpose2d(x, m.conv.weight, padding=1) * m.scale,
    lambda m, x, *_: F.conv2d(x, m.q.weight[..., None, None], m.k.bias),
    lambda m, x, other, _: operator.iadd(m.conv(x), other).clamp_(0, 6),
    lambda m, x, other, _: other - m.pointwise(x) / 3,
    lambda m, x, other, _: torch.cat([x[:, ::2], other[:, 1::2]], 1),
    lambda m, x, other, _: x * F.adaptive_avg_pool2d(other, 1).sigmoid(),
    lambda m, x, other, _: m.pointwise(x[:1].expand_as(x)) + other.transpose(2, 3),
    lambda m, x, _, mask: m.conv(x) * mask[:, None],
    lambda m, x, other, mask: m.pointwise(x).masked_fill_(mask[:, None] == 0, -2),
    lambda m, x, other, mask: torch.where(mask[:, None].bool(), x, m.conv(other)),
    lambda m, x, *_: F.max_pool2d(m.pointwise(x), 3, 1, 1),
    lambda m, x, *_: x.transpose(2, 3),
    lambda m, x, *_: x.flatten(1).view(SHAPE) if x.is_contiguous() else x.flip(3),
    last(lambda m, x: m.layer_norm(F.gelu(m.q(x)) + x)),
    last(lambda m, x: m.q(x) * m.k(x).tanh() + m.v(x)),
    last(lambda m, x: x @ m.q.weight + m.v.bias),
    attend,
    write_through_a_view,
    read_before_a_write,
]
MODELS = st.lists(
    st.tuples(st.integers(0, len(STEPS) - 1), st.sampled_from([0, 0, 1, 3]), st.integers(0, 9)),
    min_size=2,
    max_size=7,
)


def build(steps):
    def forward(m, x, mask):
        values = [x, m.pointwise(x)]
        for step, source, other in steps:
            picked = values[-1 - source % len(values)], values[other % len(values)]
            values.append(STEPS[step](m, *picked, mask))
        return values[-1], values[len(values) // 2].mean((2, 3))

    parts = {
        "conv": nn.Conv2d(C, C, 3, padding=1),
        "pointwise": nn.Conv2d(C, C, 1),
        "depthwise": nn.Conv2d(C, C, 3, padding=1, groups=C),
        "norm": nn.BatchNorm2d(C),
        "layer_norm": nn.LayerNorm(C),
        "scale": nn.Parameter(torch.rand(C, 1, 1)),
    }
    return randomised(Net(forward, **parts, **{name: nn.Linear(C, C) for name in "qkv"}))


def inputs(size, is_last):
    x = size * torch.randn(3, *SHAPE[1:])
    x = x.contiguous(memory_format=torch.channels_last) if is_last else x
    mask = torch.randint(2, (2, SIDE, SIDE))
    mask[:, 0, 0] = 1
    return x[1:], mask


@pytest.mark.parametrize("way", ["optimize", "back end"])
@settings(max_examples=settings().max_examples // 4)
@given(MODELS, st.booleans(), st.sampled_from([0, 1, float("nan")]))
def test_any_model(way, in_c, steps, is_last, example):
    torch.manual_seed(0)
    torch._dynamo.reset()
    model = build(steps)
    wide, state = copy.deepcopy(model).double(), copy.deepcopy(model.state_dict())
    x, mask = inputs(example, is_last)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*without Winograd")
        if way == "optimize":
            fast = mp.optimize(model, (x, torch.ones_like(mask)))
            assert fast.report.chosen == "optimized"
        else:
            fast = torch.compile(model, backend="megapick")
            fast(x, torch.ones_like(mask))
        given = [inputs(size, is_last) for size in (1, 1e-3, 8)]
        pristine = copy.deepcopy(given)
        for (x, mask), outputs in zip(given, [fast(*each) for each in given], strict=True):
            for ours, torchs, exact in zip(
                outputs, model(x, mask), wide(x.double(), mask), strict=True
            ):
                allowed = 2e-5 * exact.abs().max() + 8 * (torchs - exact).abs().max()
                assert (ours - exact).abs().max() <= allowed
                assert layout(ours) == layout(torchs)
    torch.testing.assert_close((given, model.state_dict()), (pristine, state), atol=0, rtol=0)
