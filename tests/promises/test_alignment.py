"""Under REPRODUCIBLE, equal values give equal bits wherever they lie in memory."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from support import Net, assert_near, is_vendors
from torch import nn

import megapick as mp
from megapick.dispatch import alignment
from megapick.runtime import layouts, packing


def shifted(tensor, elements):
    memory = tensor.new_empty(tensor.numel() + elements)
    return memory[elements:].view(tensor.shape).copy_(tensor)


def by_address(x, w, b):
    """Right, but rounded by where the operands lie, as MKL's sums are."""
    return F.linear(x, w, b) * (1 + 2e-7 * any(t.data_ptr() % 64 for t in (x, w, b)))


@pytest.mark.parametrize("force", ["torch", "by_address", "mkl_packed_gemm"])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("rows", [1, 5])
def test_a_product_and_its_gradients(rows, trains, force):
    mp.register("linear", reproducible=True)(by_address)
    mp.set_execution_strategy("REPRODUCIBLE")
    mp.configure(force=force)
    operands = torch.randn(rows, 777), torch.randn(301, 777), torch.randn(301)

    def results(*shifts):
        tensors = [t.requires_grad_(trains) for t in map(shifted, operands, shifts)]
        output = mp.linear(*tensors)
        return output, *(torch.autograd.grad(output.square().sum(), tensors) if trains else ())

    expected = results(0, 0, 0)
    for shifts in [(1, 0, 0), (0, 2, 0), (0, 0, 4), (3, 3, 3)]:
        torch.testing.assert_close(results(*shifts), expected, atol=0, rtol=0)


def test_a_known_weight_notices_a_moved_input_and_a_changed_copy_is_not_stale(monkeypatch):
    monkeypatch.setattr(alignment, "_WORTH_A_WARNING", 0)
    mp.register("linear", reproducible=True)(by_address)
    mp.set_execution_strategy("REPRODUCIBLE")
    mp.configure(force="by_address")
    x, w, b = torch.randn(3, 50), torch.randn(9, 50), torch.randn(9)
    assert torch.equal(mp.linear(x, w, b), mp.linear(shifted(x, 1), w, b))
    w = shifted(w, 1)
    with pytest.warns(mp.MegapickWarning, match="clone the weights"):
        before = mp.linear(x, w, b * 0)
    w.data.neg_()
    assert torch.equal(mp.linear(x, w, b * 0), -before)


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize("side", [1, -1])
def test_copying_a_trained_weight_at_every_step_is_not_silent(is_routed, side, monkeypatch):
    monkeypatch.setattr(alignment, "_WORTH_A_WARNING", 0)
    mp.set_execution_strategy("REPRODUCIBLE")
    x, w = torch.randn(3, 50), shifted(torch.randn(9, 50, requires_grad=True), 1)
    linear = mp.routing()(F.linear) if is_routed else mp.linear
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        linear(*(x, w)[::side])  # an activation, which cloning once would not mend
    with pytest.warns(mp.MegapickWarning, match="clone the weights"):
        linear(*(x, nn.Parameter(w))[::side])


def test_a_weight_is_not_copied_for_an_algorithm_that_ignores_its_address():
    mp.set_execution_strategy("REPRODUCIBLE")
    x, w = torch.randn(2, 16, 40, 40), torch.randn(16, 16, 3, 3)
    moved = shifted(w, 2)
    assert torch.equal(mp.conv2d(x, moved), mp.conv2d(x, w))
    assert packing.packed_bytes() == 0


@pytest.mark.parametrize("strategy", ["REPRODUCIBLE", "PROFILE_REPRODUCIBLE"])
def test_bits_ignore_the_address_of_an_incoming_gradient(strategy):
    mp.set_execution_strategy(strategy)
    mp.configure(on_miss="heuristic")
    x, w = torch.randn(5, 1, 333, requires_grad=True), torch.randn(5, 333, 77, requires_grad=True)
    grad = torch.randn(5, 1, 77)
    first, *others = (
        torch.autograd.grad(mp.matmul(x, w), (x, w), shifted(grad, n)) for n in range(4)
    )
    torch.testing.assert_close(others, [first] * 3, atol=0, rtol=0)


def test_a_first_weight_of_nans_does_not_decide_for_the_rest():
    mp.set_execution_strategy("REPRODUCIBLE")
    x, w = torch.randn(1, 777), torch.randn(301, 777)
    mp.linear(x, shifted(w * torch.nan, 1))
    assert torch.equal(mp.linear(x, shifted(w, 1)), mp.linear(x, w))


@pytest.mark.parametrize(("filters", "shows_at", "is_copied"), [(64, 0, 0), (64, 3, 1), (8, 0, 1)])
def test_a_small_output_is_drawn_again_until_it_tells(filters, shows_at, is_copied):
    draws = []

    @mp.register("linear", reproducible=True)
    def seldom_by_address(x, w, b=None):
        draws.extend([x] * bool(w.data_ptr() % 64))
        output = (x.unsqueeze(-2) * w).sum(-1)
        shows = w.data_ptr() % 64 and len(draws) == shows_at
        return output.nextafter(output + 1) if shows else output

    mp.set_execution_strategy("REPRODUCIBLE")
    mp.configure(force="seldom_by_address")
    x, w = torch.randn(1, 40), torch.randn(filters, 40)
    moved = shifted(w, 2)
    assert torch.equal(mp.linear(x, moved), mp.linear(x, w))
    assert (packing.packed_bytes() > 0) == is_copied


def test_an_expanded_operand_gets_its_gradient():
    mp.set_execution_strategy("REPRODUCIBLE")
    row, w = shifted(torch.randn(1, 7), 1).requires_grad_(), torch.randn(5, 7)
    gradients = (torch.autograd.grad(m.linear(row.expand(4, 7), w).sum(), row)[0] for m in (mp, F))
    assert_near(*gradients)


@pytest.mark.parametrize("layer", [nn.Linear(301, 8), nn.Identity()])
def test_an_optimized_model(layer):
    mp.set_execution_strategy("REPRODUCIBLE")
    model = Net(lambda m, x, y: m.f(F.linear(x, y)), f=layer).eval()
    x, y = torch.randn(1, 777), torch.randn(301, 777)
    optimized = mp.optimize(model, (x, y))
    assert torch.equal(optimized(x, y), optimized(shifted(x, 1), shifted(y, 1)))


@pytest.mark.cudnn
def test_on_a_gpu_one_winner_serves_every_address(gpu, gemm):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    reports = [mp.explain(mp.linear, shifted(gemm[0], n), *gemm[1:]) for n in (0, 1)]
    assert is_vendors(reports[0])
    assert reports[0] is reports[1]


def test_a_weight_that_autocast_copies_is_not_copied_before_that(monkeypatch):
    mp.set_execution_strategy("REPRODUCIBLE")
    x, w = torch.randn(5, 777), torch.randn(301, 777)
    moved = shifted(w, 1).requires_grad_()
    monkeypatch.delattr(layouts, "exact_copy")
    with torch.autocast("cpu"):
        assert torch.equal(mp.linear(x, moved), mp.linear(x, w.requires_grad_()))
