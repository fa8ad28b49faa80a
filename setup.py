"""Builds the C. It uses no header of Python's or torch's, so one wheel serves all."""

import os
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

PACKAGE = "megapick.algorithms.compiled"
targets = runpy.run_path(str(Path(*PACKAGE.split("."), "targets.py")))
extensions = runpy.run_path(str(Path("megapick", "runtime", "extensions.py")))
# Each with its source and its own flags.
LIBRARIES = {
    f"{PACKAGE}.c.{Path(target.file_name).stem}": (targets["source"](), target.flags)
    for target in targets["of_this_architecture"]()
}
for path in (extensions["FIND"], extensions["LAUNCH"]):
    LIBRARIES[f"megapick.{path.parent.name}.{extensions['built'](path).stem}"] = (
        extensions["source"](path),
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
        flags = [*targets["FLAGS"], *own_flags, "-shared", "-fPIC"]
        command = [*compiler, *flags, "-o", str(output), "-x", "c", "-"]
        try:
            subprocess.run(command, input=source, encoding="utf-8", check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error  # only a warning, since it is optional


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension(name, [], optional=True) for name in LIBRARIES],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
