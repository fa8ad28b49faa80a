"""Finding torch's copy of a library, and keeping its handles."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from megapick.errors import CannotRunNow, reraise_if_fatal

# By function name: the result type, and the types of the arguments.
Signatures = Mapping[str, tuple[Any, Sequence[Any]]]


class VendorError(RuntimeError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def load(posix_name: str, windows_name: str, signatures: Signatures) -> ctypes.CDLL:
    """Only a copy that is loaded already: a second one could be of another version."""
    name = windows_name if os.name == "nt" else posix_name
    try:
        library = ctypes.CDLL(name, mode=getattr(os, "RTLD_NOLOAD", 0))
    except OSError as error:
        reraise_if_fatal(error)
        raise OSError(f"this build of torch has not loaded {name}") from error
    for function, (result, arguments) in signatures.items():
        getattr(library, function).restype = result
        getattr(library, function).argtypes = arguments
    return library


class Handle:
    def __init__(self, pointer: int) -> None:
        self.pointer = pointer


class Handles:
    """One handle for each thread and GPU.

    A finished thread's handle is passed on, since destroying one would synchronise the GPU.
    """

    def __init__(self, create: Callable[[], int]) -> None:
        self._create = create
        self._of_thread = threading.local()
        self._spare: dict[int, list[int]] = {}
        # By handle, for a library whose handles have a stream: that, and whether it was capturing.
        self.streams: dict[int | None, tuple[int, bool]] = {}

    def get(self, gpu: int, prepare_thread: Callable[[], bool]) -> int:
        """`gpu` must be current. `prepare_thread` returns False if no handle may be made now."""
        mine: dict[int, Handle] = self._of_thread.__dict__.setdefault("handles", {})
        if gpu not in mine:
            if not prepare_thread():
                raise CannotRunNow("warm up on this thread before it captures a CUDA graph")
            spare = self._spare.setdefault(gpu, [])
            try:
                mine[gpu] = Handle(spare.pop())
            except IndexError:
                mine[gpu] = Handle(self._create())
            weakref.finalize(mine[gpu], spare.append, mine[gpu].pointer)
        return mine[gpu].pointer
