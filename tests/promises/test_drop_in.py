"""Same results, formats and errors as torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import convolutions, products
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, layout
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import megapick as mp
from megapick.dispatch import proxy
from megapick.tuning.picking import OUTCLASSED

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error)


def assert_same_outcome(ours, torchs):
    if isinstance(torchs, type):
        assert ours is torchs
    else:
        assert (ours.dtype, ours.shape, ours.layout) == (torchs.dtype, torchs.shape, torchs.layout)
        assert_near(ours.to_dense(), torchs.to_dense())


@given(st.one_of(convolutions(), products()))
def test_profile_gives_torchs_result(case):
    mp.set_execution_strategy("PROFILE")
    mp.configure(timed_runs=1)
    tensors = case.tensors()
    ours, torchs = case.ours(*tensors, **case.options), case.torchs(*tensors, **case.options)
    assert_near(ours, case.in_float64(tensors))
    assert (ours.dtype, layout(ours)) == (torchs.dtype, layout(torchs))


@pytest.mark.filterwarnings("ignore:.*torch is denied")
@given(st.one_of(convolutions([torch.float32]), products([torch.float32])), st.data())
def test_a_spoilt_call_does_what_torch_does(case, data):
    mp.configure(deny="torch")  # so that a call that slips through is not saved by torch
    tensors, options = case.tensors(), dict(case.options)
    index = data.draw(st.sampled_from([i for i, t in enumerate(tensors) if t is not None]))
    tensor = tensors[index]
    axis = data.draw(st.integers(0, tensor.dim() - 1))
    spoilt = [tensor.double(), tensor[None], tensor[0], tensor.narrow(axis, 0, 0), None, 3]
    spoilt += [tensor.narrow(axis, 0, 1), torch.cat([tensor, tensor], axis)]
    if options and data.draw(st.booleans()):
        values = [0, -1, 2, 7, 1.0, True, None, (), (1,) * 4, [2], "same", "valid", "full"]
        options[data.draw(st.sampled_from(sorted(options)))] = data.draw(st.sampled_from(values))
    else:
        tensors[index] = data.draw(st.sampled_from(spoilt))
    torchs = outcome(case.torchs, *tensors, **options)
    for _ in range(2):
        assert_same_outcome(outcome(case.ours, *tensors, **options), torchs)


@pytest.mark.parametrize("force", ["torch", "im2col"])
@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"stride": 1}, {"stride": 1.0}),
        ({"stride": 1}, {"stride": True}),
        ({"padding": (1, 1)}, {"padding": (1.0, 1.0)}),
        ({"groups": 1}, {"groups": 1.0}),
        ({"dilation": [1, 1]}, {"dilation": [1.0, 1]}),
        ({"stride": 2}, {"stride": np.int64(2)}),
    ],
)
def test_a_warm_cache_does_not_excuse_a_wrong_type(good, bad, force, conv):
    mp.configure(force=force)
    assert mp.explain(mp.conv2d, *conv, **good).chosen == force
    mp.conv2d(*conv, **good)
    assert_same_outcome(outcome(mp.conv2d, *conv, **bad), outcome(F.conv2d, *conv, **bad))


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:.*nested tensors")
@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
        torch._neg_view,
        lambda tensor: tensor.as_subclass(Tagged),
        lambda tensor: tensor[:0],
        lambda tensor: torch.nested.nested_tensor([tensor, tensor[1:]]),
    ],
)
def test_what_is_not_covered_goes_to_torch(change):
    mp.configure(force="swapped")
    a, b = torch.randn(4, 4), torch.randn(4, 4)
    mp.linear(a, b)
    assert mp.explain(outcome, mp.linear, change(a), b).problem is None
    ours, torchs = outcome(mp.linear, change(a), b), outcome(F.linear, change(a), b)
    assert type(ours) is type(torchs)
    if isinstance(torchs, type) or not torchs.is_nested:
        assert_same_outcome(ours, torchs)


def test_meta_complex_and_out():
    a = torch.randn(4, 4)
    assert mp.matmul(a.to("meta"), a.to("meta")).is_meta
    assert torch.equal(mp.mm(a * 1j, a * 1j), torch.mm(a * 1j, a * 1j))
    out = torch.empty(0)
    assert mp.matmul(a, a, out=out) is out
    assert torch.equal(out, a @ a)
    assert torch.equal(
        mp.addmm(a, a, a, beta=0.5, alpha=2), torch.addmm(a, a, a, beta=0.5, alpha=2)
    )


def test_matmul_transposes():
    a, b, v = torch.randn(2, 5, 3), torch.randn(4, 5), torch.randn(5)
    assert_near(mp.matmul(a, b, transpose_a=True, transpose_b=True), a.mT @ b.T)
    assert_near(mp.matmul(v, b, transpose_a=True, transpose_b=True), v @ b.T)


@given(st.one_of(convolutions(), products()))
def test_autocast_casts_as_torch_does(case):
    mp.configure(force="half_as_float32")
    tensors = case.tensors()
    with torch.autocast("cpu", torch.bfloat16):
        ours, torchs = case.ours(*tensors, **case.options), case.torchs(*tensors, **case.options)
    assert (ours.dtype, layout(ours)) == (torchs.dtype, layout(torchs))
    assert_near(ours, case.in_float64([t if t is None else t.to(ours.dtype) for t in tensors]))


@pytest.mark.parametrize("force", ["im2col", "pointwise_gemm", "patches_as_gemm"])
def test_an_output_is_the_callers_own(force):
    mp.configure(force=force)
    x, w = torch.randn(1, 4, 5, 5), torch.randn(6, 4, 1, 1)
    first = mp.conv2d(x, w)
    kept = first.clone()
    mp.conv2d(-x, w)
    assert torch.equal(first, kept)
    assert first._base is None


def test_modes_and_tracers_see_torchs_operator(conv):
    mp.configure(force="im2col")
    mp.conv2d(*conv)
    with FlopCounterMode(display=False) as counter:
        mp.conv2d(*conv)
    assert list(counter.get_flop_counts()["Global"]) == [torch.ops.aten.convolution]
    assert torch.conv2d in [
        n.target for n in torch.fx.symbolic_trace(lambda x, w: mp.conv2d(x, w)).graph.nodes
    ]


def test_a_default_device_or_dtype_does_not_switch_megapick_off(conv):
    mp.set_execution_strategy("PROFILE")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            report = mp.explain(mp.conv2d, *conv)
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(report.trials) > 2
    assert all(trial.is_verified or trial.reason == OUTCLASSED for trial in report.trials)


def test_without_transforms_zeros_and_nans_stay_in_place():
    mp.configure(allow_transforms=False, force="winograd_f43")
    x, w = torch.zeros(1, 32, 12, 12), torch.randn(32, 32, 3, 3)
    x[0, 0, 5, 5], x[0, 0, 9, 9] = float("nan"), 1
    ours, torchs = mp.conv2d(x, w), F.conv2d(x, w)
    assert torch.equal(ours.isnan(), torchs.isnan())
    assert torch.equal(ours == 0, torchs == 0)


def test_a_warm_call_still_follows_grad_mode_and_autocast():
    mp.configure(force="swapped")
    x, w = torch.randn(3, 4), torch.randn(5, 4, requires_grad=True)
    for _ in range(2):
        with torch.no_grad():
            assert not mp.linear(x, w).requires_grad
        assert mp.linear(x, w).requires_grad
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cpu", dtype):
                assert mp.linear(x, w).dtype == dtype


def test_a_tensor_times_itself_is_a_hit_too(monkeypatch):
    a = torch.randn(3, 3)
    mp.matmul(a, a)
    monkeypatch.setattr(proxy, "_miss", None)
    assert torch.equal(mp.matmul(a, a), a @ a)


@pytest.mark.parametrize("mode", [FakeTensorMode, FlopCounterMode])
def test_a_mode_sees_torchs_operator_after_a_hit(mode):
    calls = []
    mp.register("linear", name="own")(lambda *a: calls.append(1) or F.linear(*a))
    mp.configure(force="own")
    x, w = torch.randn(3, 4), torch.randn(5, 4)
    mp.linear(x, w)
    calls.clear()
    with mode(allow_non_fake_inputs=True) if mode is FakeTensorMode else mode(display=False):
        assert mp.linear(x, w).shape == (3, 5)
    make_fx(lambda x: mp.linear(x, w))(x)
    assert not calls


@pytest.mark.filterwarnings("ignore:.*(nested|Sparse)")
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(
    "change",
    [lambda t: torch.nested.nested_tensor([t]), torch.Tensor.to_sparse_csr, torch.Tensor.to_sparse],
)
def test_a_tensor_with_no_strides_after_a_hit_goes_to_torch(change, place):
    operands = [torch.randn(4, 4) for _ in range(3)]
    mp.linear(*operands), mp.addmm(*operands)
    operands[place] = change(operands[place])

    def result(function):
        try:
            return function(*operands).dtype
        except (RuntimeError, IndexError) as error:
            return type(error)

    assert [result(mp.linear), result(mp.addmm)] == [result(F.linear), result(torch.addmm)]


def test_a_sparse_gradient_is_taken():
    mp.configure(force="swapped")
    x, w = torch.randn(2, 3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    grad = torch.randn(2, 3, 4)
    for incoming in (grad, grad.to_sparse()):
        assert_near(torch.autograd.grad(mp.linear(x, w), x, incoming)[0], grad @ w)
