"""Every registered algorithm against torch in float64. A new one is covered without a new test."""

import faulthandler

import pytest
import torch
import torch.nn.functional as F
from cases import FLOATS, Case, convolutions, products
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import assert_near, layout

import megapick as mp
from megapick.algorithms import common
from megapick.algorithms.portable import im2col, winograd
from megapick.dispatch import call_cache
from megapick.runtime import prepared, registry
from megapick.selection import by_rule, candidates
from megapick.tuning.known_answer import KnownAnswer

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


def check_every_algorithm(case, seen):
    tensors = case.tensors()
    expected, torchs = case.in_float64(tensors), case.torchs(*tensors, **case.options)
    if not case.dtype.is_floating_point:
        expected = torchs
    problem = mp.explain(case.ours, *tensors, **case.options).problem
    for trial in candidates.by_name(problem, "*"):
        in_pairs = case.dtype == torch.bfloat16 and trial.plan[-1].name.startswith(("torch", "one"))
        if in_pairs and "spreads a NaN" in by_rule.verified(problem, trial).reason:
            continue  # oneDNN reads channels in pairs, and so the next pixel's first
        with mp.options(force=trial.name), call_cache.listening() as heard:
            actual = case.ours(*tensors, **case.options)
        assert heard[0].choice.report.chosen == trial.name
        assert_near(actual, expected)
        assert (actual.dtype, layout(actual)) == (torchs.dtype, layout(torchs)), trial.name
        seen.add(trial.plan[0].source)
        # Not in half precision, where oneDNN itself spreads an infinity.
        if case.dtype in FLOATS[:2]:
            spoilt = [tensor if tensor is None else tensor.clone() for tensor in tensors]
            spoilt[0][tuple(size // 2 for size in spoilt[0].shape)] = float("inf")
            with mp.options(force=trial.name):
                is_finite = case.ours(*spoilt, **case.options).isfinite()
            assert torch.equal(is_finite, case.in_float64(spoilt).isfinite()), trial.name


def test_every_algorithm_agrees_with_float64():
    seen = set()

    @settings(max_examples=5 * settings().max_examples)
    @given(st.one_of(convolutions(), convolutions(), products(FLOATS * 3 + INTEGERS)))
    @example(Case("conv1d", [((2, 17, 21), "sliced"), ((18, 17, 5), "contiguous")], torch.float32))
    @example(Case("conv2d", [((1, 17, 9, 8), "sliced"), ((18, 17, 4, 4), "last")], torch.float32))
    def check(case):
        check_every_algorithm(case, seen)

    check()
    needs_a_library = ("mkl", "onednn") if not torch.backends.mkl.is_available() else ()
    elsewhere = ("c_dep", "cudnn", "cublaslt", "triton", "gradient", "padded_sizes", "onednn_relu")
    elsewhere += (
        *needs_a_library,
        "c_gemm_bfloat16",
        "c_direct_bfloat16",
        "c_gemm_rounding",
        "c_complex_gemm",
    )
    elsewhere += ("c_weight_gradient", "c_winograd_gradient", "c_batch_norm", "split_batch")
    elsewhere += ("c_interleaved_gradient", "c_tiny_products")
    elsewhere += ("c_between", "c_few_queries", "c_attention_")
    elsewhere += ("c_int8", "c_bfloat16", "onednn_int8", "as_bfloat16", "int_mm")
    names = {s.name for s in registry.all_sources() if not s.name.endswith("attention")}
    assert seen >= {name for name in names if not name.startswith(elsewhere)}


@pytest.mark.filterwarnings("ignore:.*it is not listed")  # for the other of the two gradients
@settings(max_examples=2 * settings().max_examples)
@given(st.one_of(convolutions(), products()))
def test_every_algorithm_for_a_gradient_agrees_with_float64(case):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.configure(on_miss="heuristic")
    tensors = [t if t is None else t.requires_grad_() for t in case.tensors()]
    leaves = [t for t in tensors if t is not None]
    doubles = [t if t is None else t.detach().double().requires_grad_() for t in tensors]
    expected = case.in_float64(doubles)
    grad = torch.randn(expected.shape).to(case.dtype)
    wanted = torch.autograd.grad(expected, [t for t in doubles if t is not None], grad.double())

    def differentiate():
        output = case.ours(*tensors, **case.options)
        with call_cache.listening() as heard:
            for actual, right in zip(
                torch.autograd.grad(output, leaves, grad), wanted, strict=True
            ):
                assert_near(actual, right)
        return [call.choice for call in heard if call.choice]

    problems = [choice.problem for choice in differentiate()]
    assert len(problems) == 2
    for name in {trial.name for p in problems for trial in candidates.by_name(p, "*")}:
        with mp.options(force=name):
            assert name in {choice.report.chosen for choice in differentiate()}


@given(st.one_of(convolutions([torch.float64]), products([torch.float64])))
def test_the_tuners_reference_agrees_with_torch(case):
    problem = mp.explain(case.ours, *case.tensors(), **case.options).problem
    inputs = KnownAnswer(problem)
    output = prepared.build(problem, candidates.torch_trial(problem).plan)(*inputs.operands)
    verdict = inputs.compare(output, transform=False)
    assert verdict.complaint is None
    assert verdict.error < 1e-12


@pytest.mark.parametrize("name", ["im2col", "winograd_f23", "winograd_f43"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("block_bytes", [1, 100_000, 700_000])
def test_blocks_of_any_size_fit_together(name, memory_format, block_bytes, monkeypatch):
    monkeypatch.setitem(im2col._BLOCK_BYTES, "cpu", block_bytes)
    monkeypatch.setattr(winograd, "_BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(winograd, "_FEWEST_TILES_AT_ONCE", 1)
    x = torch.randn(5, 32, 19, 10).contiguous(memory_format=memory_format)
    w, b = torch.randn(33, 32, 3, 3), torch.randn(33)
    mp.configure(force=name)
    assert mp.explain(mp.conv2d, x, w, b, padding=1).chosen == name
    assert_near(mp.conv2d(x, w, b, padding=1), F.conv2d(x.double(), w.double(), b.double(), 1, 1))


@given(st.integers(1, 50), st.integers(1, 50), st.integers(0, 3000))
def test_a_block_never_exceeds_what_fits(images, rows, fit):
    block_images, block_rows = common.block_size(images, rows, fit)
    assert 1 <= block_images * block_rows <= max(fit, 1)


def test_im2col_memory_does_not_grow_with_the_image():
    def workspace(size):
        x, w = torch.empty(1, 3, size, size), torch.empty(8, 3, 15, 15)
        return im2col.Im2col().workspace_bytes(mp.explain(mp.conv2d, x, w).problem)

    assert workspace(600) < 1.5 * workspace(150)


def test_an_algorithm_that_the_build_lacks_is_not_listed(conv):
    mp.set_execution_strategy("PROFILE")
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        names = [trial.name for trial in mp.explain(mp.conv2d, *conv).trials]
    assert "im2col" in names
    assert not any("onednn" in name for name in names)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_no_candidate_gives_onednn_a_layout_that_hangs_it(dtype):
    x, w = torch.randn(1, 8, 3, 60).to(dtype), torch.randn(8, 1, 3, 15).to(dtype)
    layer = mp.Conv2d(8, 8, (3, 15), groups=8, bias=False, dtype=dtype).requires_grad_(False)
    layer.weight.copy_(w)
    expected = torch.conv2d(x.double(), w.double(), groups=8)
    faulthandler.dump_traceback_later(120, exit=True)  # no signal gets through such a hang
    try:
        for trial in candidates.by_name(mp.explain(layer, x).problem, "*"):
            with mp.options(force=trial.name):
                assert_near(layer(x), expected)
        assert_near(mp.optimize(torch.nn.Sequential(layer).eval(), (x,))(x), expected)
    finally:
        faulthandler.cancel_dump_traceback_later()
