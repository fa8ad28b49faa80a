"""The store keeps verdicts on algorithms, and none on a busy machine or a full disk."""

import errno
import itertools
import shutil
import time
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, command, conv_block, counting, randomised, trials

import megapick as mp
from megapick.algorithms.compiled.gemm import Direct
from megapick.core import state
from megapick.core.algorithm import Algorithm
from megapick.runtime import registry
from megapick.runtime.devices import cpu, load
from megapick.runtime.devices.load import reading as real_reading
from megapick.store.files import open_store
from megapick.tuning import allowance, disturbance

STRATEGIES = ["PROFILE", "PROFILE_REPRODUCIBLE"]


def stored():
    return [entry for _, entry in open_store(mp.get_settings().cache_dir).entries()]


@pytest.fixture
def busy(clock, monkeypatch):
    """A built-in rival that is twice as fast as torch, and a way to slow some calls 18 times."""

    class Rival(Algorithm):
        name = "rival"

        def supports(self, problem):
            return problem.op == "conv"

        def prepare(self, problem):
            return lambda *operands: (
                clock.charge(5e-4) or torch.convolution(*operands, *problem.geometry)
            )

    def sleep(seconds):
        clock.time += seconds

    def during(is_slowed):
        calls = itertools.count()
        clock.slowdown = lambda: 18 if is_slowed(next(calls)) else 1

    registry.add(Rival())
    monkeypatch.setattr(
        disturbance, "time", types.SimpleNamespace(sleep=sleep, monotonic=clock.now)
    )
    return during


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("start", range(0, 12, 2))
@pytest.mark.parametrize("length", [1, 40])
def test_a_disturbed_time_is_measured_again(length, start, strategy, busy, conv):
    mp.set_execution_strategy(strategy)
    mp.configure(effort="full", time_budget=1)
    busy(lambda call: start <= call < start + length)
    mp.conv2d(*conv)
    (entry,) = stored()
    assert [trial.seconds for trial in entry.trials.values()] == pytest.approx([1e-3, 5e-4])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_race_that_stays_disturbed_is_not_stored(strategy, busy, conv, clock):
    mp.set_execution_strategy(strategy)
    busy(lambda call: True)
    with pytest.warns(mp.MegapickWarning, match="stayed busy"):
        report = mp.explain(mp.conv2d, *conv)
    # Only a stored winner may run under REPRODUCIBLE, or two processes could differ.
    assert (report.chosen, stored()) == ("rival" if strategy == "PROFILE" else "torch", [])
    with counting() as change, mp.options(tuned_sizes=9):
        mp.conv2d(*conv)
    assert change.profiled == 0


def test_a_short_job_waits_no_longer_than_it_may_tune(busy, conv, clock, monkeypatch):
    monkeypatch.setattr(allowance, "can_afford", lambda *_: True)
    monkeypatch.setattr(state.counters, "seconds_saved", 0.0)
    mp.configure(tuning_share=0.05)
    busy(lambda call: True)
    with pytest.warns(mp.MegapickWarning, match="stayed busy"):
        mp.conv2d(*conv)
    assert clock.time < 1


def test_a_machine_that_is_never_quiet_is_waited_for_once(busy, conv, clock):
    mp.configure(effort="full", time_budget=0.2, tuned_sizes=9)
    busy(lambda call: True)
    with pytest.warns(mp.MegapickWarning, match="stayed busy"):
        [mp.conv2d(conv[0], conv[1][:filters].clone()) for filters in range(1, 7)]
    assert 3 < clock.time < 8
    busy(lambda call: False)
    mp.clear_algorithm_cache()
    mp.conv2d(*conv)
    assert len(stored()) == 1


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_disturbed_plan_is_not_stored(strategy, busy):
    mp.set_execution_strategy(strategy)
    busy(lambda call: True)
    model, x = randomised(conv_block()), torch.randn(1, 8, 5, 5)
    with pytest.warns(mp.MegapickWarning) as caught:
        assert_near(mp.optimize(model, x)(x), model(x))
    assert any("the plan for Sequential" in str(warning.message) for warning in caught)
    assert stored() == []


