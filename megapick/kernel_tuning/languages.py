"""From source and parameters to a call: in C, in CUDA, or in Python."""

import ctypes
import hashlib
import importlib.util
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from megapick.algorithms.user import code_identity
from megapick.dispatch import arrays
from megapick.kernel_tuning.space import evaluate
from megapick.runtime import c_compiler

Params = Mapping[str, Any]
# Converts the arguments once, so that the call which it returns does nothing but run the kernel.
Binder = Callable[[Sequence[Any]], Callable[[], Any]]

_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".h", ".cuh")


class Launch(NamedTuple):
    """How the problem is divided into a grid of blocks."""

    problem_size: Any
    grid_divisors: tuple[Any, Any, Any]
    block_size_names: Sequence[str] | None

    def sizes(self, params: Params) -> list[int]:
        size = evaluate(self.problem_size, params)
        sizes = [evaluate(one, params) for one in (size if isinstance(size, Sequence) else [size])]
        if not 1 <= len(sizes) <= 3 or not all(isinstance(n, int | np.integer) for n in sizes):
            raise ValueError(f"problem_size must be one to three whole numbers, not {size!r}")
        return [int(n) for n in sizes] + [1] * (3 - len(sizes))

    @property
    def names(self) -> list[str]:
        given = list(self.block_size_names or ())
        return given + [f"block_size_{axis}" for axis in "xyz"][len(given) :]

    def block(self, params: Params) -> list[int]:
        return [
            int(params.get(name, usual))
            for name, usual in zip(self.names, (256, 1, 1), strict=True)
        ]

    def grid(self, params: Params) -> list[int]:
        grid = []
        for size, block, divisors in zip(
            self.sizes(params), self.block(params), self.grid_divisors, strict=True
        ):
            listed = divisors if isinstance(divisors, list | tuple) else [divisors]
            divisor = block if divisors is None else math.prod(evaluate(d, params) for d in listed)
            grid.append(math.ceil(size / divisor))
        return grid


class Kernel(ABC):
    language: str

    def __init__(
        self,
        name: str,
        source: Any,
        launch: Launch,
        gpu: int,
        compiler: str | None,
        options: Sequence[str],
    ) -> None:
        self.name, self.source, self.launch = name, source, launch
        self.gpu, self.compiler, self.options = gpu, compiler, list(options)

    def text(self, params: Params) -> str:
        return self.source(dict(params)) if callable(self.source) else self.source

    def with_macros(self, params: Params) -> str:
        grid = zip(
            ("grid_size_x", "grid_size_y", "grid_size_z"), self.launch.grid(params), strict=True
        )
        return c_compiler.with_macros(
            self.text(params), {"kernel_tuner": 1, **dict(grid), **params}
        )

    def identity(self) -> str:
        text = list(code_identity(self.source)) if callable(self.source) else self.source
        # A Triton kernel is reached through a global name, and its source is what counts.
        scope = getattr(self.source, "__globals__", {})
        used = (
            scope.get(name)
            for name in getattr(getattr(self.source, "__code__", None), "co_names", ())
        )
        sources = [src for thing in used if isinstance(src := getattr(thing, "src", None), str)]
        options = [option for option in self.options if not option.startswith("-I")]
        whole = repr([self.language, text, sources, self.compiler, options])
        if self.language == "CUDA":
            divisors = [tuple(d) if isinstance(d, list) else d for d in self.launch.grid_divisors]
            whole += repr([self.launch.names, list(code_identity(tuple(divisors)))])
        return hashlib.sha256(whole.encode()).hexdigest()[:16]

    @abstractmethod
    def location(self, tensors: Sequence[torch.Tensor]) -> torch.device:
        """Where it runs."""

    @abstractmethod
    def compile(self, params: Params) -> Binder: ...


