"""The acceptance script: on a GPU where there is one, and always in its CPU mode."""

import importlib
import json
import os
import subprocess
import sys

import pytest
from support import ROOT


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
    assert (result.returncode, list(parts)[:2]) == (1, ["fixtures", "candidates"])
    assert "no bias, over torch, megapick: " in result.stdout


def test_its_whole_models_in_cpu_mode(tmp_path):
    pytest.importorskip("torchvision")
    result, parts = accept(tmp_path, "--device", "cpu", "--only", "models")
    assert parts["models"]["status"] == "passed", result.stdout
    assert parts["models"]["rows"][0]["speed-ups"]["megapick"] > 0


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
