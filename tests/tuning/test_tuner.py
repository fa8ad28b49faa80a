"""The tuner's decisions, on scripted timings."""

import concurrent.futures
import io
import json
import logging
import re
import threading
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, counting, trials

import megapick as mp
from megapick.core import state
from megapick.core.algorithm import Rewrite
from megapick.core.trial import Limits
from megapick.runtime import registry
from megapick.selection.pins import LEFT_TO_RULE
from megapick.tuning import picking, progress


def chosen(conv):
    return mp.explain(mp.conv2d, *conv).chosen


def test_the_fastest_wins_and_is_what_runs(conv, clock):
    clock.candidate("slow", 2e-3)
    clock.candidate("quick", 5e-4)
    clock.candidate("middling", 7e-4)
    report = mp.explain(mp.conv2d, *conv)
    assert (report.chosen, report.seconds, report.torch_seconds) == ("quick", 5e-4, 1e-3)
    assert "* quick" in str(report)
    clock.calls.clear()
    mp.conv2d(*conv)
    assert clock.calls == {"quick": 1}


def test_torch_stays_within_the_margin(conv, clock):
    clock.candidate("barely", 0.98e-3)
    assert chosen(conv) == "torch"


def test_torch_stays_when_noise_can_explain_the_gain(conv, clock):
    clock.candidate("erratic", lambda call: [0.6e-3, 0.9e-3, 1.3e-3][call % 3])
    report = mp.explain(mp.conv2d, *conv)
    assert trials(report)["erratic"].seconds < 0.95e-3
    assert report.chosen == "torch"


def test_no_noise_explains_a_very_large_gain(conv, clock):
    clock.candidate("erratic", lambda call: [0.05e-3, 0.6e-3, 1.4e-3][call % 3])
    report = mp.explain(mp.conv2d, *conv)
    assert trials(report)["erratic"].noise > 0.35
    assert report.chosen == "erratic"


def test_one_disturbed_round_does_not_decide(conv, clock):
    clock.candidate("unlucky", lambda call: 50e-3 if call == 5 else 5e-4)
    clock.candidate("lucky", lambda call: 1e-5 if call == 5 else 8e-4)
    assert chosen(conv) == "unlucky"


def test_a_gain_must_hold_end_to_end(conv, clock):
    clock.candidate("slow_call", 1e-4, loop=1.1e-3)
    assert chosen(conv) == "torch"


def test_rounds_are_interleaved(conv, clock):
    order = []
    for name in "ab":
        clock.candidate(name, 1e-3, lambda *args, name=name: order.append(name) or F.conv2d(*args))
    mp.configure(timed_runs=6)
    mp.conv2d(*conv)
    rounds = order[12:]  # after five runs to verify, and a first sample, of each
    assert [set(rounds[i : i + 2]) for i in range(0, len(rounds), 2)] == [{"a", "b"}] * 5


def test_warmup_runs_are_made(conv, clock):
    clock.candidate("even", 1e-3)
    mp.configure(warmup_runs=5, timed_runs=4)
    mp.conv2d(*conv)
    assert clock.calls["even"] == 4 + 5 + 4  # of five runs that verify, one warms up too


def test_a_tie_goes_to_less_memory(conv, clock):
    clock.candidate("greedy", 5.00e-4, memory=1000)
    clock.candidate("frugal", 5.05e-4, memory=10)
    assert chosen(conv) == "frugal"


@pytest.mark.parametrize(
    ("seconds", "megabytes", "expected"),
    [(4.5e-4, 100, "frugal"), (4e-4, 100, "greedy"), (4.5e-4, 40, "greedy")],
)
def test_a_graph_takes_much_memory_only_for_a_clear_gain(conv, clock, seconds, megabytes, expected):
    clock.candidate("greedy", seconds, memory=megabytes << 20)
    clock.candidate("frugal", 5e-4)
    report = mp.explain(mp.conv2d, *conv)
    assert report.chosen == "greedy"
    in_graph = replace(report.problem, in_graph=True)
    assert picking.pick(in_graph, Limits(), list(report.trials)).name == expected


