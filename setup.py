"""Builds the C. It uses no header of Python's or torch's, so one wheel serves all."""

import importlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

OLDEST_GLIBC = 17  # manylinux2014, the first for Arm
PACKAGE = "megapick.algorithms.compiled"
# These two import torch, which a build lacks. So empty packages stand in for them.
for package in ("megapick", "megapick.algorithms"):
    empty = types.ModuleType(package)
    empty.__path__ = [str(Path(*package.split(".")).resolve())]
    sys.modules.setdefault(package, empty)
targets = importlib.import_module(f"{PACKAGE}.targets")
launch = importlib.import_module("megapick.runtime.launch_extension")
# Each with its source and its own flags.
LIBRARIES = {
    f"{PACKAGE}.c.{Path(target.file_name).stem}": (targets.source(), target.flags)
    for target in targets.of_this_architecture()
}
LIBRARIES[f"megapick.runtime.{launch.binary().stem}"] = (
    launch.SOURCE.read_text("utf-8"),
    ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else (),
)


class BuildLibraries(build_ext):
    def get_ext_filename(self, name: str) -> str:
        return os.path.join(*name.split(".")) + ".so"

    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        for outdated in output.parent.glob(f"{output.stem.rpartition('-')[0]}-*.so"):
            outdated.unlink()
        compiler = shlex.split(os.environ.get("CC") or "cc")
        source, own_flags = LIBRARIES[extension.name]
        flags = [*targets.FLAGS, *own_flags, "-shared", "-fPIC"]
        command = [*compiler, *flags, "-o", str(output), "-x", "c", "-"]
        try:
            subprocess.run(command, input=source, encoding="utf-8", check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error  # only a warning, since it is optional


def linux_tag(machine: str, dynamic_sections: str) -> str:
    """For binaries that `readelf` describes so. PyPI takes only a tag that names the C library."""
    libraries = set(re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic_sections))
    versions = re.findall(r"Name: (\S+) +Flags", dynamic_sections)
    of_glibc = [re.fullmatch(r"GLIBC_2\.(\d+)(\.\d+)?", version) for version in versions]
    if libraries and libraries <= {"libc.so", f"libc.musl-{machine}.so.1"}:
        return f"musllinux_1_2_{machine}"
    is_glibc = libraries and all(re.match(r"(libc\.so\.6$|ld-linux)", name) for name in libraries)
    if is_glibc and all(of_glibc):
        newest = max([OLDEST_GLIBC, *(int(match[1]) for match in of_glibc)])
        return f"manylinux_2_{newest}_{machine}"
    return (
        f"linux_{machine}"  # nothing was built, or $CC has added a library, such as a sanitizer's
    )


def mac_tag(machine: str, pythons_tag: str) -> str:
    """A universal2 Python names both processors, but the C is built for one."""
    major, minor = map(int, pythons_tag.split("_")[1:3])
    if machine == "arm64" and major < 11:
        major, minor = 11, 0  # its first macOS
    return f"macosx_{major}_{minor}_{machine}"


def dynamic_sections_of(binaries: list[Path]) -> str:
    if not (binaries and shutil.which("readelf")):
        return ""
    command = ["readelf", "--wide", "--dynamic", "--version-info", *binaries]
    return subprocess.check_output(command, env=os.environ | {"LC_ALL": "C"}, text=True)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        tag = super().get_tag()[2]
        if not self.plat_name_supplied and tag.startswith("linux_"):
            binaries = list(Path(self.bdist_dir).rglob("*.so"))
            tag = linux_tag(tag.removeprefix("linux_"), dynamic_sections_of(binaries))
        elif not self.plat_name_supplied and tag.startswith("macosx_"):
            tag = mac_tag(platform.machine(), tag)
        return "py3", "none", tag


setup(
    ext_modules=[Extension(name, [], optional=True) for name in LIBRARIES],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
