"""Real processes that are killed, starved and stepped on. Forks spare each the import of torch."""

import errno
import fcntl
import itertools
import json
import multiprocessing
import os
import random
import resource
import signal
import tempfile
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, keep_only, run_python, trials

import megapick as mp
from megapick.runtime import registry
from megapick.runtime.devices.cpu import Cpu
from megapick.store import files, locks
from megapick.tuning import device_lock

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["megapick", "pytest", "support"])


class Child:
    """Calls `before`, then tunes convolutions with these numbers of filters, and reports."""

    def __init__(self, store, filters=(2, 3), before=None, *arguments, strategy="PROFILE"):
        self.pipe, theirs = FORKS.Pipe()
        job = (theirs, store, filters, strategy, before, arguments)
        self.process = FORKS.Process(target=work, args=job, daemon=True)
        self.process.start()
        theirs.close()

    def next(self):
        assert self.pipe.poll(120), "the child hangs"
        return self.pipe.recv()

    def finish(self):
        """Its rows, one for each problem, and its warnings."""
        rows = list(iter(self.next, None))
        caught = self.next()
        self.process.join()
        return rows, caught

    def kill(self):
        os.kill(self.process.pid, signal.SIGKILL)
        self.process.join()


def work(pipe, store, filters, strategy, before, arguments):
    torch.set_num_threads(1)
    mp.set_execution_strategy(strategy)
    mp.configure(cache_dir=store, op_compile=False, effort="full", time_budget=0.2, timed_runs=2)
    if before:
        before(pipe, *arguments)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in filters:
            torch.manual_seed(count)
            x, w, profiled = (
                torch.randn(2, 4, 9, 9),
                torch.randn(count, 4, 3, 3),
                mp.stats().problems_profiled,
            )
            report, output = mp.explain(mp.conv2d, x, w), mp.conv2d(x, w)
            assert_near(output, F.conv2d(x.double(), w.double()))
            row = {"filters": count, "chosen": report.chosen, "bits": output.numpy().tobytes()}
            row["reasons"] = {name: (t.status, t.reason) for name, t in trials(report).items()}
            pipe.send(row | {"tuned": mp.stats().problems_profiled > profiled})
    pipe.send(None)
    pipe.send([str(warning.message) for warning in caught])


def outcome(child):
    """Whether each problem had to be tuned, and how many warnings there were."""
    rows, caught = child.finish()
    return [row["tuned"] for row in rows], len(caught)


def slow_disk(pipe):
    sync = os.fsync
    os.fsync = lambda descriptor: time.sleep(0.02) or sync(descriptor)


def test_sigkill_at_random_moments_loses_no_finished_entry(store_dir):
    draw, finished = random.Random(0), {}
    for start in range(0, 160, 20):
        child = Child(
            store_dir, range(start + 1, start + 20), slow_disk, strategy="PROFILE_REPRODUCIBLE"
        )
        rows = [child.next()]
        time.sleep(draw.uniform(0, 0.2))
        child.kill()
        with pytest.raises((EOFError, ConnectionError)):
            rows.extend(iter(child.next, None))
        finished |= {row["filters"]: row["bits"] for row in rows}
    interrupted = [count + 1 for count in finished if count + 1 not in finished]
    rows, caught = Child(
        store_dir, [*finished, *interrupted], strategy="PROFILE_REPRODUCIBLE"
    ).finish()
    assert not caught
    assert [(row["bits"], row["tuned"]) for row in rows[: len(finished)]] == [
        (bits, False) for bits in finished.values()
    ]


def no_locks(pipe):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    fcntl.flock = fcntl.lockf = refuse


@pytest.mark.parametrize("before", [None, no_locks])
def test_eight_processes_on_one_cold_store_agree(before, store_dir):
    children = [
        Child(store_dir, (2, 3, 5), before, strategy="PROFILE_REPRODUCIBLE") for _ in range(8)
    ]
    results = [child.finish() for child in children]
    assert len({tuple((row["chosen"], row["bits"]) for row in rows) for rows, _ in results}) == 1
    assert not any(caught for _, caught in results)
    if before is None:
        assert sum(row["tuned"] for rows, _ in results for row in rows) == 3
    later = Child(store_dir, (2, 3, 5), strategy="PROFILE_REPRODUCIBLE")
    assert outcome(later) == ([False] * 3, 0)


def test_truncated_garbage_empty_and_newer_files(store_dir):
    Child(store_dir, range(1, 6)).finish()
    truncated, garbage, empty, newer, _ = store_dir.rglob("*.json")
    truncated.write_bytes(truncated.read_bytes()[:300])
    garbage.write_bytes(random.Random(0).randbytes(999))
    empty.write_bytes(b"")
    newer.write_text(later := json.dumps(json.loads(newer.read_text()) | {"format": 2}))
    for expected in (4, 1):
        tuned, warned = outcome(Child(store_dir, range(1, 6)))
        assert (sum(tuned), warned, newer.read_text()) == (expected, 1, later)


def full_disk(pipe):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
def test_a_full_disk(strategy, store_dir):
    Child(store_dir, [2]).finish()
    assert outcome(Child(store_dir, [2, 3, 4], full_disk, strategy=strategy))[1] == 1
    assert outcome(Child(store_dir, [2, 3])) == ([False, True], 0)


def as_a_user(pipe):
    """Root could write anywhere."""
    if os.getuid() == 0:
        [source.version for source in registry.all_sources()]  # while the sources can be read
        os.setuid(65534)


