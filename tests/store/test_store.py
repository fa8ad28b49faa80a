import functools
import itertools
import json
import shutil
import types
from dataclasses import replace
from pathlib import Path

import filelock
import pytest
import torch
import torch.nn.functional as F
from support import assert_near, counting, output_of, run_python, start_python, trials

import megapick as mp
from megapick.core.algorithm import Attributes, Step
from megapick.runtime.devices.cpu import Cpu
from megapick.store import files
from megapick.store.crash_log import CrashLog


def chosen(conv):
    mp.clear_algorithm_cache()
    return mp.explain(mp.conv2d, *conv).chosen


def entry_file(store_dir):
    (path,) = store_dir.rglob("*.json")
    return path


def test_every_result_is_kept_as_readable_data(conv, clock, store_dir):
    clock.candidate("quick", 1e-4)
    clock.candidate("wrong", 1e-4, lambda *args: -F.conv2d(*args))
    mp.conv2d(*conv)
    data = json.loads(entry_file(store_dir).read_text())
    assert data["format"] == 1
    assert data["problem"]["operands"][0]["shape"] == [2, 4, 9, 9]
    statuses = {trial["plan"][0]["name"]: trial["status"] for trial in data["trials"]}
    assert statuses == {"torch": "dropped", "quick": "ok", "wrong": "wrong"}


def test_heuristic_leaves_the_disk_alone(conv, store_dir):
    mp.conv2d(*conv)
    assert not store_dir.exists()


def test_whatever_changes_a_result_is_in_the_key(conv, clock, monkeypatch):
    def is_new_problem(*operands):
        with counting() as change:
            mp.conv2d(*operands)
        return change.profiled == 1

    x, w = conv
    assert is_new_problem(x, w)
    assert not is_new_problem(x + 1, w + 1)
    assert is_new_problem(x.mT, w)
    assert is_new_problem(x, w, torch.ones(6))
    assert is_new_problem(x, w.clone().requires_grad_())
    with mp.options(frozen_weights=True):
        assert is_new_problem(x, w)
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert is_new_problem(x, w)
    finally:
        torch.set_num_threads(threads)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        assert is_new_problem(x, w)
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    try:
        assert is_new_problem(x, w)
    finally:
        torch.backends.mkldnn.conv.fp32_precision = "none"
    monkeypatch.setattr(Cpu, "fingerprint", lambda self: {"processor": "another"})
    mp.clear_algorithm_cache()
    assert is_new_problem(x, w)


def test_an_edited_function_is_verified_again(conv, clock):
    mp.configure(deny="torch")
    mp.register("conv2d", name="mine")(lambda *args: F.conv2d(*args) * 1)
    clock.candidate("spare", 5e-3)
    assert chosen(conv) == "mine"
    mp.register("conv2d", name="mine")(lambda *args: F.conv2d(*args) * 2)
    assert chosen(conv) == "spare"


def test_a_reproducible_winner_stays_while_profile_moves_on(conv, clock):
    clock.candidate("old", 5e-4)
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    assert chosen(conv) == "old"
    clock.candidate("new", 1e-4)
    with mp.execution_strategy("PROFILE"):
        assert chosen(conv) == "new"
    assert chosen(conv) == "old"


def test_reproducible_needs_repeated_bits_whatever_is_declared(conv, clock):
    wobble = itertools.cycle([1.0, 1.0 + 2e-7])
    clock.candidate("wobbly", 1e-4, lambda *args: F.conv2d(*args) * next(wobble))
    assert chosen(conv) == "wobbly"
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    report = mp.explain(mp.conv2d, *conv)
    assert report.chosen == "torch"
    assert "different bits" in trials(report)["wobbly"].reason


def test_torchs_determinism_switch_implies_reproducible(conv, clock):
    clock.candidate("unrepeatable", 1e-4, reproducible=False)
    mp.conv2d(*conv)
    clock.calls.clear()
    torch.use_deterministic_algorithms(True)
    try:
        mp.conv2d(*conv)
    finally:
        torch.use_deterministic_algorithms(False)
    assert clock.calls["unrepeatable"] == 0