def test_a_hopeless_candidate_is_dropped_early(conv, clock):
    clock.candidate("hopeless", 20e-3)
    clock.candidate("close", 1.05e-3)
    assert trials(mp.explain(mp.conv2d, *conv))["hopeless"].status == "dropped"
    assert clock.calls["hopeless"] == 5 < 12 < clock.calls["close"]


def test_a_call_of_seconds_is_timed_once_and_its_rivals_are_still_tried(conv, clock):
    clock.torch_seconds = 60
    clock.candidate("also_slow", 2)
    clock.candidate("cure", 1e-3)
    assert chosen(conv) == "cure"
    assert (clock.calls["torch"], clock.calls["also_slow"]) == (2, 5)  # all to verify


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
@pytest.mark.parametrize("first_call", [0.04, 1.2, 90])
@pytest.mark.parametrize("late_starter", ["torch", "rival"])
def test_a_first_call_is_never_a_time(late_starter, first_call, strategy, conv, clock):
    def lazily_loaded(call):
        return first_call if call == 1 else 1e-3

    mp.set_execution_strategy(strategy)
    mp.configure(effort="full", time_budget=0.05)
    clock.torch_seconds = lazily_loaded if late_starter == "torch" else 5e-3
    clock.candidate("rival", lazily_loaded if late_starter == "rival" else 5e-3)
    for _ in range(2):  # the second time from the store
        report = mp.explain(mp.conv2d, *conv)
        assert (report.chosen, report.seconds) == (late_starter, 1e-3)
        mp.clear_algorithm_cache()


def test_nothing_wins_on_one_lucky_sample_when_the_budget_runs_out(conv, clock):
    clock.candidate("steady", 6e-4)
    clock.candidate("lucky", lambda call: {1: 9.0, 2: 1e-4}.get(call, 9e-4))
    report = mp.explain(mp.conv2d, *conv)
    assert (report.chosen, trials(report)["steady"].samples) == ("steady", 3)


def test_a_first_call_that_an_earlier_release_stored_is_timed_again(conv, clock, store_dir):
    clock.candidate("rival", 5e-3)
    chosen(conv)
    (path,) = store_dir.rglob("*.json")
    data = json.loads(path.read_text())
    first_call = {"seconds": 1.2, "loop_seconds": 1.2, "repeats_bits": None, "noise": 0.1}
    data["trials"][0] |= first_call | {"reason": "too slow to run twice"}
    for trial in data["trials"]:
        del trial["samples"]
    path.write_text(json.dumps(data))
    with mp.options(on_miss="error"):
        assert chosen(conv) == "rival"
    assert chosen(conv) == "torch"


def test_the_budget_is_kept_and_a_larger_one_resumes(conv, clock):
    for index in range(30):
        clock.candidate(f"c{index}", 0.01)
    clock.candidate("last", 1e-4)
    mp.configure(effort="full", time_budget=0.2)
    assert trials(mp.explain(mp.conv2d, *conv))["last"].status == "untried"
    assert clock.time < 0.2 + 0.01
    mp.clear_algorithm_cache()
    with counting() as change:
        assert chosen(conv) == "torch"
    assert change.profiled == 0
    mp.configure(effort="full", time_budget=10)
    clock.calls.clear()
    assert chosen(conv) == "last"
    assert clock.calls["c0"] == 0


def test_tighter_limits_choose_again_without_timing(conv, clock):
    clock.candidate("unrepeatable", 5.0e-4, reproducible=False)
    clock.candidate("transform", 5.2e-4, transform=True)
    clock.candidate("large", 5.4e-4, memory=1 << 20)
    clock.candidate("plain", 5.6e-4)
    assert chosen(conv) == "unrepeatable"
    with counting() as change:
        mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
        assert chosen(conv) == "transform"
        mp.configure(allow_transforms=False)
        assert chosen(conv) == "large"
        mp.configure(workspace_limit="1KiB")
        assert chosen(conv) == "plain"
        mp.configure(deny="pl*")
        report = mp.explain(mp.conv2d, *conv)
    assert (report.chosen, change.profiled) == ("torch", 0)
    assert "workspace_limit" in trials(report)["large"].reason
    assert {trial.status for trial in report.trials if trial.name != "torch"} == {"excluded"}


