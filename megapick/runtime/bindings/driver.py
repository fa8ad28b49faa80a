"""The one call of the CUDA driver that torch does not offer."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p

from megapick.runtime.bindings.loading import Signatures, VendorError, load

SIGNATURES: Signatures = {"cuThreadExchangeStreamCaptureMode": (c_int, [c_void_p])}
CAPTURE_MODE_RELAXED = 2


@functools.cache
def library() -> ctypes.CDLL:
    return load("libcuda.so.1", "nvcuda.dll", SIGNATURES)


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread make calls, such as allocations, that would spoil a graph capture."""
    mode, exchange = c_int(CAPTURE_MODE_RELAXED), library().cuThreadExchangeStreamCaptureMode
    if status := exchange(byref(mode)):
        raise VendorError(f"cannot relax the capture mode: CUDA error {status}", status)
    try:
        yield
    finally:
        exchange(byref(mode))