def test_a_read_only_store_serves_without_a_word():
    with tempfile.TemporaryDirectory() as folder:
        expected, _ = Child(folder, [1, 2], strategy="PROFILE_REPRODUCIBLE").finish()
        for path in (Path(folder), *Path(folder).rglob("*")):
            path.chmod(0o555)
        for strategy in ("PROFILE", "PROFILE_REPRODUCIBLE"):
            rows, caught = Child(folder, [1, 2], as_a_user, strategy=strategy).finish()
            assert ([(r["bits"], r["tuned"]) for r in rows], caught) == (
                [(r["bits"], False) for r in expected],
                [],
            )
        assert outcome(Child(folder, [3, 4], as_a_user)) == ([True, True], 1)


def with_home(pipe, home, folder):
    import pwd

    os.chdir(folder)
    for name in ("HOME", "XDG_CACHE_HOME"):
        os.environ.pop(name, None)
    if home:
        os.environ["HOME"] = home
    else:
        pwd.getpwuid = {}.__getitem__


@pytest.mark.parametrize("home", [os.devnull, None])
def test_an_unusable_or_missing_home(home, tmp_path):
    assert outcome(Child(None, (2, 3), with_home, home, tmp_path)) == ([True, True], 1)
    assert not list(tmp_path.iterdir())


def stop_while_writing(pipe, more):
    more and more(pipe)
    os.fsync = lambda descriptor: pipe.send("holding") or time.sleep(300)


def impatient(pipe, more):
    more and more(pipe)
    files.LOCK_TIMEOUT_SECONDS, device_lock.SILENCE_SECONDS, locks._ABANDONED_SECONDS = (
        1.0,
        0.5,
        0.3,
    )


@pytest.mark.parametrize(("dies", "more"), [(True, None), (False, None), (True, no_locks)])
def test_a_lock_whose_holder_died_or_hangs(dies, more, store_dir):
    holder = Child(store_dir, [2], stop_while_writing, more)
    try:
        assert holder.next() == "holding"
        if dies:
            holder.kill()
        assert outcome(Child(store_dir, (2, 3), impatient, more)) == (
            [True, True],
            0 if dies else 1,
        )
    finally:
        holder.process.kill()
    assert outcome(Child(store_dir, (2, 3))) == ([False, False], 0)


def with_a_killer(pipe, fatal_call):
    calls = itertools.count(1)

    @mp.register("conv2d", name="killer", version="1")
    def killer(*arguments):
        if next(calls) == fatal_call:
            os.kill(os.getpid(), signal.SIGKILL)
        return F.conv2d(*arguments)


def killed_inside_torch(pipe):
    torch.convolution = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def dies(child):
    child.process.join(120)
    return child.process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("fatal_call", [1, 3], ids=["in its verify", "in the race"])
def test_a_candidate_that_kills_twice_is_skipped(fatal_call, store_dir):
    assert [dies(Child(store_dir, [2], with_a_killer, fatal_call)) for _ in range(2)] == [True] * 2
    for _ in range(2):
        (row,), caught = Child(store_dir, [2], with_a_killer, fatal_call).finish()
        assert (row["reasons"]["killer"][0], caught) == ("failed", [])
        assert "killed the process" in row["reasons"]["killer"][1]
    assert not list(store_dir.rglob("*.note"))


def test_one_kill_bans_nothing_and_no_number_bans_torch(store_dir):
    assert dies(Child(store_dir, [2], with_a_killer, 1))
    assert all(dies(Child(store_dir, [2], killed_inside_torch)) for _ in range(3))
    (row,), _ = Child(store_dir, [2], with_a_killer, None).finish()
    assert {row["reasons"][name][0] for name in ("torch", "killer")} <= {"ok", "dropped"}


def logging_locks(pipe, log):
    keep_only("torch")
    make_timer = Cpu.timer

    def slow_timer(*arguments):
        for event in "()":
            with open(log, "a") as file:
                file.write(event)
            time.sleep(0.05)
        return make_timer(*arguments)

    Cpu.timer = slow_timer


def test_processes_with_stores_of_their_own_take_turns_at_timing(tmp_path):
    children = [
        Child(tmp_path / name, (2, 3, 4), logging_locks, tmp_path / "log") for name in "abc"
    ]
    assert [outcome(child) for child in children] == [([True] * 3, 0)] * 3
    assert (tmp_path / "log").read_text() == "()" * 9


def test_a_fork_after_tuning_runs_and_tunes():
    printed = run_python(
        """
        import os, signal
        from support import assert_near, conv_block, randomised
        mp.set_execution_strategy("PROFILE")
        mp.configure(force="c_gemm", op_compile=None, effort="full", time_budget=0.2)
        model, x = randomised(conv_block(32)), torch.randn(1, 32, 30, 30)
        layer, rows = mp.Linear(200, 200).requires_grad_(False), torch.randn(50, 200)
        optimized, expected = mp.optimize(model, x), (model(x), layer(rows))
        if os.fork() == 0:
            signal.alarm(60)
            torch.set_num_threads(1)  # torch's own pool would hang
            assert_near(optimized(x), expected[0])
            assert_near(layer(rows), expected[1])
            print("right", flush=True)
            os._exit(0)
        print(os.wait()[1])
        """
    )
    assert printed.split() == ["right", "0"]
