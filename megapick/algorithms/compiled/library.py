"""Finding the kernel library, and binding its functions to their arguments."""

import array
import ctypes
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from megapick.algorithms.compiled import targets
from megapick.algorithms.compiled.targets import Target
from megapick.core import state
from megapick.errors import suppress, warn_once
from megapick.runtime import c_compiler, torch_internals
from megapick.runtime.prepared import CCall

Fields = Mapping[str, Any]

_CFunction: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 7)


@functools.cache
def target() -> Target | None:
    """The widest that torch itself uses, so `ATEN_CPU_CAPABILITY` governs both."""
    names = (torch.backends.cpu.get_cpu_capability().lower(), targets.NEON.name)
    return next((one for one in targets.of_this_architecture() if one.name in names), None)


def known_target() -> Target:
    found = target()
    assert found is not None
    return found


@functools.cache
def installed(built_for: Target) -> ctypes.CDLL | None:
    with suppress(OSError):
        return _on_torchs_threads(ctypes.CDLL(str(targets.FOLDER / built_for.file_name)))
    return None


def why_missing() -> str | None:
    """None if the library is installed, is in the cache, or can be built. It builds nothing."""
    if (built_for := target()) is None:
        return "there is none for this processor or system: it needs AVX2, AVX-512 or NEON"
    if found := installed(built_for) or _from_cache(may_build=False):
        return found if isinstance(found, str) else None
    if state.current.settings.op_compile is False:
        return "it was not built at install, and op_compile=False forbids building it now"
    if c_compiler.find() is None:
        return "there was no C compiler at install, and none is found now; install gcc or clang"
    return None


def load() -> ctypes.CDLL:
    found = installed(known_target()) or _from_cache(may_build=why_missing() is None)
    if not isinstance(found, ctypes.CDLL):
        raise c_compiler.CompilerFault(f"the kernel library is missing, since {why_missing()}")
    return found


def get_ready() -> None:
    """Before a search, whose budget a build must not use up."""
    if why_missing() is None:
        with suppress(c_compiler.CompilerFault):  # which has warned, and postpones the kernels
            load()
    if why := why_missing():
        warn_once("library", f"the CPU is tuned without megapick's kernel library, since {why}")


def _from_cache(may_build: bool) -> ctypes.CDLL | str | None:
    """Text if the compiler has refused the source, which no later try would mend."""
    known, key = state.process.kernel_libraries, state.current.settings.cache_dir
    if key not in known or (may_build and known[key] is None):
        flags = [*targets.FLAGS, *known_target().flags]
        try:
            library = c_compiler.load(targets.source(), flags, may_build)
            known[key] = library and _on_torchs_threads(library)
        except c_compiler.CompilerFault:
            raise
        except c_compiler.CompileError as error:
            known[key] = str(error).partition("\n")[0]
    return known[key]


def for_one_size(files: tuple[str, ...], fields: Fields) -> ctypes.CDLL:
    """One kernel's source, built with its arguments as constants."""
    values = (f".{name} = {_in_c(value)}" for name, value in fields.items())
    macros = {"CONSTANT_ARGUMENTS": "{" + ", ".join(values) + "}"}
    source = c_compiler.with_macros(targets.source(files), macros)
    library = c_compiler.load(source, [*targets.FLAGS, *known_target().flags])
    assert library is not None
    return _on_torchs_threads(library)


def _in_c(value: int | tuple[int, ...]) -> str:
    return "{" + ", ".join(map(_in_c, value)) + "}" if isinstance(value, tuple) else f"{value:d}"


def _on_torchs_threads(library: ctypes.CDLL) -> ctypes.CDLL:
    parallel_for = torch_internals.address_of("torch_parallel_for")
    ctypes.c_void_p.in_dll(library, "megapick_parallel_for").value = parallel_for
    return library


@functools.cache
def _declared_arguments() -> dict[str, Any]:
    """The fields of `Arguments` in arguments.h, in their order, each with its zero."""
    header = re.sub("//.*", "", (targets.FOLDER / "arguments.h").read_text("utf-8"))
    declared = re.findall(r"(\w+)(\[3\])?", " ".join(re.findall(r"long ([^;]*);", header)))
    return {name: (0, 0, 0) if is_triple else 0 for name, is_triple in declared}


def bind(name: str, phases: Sequence[Fields], library: ctypes.CDLL | None = None) -> CCall:
    declared, longs = _declared_arguments(), array.array("q")
    for fields in phases:
        given = {**declared, **fields, "has_next": 1}
        assert len(given) == len(declared)
        for value in given.values():
            longs.extend(value) if type(value) is tuple else longs.append(value)
    longs[-1] = 0
    return CCall(_function(library or load(), name), longs.tobytes())


@functools.lru_cache(256)
def _function(library: ctypes.CDLL, name: str) -> Any:
    return _CFunction((f"megapick_{name}", library))
