"""The system's C compiler, and the cache of what it has built."""

import atexit
import ctypes
import functools
import hashlib
import math
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from megapick.core import state
from megapick.core.settings import cache_folder
from megapick.errors import PassingFault, reraise_if_fatal, suppress, warn_once

_TIMEOUT_SECONDS = 300

_SECONDS_BEFORE_RETRYING = 60

FAULTS = state.Slot(dict[Hashable, tuple[float, str]])  # by compiler: when, and how


class CompileError(RuntimeError):
    """There is no compiler, or it refused the source."""


class CompilerFault(CompileError, PassingFault):
    """It failed with no complaint about the source: a full disk, a kill, a missing header."""


class Compiler(NamedTuple):
    command: tuple[str, ...]
    identity: str  # from its bytes: asking for its version would start it


def is_supported() -> bool:
    """The flags, the shared objects and the check of the cache's owner are POSIX's."""
    return os.name == "posix"


def find(name: str | None = None) -> Compiler | None:
    """The named compiler, or the one in $CC, or the system's."""
    return _find(name or os.environ.get("CC", "").strip(), os.environ.get("PATH"))


@functools.cache
def _find(name: str, search_path: str | None) -> Compiler | None:
    if not is_supported():
        return None
    for words in [shlex.split(name)] if name else [["cc"], ["gcc"], ["clang"]]:
        path = shutil.which(words[0], path=search_path)
        if path is not None:
            with suppress(OSError):
                identity = _digest(Path(path).read_bytes() + repr(words[1:]).encode())
                return Compiler((path, *words[1:]), identity)
    return None


def with_macros(source: str, macros: Mapping[str, object]) -> str:
    lines = (
        f"#define {name} {int(v) if isinstance(v, bool) else v}\n" for name, v in macros.items()
    )
    return "".join(lines) + "#line 1\n" + source


def recent_fault() -> str | None:
    compiler = find()
    when, how = (compiler and state.process[FAULTS].get(compiler)) or (-math.inf, None)
    return how if time.monotonic() < when + _SECONDS_BEFORE_RETRYING else None


def require(name: str | None = None) -> Compiler:
    if not is_supported():
        raise CompileError("megapick does not compile C on Windows")
    compiler = find(name)
    if compiler is None:
        wanted = name or os.environ.get("CC") or "cc, gcc or clang"
        raise CompileError(f"no C compiler was found (looked for {wanted})")
    return compiler


def load_afresh(
    source: str, flags: Sequence[str], compiler_name: str | None, language: str
) -> ctypes.CDLL:
    """Without the cache, whose key knows nothing of the headers that a user's source includes."""
    binary = _compile(require(compiler_name), source, flags, language)
    return _save_and_load(_temporary_folder(), "user", binary)


def load(source: str, flags: Sequence[str], may_build: bool = True) -> ctypes.CDLL | None:
    """Build a shared library from self-contained C, unless it is cached, and load it.

    The flags must settle the processor and the rounding, so that any compiler's result will do.
    """
    key = _digest(repr([source, list(flags), platform.system(), platform.machine()]).encode())
    folder = _objects_folder(state.current.settings.cache_dir)
    # A file is named for its contents too, so damage shows before any of it is run.
    for path in (folder / key[:2]).glob(f"{key}-*.so"):
        with suppress(OSError):
            if path.stem == f"{key}-{_digest(path.read_bytes())}":
                return ctypes.CDLL(str(path))
            path.unlink()
    if not may_build:
        return None
    compiler = require()
    if fault := recent_fault():
        raise CompilerFault(fault)
    try:
        try:
            binary = _compile(compiler, source, flags, "c")
        except CompileError as error:
            if isinstance(error, CompilerFault) or _builds_anything(compiler, flags):
                raise
            raise CompilerFault(str(error)) from error
        return _keep(folder, key, binary)
    except (CompilerFault, OSError) as error:
        reraise_if_fatal(error)
        fault = str(error).partition("\n")[0]
        state.process[FAULTS][compiler] = (time.monotonic(), fault)
        advice = "they are tried again later, unless op_compile=False"
        warn_once("compiler", f"the C kernels cannot be built now ({fault}); {advice}")
        raise CompilerFault(fault) from error


def _builds_anything(compiler: Compiler, flags: Sequence[str]) -> bool:
    with suppress(CompileError):
        return bool(_compile(compiler, "#include <stdint.h>\n#include <string.h>\n", flags, "c"))
    return False


def _keep(folder: Path, key: str, binary: bytes) -> ctypes.CDLL:
    try:
        return _save_and_load(folder / key[:2], key, binary)
    except OSError as error:
        reraise_if_fatal(error)
        # Under the store's topic: one folder that cannot be written is worth one warning.
        warn_once(("store", folder.parent), f"compiled kernels cannot be kept in {folder}: {error}")
        return _save_and_load(_temporary_folder(), key, binary)


def _compile(compiler: Compiler, source: str, flags: Sequence[str], language: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="megapick-") as scratch:
        output = Path(scratch, "kernel.so")
        # Flags last, since libraries to link must follow the source.
        command = [*compiler.command, "-shared", "-fPIC", "-o", str(output), "-x", language, "-"]
        try:
            result = subprocess.run(
                [*command, "-x", "none", *flags],
                input=source,
                env=os.environ | {"LC_ALL": "C"},  # its messages are read below
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            reraise_if_fatal(error)
            raise CompilerFault(f"cannot run {compiler.command[0]}: {error}") from error
        if result.returncode != 0 or not output.exists():
            lines = [*result.stderr.splitlines(), f"exit status {result.returncode}"]
            first = next((line for line in lines if "error" in line), lines[0])
            kind = CompileError if re.search(r":\d+:\d+: error: ", first) else CompilerFault
            raise kind(f"the compiler failed: {first}\n{result.stderr}")
        return output.read_bytes()


def _save_and_load(folder: Path, key: str, binary: bytes) -> ctypes.CDLL:
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{key}-{_digest(binary)}.so"
    descriptor, draft = tempfile.mkstemp(".tmp", dir=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(binary)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    return ctypes.CDLL(str(path))


def _objects_folder(cache_dir: Path | None) -> Path:
    """What lies here is run, so nobody but the user may be able to write to it."""
    folder = cache_folder(cache_dir) / "kernels"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        reraise_if_fatal(error)
        return _temporary_folder()  # the store gives the warning
    if status.st_uid not in (os.getuid(), 0) or status.st_mode & 0o022:
        warn_once("kernel cache", f"{folder} is not used, because others can write to it")
        return _temporary_folder()
    return folder


@functools.cache
def _temporary_folder() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="megapick-"), os.getpid()

    def remove() -> None:
        if os.getpid() == owner:  # not a forked child
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(remove)
    return Path(folder)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
