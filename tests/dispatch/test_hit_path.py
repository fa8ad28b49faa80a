"""What a cache hit must notice, with the launch in C and in Python."""

import contextlib
import gc
import sys
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_near, setting
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import megapick as mp
from megapick.dispatch import call_cache
from megapick.runtime import launch_extension, prepared, torch_internals


@pytest.fixture(autouse=True, params=["C", "Python"])
def launch(request, monkeypatch):
    if request.param == "C":
        assert prepared.launch_in_c, "install again, to build launch.c"
    else:
        monkeypatch.setattr(prepared, "launch_in_c", None)


@pytest.fixture
def misses(monkeypatch):
    seen, real = [], torch_internals.why_not_plain
    monkeypatch.setattr(torch_internals, "why_not_plain", lambda *a: seen.append(1) or real(*a))
    return seen


def missed(misses, call):
    misses.clear()
    with contextlib.suppress(RuntimeError, TypeError):
        call()
    return bool(misses)


OTHER_KEYS = [
    lambda x: x.double(),
    lambda x: x.int(),
    lambda x: x[:1],
    lambda x: x.as_strided(x.shape, (9, 1, 3, 1)),  # the same, but for an axis of size 1
    lambda x: x.mT,
    lambda x: x.to("meta"),
    lambda x: x.to_sparse(),
    lambda x: x.to_mkldnn(),
]
OTHER_GUARDS = [lambda x: x.clone().requires_grad_(), torch._neg_view]


@pytest.mark.parametrize(
    ("force", "change"),
    [*((None, one) for one in OTHER_KEYS), *(("swapped", one) for one in OTHER_GUARDS)],
)
@pytest.mark.parametrize("place", range(2))
def test_an_operand_is_not_taken_for_a_different_one(force, change, place, misses):
    mp.configure(force=force)
    operands = [torch.randn(2, 1, 3, 3), torch.randn(2, 1, 3, 3)]
    assert [missed(misses, lambda: mp.matmul(*operands)) for _ in range(3)] == [True, False, False]
    operands[place] = change(operands[place])
    assert missed(misses, lambda: mp.matmul(*operands))


@pytest.mark.parametrize("force", [None, "im2col"])
@pytest.mark.parametrize("stride", [1.0, True, (1.0, 1), (1, 1, 1), (), np.ones(2), "1", None])
def test_an_argument_that_torch_refuses_is_refused_after_a_hit(force, stride, conv):
    mp.configure(force=force)
    for valid in (1, (1, 1)):
        mp.conv2d(*conv, stride=valid)
    with pytest.raises((TypeError, RuntimeError)) as torchs:
        F.conv2d(*conv, stride=stride)
    with pytest.raises(torchs.type):
        mp.conv2d(*conv, stride=stride)


@pytest.mark.parametrize("force", [None, "im2col"])
def test_each_argument_counts(force, conv, misses):
    mp.configure(force=force)
    cases = [{}, {"stride": (1, 2)}, {"padding": [0, 1]}, {"padding": "same"}, {"dilation": 2}]
    cases += [{"bias": torch.randn(6)}]
    for is_first in (True, False):
        for given in cases:
            misses.clear()
            assert_near(mp.conv2d(*conv, **given), F.conv2d(*conv, **given))
            assert bool(misses) == is_first


def test_a_list_of_any_class_may_change_between_calls(conv):
    class Sizes(list):
        pass

    mp.configure(force="im2col")
    stride = Sizes([1, 1])
    mp.conv2d(*conv, stride=stride)
    stride[0] = 2
    assert_near(mp.conv2d(*conv, stride=stride), F.conv2d(*conv, stride=(2, 1)))


@pytest.mark.parametrize(
    ("force", "scope"),
    [
        (None, lambda: torch.autocast("cpu")),
        (None, lambda: setting(torch.backends.mkldnn, "deterministic", True)),
        ("im2col", lambda: setting(torch.backends.mkldnn, "enabled", False)),
        ("im2col", forward_ad.dual_level),
        ("im2col", lambda: FlopCounterMode(display=False)),
    ],
)
def test_a_change_of_torchs_state_is_noticed(force, scope, conv, misses):
    mp.configure(force=force)
    mp.conv2d(*conv)
    with scope():
        assert missed(misses, lambda: mp.conv2d(*conv))
    assert not missed(misses, lambda: mp.conv2d(*conv))


