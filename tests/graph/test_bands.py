"""Layers that run a few rows at a time give the bits that they give one after the other."""

import gc

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import assert_near
from torch import nn

import megapick as mp
from megapick.algorithms.compiled import bands, blocking, library


class Stack(nn.Module):
    """The last layer adds a residual, which the first branch has computed whole."""

    def __init__(self, layers, channels):
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.last = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        y = self.layers(x)
        return y + self.last(self.last(y).relu())


@st.composite
def stacks(draw):
    channels, layers = 3, []
    for index in range(draw(st.integers(2, 5))):
        is_depthwise = index and draw(st.booleans())
        filters = channels if is_depthwise else draw(st.sampled_from([16, 24, 70]))
        window, stride = draw(st.sampled_from([1, 1, 2, 3, 5])), draw(st.sampled_from([1, 1, 2, 3]))
        padding, dilation = draw(st.integers(0, 3)), draw(st.sampled_from([1, 1, 2]))
        groups = channels if is_depthwise else 1
        layers.append(nn.Conv2d(channels, filters, window, stride, padding, dilation, groups))
        layers.append(draw(st.sampled_from([nn.ReLU(), nn.SiLU(), nn.Identity()])))
        channels = filters
    return Stack(layers, channels).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_bands_change_no_bit(dtype, monkeypatch, request):
    if dtype == torch.bfloat16 and not library.has("pairs"):
        pytest.skip("needs AVX-512 BF16")
    runs, bind, threads = [], bands.bind, torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    monkeypatch.setattr(bands, "bind", lambda run, n: runs.append(len(run)) or bind(run, n))
    monkeypatch.setattr(blocking, "_PRODUCTS_PER_THREAD", 1)
    shapes = st.tuples(st.integers(1, 3), st.just(3), st.integers(30, 90), st.integers(20, 130))

    @settings(max_examples=settings().max_examples // 4)
    @given(stacks(), shapes, st.sampled_from([1, 2, 7, 16]))
    def check(model, shape, threads):
        x = torch.randn(shape).to(dtype)
        try:
            expected = model.to(dtype).double()(x.double())
        except RuntimeError:
            assume(False)  # the image has shrunk to nothing
        torch.set_num_threads(threads)
        outputs = []
        for gains in (False, True):
            monkeypatch.setattr(bands, "gains", lambda *_, gains=gains: gains)
            outputs.append(mp.optimize(model.to(dtype), x)(x))
        assert torch.equal(*outputs)
        assert_near(outputs[1], expected)
        gc.collect()

    check()
    assert max(runs) >= 4


@torch.no_grad()
def test_only_results_that_would_leave_the_cache_run_in_bands(monkeypatch):
    runs, bind = [], bands.bind
    monkeypatch.setattr(bands, "bind", lambda run, n: runs.append(len(run)) or bind(run, n))
    layers = nn.Conv2d(16, 96, 1), nn.Conv2d(96, 96, 3, padding=1, groups=96), nn.Conv2d(96, 16, 1)
    model, small = nn.Sequential(*layers).eval(), torch.randn(2, 16, 12, 12)
    fast = mp.optimize(model, small)
    fast(small)
    assert not runs
    large = torch.randn(torch.get_num_threads(), 16, 128, 128)
    assert_near(fast(large), model(large).double())
    assert set(runs) == {3}


@pytest.mark.parametrize(
    ("dilations", "image"),
    [((1, 8, 64), (256, 256)), ((1, 1), (1, 60000))],
    ids=["a wide border", "one row"],
)
@torch.no_grad()
def test_bands_that_would_repeat_much_or_leave_threads_idle_are_not_made(
    dilations, image, monkeypatch, request
):
    runs, bind, threads = [], bands.bind, torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(8)
    monkeypatch.setattr(bands, "bind", lambda run, n: runs.append(len(run)) or bind(run, n))
    layers = (nn.Conv2d(32, 32, 3, padding=gap, dilation=gap) for gap in dilations)
    mp.optimize(nn.Sequential(*layers).eval(), torch.randn(1, 32, *image))
    assert max(runs, default=1) < len(dilations)
