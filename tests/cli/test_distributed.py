"""Real ranks on gloo over loopback."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from promises.test_faults import FORKS

import megapick as mp
from megapick.runtime.devices.cpu import Cpu

FILTERS = range(2, 8)


@pytest.fixture
def workload(tmp_path):
    lines = ({"op": "conv2d", "input": [2, 4, 9, 9], "weight": [n, 4, 3, 3]} for n in FILTERS)
    (tmp_path / "workload").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "workload"


def choices():
    x = torch.ones(2, 4, 9, 9)
    return [mp.explain(mp.conv2d, x, torch.ones(n, 4, 3, 3)).chosen for n in FILTERS]


def rank_main(rank, size, workload, before, timeout, joined, release):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    mp.configure(
        cache_dir=workload.with_name(f"store{rank}"),
        op_compile=False,
        effort="full",
        time_budget=0.5,
    )
    # Left to itself, each rank would choose the algorithm with its own number.
    mp.configure(deny="torch,c_*,im2col,onednn*,other*")
    for other in range(size):
        delay = 0 if other == rank else 0.005
        mp.register("conv2d", name=f"a{other}", reproducible=True, version="1")(
            lambda *arguments, delay=delay: time.sleep(delay) or F.conv2d(*arguments)
        )
    dist.init_process_group("gloo", f"file://{workload}.group", rank=rank, world_size=size)
    joined.wait(60)  # a rank that dies sooner fails the others' `init_process_group`
    try:
        path = before(rank) if before else None
        profiled = mp.stats().problems_profiled
        mp.distributed.tune(path or workload, timeout=timeout)
        result = {"tuned": mp.stats().problems_profiled - profiled, "choices": []}
        mp.configure(on_miss="error")
        for strategy in ("PROFILE", "PROFILE_REPRODUCIBLE"):
            mp.set_execution_strategy(strategy)
            result["choices"] += choices()
    except Exception as error:
        result = {"error": f"{type(error).__name__}: {error}"}
    workload.with_name(f"result{rank}").write_text(json.dumps(result))
    release.wait(120)  # alive, so that no rank learns of a fault by this one's exit


def run_ranks(workload, size, before=None, timeout=100, reporting=None):
    events = FORKS.Barrier(size), FORKS.Event()
    ranks = [
        FORKS.Process(
            target=rank_main, args=(rank, size, workload, before, timeout, *events), daemon=True
        )
        for rank in range(size)
    ]
    for rank in ranks:
        rank.start()
    paths = [workload.with_name(f"result{rank}") for rank in range(reporting or size)]
    deadline = time.monotonic() + 90
    try:
        while not all(path.exists() and path.stat().st_size for path in paths):
            assert time.monotonic() < deadline, "a rank hangs"
            time.sleep(0.05)
        return [json.loads(path.read_text()) for path in paths]
    finally:
        for rank in ranks:
            rank.kill()


def test_the_ranks_share_the_work_and_choose_alike(workload):
    results = run_ranks(workload, 3)
    assert [result["tuned"] for result in results] == [2, 2, 2]
    assert results[0]["choices"] == results[1]["choices"] == results[2]["choices"]
    assert set(results[0]["choices"]) == {"a0", "a1", "a2"}


def tuned_before(rank):
    with mp.execution_strategy("PROFILE_REPRODUCIBLE"):
        choices()


def without_a_disk(rank):
    mp.configure(cache_dir=f"{os.devnull}/store")


@pytest.mark.parametrize(("before", "tuned"), [(tuned_before, 0), (without_a_disk, 3)])
def test_they_agree_whatever_their_stores_hold(before, tuned, workload):
    first, second = run_ranks(workload, 2, before)
    assert (first["tuned"], second) == (tuned, first)


def last_is_different(rank):
    if rank == 2:
        Cpu.fingerprint = lambda self: {"processor": "another"}


def test_other_hardware_tunes_for_itself(workload):
    results = run_ranks(workload, 3, last_is_different)
    assert [result["tuned"] for result in results] == [3, 3, 6]
    assert set(results[2]["choices"]) == {"a2"}


def dies_first(rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def dies_tuning(rank):
    mp.register("conv2d", name="x", version="1")(lambda *a: dies_first(rank) or F.conv2d(*a))


def hangs(rank):
    time.sleep(200 * rank)


@pytest.mark.parametrize(("before", "timeout"), [(dies_first, 300), (dies_tuning, 300), (hangs, 1)])
def test_a_dead_rank_is_an_error_not_a_hang(before, timeout, workload):
    (result,) = run_ranks(workload, 2, before, timeout, reporting=1)
    assert result["error"].startswith("RuntimeError: another rank has died")


def lacks_the_file(rank):
    return rank and "missing.jsonl"


def test_one_ranks_error_reaches_all(workload):
    first, second = run_ranks(workload, 2, lacks_the_file)
    assert first["error"].startswith("RuntimeError: tuning failed on rank 1: cannot read missing")
    assert second["error"].startswith("FileError: cannot read missing")


def test_a_problem_that_cannot_be_tuned_does_not_stop_the_rest(workload):
    huge = {"op": "linear", "input": [1, 90_000], "weight": [90_000, 90_000]}
    workload.write_text(f"{workload.read_text()}\n{json.dumps(huge)}")
    for rank, result in enumerate(run_ranks(workload, 2, short_of_memory)):
        assert "the rest is tuned, but not linear 1x90000" in result["error"]
        assert len(list(workload.with_name(f"store{rank}").rglob("*.json"))) == len(FILTERS)


def short_of_memory(rank):
    Cpu.free_bytes = lambda self: 1 << 30


def test_without_a_process_group(workload):
    with pytest.raises(RuntimeError, match="init_process_group"):
        mp.distributed.tune(workload)


def test_under_torchrun(workload):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    arguments = [
        "-m",
        "megapick",
        "tune",
        workload,
        "--json",
        "--threads",
        str(torch.get_num_threads()),
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*launcher, *loopback, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"problems_by_rank": [3, 3]}
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.configure(on_miss="error")
    assert len(choices()) == len(FILTERS)
