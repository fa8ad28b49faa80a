"""What the rest of the library needs to know about a processor or a GPU."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch.backends import cuda

Family = Literal["conv", "matmul"]
Reader = Callable[[], Any]  # of one of torch's flags
DETERMINISM_READERS = 2
Undo = contextlib.ExitStack  # closing it restores what was changed

# torch's back ends for attention: the reader and the writer of each one's flag.
ATTENTION_FLAGS: dict[str, tuple[Reader, Callable[[bool], None]]] = {
    "flash": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "efficient": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    "math": (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    "cudnn": (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
}


class BackendFlags(NamedTuple):
    """The global flags of torch that bear on a problem."""

    precision: str = "ieee"  # narrower arithmetic that is allowed: "tf32", "bf16" or "float16"
    product_precision: str = "ieee"  # the same for the products that a convolution is made of
    vendor_enabled: bool = True  # oneDNN or cuDNN
    threads: int = 0  # on a CPU
    # On a GPU, where they change what torch's own operator runs:
    deterministic: bool = False
    benchmark: bool = False
    split_sums: str = "any"  # partial sums may be merged in "any" type, a "wide" one, or "none"
    fills_memory: bool = False  # as `torch.empty` does, by a kernel, for deterministic algorithms
    disabled_attention: tuple[str, ...] = ()  # for attention only; see `Device`

    def as_data(self) -> dict[str, Any]:
        """The last two are left out unless they are set, since stored keys were made without."""
        optional = ("fills_memory", "disabled_attention")
        return {k: v for k, v in self._asdict().items() if v or k not in optional}


class Sample(NamedTuple):
    """Seconds for one call."""

    cold: float  # alone, with the weight out of cache, as in a large model; on a GPU, its kernels
    loop: float  # back to back, with all that the caller pays
    host: float | None = None  # on a GPU: what the processor spends on queuing the kernels


class Timer(Protocol):
    was_disturbed: bool  # whether other work held up the last measurement

    def now(self) -> float:
        """The clock that budgets are kept by."""

    def once(self, call: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, float]:
        """Make exactly one call, and return its result and duration."""

    def sample(self, call: Callable[[], torch.Tensor]) -> Sample:
        """Measure a call that is known to be quick enough to repeat."""


class RecordedGraph(Protocol):
    outputs: list[Any]  # each replay writes to these same tensors

    def exclusive_use(self) -> contextlib.AbstractContextManager[None]:
        """Sole use of the graph's inputs and outputs."""

    def replay(self) -> None: ...


class FetchedFlag(NamedTuple):
    on_host: torch.Tensor
    arrival: torch.cuda.Event | None

    def is_ready(self) -> bool:
        return self.arrival is None or self.arrival.query()

    def wait(self) -> bool:
        if self.arrival is not None:
            self.arrival.synchronize()
        return bool(self.on_host)


class Device(ABC):
    kind: Literal["cpu", "cuda"]
    alignment: int  # in bytes, beyond which no library orders its sums by an operand's address

    def __init__(self, location: torch.device) -> None:
        self.location = location

    def __repr__(self) -> str:
        return str(self.location)

    @abstractmethod
    def flag_readers(self, family: Family) -> tuple[Reader, ...]:
        """Of all of torch's flags that bear on this family. The first two ask for determinism."""

    def read_flags(self, family: Family) -> tuple[Any, ...]:
        return tuple([read() for read in self.flag_readers(family)])

    def read_flags_but_threads(self) -> tuple[Any, ...]:
        readers = self.flag_readers("conv")
        return tuple([read() for read in readers if read is not torch.get_num_threads])

    def wants_determinism(self) -> bool:
        return any(read() for read in self.flag_readers("conv")[:DETERMINISM_READERS])

    def disabled_attention(self) -> tuple[str, ...]:
        """The back ends that the user has turned off, by `sdpa_kernel` or by a flag."""
        off = [name for name, (is_on, _) in ATTENTION_FLAGS.items() if not is_on()]
        if self.kind == "cpu":
            return tuple(name for name in off if name != "cudnn")
        if "cudnn" not in off and torch.are_deterministic_algorithms_enabled():
            off.append("cudnn")  # which torch, too, then leaves out
        return tuple(off)

    @abstractmethod
    def conv_memory_format(
        self, input: torch.Tensor, weight: torch.Tensor, geometry: tuple[Any, ...]
    ) -> torch.memory_format:
        """Of the output of torch's own convolution."""

    @abstractmethod
    def flags(self, family: Family, dtype: torch.dtype) -> BackendFlags:
        """The flags that can matter for this dtype; the rest are at their defaults."""

    @abstractmethod
    def set_flags_to(self, family: Family, dtype: torch.dtype, flags: BackendFlags) -> Undo:
        """Set torch's flags so that `flags` reads the same."""

    @abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """The hardware and library versions that a stored result is valid for."""

    @abstractmethod
    def timer(self, activation: torch.Tensor, weight_bytes: int, is_one_row: bool = False) -> Timer:
        """A timer for calls that read this freshly produced tensor and so large a weight.

        With `is_one_row`, as in a decoder, fetching the weight is all of a call's work.
        """

    @abstractmethod
    def free_bytes(self) -> int | None:
        """Memory that can be allocated now, where that is known."""

    def now(self) -> float:
        """The same clock as its timers'."""
        return time.perf_counter()

    def identity(self) -> str:
        """The same in all processes on this machine that mean this device."""
        return self.kind

    def synchronize(self) -> None:
        """Wait for the kernels that this thread has queued, and raise their errors."""
        return

    def fetch(self, flag: torch.Tensor) -> FetchedFlag:
        """Start to bring a result to the host, without waiting for the kernels that make it."""
        return FetchedFlag(flag, None)

    def raise_if_lost(self) -> None:
        """After an error: raise `DeviceLostError` if every later call here would fail too."""
        return

    @contextlib.contextmanager
    def returning_memory(self) -> Iterator[None]:
        """Afterwards, give back to the system what an allocator has taken meanwhile."""
        yield

    def is_capturing(self) -> bool:
        """Whether calls are being recorded into a graph rather than run."""
        return False

    def record_graph(self, call: Callable[[], list[Any]]) -> RecordedGraph:
        raise NotImplementedError("only a GPU has graphs")
