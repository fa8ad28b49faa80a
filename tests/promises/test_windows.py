"""Whoever wrote it, an algorithm keeps NaNs, zeros and counts in their windows, or never runs."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, channels_last, counting, is_vendors, trials

import megapick as mp
from megapick.core import state
from megapick.selection.pins import LEFT_TO_RULE
from megapick.tuning import windows


def by_fft(x, w, bias, *_):
    size = x.shape[2:]
    spectra = torch.einsum("nchw,kchw->nkhw", torch.fft.rfft2(x), torch.fft.rfft2(w, size).conj())
    return torch.fft.irfft2(spectra, size)[..., : 1 - w.shape[2], : 1 - w.shape[3]].contiguous()


def redoing_nans(x, *rest):
    return (by_fft if x.isfinite().all() else F.conv2d)(x, *rest)


def flushing_too(x, *rest):
    output = redoing_nans(x, *rest)
    return output.masked_fill(output.abs() < 1e-6, 0)


def in_float64(x, w, *rest):
    output = redoing_nans(x.double(), w.double(), *rest)
    return output.masked_fill(output.abs() < 1e-12, 0).float()


@pytest.mark.parametrize("transform", [False, True])
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (by_fft, "spreads a NaN"),
        (redoing_nans, "is not zero"),
        (flushing_too, "does not count"),
        (in_float64, ""),
    ],
)
def test_a_users_transform_must_be_exact(function, reason, transform, clock):
    clock.candidate("mine", 1e-6, function, transform=transform)
    report = mp.explain(mp.conv2d, torch.randn(2, 4, 21, 21), torch.randn(6, 4, 3, 3))
    assert reason in trials(report)["mine"].reason
    assert report.chosen == ("torch" if reason else "mine")


def test_a_users_product_keeps_a_nan_in_its_row():
    mp.set_execution_strategy("PROFILE")
    mp.register("matmul", name="centred")(lambda a, b: (a - a.mean(0)) @ b + a.mean(0) @ b)
    report = mp.explain(mp.matmul, torch.randn(40, 32), torch.randn(32, 24))
    assert "spreads a NaN" in trials(report)["centred"].reason


def test_a_nan_is_looked_for_at_an_untuned_size_too(clock):
    def spreads_on_large_images(x, *rest):
        return (by_fft if x.shape[-1] > 21 else F.conv2d)(x, *rest)

    clock.candidate("mine", 1e-6, spreads_on_large_images, transform=True)
    mp.configure(tuned_sizes=1)
    w, x = torch.randn(6, 4, 3, 3), torch.randn(2, 4, 23, 23)
    assert mp.explain(mp.conv2d, torch.randn(2, 4, 21, 21), w).chosen == "mine"
    x[0, 0, -1, -1] = math.nan
    with counting() as change:
        assert torch.equal(mp.conv2d(x, w).isnan(), F.conv2d(x, w).isnan())
    assert change.profiled == 0


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
@pytest.mark.parametrize(("function", "chosen"), [(by_fft, "torch"), (in_float64, "mine")])
def test_a_winner_that_an_earlier_release_stored_is_looked_at(
    function, chosen, strategy, clock, store_dir
):
    mp.set_execution_strategy(strategy)
    clock.candidate("mine", 1e-6, function, transform=True)
    x, w = torch.randn(2, 4, 21, 21), torch.randn(6, 4, 3, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "applies", lambda problem, trial: False)
        assert mp.explain(mp.conv2d, x, w).chosen == "mine"
    (entry,) = store_dir.glob("profiles/*/*/*.json")
    assert '"keeps_windows": true' not in json.dumps(json.loads(entry.read_text()))
    x[0, 0, -1, -1] = math.nan
    for checks in (True, False):
        mp.clear_algorithm_cache()
        before = clock.calls["mine"]
        assert torch.equal(mp.conv2d(x, w).isnan(), F.conv2d(x, w).isnan())
        assert (clock.calls["mine"] - before > 1) == checks
    assert mp.explain(mp.conv2d, x, w).chosen == chosen


@pytest.mark.cudnn
def test_an_engine_of_cudnns_that_spreads_a_nan_is_wrong(gpu):
    def spread(engine, output, *_):
        if output.isnan().any():
            output.fill_(math.nan)

    mp.set_execution_strategy("PROFILE")
    gpu.sabotage = spread
    x, w = channels_last(2, 16, 12, 12), channels_last(16, 16, 3, 3)
    report = mp.explain(mp.conv2d, x, w)
    assert not is_vendors(report)
    assert any("spreads a NaN" in trial.reason for trial in report.trials)
    assert_near(mp.conv2d(x, w), F.conv2d(x, w))


def test_a_stored_winner_waits_while_its_check_cannot_run(clock):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    is_short = [False]

    def hungry(*operands):
        if is_short[0]:
            raise MemoryError("none is left")
        return in_float64(*operands)

    clock.candidate("mine", 1e-6, hungry, transform=True)
    x, w = torch.randn(2, 4, 21, 21), torch.randn(6, 4, 3, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "applies", lambda problem, trial: False)
        mp.conv2d(x, w)
    for is_short[0], chosen in (True, "torch"), (False, "mine"):
        mp.clear_algorithm_cache()
        state.process[LEFT_TO_RULE].clear()  # as in a new process
        assert mp.explain(mp.conv2d, x, w).chosen == chosen
