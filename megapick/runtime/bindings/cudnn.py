"""cuDNN's backend API: the library, its handles, and descriptors that own what they refer to."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import (
    byref,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_void_p,
)
from typing import Any

from megapick.runtime.bindings.cudnn_constants import Attr, Kind, Status, Type
from megapick.runtime.bindings.loading import Handles, Signatures, VendorError, load

SIGNATURES: Signatures = {
    "cudnnGetVersion": (c_size_t, []),
    "cudnnGetErrorString": (c_char_p, [c_int]),
    "cudnnGetLastErrorString": (None, [c_char_p, c_size_t]),
    "cudnnCreate": (c_int, [c_void_p]),
    "cudnnSetStream": (c_int, [c_void_p, c_void_p]),
    "cudnnBackendCreateDescriptor": (c_int, [c_int, c_void_p]),
    "cudnnBackendDestroyDescriptor": (c_int, [c_void_p]),
    "cudnnBackendFinalize": (c_int, [c_void_p]),
    "cudnnBackendSetAttribute": (c_int, [c_void_p, c_int, c_int, c_int64, c_void_p]),
    "cudnnBackendGetAttribute": (c_int, [c_void_p, c_int, c_int, c_int64, c_void_p, c_void_p]),
    "cudnnBackendExecute": (c_int, [c_void_p, c_void_p, c_void_p]),
}

# The remaining types are enums, or INT32.
_ELEMENT: dict[Type, Any] = {
    Type.HANDLE: c_void_p,
    Type.BOOLEAN: c_bool,
    Type.INT64: c_int64,
    Type.FLOAT: c_float,
    Type.DOUBLE: c_double,
    Type.VOID_PTR: c_void_p,
    Type.BACKEND_DESCRIPTOR: c_void_p,
    Type.CHAR: c_char,
}


@functools.cache
def library() -> ctypes.CDLL:
    return load("libcudnn.so.9", "cudnn64_9.dll", SIGNATURES)


def check(status: int) -> None:
    if status != Status.SUCCESS:
        detail = ctypes.create_string_buffer(512)
        library().cudnnGetLastErrorString(detail, len(detail))
        name = library().cudnnGetErrorString(status).decode()
        raise VendorError(f"{name} {detail.value.decode(errors='replace')}".strip(), status)


def is_refusal(error: VendorError) -> bool:
    """Whether cuDNN merely declines this combination of problem, engine and knobs."""
    return Status.BAD_PARAM <= error.status < Status.INTERNAL_ERROR


def _create_handle() -> int:
    handle = c_void_p()
    check(library().cudnnCreate(byref(handle)))
    return handle.value or 0


handles = Handles(_create_handle)


class Descriptor:
    def __init__(self, kind: Kind) -> None:
        self.pointer = c_void_p()
        self._library = library()
        self._referred_to: list[Descriptor] = []  # cuDNN keeps bare pointers to these
        check(self._library.cudnnBackendCreateDescriptor(kind, byref(self.pointer)))

    def __del__(self) -> None:
        if self.pointer:
            self._library.cudnnBackendDestroyDescriptor(self.pointer)

    def set(self, attribute: Attr, type_: Type, *values: Any) -> "Descriptor":
        array = (_ELEMENT.get(type_, c_int) * len(values))(*values)
        set_attribute = self._library.cudnnBackendSetAttribute
        check(set_attribute(self.pointer, attribute, type_, len(values), array))
        return self

    def refer(self, attribute: Attr, *others: "Descriptor") -> "Descriptor":
        self._referred_to += others
        return self.set(attribute, Type.BACKEND_DESCRIPTOR, *(other.pointer for other in others))

    def finalize(self) -> "Descriptor":
        check(self._library.cudnnBackendFinalize(self.pointer))
        return self

    def _read(self, attribute: Attr, type_: Type, array: Any) -> int:
        count = c_int64()
        get_attribute = self._library.cudnnBackendGetAttribute
        room = 0 if array is None else len(array)
        check(get_attribute(self.pointer, attribute, type_, room, byref(count), array))
        return count.value

    def count(self, attribute: Attr, type_: Type) -> int:
        return self._read(attribute, type_, None)

    def get(self, attribute: Attr, type_: Type, most: int = 1) -> Any:
        array = (_ELEMENT.get(type_, c_int) * most)()
        return array[: self._read(attribute, type_, array)]

    def number(self, attribute: Attr, type_: Type = Type.INT64) -> int:
        return self.get(attribute, type_)[0]

    def text(self, attribute: Attr) -> str:
        return (
            self.get(attribute, Type.CHAR, self.count(attribute, Type.CHAR)).rstrip(b"\0").decode()
        )

    def children(self, attribute: Attr, kind: Kind, most: int) -> Sequence["Descriptor"]:
        """cuDNN fills descriptors that the caller made, and for knobs will not say how many."""
        children = [Descriptor(kind) for _ in range(most)]
        for child in children:
            child._referred_to.append(self)
        array = (c_void_p * most)(*(child.pointer for child in children))
        return children[: self._read(attribute, Type.BACKEND_DESCRIPTOR, array)]
