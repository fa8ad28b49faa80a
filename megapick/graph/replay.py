"""A program as a CUDA graph, which launches all its kernels with one call."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from megapick.graph import nodes
from megapick.graph.program import Program
from megapick.graph.snapshot import exact_copy


class Replay:
    """The graph reads and writes fixed addresses, so calls take turns and get copies."""

    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self._program = program
        self._inputs = [exact_copy(x) if isinstance(x, torch.Tensor) else x for x in inputs]
        tensors = [x for x in self._inputs if isinstance(x, torch.Tensor)]
        if not tensors or not all(_is_on_gpu(x) and x.device == tensors[0].device for x in tensors):
            raise ValueError("its inputs are not all on one GPU")
        self._location = tensors[0].device
        values = filter(None, map(nodes.value_of, program.operations))
        if any(value.location != self._location for value in values):
            raise ValueError("it computes something elsewhere, which a replay would leave out")
        self._lock = threading.Lock()
        with torch.cuda.device(self._location):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            # Around the capture too, which leaves its own stream current if it fails.
            with torch.cuda.stream(stream):
                self._load(inputs)
                program(self._inputs)  # handles and workspaces cannot be made during a capture
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(
                    self._graph, stream=stream, capture_error_mode="thread_local"
                ):
                    self._outputs = program(self._inputs)
            self._finished = torch.cuda.Event()
            self._finished.record(stream)
        # The memory must outlive a replay that is still queued on some stream.
        held = (self._graph, self._inputs, self._outputs, program)
        weakref.finalize(self, _release, self._finished, held).atexit = False

    def _load(self, inputs: Sequence[Any]) -> None:
        for fixed, given in zip(self._inputs, inputs, strict=True):
            if isinstance(fixed, torch.Tensor):
                fixed.copy_(given)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        with self._lock, torch.cuda.device(self._location):
            if torch.cuda.is_current_stream_capturing():
                return self._program(inputs)
            # The last call may have been queued on another stream.
            self._finished.wait()
            self._load(inputs)
            self._graph.replay()
            outputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in self._outputs]
            self._finished.record()
        return outputs


def _release(finished: torch.cuda.Event, held: object) -> None:
    finished.synchronize()


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda
