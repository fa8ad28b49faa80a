"""What tuning allocates, and that it gives it back."""

import gc
import platform
import sys
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import run_python
from torch.utils._python_dispatch import TorchDispatchMode

import megapick as mp
from megapick.algorithms.cpu.libraries import has_mkl
from megapick.algorithms.cpu.mkl_gemm import MklPackedGemm
from megapick.runtime.devices.cpu import Cpu
from megapick.runtime.devices.cuda import Cuda
from megapick.tuning import guards, memory


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = not (func.is_view or func._schema.is_mutable)
        if is_new and isinstance(result, torch.Tensor) and not result.is_meta:
            self.sizes.append(result.nbytes)
        return result


LAST = torch.empty(4, 8, 64, 64).to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(4, 8, 64, 64, dtype=torch.float64),
        lambda: torch.empty_strided(LAST.shape, LAST.stride(), device="cpu"),
        lambda: torch.empty_like(LAST),
        lambda: torch.empty_like(LAST, memory_format=torch.contiguous_format),
        lambda: LAST.new_empty(1 << 20, dtype=torch.uint8),
        lambda: LAST.new_empty_strided(LAST.shape, LAST.stride()),
    ],
)
def test_a_guarded_buffer_is_allocated_once(allocate):
    with Allocations() as seen, guards.GuardedAllocations():
        guarded = allocate()
    plain = allocate()
    assert sum(size >= plain.nbytes for size in seen.sizes) == 1
    assert guarded.storage_offset() > 0
    torch.testing.assert_close(guarded.zero_(), plain.zero_(), check_stride=True)


@pytest.mark.cudnn
@pytest.mark.parametrize("strategy", ["HEURISTIC", "PROFILE"])
def test_all_buffers_are_free_when_the_gpu_gets_its_memory_back(strategy, gpu, gemm, monkeypatch):
    buffers, alive, make = [], [], guards.GuardedBuffer.__init__

    def watched(self, *arguments):
        make(self, *arguments)
        buffers.append(weakref.ref(self.bytes.untyped_storage()))

    monkeypatch.setattr(guards.GuardedBuffer, "__init__", watched)
    gpu.on_release = lambda: alive.append(sum(buffer() is not None for buffer in buffers))
    mp.set_execution_strategy(strategy)
    mp.configure(force="cublaslt")
    gc.disable()
    try:
        mp.linear(*gemm)
    finally:
        gc.enable()
    assert len(buffers) > 3
    assert set(alive) == {0}


@pytest.mark.parametrize(("after", "releases"), [(100, 0), (200, 1)])
def test_torchs_cache_is_emptied_only_if_it_grew(after, releases, monkeypatch):
    reserved, emptied = iter([100, after]), []
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda location: next(reserved))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    with Cuda(torch.device("cuda", 0)).returning_memory():
        assert not emptied
    assert len(emptied) == releases


PEAKS = """
    peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
    mp.set_execution_strategy("PROFILE")
    mp.configure(effort="full", time_budget=0.5)
    mp.linear(torch.ones(8, 8), torch.ones(8, 8))
    start = peak()
    x, w = {}
    F.{name}(x, w)
    torchs = peak() - start
    mp.{name}(x, w)
    print(torchs, peak() - start)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("linear", "torch.empty(64, 4096, 1024)[:, 0].normal_(), torch.ones(8, 1024)"),
        ("linear", "torch.ones(40, 8192), torch.ones(8192, 8192)"),
        ("conv2d", "torch.ones(1, 1024, 2048, 4).permute(0, 3, 1, 2), torch.ones(16, 4, 1, 1)"),
    ],
    ids=["a slice", "a large weight", "a large image"],
)
def test_the_peak_is_at_most_three_times_torchs(name, operands):
    torchs, tunings = map(int, run_python(PEAKS.format(operands, name=name)).split())
    assert tunings <= 3 * torchs + 100


def test_where_that_will_not_fit_the_rule_chooses(clock, monkeypatch, store_dir):
    monkeypatch.setattr(Cpu, "free_bytes", lambda self: 20 << 20)
    with pytest.warns(mp.MegapickWarning, match="needs 32 MiB, and 20 MiB are free"):
        mp.linear(torch.ones(1, 2048), torch.ones(4096, 2048))
    assert (clock.time, store_dir.exists()) == (0, False)


def test_a_huge_workspace_is_tried_only_on_request(clock, conv):
    clock.candidate("greedy", 1e-4, memory=1 << 29)
    assert "workspace_limit admits it" in mp.explain(mp.conv2d, *conv).trials[1].reason
    mp.configure(workspace_limit="1GiB")
    assert mp.explain(mp.conv2d, *conv).chosen == "greedy"


def test_rivals_that_cannot_be_held_together_are_timed_in_turn(clock, conv, monkeypatch):
    monkeypatch.setattr(memory, "allowance", lambda problem: 5000)
    for name, seconds in {"a": 6e-4, "b": 4e-4, "c": 5e-4}.items():
        clock.candidate(name, seconds, memory=3000)
    report = mp.explain(mp.conv2d, *conv)
    assert (report.chosen, [trial.samples for trial in report.trials[1:3]]) == ("b", [3, 3])


@given(st.sampled_from([torch.float64, torch.float16]), st.integers(0, 19_999), st.integers(0, 2))
def test_a_checksum_sees_one_bit_a_swap_and_a_change_of_all_signs(dtype, place, kind):
    tensor = torch.arange(20_001).remainder(1999).add(1).to(dtype)[1:]
    before = guards.checksum(tensor)
    if kind == 0:
        tensor.view(torch.uint8)[place] ^= 1
    elif kind == 1:
        tensor[[place, place - 8]] = tensor[[place - 8, place]]
    else:
        tensor.neg_()
    assert not torch.equal(guards.checksum(tensor), before)


def test_a_stray_write_is_seen_in_a_block_that_has_been_let_go():
    with guards.GuardedAllocations() as allocations:
        torch.empty(1 << 24).as_strided((1,), (1,), 0).zero_()
        for _ in range(2):
            torch.empty(1 << 24)
    assert not allocations.guards_are_intact()


@pytest.mark.skipif(not has_mkl(), reason="needs MKL")
@pytest.mark.parametrize("shape", [(2, 20_000), (300, 9000), (3072, 768)])
def test_mkl_declares_what_it_packs(shape):
    weight = torch.ones(shape)
    problem = mp.explain(mp.linear, weight[:2], weight).problem
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, 2)
    assert 4 * packed.numel() <= MklPackedGemm().workspace_bytes(problem)


def test_a_guarded_buffer_for_gpu_0_is_not_put_on_the_cpu(monkeypatch):
    asked, empty = [], torch.empty
    with guards.GuardedAllocations():
        monkeypatch.setattr(
            torch, "empty", lambda *size, **k: asked.append(k["device"]) or empty(*size)
        )
        empty(4, device=0)
    assert asked[0] == 0


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="others have no malloc_trim")
def test_the_pages_that_a_phase_has_freed_go_back_to_the_system():
    code = """
import contextlib, torch
from megapick.runtime.devices import host_memory

for context in (host_memory.returning_memory, contextlib.nullcontext):
    before = host_memory._resident_bytes()
    with context():
        # The last one keeps the heap from shrinking.
        last = [torch.ones(1 << 14) for _ in range(1600)][-1]
    print((host_memory._resident_bytes() - before) >> 20)
"""
    returned, kept = map(int, run_python(code).split())
    assert returned < 20 < 80 < kept