def test_tune_again_replaces_what_is_stored_unless_it_is_disturbed(busy, clock, tmp_path, capsys):
    path = tmp_path / "workload.jsonl"
    path.write_text('{"op": "conv2d", "input": [2, 4, 9, 9], "weight": [6, 4, 3, 3]}')

    def tune(*options):
        code = command(capsys, "tune", path, *options)[0]
        (entry,) = stored()
        return code, *[plan[0].name for plans in entry.pins.values() for plan in plans]

    assert tune() == (0, "rival")
    clock.torch_seconds = 1e-4
    assert tune() == (0, "rival")
    busy(lambda call: True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_, **__: None)
        assert tune("--again") == (1, "rival")
    busy(lambda call: False)
    assert tune("--again") == (0, "torch")


@pytest.mark.parametrize(
    ("queued", "running", "all_running", "threads", "expected"),
    [
        pytest.param(0.01, 0.99, 2, 2, False, id="quiet"),
        pytest.param(0.4, 1, 1.6, 2, True, id="a worker waits"),
        pytest.param(0, 0.2, 1, 1, True, id="a rival for the GIL"),
        pytest.param(0, 0.7, 1.7, 2, False, id="uneven cores"),
        pytest.param(0.8, 0.2, 1.9, 8, False, id="too many threads"),
        pytest.param(0.8, 0.1, 0.8, 8, True, id="too many threads, and busy"),
    ],
)
def test_what_counts_as_disturbed(queued, running, all_running, threads, expected):
    before = load.Reading({"1": 5, "2": 7}, 100, 50, 60)
    after = load.Reading({"1": 5, "2": 7 + queued, "3": 9}, 101, 50 + running, 60 + all_running)
    assert load.is_disturbed(before, after, threads, cores=2) == expected


def test_the_real_timer_sees_a_thread_that_did_not_run(monkeypatch):
    monkeypatch.setattr(load, "reading", real_reading)
    timer = cpu.CpuTimer(torch.ones(1), 0)
    timer.sample(lambda: time.sleep(0.05))
    assert timer.was_disturbed


@pytest.mark.parametrize(("weight_bytes", "calls"), [(1 << 10, 1), (8 << 20, 2)])
def test_a_long_call_is_timed_once_unless_its_weight_is_large(weight_bytes, calls, monkeypatch):
    made = []
    monkeypatch.setattr(cpu, "_timed", lambda call: (call(), 0.005))
    cpu.CpuTimer(torch.ones(1), weight_bytes).sample(lambda: made.append(1))
    assert len(made) == calls


@pytest.mark.parametrize(("seconds", "evictions"), [(0.001, 1), (0.03, 1), (0.1, 0)])
def test_the_caches_are_not_emptied_for_a_call_that_hides_it(seconds, evictions, monkeypatch):
    made = []
    monkeypatch.setattr(cpu, "_timed", lambda call: (call(), seconds))
    monkeypatch.setattr(cpu.host_memory, "allocate", lambda size: made.append(1) or torch.ones(1))
    timer = cpu.CpuTimer(torch.ones(1), 8 << 20)
    timer.once(float)
    timer.sample(float)
    assert len(made) == evictions


@pytest.mark.parametrize(("rows", "is_from_memory"), [(1, True), (2, False)])
def test_one_row_meets_even_a_small_weight_in_memory(rows, is_from_memory, monkeypatch):
    made = []
    monkeypatch.setattr(
        cpu, "capabilities", lambda real=cpu.capabilities: {**real(), "l2_cache_size": 1}
    )
    monkeypatch.setattr(cpu, "_last_level_bytes", lambda: 64 << 20)
    monkeypatch.setattr(cpu, "_new_ballast", lambda size: made.append(size) or torch.ones(1))
    mp.set_execution_strategy("PROFILE")
    mp.Linear(256, 256).requires_grad_(False)(torch.ones(rows, 256))
    assert (max(made) == 64 << 20) is is_from_memory


