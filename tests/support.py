import collections
import contextlib
import io
import os
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import torch
import torch.nn.functional as F

import megapick as mp
from megapick import cli
from megapick.algorithms.user import UsersAlgorithm
from megapick.core import state
from megapick.core.device import Sample
from megapick.selection import candidates

ROOT = Path(__file__).parent.parent
ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "hardswish": F.hardswish,
}


class Clock:
    """A timer whose time passes only as the candidates say. Any other call is torch's."""

    def __init__(self):
        self.time = 0.0
        self.was_disturbed = False
        self.slowdown = lambda: 1  # by other work on the machine
        self.torch_seconds = 1e-3
        self.calls = collections.Counter()
        self._charged = None

    def candidate(self, name, seconds, function=F.conv2d, *, loop=None, memory=0, **declared):
        """Register a conv2d candidate. `seconds` may be a function of its call count."""

        def run(*arguments):
            self.calls[name] += 1
            cost = seconds(self.calls[name]) if callable(seconds) else seconds
            self._charged = Sample(cost, loop or cost)
            return function(*arguments)

        mp.register("conv2d", name=name, **{"reproducible": True, "version": "1", **declared})(run)
        algorithm = state.process.sources["conv2d", name]
        assert isinstance(algorithm, UsersAlgorithm)
        algorithm.workspace_bytes = lambda problem: memory

    def charge(self, seconds):
        self._charged = Sample(seconds, seconds)

    def now(self):
        return self.time

    def _charge(self, call):
        self._charged = None
        result = call()
        sample = self._charged
        if sample is None:
            self.calls["torch"] += 1
            cost = self.torch_seconds
            sample = Sample(*[cost(self.calls["torch"]) if callable(cost) else cost] * 2)
        slowdown = self.slowdown()
        self.was_disturbed = slowdown > 1
        sample = Sample(sample.cold * slowdown, sample.loop * slowdown)
        self.time += sample.cold
        return result, sample

    def once(self, call):
        result, sample = self._charge(call)
        return result, sample.cold

    def sample(self, call):
        return self._charge(call)[1]


def keep_only(*names):
    """Of the built-in algorithms."""
    state.process.sources = {(None, name): state.process.sources[None, name] for name in names}


def trials(report):
    return {trial.name: trial for trial in report.trials}


def is_vendors(report):
    return report.chosen.startswith(("cudnn:", "cublaslt:"))


def listed(function, *args, **kwargs):
    """A call's problem, and what cuDNN and cuBLASLt offer for it."""
    with mp.execution_strategy("HEURISTIC"):
        problem = mp.explain(function, *args, **kwargs).problem
    return problem, candidates.by_name(problem, "cu*")


def channels_last(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype).contiguous(memory_format=torch.channels_last)


@contextlib.contextmanager
def counting():
    """How many problems were profiled, and how many found in the store, within the block."""
    before, change = mp.stats(), types.SimpleNamespace()
    yield change
    change.profiled = mp.stats().problems_profiled - before.problems_profiled
    change.store_hits = mp.stats().store_hits - before.store_hits


def start_python(
    code, prelude="import torch, torch.nn.functional as F, megapick as mp\n", **environment
):
    return subprocess.Popen(
        [sys.executable, "-c", prelude + textwrap.dedent(code)],
        env=os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out.strip()


def run_python(code, **environment):
    return output_of(start_python(code, **environment))


_TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}


def assert_near(actual, expected):
    """Within what `actual`'s dtype allows, relative to the largest expected value."""
    assert actual.shape == expected.shape
    if actual.numel():
        distance = (actual.double() - expected.double()).abs().max()
        assert distance <= _TOLERANCE.get(actual.dtype, 0) * max(expected.abs().max().item(), 1)


def layout(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@contextlib.contextmanager
def setting(owner, name, value):
    """For torch's flags, some of which monkeypatch cannot restore."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class Net(torch.nn.Module):
    """A model from a function of itself and its inputs, and from its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def conv_block(width=8):
    nn = torch.nn
    return nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())


def randomised(model):
    """In evaluation mode, with normalisations that do something."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("var", "weight")) else (-0.5, 0.5)))
    return model.eval()


def command(capsys, *arguments):
    """Run `megapick` in this process. Returns its exit code, its output and its errors."""
    try:
        code = cli.main([str(argument) for argument in arguments]) or 0
    except SystemExit as stop:
        code = stop.code
    return code, *capsys.readouterr()


def runner_of(optimized):
    return optimized._megapick_runner  # importing the front end would slow each process here


def traces(optimized):
    """How many graphs Dynamo has made of it."""
    return len(runner_of(optimized).traces.made)


def program_of(optimized):
    """That of its last example."""
    (weights,) = runner_of(optimized).main.graph.weight_sets.known.values()
    ((*_, variant),) = weights.variants.values()
    return variant.outcome.program


def reloaded(optimized):
    torch.save(optimized, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)