def test_the_loser_of_a_race_runs_the_winners_choice(conv, clock, store_dir, tmp_path):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    rival_store, costs = tmp_path / "rival", {"a": 1e-4, "b": 5e-4}

    def while_the_rival_finishes(*args):
        if mp.get_settings().cache_dir == store_dir:
            shutil.copytree(rival_store, store_dir, dirs_exist_ok=True)
        return F.conv2d(*args)

    clock.candidate("a", lambda _: costs["a"])
    clock.candidate("b", lambda _: costs["b"], while_the_rival_finishes)
    with mp.options(cache_dir=rival_store):
        assert chosen(conv) == "a"
    costs["b"] = 1e-5
    with counting() as change:
        assert chosen(conv) == "a"
    assert change.profiled == 1


def test_a_winner_that_cannot_be_rebuilt_gives_way_to_the_rule_for_good(conv, clock):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    clock.candidate("gone", 1e-4)
    clock.candidate("second", 2e-4)
    assert chosen(conv) == "gone"
    mp.unregister("conv2d", "gone")
    with pytest.warns(mp.MegapickWarning, match="cannot rebuild gone"):
        assert chosen(conv) == "torch"
    clock.candidate("gone", 1e-4)
    assert chosen(conv) == "torch"


def test_a_changed_winner_stays_only_if_it_is_still_right(conv, clock):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    clock.candidate("mine", 1e-4, version="1")
    assert chosen(conv) == "mine"
    clock.candidate("mine", 5e-3, version="2")
    assert chosen(conv) == "mine"
    clock.candidate("mine", 1e-4, lambda *args: -F.conv2d(*args), version="3")
    assert chosen(conv) == "torch"
    clock.candidate("mine", 1e-4, version="1")
    assert chosen(conv) == "mine"


def scaled(scale, *args):
    return F.conv2d(*args) * scale


class Scaler:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, *args):
        return scaled(self.scale, *args)


def through_a_helper(scale):
    scope = {"F": F, "__name__": "mine"}
    exec(f"def helper(*a): return F.conv2d(*a) * {scale}\ndef mine(*a): return helper(*a)", scope)
    return scope["mine"]


@pytest.mark.parametrize(
    "make",
    [
        lambda s: functools.partial(scaled, s),
        Scaler,
        lambda s: Scaler(s).__call__,
        through_a_helper,
    ],
)
def test_no_kind_of_callable_inherits_anothers_verdict(make, conv, clock):
    for scale, status in [(1, "ok"), (2, "wrong")]:
        mp.register("conv2d", name="mine")(make(scale))
        assert trials(mp.explain(mp.conv2d, *conv))["mine"].status == status


@pytest.mark.parametrize(
    ("strategy", "expected"), [("PROFILE", "quick"), ("PROFILE_REPRODUCIBLE", "torch")]
)
def test_an_unusable_store_costs_one_warning(strategy, expected, conv, clock, store_dir):
    store_dir.write_text("a file, where a folder should be")
    clock.candidate("quick", 1e-4)
    mp.set_execution_strategy(strategy)
    with pytest.warns(mp.MegapickWarning, match="profile store") as caught, counting() as change:
        picks = [chosen(conv), chosen(conv), chosen((conv[0][:1], conv[1]))]
    assert (len(caught), picks) == (1, [expected] * 3)
    assert change.profiled == (2 if strategy == "PROFILE" else 0)


