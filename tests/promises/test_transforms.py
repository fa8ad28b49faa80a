"""Winograd and FFT differ from the direct sum by rounding alone."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_near

import megapick as mp
from megapick.algorithms.compiled.kernel import Configured, Knobs
from megapick.core import state
from megapick.core.problem import Geometry
from megapick.dispatch import call_cache
from megapick.runtime.devices import DEVICES

F32, F64 = torch.float32, torch.float64
# The algorithm, the input, the weight, the stride, the groups and the dtype.
LAYERS = [
    ("c_winograd_f43", (2, 24, 23, 70), (40, 24, 3, 3), 1, 1, F32),
    ("c_winograd_f43", (1, 140, 13, 13), (16, 140, 3, 3), 1, 1, F32),
    ("c_winograd_f43", (1, 40, 18, 18), (34, 20, 3, 3), 1, 2, F32),
    ("c_winograd_f43", (1, 3, 61, 50), (32, 3, 7, 7), 2, 1, F32),
    ("c_winograd_f43", (1, 16, 9, 14, 15), (16, 16, 3, 3, 3), 1, 1, F32),
    ("c_winograd_f23", (1, 32, 13, 14), (32, 32, 3, 3), 1, 1, F32),
    ("c_winograd_f25", (1, 16, 29, 30), (16, 16, 5, 5), 1, 1, F32),
    ("c_winograd_f34", (1, 16, 29, 30), (16, 16, 4, 4), 1, 1, F32),
    ("c_winograd_1d", (2, 32, 301), (32, 32, 7), 1, 1, F32),
    ("winograd_f43", (2, 32, 23, 30), (32, 32, 3, 3), 1, 1, F32),
    ("winograd_f23", (2, 32, 23, 30), (32, 32, 3, 3), 1, 1, F64),
    ("fft", (2, 1, 4000), (1, 1, 129), 1, 1, F32),
    ("fft", (1, 4, 3000), (6, 2, 65), 1, 2, F64),
    ("fft", (1, 3, 90, 80), (3, 1, 9, 7), 1, 3, F32),
]


class Layer:
    def __init__(self, name, input, weight, stride, groups, dtype, channels_last):
        mp.configure(force=name)
        self.name, self.channels_last = name, channels_last
        self.input, self.weight = torch.randn(input, dtype=dtype), torch.randn(weight, dtype=dtype)
        self.options = {"stride": stride, "padding": weight[-1] // 2, "groups": groups}
        self.pixels = (input[0], 1, *input[2:])

    def mask(self, shape=None):
        """About half of the windows hold none of it."""
        shape = shape or self.pixels
        return torch.rand(shape) < 0.7 / self.weight[0, 0].numel()

    def __call__(self, input, weight):
        """Ours, and the direct sum in float64."""
        name = f"conv{input.dim() - 2}d"
        if self.channels_last:
            input = input.movedim(1, -1).contiguous().movedim(-1, 1)
        ours = getattr(mp, name)
        assert mp.explain(ours, input, weight, **self.options).chosen.startswith(self.name)
        exact = getattr(F, name)(input.double(), weight.double(), **self.options)
        return ours(input, weight, **self.options), exact


@pytest.fixture(params=LAYERS, ids=lambda layer: f"{layer[0]}-{layer[2]}")
def any_layer(request, channels_last):
    return Layer(*request.param, channels_last)


@pytest.fixture(params=[False, True], ids=["first", "last"])
def channels_last(request):
    return request.param


def assert_same_numbers(actual, expected):
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(actual), kind(expected))
    assert_near(actual.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0))


def test_what_is_not_finite_stays_in_its_windows(any_layer):
    for value in (math.nan, math.inf, -math.inf):
        input = any_layer.input.clone()
        input[:, -1:].masked_fill_(any_layer.mask(), value)
        actual, expected = any_layer(input, any_layer.weight)
        assert expected.isfinite().any()
        assert_same_numbers(actual, expected)


def test_zeros_and_signs_are_those_of_the_direct_sum(any_layer):
    input, weight = any_layer.input.abs(), any_layer.weight.abs()
    causal = weight.clone()
    causal[..., weight.shape[-1] // 2 :] = 0
    picked = F.one_hot(torch.arange(len(weight)) % weight.shape[1], weight.shape[1])
    one_channel_each = weight * picked.view(*weight.shape[:2], *[1] * (weight.dim() - 2))
    for mask, filters in [
        (any_layer.mask(), weight),
        (any_layer.mask(), causal),
        (any_layer.mask(input.shape), one_channel_each),
    ]:
        actual, expected = any_layer(input * mask, filters)
        assert (expected == 0).any()
        assert torch.equal(actual.sign(), expected.sign().to(actual.dtype))


@pytest.mark.parametrize("loudness", [1e4, 1e9, 1e37])
def test_a_loud_pixel_takes_no_digits_from_other_windows(any_layer, loudness):
    is_loud = any_layer.mask()
    input, weight = any_layer.input.masked_fill(is_loud, loudness), any_layer.weight / 100
    actual, expected = any_layer(input, weight)
    is_apart = any_layer(is_loud.expand_as(input).to(input.dtype), weight.abs())[1] == 0
    error = (actual - expected)[is_apart].abs().max()
    assert error <= 1e-3 * expected[is_apart].abs().max()


def test_a_filter_that_counts_is_exact(any_layer):
    mask, weight = (any_layer.input > 0).to(any_layer.input.dtype), any_layer.weight
    among_others = weight.clone()
    among_others[-1] = 1
    for filters in (torch.ones_like(weight), (3 * weight).round() / 16, among_others):
        actual, expected = any_layer(mask, filters)
        assert torch.equal(actual[:, -1].double(), expected[:, -1])
        assert_near(actual, expected)


def test_a_kernel_built_for_one_size_counts_too():
    mask, ones = (torch.randn(1, 16, 12, 12) > 0).float(), torch.ones(16, 16, 3, 3)
    problem = mp.explain(mp.conv2d, mask, ones).problem
    kernel = Configured(state.process.sources[None, "c_winograd_f43"], Knobs(compiled=1))
    assert torch.equal(kernel.prepare(problem)(mask, ones, None), F.conv2d(mask, ones))


def test_a_mended_output_gets_its_bias_residual_and_activation():
    mp.configure(force="c_winograd_f43")
    x, w, b = torch.randn(1, 16, 12, 12), torch.randn(20, 16, 3, 3), torch.randn(20)
    x[..., 6:] = 0
    x[0, 0, 2, 2] = math.nan
    operands, device = (x, w, b, torch.randn(1, 20, 10, 10)), DEVICES[x.device]
    choice = call_cache.choose(
        state.current, device, "conv", Geometry.plain(2), operands, "hashed", "relu"
    )
    assert choice.report.chosen.startswith("c_winograd_f43")
    assert_same_numbers(choice.run(*operands), (F.conv2d(x, w, b) + operands[3]).relu())


def test_both_gradients_keep_zeros_and_nans_in_place(channels_last):
    mp.configure(force="c_winograd_*")
    x, w, grad = torch.randn(2, 16, 14, 70), torch.randn(16, 16, 3, 3), torch.randn(2, 16, 14, 70)
    x[:, 1, 1:] = 0  # the filter's last row never meets the image's first
    x[0, 2, 0, 0] = math.inf
    grad[:, :, 5:9] = 0
    grad[1, 3, 11, 30] = math.nan
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x

    def gradients(convolve, *tensors):
        x, w = (tensor.detach().requires_grad_() for tensor in tensors[:2])
        return torch.autograd.grad(convolve(x, w, padding=1), (x, w), tensors[2])

    chosen = [
        report.chosen for report in mp.explain_model(gradients, mp.conv2d, x, w, grad).reports
    ]
    assert [name.startswith("c_winograd") for name in chosen] == [True] * 3
    exact = gradients(F.conv2d, x.double(), w.double(), grad.double())
    for actual, expected in zip(gradients(mp.conv2d, x, w, grad), exact, strict=True):
        assert_same_numbers(actual, expected)
        assert (expected == 0).any()
        assert torch.equal(actual == 0, expected == 0)


def test_fft_in_float64_gives_a_box_filter_one_sum_for_each_count():
    mp.configure(force="fft")
    mask, ones = (torch.rand(1, 1, 60, 60) < 0.98).double(), torch.ones(1, 1, 7, 7).double()
    assert len(mp.conv2d(mask, ones / 49).unique()) == len(F.conv2d(mask, ones).unique())


@pytest.mark.parametrize("name", ["c_winograd_f43", "winograd_f43"])
@pytest.mark.parametrize("loudness", [1e5, 1e6])
def test_a_loud_filter_does_not_hide_that_its_neighbour_is_quiet(name, loudness):
    layer = Layer(name, (1, 64, 28, 28), (64, 64, 3, 3), 1, 1, F32, True)
    input, weight, is_loud = layer.input, layer.weight / 24, layer.mask() & layer.mask()
    weight[::2, 32:] = weight[1::2, :32] = 0
    input[:, 32:] *= loudness
    input[:, :1].masked_fill_(is_loud | (torch.arange(784).view(28, 28) % 37 == 0), loudness)
    ours, exact = (output[:, ::2] for output in layer(input, weight))
    is_apart = F.max_pool2d(input[:, :1], 3, 1, 1).expand_as(exact) < loudness
    errors = (ours - exact)[is_apart].abs()
    assert errors.quantile(0.99) < 1e-4
