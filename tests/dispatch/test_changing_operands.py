"""Training on our own kernels, and complex products, as a user meets them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from conftest import BUILT_IN
from support import assert_near, keep_only, output_of, run_python, start_python, trials
from torch import nn

import megapick as mp
from megapick.algorithms.compiled import packing_gemm
from megapick.dispatch import training_cost
from megapick.runtime import registry

LAYERS = {
    "c_winograd_gradient": lambda: nn.Conv2d(32, 2 * 171, 3, padding=1, groups=2),
    "c_weight_gradient": lambda: nn.Conv2d(32, 20, 1, stride=2),
    "c_depthwise_gradient": lambda: nn.Conv2d(32, 32, 5, 2, 2, groups=32),
    "c_stencil": lambda: nn.ConvTranspose2d(32, 16, 4, 2, 1, groups=16),
    "c_planar": lambda: nn.ConvTranspose2d(32, 24, 1, 2),
    "c_depthwise": lambda: nn.ConvTranspose2d(32, 32, 3, 2, groups=32),
    "c_packing_gemm": lambda: nn.Linear(13, 70),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_gradients_agree_with_float64(name):
    mp.configure(force=name)
    layer, x = LAYERS[name](), torch.randn(3, 32, 10, 13, requires_grad=True)
    exact, wide = copy.deepcopy(layer).double(), x.detach().double().requires_grad_()
    with mp.routing():
        reports = mp.explain_model(lambda: layer(x).square().sum().backward()).reports
    assert name in [report.chosen.partition(":")[0] for report in reports]
    exact(wide).square().sum().backward()
    for ours, expected in zip((x, *layer.parameters()), (wide, *exact.parameters()), strict=True):
        assert_near(ours.grad, expected.grad)


def test_the_biass_gradient_takes_no_pass_of_its_own(monkeypatch):
    mp.configure(force="c_*")
    layer, x = mp.Conv2d(8, 16, 3), torch.randn(2, 8, 9, 9)
    layer(x).backward(torch.ones(2, 16, 7, 7))
    monkeypatch.setattr(torch.Tensor, "sum", None)
    layer(x).backward(torch.ones(2, 16, 7, 7))
    assert layer.bias.grad.unique().tolist() == [2 * 98]


def test_a_huge_sum_keeps_its_digits():
    mp.configure(force="c_packing_gemm")
    x = torch.rand(1_000_003, 5)
    exact = x.double().T @ x.double()
    assert ((mp.mm(x.T, x) - exact) / exact).abs().max() < 3e-7


def test_two_processes_that_share_a_store_get_equal_gradients():
    code = """
        import xxhash
        torch.manual_seed(0)
        nn = torch.nn
        depthwise = nn.Conv2d(32, 32, 3, 2, groups=32)
        model = nn.Sequential(nn.Conv2d(16, 32, 3), depthwise, nn.Linear(9, 9))
        with mp.execution_strategy("PROFILE_REPRODUCIBLE"), mp.routing():
            model(torch.randn(4, 16, 22, 22)).square().sum().backward()
        print([xxhash.xxh64_hexdigest(p.grad.numpy()) for p in model.parameters()])
    """
    first, second = map(output_of, [start_python(code), start_python(code)])
    assert first == second


@pytest.mark.parametrize(("node_seconds", "keeps_node"), [(1e-4, True), (1e-2, False)])
def test_a_gain_must_repay_the_autograd_node(node_seconds, keeps_node, clock, conv, monkeypatch):
    monkeypatch.setattr(training_cost, "node_seconds", lambda: node_seconds)
    clock.candidate("quick", 0.5e-3)
    x, w = conv[0], conv[1].requires_grad_()
    mp.conv2d(x, w).sum().backward()
    assert ("Convolution" not in mp.conv2d(x, w).grad_fn.name()) == keeps_node


def test_a_gradients_kernel_can_be_forced_on_megapicks_own_function(conv):
    mp.configure(force="c_weight_gradient")
    x, w = conv[0], conv[1].requires_grad_()
    reports = mp.explain_model(lambda: mp.conv2d(x, w).sum().backward()).reports
    assert [report.chosen for report in reports] == ["torch", "c_weight_gradient"]


@pytest.mark.parametrize(
    ("name", "dtype", "counts"),
    [
        ("c_packing_gemm", torch.float32, (64, 40, 4)),
        ("c_complex_gemm", torch.complex64, (512, 200, 40)),
    ],
)
def test_few_rows_do_not_reuse_a_kernel_that_packs_on_every_call(
    name, dtype, counts, clock, monkeypatch
):
    kernel = BUILT_IN[None, name]
    registry.add(kernel)
    prepare = kernel.prepare
    monkeypatch.setattr(
        kernel, "prepare", lambda p: lambda *operands: clock.charge(1e-4) or prepare(p)(*operands)
    )
    left, right = torch.randn(512, 32, dtype=dtype), torch.randn(32, 32, dtype=dtype)
    calls = (mp.explain_model(mp.mm, left[:rows], right) for rows in counts)
    assert [call.reports[0].chosen for call in calls] == [name, name, "torch"]


def test_a_complex_product_is_batch_invariant():
    mp.configure(batch_invariant=True)
    left, right = torch.randn(130, 70, dtype=torch.cfloat), torch.randn(70, 37, dtype=torch.cfloat)
    assert torch.equal(mp.matmul(left, right)[5:6], mp.matmul(left[5:6], right))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("matmul", [(2, 1, 17, 33), (3, 33, 5)]),
        ("linear", [(4, 7, 19), (21, 19), (21,)]),
        ("mm", [(1, 1), (1, 1)]),
    ],
)
def test_a_complex_product_is_verified_and_right(name, shapes, dtype):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    operands = [torch.randn(shape, dtype=dtype) for shape in shapes]
    found = trials(mp.explain(getattr(mp, name), *operands))
    assert [name for name in found if found[name].is_verified] == ["torch", "c_complex_gemm"]
    mp.configure(force="c_complex_gemm")
    expected = (getattr(F, name, None) or torch.matmul)(*(t.cdouble() for t in operands))
    assert_near(*map(torch.view_as_real, (getattr(mp, name)(*operands), expected)))


def test_a_wrong_imaginary_part_is_found_out(monkeypatch):
    keep_only("torch", "c_complex_gemm")
    mp.set_execution_strategy("PROFILE")
    prepare, signs = packing_gemm.PackingGemm.prepare, torch.tensor([1, -1]).repeat(8)
    monkeypatch.setattr(
        packing_gemm.PackingGemm,
        "prepare",
        lambda *args: lambda *operands: prepare(*args)(*operands) * signs,
    )
    a = torch.randn(8, 8, dtype=torch.complex64)
    assert trials(mp.explain(mp.mm, a, a))["c_complex_gemm"].status == "wrong"


def test_complex_gradients_and_conjugates_are_torchs():
    mp.configure(force="c_complex_gemm")
    a, b = (torch.randn(3, 3, dtype=torch.complex128, requires_grad=True) for _ in "ab")
    with mp.routing():
        assert torch.autograd.gradcheck(lambda a, b: a @ b.mH @ b, (a, b))
    with torch.no_grad():
        for right in b, b.conj():
            torch.testing.assert_close(mp.mm(a, right), a @ right)


def test_timing_the_autograd_node_imports_no_sympy():
    code = """
import sys
from megapick.dispatch import training_cost
training_cost.node_seconds()
print("sympy" in sys.modules)
"""
    assert run_python(code).strip() == "False"
