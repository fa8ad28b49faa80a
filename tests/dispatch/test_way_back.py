"""A routed call that torch keeps."""

import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F
from support import Net, assert_near
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import megapick as mp
from megapick.dispatch import call_cache, routing

CALLS = {
    "linear": lambda a: F.linear(a, a[0]),
    "linear that copies": lambda a: F.linear(a.transpose(0, 1), a[0], a[0, 0]),
    "matmul": lambda a: a @ a,
    "addmm": lambda a: torch.addmm(a[0], a[1], a[2], beta=2, alpha=3),
    "addmm_": lambda a: a[0].clone().addmm_(a[1], a[2]),
    "out": lambda a: torch.mm(a[0], a[1], out=torch.empty(4, 4)),
    "conv": lambda a: F.conv2d(a, a[None, :, :3, :3], padding="same"),
    "conv1d": lambda a: F.conv1d(a, a[..., :3], a[0, 0]),
    "conv_transpose": lambda a: F.conv_transpose1d(a, a, stride=2),
    "attention": lambda a: F.scaled_dot_product_attention(*[a[None]] * 3, a[0] > -1, scale=0.3),
}


@pytest.fixture
def enabled():
    yield mp.enable
    mp.disable()


def with_entries(call):
    """Its result, and how often torch's dispatcher entered Python for it."""
    entries = []

    def note(frame, event, _):
        code = frame.f_code
        if event == "call" and (code.co_filename, code.co_name) == (routing.__file__, "kernel"):
            entries.append(frame.f_back.f_code.co_name != "kernel")

    sys.setprofile(note)
    try:
        return call(), sum(entries)
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CALLS)
def test_inference_enters_python_once_and_has_torchs_bits(name, mode, enabled):
    a, call = torch.randn(4, 4, 4), CALLS[name]
    with mode():
        expected = call(a)
        enabled()
        call(a)
        actual, entries = with_entries(lambda: call(a))
        assert torch.empty(1, device="meta").is_meta  # so the thread has its keys back
    assert entries == 1
    assert torch.equal(actual, expected)
    assert (actual.stride(), actual.is_inference()) == (expected.stride(), expected.is_inference())


@pytest.mark.parametrize("name", ["linear", "matmul", "conv"])
@torch.no_grad()
def test_a_tangent_and_a_mode_still_see_it(name, enabled):
    a, call = torch.randn(4, 4, 4), CALLS[name]

    def seen():
        call(a)
        with FlopCounterMode(display=False) as counter:
            call(a)
        with forward_ad.dual_level():
            dual = call(forward_ad.make_dual(a, a.sin()))
            return counter.get_total_flops(), forward_ad.unpack_dual(dual).tangent

    flops, tangent = seen()
    enabled()
    assert seen()[0] == flops
    assert_near(seen()[1], tangent)


@torch.no_grad()
def test_a_subclass_sees_it_once(enabled):
    seen = []

    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    heads = torch.randn(1, 2, 3, 4).as_subclass(Noting)
    enabled()
    result = F.scaled_dot_product_attention(heads, heads, heads)
    assert (seen, type(result)) == ([F.scaled_dot_product_attention], Noting)


@torch.no_grad()
def test_kernels_that_disable_had_to_leave_do_not_hide_a_call_from_routing(enabled, monkeypatch):
    layer, x = torch.nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 3, 8)
    enabled()
    with monkeypatch.context() as patch:
        patch.setattr(routing.threading, "active_count", lambda: 2)
        mp.disable()
    with mp.routing(), call_cache.listening() as heard:
        layer(x, x, x)
    assert any(call.choice and 24 in call.choice.problem.weight.shape for call in heard)


@pytest.mark.parametrize("is_for_process", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_its_result_is_a_view_only_if_torchs_is(name, is_for_process, enabled):
    a, call = torch.randn(4, 4, 4), torch.no_grad()(CALLS[name])
    expected = call(a)
    with contextlib.nullcontext(enabled()) if is_for_process else mp.routing():
        actual = [call(a), call(a)]
    for result in actual:
        assert result._is_view() <= expected._is_view()
        assert name not in ("addmm_", "out") or result._version == expected._version


SYMBOLIC = {
    "attention": lambda a: F.scaled_dot_product_attention(*[a[:, None]] * 3),
    "einsum": lambda a: torch.einsum("bij,bij->bi", a, a),
    "bilinear": lambda a: F.bilinear(a, a, torch.ones(3, 4, 4)),
    "batch_norm": lambda a: F.batch_norm(a.mT, None, None, training=True),
    "baddbmm": lambda a: torch.baddbmm(a, a, a.new_ones(a.shape[0], 4, 4), alpha=2),
    "baddbmm_": lambda a: a.clone().baddbmm_(a, a.new_ones(a.shape[0], 4, 4)),
    "linear": lambda a: F.linear(a, torch.ones(3, 4)),
}


@pytest.mark.parametrize("is_for_process", [False, True])
@pytest.mark.parametrize("name", SYMBOLIC)
def test_an_export_keeps_its_range_of_sizes(name, is_for_process, enabled):
    model, larger = Net(lambda _, a: SYMBOLIC[name](a)), torch.randn(300, 40, 4)
    axes = {axis: torch.export.Dim(f"axis{axis}", min=2, max=8192) for axis in (0, 1)}
    with contextlib.nullcontext(enabled()) if is_for_process else mp.routing():
        exported = torch.export.export(model, (torch.randn(3, 5, 4),), dynamic_shapes=((axes,),))
    assert_near(exported.module()(larger), model(larger))
