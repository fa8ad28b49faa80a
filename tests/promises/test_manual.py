"""The manual's code runs, its links lead somewhere, and its warnings are the program's."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.M | re.S)


def run(command, folder):
    paths = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}",
    }
    result = subprocess.run(
        command, cwd=folder, env=os.environ | paths, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    assert "MegapickWarning" not in result.stderr


def run_python_of(page, folder):
    """A block that starts with a file's name is that file. The others are one program."""
    program = []
    for block in blocks(page, "python"):
        for library in re.findall(r"^import (torchvision|transformers)$", block, re.M):
            if not importlib.util.find_spec(library):
                pytest.skip(f"needs {library}")
        if name := re.match(r"# (\w+\.py)\n", block):
            (folder / name[1]).write_text(block)
        else:
            program.append(block)
    if program:
        (folder / "page.py").write_text("\n".join(program))
        run([sys.executable, "page.py"], folder)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.stem, marks=[pytest.mark.model] * ("transformers" in page.read_text())
        )
        for page in sorted((DOCS / "guides").glob("*.md"))
    ],
)
def test_a_guide_runs(page, tmp_path):
    assert blocks(page, "python")
    run_python_of(page, tmp_path)
    for commands in blocks(page, "sh"):
        run(["sh", "-ec", commands], tmp_path)


def test_the_readmes_program_runs(tmp_path):
    run_python_of(ROOT / "README.md", tmp_path)
    assert (tmp_path / "page.py").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], path


def test_troubleshooting_quotes_real_warnings():
    source = "".join(path.read_text() for path in (ROOT / "megapick").rglob("*.py"))
    rows = re.findall(r"^\| (`.*?) \|", (DOCS / "troubleshooting.md").read_text(), re.M)
    quotes = [quote for row in rows for quote in re.findall(r"`(.*?)`", row)]
    assert quotes
    assert [quote for quote in quotes if quote not in source] == []
