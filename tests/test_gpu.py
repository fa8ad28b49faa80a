"""The acceptance script: on a GPU where there is one, and always in its CPU mode."""

import json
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
    "part", ["candidates", "streams", "capture", "arrays", "processes", "tune_kernel"]
)
def test_on_a_gpu(part, tmp_path):
    result, parts = accept(tmp_path, "--only", part)
    assert parts[part]["status"] == "passed", result.stdout


def test_the_script_in_cpu_mode_carries_on_past_a_failing_part(tmp_path):
    cases = tmp_path / "cases.json"
    cases.write_text("[{")
    result, parts = accept(tmp_path, "--device", "cpu", "--cases", cases)
    statuses = {name: part["status"] for name, part in parts.items()}
    assert statuses.pop("reported") == "failed"
    assert statuses.pop("capture") == "skipped"
    assert set(statuses.values()) == {"passed"}, result.stdout
    assert (result.returncode, list(parts)[-1]) == (1, "fixtures")
    assert parts["convolutions"]["rows"][0]["megapick"] > 0


def test_its_whole_models_in_cpu_mode(tmp_path):
    pytest.importorskip("torchvision")
    result, parts = accept(tmp_path, "--device", "cpu", "--only", "models")
    assert parts["models"]["status"] == "passed", result.stdout
    assert parts["models"]["rows"][0]["megapick"] > 0
