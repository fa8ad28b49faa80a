"""`megapick doctor`: what this machine offers, and what is wrong with it."""

import argparse
import os
import platform
from collections.abc import Callable
from typing import Any

import torch

import megapick
from megapick.algorithms.compiled import library
from megapick.algorithms.cpu.libraries import has_mkl
from megapick.cli.common import Failure, count, differences, show, store
from megapick.core import state
from megapick.core.settings import Settings
from megapick.errors import summarise
from megapick.report import format_table
from megapick.runtime import c_compiler, launch_extension, prepared
from megapick.runtime.bindings import cublaslt, cudnn
from megapick.runtime.devices.cpu import capabilities
from megapick.runtime.torch_internals import WHY_UNSUPPORTED


def doctor(parsed: argparse.Namespace) -> None:
    settings, usual = vars(state.current.settings), vars(Settings())
    found = {
        "devices": _devices(),
        "libraries": _libraries(),
        "kernels": _kernels() | {"launch": _launch()},
        "compiler": _compiler(),
        "store": _store(),
        "settings": {name: str(value) for name, value in settings.items() if value != usual[name]},
    }
    rows = [
        (topic, name, str(value)) for topic, facts in found.items() for name, value in facts.items()
    ]
    show(parsed, found, format_table(("", "", ""), rows, "<<<").lstrip("\n"))
    if WHY_UNSUPPORTED:
        raise Failure(f"{WHY_UNSUPPORTED}; upgrade megapick, or install an earlier torch")
    if found["store"]["access"] == "unusable":
        raise Failure(
            f"the store {store().folder} can be neither read nor made; set MEGAPICK_CACHE_DIR"
        )


def _devices() -> dict[str, Any]:
    cpu = f"{capabilities().get('cpu_name')}, {torch.backends.cpu.get_cpu_capability()}"
    gpus = {f"cuda:{i}": torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())}
    return {"cpu": f"{cpu}, {count(torch.get_num_threads(), 'thread')}"} | (
        gpus or {"cuda": "none"}
    )


def _libraries() -> dict[str, Any]:
    found = {
        "megapick": megapick.__version__,
        "python": platform.python_version(),
        "torch": WHY_UNSUPPORTED or str(torch.__version__),
        "oneDNN": "present" if torch.backends.mkldnn.is_available() else "absent",
        "MKL": "present" if has_mkl() else "absent",
    }
    if not torch.version.cuda:
        return found | {"CUDA": "this build of torch has none"}
    return found | {
        "CUDA": torch.version.cuda,
        "cuDNN": _attempt(lambda: cudnn.library().cudnnGetVersion()),
        "cuBLASLt": _attempt(lambda: cublaslt.library().cublasLtGetVersion()),
    }


def _kernels() -> dict[str, Any]:
    if why := library.why_missing():
        return {"library": f"missing, since {why}"}
    target = library.known_target()
    where = "built at install" if library.installed(target) else "built into the cache"
    if why := library.why_narrow():
        where += f", since {why}"
    return {"library": _attempt(lambda: library.load() and f"{target.name}, {where}")}


def _launch() -> str:
    if not prepared.launch_in_c:
        is_built = launch_extension.binary().exists()
        can_be_mended = c_compiler.is_supported() and not is_built
        advice = "; install again with a C compiler at hand" if can_be_mended else ""
        return f"in Python, some microseconds slower{advice}"
    return "in C"


def _compiler() -> dict[str, Any]:
    def build() -> str:
        c_compiler.load_afresh("#include <stdint.h>\nint64_t zero;", [], None, "c")
        return "builds and loads kernels"

    if not c_compiler.is_supported():
        return {"command": "none: megapick does not compile C on Windows"}
    compiler = c_compiler.find()
    if compiler is None:
        return {"command": "none found, so nothing is compiled; install gcc, or set CC"}
    command = " ".join(compiler.command)
    is_off = state.current.settings.op_compile is False
    return {
        "command": command,
        "check": "not started: op_compile is off" if is_off else _attempt(build),
    }


def _store() -> dict[str, Any]:
    folder = store().folder
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    is_readable = os.path.isdir(folder) and os.access(folder, os.R_OK | os.X_OK)
    is_writable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
    are_foreign = [bool(differences(key)) for key, _ in store().entries()] if is_readable else []
    return {
        "path": str(folder),
        "access": "writable" if is_writable else "read-only" if is_readable else "unusable",
        "problems": len(are_foreign),
        "for other machines": sum(are_foreign),
        "last fault": store().last_fault or "none",
    }


def _attempt(probe: Callable[[], object]) -> str:
    try:
        return str(probe())
    except Exception as error:
        return f"unusable: {summarise(error)}"