def test_an_excluded_candidate_is_not_run_until_it_is_admitted(conv, clock):
    clock.candidate("large", 1e-4, memory=1 << 20)
    clock.candidate("plain", 9e-4)
    with mp.options(workspace_limit=1000):
        assert chosen(conv) == "plain"
    assert clock.calls["large"] == 0
    clock.calls.clear()
    assert chosen(conv) == "large"
    assert clock.calls["plain"] == 0


def test_dropped_candidates_are_timed_when_the_leader_is_denied(conv, clock):
    clock.candidate("leader", 1e-5)
    clock.candidate("second", 8e-4)
    clock.candidate("far_behind", 50e-3)
    assert trials(mp.explain(mp.conv2d, *conv))["second"].status == "dropped"
    clock.calls.clear()
    mp.configure(deny="leader")
    assert chosen(conv) == "second"
    assert set(clock.calls) == {"torch", "second"}


def test_a_new_algorithm_is_timed_on_the_scale_of_the_stored_ones(conv, clock):
    clock.candidate("old", 6e-4)
    assert chosen(conv) == "old"
    clock.torch_seconds = 2e-3  # the whole machine is now half as fast
    clock.candidate("new", 1e-3)
    clock.calls.clear()
    assert chosen(conv) == "new"
    assert clock.calls["old"] == 0


def test_force_beats_speed_but_not_correctness(conv, clock):
    clock.candidate("slow", 9e-3)
    clock.candidate("quick", 1e-4)
    clock.candidate("wrong", 1e-5, lambda *args: F.conv2d(*args) + 1)
    with mp.options(force="slow"):
        assert chosen(conv) == "slow"
    assert clock.calls["quick"] == 0
    with mp.options(force="wrong"), pytest.warns(mp.MegapickWarning, match="wrong is forced"):
        assert chosen(conv) == "quick"


def test_force_under_heuristic_verifies_and_times_nothing(conv, clock):
    mp.set_execution_strategy("HEURISTIC")
    clock.candidate("right", 1e-3)
    clock.candidate("wrong", 1e-3, lambda *args: -F.conv2d(*args))
    with counting() as change, mp.options(force="right"):
        assert chosen(conv) == "right"
    with mp.options(force="wrong"), pytest.warns(mp.MegapickWarning, match="differs from"):
        assert chosen(conv) == "torch"
    assert change.profiled == 0


@pytest.mark.parametrize("strategy", ["HEURISTIC", "PROFILE"])
def test_torch_can_be_denied(conv, clock, strategy):
    mp.set_execution_strategy(strategy)
    mp.configure(deny="torch")
    with pytest.warns(mp.MegapickWarning):
        assert chosen(conv) == "torch"
    clock.candidate("slow", 9e-3)
    assert chosen(conv) == "slow"


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
@pytest.mark.filterwarnings("ignore:.*memory ran out")
def test_a_choice_made_short_of_memory_is_not_stored_as_the_best(
    conv, clock, strategy, monkeypatch
):
    short = [True]

    def hungry(*args):
        if short:
            torch.empty(1 << 60, dtype=torch.uint8)
        return F.conv2d(*args)

    clock.candidate("hungry", 1e-4, hungry)
    mp.set_execution_strategy(strategy)
    assert chosen(conv) == "torch"
    short.clear()
    mp.clear_algorithm_cache()
    state.process[LEFT_TO_RULE].clear()  # as in a new process
    assert chosen(conv) == "hungry"


def test_a_candidate_that_cannot_fit_in_memory_is_not_even_run(conv, clock):
    clock.candidate("vast", 1e-4, memory=1 << 50)
    mp.configure(workspace_limit=1 << 62)
    assert trials(mp.explain(mp.conv2d, *conv))["vast"].status == "out_of_memory"
    assert clock.calls["vast"] == 0


def test_a_winner_that_fails_later_does_not_fail_the_call(conv, clock):
    broken = []
    clock.candidate("fragile", 1e-4, lambda *args: 1 / 0 if broken else F.conv2d(*args))
    assert chosen(conv) == "fragile"
    broken.append(True)
    with pytest.warns(mp.MegapickWarning, match="ZeroDivisionError") as caught:
        results = [mp.conv2d(*conv) for _ in range(3)]
    assert len(caught) == 1
    assert all(torch.equal(result, F.conv2d(*conv)) for result in results)


