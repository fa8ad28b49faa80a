"""Sub-problems, the rules of HEURISTIC, and what the property tests cannot reach."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, counting, setting, trials

import megapick as mp
from megapick.algorithms import rules
from megapick.algorithms.cpu.half_as_float32 import HalfAsFloat32
from megapick.algorithms.portable import fft, gradient_im2col
from megapick.algorithms.portable.im2col import Im2col
from megapick.algorithms.portable.other_layout import OtherLayout
from megapick.algorithms.portable.padded_sizes import PaddedSizes
from megapick.runtime import registry
from megapick.selection import candidates


@pytest.mark.parametrize(
    ("features", "dtype", "rows", "expected"),
    [
        ({}, torch.float16, 256, "half_as_float32"),
        ({}, torch.bfloat16, 256, "half_as_float32"),
        ({}, torch.float16, 1, "torch"),  # converting the weight would cost more than it saves
        ({}, torch.float32, 256, "torch"),
        ({"avx512_bf16": True}, torch.bfloat16, 256, "torch"),
        ({"avx512_bf16": True}, torch.float16, 256, "half_as_float32"),
        ({"architecture": "arm64"}, torch.float16, 256, "torch"),
    ],
)
def test_heuristic_avoids_emulated_half_precision(features, dtype, rows, expected, monkeypatch):
    monkeypatch.setattr(rules, "capabilities", lambda: {"architecture": "x86_64"} | features)
    x, w = torch.randn(rows, 512).to(dtype), torch.randn(512, 512).to(dtype)
    with counting() as change:
        assert mp.explain(mp.linear, x, w).chosen == expected
    assert change.profiled == 0
    assert_near(mp.linear(x, w), x.double() @ w.double().T)


def test_heuristic_folds_a_broadcast_and_obeys_the_limits():
    a, b = torch.randn(3, 64, 64), torch.randn(256, 3, 64, 1)
    assert mp.explain(mp.matmul, a, b).chosen == "fold_broadcast"
    assert mp.explain(mp.matmul, a.expand(256, 3, 64, 64), b).chosen == "fold_broadcast"
    assert mp.explain(mp.matmul, a, torch.randn(4, 3, 64, 64)).chosen == "torch"
    assert_near(mp.matmul(a, b), a @ b)
    for limit in ({"deny": "fold_broadcast"}, {"workspace_limit": 0}):
        with mp.options(**limit):
            assert mp.explain(mp.matmul, a, b).chosen == "torch"


def test_a_sub_problem_is_picked_and_the_limits_reach_it(conv, clock):
    registry.add(HalfAsFloat32())
    clock.candidate("inner", 1e-4, transform=True, supports=lambda p: p.dtype == torch.float32)
    x, w = (tensor.half() for tensor in conv)
    report = mp.explain(mp.conv2d, x, w)
    assert report.chosen == "half_as_float32>inner"
    assert trials(report)[report.chosen].attributes.transform
    mp.clear_algorithm_cache()
    with counting() as change:
        assert mp.explain(mp.conv2d, x, w).chosen == "half_as_float32>inner"
        assert mp.explain(mp.conv2d, *conv).chosen == "inner"  # stored as a problem of its own
    assert change.profiled == 0
    for limit in ({"deny": "inner"}, {"allow_transforms": False}):
        with mp.options(**limit):
            assert mp.explain(mp.conv2d, x, w).chosen == "torch"


def test_a_convolution_is_not_made_of_products_that_are_allowed_less_precision(conv):
    mp.configure(force="im2col")
    assert mp.explain(mp.conv2d, *conv).chosen == "im2col"
    with setting(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"):
        mp.conv2d(*conv)
        assert mp.stats().cached_choices == 2
        assert mp.explain(mp.conv2d, *conv).chosen == "torch"


@pytest.mark.cudnn
def test_gpu_convolutions_avoid_products_of_less_precision(gpu, conv):
    registry.add(Im2col())
    mp.configure(force="im2col")
    with setting(torch.backends.cuda.matmul, "fp32_precision", "tf32"):
        assert mp.explain(mp.conv2d, *conv).chosen == "im2col"
        with setting(torch.backends.cudnn.conv, "fp32_precision", "ieee"):
            assert mp.explain(mp.conv2d, *conv).chosen == "torch"
    with setting(torch.backends.cuda.matmul, "allow_fp16_accumulation", True):
        assert mp.explain(mp.conv2d, *(tensor.half() for tensor in conv)).chosen == "torch"


def test_no_rewrite_is_applied_twice(conv):
    problem = mp.explain(mp.conv2d, *conv).problem
    assert candidates.by_name(problem, "other_layout>im2col")
    assert not candidates.by_name(problem, "other_layout>other_layout")
    assert "other_layout" in candidates.usable_sources(OtherLayout().subproblem(problem))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_products_stay_exact_whatever_the_values(dtype):
    mp.configure(force="integers_as_floats")
    for bound in (10, 1 << 20, 1 << 26, torch.iinfo(dtype).max):
        a, b = (torch.randint(-bound, bound, (9, 9), dtype=dtype) for _ in range(2))
        assert torch.equal(mp.matmul(a, b), a @ b)
    least = torch.full((9, 9), torch.iinfo(dtype).min, dtype=dtype)
    assert torch.equal(mp.matmul(least, b), least @ b)


@pytest.mark.parametrize(
    ("image", "weight", "groups"),
    [
        ((3, 2, 500), (4, 2, 50), 1),
        ((2, 3, 90, 130), (6, 1, 7, 9), 3),
        ((1, 2, 70, 9, 80), (2, 2, 4, 4, 4), 1),
    ],
)
@pytest.mark.parametrize("block_bytes", [1, 1 << 30])
def test_fft_tiles_fit_together(image, weight, groups, block_bytes, monkeypatch):
    monkeypatch.setattr(fft, "_BLOCK_BYTES", block_bytes)
    mp.configure(force="fft")
    x, w, name = torch.randn(image).double(), torch.randn(weight).double(), f"conv{len(image) - 2}d"
    options = {"padding": 2, "groups": groups}
    assert mp.explain(getattr(mp, name), x, w, **options).chosen == "fft"
    assert_near(getattr(mp, name)(x, w, **options), getattr(F, name)(x, w, **options))


def test_the_blocks_of_a_weight_gradient_add_up(conv, monkeypatch):
    monkeypatch.setitem(gradient_im2col._BLOCK_BYTES, "cpu", 3000)
    mp.set_execution_strategy("PROFILE")
    mp.configure(force="gradient_im2col")
    x, w = conv[0], conv[1].requires_grad_()
    output = mp.conv2d(x, w, padding=1)
    assert mp.explain(output.backward, output.detach()).chosen == "gradient_im2col"
    assert_near(w.grad, torch.nn.grad.conv2d_weight(x, w.shape, output.detach(), padding=1))


@pytest.mark.cudnn
@pytest.mark.parametrize(
    ("name", "shapes", "inner"),
    [
        ("linear", [(15, 21), (9, 21), (9,)], "cublaslt"),
        ("mm", [(16, 21), (21, 8)], "cublaslt"),
        ("conv2d", [(2, 3, 8, 8), (3, 3, 3, 3), (3,)], "cudnn"),
        ("conv2d", [(3, 3, 3, 3), (3, 3, 3, 3)], "cudnn"),
    ],
)
def test_odd_sizes_are_padded_for_a_gpu(gpu, name, shapes, inner):
    registry.add(PaddedSizes())
    mp.configure(force=f"padded_sizes>{inner}")
    operands = [torch.randn(shape).half() for shape in shapes]
    assert mp.explain(getattr(mp, name), *operands).chosen.startswith(f"padded_sizes>{inner}:")
    theirs = getattr(F, name, None) or torch.mm
    assert_near(getattr(mp, name)(*operands), theirs(*(tensor.double() for tensor in operands)))


@pytest.mark.parametrize("shape", [(1024,), (9, 9)])
def test_fft_keeps_the_digits_of_a_quiet_passage(shape):
    mp.configure(force="fft")
    power, window = torch.rand(1, 1, *[7 * size for size in shape]), torch.rand(1, 1, *shape)
    power[..., 4 * shape[-1] :] *= 1e-8
    ours, torchs = (getattr(module, f"conv{len(shape)}d") for module in (mp, F))
    assert mp.explain(ours, power, window).chosen == "fft"
    exact = torchs(power.double(), window.double()).float()
    torch.testing.assert_close(ours(power, window), exact, atol=0, rtol=1e-6)
