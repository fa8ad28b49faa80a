"""A wrong candidate never wins, however fast."""

import pytest
import torch
import torch.nn.functional as F
from cases import FLOATS, convolutions, products
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, trials

import megapick as mp
from megapick.core import operators
from megapick.dispatch import call_cache
from megapick.tuning import known_answer
from megapick.tuning.known_answer import KnownAnswer


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(st.one_of(convolutions(), products()), st.integers(0, 1 << 30))
def test_any_one_wrong_element_is_caught(case, position):
    problem = mp.explain(case.ours, *case.tensors(), **case.options).problem
    inputs = KnownAnswer(problem)
    doubles = [t if t is None else t.double() for t in inputs.operands]
    output = operators.torch_runner(problem)(*doubles).to(case.dtype).contiguous()
    assert inputs.compare(output, transform=False).complaint is None
    slip = {torch.float64: 1e-11, torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.2}
    output.view(-1)[position % output.numel()] += slip[case.dtype] * max(1, output.abs().max() / 2)
    assert "differs" in inputs.compare(output, transform=False).complaint


def corrupt_corner(*args):
    output = F.conv2d(*args)
    output[-1, -1, -1, -1] += 0.25
    return output


def swap_channels(x, w, *rest):
    order = list(range(len(w)))
    order[3], order[67] = 67, 3
    return F.conv2d(x, w[order], *rest)


def wrong_border(x, w, bias, stride, padding, *rest):
    return F.conv2d(F.pad(x, (1, 1, 1, 1), "replicate"), w, bias, stride, 0, *rest)


def ignore_bias(x, w, bias, *rest):
    return F.conv2d(x, w, None, *rest)


def leave_one_unwritten(*args):
    right = F.conv2d(*args)
    output = torch.empty_like(right)
    output.view(-1)[1:] = right.view(-1)[1:]
    return output


def change_input(x, *rest):
    output = F.conv2d(x, *rest)
    x[0, 0, 0, 0] += 1
    return output


def overrun_output(*args):
    right = F.conv2d(*args)
    output = torch.empty_like(right).copy_(right)
    output.as_strided((1,), (1,), output.storage_offset() + output.numel()).zero_()
    return output


def reuse_buffer(*args, kept={}):  # noqa: B006
    right = F.conv2d(*args)
    return kept.setdefault(right.dtype, right).copy_(right)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (corrupt_corner, "differs from float64"),
        (swap_channels, "differs from float64"),
        (wrong_border, "differs from float64"),
        (ignore_bias, "differs from float64"),
        (leave_one_unwritten, "unwritten"),
        (change_input, "changed its inputs"),
        (overrun_output, "wrote outside"),
        (reuse_buffer, "same buffer"),
        (lambda *args: F.conv2d(*args)[:, :, 1:], "shape"),
        (lambda *args: F.conv2d(*args).to(torch.complex64), "complex64"),
        (lambda *args: None, "NoneType"),
        (lambda *args: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_candidate_is_disqualified_with_its_reason(function, reason, dtype, clock):
    x, w, b = (torch.randn(s).to(dtype) for s in [(2, 8, 14, 14), (128, 8, 3, 3), (128,)])
    before = x.clone()
    clock.candidate("faulty", 1e-6, function)
    clock.candidate("sound", 1e-4)
    report = mp.explain(mp.conv2d, x, w, b, padding=1)
    assert trials(report)["faulty"].status in ("wrong", "failed")
    assert reason in trials(report)["faulty"].reason
    assert report.chosen == "sound"
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    ("dtype", "narrower"), [(torch.float32, torch.float16), (torch.float64, torch.float32)]
)
def test_narrower_arithmetic_is_wrong(dtype, narrower, conv, clock):
    clock.candidate("cheap", 1e-6, lambda x, w, *r: F.conv2d(x.to(narrower).to(dtype), w, *r))
    report = mp.explain(mp.conv2d, *(tensor.to(dtype) for tensor in conv))
    assert trials(report)["cheap"].status == "wrong"


