"""The processor: its flags, its fingerprint, and timing on it."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from megapick.core import state
from megapick.core.device import (
    BackendFlags,
    Device,
    Family,
    Sample,
    Timer,
    Undo,
    precision_flag,
    set_flags,
)
from megapick.core.problem import HALF_DTYPES
from megapick.errors import reraise_if_fatal
from megapick.runtime.devices import host_memory, load

# Each makes torch, oneDNN or MKL run other code on the same processor.
_DISPATCH_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "DNNL_DEFAULT_FPMATH_MODE",
    "DNNL_MAX_CPU_ISA",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
)

_MIB = 1 << 20
_SHORTEST_LOOP_SECONDS = 3e-4
_CACHES_IRRELEVANT_SECONDS = 0.02

_deterministic = torch._C._get_deterministic_algorithms
_onednn_deterministic = torch._C._get_mkldnn_deterministic
_onednn_enabled = torch._C._get_mkldnn_enabled
_precision = torch._C._get_fp32_precision_getter
_threads = torch.get_num_threads


@functools.cache
def capabilities() -> Mapping[str, Any]:
    return torch.cpu.get_capabilities()


@functools.cache
def _features() -> str:
    return " ".join(sorted(name for name, present in capabilities().items() if present is True))


class Cpu(Device):
    kind = "cpu"
    alignment = 64

    def read_flags(self, family: Family) -> tuple[Any, ...]:
        return (
            _deterministic() or _onednn_deterministic(),
            _precision("mkldnn", family),
            family == "conv" and _precision("mkldnn", "matmul"),
            _onednn_enabled(),
            _threads(),
        )

    def flags(self, family: Family, dtype: torch.dtype) -> BackendFlags:
        # Determinism narrows the candidates, but torch's CPU operators run the same either way.
        _, *precisions, onednn_enabled, threads = self.read_flags(family)
        # Half precision counts too, since it may be computed in float32.
        may_narrow = dtype == torch.float32 or dtype in HALF_DTYPES
        own, of_products = (
            p if may_narrow and p in ("tf32", "bf16") else "ieee" for p in precisions
        )
        return BackendFlags(own, of_products, onednn_enabled, threads)

    def set_flags_to(self, family: Family, dtype: torch.dtype, flags: BackendFlags) -> Undo:
        precisions: dict[Family, str] = {"matmul": flags.product_precision}
        precisions[family] = flags.precision
        return set_flags(
            [
                (_threads, torch.set_num_threads, flags.threads),
                (_onednn_enabled, torch._C._set_mkldnn_enabled, flags.vendor_enabled),
                *(precision_flag("mkldnn", name, value) for name, value in precisions.items()),
            ]
        )

    def fingerprint(self) -> dict[str, str]:
        return {
            "processor": str(capabilities().get("cpu_name", "unknown")),
            "features": _features(),
            # oneDNN and MKL are compiled into torch, so its version covers them.
            "torch": f"{torch.__version__} {torch.version.git_version}",
            **{name: os.environ[name] for name in _DISPATCH_VARIABLES if name in os.environ},
        }

    def timer(self, activation: torch.Tensor, weight_bytes: int) -> Timer:
        return state.process.cpu_timer or CpuTimer(activation, weight_bytes)

    def now(self) -> float:
        timer = state.process.cpu_timer
        return timer.now() if timer else super().now()

    def free_bytes(self) -> int | None:
        # Linux grants any allocation and kills later, so the tuner has to look first.
        return host_memory.free_bytes()


class CpuTimer:
    """Times a call as a large model would meet it (input cached, weight not), then in a loop."""

    def __init__(self, activation: torch.Tensor, weight_bytes: int) -> None:
        self.was_disturbed = False
        self._cores = load.cores()
        self._activation = activation
        self._ballast = torch.ones(
            _eviction_bytes(weight_bytes) // 4, dtype=torch.float32, device="cpu"
        )

    def now(self) -> float:
        return time.perf_counter()

    def once(self, call: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, float]:
        with self._watching():
            return _timed(call)

    def sample(self, call: Callable[[], torch.Tensor]) -> Sample:
        with self._watching():
            if len(self._ballast):
                self._ballast.sum()
                self._activation.sum()
            cold = _timed(call)[1]
            if cold > _CACHES_IRRELEVANT_SECONDS:
                return Sample(cold, cold)
            repeats = math.ceil(_SHORTEST_LOOP_SECONDS / cold)
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            loop = (time.perf_counter() - start) / repeats
        # With nothing evicted, a lone call differs from the loop by noise alone.
        return Sample(cold if len(self._ballast) or repeats == 1 else loop, loop)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        before = load.reading()
        yield
        self.was_disturbed = load.is_disturbed(before, load.reading(), _threads(), self._cores)


def _timed(call: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def _eviction_bytes(weight_bytes: int) -> int:
    """How much to read between calls: as much as is worth it for a weight of this size."""
    if not _MIB // 16 <= weight_bytes < 4 * _last_level_bytes():  # a huge one evicts itself
        return 0
    private = 2 * int(capabilities().get("l2_cache_size") or _MIB) * torch.get_num_threads()
    if weight_bytes < _MIB:
        return min(private, 64 * _MIB)
    return min(max(private, _last_level_bytes()), 64 * _MIB)


@functools.cache
def _last_level_bytes() -> int:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index3/size").read_text()
        return int(size.strip().removesuffix("K")) * 1024
    except (OSError, ValueError) as error:
        reraise_if_fatal(error)
        return 32 * _MIB
