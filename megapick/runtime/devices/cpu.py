"""The processor: its flags, its fingerprint, and timing on it."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from megapick.core import state
from megapick.core.caching import cached_property
from megapick.core.device import BackendFlags, Family, Reader, Sample, Timer, Undo
from megapick.core.problem import HALF_DTYPES
from megapick.errors import reraise_if_fatal
from megapick.runtime.devices import host_memory, load
from megapick.runtime.devices.base import TorchDevice, flag, precision_flag, set_flags
from megapick.runtime.torch_internals import flag_reader, precision_reader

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
# A call is long enough to need no loop once fetching its packed weight is some 5% of it.
_LONG_CALL_SECONDS, _LONG_CALL_FOR_A_BYTE = (0.002, 0.02), 8e-9


@functools.cache
def capabilities() -> Mapping[str, Any]:
    return torch.cpu.get_capabilities()


@functools.cache
def _features() -> str:
    return " ".join(sorted(name for name, present in capabilities().items() if present is True))


class Cpu(TorchDevice):
    kind = "cpu"
    alignment = 64

    @staticmethod
    @functools.cache
    def flag_readers(family: Family) -> tuple[Reader, ...]:
        return (
            flag_reader("deterministic_algorithms"),
            flag_reader("mkldnn_deterministic"),
            flag_reader("mkldnn_enabled"),
            torch.get_num_threads,
            precision_reader("mkldnn", family),
            *([precision_reader("mkldnn", "matmul")] if family == "conv" else []),
        )

    def flags(self, family: Family, dtype: torch.dtype) -> BackendFlags:
        # Determinism narrows the candidates, but torch's CPU operators run the same either way.
        _, _, onednn_enabled, threads, *precisions = self.read_flags(family)
        # Half precision counts too, since it may be computed in float32.
        may_narrow = dtype == torch.float32 or dtype in HALF_DTYPES
        allowed = [p if may_narrow and p in ("tf32", "bf16") else "ieee" for p in precisions]
        of_products = allowed[1] if family == "conv" else "ieee"
        return BackendFlags(allowed[0], of_products, onednn_enabled, threads)

    def set_flags_to(self, family: Family, dtype: torch.dtype, flags: BackendFlags) -> Undo:
        precisions: dict[Family, str] = {"matmul": flags.product_precision}
        precisions[family] = flags.precision
        return set_flags(
            [
                (torch.get_num_threads, torch.set_num_threads, flags.threads),
                flag("mkldnn_enabled", flags.vendor_enabled),
                *(precision_flag("mkldnn", name, value) for name, value in precisions.items()),
            ]
        )

    def fingerprint(self) -> dict[str, str]:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> dict[str, str]:
        return {
            "processor": str(capabilities().get("cpu_name", "unknown")),
            "features": _features(),
            # oneDNN and MKL are compiled into torch, so its version covers them.
            "torch": f"{torch.__version__} {torch.version.git_version}",
            **{name: os.environ[name] for name in _DISPATCH_VARIABLES if name in os.environ},
        }

    def timer(self, activation: torch.Tensor, weight_bytes: int, is_one_row: bool = False) -> Timer:
        return state.process.cpu_timer or CpuTimer(activation, weight_bytes, is_one_row)

    def now(self) -> float:
        timer = state.process.cpu_timer
        return timer.now() if timer else super().now()

    def free_bytes(self) -> int | None:
        # Linux grants any allocation and kills later, so the tuner has to look first.
        return host_memory.free_bytes()

    @contextlib.contextmanager
    def returning_memory(self) -> Iterator[None]:
        with host_memory.returning_memory():
            yield


class CpuTimer:
    """Times a call as a large model would meet it (input cached, weight not), then in a loop."""

    def __init__(
        self, activation: torch.Tensor, weight_bytes: int, is_one_row: bool = False
    ) -> None:
        self.was_disturbed = False
        self._cores = load.cores()
        self._activation = activation
        least, most = _LONG_CALL_SECONDS
        self._long_call = min(max(least, weight_bytes * _LONG_CALL_FOR_A_BYTE), most)
        self._eviction_bytes = _eviction_bytes(weight_bytes, is_one_row)
        self._hides_fetching = max(least, weight_bytes * _LONG_CALL_FOR_A_BYTE)
        self._shortest = math.inf  # of the calls so far

    @cached_property
    def _ballast(self) -> torch.Tensor:
        return (_shared_ballast.get() or _new_ballast)(self._eviction_bytes)

    def now(self) -> float:
        return time.perf_counter()

    def once(self, call: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, float]:
        with self._watching():
            result, seconds = _timed(call)
        self._shortest = min(self._shortest, seconds)
        return result, seconds

    def sample(self, call: Callable[[], torch.Tensor]) -> Sample:
        is_long = self._hides_fetching < self._shortest < math.inf
        ballast = self._ballast if self._eviction_bytes and not is_long else None
        with self._watching():
            if ballast is not None:
                ballast.sum()
                self._activation.sum()
            cold = _timed(call)[1]
            if cold > self._long_call:
                return Sample(cold, cold)
            repeats = math.ceil(_SHORTEST_LOOP_SECONDS / cold)
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            loop = (time.perf_counter() - start) / repeats
        # With nothing evicted, a lone call differs from the loop by noise alone.
        return Sample(cold if ballast is not None or repeats == 1 else loop, loop)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        before = load.reading()
        yield
        self.was_disturbed = load.is_disturbed(
            before, load.reading(), torch.get_num_threads(), self._cores
        )


def _new_ballast(size: int) -> torch.Tensor:
    # Filled, because pages that were never written are all one page.
    return host_memory.allocate(size).view(torch.float32).fill_(1)


_shared_ballast: ContextVar[Callable[[int], torch.Tensor] | None] = ContextVar(
    "shared_ballast", default=None
)


@contextlib.contextmanager
def sharing_ballast() -> Iterator[None]:
    """For many searches in a row: faulting in a ballast can be a tenth of a brief one."""
    token = _shared_ballast.set(functools.cache(_new_ballast))
    try:
        yield
    finally:
        _shared_ballast.reset(token)


def _timed(call: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def _eviction_bytes(weight_bytes: int, is_one_row: bool) -> int:
    """How much to read between calls: as much as is worth it for a weight of this size."""
    if not _MIB // 16 <= weight_bytes < 4 * _last_level_bytes():  # a huge one evicts itself
        return 0
    private = 2 * l2_bytes() * torch.get_num_threads()
    if weight_bytes < _MIB and not is_one_row:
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


def l2_bytes() -> int:
    """Of the largest cache that a core has to itself."""
    return int(capabilities().get("l2_cache_size") or _MIB)
