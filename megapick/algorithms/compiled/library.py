"""Finding the kernel library, and binding its functions to their arguments."""

import ctypes
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from megapick.algorithms.compiled import contract, targets
from megapick.algorithms.compiled.contract import Activation, Arguments, Dtype
from megapick.algorithms.compiled.targets import Target
from megapick.core import state
from megapick.errors import reraise_if_fatal, suppress, warn_once
from megapick.runtime import c_compiler, torch_internals
from megapick.runtime.devices.cpu import capabilities
from megapick.runtime.prepared import CCall

Fields = Mapping[str, Any]

# By their numbers in the contract.
ACTIVATIONS = tuple(one.name.lower() if one else None for one in Activation)
DTYPES = tuple(getattr(torch, one.name.lower()) for one in Dtype)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # that are computed in float32

_PARALLEL_FOR = "torch_parallel_for"
_CFunction: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 8)
_Question: Any = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_void_p)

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
    """That torch itself uses, so `ATEN_CPU_CAPABILITY` governs both on x86."""
    names = (torch.backends.cpu.get_cpu_capability().lower(), targets.NEON.name)
    return next((one for one in targets.of_this_architecture() if one.name in names), None)


def known_target() -> Target:
    found = target()
    assert found is not None
    return found


def has(feature: str) -> bool:
    """One of `targets.FEATURES`, in both the library and this processor."""
    built_for = target()
    own = dict(built_for.features) if built_for else {}
    if feature not in own:
        return False
    needed = own[feature]
    return needed is None or bool(capabilities().get(needed))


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


def _on_torchs_threads(library: ctypes.CDLL) -> ctypes.CDLL:
    parallel_for = torch_internals.address_of(_PARALLEL_FOR)
    ctypes.c_void_p.in_dll(library, "megapick_parallel_for").value = parallel_for
    return library


class Bound(NamedTuple):
    function: CCall
    scratch_bytes: int


def bind(name: str, phases: Sequence[Fields], *details: ctypes.Structure | bytes) -> Bound:
    """`details` is what a kernel that is no convolution is told besides."""
    library, last = load(), len(phases) - 1
    parts = [Arguments(**fields, has_next=i < last) for i, fields in enumerate(phases)]
    data = b"".join([*parts, *details])
    planned = ctypes.create_string_buffer(data, len(data))
    scratch_bytes = _symbol(_Question, library, f"plan_{name}")(planned)
    return Bound(CCall(_symbol(_CFunction, library, name), None, planned.raw), scratch_bytes)


def for_one_size(name: str, files: tuple[str, ...], function: CCall) -> CCall:
    """The same function of one phase, built from these files with its arguments as constants."""
    arguments = contract.initializer(Arguments.from_buffer_copy(function.arguments))
    source = c_compiler.with_macros(targets.source(files), {"CONSTANT_ARGUMENTS": arguments})
    library = c_compiler.load(source, [*targets.FLAGS, *known_target().flags])
    assert library is not None
    return CCall(_symbol(_CFunction, _on_torchs_threads(library), name), *function.args)


def packed_floats(packer: str, fields: Fields) -> int:
    return _symbol(_Question, load(), f"floats_of_{packer}")(bytes(Arguments(**fields)))


@functools.lru_cache(256)
def _symbol(prototype: Any, library: ctypes.CDLL, name: str) -> Any:
    return prototype((f"megapick_{name}", library))
