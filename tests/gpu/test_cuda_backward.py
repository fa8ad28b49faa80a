"""On a GPU a backward pass runs on another thread, while its caller waits."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import Net, assert_near, is_vendors
from torch import nn
from torch.utils.checkpoint import checkpoint

import megapick as mp

pytestmark = pytest.mark.cudnn


@pytest.fixture(autouse=True)
def profiling():
    mp.set_execution_strategy("PROFILE")
    mp.configure(timed_runs=3)


def test_the_stand_in_launches_gradients_from_one_other_thread(gpu, gemm):
    x, w, _ = gemm
    outputs = [mp.linear(x, w.requires_grad_()) for _ in range(2)]
    gpu.launches.clear()
    for output in outputs:
        output.sum().backward()
    (thread,) = {launch[3] for launch in gpu.launches}
    assert thread != threading.get_ident()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_routing_and_autocast_reach_a_checkpoints_backward(is_reentrant, gpu):
    x, w = torch.randn(24, 32, requires_grad=True), torch.randn(40, 32, requires_grad=True)

    def step():
        with torch.autocast("cpu", torch.float16):
            output = checkpoint(F.linear, x, w, use_reentrant=is_reentrant)
        output.sum().backward()

    reports = mp.explain_model(step).reports
    assert len(reports) >= 3
    assert all(map(is_vendors, reports))
    assert_near(w.grad.half(), x.sum(0).expand_as(w))


def test_explain_sees_a_gradient_and_searches_it_in_full(gpu, gemm):
    x, w, _ = gemm
    output = mp.linear(x, w.requires_grad_())
    gpu.cost = lambda knobs: 1e-4 if knobs["SPLITK_NUM"] == 8 else 5e-4  # an unlisted neighbour
    assert "split8" in mp.explain(output.sum().backward).chosen


def test_explain_leaves_out_other_threads_forward_calls(gpu, gemm):
    with ThreadPoolExecutor(1) as pool:
        assert mp.explain(lambda: pool.submit(mp.linear, *gemm).result()).problem is None


def test_explain_model_keeps_the_gradients_of_a_block_that_routes_itself(gpu, gemm):
    x, w, _ = gemm

    @mp.routing()
    def step():
        F.linear(x, w.requires_grad_()).sum().backward()

    assert len(mp.explain_model(step).reports) == 2


def forces(model, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(model.energy(x).square().sum(), x)[0]


@pytest.mark.filterwarnings("ignore:.*Net is (optimized piece by piece|tuned operator by operator)")
@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
def test_optimize_takes_a_model_that_differentiates_in_its_forward(strategy, gpu):
    mp.set_execution_strategy(strategy)
    model, x = Net(forces, energy=nn.Linear(32, 40)).eval(), torch.randn(24, 32)
    expected = model(x)
    optimized = mp.optimize(mp.convert(model), x)
    assert "piece by piece" in optimized.report.why
    assert_near(optimized(x), expected)
    mp.clear_algorithm_cache()
    optimized.prepare(x[:5])
    assert_near(optimized(x[:5]), expected[:5])
    mp.clear_algorithm_cache()
    optimized.model.energy = mp.Linear(32, 48).eval()  # the next call optimizes it again
    assert_near(optimized(x), forces(optimized.model, x))


@pytest.mark.filterwarnings("ignore::megapick.MegapickWarning")
def test_optimize_takes_a_model_that_waits_for_a_thread_of_its_own(gpu):
    layer, x = mp.Linear(32, 40).requires_grad_(False), torch.randn(24, 32)
    with ThreadPoolExecutor(1) as pool:
        model = Net(lambda m, x: pool.submit(layer, x).result(60)).eval()
        optimized = mp.optimize(model, x)
        assert "TimeoutError" not in optimized.report.why
        assert_near(optimized(-x), F.linear(-x, layer.weight, layer.bias))


def test_tune_kernel_takes_a_function_that_differentiates(gpu):
    model, x = Net(forces, energy=mp.Linear(32, 40)), torch.randn(24, 32)

    def kernel(x, rows):
        model(x[:rows])

    results, env = mp.tune_kernel("forces", kernel, 1, [x], {"rows": [8, 24]}, quiet=True)
    assert (len(results), env["failures"]) == (2, [])