def test_threads_that_meet_one_problem_tune_it_once(conv):
    mp.set_execution_strategy("PROFILE")
    barrier = threading.Barrier(6)

    def call(_):
        barrier.wait()
        return mp.conv2d(*conv)

    with counting() as change, concurrent.futures.ThreadPoolExecutor(6) as pool:
        results = list(pool.map(call, range(6)))
    assert change.profiled == 1
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_tuning_in_flight_cannot_refill_a_cleared_cache(conv, clock):
    clock.candidate("clears", 1e-4, lambda *args: mp.clear_algorithm_cache() or F.conv2d(*args))
    mp.conv2d(*conv)
    assert mp.stats().cached_choices == 0


def test_a_candidate_may_call_megapick(conv, clock):
    clock.candidate("recursive", 1e-4, mp.conv2d)
    assert chosen(conv) == "recursive"
    assert_near(mp.conv2d(*conv), F.conv2d(*conv))


def test_an_interrupt_passes_through_and_leaves_the_library_usable(conv, clock):
    def interrupt(*args):
        raise KeyboardInterrupt

    clock.candidate("interrupted", 1e-4, interrupt)
    with pytest.raises(KeyboardInterrupt):
        mp.conv2d(*conv)
    assert torch.is_grad_enabled()
    clock.candidate("interrupted", 1e-4)
    assert chosen(conv) == "interrupted"


def test_tuning_leaves_no_trace(conv, clock):
    clock.candidate("draws", 2e-3, lambda *args: F.conv2d(*args) + 0 * torch.rand(1))
    x, w = (tensor.clone().requires_grad_() for tensor in conv)
    rng = torch.get_rng_state()
    with torch.autocast("cpu"):
        mp.conv2d(x, w)
        assert torch.is_autocast_enabled("cpu")
    assert clock.calls["draws"]
    assert torch.equal(torch.get_rng_state(), rng)
    assert (x.grad, w.grad, x._version, w._version) == (None, None, 0, 0)


def test_on_miss(conv, clock):
    clock.candidate("quick", 1e-4)
    with mp.options(on_miss="heuristic"):
        assert chosen(conv) == "torch"
    with mp.options(on_miss="error"), pytest.raises(mp.NotTunedError, match="conv2d 2x4x9x9"):
        mp.conv2d(*conv)
    assert not clock.calls
    mp.conv2d(*conv)
    with mp.options(on_miss="error"):
        assert chosen(conv) == "quick"


def test_progress_shows_on_a_terminal_only(conv, clock, monkeypatch, capsys, caplog):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with caplog.at_level(logging.INFO, "megapick"):
        mp.conv2d(*conv)
    assert tuple(capsys.readouterr()) == ("", "")
    assert "tuned conv2d" in caplog.text

    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    mp.conv2d(*conv, padding=1)
    assert "megapick: tuning problem" in terminal.getvalue()
    layers = (torch.nn.Conv2d(4, 4, size) for size in (1, 2, 3))
    mp.optimize(torch.nn.Sequential(*layers).eval(), conv[0])
    assert re.search(r"problem 2 of 3 \(\d+ s, about \d+ s left", terminal.getvalue())


def test_a_fault_in_the_tuner_does_not_fail_the_call(conv, clock, monkeypatch):
    monkeypatch.setattr("megapick.tuning.tuner.KnownAnswer", lambda problem: 1 / 0)
    with pytest.warns(mp.MegapickWarning, match="ZeroDivisionError"):
        assert torch.equal(mp.conv2d(*conv), F.conv2d(*conv))


@pytest.mark.parametrize("error", [ValueError, MemoryError])
def test_a_failure_inside_a_rewrite_spares_the_rest_of_the_search(error, clock, conv):
    class Failing(Rewrite):
        name = "failing"
        is_racing = False

        def supports(self, problem):
            return problem.op == "conv"

        def subproblem(self, problem):
            if self.is_racing and not clock.calls["failed"]:
                clock.calls["failed"] += 1
                raise error
            return problem

        def around(self, problem, inner):
            self.is_racing = True
            return lambda *operands: clock.charge(1e-4) or inner(*operands)

    registry.add(Failing())
    assert (chosen(conv), clock.calls["failed"]) == ("failing", 1)
