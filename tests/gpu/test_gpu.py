"""The acceptance script: on a GPU where there is one, and always in its CPU mode."""

import importlib
import json
import os
import subprocess
import sys

import pytest
import torch.nn.functional as F
from support import ROOT

import megapick as mp
from megapick.core.problem import MatmulParams


def accept(tmp_path, *arguments):
    output = tmp_path / "acceptance.json"
    script = ROOT / "benchmarks" / "gpu_acceptance.py"
    command = [sys.executable, script, "--output", output, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    return result, json.loads(output.read_text())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "part",
    [
        "candidates",
        "streams",
        "capture",
        "autocast",
        "training",
        "routing",
        "replay",
        "attention",
        "arrays",
        "processes",
        "tune_kernel",
    ],
)
def test_on_a_gpu(part, tmp_path):
    result, parts = accept(tmp_path, "--only", part)
    assert parts[part]["status"] == "passed", result.stdout


def test_the_script_in_cpu_mode_carries_on_past_a_failing_part(tmp_path):
    pytest.importorskip("torchvision")
    cases = tmp_path / "cases.json"
    cases.write_text("[{")
    result, parts = accept(tmp_path, "--device", "cpu", "--cases", cases)
    statuses = {name: part["status"] for name, part in parts.items()}
    assert statuses.pop("reported") == "failed"
    assert statuses.pop("capture") == "skipped"
    assert set(statuses.values()) == {"passed"}, result.stdout
    assert (result.returncode, list(parts)[:2]) == (1, ["slow_paths", "replay"])
    assert "no bias, over torch, megapick: " in result.stdout
    assert "not measured" not in result.stdout
    assert parts["attention"]["rows"][0]["problem"].startswith("attention")
    groups = [row["group"] for row in parts["convolutions"]["rows"]]
    assert ["with bias" in group for group in groups[:2]] == [True, False]


def test_its_whole_models_in_cpu_mode(tmp_path):
    pytest.importorskip("torchvision")
    result, parts = accept(tmp_path, "--device", "cpu", "--only", "models")
    assert parts["models"]["status"] == "passed", result.stdout
    assert parts["models"]["rows"][0]["speed-ups"]["megapick"] > 0


@pytest.fixture
def script(monkeypatch):
    """Imports one of its modules."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_every_stated_slow_path_is_a_valid_call(script):
    cases = script("acceptance.slow_paths").SLOW_PATHS
    calls = [script("reported").calls_of(case | {"device": "meta"}) for case in cases]
    assert len(calls) > 5
    assert all(ours().shape == theirs().shape for theirs, ours in calls)


def test_each_target_is_met_missed_or_not_measured(script):
    def row(gain, **more):
        return {"problem": "p", "group": "g", "speed-ups": {"megapick": gain, "peer": 0.1}} | more

    rows = [row(4, target="slow_paths"), row(100, target="slow_paths"), row(0.9, target="products")]
    assert script("acceptance.targets").verdicts([*rows, row(0.5, forced=True), {"ok": True}]) == [
        "slow_paths, 10.0x: met, with 20.000x on 2 rows",
        "convolutions, 1.1x: not measured",
        "products, 1.05x: MISSED, with 0.900x on 1 rows",
        "nothing under 0.97x: MISSED, with 0.900x on p (g)",
    ]


def test_a_long_list_stops_with_its_share_of_the_time_and_says_so(tmp_path):
    result, parts = accept(tmp_path, "--device", "cpu", "--only", "convolutions", "--until", "0")
    assert "3 rows were not reached" in result.stdout
    assert parts["convolutions"]["status"] == "passed"


@pytest.mark.cudnn
def test_a_replayed_row_times_the_choice_for_a_replay(script, gpu, gemm):
    mp.set_execution_strategy("PROFILE")
    gpu.torch_seconds, gpu.cost = 15e-6, lambda identity: 5e-6  # too short for an eager search
    torchs = {"torch": script("harness").Contender(lambda: F.linear(*gemm))}
    row = script("acceptance.speed").replayed_row("g", torchs, "matmul", MatmulParams(True), gemm)
    assert (row["chosen"][:9], row["group"]) == ("cublaslt:", "g, replayed, over torch")
    assert [len(graph.launches) for graph in gpu.graphs] == [0, 10]


ON_THE_STAND_IN = """
import itertools, os, sys, pytest, torch
from stand_in import StandInGpu
from acceptance import checks, common
import gpu_acceptance

gpu = StandInGpu().install(pytest.MonkeyPatch())
products = lambda run, all=checks.problems: (p for p in all(run) if p.op == "matmul")
checks.problems = lambda run: itertools.islice(products(run), 2)
by_name = checks.by_name
checks.by_name = lambda problem, _: by_name(problem, "cublaslt")

def sabotage(knobs, output, *_):
    if output.dtype == torch.bfloat16 and (knobs["SPLITK_NUM"], knobs["TILE_ID"]) == {crashing}:
        gpu.lasting_error = "an illegal memory access was encountered"

gpu.sabotage = sabotage
sys.argv[1:] = ["--part", "candidates", "--device", "cpu"]
gpu_acceptance.main()
"""


@pytest.mark.cudnn
@pytest.mark.parametrize(
    ("crashing", "kind", "status"),
    [((2, 15), "unfit", "failed"), ((8, 15), "rejected neighbours", "passed")],
)
def test_a_part_goes_on_after_a_ruined_context(crashing, kind, status, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'tests'}{os.pathsep}{ROOT / 'benchmarks'}")
    command = [sys.executable, "-c", ON_THE_STAND_IN.format(crashing=crashing)]
    part = importlib.import_module("gpu_acceptance").run_part(command, 200)
    assert (part["status"], len(part["rows"])) == (status, 2), part["log"]
    assert list(part["rows"][0][kind].values()) == ["ruined the process"] * len(part["restarts"])
    assert "illegal memory access" in part["restarts"][0]["log"]