def test_candidates_meet_the_real_strides(conv, clock):
    def assume_contiguous(x, *rest):
        return F.conv2d(x.as_strided(x.shape, torch.empty(x.shape).stride()), *rest)

    clock.candidate("naive", 1e-6, assume_contiguous)
    x, w = conv
    assert mp.explain(mp.conv2d, x, w).chosen == "naive"
    assert mp.explain(mp.conv2d, x.transpose(2, 3), w).chosen == "torch"


@pytest.fixture
def broken_torch(monkeypatch):
    right = torch.convolution
    monkeypatch.setattr(torch, "convolution", lambda *args: right(*args) * 1.01)


def test_a_verified_candidate_beats_a_wrong_torch_at_any_speed(conv, clock, broken_torch):
    clock.candidate("slow", 0.1)
    report = mp.explain(mp.conv2d, *conv)
    assert (report.chosen, trials(report)["torch"].status) == ("slow", "wrong")


def test_if_none_passes_torch_runs_with_one_warning(conv, clock, broken_torch):
    with pytest.warns(mp.MegapickWarning, match="no candidate passed") as caught:
        results = [mp.conv2d(*conv, padding=padding) for padding in (0, 1, 0)]
    assert len(caught) == 1
    assert_near(results[0], F.conv2d(*conv))


def test_no_algorithm_stands_in_for_a_layout_that_was_not_foreseen(conv, clock, monkeypatch):
    right = torch.convolution
    monkeypatch.setattr(torch, "convolution", lambda *args: right(*args).mT.contiguous().mT)
    clock.candidate("quick", 1e-6)
    with pytest.warns(mp.MegapickWarning, match="no candidate passed"):
        assert mp.explain(mp.conv2d, *conv).chosen == "torch"


def test_the_users_own_data_plays_no_part(conv, clock):
    clock.candidate("quick", 1e-6)
    x, w = conv
    assert mp.explain(mp.conv2d, x * float("nan"), w).chosen == "quick"


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64])
def test_integer_products_are_verified_exactly(dtype):
    mp.set_execution_strategy("PROFILE")
    mp.register("matmul", name="off_by_one")(lambda a, b: a @ b + 1)
    a = torch.ones(40, 40, dtype=dtype)
    found = trials(mp.explain(mp.matmul, a, a))
    assert (found["torch"].error, found["off_by_one"].status) == (0, "wrong")


def test_the_reference_for_large_filters_agrees_with_torch():
    x, w = torch.randn(3, 2, 40, 37).double(), torch.randn(4, 1, 11, 10).double()
    options = {"stride": (2, 1), "padding": (3, 0), "dilation": (1, 2), "groups": 2}
    problem = mp.explain(mp.conv2d, x, w, **options).problem
    assert_near(
        operators.OPERATORS["conv"].reference(problem, (x, w), x.dtype), F.conv2d(x, w, **options)
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(st.one_of(convolutions([torch.float64]), products([torch.float64])), st.integers(1, 300))
def test_the_reference_is_the_same_piece_by_piece(case, piece):
    with (
        call_cache.listening() as heard,
        mp.execution_strategy("PROFILE"),
        mp.options(on_miss="heuristic"),
    ):
        tensors = [t if t is None else t.requires_grad_() for t in case.tensors()]
        case.ours(*tensors, **case.options).sum().backward()
    with pytest.MonkeyPatch.context() as patch:
        for module in (operators.matmul, operators.convolution_reference, known_answer):
            patch.setattr(module, "PIECE", piece * 10)
        for choice in filter(None, (call.choice for call in heard)):
            inputs = KnownAnswer(choice.problem)
            output = operators.torch_runner(choice.problem)(*inputs.operands)
            assert inputs.compare(output, transform=False).complaint is None
