import os

# The developer's own settings must not reach the tests, nor the processes that they start.
for variable in list(os.environ):
    if variable.startswith(("MEGAPICK_", "MEGENGINE_")):
        del os.environ[variable]

os.environ["PYTHONPATH"] = os.path.dirname(__file__)  # for sitecustomize.py
os.environ["OMP_WAIT_POLICY"] = "passive"  # a spinning thread would take another worker's core
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of many processes compiles megapick

import hypothesis
import pytest
import torch
from stand_in import StandInGpu
from support import Clock, channels_last, keep_only

import megapick as mp
from megapick.algorithms.compiled import kernel, library, targets
from megapick.core import state
from megapick.core.settings import Settings
from megapick.runtime.devices import load

hypothesis.settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "thorough", hypothesis.settings.get_profile("quick"), max_examples=2000, derandomize=False
)
hypothesis.settings.register_profile(
    "gpu",  # where shrinking a failure would take minutes
    hypothesis.settings.get_profile("quick"),
    phases=[hypothesis.Phase.generate],
    report_multiple_bugs=False,
)
hypothesis.settings.load_profile("quick")

BUILT_IN = state.process.sources


@pytest.fixture
def store_dir(tmp_path):
    return tmp_path / "store"


@pytest.fixture(autouse=True)
def fresh_library(store_dir, monkeypatch):
    monkeypatch.setenv("MEGAPICK_CACHE_DIR", str(store_dir))
    monkeypatch.setattr(load, "reading", lambda: load.Reading({}, 0, 0, 0))  # see sitecustomize.py
    state.current = state.Epoch(mp.Strategy.HEURISTIC, Settings())
    state.process = state.Process(sources=dict(BUILT_IN))
    mp.configure(cache_dir=store_dir)
    mp.clear_algorithm_cache()
    torch.manual_seed(0)


@pytest.fixture
def clock():
    """PROFILE with scripted timings, and no built-in algorithm but torch's."""
    clock = state.process.cpu_timer = Clock()
    keep_only("torch")
    mp.set_execution_strategy("PROFILE")
    return clock


@pytest.fixture
def kernels_take(clock, monkeypatch):
    """Sets the scripted time of the library's kernels, or a function that gives each call's."""
    prepare = kernel.Configured.prepare

    def set_time(seconds):
        def charging(self, problem):
            run = prepare(self, problem)
            cost = seconds if callable(seconds) else lambda: seconds
            return lambda *operands: clock.charge(cost()) or run(*operands)

        monkeypatch.setattr(kernel.Configured, "prepare", charging)

    return set_time


@pytest.fixture
def bare(monkeypatch):
    """A checkout that was never installed, and whose library is quick to build."""
    source = targets.source
    monkeypatch.setattr(library, "installed", lambda target: None)
    monkeypatch.setattr(targets, "source", lambda kernels=("direct.c",): source(kernels))
    monkeypatch.setattr(targets, "FLAGS", (*targets.FLAGS, "-O0"))


@pytest.fixture
def in_c():
    """A graph runs the C kernels wherever they apply, with no timing."""
    mp.configure(force="c_*")


@pytest.fixture
def conv():
    return torch.randn(2, 4, 9, 9), torch.randn(6, 4, 3, 3)


@pytest.fixture
def layer():
    return channels_last(2, 16, 8, 8), channels_last(16, 16, 3, 3), torch.randn(16).half()


@pytest.fixture
def gemm():
    return torch.randn(24, 32).half(), torch.randn(40, 32).half(), torch.randn(40).half()


@pytest.fixture
def gpu(monkeypatch):
    """Host tensors take the CUDA path, and only torch and the vendors' algorithms are listed."""
    keep_only("torch", "cudnn", "cublaslt")
    gpu = StandInGpu().install(monkeypatch)
    yield gpu
    gpu.backward_thread.stop()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("cudnn") and not torch.version.cuda:
        if os.environ.get("CI"):
            pytest.fail("CI must run the cuDNN tests: install a CUDA build of torch")
        pytest.skip("needs a CUDA build of torch")
