"""Finding the kernel library, and binding its functions to their arguments."""

import ctypes
import functools
import re
import struct
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from megapick.algorithms.compiled import targets
from megapick.algorithms.compiled.targets import Target
from megapick.core import state
from megapick.errors import reraise_if_fatal, suppress, warn_once
from megapick.runtime import c_compiler, torch_internals
from megapick.runtime.devices.cpu import capabilities
from megapick.runtime.prepared import CCall

Fields = Mapping[str, Any]

# As in arguments.h.
ACTIVATIONS = (None, "relu", "relu6", "hardswish", "silu", "gelu", "gelu_tanh")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_PARALLEL_FOR = "torch_parallel_for"
_CFunction: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 8)

BUILT = state.Slot(dict[Hashable, Any])  # libraries, by cache folder


@functools.cache
def target() -> Target | None:
    """The widest, unless the install could build only a narrower one, as with an old assembler."""
    widest = _widest()
    if widest == targets.AVX512 and not installed(widest) and installed(targets.AVX2):
        return targets.AVX2
    return widest


@functools.cache
def _widest() -> Target | None:
    """That torch itself uses, so `ATEN_CPU_CAPABILITY` governs both."""
    names = (torch.backends.cpu.get_cpu_capability().lower(), targets.NEON.name)
    return next((one for one in targets.of_this_architecture() if one.name in names), None)


def known_target() -> Target:
    found = target()
    assert found is not None
    return found


def has(feature: str) -> bool:
    """One of `targets.FEATURES`, in both the library and this processor."""
    built_for, needed = target(), targets.FEATURES[feature]
    is_built = built_for is not None and feature in built_for.features
    return is_built and (needed is None or bool(capabilities().get(needed)))


@functools.cache
def installed(built_for: Target) -> ctypes.CDLL | None:
    with suppress(OSError):
        return _on_torchs_threads(ctypes.CDLL(str(targets.FOLDER / built_for.file_name)))
    return None


def why_missing() -> str | None:
    """None if the library is installed, is in the cache, or can be built. It builds nothing."""
    if (built_for := target()) is None:
        return "there is none for this machine: it needs Linux or macOS, and AVX2, AVX-512 or NEON"
    if why := _why_no_threads():
        return why
    if found := installed(built_for) or _from_cache(may_build=False):
        return found if isinstance(found, str) else None
    if state.current.settings.op_compile is False:
        return "it was not built at install, and op_compile=False forbids building it now"
    if c_compiler.find() is None:
        return "there was no C compiler at install, and none is found now; install gcc or clang"
    return None


@functools.cache
def _why_no_threads() -> str | None:
    try:
        torch_internals.address_of(_PARALLEL_FOR)
    except OSError as error:
        reraise_if_fatal(error)
        return str(error)
    return None


def why_narrow() -> str | None:
    """None unless the processor could run a faster build than the one in use."""
    if target() == _widest():
        return None
    return "the AVX-512 build is missing; install megapick again with a newer C compiler"


def load() -> ctypes.CDLL:
    if why := why_narrow():
        warn_once("narrow library", f"the slower AVX2 kernels run, since {why}")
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
    known, key = state.process[BUILT], state.current.settings.cache_dir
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
    parallel_for = torch_internals.address_of(_PARALLEL_FOR)
    ctypes.c_void_p.in_dll(library, "megapick_parallel_for").value = parallel_for
    return library


@functools.cache
def _declared_arguments() -> tuple[dict[str, int | slice], int]:
    """Where each field of `Arguments` in arguments.h stands, and how many longs they make."""
    header = re.sub("//.*", "", (targets.FOLDER / "arguments.h").read_text("utf-8"))
    declared = re.findall(r"(\w+)(\[3\])?", " ".join(re.findall(r"long ([^;]*);", header)))
    places: dict[str, int | slice] = {}
    count = 0
    for name, is_triple in declared:
        places[name] = slice(count, count + 3) if is_triple else count
        count += 3 if is_triple else 1
    return places, count


def bind(
    name: str, phases: Sequence[Fields], library: ctypes.CDLL | None = None, details: bytes = b""
) -> CCall:
    """`details` is what a kernel that is no convolution is told besides."""
    (places, count), packed = _declared_arguments(), b""
    for index, fields in enumerate(phases, start=1):
        longs: list[Any] = [0] * count
        for field, value in fields.items():
            longs[places[field]] = value
        longs[places["has_next"]] = index < len(phases)  # type: ignore[index]
        packed += struct.pack(f"{count}q", *longs)
    return CCall(_function(library or load(), name), None, packed + details)


def scratch_bytes(phases: Sequence[Fields]) -> int:
    return max(f["threads"] * f.get("scratch_bytes", 0) + f.get("shared_bytes", 0) for f in phases)


@functools.lru_cache(256)
def _function(library: ctypes.CDLL, name: str) -> Any:
    return _CFunction((f"megapick_{name}", library))
