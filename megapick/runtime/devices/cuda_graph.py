"""Kernels recorded once as a CUDA graph, and launched again with one call."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch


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
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(
                    self._graph, stream=stream, capture_error_mode="thread_local"
                ):
                    self.outputs = call()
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


def _release(finished: torch.cuda.Event, held: object) -> None:
    finished.synchronize()
