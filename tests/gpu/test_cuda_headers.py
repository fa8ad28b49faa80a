"""Every constant, struct and signature in the bindings, against the vendor's headers."""

import ctypes
import enum
import importlib.util
import inspect
import re
import subprocess
from pathlib import Path

import pytest
from support import run_python

from megapick.runtime.bindings import (
    cublaslt,
    cublaslt_constants,
    cudnn,
    cudnn_constants,
    cudnn_graph,
    driver,
)
from megapick.runtime.bindings.cudnn_constants import Type

pytestmark = pytest.mark.cudnn

PRELUDE = """
#include <cstddef>
#include <type_traits>

// Their headers need the whole toolkit, and only pointers to these types occur.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
struct __half;
struct __nv_bfloat16;

#include <cuda.h>
#include <cudnn_graph.h>
#include <cublasLt.h>

// How a value is passed: as a pointer, a float or an integer, and in how many bytes.
template <class T> constexpr long passing() {
    if constexpr (std::is_void_v<T>) return 0;
    else return sizeof(T) + 100 * std::is_pointer_v<T> + 200 * std::is_floating_point_v<T>;
}
template <long...> struct List {};
template <class R, class... A> List<passing<R>(), passing<A>()...> shape(R (*)(A...));
"""


@pytest.fixture(scope="module")
def include_folders():
    roots = importlib.util.find_spec("nvidia").submodule_search_locations
    return [folder for root in roots for folder in Path(root).glob("*/include")]


def passing(ctype):
    if ctype is None:
        return 0
    is_pointer, is_float = ctype._type_ in "Pz", ctype._type_ in "fd"
    return ctypes.sizeof(ctype) + 100 * is_pointer + 200 * is_float


def claims():
    for module in (cudnn_constants, cublaslt_constants):
        for _, kind in inspect.getmembers(module, inspect.isclass):
            if kind.__module__ == module.__name__ and issubclass(kind, enum.IntEnum):
                yield from (f"{kind.__doc__.format(m.name)} == {m.value}" for m in kind)
            elif kind.__module__ == module.__name__:
                yield f"sizeof({kind.__doc__}) == {ctypes.sizeof(kind)}"
                for name, _ in kind._fields_:
                    field = getattr(kind, name)
                    yield f"offsetof({kind.__doc__}, {name}) == {field.offset}"
                    yield f"sizeof({kind.__doc__}::{name}) == {field.size}"
    for name, (result, arguments) in (
        cudnn.SIGNATURES | cublaslt.SIGNATURES | driver.SIGNATURES
    ).items():
        codes = ", ".join(str(passing(ctype)) for ctype in (result, *arguments))
        yield f"std::is_same_v<decltype(shape({name})), List<{codes}>>"
    elements = {
        Type.HANDLE: "cudnnHandle_t",
        Type.DATA_TYPE: "cudnnDataType_t",
        Type.BOOLEAN: "bool",
        Type.INT64: "int64_t",
        Type.FLOAT: "float",
        Type.DOUBLE: "double",
        Type.VOID_PTR: "void *",
        Type.CONVOLUTION_MODE: "cudnnConvolutionMode_t",
        Type.HEUR_MODE: "cudnnBackendHeurMode_t",
        Type.KNOB_TYPE: "cudnnBackendKnobType_t",
        Type.NAN_PROPOGATION: "cudnnNanPropagation_t",
        Type.NUMERICAL_NOTE: "cudnnBackendNumericalNote_t",
        Type.POINTWISE_MODE: "cudnnPointwiseMode_t",
        Type.BACKEND_DESCRIPTOR: "cudnnBackendDescriptor_t",
        Type.BEHAVIOR_NOTE: "cudnnBackendBehaviorNote_t",
        Type.INT32: "int32_t",
        Type.CHAR: "char",
    }
    for type_ in Type:
        yield f"passing<{elements[type_]}>() == {passing(cudnn._ELEMENT.get(type_, ctypes.c_int))}"
    yield f"CU_STREAM_CAPTURE_MODE_RELAXED == {driver.CAPTURE_MODE_RELAXED}"
    yield f"CUDNN_KNOB_TYPE_COUNTS <= {cudnn_graph._MOST_KNOBS}"
    yield f"CUDNN_NUMERICAL_NOTE_TYPE_COUNT <= {cudnn_graph._MOST_NOTES}"


def refuted(statements, include_folders):
    source = PRELUDE + "".join(f'static_assert({s}, "{s}");\n' for s in statements)
    flags = [f"-isystem{folder}" for folder in include_folders]
    command = ["g++", "-std=c++17", "-fsyntax-only", "-w", *flags, "-xc++", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    return re.findall(r"error: (.*)", result.stderr)


def test_the_compiler_agrees(include_folders):
    statements = list(claims())
    assert len(statements) > 200
    false = "CUDNN_ATTR_TENSOR_STRIDES == 902"
    assert refuted([*statements, false], include_folders) == [f"static assertion failed: {false}"]


def test_attribute_sizes_are_those_the_header_documents(include_folders):
    header = next(
        f / "cublasLt.h" for f in include_folders if (f / "cublasLt.h").exists()
    ).read_text()
    for kind in cublaslt_constants.Attribute.__subclasses__():
        for member in kind:
            comment = header[: header.index(f"  {kind.__doc__.format(member.name)} =")]
            comment = comment[comment.rindex("/**") :]
            sizes = re.findall(r"\bu?int(\d+)_t\b|void ?\*", comment)
            assert int(sizes[-1] or 64) == 8 * ctypes.sizeof(member.ctype), member


def test_nothing_loads_before_a_cuda_tensor_and_then_only_torchs_copies():
    printed = run_python("""
        from megapick.runtime.bindings import cublaslt, cudnn
        mp.set_execution_strategy("PROFILE")
        mp.conv2d(torch.ones(1, 1, 3, 3), torch.ones(1, 1, 3, 3))
        mp.matmul(torch.ones(2, 2), torch.ones(2, 2))
        print(cudnn.library.cache_info().misses + cublaslt.library.cache_info().misses)
        def mapped():
            return {line.split()[-1] for line in open("/proc/self/maps") if "/libcu" in line}
        before = mapped()
        cudnn.library(), cublaslt.library()
        print(mapped() == before, torch.cuda.is_initialized())
    """)
    assert printed.split() == ["0", "True", "False"]
