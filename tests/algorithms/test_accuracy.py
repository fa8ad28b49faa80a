"""Every C kernel on hard values, to within 8 times torch's own distance from float64."""

import copy
import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Net
from torch import nn

import megapick as mp
from megapick.algorithms.compiled import between

EPS = torch.finfo(torch.float32).eps

KINDS = {
    "constant": lambda shape, size: torch.full(shape, size),
    "nearly constant": lambda shape, size: size * (1 + 3 * EPS * torch.randn(shape)),
    "offset": lambda shape, size: size * (1 + 1e-4 * torch.randn(shape)),
    "positive": lambda shape, size: size * torch.rand(shape),
    "normal": lambda shape, size: size * torch.randn(shape),
    "wide": lambda shape, size: size * torch.randn(shape) * 10 ** (8 * torch.rand(shape) - 4),
}
VALUES = st.tuples(st.sampled_from(list(KINDS)), st.floats(-6, 6), st.integers(0, 99))


def make(values, shape, is_last=False):
    kind, exponent, seed = values
    torch.manual_seed(seed)
    tensor = KINDS[kind](shape, 1.1 * 10**exponent)
    return tensor.contiguous(memory_format=torch.channels_last) if is_last else tensor


def assert_as_accurate(ours, torchs, exact, roundings):
    """torch may be exact by luck, so it is granted a few `roundings` of the largest output."""
    error, theirs = (float((result - exact).abs().max()) for result in (ours, torchs))
    assert error <= 8 * max(theirs, roundings * EPS * float(exact.abs().max()))


LAYERS = [
    ("c_gemm", "linear", (7, 300), (40, 300), False),
    ("c_gemm", "linear", (2, 100_000), (4, 100_000), False),
    ("c_gemm", "linear", (40, 8192), (32, 8192), False),
    ("c_gemm", "conv2d", (1, 1024, 5, 5), (16, 1024, 3, 3), True),
    ("c_few_rows", "linear", (1, 300_000), (2, 300_000), False),
    ("c_few_rows", "linear", (3, 4096), (8, 4096), False),
    ("c_direct", "conv2d", (1, 1024, 8, 8), (8, 1024, 7, 7), False),
    ("c_direct", "conv2d", (1, 1024, 4, 6), (8, 1024, 3, 3), True),
    ("c_direct", "conv2d", (1, 8192, 2, 4), (8, 8192, 1, 1), False),
    ("c_direct", "conv1d", (1, 1, 20_010), (8, 1, 20_000), False),
    ("c_planar", "conv2d", (1, 4096, 2, 4), (8, 4096, 1, 1), False),
    ("c_interleaved", "conv2d", (4, 1792, 4, 6), (8, 1792, 3, 3), False),
    ("c_interleaved", "conv1d", (4, 4096, 20), (2, 4096, 15), False),
    ("c_interleaved", "conv2d", (2, 20_000, 3, 4), (3, 20_000, 3, 3), True),
    ("c_interleaved", "conv2d", (4, 4096, 2, 4), (8, 4096, 1, 1), True),
    ("c_depthwise", "conv1d", (1, 4, 20_010), (4, 1, 20_000), False),
    ("c_depthwise", "conv2d", (1, 4, 54, 54), (4, 1, 51, 51), False),
    ("c_depthwise_last", "conv2d", (1, 4, 34, 34), (4, 1, 31, 31), True),
    ("c_winograd_f23", "conv2d", (1, 2048, 6, 6), (16, 2048, 3, 3), True),
    ("c_winograd_f43", "conv2d", (1, 2048, 6, 6), (16, 2048, 3, 3), False),
    ("c_winograd_f43", "conv2d", (1, 256, 20, 20), (16, 256, 5, 5), False),
    ("c_winograd_f25", "conv2d", (1, 256, 10, 10), (16, 256, 5, 5), False),
    ("c_winograd_f34", "conv2d", (1, 256, 10, 10), (16, 256, 4, 4), False),
    ("c_winograd_f43", "conv2d", (1, 3, 24, 24), (16, 3, 9, 9), True),
    ("c_winograd_1d", "conv1d", (1, 2048, 20), (16, 2048, 7), False),
    ("c_winograd_f43", "conv2d", (1, 32, 14, 14), (16, 32, 3, 3), True),
]


