"""A fused ReLU that turns a NaN into zero runs only if the user allows it."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, conv_block, is_vendors, randomised, trials

import megapick as mp
from megapick.algorithms.cpu.onednn_conv import OnednnReluConv
from megapick.core import state
from megapick.core.problem import Geometry, MatmulParams
from megapick.dispatch import call_cache
from megapick.runtime import registry
from megapick.runtime.devices import DEVICES


def fused(operands, activation="relu", params=None):
    op, usual = (
        ("conv", Geometry.plain(2)) if operands[0].dim() == 4 else ("matmul", MatmulParams(True))
    )
    device = DEVICES[operands[0].device]
    return call_cache.choose(
        state.current, device, op, params or usual, operands, "hashed", activation
    )


def has_nans(choice, x, *rest):
    x = x.clone()
    x[(0,) * x.dim()] = float("nan")
    return bool(choice.run(x, *rest).isnan().any())


@pytest.mark.cudnn
@pytest.mark.parametrize("call", ["conv", "gemm"])
def test_the_vendors_relu_is_timed_and_stored_but_runs_only_on_request(call, gpu, layer, gemm):
    operands = layer if call == "conv" else gemm
    mp.set_execution_strategy("PROFILE")
    keeping_nans = ["cudnn:eng*", "cudnn:fused_eng0", "cudnn:fused_eng0_*", "*:partly_fused_*"]
    mp.configure(timed_runs=3, deny=keeping_nans)
    gpu.cost = lambda identity: 1e-4
    choice = fused(operands)
    assert (choice.report.chosen, has_nans(choice, *operands)) == ("torch", True)
    assert not any(trial.is_disqualified for trial in choice.report.trials)
    assert repr(choice.report).endswith("keep_nans=False would save 900.0 us")

    gpu.timed = 0
    mp.configure(keep_nans=False)
    choice = fused(operands)
    assert (is_vendors(choice.report), has_nans(choice, *operands), gpu.timed) == (True, False, 0)
    assert trials(choice.report)[choice.report.chosen].keeps_nans is False
    assert "would save" not in repr(choice.report)


@pytest.mark.cudnn
@pytest.mark.parametrize("heeds", [False, True])
def test_cudnn_is_asked_to_propagate_nans(heeds, gpu, layer):
    gpu.heeds_nan_request = heeds
    mp.configure(force="cudnn:fused_*")
    choice = fused(layer)
    assert has_nans(choice, *layer)
    assert (len(choice.report.trials) == 1) == heeds  # or the search went on to a strict engine


def test_one_that_may_not_win_drops_no_rival(conv, clock):
    class Timed(OnednnReluConv):
        def prepare(self, problem):
            run = super().prepare(problem)
            return lambda *operands: clock.charge(1e-5) or run(*operands)

    registry.add(Timed())
    clock.candidate("sound", 5e-4)
    report = fused((*conv, None)).report
    assert (report.chosen, trials(report)["sound"].samples) == ("sound", 9)
    assert report.seconds_without_nans == pytest.approx(1e-5)


@pytest.mark.parametrize(
    ("name", "shapes", "activation"),
    [
        ("onednn_relu_conv", [(1, 8, 9, 9), (12, 8, 3, 3), (12,)], "relu"),
        ("onednn_relu_conv", [(1, 8, 9, 9), (12, 8, 3, 3), (12,)], "relu6"),
        ("onednn_relu_conv", [(1, 8, 9, 9), (12, 8, 3, 3), (12,), (1, 12, 7, 7)], "relu"),
        ("onednn_relu_gemm", [(5, 40), (20, 40), (20,)], "relu"),
        ("onednn_relu_gemm", [(5, 40), (20, 40), (20,)], "relu6"),
    ],
)
def test_onednns_relu(name, shapes, activation):
    operands = [torch.randn(shape) for shape in shapes]
    x, w, b, *residual = (tensor.double() for tensor in operands)
    sums = (F.conv2d if x.dim() == 4 else F.linear)(x, w, b) + sum(residual)
    mp.configure(force=name, keep_nans=False)
    choice = fused(operands, activation)
    assert choice.report.chosen == name
    assert_near(choice.run(*operands), getattr(F, activation)(sums))


@pytest.mark.cudnn
def test_forcing_one_is_not_passed_over_in_silence(gpu, gemm):
    mp.configure(force="cublaslt:id*")
    with pytest.warns(mp.MegapickWarning, match=r"cublaslt:id\* is forced, but .* keep_nans is on"):
        assert has_nans(fused(gemm), *gemm)


def test_outputs_that_see_only_padding_may_be_numbers(conv, clock):
    clock.candidate("quick", 1e-4)
    padded = Geometry.plain(2)._replace(padding=(4, 4))
    assert trials(fused((*conv, None), params=padded).report)["quick"].keeps_nans


def test_an_optimized_model_follows_the_setting():
    model = randomised(conv_block(32))
    x = torch.randn(1, 32, 12, 12)
    with mp.options(keep_nans=False, deny="c_*"):
        optimized = mp.optimize(model, x)
        assert optimized.report.layers[0].chosen == "onednn_relu_conv"
        assert_near(optimized(x), model(x))
    x[0, 0, 5, 5] = float("nan")
    assert torch.equal(optimized(x).isnan(), model(x).isnan())
