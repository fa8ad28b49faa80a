"""cuDNN and cuBLASLt add the bias and the residual themselves, whatever the activation."""

import pytest
import torch
import torch.nn.functional as F
from support import ACTIVATIONS, assert_near

import megapick as mp
from megapick.core import state
from megapick.core.operators import epilogue
from megapick.core.problem import Geometry, MatmulParams
from megapick.dispatch import call_cache

pytestmark = pytest.mark.cudnn


@pytest.fixture(params=["conv", "matmul"])
def fused(request, gpu, layer, gemm):
    """Gives a problem's choice, its operands with a residual, and its result in float64."""
    op = request.param
    params, function, operands = (
        (Geometry.plain(2), F.conv2d, layer)
        if op == "conv"
        else (MatmulParams(True), F.linear, gemm)
    )
    operands = (*operands, torch.randn_like(function(*operands)))

    def make(activation):
        choice = call_cache.choose(state.current, gpu, op, params, operands, "changing", activation)
        operands[0][(0,) * operands[0].dim()] = float("nan")
        x, w, b, residual = (tensor.double() for tensor in operands)
        return choice, operands, ACTIVATIONS[activation](function(x, w, b) + residual)

    return make


def assert_right(choice, operands, expected):
    output = choice.run(*operands)
    assert torch.equal(output.isnan(), expected.isnan())
    assert_near(output.nan_to_num(), expected.nan_to_num())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_only_the_activation_is_left_to_torch(activation, fused, monkeypatch):
    mp.configure(force="cu*:partly_fused_*")
    choice, operands, expected = fused(activation)
    assert "partly_fused" in choice.report.chosen
    monkeypatch.delattr(epilogue, "finish")
    assert_right(choice, operands, expected)


def test_a_kernel_that_takes_neither_residual_nor_activation_is_finished_by_torch(fused):
    mp.configure(force="cu*", deny="cu*:*fused*")
    choice, operands, expected = fused("silu")
    assert choice.report.chosen.startswith(("cudnn:eng", "cublaslt:id"))
    assert_right(choice, operands, expected)


def test_a_relu_that_loses_nans_does_not_cost_the_rest_of_the_fusion(fused, gpu):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.configure(deny=["cudnn:eng*", "cudnn:fused_eng0", "cudnn:fused_eng0_*"])
    chosen = fused("relu")[0].report.chosen
    mp.clear_algorithm_cache()
    gpu.timed = 0
    choice, operands, expected = fused("relu")
    assert ("partly_fused" in chosen, choice.report.chosen, gpu.timed) == (True, chosen, 0)
    assert_right(choice, operands, expected)