class CKernel(Kernel):
    language = "C"

    def location(self, tensors: Sequence[torch.Tensor]) -> torch.device:
        c_compiler.require(self.compiler)
        return torch.device("cpu")

    def compile(self, params: Params) -> Binder:
        source = self.with_macros(params)
        is_cpp = 'extern "C"' in source or "++" in (self.compiler or "")
        libraries = ["-fopenmp"] * ("omp" in source) + ["-lm"] + ["-lstdc++"] * is_cpp
        flags = ["-O2", *self.options, *libraries]
        library = c_compiler.load_afresh(source, flags, self.compiler, "c++" if is_cpp else "c")
        try:
            function = library[self.name]
        except AttributeError:
            raise c_compiler.CompileError(
                f'{self.name} is not exported; C++ needs extern "C"'
            ) from None
        function.restype = None

        def in_c(argument: Any) -> Any:
            if (tensor := arrays.as_tensor(argument)) is None:
                return np.ctypeslib.as_ctypes_type(_typed(argument).dtype)(argument)
            return ctypes.c_void_p(_address(tensor, torch.device("cpu")))

        return lambda arguments: partial(function, *map(in_c, arguments))


class CudaKernel(Kernel):
    language = "CUDA"

    def location(self, tensors: Sequence[torch.Tensor]) -> torch.device:
        if importlib.util.find_spec("cupy") is None or not torch.cuda.is_available():
            raise RuntimeError("a CUDA kernel needs a GPU and CuPy (the extra megapick[cupy])")
        return torch.device("cuda", self.gpu)

    def compile(self, params: Params) -> Binder:
        cupy = importlib.import_module("cupy")
        with cupy.cuda.Device(self.gpu):
            # Asked for by expression, so that C++ names and templates need no `extern "C"`.
            module = cupy.RawModule(
                code=self.with_macros(params),
                options=tuple(self.options),
                name_expressions=[self.name],
            )
            function = module.get_function(self.name)
        grid, block = tuple(self.launch.grid(params)), tuple(self.launch.block(params))

        def in_cuda(argument: Any) -> Any:
            if (tensor := arrays.as_tensor(argument)) is None:
                return _typed(argument)
            return np.uint64(_address(tensor, torch.device("cuda", self.gpu)))

        def launch(values: tuple[Any, ...]) -> None:
            stream = cupy.cuda.Stream.from_external(torch.cuda.current_stream(self.gpu))
            with cupy.cuda.Device(self.gpu), stream:
                function(grid, block, values)

        return lambda arguments: partial(launch, tuple(map(in_cuda, arguments)))


class PythonKernel(Kernel):
    language = "Python"

    def location(self, tensors: Sequence[torch.Tensor]) -> torch.device:
        return next((t.device for t in tensors if t.is_cuda), torch.device("cpu"))

    def compile(self, params: Params) -> Binder:
        return lambda arguments: partial(self.source, *arguments, **params)


def _address(tensor: torch.Tensor, location: torch.device) -> int:
    if tensor.device != location:
        raise TypeError(f"an argument is on {tensor.device}, and the kernel runs on {location}")
    return tensor.data_ptr()


def _typed(scalar: Any) -> Any:
    """Python's own numbers pass as C's int and float."""
    if isinstance(scalar, np.generic):
        return scalar
    if isinstance(scalar, int | float):
        return np.int32(scalar) if isinstance(scalar, int) else np.float32(scalar)
    raise TypeError(f"an argument must be an array or a number, not {type(scalar).__name__}")


def kernel_for(
    name: str,
    source: Any,
    lang: str | None,
    launch: Launch,
    gpu: int,
    compiler: str | None,
    options: Sequence[str],
) -> Kernel:
    folders = []
    if isinstance(source, os.PathLike) or (
        isinstance(source, str) and "\n" not in source and source.endswith(_SUFFIXES)
    ):
        folders = [f"-I{Path(source).resolve().parent}"]
        source = Path(source).read_text(encoding="utf-8-sig")
    if not isinstance(source, str) and not callable(source):
        raise TypeError(f"kernel_source is text, a file or a function, not {type(source).__name__}")
    if isinstance(options, str):
        raise TypeError(f"compiler_options is a list of strings, such as [{options!r}]")
    lang = lang or ("Python" if callable(source) else "CUDA" if "__global__" in source else "C")
    kinds: dict[str, Callable[..., Kernel]] = {
        "c": CKernel,
        "cuda": CudaKernel,
        "cupy": CudaKernel,
        "python": PythonKernel,
    }
    if lang.lower() not in kinds:
        raise ValueError(f"unknown lang {lang!r}; choose from C, CUDA and Python")
    if lang.lower() == "python" and not callable(source):
        raise TypeError("with lang='Python', kernel_source is a function")
    return kinds[lang.lower()](name, source, launch, gpu, compiler, [*options, *folders])
