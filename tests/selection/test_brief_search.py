"""A first call gets a brief search, and only the user's word a full one."""

import itertools

import pytest
import torch
from support import counting, trials

import megapick as mp
from megapick.algorithms.compiled.gemm import Direct, Gemm
from megapick.algorithms.portable.im2col import Im2col
from megapick.algorithms.portable.swapped import Swapped
from megapick.runtime import registry
from megapick.runtime.prepared import PreparedCall
from megapick.tuning import brief

X, W = torch.ones(1, 16, 12, 12), torch.ones(16, 16, 3, 3)


@pytest.fixture(autouse=True)
def candidates(clock, kernels_take):
    registry.add(Direct())
    registry.add(Im2col())
    kernels_take(clock.torch_seconds / 2)


def first_call():
    return trials(mp.explain_model(mp.conv2d, X, W).reports[0])


def test_with_a_clear_leader_no_other_is_tried():
    found = first_call()
    assert (found["c_direct:any_size"].samples, found["torch"].samples) == (
        brief.ROUNDS,
        brief.ROUNDS,
    )
    assert (found["im2col"].status, found["im2col"].reason) == ("untried", brief.LEFT_OUT)
    assert len(found) == 3


@pytest.mark.parametrize("stalled", [{2}, {3}, {2, 3}, {3, 4}, {2, 3, 4}], ids=str)
def test_stalls_do_not_cost_a_kernel_its_win(stalled, clock, kernels_take):
    calls = itertools.count(1)
    kernels_take(lambda: 0.5e-3 + (call := next(calls)) ** 2 * 5e-4 * (call in stalled))
    (report,) = mp.explain_model(mp.conv2d, X, W).reports
    assert (report.chosen, report.seconds) == ("c_direct:any_size", pytest.approx(0.5e-3))


def test_stalls_do_not_cost_torch_its_win(clock, kernels_take):
    kernels_take(1.2e-3)
    clock.torch_seconds = lambda call: {3: 4e-3, 4: 7e-3, 6: 3e-3, 7: 9e-3}.get(call, 1e-3)
    assert mp.explain_model(mp.conv2d, X, W).reports[0].chosen == "torch"


def test_a_machine_that_slows_down_after_torchs_first_turn_is_no_stall(clock, kernels_take):
    clock.torch_seconds = lambda call: 1e-3 if call <= 3 else 2e-3
    kernels_take(1.4e-3)
    assert mp.explain_model(mp.conv2d, X, W).reports[0].chosen == "c_direct:any_size"


@pytest.mark.parametrize("later", [[3e-3, 3e-3, 3.8e-3], [3e-3, 3.8e-3]])
def test_one_quick_call_does_not_make_stalls_of_all_the_others(later, clock, kernels_take):
    clock.torch_seconds, times = 2e-3, itertools.chain([1.5e-3] * 2, itertools.cycle(later))
    kernels_take(times.__next__)
    assert mp.explain_model(mp.conv2d, X, W).reports[0].chosen == "torch"


def test_with_no_clear_leader_the_others_are_tried(clock, kernels_take):
    kernels_take(clock.torch_seconds)
    assert first_call()["im2col"].is_verified


def test_one_far_behind_is_verified_only_by_a_full_search(clock, kernels_take):
    clock.torch_seconds = 0.03
    kernels_take(0.09)
    kernel = first_call()["c_direct:any_size"]
    assert (kernel.status, kernel.reason, kernel.error) == ("untried", brief.FAR_BEHIND, None)
    assert trials(mp.explain(mp.conv2d, X, W))["c_direct:any_size"].is_verified


@pytest.mark.parametrize("settings", [{"force": "c_direct"}, {"deny": ["torch", "im2col"]}])
def test_one_far_behind_runs_if_the_settings_call_for_it(settings, clock, kernels_take):
    clock.torch_seconds = 0.03
    kernels_take(0.09)
    first_call()
    mp.configure(**settings)
    assert mp.explain_model(mp.conv2d, X, W).reports[0].chosen == "c_direct:any_size"


@pytest.mark.parametrize("spoiled", [{1}, {2}, {1, 2}], ids=str)
def test_a_slow_first_call_spares_no_kernel_its_verification(spoiled, kernels_take, monkeypatch):
    calls, run = [], PreparedCall.__call__

    def spoiling(call, *operands):
        calls.append(call)
        return run(call, *operands).add_(len(calls) in spoiled)

    monkeypatch.setattr(PreparedCall, "__call__", spoiling)
    kernels_take(lambda: 0.5e-3 + (len(calls) < 2))
    assert not first_call()["c_direct:any_size"].is_verified


def test_a_slow_first_call_does_not_cost_a_kernel_its_win(kernels_take):
    kernels_take(itertools.chain([1.0], itertools.repeat(0.5e-3)).__next__)
    (report,) = mp.explain_model(mp.conv2d, X, W).reports
    assert report.chosen == "c_direct:any_size"
    assert trials(report)[report.chosen].error is not None


@pytest.mark.parametrize(("rows", "is_tried"), [(128, False), (24, True)])
def test_a_tie_on_a_large_product_ends_the_search(rows, is_tried, clock, kernels_take):
    registry.add(Gemm())
    registry.add(Swapped())
    kernels_take(clock.torch_seconds)
    (report,) = mp.explain_model(mp.linear, torch.ones(rows, 128), torch.ones(128, 128)).reports
    assert trials(report)["swapped"].is_verified == is_tried


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
def test_the_next_process_times_nothing(strategy):
    first_call()
    mp.clear_algorithm_cache()
    with counting() as change, mp.execution_strategy(strategy):
        first_call()
    assert change.profiled == 0


@pytest.mark.parametrize("settings", [{"effort": "full"}, {"deny": "c_*"}, {"force": "im2col"}])
def test_what_was_left_out_is_tried_when_the_settings_call_for_it(settings):
    first_call()
    mp.configure(**settings)
    assert first_call()["im2col"].is_verified


def test_explain_completes_the_search():
    first_call()
    assert trials(mp.explain(mp.conv2d, X, W))["im2col"].is_verified


@pytest.mark.parametrize("settings", [{"time_budget": 1}, {"effort": "brief", "timed_runs": 20}])
def test_a_search_stays_brief(settings):
    mp.configure(**settings)
    assert first_call()["im2col"].status == "untried"


@pytest.mark.parametrize(("share", "is_tried"), [(0.5, False), (1, True)])
def test_a_rearrangement_for_torch_is_tried_unless_our_kernel_leads(
    share, is_tried, clock, kernels_take
):
    registry.add(Gemm())
    registry.add(Swapped())
    kernels_take(share * clock.torch_seconds)
    call = (mp.linear, torch.ones(24, 128), torch.ones(128, 128))
    assert trials(mp.explain(*call))["swapped"].is_verified == is_tried
    with mp.execution_strategy("PROFILE_REPRODUCIBLE"), counting() as change:
        mp.explain(*call)
    assert change.profiled == 0
    mp.configure(deny="c_*")
    assert trials(mp.explain(*call))["swapped"].is_verified