def test_searches_in_a_row_share_a_ballast_and_then_free_it():
    def ballast():
        return cpu.CpuTimer(torch.ones(1), 8 << 20)._ballast

    with cpu.sharing_ballast():
        shared = weakref.ref(ballast())
        assert ballast() is shared()
    assert shared() is None
    assert ballast() is not ballast()


@pytest.fixture
def compiler(tmp_path, monkeypatch, clock, bare):
    """Runs the shell code that is written to this file first, and counts its starts beside it."""
    script, first = tmp_path / "cc", tmp_path / "first"
    script.write_text(
        f'#!/bin/sh\necho >> {first}.log\n. {first}\nexec {shutil.which("cc")} "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    registry.add(Direct())
    return first


X, W = torch.ones(1, 3, 12, 12), torch.ones(16, 3, 3, 3)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "fault",
    [
        "echo '<stdin>:9:1: fatal error: error writing to a.s: No space left' >&2; exit 1",
        "echo '<stdin>:1:10: fatal error: stdint.h: No such file' >&2; exit 1",
        "kill -9 $$",
    ],
)
def test_a_compiler_that_fails_is_tried_again_later(fault, strategy, compiler):
    mp.set_execution_strategy(strategy)
    compiler.write_text(fault)
    with pytest.warns(mp.MegapickWarning) as caught:
        [mp.conv2d(X, W[:filters]) for filters in (16, 15, 14)]
    assert sum("cannot be built now" in str(warning.message) for warning in caught) == 1
    assert len(compiler.with_suffix(".log").read_text()) == 1
    assert not any(entry.pins for entry in stored())
    compiler.write_text("")
    mp.set_execution_strategy("PROFILE")
    mp.configure(effort="full", time_budget=1)
    assert mp.explain(mp.conv2d, X, W).trials[1].is_verified


def test_a_compiler_that_refuses_the_library_is_not_asked_again(compiler):
    compiler.write_text('set -- "$@" -Werror=declaration-after-statement')
    with pytest.warns(mp.MegapickWarning, match="without megapick's kernel library.*error"):
        assert list(trials(mp.explain(mp.conv2d, X, W))) == ["torch"]
    assert len(compiler.with_suffix(".log").read_text()) == 2  # with a check that it works


def test_a_compiler_that_refuses_any_source_gives_no_verdict(compiler):
    compiler.write_text('set -- "$@" -nostdinc')
    with pytest.warns(mp.MegapickWarning, match="cannot be built now"):
        assert mp.explain(mp.conv2d, X, W).trials[1].status == "untried"


def test_an_os_error_in_a_candidate_is_no_verdict(clock, conv):
    errors = [OSError(errno.EMFILE, "Too many open files")]

    def flaky(*operands):
        if errors:
            raise errors.pop()
        return F.conv2d(*operands)

    clock.candidate("flaky", 1e-4, flaky)
    with pytest.warns(mp.MegapickWarning, match="flaky is tried later"):
        assert trials(mp.explain(mp.conv2d, *conv))["flaky"].status == "untried"
    mp.clear_algorithm_cache()
    assert mp.explain(mp.conv2d, *conv).chosen == "flaky"


def test_tune_kernel_tries_such_a_configuration_again(compiler, tmp_path):
    def timed():
        options = {"cache": tmp_path / "cache", "quiet": True}
        return len(mp.tune_kernel("k", "void k(float *x) {}", 1, [X], {"n": [1]}, **options)[0])

    compiler.write_text("kill -9 $$")
    assert timed() == 0
    compiler.write_text("")
    assert timed() == 1
