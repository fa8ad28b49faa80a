"""NumPy and CuPy arrays as operands: shared with torch by DLPack, and returned in kind."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from megapick.runtime import torch_internals


def library_of(operands: Sequence[object]) -> ModuleType | None:
    """NumPy or CuPy, if the first operand is one of its arrays."""
    for name in ("numpy", "cupy"):
        library = sys.modules.get(name)  # with no CuPy imported there is no CuPy array
        if library is not None and isinstance(operands[0], library.ndarray):
            for operand in operands:
                if operand is not None and not isinstance(operand, library.ndarray):
                    kind = f"{type(operand).__module__}.{type(operand).__name__}"
                    raise TypeError(f"cannot mix a {name} array with a {kind}")
            return library
    return None


@contextlib.contextmanager
def as_tensors(library: ModuleType, operands: Sequence[Any]) -> Iterator[list[Any]]:
    """The arrays as tensors of the dtype that NumPy would compute in."""
    dtype = library.result_type(*(array.dtype for array in operands if array is not None))
    with _on_stream_of(library, operands[0]), torch_internals.autocast_disabled():
        yield [
            None if array is None else _as_tensor(library, array.astype(dtype, copy=False))
            for array in operands
        ]


def from_tensor(library: ModuleType, tensor: torch.Tensor) -> Any:
    # A capsule for CuPy: torch would refuse its per-thread stream, and no wait is needed.
    is_cupy = library.__name__ == "cupy"
    return library.from_dlpack(torch_internals.to_dlpack(tensor) if is_cupy else tensor)


def _as_tensor(library: ModuleType, array: Any) -> torch.Tensor:
    # torch has no negative strides, and DLPack neither odd ones nor another byte order.
    if any(step < 0 or step % array.itemsize for step in array.strides) or not array.dtype.isnative:
        array = library.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    try:
        return from_dlpack(array)
    except BufferError:  # older NumPy does not export a read-only array
        return from_dlpack(array.copy())


@contextlib.contextmanager
def _on_stream_of(library: ModuleType, array: Any) -> Iterator[None]:
    """Work on CuPy's stream, so that both allocators reuse memory in the order of that stream."""
    if library.__name__ != "cupy":
        yield
        return
    with array.device:
        gpu, pointer = array.device.id, library.cuda.get_current_stream().ptr
        stream = (
            torch.cuda.ExternalStream(pointer, gpu) if pointer else torch.cuda.default_stream(gpu)
        )
        with torch.cuda.device(gpu), torch.cuda.stream(stream):
            yield


def as_tensor(value: object) -> torch.Tensor | None:
    """A tensor on the memory of any kind of array; None for anything else."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    library = library_of([value])
    return None if library is None else _as_tensor(library, value)


def like(original: object, value: Any) -> Any:
    """A tensor as an array of the original's kind, sharing memory if it is on the right device."""
    library = library_of([original])
    if library is None:
        return value
    return library.from_dlpack(value.cpu() if library.__name__ == "numpy" else value.cuda())
