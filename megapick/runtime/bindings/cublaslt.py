"""cuBLASLt: describing a product, asking for algorithms, checking one, and launching it."""

import ctypes
import functools
from collections.abc import Mapping
from ctypes import (
    byref,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
    sizeof,
)
from typing import Any, NamedTuple

import torch

from megapick.runtime.bindings.cublaslt_constants import (
    Algo,
    Attribute,
    Capability,
    Compute,
    Data,
    Desc,
    Epilogue,
    HeuristicResult,
    Knob,
    Layout,
    Operation,
    Preference,
    Status,
)
from megapick.runtime.bindings.loading import Handles, Signatures, VendorError, load

_SET = (c_int, [c_void_p, c_int, c_void_p, c_size_t])
_GET = (c_int, [c_void_p, c_int, c_void_p, c_size_t, c_void_p])

SIGNATURES: Signatures = {
    "cublasLtGetVersion": (c_size_t, []),
    "cublasLtGetStatusName": (c_char_p, [c_int]),
    "cublasLtCreate": (c_int, [c_void_p]),
    "cublasLtMatmulDescCreate": (c_int, [c_void_p, c_int, c_int]),
    "cublasLtMatmulDescSetAttribute": _SET,
    "cublasLtMatmulDescDestroy": (c_int, [c_void_p]),
    "cublasLtMatrixLayoutCreate": (c_int, [c_void_p, c_int, c_uint64, c_uint64, c_int64]),
    "cublasLtMatrixLayoutSetAttribute": _SET,
    "cublasLtMatrixLayoutDestroy": (c_int, [c_void_p]),
    "cublasLtMatmulPreferenceCreate": (c_int, [c_void_p]),
    "cublasLtMatmulPreferenceSetAttribute": _SET,
    "cublasLtMatmulPreferenceDestroy": (c_int, [c_void_p]),
    "cublasLtMatmulAlgoGetHeuristic": (c_int, [*[c_void_p] * 7, c_int, c_void_p, c_void_p]),
    "cublasLtMatmulAlgoCheck": (c_int, [c_void_p] * 8),
    "cublasLtMatmulAlgoCapGetAttribute": _GET,
    "cublasLtMatmulAlgoConfigGetAttribute": _GET,
    "cublasLtMatmulAlgoConfigSetAttribute": _SET,
    "cublasLtMatmul": (c_int, [*[c_void_p] * 14, c_size_t, c_void_p]),
}

_REFUSALS = (Status.INVALID_VALUE, Status.ARCH_MISMATCH, Status.NOT_SUPPORTED)


@functools.cache
def library() -> ctypes.CDLL:
    major = str(torch.version.cuda).partition(".")[0]
    return load(f"libcublasLt.so.{major}", f"cublasLt64_{major}.dll", SIGNATURES)


def check(status: int) -> None:
    if status != Status.SUCCESS:
        raise VendorError(library().cublasLtGetStatusName(status).decode(), status)


def _create_handle() -> int:
    handle = c_void_p()
    check(library().cublasLtCreate(byref(handle)))
    return handle.value or 0


handles = Handles(_create_handle)


class _Descriptor:
    def __init__(self, kind: str, *arguments: int) -> None:
        self.pointer = c_void_p()
        self._set = getattr(library(), f"cublasLt{kind}SetAttribute")
        self._destroy = getattr(library(), f"cublasLt{kind}Destroy")
        check(getattr(library(), f"cublasLt{kind}Create")(byref(self.pointer), *arguments))

    def __del__(self) -> None:
        if self.pointer:
            self._destroy(self.pointer)

    def set(self, attribute: Attribute, value: int) -> None:
        boxed = attribute.ctype(value)
        check(self._set(self.pointer, attribute, byref(boxed), sizeof(boxed)))


def knob(algo: Algo, which: Knob) -> int:
    value = which.ctype()
    get = library().cublasLtMatmulAlgoConfigGetAttribute
    check(get(byref(algo), which, byref(value), sizeof(value), byref(c_size_t())))
    return value.value


def with_knobs(algo: Algo, changes: Mapping[Knob, int]) -> Algo:
    changed = Algo.from_buffer_copy(algo)
    for which, number in changes.items():
        value = which.ctype(number)
        put = library().cublasLtMatmulAlgoConfigSetAttribute
        check(put(byref(changed), which, byref(value), sizeof(value)))
    return changed


