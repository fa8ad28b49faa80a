"""Scaled and in-place products, and the operators that routing writes with others."""

import copy
import math
import warnings

import pytest
import torch
from support import assert_near
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import megapick as mp

pytestmark = pytest.mark.filterwarnings("ignore:.*torch is denied")

# The shapes of what is added to, and of the two factors.
SUMS = {
    "addmm": ((20, 40), (20, 33), (33, 40)),
    "baddbmm": ((3, 20, 40), (3, 20, 33), (3, 33, 40)),
    "addbmm": ((20, 40), (3, 20, 33), (3, 33, 40)),
    "addmv": ((40,), (40, 33), (33,)),
}


def routed(function):
    """Its result, and the algorithms that ran."""
    with mp.profile() as run, mp.routing():
        result = function()
    return result, {row.chosen for row in run.operators}


def operators_in(function):
    with mp.routing(), torch.profiler.profile() as profile:
        result = function()
    return result, {event.name for event in profile.events()}


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (0.5, -2), (3, 0)])
@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize("name", SUMS)
def test_a_scaled_sum_is_torchs(name, suffix, alpha, beta):
    mp.configure(deny="torch")
    total, left, right = map(torch.randn, SUMS[name])
    if not beta:
        total.fill_(math.nan)
    factors = {"alpha": alpha, "beta": beta}
    expected = getattr(total.double(), name)(left.double(), right.double(), **factors)
    actual, chosen = routed(lambda: getattr(total, name + suffix)(left, right, **factors))
    assert chosen - {"torch"}
    assert (actual is total) == bool(suffix)
    assert_near(actual, expected)


@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize("name", SUMS)
def test_a_scaled_sum_has_torchs_gradients(name, suffix):
    def gradients(leaves):
        total, left, right = leaves
        output = getattr(total.clone(), name + suffix)(left, right, alpha=0.5, beta=2)
        return torch.autograd.grad(output.square().sum(), leaves)

    mp.configure(deny="torch")
    leaves = [torch.randn(shape, requires_grad=True) for shape in SUMS[name]]
    actual, _ = routed(lambda: gradients(leaves))
    for one, expected in zip(actual, gradients([x.double() for x in leaves]), strict=True):
        assert_near(one, expected)


@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_that_does_not_fit_raises_as_in_torch(name, suffix):
    mp.configure(deny="torch")
    _, left, right = map(torch.randn, SUMS[name])
    with mp.routing(), pytest.raises(RuntimeError):
        getattr(torch.zeros(7), name + suffix)(left, right, alpha=2)


def test_a_matrix_times_a_vector():
    mp.configure(deny="torch")
    matrix, vector = torch.randn(40, 33), torch.randn(33)
    actual, chosen = routed(lambda: torch.mv(matrix, vector))
    assert chosen - {"torch"}
    assert_near(actual, matrix.double() @ vector.double())


def test_a_product_of_bytes_is_exact():
    left, right = (torch.randint(-128, 128, s, dtype=torch.int8) for s in [(40, 300), (300, 24)])
    with mp.routing():
        actual = torch._int_mm(left, right)
    assert actual.dtype == torch.int32
    assert torch.equal(actual.long(), left.long() @ right.long())


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_bilinear_layer_trains_alike(has_bias):
    def step(layer, left, right):
        output = layer(left, right)
        return output, *torch.autograd.grad(output.square().sum(), [left, *layer.parameters()])

    layer = nn.Bilinear(30, 40, 20, has_bias)
    left, right = torch.randn(4, 16, 30, requires_grad=True), torch.randn(4, 16, 40)
    actual, names = operators_in(lambda: step(layer, left, right))
    assert "aten::_trilinear" not in names
    expected = step(copy.deepcopy(layer).double(), left.double(), right.double())
    for one, other in zip(actual, expected, strict=True):
        assert_near(one, other)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_bidirectional", [False, True])
def test_a_packed_lstm_trains_alike(is_bidirectional, has_bias):
    def step(lstm, packed, states):
        output, last = lstm(packed, states)
        loss = output.data.square().sum() + sum(one.sin().sum() for one in last)
        return output.data, *last, *torch.autograd.grad(loss, list(lstm.parameters()))

    lstm = nn.LSTM(6, 8, 2, has_bias, bidirectional=is_bidirectional)
    packed = pack_sequence([torch.randn(n, 6) for n in (19, 40, 19, 29)], enforce_sorted=False)
    states = torch.randn(2, 2 + 2 * is_bidirectional, 4, 8)
    actual, names = operators_in(lambda: step(lstm, packed, tuple(states)))
    assert "aten::mkldnn_rnn_layer" in names
    expected = step(copy.deepcopy(lstm).double(), packed.double(), tuple(states.double()))
    for one, other in zip(actual, expected, strict=True):
        assert_near(one, other)


@pytest.mark.parametrize("masks", ["keys", "pairs", "both", "all keys of a sample"])
@torch.no_grad()
def test_the_masked_fast_path_answers_alike(masks):
    layer, x = (
        nn.TransformerEncoderLayer(64, 4, 32, batch_first=True).eval(),
        torch.randn(3, 90, 64),
    )
    lengths = torch.tensor([[90], [0 if masks.startswith("all") else 1], [40]])
    keys = torch.arange(90) >= lengths if masks != "pairs" else None
    pairs = torch.ones(90, 90).triu(1).bool() if masks in ("pairs", "both") else None
    actual, names = operators_in(lambda: layer(x, pairs, keys))
    assert "aten::_masked_softmax" not in names
    torch.testing.assert_close(actual, layer(x, pairs, keys), equal_nan=True)


def test_autocast_leaves_mv_alone():
    matrix, vector = torch.randn(300, 200), torch.randn(200)
    with torch.autocast("cpu"), mp.routing():
        assert torch.mv(matrix, vector).dtype == torch.float32


def test_a_vector_after_a_matrix_of_the_same_layer_is_tuned():
    mp.set_execution_strategy("PROFILE")
    weight = torch.nn.Parameter(torch.randn(1500, 1000), False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*choosing raised")
        for input in torch.randn(4, 1000), torch.randn(1000):
            assert_near(mp.linear(input, weight), input.double() @ weight.double().t())


def test_a_sum_that_is_ignored_still_gets_its_gradient():
    total, left, right = (torch.randn(4, 64, 64, requires_grad=True) for _ in range(3))
    mp.configure(force="c_packing_gemm")
    with mp.routing():
        torch.baddbmm(total, left, right, beta=0).sum().backward()
    assert not total.grad.any()
