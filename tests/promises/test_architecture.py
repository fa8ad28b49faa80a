"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast
import inspect
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT

import megapick as mp

PACKAGE = ROOT / "megapick"
SOURCES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def places(is_wanted, but_in):
    return [
        f"{path.name}:{node.lineno}"
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if not {path.name, path.parent.name} & set(but_in) and is_wanted(node)
    ]


def test_one_module_has_torchs_private_names():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__") and "megapick" not in name

    ours = {"_replace", "_asdict", "_fields", "_getframe", "_value_", "_GeneratorContextManager"}
    ours |= {"_fields_", "_length_", "_type_"}  # of ctypes
    for tree in SOURCES.values():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                ours.add(node.name)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                ours.add(node.attr)

    def is_torchs(node):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            return any(map(is_private, [*node.module.split("."), *(a.name for a in node.names)]))
        return isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours

    assert places(is_torchs, but_in=())
    # The layers subclass torch's, and so use its protected members.
    assert not places(is_torchs, but_in=("torch_internals", "torch_names.py", "nn.py"))


def test_no_property_has_a_lock_that_a_forked_child_could_find_held():
    def is_from_functools(node):
        if isinstance(node, ast.ImportFrom) and node.module == "functools":
            return "cached_property" in [alias.name for alias in node.names]
        return isinstance(node, ast.Attribute) and node.attr == "cached_property"

    assert places(is_from_functools, but_in=())
    assert not places(is_from_functools, but_in=("caching.py",))


def test_one_module_has_the_mutable_globals():
    top_level = {node for tree in SOURCES.values() for node in tree.body}

    def is_mutable_global(node):
        is_assigned = node in top_level and isinstance(node, ast.Assign | ast.AnnAssign)
        is_empty = is_assigned and node.value and ast.unparse(node.value) in ("{}", "[]", "set()")
        return is_empty or isinstance(node, ast.Global)

    assert not places(is_mutable_global, but_in=("state.py",))


@pytest.mark.parametrize("way", ["function", "layer", "routed"])
def test_a_hit_on_a_c_kernel_crosses_three_files_after_its_front(way):
    mp.configure(force="c_gemm")
    x, layer = torch.randn(8, 32), (torch.nn.Linear if way == "routed" else mp.Linear)(32, 32)
    call = (lambda: mp.linear(x, layer.weight)) if way == "function" else lambda: layer(x)
    files = set()
    with torch.no_grad(), mp.routing() if way == "routed" else torch.no_grad():
        call()
        sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
        try:
            call()
        finally:
            sys.setprofile(None)
    front = {"function": ["functional"], "layer": ["nn"], "routed": ["routing", "routed_operators"]}
    crossed = {path.stem for path in files if PACKAGE in path.parents}
    assert crossed == {*front[way], "proxy", "prepared", "packing"}


@pytest.mark.parametrize("name", mp.__all__)
def test_a_public_name_is_listed_and_has_a_docstring_of_its_own(name):
    assert f"`{name}" in (ROOT / "docs" / "reference" / "api.md").read_text()
    value = getattr(mp, name)
    text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    assert text
    assert not text.startswith(f"{name}(")  # as a dataclass makes up