def capability(algo: Algo, which: Capability) -> list[int]:
    """Its values: one for most capabilities, any number for the tiles and the stages."""
    get, size = library().cublasLtMatmulAlgoCapGetAttribute, c_size_t(sizeof(which.ctype))
    if which in (Capability.TILE_IDS, Capability.STAGES_IDS):
        check(get(byref(algo), which, None, 0, byref(size)))
    values = (which.ctype * (size.value // sizeof(which.ctype)))()
    if len(values):
        check(get(byref(algo), which, values, sizeof(values), byref(size)))
    return list(values)


class Matrix(NamedTuple):
    """Column-major, as it lies in memory; `transposed` is applied when it is read."""

    rows: int
    columns: int
    leading: int
    batch_stride: int
    alignment: int
    transposed: bool = False


class Gemm(NamedTuple):
    """``d = epilogue(op(a) @ op(b) + c)``, where `c`, if there is one, is laid out like `d`."""

    data: Data
    compute: Compute
    batch: int
    a: Matrix
    b: Matrix
    d: Matrix
    epilogue: Epilogue
    c_alignment: int | None = None
    bias_alignment: int | None = None

    @property
    def alignments(self) -> dict[str, int]:
        c = self.c_alignment or self.d.alignment
        return {"A": self.a.alignment, "B": self.b.alignment, "C": c, "D": self.d.alignment}


class Matmul:
    """The descriptors of one product, for one thread: a launch writes the bias pointer to them."""

    def __init__(self, gemm: Gemm, handle: int) -> None:
        self.gemm = gemm
        self._handle = handle
        is_double = gemm.compute == Compute.COMPUTE_64F
        self._desc = _Descriptor(
            "MatmulDesc", gemm.compute, Data.R_64F if is_double else Data.R_32F
        )
        self._desc.set(Desc.TRANSA, Operation.T if gemm.a.transposed else Operation.N)
        self._desc.set(Desc.TRANSB, Operation.T if gemm.b.transposed else Operation.N)
        self._desc.set(Desc.EPILOGUE, gemm.epilogue)
        if gemm.bias_alignment:
            # Never read through: the heuristic only looks at how the address is aligned.
            self._desc.set(Desc.BIAS_POINTER, 256 + gemm.bias_alignment)
        self._owned = [self._layout(matrix) for matrix in (gemm.a, gemm.b, gemm.d, gemm.d)]
        self._layouts = [layout.pointer for layout in self._owned]
        scalar: Any = c_double if is_double else c_float
        self._alpha, self._beta = byref(scalar(1)), byref(scalar(1 if gemm.c_alignment else 0))

    def _layout(self, matrix: Matrix) -> _Descriptor:
        layout = _Descriptor("MatrixLayout", self.gemm.data, *matrix[:3])
        if self.gemm.batch > 1:
            layout.set(Layout.BATCH_COUNT, self.gemm.batch)
            layout.set(Layout.STRIDED_BATCH_OFFSET, matrix.batch_stride)
        return layout

    def suggestions(
        self, count: int, workspace_bytes: int, reductions: int
    ) -> list[tuple[Algo, int]]:
        """Algorithms with their workspace sizes, best first. `reductions` is a mask of schemes."""
        preference = _Descriptor("MatmulPreference")
        preference.set(Preference.MAX_WORKSPACE_BYTES, workspace_bytes)
        preference.set(Preference.REDUCTION_SCHEME_MASK, reductions)
        for name, alignment in self.gemm.alignments.items():
            preference.set(Preference[f"MIN_ALIGNMENT_{name}_BYTES"], alignment)
        results, found = (HeuristicResult * count)(), c_int()
        status = library().cublasLtMatmulAlgoGetHeuristic(
            self._handle,
            self._desc.pointer,
            *self._layouts,
            preference.pointer,
            count,
            results,
            byref(found),
        )
        if status in _REFUSALS:
            return []
        check(status)
        return [
            (Algo.from_buffer_copy(result.algo), result.workspaceSize)
            for result in results[: found.value]
            if result.state == Status.SUCCESS
        ]

    def workspace_for(self, algo: Algo) -> int | None:
        """The workspace that an algorithm needs here, or None if it cannot run this product."""
        result = HeuristicResult()
        status = library().cublasLtMatmulAlgoCheck(
            self._handle, self._desc.pointer, *self._layouts, byref(algo), byref(result)
        )
        if status in _REFUSALS or (status == Status.SUCCESS and result.state != Status.SUCCESS):
            return None
        check(status)
        # That check sees no pointers.
        for name, alignment in self.gemm.alignments.items():
            if capability(algo, Capability[f"MIN_ALIGNMENT_{name}_BYTES"])[0] > alignment:
                return None
        return result.workspaceSize

    def launch(
        self,
        algo: Algo,
        pointers: tuple[int, int, int, int],
        bias: int,
        workspace: tuple[int, int],
        stream: int,
    ) -> None:
        """`pointers` are those of a, b, c and d; `workspace` is a pointer and a size."""
        if bias:
            self._desc.set(Desc.BIAS_POINTER, bias)
        (a, b, c, d), (a_layout, b_layout, c_layout, d_layout) = pointers, self._layouts
        factors = (self._alpha, a, a_layout, b, b_layout)
        sums = (self._beta, c, c_layout, d, d_layout)
        multiply = library().cublasLtMatmul
        check(
            multiply(
                self._handle, self._desc.pointer, *factors, *sums, byref(algo), *workspace, stream
            )
        )
