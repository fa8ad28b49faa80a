"""An NVIDIA GPU: its flags, its fingerprint, its streams, and timing on it."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from megapick.core.caching import cached_property
from megapick.core.device import (
    BackendFlags,
    Family,
    FetchedFlag,
    Reader,
    RecordedGraph,
    Sample,
    Timer,
    Undo,
)
from megapick.core.problem import FULL_ALIGNMENT
from megapick.errors import DeviceLostError, reraise_if_fatal, summarise
from megapick.runtime import torch_internals
from megapick.runtime.bindings import cublaslt, cudnn_errata, driver
from megapick.runtime.bindings.loading import Handles
from megapick.runtime.devices.base import TorchDevice, flag, precision_flag, set_flags
from megapick.runtime.devices.cuda_graph import CudaGraph
from megapick.runtime.torch_internals import flag_reader, precision_reader

T = TypeVar("T")

_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE")

_SHORTEST_LOOP_SECONDS = 1e-3
_CACHES_IRRELEVANT_SECONDS = 5e-3
_FASTEST_CLOCK_HERTZ = 3e9


class Cuda(TorchDevice):
    kind = "cuda"
    alignment = FULL_ALIGNMENT

    def flag_readers(self, family: Family) -> tuple[Reader, ...]:
        readers = (
            flag_reader("deterministic_algorithms"),
            flag_reader("cudnn_deterministic"),
            flag_reader("deterministic_fill_uninitialized_memory"),
            precision_reader("cuda", "matmul"),
            flag_reader("cublas_allow_fp16_reduced_precision_reduction"),
            flag_reader("cublas_allow_bf16_reduced_precision_reduction"),
            flag_reader("cublas_allow_fp16_accumulation"),
        )
        if family == "matmul":
            return readers
        of_cudnn = map(flag_reader, ("cudnn_enabled", "cudnn_benchmark"))
        return (*readers, precision_reader("cuda", "conv"), *of_cudnn)

    def flags(self, family: Family, dtype: torch.dtype) -> BackendFlags:
        everywhere, in_cudnn, fills, flag, float16, bfloat16, sums_in_float16, *cudnn = (
            self.read_flags(family)
        )
        deterministic, fills = everywhere or in_cudnn, everywhere and fills

        def precision(flag: str) -> str:
            return "tf32" if flag == "tf32" and dtype == torch.float32 else "ieee"

        of_products = "float16" if dtype == torch.float16 and sums_in_float16 else precision(flag)
        allowed = {torch.float16: float16, torch.bfloat16: bfloat16}
        may_narrow, may_split = allowed.get(dtype, (True, True))
        split_sums = "any" if may_narrow else "wide" if may_split else "none"
        if family == "matmul":
            return BackendFlags(of_products, split_sums=split_sums, fills_memory=fills)
        flag, enabled, benchmark = cudnn
        return BackendFlags(
            precision(flag), of_products, enabled, 0, deterministic, benchmark, split_sums, fills
        )

    def set_flags_to(self, family: Family, dtype: torch.dtype, flags: BackendFlags) -> Undo:
        of_products = flags.product_precision if family == "conv" else flags.precision
        changes = [flag("deterministic_fill_uninitialized_memory", flags.fills_memory)]
        if flags.fills_memory:
            changes.append(flag("deterministic_algorithms", True))
        if dtype == torch.float32:
            changes.append(precision_flag("cuda", "matmul", of_products))
            changes += [precision_flag("cuda", "conv", flags.precision)] * (family == "conv")
        if dtype == torch.float16:
            changes.append(flag("cublas_allow_fp16_accumulation", of_products == "float16"))
        if short := {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype):
            read, write, _ = flag(f"cublas_allow_{short}_reduced_precision_reduction", True)
            allowed = (flags.split_sums == "any", flags.split_sums != "none")
            changes.append((read, lambda pair: write(*pair), allowed))
        if family == "conv":
            changes.append(flag("cudnn_enabled", flags.vendor_enabled))
            changes.append(flag("cudnn_deterministic", flags.deterministic))
            changes.append(flag("cudnn_benchmark", flags.benchmark))
        return set_flags(changes)

    def identity(self) -> str:
        return str(torch.cuda.get_device_properties(self.location).uuid)

    @cached_property
    def capability(self) -> tuple[int, int]:
        return torch.cuda.get_device_capability(self.location)

    def fingerprint(self) -> dict[str, str]:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> dict[str, str]:
        gpu = torch.cuda.get_device_properties(self.location)
        try:
            cublas = cublaslt.library().cublasLtGetVersion()
        except (OSError, AttributeError) as error:
            reraise_if_fatal(error)
            cublas = None  # the cuBLASLt source warns of it
        return {
            "gpu": f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs",
            "torch": f"{torch.__version__} {torch.version.git_version}",
            "cudnn": str(torch.backends.cudnn.version()),
            "cublas": str(cublas),
            **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
            **cudnn_errata.fingerprint(),
        }

    def timer(self, activation: torch.Tensor, weight_bytes: int, is_one_row: bool = False) -> Timer:
        return CudaTimer(activation, weight_bytes)

    def free_bytes(self) -> int | None:
        return None  # the allocator refuses cleanly, and knows what it can reuse

    def raise_if_lost(self) -> None:
        for is_second_try in (False, True):  # a passing error is reported only once
            try:
                if not self.is_capturing():
                    self.synchronize()
                return
            except RuntimeError as error:
                reraise_if_fatal(error)
                if is_second_try:
                    raise DeviceLostError(f"{self} is unusable: {summarise(error)}") from error

    @contextlib.contextmanager
    def returning_memory(self) -> Iterator[None]:
        before = torch.cuda.memory_reserved(self.location)
        yield
        if torch.cuda.memory_reserved(self.location) > before:
            torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.location).synchronize()

    def fetch(self, flag: torch.Tensor) -> FetchedFlag:
        on_host = flag.to("cpu", non_blocking=True)  # into pinned memory
        return FetchedFlag(on_host, torch.cuda.current_stream(self.location).record_event())

    def is_capturing(self) -> bool:
        return self.while_current(self.is_current_stream_capturing)

    def is_current_stream_capturing(self) -> bool:
        """The same, for a caller that has made this GPU current."""
        return torch.cuda.is_current_stream_capturing()

    def record_graph(self, call: Callable[[], list[Any]]) -> RecordedGraph:
        return CudaGraph(self.location, call)

    def stream(self) -> int:
        return torch_internals.cuda_stream(self.location.index)

    def while_current(self, function: Callable[..., T], *arguments: Any) -> T:
        """The libraries act on the current GPU, which need not be the tensors'."""
        before = torch_internals.cuda_exchange_device(self.location.index)
        try:
            return function(*arguments)
        finally:
            torch_internals.cuda_restore_device(before)

    def setting_up(self, function: Callable[..., T], *arguments: Any) -> T:
        """`while_current`, for building plans and loading kernels, which a capture may forbid."""
        with driver.relaxed_capture() if self.is_capturing() else contextlib.nullcontext():
            return self.while_current(function, *arguments)

    def handle(self, handles: Handles) -> int:
        """This thread's handle. Call it through `while_current`."""
        return handles.get(self.location.index, self._prepare_thread)

    def _prepare_thread(self) -> bool:
        if self.is_capturing():
            return False
        # Any call into the runtime binds the GPU's context to a new thread.
        torch.cuda.current_stream(self.location).query()
        return True


