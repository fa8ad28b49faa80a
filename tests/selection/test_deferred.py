"""`tuning_share`: a search waits until the job can afford it."""

import time

import pytest
import torch
import torch.nn.functional as F
from support import assert_near

import megapick as mp
from megapick.core.state import counters
from megapick.dispatch import call_cache, routing
from megapick.runtime import prepared
from megapick.selection import deferred
from megapick.tuning import allowance


@pytest.fixture
def slow_job(clock, monkeypatch):
    """One that has spent a second on tuning already. Gives the way to let time pass."""
    now = [time.perf_counter()]
    monkeypatch.setattr(time, "perf_counter", lambda: now.__setitem__(0, now[0] + 1e-4) or now[0])
    monkeypatch.setattr(counters, "tuning_seconds", 1.0)
    monkeypatch.setattr(counters, "seconds_saved", 0.0)
    monkeypatch.setattr(counters, "problems_waiting", 0)
    mp.configure(tuning_share=0.05)
    clock.candidate("quick", 0.25e-3, F.conv2d)
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_a_search_waits_until_the_job_has_run_long_enough(slow_job, clock, conv):
    for _ in range(30):
        assert_near(mp.conv2d(*conv), F.conv2d(*conv))
    assert (clock.calls["quick"], counters.problems_waiting) == (0, 1)
    slow_job(100)
    mp.conv2d(*conv)
    searched = clock.calls["quick"]
    assert_near(mp.conv2d(*conv), F.conv2d(*conv))
    assert (clock.calls["quick"] - searched, counters.problems_waiting) == (1, 0)


def test_a_reproducible_choice_never_waits(slow_job, clock, conv):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.conv2d(*conv)
    assert counters.problems_waiting == 0
    assert clock.calls["quick"]


@pytest.mark.parametrize("share", [-1, "much"])
def test_a_bad_share_is_refused(share):
    with pytest.raises(mp.SettingError, match="tuning_share"):
        mp.configure(tuning_share=share)


@pytest.fixture
def duel(monkeypatch):
    """Runs a call for each slowness of the machine. torch takes 10 ms. Gives the winner."""
    now, slowness = [0.0], [1]
    for module in (time, prepared):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    monkeypatch.setattr(allowance, "total_seconds", lambda _: 0.0)
    monkeypatch.setattr(counters, "seconds_saved", 0.0)
    mp.set_execution_strategy("PROFILE")

    def play(kernel_seconds, slownesses):
        def build(problem, plan, build=prepared.build):
            runner = build(problem, plan)

            def run(*operands):
                now[0] += slowness[0] * (0.01 if plan[0].name == "torch" else kernel_seconds)
                return runner(*operands)

            return run

        monkeypatch.setattr(prepared, "build", build)
        x, weight = torch.randn(256, 300), torch.randn(200, 300)
        with call_cache.listening() as heard:
            for factor in slownesses:
                slowness[0] = factor
                assert_near(mp.linear(x, weight), x.double() @ weight.double().t())
        return heard[0].choice.plan[0].source

    return play


@pytest.mark.parametrize("start", [[1, 1, 1], [3, 3, 1], [3, 3, 3]], ids=str)
@pytest.mark.parametrize(("kernel_seconds", "winner"), [(0.002, "c_gemm"), (0.02, "torch")])
def test_meanwhile_the_jobs_own_calls_choose_and_tell_the_saving(
    duel, kernel_seconds, winner, start
):
    assert duel(kernel_seconds, start + [1] * 7) == winner
    # The first five calls are the duel, and have nothing to go by.
    assert counters.seconds_saved == pytest.approx(5 * 0.008 if winner == "c_gemm" else 0)


def test_the_saving_follows_the_machines_speed(duel):
    duel(0.002, [1] * 5 + [0.5, 1.5])
    assert counters.seconds_saved == pytest.approx((0.5 + 1.5) * 0.008)


def test_calls_that_overlap_share_their_saving(duel, monkeypatch):
    monkeypatch.setattr(counters, "calls_running", 3)  # in other threads
    duel(0.002, [1] * 6)
    assert counters.seconds_saved == pytest.approx(0.008 / 4)


def test_packing_a_weight_is_a_loss(monkeypatch):
    for name in ("seconds_saved", "packing_seconds"):
        monkeypatch.setattr(counters, name, 0.0)
    monkeypatch.setattr(prepared, "perf_counter", lambda: counters.packing_seconds)
    x, weight = torch.randn(64, 300), torch.randn(200, 300)
    mp.configure(force="c_gemm")
    with call_cache.listening() as heard:
        mp.linear(x, weight)
    choice = heard[0].choice
    choice.note_duel(10.0, 2.0)
    choice.runner = lambda *_: setattr(counters, "packing_seconds", counters.packing_seconds + 1)
    choice.run(x, weight, None)
    assert counters.seconds_saved == pytest.approx(-1)


def test_choosing_for_a_routed_call_is_a_loss(monkeypatch):
    now, find = [0.0], routing.find

    def slow_find(*arguments):
        now[0] += 3
        counters.tuning_seconds += 2
        return find(*arguments)

    for name in ("seconds_saved", "tuning_seconds"):
        monkeypatch.setattr(counters, name, 0.0)
    monkeypatch.setattr(routing, "perf_counter", lambda: now[0])
    monkeypatch.setattr(routing, "find", slow_find)
    with mp.routing():
        torch.mm(torch.randn(8, 8), torch.randn(8, 8))
    assert counters.seconds_saved == pytest.approx(-1, abs=1e-3)


def test_once_torch_has_won_its_calls_are_not_watched(slow_job, monkeypatch):
    x, weight = torch.randn(64, 30), torch.randn(20, 30)
    for _ in range(30):
        mp.linear(x, weight)
    slow_job(100)
    mp.linear(x, weight)
    assert counters.problems_waiting == 0
    monkeypatch.setattr(deferred.Deferred, "run", None)
    monkeypatch.setattr(prepared.Choice, "run", None)
    assert torch.equal(mp.linear(x, weight), F.linear(x, weight))