DAMAGE = {
    "empty": lambda text: "",
    "truncated": lambda text: text[: len(text) // 2],
    "not an object": lambda text: "[1, 2]",
    "deeply nested": lambda text: "[" * 100_000,
    "wrong type": lambda text: text.replace('"seconds": 0', '"seconds": "x", "_": 0'),
    "not a number": lambda text: text.replace('"seconds": 0', '"seconds": NaN, "_": 0'),
    "another problem": lambda text: text.replace("float32", "float64"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_repaired(damage, conv, clock, store_dir):
    clock.candidate("quick", 1e-4)
    mp.conv2d(*conv)
    path = entry_file(store_dir)
    path.write_text(DAMAGE[damage](path.read_text()))
    with pytest.warns(mp.MegapickWarning, match="damaged") as caught, counting() as change:
        picks = [chosen(conv), chosen(conv)]
    assert (picks, len(caught), change.profiled) == (["quick"] * 2, 1, 1)


def test_an_entry_from_a_later_release_is_left_as_it_is(conv, clock, store_dir):
    mp.conv2d(*conv)
    entry_file(store_dir).write_text('{"format": 99}')
    with pytest.warns(mp.MegapickWarning, match="later release"):
        chosen(conv)
    assert entry_file(store_dir).read_text() == '{"format": 99}'


def test_a_held_lock_times_out(conv, clock, store_dir, monkeypatch):
    monkeypatch.setattr(files, "LOCK_TIMEOUT_SECONDS", 0.05)
    with mp.execution_strategy("HEURISTIC"):
        path = files.Store(store_dir).path_of(mp.explain(mp.conv2d, *conv).problem)
    path.parent.mkdir(parents=True)
    with (
        filelock.FileLock(path.parent / ".lock"),
        pytest.warns(mp.MegapickWarning, match="Timeout"),
    ):
        assert_near(mp.conv2d(*conv), F.conv2d(*conv))


def test_a_failed_write_leaves_the_old_entry_whole(conv, clock, store_dir, monkeypatch):
    mp.conv2d(*conv)
    before = entry_file(store_dir).read_text()

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    clock.candidate("quick", 1e-4)
    with pytest.warns(mp.MegapickWarning, match="No space"):
        assert chosen(conv) == "quick"
    assert entry_file(store_dir).read_text() == before
    assert not list(store_dir.rglob("*.tmp"))


def test_a_write_touches_no_other_entry(conv, clock, store_dir, monkeypatch):
    problem = mp.explain(mp.conv2d, *conv).problem
    store = files.open_store(store_dir)
    for threads in range(100, 120):
        store.can_write(replace(problem, flags=problem.flags._replace(threads=threads)))
    opened, real_open = set(), Path.open
    monkeypatch.setattr(Path, "open", lambda p, *a, **k: opened.add(p) or real_open(p, *a, **k))
    store.can_write(problem)
    assert {path for path in opened if path.suffix == ".json"} == {store.path_of(problem)}


DIGEST_OF_A_MODEL = """
    import hashlib
    torch.manual_seed(0)
    torch.set_num_threads(1)
    nn = torch.nn
    layers = nn.Conv2d(64, 96, 3), nn.Conv2d(96, 64, 1), nn.Flatten(2), nn.Linear(196, 300)
    model = mp.convert(nn.Sequential(*layers))
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    with torch.no_grad():
        output = model(torch.randn(1, 64, 16, 16))
    print(hashlib.sha256(output.numpy()).hexdigest(), mp.stats().problems_profiled)
"""


def test_processes_that_share_a_store_give_the_same_bits_and_a_later_one_times_nothing():
    racers = [start_python(DIGEST_OF_A_MODEL) for _ in range(3)]
    digests = {output_of(racer).split()[0] for racer in racers}
    digest, profiled = run_python(DIGEST_OF_A_MODEL).split()
    assert (digests, profiled) == ({digest}, "0")


def test_a_child_forked_during_a_tuning_can_tune():
    printed = run_python("""
        import os, signal, threading
        from megapick.core import state
        torch.set_num_threads(1)
        mp.set_execution_strategy("PROFILE")
        holder = threading.Thread(target=state.tuning_lock.acquire)
        holder.start()
        holder.join()
        if os.fork() == 0:
            signal.alarm(60)
            print(mp.matmul(torch.ones(2, 3), torch.ones(3, 2)).sum().item(), flush=True)
            os._exit(0)
        os.wait()
    """)
    assert printed == "12.0"


@pytest.mark.parametrize("method", ["replace", "open"])
def test_a_file_that_windows_has_in_use_is_waited_for(method, conv, clock, monkeypatch):
    real, refusals = getattr(Path, method), [PermissionError(13, "Access is denied")] * 3

    def refuse_at_first(path, *arguments, **options):
        if refusals and ".json" in f"{path}{arguments}":
            raise refusals.pop()
        return real(path, *arguments, **options)

    monkeypatch.setattr(files, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(Path, method, refuse_at_first)
    clock.candidate("quick", 1e-4)
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    assert (mp.explain(mp.conv2d, *conv).chosen, refusals) == ("quick", [])


def test_the_notes_of_living_searches_name_no_suspect(tmp_path):
    trial = mp.Trial((Step("slow", "1", "slow"),), Attributes(), 0)
    with (
        CrashLog(tmp_path / "a.json") as first,
        CrashLog(tmp_path / "a.json") as second,
        first.running(trial),
        second.running(trial),
        CrashLog(tmp_path / "a.json") as third,
    ):
        assert third.crashed([trial]) == []
    assert not list(tmp_path.iterdir())
