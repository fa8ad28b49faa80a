"""Kernels that ruin the CUDA context, faulty engines, and libraries that answer oddly."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, is_vendors, trials

import megapick as mp

pytestmark = pytest.mark.cudnn

ILLEGAL = "an illegal memory access was encountered"


def crash_at(gpu, is_fatal, error=ILLEGAL):
    def sabotage(identity, *_):
        if is_fatal(identity):
            gpu.lasting_error = error

    gpu.sabotage = sabotage


def restart(gpu):
    gpu.lasting_error = None
    mp.clear_algorithm_cache()


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
@pytest.mark.parametrize("fatal_launch", [1, 2, 4], ids=["first", "second", "while timed"])
def test_an_illegal_access_is_named_stored_and_skipped(fatal_launch, strategy, gpu, gemm):
    mp.set_execution_strategy(strategy)
    launches = itertools.count(1)
    crash_at(gpu, lambda knobs: knobs["ID"] == 2 and next(launches) >= fatal_launch)
    with pytest.raises(mp.DeviceLostError, match=f"cublaslt:id2_.*{ILLEGAL}.*will skip it"):
        mp.linear(*gemm)
    restart(gpu)
    report = mp.explain(mp.linear, *gemm)
    (culprit,) = (trial for trial in report.trials if trial.is_disqualified)
    assert (culprit.name[:13], ILLEGAL in culprit.reason) == ("cublaslt:id2_", True)
    assert is_vendors(report)
    assert_near(mp.linear(*gemm), F.linear(*gemm))


def test_an_illegal_access_at_a_borrowed_size_is_skipped_too(gpu, gemm):
    mp.set_execution_strategy("PROFILE")
    mp.configure(tuned_sizes=1)
    gpu.cost = lambda knobs: 1e-4 if knobs["ID"] == 2 else 5e-4
    x, w, b = gemm
    mp.linear(x, w, b)
    crash_at(gpu, lambda knobs: knobs["ID"] == 2)
    with pytest.raises(mp.DeviceLostError, match=r"id2_.* on linear 8x32.*will skip it"):
        mp.linear(x[:8], w, b)
    restart(gpu)
    gpu.sabotage = lambda *_: None
    mp.linear(x, w, b)
    assert mp.explain(mp.linear, x[:8], w, b).chosen.startswith("cublaslt:id1_")


def test_optimize_passes_it_on(gpu):
    mp.set_execution_strategy("PROFILE")
    crash_at(gpu, lambda identity: True)
    with pytest.raises(mp.DeviceLostError, match=r"cudnn:.*will skip it"):
        mp.optimize(torch.nn.Conv2d(8, 8, 3).eval(), torch.randn(1, 8, 6, 6))


@pytest.mark.parametrize("strategy", ["HEURISTIC", "PROFILE"])
@pytest.mark.filterwarnings("ignore:.*profile store")
def test_with_no_store_the_error_says_what_to_deny(strategy, gpu, gemm, store_dir):
    store_dir.touch()
    mp.set_execution_strategy(strategy)
    mp.configure(force="cublaslt")
    crash_at(gpu, lambda knobs: knobs["REDUCTION_SCHEME"] == 1)
    with pytest.raises(mp.DeviceLostError, match="MEGAPICK_DENY='cublaslt:") as caught:
        mp.linear(*gemm)
    restart(gpu)
    mp.configure(deny=str(caught.value).split("'")[-2])
    assert is_vendors(mp.explain(mp.linear, *gemm))


def test_no_candidate_is_blamed_for_the_hardware(gpu, gemm):
    mp.set_execution_strategy("PROFILE")
    crash_at(gpu, lambda knobs: True, "uncorrectable ECC error encountered")
    with pytest.raises(mp.DeviceLostError, match="ECC"):
        mp.linear(*gemm)
    restart(gpu)
    gpu.sabotage = lambda *_: None
    assert all(trial.is_verified for trial in mp.explain(mp.linear, *gemm).trials)


def test_nor_is_a_winner_for_an_earlier_kernel(gpu, gemm):
    mp.set_execution_strategy("PROFILE")
    before = mp.explain(mp.linear, *gemm)
    gpu.lasting_error = "device-side assert triggered"
    with pytest.raises(mp.DeviceLostError, match="device-side assert"):
        mp.linear(*gemm)
    gpu.lasting_error = None
    assert trials(mp.explain(mp.linear, *gemm)) == trials(before)
    assert mp.explain(mp.linear, *gemm).chosen == before.chosen != "torch"
    gpu.lasting_error = "device-side assert triggered"
    with pytest.raises(mp.DeviceLostError, match="is unusable"):
        mp.linear(*gemm[:2])
    restart(gpu)
    assert all(trial.is_verified for trial in mp.explain(mp.linear, *gemm[:2]).trials)


def test_tune_kernel_stops_at_an_illegal_access_and_resumes_after_it(gpu, tmp_path):
    def kernel(x, block):
        gpu.lasting_error = ILLEGAL if block == 2 else None

    def tune():
        options = {"lang": "Python", "cache": tmp_path / "cache", "quiet": True}
        return mp.tune_kernel("kernel", kernel, 4, [torch.ones(4)], {"block": [1, 2, 3]}, **options)

    with pytest.raises(mp.DeviceLostError, match="'block': 2"):
        tune()
    restart(gpu)
    results, env = tune()
    assert ([result["block"] for result in results], len(env["failures"])) == ([1, 3], 1)
