"""A chain's one team of threads, on any pool, under ThreadSanitizer."""

import subprocess
from pathlib import Path

import pytest

from megapick.algorithms.compiled import library, targets

DRIVER = Path(__file__).with_name("team_driver.c").read_text()


def built(source, path):
    flags = ["-O1", "-fsanitize=thread", "-pthread", *library.known_target().flags]
    subprocess.run(
        ["cc", *flags, "-o", path, "-xc", "-"], input=source + DRIVER, text=True, check=True
    )
    return path


def run(program, pool, threads):
    # ThreadSanitizer cannot map its memory under the widest randomisation of addresses.
    # A container may forbid turning that off.
    unrandomised = ["setarch", "-R"]
    may_turn_off = subprocess.run([*unrandomised, "true"], capture_output=True).returncode == 0
    command = [*(unrandomised if may_turn_off else []), program, pool, str(threads)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return built(targets.source(()), tmp_path_factory.mktemp("team") / "program")


@pytest.mark.parametrize("threads", [2, 5, 16, 64])
@pytest.mark.parametrize("pool", ["threads", "backwards", "inline"])
def test_each_task_runs_once_and_after_the_phase_before(program, pool, threads):
    result = run(program, pool, threads)
    assert (result.stdout, result.stderr) == ("0 wrong, 1 forks\n", "")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [(" + m->rank * a->scratch_bytes", ""), ("__ATOMIC_RELEASE", "__ATOMIC_RELAXED")],
    ids=["a shared scratch", "a barrier that orders nothing"],
)
def test_the_sanitizer_sees_a_fault(right, wrong, tmp_path):
    program = built(targets.source(()).replace(right, wrong), tmp_path / "program")
    assert "data race" in run(program, "threads", 16).stderr
