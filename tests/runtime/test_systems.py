"""Systems other than plain Linux, each by an imitation of what it lacks."""

import itertools

import pytest
from support import run_python

from megapick.algorithms.compiled import library, targets
from megapick.runtime.devices import load

# After torch and filelock are imported, which have ways of their own for Windows.
AS_ON_WINDOWS = """
import builtins, ctypes, io, mmap, os, signal, sys, warnings
import filelock, torch, torch._inductor.codecache, torch._inductor.async_compile

lookup, load = ctypes.CDLL.__getitem__, ctypes.CDLL.__init__

def in_one_module(library, name):
    if library._name == torch._C.__file__:
        raise AttributeError(f"function {name!r} not found")
    return lookup(library, name)

def by_name_only(library, name, *args, **kwargs):
    if name is None:
        raise TypeError("argument of type 'NoneType' is not iterable")
    load(library, name, *args, **kwargs)

def without_proc(function):
    def call(path, *args, **kwargs):
        if str(path).startswith(("/proc", "/sys")):
            raise FileNotFoundError(2, "The system cannot find the path specified", path)
        return function(path, *args, **kwargs)
    return call

ctypes.CDLL.__getitem__, ctypes.CDLL.__init__ = in_one_module, by_name_only
builtins.open = io.open = without_proc(io.open)
os.listdir = without_proc(os.listdir)
sys.modules["fcntl"] = sys.modules["resource"] = None
for module, names in {
    os: "fork register_at_fork getuid sysconf sched_getaffinity getloadavg RTLD_NOLOAD",
    mmap: "MADV_HUGEPAGE MAP_PRIVATE MAP_SHARED MAP_ANONYMOUS PROT_READ PROT_WRITE",
    signal: "SIGALRM SIGKILL SIGHUP SIGPIPE SIGUSR1 alarm setitimer pthread_sigmask",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
"""

EVERY_WAY_IN = """
import megapick as mp
from megapick import cli
from support import assert_near, conv_block, randomised

model, x = randomised(conv_block()), torch.randn(2, 8, 9, 9)
expected, weight = model(x), torch.randn(1024, 1024)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert_near(mp.linear(weight, weight), weight @ weight.T)
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.configure(effort="full", time_budget=0.1)
    assert_near(mp.linear(weight[:2], weight), weight[:2] @ weight.T)
    with mp.profile(), mp.routing():
        assert_near(model(x), expected)
        model(x).sum().backward()
    optimized = mp.optimize(model, x)
    assert_near(optimized(x), expected)
assert optimized.report.chosen != "operators", optimized.report.why
assert mp.stats().problems_profiled >= 3
print(*(w.message for w in caught if w.category is mp.MegapickWarning), sep="\\n")
cli.main(["doctor"])
"""


def test_all_but_the_c_works_without_what_windows_lacks():
    warning, *doctor = run_python(AS_ON_WINDOWS + EVERY_WAY_IN, prelude="").splitlines()
    assert "without megapick's kernel library" in warning
    assert "torch_parallel_for cannot be found" in warning
    assert doctor[0].startswith("devices")
    assert any("in Python" in line for line in doctor)


@pytest.mark.parametrize("tick", [0.001, 0.004, 0.01, 1 / 64])
@pytest.mark.parametrize("threads", [1, 2, 8])
def test_a_cpu_clock_that_ticks_tells_an_idle_machine_from_a_busy_one(tick, threads):
    def is_disturbed(start, elapsed, share):
        def reading(passed):
            running = (start + passed * share) // tick * tick
            return load.Reading({}, start + passed, running, running)

        return load.is_disturbed(reading(0), reading(elapsed), threads, cores=2)

    starts = [5 + step * tick / 7 for step in range(7)]
    lengths = [1e-4 * 1.2**step for step in range(45)]
    assert not any(is_disturbed(*case, 1) for case in itertools.product(starts, lengths))
    assert all(is_disturbed(start, 2, 0.01) for start in starts)


@pytest.mark.skipif(library.target() != targets.AVX512, reason="needs AVX-512")
def test_the_avx2_build_serves_where_the_wider_one_is_missing():
    code = """
        import warnings
        from megapick import cli
        from megapick.algorithms.compiled import library, targets
        from support import assert_near

        installed = library.installed
        library.installed = lambda target: None if target == targets.AVX512 else installed(target)
        mp.configure(force="c_direct", op_compile=False)
        x, weight = torch.randn(1, 3, 20, 20), torch.randn(40, 3, 3, 3)
        with warnings.catch_warnings(record=True) as caught:
            assert mp.explain(mp.conv2d, x, weight).chosen.startswith("c_direct")
            assert_near(mp.conv2d(x, weight), F.conv2d(x, weight))
        print(*(warning.message for warning in caught))
        cli.main(["doctor"])
    """
    warning, doctor = run_python(code).split("\n", 1)
    assert "the slower AVX2 kernels run, since the AVX-512 build is missing" in warning
    assert "avx2, built at install, since the AVX-512 build is missing" in doctor
