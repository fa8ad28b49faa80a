"""A torch that has lost a private name, or has changed what one means."""

import ast
import re

import pytest
import torch
from support import ROOT, run_python

import megapick as mp
from megapick.runtime import prepared, torch_names

PACKAGE = ROOT / "megapick"


def test_this_torch_has_them_all():
    assert torch_names.missing() == []


def test_every_private_name_in_use_is_looked_for():
    folder = PACKAGE / "runtime" / "torch_internals"
    tree = ast.parse((folder / "__init__.py").read_text() + (folder / "dispatcher.py").read_text())
    roots = {
        "_torch": "",
        "_C": "_C.",
        "_python_dispatch": "utils._python_dispatch.",
        "_forward_ad": "autograd.forward_ad.",
        "frames": "_C._dynamo.eval_frame.",
    }
    chains = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    splits = (chain.split(".", 1) for chain in chains if re.fullmatch(r"[\w.]+", chain))
    used = {roots[root] + rest for root, rest in splits if root in roots}
    source = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    used |= {f"utils._pytree.{name}" for name in re.findall(r"\bpytree\.(\w+)", source)}
    used |= {f"_C._get_{flag}" for flag in re.findall(r'\bflag(?:_reader)?\("(\w+)"', source)}
    required = [f"{path}." for path in torch_names.required()]

    def is_covered(name):
        is_a_member = name.endswith((".append", ".values", ".__file__"))
        is_optional = name.startswith("_C._aoti")
        return is_a_member or is_optional or any(path.startswith(f"{name}.") for path in required)

    assert len(used) > 80
    assert sorted(name for name in used if not is_covered(name)) == []


class Without:
    """A view of torch without one name. Many cannot be deleted, or come back when asked for."""

    def __init__(self, owner, path):
        self._owner, (self._first, _, self._rest) = owner, path.partition(".")

    def __call__(self):
        return self._owner()

    def __getattr__(self, name):
        if name == self._first and not self._rest:
            raise AttributeError(name)
        value = getattr(self._owner, name)
        return Without(value, self._rest) if name == self._first else value


def test_each_name_is_missed(monkeypatch):
    for path in torch_names.required():
        monkeypatch.setattr(torch_names, "torch", Without(torch, path))
        assert torch_names.missing() == [f"torch.{path}"]


def test_a_dispatch_key_is_missed(monkeypatch):
    parse = torch._C._parse_dispatch_key
    monkeypatch.setattr(torch._C, "_parse_dispatch_key", lambda k: parse(k.replace("FPGA", "?")))
    assert torch_names.missing() == ["the dispatch key FPGA"]


WITHOUT_THE_NAMES = """
import functools, sys, warnings, torch, torch._dynamo, torch.nn.functional as F
from megapick_launcher import main

# torch itself needs most of them, so they are gone only while megapick is imported.
removed = []
for path in sorted(NAMES, reverse=True):
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, torch)
    if "ops" not in owners and name != "OpOverload" and name in vars(owner):
        value = vars(owner)[name]
        try:
            delattr(owner, name)
        except (AttributeError, TypeError):  # of a type written in C
            continue
        removed.append((owner, name, value))
assert len(removed) > 70

caught = []
warnings.simplefilter("always")
warnings.showwarning = lambda message, category, *_: caught.append((category, str(message)))
import megapick as mp, megapick.compile_backend, megapick.cli.doctor

for owner, name, value in removed:
    if name not in ("_storage_Use_Count", "_empty_strided_cpu"):
        setattr(owner, name, value)
"""

EVERY_WAY_IN = """
import copy
from support import conv_block, randomised

def same(ours, theirs):
    assert torch.equal(ours, theirs)

mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
x, w, q = torch.randn(2, 8, 9, 9), torch.randn(8, 8, 3, 3), torch.randn(2, 4, 70, 32)
same(mp.conv2d(x, w, padding=1), F.conv2d(x, w, padding=1))
same(mp.conv_transpose2d(x, w), F.conv_transpose2d(x, w))
same(mp.linear(q, q[0, 0]), F.linear(q, q[0, 0]))
same(mp.einsum("abij,abkj->abik", q, q), torch.einsum("abij,abkj->abik", q, q))
same(mp.scaled_dot_product_attention(q, q, q), F.scaled_dot_product_attention(q, q, q))
same(torch.from_numpy(mp.conv2d(x.numpy(), w.numpy())), F.conv2d(x, w))
assert "_storage_Use_Count" in mp.explain(mp.conv2d, x, w).why

nn = torch.nn
model = randomised(nn.Sequential(
    conv_block(), nn.ConvTranspose2d(8, 8, 2), nn.Flatten(2), nn.Linear(100, 8),
    nn.TransformerEncoderLayer(8, 2, 16),
))
expected = model(x)
converted = mp.convert(copy.deepcopy(model), batch_norm=True)
same(converted(x), expected)
with mp.profile(), mp.routing():
    same(model(x), expected)
    mp.conv2d(x, w)
mp.enable()
same(model(x), expected)
mp.disable()
optimized = mp.optimize(model, x)
assert optimized.report.chosen == "plain"
same(optimized(x), expected)
same(copy.deepcopy(optimized)(input=x), expected)
backend = megapick.compile_backend.compile_graph
for owner, name, value in removed:  # Dynamo has its own use for them
    setattr(owner, name, value)
with torch.no_grad():
    same(torch.compile(converted[:4], backend=backend, fullgraph=True)(x), model[:4](x))
converted.train()(x).sum().backward()
torch.optim.SGD(converted.parameters(), 0.1).step()

sys.argv = ["megapick", "run", SCRIPT]
main()
assert mp.stats().problems_profiled == 0
(message,) = (text for category, text in caught if category is mp.MegapickWarning)
print(message)
"""


def test_without_them_it_warns_once_and_torch_answers(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import torch\nprint(torch.ones(2, 3).matmul(torch.ones(3, 2)).sum().item())")
    given = f"NAMES, SCRIPT = {torch_names.required()!r}, {str(script)!r}"
    printed, message = run_python(given + WITHOUT_THE_NAMES + EVERY_WAY_IN, prelude="").splitlines()
    assert printed == "12.0"
    assert "torch._C._storage_Use_Count" in message
    assert "torch answers every call" in message


WITHOUT_A_NAME_OF_DYNAMOS = """
import pytest, torch._dynamo.convert_frame
from support import assert_near, conv_block, randomised

del torch._dynamo.convert_frame.compile_lock
model, x = randomised(conv_block()), torch.randn(1, 8, 5, 5)
with pytest.warns(mp.MegapickWarning, match="operator by operator.*compile_lock"):
    optimized = mp.optimize(model, x)
assert_near(optimized(x), model(x))
print(optimized.report.chosen)
"""


def test_a_name_that_only_a_trace_needs_costs_only_the_graph():
    assert run_python(WITHOUT_A_NAME_OF_DYNAMOS).strip() == "operators"


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.Tensor, "_cdata", property(lambda tensor: 64)),
        (torch.Tensor, "_cdata", property(lambda tensor: tensor.untyped_storage()._cdata)),
        (torch._C, "_aoti", None),
    ],
    ids=["a number", "another object", "no way to tell"],
)
def test_the_c_is_not_used_unless_cdata_makes_a_handle(owner, name, value, monkeypatch):
    assert prepared.launch_in_c
    monkeypatch.setattr(owner, name, value)
    with pytest.warns(mp.MegapickWarning, match="kernels are launched from Python") as caught:
        loaded = prepared._launch_in_c()
    assert (loaded, len(caught)) == (None, 1)
