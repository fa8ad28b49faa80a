"""The constants of cublasLt.h that are used. Each docstring is the pattern of the C names."""

from ctypes import (
    Structure,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum
from typing import Any


class Status(IntEnum):
    """CUBLAS_STATUS_{}"""

    SUCCESS = 0
    INVALID_VALUE = 7
    ARCH_MISMATCH = 8
    NOT_SUPPORTED = 15


class Data(IntEnum):
    """CUDA_{}"""

    R_32F = 0
    R_64F = 1
    R_16F = 2
    R_16BF = 14


class Compute(IntEnum):
    """CUBLAS_{}"""

    COMPUTE_32F = 68
    COMPUTE_64F = 70
    COMPUTE_32F_FAST_TF32 = 77


class Operation(IntEnum):
    """CUBLAS_OP_{}"""

    N = 0
    T = 1


class Epilogue(IntEnum):
    """CUBLASLT_EPILOGUE_{}"""

    DEFAULT = 1
    RELU = 2
    BIAS = 4
    RELU_BIAS = 6
    GELU = 32  # the tanh form
    GELU_BIAS = 36


class Reduction(IntEnum):
    """CUBLASLT_REDUCTION_SCHEME_{}"""

    NONE = 0
    INPLACE = 1
    COMPUTE_TYPE = 2
    OUTPUT_TYPE = 4
    MASK = 7


class Cluster(IntEnum):
    """CUBLASLT_CLUSTER_{}"""

    SHAPE_1x1x1 = 2
    SHAPE_2x1x1 = 3
    SHAPE_1x2x1 = 5
    SHAPE_2x2x1 = 6
    SHAPE_4x1x1 = 4
    SHAPE_1x4x1 = 8
    SHAPE_4x2x1 = 7
    SHAPE_2x4x1 = 9


class Attribute(IntEnum):
    """An attribute's number, with the C type of its value."""

    ctype: Any

    def __new__(cls, number: int, ctype: Any) -> "Attribute":
        member = int.__new__(cls, number)
        member._value_, member.ctype = number, ctype
        return member


class Desc(Attribute):
    """CUBLASLT_MATMUL_DESC_{}"""

    TRANSA = 3, c_int32
    TRANSB = 4, c_int32
    EPILOGUE = 7, c_uint32
    BIAS_POINTER = 8, c_void_p


class Layout(Attribute):
    """CUBLASLT_MATRIX_LAYOUT_{}"""

    BATCH_COUNT = 5, c_int32
    STRIDED_BATCH_OFFSET = 6, c_int64


class Preference(Attribute):
    """CUBLASLT_MATMUL_PREF_{}"""

    MAX_WORKSPACE_BYTES = 1, c_uint64
    REDUCTION_SCHEME_MASK = 3, c_uint32
    MIN_ALIGNMENT_A_BYTES = 5, c_uint32
    MIN_ALIGNMENT_B_BYTES = 6, c_uint32
    MIN_ALIGNMENT_C_BYTES = 7, c_uint32
    MIN_ALIGNMENT_D_BYTES = 8, c_uint32


class Knob(Attribute):
    """CUBLASLT_ALGO_CONFIG_{}"""

    ID = 0, c_int32
    TILE_ID = 1, c_uint32
    SPLITK_NUM = 2, c_int32
    REDUCTION_SCHEME = 3, c_uint32
    CTA_SWIZZLING = 4, c_uint32
    CUSTOM_OPTION = 5, c_uint32
    STAGES_ID = 6, c_uint32
    CLUSTER_SHAPE_ID = 8, c_uint16


class Capability(Attribute):
    """CUBLASLT_ALGO_CAP_{}"""

    SPLITK_SUPPORT = 0, c_int32
    REDUCTION_SCHEME_MASK = 1, c_uint32
    CTA_SWIZZLING_SUPPORT = 2, c_uint32
    TILE_IDS = 6, c_uint32
    CUSTOM_OPTION_MAX = 7, c_int32
    STAGES_IDS = 13, c_uint32
    MIN_ALIGNMENT_A_BYTES = 16, c_uint32
    MIN_ALIGNMENT_B_BYTES = 17, c_uint32
    MIN_ALIGNMENT_C_BYTES = 18, c_uint32
    MIN_ALIGNMENT_D_BYTES = 19, c_uint32


class Algo(Structure):
    """cublasLtMatmulAlgo_t"""

    _fields_ = (("data", c_uint64 * 8),)


class HeuristicResult(Structure):
    """cublasLtMatmulHeuristicResult_t"""

    _fields_ = (
        ("algo", Algo),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )
