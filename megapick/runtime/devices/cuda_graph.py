"""Kernels recorded once as a CUDA graph, and launched again with one call."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megapick.errors import reraise_if_fatal, summarise

_SYNCHRONIZED = "called a synchronizing CUDA operation"  # torch's warning


class CaptureFailed(RuntimeError):
    """torch 2.11 does not clean up after it, so the same must not be captured again."""


class CudaGraph:
    def __init__(self, location: torch.device, call: Callable[[], list[Any]]) -> None:
        self._location = location
        self._lock = threading.Lock()
        with torch.cuda.device(location):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            # Around the capture too, which leaves its own stream current if it fails.
            with torch.cuda.stream(stream):
                call()  # handles and workspaces cannot be made during a capture
                if _synchronizes(call):
                    raise RuntimeError("it synchronizes with the GPU")
                self._graph = torch.cuda.CUDAGraph()
                try:
                    with torch.cuda.graph(
                        self._graph, stream=stream, capture_error_mode="thread_local"
                    ):
                        self.outputs = call()
                except Exception as error:
                    reraise_if_fatal(error)
                    raise CaptureFailed(summarise(error)) from error
            self._finished = torch.cuda.Event()
            self._finished.record(stream)
        # The memory must outlive a replay that is still queued on some stream.
        held = (self._graph, self.outputs, call)
        weakref.finalize(self, _release, self._finished, held).atexit = False

    @contextlib.contextmanager
    def exclusive_use(self) -> Iterator[None]:
        with self._lock, torch.cuda.device(self._location):
            self._finished.wait()  # the last call may have been queued on another stream
            try:
                yield
            finally:
                self._finished.record()

    def replay(self) -> None:
        self._graph.replay()


def _synchronizes(call: Callable[[], object]) -> bool:
    """By torch's warnings. Its mode "error" is for the process, and would fail other threads."""
    mode, waited = torch.cuda.get_sync_debug_mode(), set()
    with warnings.catch_warnings():
        show = warnings.showwarning

        def notice(message: Warning | str, *details: Any) -> None:
            if _SYNCHRONIZED in str(message):
                waited.add(threading.get_ident())
            else:
                show(message, *details)

        warnings.showwarning = notice  # type: ignore[assignment]
        warnings.filterwarnings("always", _SYNCHRONIZED)
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(mode or "warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return threading.get_ident() in waited


def _release(finished: torch.cuda.Event, held: object) -> None:
    finished.synchronize()
