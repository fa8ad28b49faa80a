"""A routed call that torch keeps."""

import sys

import pytest
import torch
import torch.nn.functional as F
from support import assert_near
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
