"""`profile`, in Python and as a command, and the names in torch's profiler."""

import json
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, Net, assert_near, conv_block, run_python
from torch import nn

import megapick as mp
from megapick.core import state
from megapick.optimization import compiled_graph


@pytest.fixture
def ticks(monkeypatch):
    """A wall clock that stands still but for `ticks(seconds)`."""
    now = [1.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_the_time_is_divided_and_the_tuning_pays_back(clock, ticks, conv):
    clock.candidate("quick", 0.25e-3, lambda *args: ticks(1) or F.conv2d(*args))
    with mp.profile() as run:
        for _ in range(3):
            mp.conv2d(*conv)
        ticks(5)
    tuning = clock.calls["quick"] - 3
    assert (run.tuned_seconds, run.tuning_seconds, run.other_seconds) == (3, tuning, 5)
    assert run.seconds == 8 + tuning
    assert run.saved_seconds == pytest.approx(9)
    assert run.payback_seconds == pytest.approx(tuning * 8 / 9)
    assert [one.change for one in run.advice] == ["tune ahead"]
    assert "4.00x" in repr(run)


@pytest.mark.parametrize("way", ["routing", "convert"])
def test_each_pass_of_a_layer_has_its_name_and_its_calls(way, in_c):
    model = nn.Sequential(conv_block(16), nn.Flatten(), nn.Linear(16 * 36, 40))
    x = torch.randn(40, 16, 6, 6, requires_grad=True)
    model = mp.convert(model) if way == "convert" else model
    with mp.profile() as run, mp.routing() if way == "routing" else torch.enable_grad():
        for _ in range(2):
            model(x).sum().backward()
    found = sorted((row.problem.split()[0], *row.layers, row.calls) for row in run.operators)
    convolutions = [(f"conv2d{kind}", "0.0", 2) for kind in ("", "_input_grad", "_weight_grad")]
    norms = [("batch_norm", "0.1", 2)] * (way == "routing")
    assert found == [*norms, *convolutions, ("linear", "2", 2), *[("matmul", "2", 2)] * 2]
    tuned = [row for row in run.operators if row.problem != "batch_norm"]
    assert all(row.torch_seconds and row.chosen.startswith("c_") for row in tuned)


@pytest.mark.parametrize("scope", ["routing", "enable"])
def test_what_torch_runs_has_its_reason_every_time(scope, conv):
    a = torch.ones(4, 4)
    try:
        if scope == "enable":
            mp.enable()
        with mp.routing() if scope == "routing" else torch.no_grad():
            F.conv2d(*conv)
            with mp.profile() as run:
                for _ in range(2):
                    F.conv2d(*conv), torch.addmm(a, a, a, alpha=0), torch.mm(a[:0], a)
    finally:
        mp.disable()
    reasons = {row.problem.split()[0]: (row.why_torch, row.calls) for row in run.operators}
    assert reasons.pop("conv2d")[1] == 2
    unscaled = "alpha is zero, or a factor is not a real number"
    assert reasons == {"addmm": (unscaled, 2), "mm": ("an operand is empty", 2)}
    assert run.tuned_seconds == 0


def test_nothing_is_left_of_it_after_an_error(conv):
    with pytest.raises(KeyError), mp.profile() as run:
        raise KeyError(mp.conv2d(*conv).shape)
    mp.conv2d(*conv)
    ((entry,),) = state.current.calls.values()
    assert (entry.cached.run, state.process.observers) == (None, ())
    assert [row.calls for row in run.operators] == [1]


def test_an_optimized_model_is_one_row():
    model, x = Net(lambda m, x: m.f(x), f=conv_block()).eval(), torch.randn(1, 8, 9, 9)
    optimized = mp.optimize(model, x)
    with mp.profile() as run:
        assert_near(optimized(x), model(x))
    assert [(row.problem.split()[0], row.chosen, row.calls) for row in run.operators] == [
        ("Net", "optimized", 1)
    ]


def test_optimizing_counts_as_tuning(ticks, monkeypatch):
    for name in "lower", "Planner":
        step = getattr(compiled_graph, name)
        monkeypatch.setattr(
            compiled_graph, name, lambda *given, step=step: ticks(1) or step(*given)
        )
    with mp.profile() as run:
        mp.optimize(conv_block().eval(), torch.randn(1, 8, 9, 9))
    assert run.tuning_seconds == run.seconds > 0


def test_a_module_need_not_be_hashable():
    model = type("Unhashable", (mp.Linear,), {"__hash__": None})(4, 4)
    with mp.profile() as run:
        model(torch.ones(2, 4))
    assert run.operators[0].layers == ["Unhashable"]


def test_a_program_that_never_reaches_megapick_is_told_so(conv):
    with mp.profile() as run:
        F.conv2d(*conv)
    assert [one.change for one in run.advice] == ["routing"]


@pytest.mark.parametrize("columns", [100, 160])
def test_the_table_fits_the_terminal(columns, monkeypatch, in_c):
    monkeypatch.setenv("COLUMNS", str(columns))
    model = nn.ModuleDict({"a_long_name" * 9: mp.Conv2d(16, 16, 3, 2, 2, 2)})
    with mp.profile() as run:
        Net(lambda m, x: m.f["a_long_name" * 9](x), f=model)(torch.randn(1, 16, 30, 30))
    assert max(map(len, repr(run).splitlines())) <= columns


def test_torchs_profiler_shows_the_algorithm():
    mp.configure(force="c_direct")
    x, w = torch.randn(1, 3, 9, 9), torch.randn(16, 3, 3, 3)
    mp.conv2d(x, w)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    ) as run:
        mp.conv2d(x, w)
    assert "megapick::c_direct:any_size" in [event.name for event in run.events()]


def test_the_command_prints_json_after_the_programs_own_output(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch\ntorch.nn.Linear(8, 8)(torch.ones(2, 8))\n"
        "print(*sys.argv[1:], end='')\nsys.stdout = sys.stderr\nsys.exit(3)"
    )
    command = [sys.executable, "-m", "megapick", "profile", "--json", script, "--json", "b"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    own, data = done.stdout.splitlines()
    assert (done.returncode, own) == (3, "--json b")
    assert [row["layers"] for row in json.loads(data)["operators"]] == [["Linear"]]


@pytest.mark.parametrize("arguments", ["--help", "profile --help", "cache export -h"])
def test_help_imports_no_torch(arguments):
    code = f"""
        import sys, megapick_launcher
        sys.argv[1:], sys.modules["torch"] = {arguments.split()}, None
        megapick_launcher.main()
    """
    assert run_python(code, prelude="").startswith("usage: megapick")
