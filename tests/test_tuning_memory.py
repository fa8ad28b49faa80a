"""What tuning allocates, and that it gives it back."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import megapick as mp
from megapick.devices.cuda import Cuda
from megapick.tuning import guards


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta and not func.is_view:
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