class CudaTimer:
    """Times the host's part and the whole call in a loop, and the kernels alone by events."""

    was_disturbed = False  # a GPU does not tell when it serves another process

    def __init__(self, activation: torch.Tensor, weight_bytes: int) -> None:
        self._location = activation.device
        self._stream = torch.cuda.current_stream(self._location)
        cache_bytes = torch.cuda.get_device_properties(self._location).L2_cache_size
        # A small weight is fetched in the shadow of the arithmetic, cached or not.
        ballast_bytes = 2 * cache_bytes if weight_bytes >= 1 << 16 else 0
        self._ballast = torch.zeros(ballast_bytes // 4, dtype=torch.float32, device=self._location)
        self._activation = activation if activation.nbytes <= cache_bytes // 2 else None

    def now(self) -> float:
        return time.perf_counter()

    def once(self, call: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, float]:
        self._stream.synchronize()
        start = time.perf_counter()
        result = call()
        self._stream.synchronize()
        return result, time.perf_counter() - start

    def sample(self, call: Callable[[], torch.Tensor]) -> Sample:
        host, whole = self._in_a_loop(call, 1)
        # Even if it is all launches: repeating a slow path would leave its rivals no budget.
        if whole > _CACHES_IRRELEVANT_SECONDS:
            return Sample(whole, whole, host)
        host, loop = self._in_a_loop(call, math.ceil(_SHORTEST_LOOP_SECONDS / whole) + 2)
        return Sample(self._kernel_seconds(call, host), loop, host)

    def _in_a_loop(self, call: Callable[[], torch.Tensor], repeats: int) -> tuple[float, float]:
        """The seconds for each call until the last is queued, and until it has run."""
        self._stream.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        queued = time.perf_counter()
        self._stream.synchronize()
        return (queued - start) / repeats, (time.perf_counter() - start) / repeats

    def _kernel_seconds(self, call: Callable[[], torch.Tensor], host_seconds: float) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.device(self._location):
            # The GPU spins while the host queues all the rest, so no wait for Python is timed.
            torch_internals.cuda_spin(int((3 * host_seconds + 2e-4) * _FASTEST_CLOCK_HERTZ))
            if len(self._ballast):
                self._ballast.sum()  # read, not written: dirty lines would slow the call
                if self._activation is not None:
                    self._activation.sum()
            start.record(self._stream)
            call()
            end.record(self._stream)
        end.synchronize()
        return max(start.elapsed_time(end) / 1e3, 1e-7)