@pytest.mark.parametrize(("kernel", "name", "input", "weight", "is_last"), LAYERS)
@settings(max_examples=settings().max_examples // 2)
@given(VALUES, VALUES, VALUES)
def test_a_layer(kernel, name, input, weight, is_last, first, second, third):
    if mp.get_settings().force != kernel:
        mp.configure(force=kernel)
    operands = make(first, input, is_last), make(second, weight, is_last), make(third, weight[:1])
    options = {} if name == "linear" else {"groups": input[1] // weight[1]}
    ours, torchs = getattr(mp, name), getattr(F, name)
    assert mp.explain(ours, *operands, **options).chosen.startswith(kernel)
    exact = torchs(*(tensor.double() for tensor in operands), **options)
    assert_as_accurate(ours(*operands, **options), torchs(*operands, **options), exact, 4)


BETWEEN = {
    "a short norm": (nn.LayerNorm(19, eps=1e-12), (1, 19, 3, 1)),
    "BERT's norm": (nn.LayerNorm(768, eps=1e-12), (1, 768, 3, 1)),
    "a long norm": (nn.LayerNorm(200_000, elementwise_affine=False), (1, 200_000, 2, 1)),
    "groups of one": (nn.GroupNorm(19, 19), (1, 19, 40, 50)),
    "groups of many": (nn.GroupNorm(2, 70), (1, 70, 40, 50)),
    "a wide mean": (nn.AdaptiveAvgPool2d(1), (1, 3, 1, 100_000)),
    "a tall mean": (Net(lambda m, x: x.mean((2, 3))), (1, 3, 100_000, 2)),
    "a maximum": (nn.MaxPool2d(3, 2, 1), (1, 19, 9, 9)),
}


@cache
def with_kernel(name):
    module, shape = BETWEEN[name]
    is_norm = isinstance(module, nn.LayerNorm)
    order = (0, 2, 3, 1) if is_norm else (0, 1, 2, 3)
    # A graph needs a layer, and this one keeps the input's channels last.
    beside = nn.Conv2d(shape[1], 1, 1)
    model = Net(lambda m, x: (m.f(x.permute(order)), m.beside(x)), f=module, beside=beside).eval()
    with mp.options(force=None):
        optimized = mp.optimize(model, make(("normal", 0, 0), shape, True))
    rows = (row for row in optimized.report.layers if row.name != "(layout changes)")
    assert between.NAME in [row.chosen for row in rows]
    return optimized, model, copy.deepcopy(model).double()


@pytest.mark.parametrize("name", BETWEEN)
@settings(max_examples=settings().max_examples // 2)
@given(VALUES, st.sampled_from([1, 1e12, 1e-12]))
def test_pooling_and_norms(name, in_c, values, scale):
    mp.configure(force=None)
    x = make(values, BETWEEN[name][1], True) * scale
    optimized, model, wide = with_kernel(name)
    with torch.no_grad():
        assert_as_accurate(optimized(x)[0], model(x)[0], wide(x.double())[0], 1)


@pytest.mark.parametrize("kernel", ["c_gemm", "c_few_rows"])
def test_an_infinity_in_a_long_sum_stays_one(kernel):
    mp.configure(force=kernel)
    x, w = torch.ones(2, 200_000), torch.ones(4, 200_000)
    x[0, 7] = math.inf
    assert mp.linear(x, w)[:, 0].tolist() == [math.inf, 200_000]


def test_a_faulty_norm_is_caught_whatever_the_example(in_c, monkeypatch):
    recipe = between.OPERATORS["layer_norm"]
    faulty = lambda spec, shape, given: recipe(spec, shape, given | {"eps": 1e-3})  # noqa: E731
    monkeypatch.setitem(between.OPERATORS, "layer_norm", faulty)
    with (
        pytest.warns(mp.MegapickWarning, match="c_between differs from float64"),
        pytest.raises(AssertionError),
    ):
        with_kernel.__wrapped__("a short norm")


@pytest.mark.parametrize(("kernel", "name", "input", "weight", "is_last"), LAYERS)
def test_a_large_bias_does_not_swallow_many_small_sums(kernel, name, input, weight, is_last):
    mp.configure(force=kernel)
    size = 6e-6 / math.prod(weight[1:])  # so that the whole sum shows in the bias's digits
    operands = (
        make(("constant", 0, 0), input, is_last),
        torch.full(weight, size),
        torch.ones(weight[0]),
    )
    options = {} if name == "linear" else {"groups": input[1] // weight[1]}
    exact = getattr(F, name)(*(tensor.double() for tensor in operands), **options)
    ours, torchs = (getattr(owner, name)(*operands, **options) for owner in (mp, F))
    assert_as_accurate(ours, torchs, exact, 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize(("channels", "taps"), [(2100, 3), (3, 20)])
def test_long_interleaved_sums_keep_each_filters_bias(channels, taps, name, is_last, dtype):
    mp.configure(force="c_interleaved")
    shape = (10, channels) if name == "conv2d" else (2 * channels, 5)
    shapes = [((17, 2 * channels, taps + 4, taps + 3), is_last), ((*shape, taps, taps),), ((10,),)]
    operands = [make(("normal", 0, seed), *one).to(dtype) for seed, one in enumerate(shapes)]
    operands[2] *= 100
    options = {"stride": 2, "padding": 1, "groups": 2}
    assert mp.explain(getattr(mp, name), *operands, **options).chosen == "c_interleaved"
    exact = getattr(F, name)(*(tensor.double() for tensor in operands), **options)
    error = (getattr(mp, name)(*operands, **options) - exact).abs().max() / exact.abs().max()
    assert error < {torch.bfloat16: 1e-2, torch.float32: 4e-6, torch.float64: 1e-13}[dtype]
