"""The wheel's platform tag."""

import re
import runpy
import shutil
import sys

import pytest
from support import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("setuptools.setup", lambda **options: None)
    return runpy.run_path("setup.py")


def described(libraries, versions=()):
    """As `readelf` does."""
    rows = [f" 0x0000000000000001 (NEEDED)     Shared library: [{name}]" for name in libraries]
    rows += [f"  0x0010:   Name: {version}  Flags: none  Version: 3" for version in versions]
    return "\n".join(rows)


@pytest.mark.parametrize(
    ("libraries", "versions", "tag"),
    [
        (["libc.so.6"], ["GLIBC_2.2.5", "GLIBC_2.14"], "manylinux_2_17"),
        (["libc.so.6", "ld-linux-aarch64.so.1"], ["GLIBC_2.34", "GLIBC_2.4"], "manylinux_2_34"),
        (["libc.musl-aarch64.so.1"], [], "musllinux_1_2"),
        (["libc.so.6", "libasan.so.8"], ["GLIBC_2.17"], "linux"),
        (["libc.so.6"], ["GLIBC_2.17", "GLIBC_ABI_DT_RELR"], "linux"),
        ([], [], "linux"),
    ],
)
def test_a_linux_tag_promises_no_more_than_the_binaries_keep(libraries, versions, tag, script):
    assert script["linux_tag"]("aarch64", described(libraries, versions)) == f"{tag}_aarch64"


@pytest.mark.parametrize(
    ("machine", "pythons", "tag"),
    [
        ("arm64", "macosx_10_9_universal2", "macosx_11_0_arm64"),
        ("x86_64", "macosx_10_9_universal2", "macosx_10_9_x86_64"),
        ("arm64", "macosx_14_0_arm64", "macosx_14_0_arm64"),
    ],
)
def test_a_mac_tag_names_the_one_processor(machine, pythons, tag, script):
    assert script["mac_tag"](machine, pythons) == tag


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("readelf"), reason="needs readelf")
def test_the_wheel_of_the_built_libraries_has_a_tag_that_pypi_takes(script):
    from setuptools import Distribution, Extension

    command = script["AnyPythonWheel"](Distribution({"ext_modules": [Extension("c", [])]}))
    command.bdist_dir = str(ROOT / "megapick")
    command.ensure_finalized()
    assert re.fullmatch(r"py3-none-(many|musl)linux_\d_\d+_\w+", "-".join(command.get_tag()))