def test_a_view_of_a_parameter_and_an_odd_address_are_other_calls(misses):
    mp.set_execution_strategy("HEURISTIC_REPRODUCIBLE")
    x, frozen = torch.randn(3, 4), torch.nn.Parameter(torch.randn(4, 4), requires_grad=False)
    others = [torch.randn(4, 4), frozen.view(4, 4), torch.randn(17)[1:].view(4, 4)]
    seen = [missed(misses, lambda other=other: mp.mm(x, other)) for other in others * 2]
    assert seen == [True] * 3 + [False] * 3


def test_a_lookup_touches_no_storage(conv, capfd):
    clone = torch._lazy_clone(conv[1])
    mp.conv2d(conv[0], clone)
    assert torch._C._is_cow_tensor(clone)
    # These have none, and torch's C functions would be slow to say so, or say it aloud.
    mp.conv2d(*(tensor.to("meta") for tensor in conv))
    assert_near(torch.vmap(mp.conv2d, (0, None))(*conv), F.conv2d(*conv))
    assert not capfd.readouterr().err


def test_symbolic_sizes_go_to_torch(capfd):
    def functional(a, b):
        return torch.func.functionalize(mp.mm)(a, b)

    a, b = torch.randn(3, 4), torch.randn(4, 5)
    assert_near(make_fx(functional, tracing_mode="symbolic")(a, b)(a, b), a @ b)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("offset", [0, 16])
@pytest.mark.parametrize("place", range(3))
def test_a_freed_operand_raises(place, offset, capfd):
    mp.configure(force="c_few_rows")
    flat = [torch.randn(offset + count) for count in (40, 1600, 40)]
    x, weight, bias = (tensor[offset:] for tensor in flat)
    operands = (x[None], weight.view(40, 40), bias)
    assert mp.explain(mp.linear, *operands).chosen.startswith("c_few_rows")
    mp.linear(*operands)
    flat[place].untyped_storage().resize_(0)
    with pytest.warns(mp.MegapickWarning, match="freed"), pytest.raises(RuntimeError):
        mp.linear(*operands)
    assert not capfd.readouterr().err


def test_a_kernel_gets_its_operands_laid_out():
    mp.configure(force="c_gemm")
    layer, x = mp.Linear(40, 24).requires_grad_(False), torch.randn(40, 40)
    with call_cache.listening() as heard:
        layer(x)
    run, expected = heard[0].choice.runner, F.linear(x.double(), layer.weight.double())
    spaced = layer.bias.repeat_interleave(2)[::2]
    for input, bias in [(x, layer.bias), (x.T.contiguous().T, layer.bias), (x, spaced)]:
        assert_near(run(input, layer.weight, bias), expected + layer.bias)


@pytest.mark.parametrize("force", ["im2col", "c_direct"])
def test_no_reference_is_kept_or_lost(force, conv):
    mp.configure(force=force)
    view, stride = torch.randn(6, 4, 3, 3)[:], [1, 1]
    layer = mp.Conv2d(4, 6, 3)
    held = (*conv, view, view._base, stride, torch.Tensor, mp.core.state.current)

    def calls():
        for _ in range(1000):
            mp.conv2d(*conv, stride=stride), layer._conv_forward(conv[0], view, None)
            mp.mm(conv[0][0, 0].to_sparse(), conv[0][0, 0])
        gc.collect()
        return [sys.getrefcount(one) for one in held], tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (counts, before), (later_counts, after) = calls(), calls()
    finally:
        tracemalloc.stop()
    assert counts == later_counts
    assert after - before < 1000 * 24  # the smallest object, once a round


def test_an_edited_source_does_not_run_the_installed_launch(tmp_path, monkeypatch):
    built = launch_extension.binary()
    (tmp_path / "launch.c").write_text(launch_extension.SOURCE.read_text() + "// edited")
    (tmp_path / built.name).write_bytes(built.read_bytes())
    monkeypatch.setattr(launch_extension, "SOURCE", tmp_path / "launch.c")
    assert prepared._launch_in_c() is None
