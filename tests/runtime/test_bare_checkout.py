"""A checkout that was never installed, on a machine that has only some of the packages."""

import pytest
from support import run_python

# What a GPU machine may have: torch, NumPy, and these with all that they need themselves.
WITHOUT = """
import importlib.abc, importlib.metadata, re, sys

def needs(name, found):
    name = re.sub(r"[-_.]+", "-", name).lower()
    if name not in found and any(importlib.metadata.distributions(name=name)):
        found.add(name)
        for line in importlib.metadata.requires(name) or ():
            if "extra ==" not in line:
                needs(re.match(r"[\\w.-]+", line)[0], found)
    return found

present = {"megapick"}
for name in {"torch", "numpy", "filelock", "networkx", "rich", "xxhash", "triton"} - set(ABSENT):
    needs(name, present)
present -= set(ABSENT)
blocked = {
    module
    for module, owners in importlib.metadata.packages_distributions().items()
    if not any(re.sub(r"[-_.]+", "-", owner).lower() in present for owner in owners)
}
assert blocked >= {"platformdirs", "pytest", *ABSENT}
sys.modules.update(dict.fromkeys(blocked))
"""

PROFILED = """
import warnings, torch, megapick as mp
warnings.simplefilter("error", mp.MegapickWarning)
mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
mp.configure(effort="full", time_budget=0.1)
model, x = torch.nn.Conv2d(4, 4, 3).eval(), torch.randn(1, 4, 8, 8)
"""


def without(absent, code, **environment):
    source = f"ABSENT = {absent!r}" + WITHOUT + PROFILED + code
    return run_python(source, prelude="", **environment)


def test_a_cache_folder_is_all_that_it_takes():
    code = """
mp.optimize(model, x)
mp.convert(model)(x).sum().backward()
from megapick.cli import main
main(["doctor"]), main(["report"])
print(mp.stats().problems_profiled)
"""
    assert int(without([], code).split()[-1]) >= 4


@pytest.mark.parametrize(
    ("absent", "cache", "complaint"),
    [("platformdirs", "", "or set MEGAPICK_CACHE_DIR"), ("networkx", None, "networkx")],
)
def test_a_missing_dependency_raises(absent, cache, complaint):
    code = """
for call in (lambda: mp.optimize(model, x), lambda: mp.convert(model)(x)):
    try:
        call()
    except ImportError as error:
        print(error)
"""
    settings = {} if cache is None else {"MEGAPICK_CACHE_DIR": cache}
    errors = without([absent], code, **settings).splitlines()
    assert [complaint in error for error in errors] == [True] * (2 if cache == "" else 1)
