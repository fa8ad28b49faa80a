"""Programs that nobody has edited."""

import contextlib
import copy
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, Net, assert_near, counting, run_python
from torch import matmul as imported_earlier
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import megapick as mp
from megapick import cli
from megapick.core.problem import Geometry
from megapick.dispatch import call_cache
from megapick.runtime import torch_internals

# Few algorithms take a small batched product.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch is denied")

CALLS = {
    "conv1d": lambda a: F.conv1d(a, a[..., :2]),
    "conv2d": lambda a: torch.conv2d(input=a, weight=a[None, :, :2, :2], padding=[1, 1]),
    "conv3d": lambda a: F.conv3d(a[None], a[None, None, :2], None, 2),
    "conv_transpose1d": lambda a: F.conv_transpose1d(a, a, stride=2, output_padding=1),
    "conv_transpose2d": lambda a: F.conv_transpose2d(a, a[:, None]),
    "conv_transpose3d": lambda a: F.conv_transpose3d(a[None], a[None, None]),
    "linear": lambda a: F.linear(a, a[0], bias=a[0, 0]),
    "matmul @": lambda a: a @ a[0],
    "matmul method": lambda a: a.matmul(other=a[0]),
    "matmul imported": lambda a: imported_earlier(a, a[0]),
    "matmul mm": lambda a: a[0].mm(a[1]),
    "matmul bmm": lambda a: torch.bmm(a[:1].expand(4, 4, 4), a),
    "matmul addmm": lambda a: torch.addmm(a[2], a[0], mat2=a[1]),
}


@contextlib.contextmanager
def enabled():
    mp.enable()
    try:
        yield
    finally:
        mp.disable()


@contextlib.contextmanager
def in_both_ways():
    with enabled(), mp.routing():
        yield


@pytest.fixture(params=[mp.routing, enabled, in_both_ways], ids=lambda way: way.__name__)
def routed(request):
    return request.param


def met(function, *args, **kwargs):
    """The function's result, and the choices for what megapick got of it."""
    with call_cache.listening() as heard:
        result = function(*args, **kwargs)
    return result, [call.choice for call in heard if call.choice]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CALLS)
def test_torchs_calls_go_through_the_proxy_inside_the_block_only(name, mode, routed):
    mp.configure(deny="torch")
    a, call = torch.randn(4, 4, 4), CALLS[name]
    with routed(), mp.routing() if routed is mp.routing else contextlib.nullcontext(), mode():
        (_, (choice,)), _, actual = met(call, a), call(a), call(a)
    assert choice.problem.label == name.split()[0]
    assert not choice.is_torch
    expected, choices = met(call, a)
    assert not choices
    assert_near(actual, expected)


def with_grads(function):
    def run(*tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(function(*leaves).sin().sum(), leaves)]
        )

    return run


def inside_torch():
    a, image = torch.randn(4, 4, 4), torch.randn(2, 4, 5, 5)
    gru, conv = nn.GRU(4, 4), nn.Conv2d(4, 3, 2)
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    weight = conv.weight.detach()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced, scripted = torch.jit.trace(conv, image), torch.jit.script(nn.Linear(4, 3))
    # Each with the number of products that it makes.
    return {
        "einsum": (lambda: torch.einsum("bij,bkj->bik", a, a[:1].expand(4, 4, 4)), 1),
        "tensordot": (lambda: torch.tensordot(a, a, 2), 1),
        "gru": (torch.no_grad()(lambda: gru(a)[0]), 5),
        "fast path": (torch.no_grad()(lambda: encoder(a)), 5),
        "traced": (torch.no_grad()(lambda: traced(image)), 1),
        "scripted": (lambda: scripted(a), 1),
        "out": (lambda: torch.addmm(a[0], a[1], a[2], out=torch.empty(4, 4)), 1),
        "vmap": (lambda: torch.vmap(torch.mm, (0, None))(a, a[0]), 1),
        "backward": (lambda: with_grads(partial(torch.addmm, alpha=2))(*a[:3]), 2),
        "conv backward": (
            lambda: with_grads(lambda x, w: torch.convolution(x, w, None, *Geometry.plain(2)))(
                image, weight
            ),
            2,
        ),
    }


@pytest.mark.parametrize("name", inside_torch())
def test_products_inside_torch_are_met(name, routed):
    mp.configure(deny="torch")
    function, count = inside_torch()[name]
    with routed():
        (_, choices), _, actual = met(function), function(), function()
    assert len(choices) >= count
    assert not all(choice.is_torch for choice in choices)
    assert_near(actual, function())


@pytest.mark.parametrize("name", ["einsum", "tensordot", "gru", "fast path", "traced", "scripted"])
def test_a_miss_is_an_error_in_the_calls_that_torch_makes_itself_too(name, routed):
    function, _ = inside_torch()[name]
    mp.set_execution_strategy("PROFILE")
    mp.configure(on_miss="error")
    # TorchScript passes on the text of an error, and not its type.
    with routed(), pytest.raises((mp.NotTunedError, RuntimeError), match="no result is stored"):
        function()


def test_routing_covers_its_own_thread_and_enable_covers_all():
    a = torch.randn(4, 4)
    with ThreadPoolExecutor(1) as other:

        def is_routed():
            return bool(other.submit(met, torch.mm, a, a).result()[1])

        with mp.routing():
            assert not is_routed()
        with enabled():
            assert is_routed()
        assert not is_routed()


def test_nothing_is_patched_and_disable_gives_torch_its_kernels_back():
    printed = run_python("""
        import threading
        def everything():
            return vars(threading.Thread).copy(), torch.overrides.has_torch_function
        def table():
            return [torch._C._dispatch_dump_table(f"aten::{op}") for op in ("mm", "linear")]
        before, kernels = everything(), table()
        mp.enable(), mp.enable()
        print(everything() == before, table() == kernels)
        mp.disable(), mp.disable()
        print(table() == kernels)
    """)
    assert printed.split() == ["True", "False", "True"]


def test_a_block_that_raises_leaves_the_thread_as_it_was():
    def keys():
        return (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )

    mp.set_execution_strategy("PROFILE")
    mp.configure(on_miss="error")
    before = keys()
    with pytest.raises(mp.NotTunedError), mp.routing():
        torch.ones(3, 3) @ torch.ones(3, 3)
    assert keys() == before


def test_a_trained_weight_is_not_packed_for_its_gradients(routed):
    x, weight = torch.randn(3, 4, requires_grad=True), nn.Parameter(torch.randn(4, 5))
    loss = x.mm(weight).square().sum()
    with routed():
        assert {choice.problem.weights for choice in met(loss.backward)[1]} == {"changing"}
        with torch.no_grad():
            assert met(torch.mm, x, weight)[1][0].problem.weights == "hashed"


def test_routed_and_converted_layers_are_one_problem(routed):
    layer, x = nn.Linear(4, 3), torch.randn(2, 5, 4)
    with routed():
        (choice,) = met(layer, x)[1]
    assert met(mp.convert(layer), x)[1] == [choice]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_autocast_and_double_backward_are_torchs(dtype, routed):
    mp.configure(deny="torch")
    model = nn.Sequential(nn.Conv1d(4, 4, 2), nn.Tanh(), nn.Linear(4, 4))
    x = torch.randn(2, 4, 5, requires_grad=True)

    def penalty():
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            y = torch.einsum("bij,bkj->bik", model(x), x[..., :4])
            (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return y, torch.autograd.grad(slope.square().sum(), model[0].weight)[0].to(y.dtype)

    with routed():
        actual = penalty()
    for ours, theirs in zip(actual, penalty(), strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs)


def test_tracers_and_modes_see_torchs_own_operators(routed):
    mp.configure(deny="torch")
    model, x = nn.Sequential(nn.Conv1d(4, 4, 2), nn.Linear(4, 4)), torch.randn(2, 4, 5)

    def seen():
        dynamic = ({0: torch.export.Dim("batch")},)
        with FlopCounterMode(display=False) as counter:
            model(x)
        graph = torch.export.export(model, (x,), dynamic_shapes=dynamic).run_decompositions().graph
        return counter.get_total_flops(), [node.target for node in graph.nodes]

    with routed():
        actual = seen()
        branch = torch.cond(x.sum() > -1e9, lambda x: x @ (-x).mT, lambda x: -x @ (-x).mT, (x,))
    assert actual == seen()
    assert_near(branch, -x @ x.mT)


@pytest.mark.parametrize(
    "name", ["MultiheadAttention", "TransformerEncoderLayer", "TransformerDecoderLayer"]
)
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_convert_reaches_attention(name, is_training):
    mp.configure(deny="torch")
    layer = getattr(nn, name)(8, 2, dropout=0.0, batch_first=True).train(is_training)
    x = torch.randn(2, 3, 8)
    count = {"MultiheadAttention": 3, "TransformerEncoderLayer": 1}.get(name, 2)
    model = Net(lambda m, x: pytree.tree_leaves(m.layer(*[x] * count))[0], layer=layer)
    with torch.set_grad_enabled(is_training):
        expected = model(x)
        actual, choices = met(copy.deepcopy(mp.convert(model)), x)
    assert any(24 in choice.problem.weight.shape for choice in choices)  # the packed projections
    assert_near(actual, expected)
    assert_near(pytree.tree_leaves(torch.jit.script(layer)(*[x] * count))[0], expected)
    if name != "TransformerDecoderLayer":
        assert torch.fx.Tracer().is_leaf_module(layer, "")


@pytest.mark.parametrize("function", [F.linear, nn.Linear(4, 4), lambda x, w: x @ w])
def test_explain_takes_torchs_functions_and_layers(function):
    mp.configure(force="swapped")
    arguments = [torch.randn(4, 4)] * (1 if isinstance(function, nn.Module) else 2)
    report = mp.explain(function, *arguments)
    assert (report.chosen, "under routing" in report.why) == ("swapped", True)


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda a: mp.conv1d(a.cfloat(), a.cfloat()[..., None]), "complex64"),
        (lambda a: mp.mm(a[:0], a), "empty"),
        (lambda a: torch.mm(a.to_sparse(), a), "sparse"),
        (lambda a: mp.addmm(a, a, a, alpha=0), "alpha"),
        (lambda a: mp.mm(a.to("meta"), a.to("meta")), "meta"),
        (lambda a: mp.linear(a, a[0]), "rare form"),
        (lambda a: a + a, "no convolution, product"),
    ],
)
def test_explain_says_why_a_call_is_not_covered(call, why):
    report = mp.explain(call, torch.ones(2, 2))
    assert (report.problem, why in report.why) == (None, True)


def test_other_arguments_and_errors_are_torchs(routed):
    a = torch.randn(4, 4)
    expected = torch.addmm(a, a, a, beta=2)
    with routed():
        assert torch.equal(torch.addmm(a, a, a, beta=2), expected)
        assert torch.mm(a, a, out=expected) is expected
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            a @ a[:3]
        with pytest.raises(TypeError, match="unsupported operand"):
            a @ 3


def test_an_algorithms_own_calls_are_not_routed(routed):
    mp.set_execution_strategy("PROFILE")
    layer, x = mp.Conv2d(32, 32, 3), torch.randn(1, 32, 8, 8)
    with routed(), counting() as change, torch.no_grad():
        assert len(mp.explain_model(lambda: [layer(x), layer(x)]).reports) == 1
    assert change.profiled == 1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("forward_inside", "backward_inside"), [(True, True), (True, False), (False, True)]
)
def test_a_checkpoint_gives_the_right_gradients(reentrant, forward_inside, backward_inside, routed):
    mp.configure(force="swapped")
    # Square, so that a transposed or swapped saved tensor raises no error.
    leaves = x, w, v = [torch.randn(8, 8, requires_grad=True) for _ in range(3)]

    def block(x):
        y = F.linear(F.linear(x, w).tanh(), v, w[0]).tanh()
        return (y[None] @ v[None]).tanh()

    expected = torch.autograd.grad(block(x).square().sum(), leaves)
    with routed() if forward_inside else contextlib.nullcontext():
        output, choices = met(checkpoint, block, x, use_reentrant=reentrant)
    loss = output.square().sum()
    assert len(choices) == 3 * forward_inside
    with routed() if backward_inside else contextlib.nullcontext():
        loss.backward()
    for leaf, right in zip(leaves, expected, strict=True):
        assert_near(leaf.grad, right)


@pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore:.*torch.jit")
def test_the_transformer_encoder_keeps_its_fast_path():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[3], [5]])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        with mp.routing():
            actual = encoder(x, src_key_padding_mask=padding)
            scripted = torch.jit.script(layer.eval())(x)
        assert_near(scripted, layer(x))
    assert not expected[0, 3:].any()
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_function_is_routed_without_a_graph_break(dynamic, routed):
    mp.configure(force="swapped")
    layer, x = nn.Linear(4, 4), torch.randn(2, 3, 4)

    def function(x):
        return layer(x).relu() @ x.mT

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    with routed():
        actual, choices = met(compiled, x)
        with torch.compiler.set_stance("fail_on_recompile" if dynamic else "default"):
            compiled(torch.randn(5, 7, 4))
    assert [choice.report.chosen for choice in choices] == ["swapped", "torch"]
    assert_near(actual, function(x))


def test_inductors_external_calls_are_routed():
    mp.configure(deny="torch")
    model, x = (
        nn.Sequential(nn.Conv2d(3, 4, 2, bias=False), nn.Flatten(), nn.Linear(16, 4)),
        torch.randn(2, 3, 3, 3),
    )
    torch.compiler.reset()
    with mp.routing():
        actual, choices = met(torch.compile(model), x)
    assert [choice.problem.op for choice in choices] == ["conv", "matmul"]
    assert_near(actual, model(x))


PROGRAM = """
import sys, threading, torch, neighbour

class Worker(threading.Thread):
    def run(self):
        torch.ones(3, 5) @ torch.ones(5, 2)

if __name__ == "__main__":
    torch.ones(4, 4) @ torch.ones(4, 4)
    Worker().start()
    print(sys.argv[1:], sys.modules["megapick"].get_execution_strategy().value)
    sys.exit(3)
"""


def megapick_run(folder, *arguments):
    command = [sys.executable, "-m", "megapick", "run", *arguments]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_run_keeps_arguments_and_exit_code_and_routes_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGAPICK_TUNING_SHARE", "1000")
    (tmp_path / "app").mkdir()
    (tmp_path / "app/program.py").write_text(PROGRAM)
    (tmp_path / "app/neighbour.py").touch()
    arguments = ["--strategy", "x", "-m", "--", "a b"]
    first = megapick_run(tmp_path, "app/program.py", *arguments)
    assert (first.returncode, first.stdout) == (3, f"{arguments} 2\n")
    assert "tuning (2 problems tuned, 0 from the store)" in first.stderr
    second = megapick_run(
        tmp_path / "app", "--strategy", "profile_reproducible", "-m", "program", "-h"
    )
    assert (second.returncode, second.stdout) == (3, "['-h'] 6\n")
    assert "(0 problems tuned, 2 from the store)" in second.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "name a script"),
        (["absent.py"], "no file 'absent.py'"),
        (["-m", "absent"], "no module named 'absent'"),
        (["--strategy", "fast", "x.py"], "HEURISTIC, PROFILE"),
    ],
)
def test_run_names_what_is_wrong(arguments, complaint, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", *arguments])
    assert complaint in capsys.readouterr().err


def test_blocks_may_end_in_any_order():
    first, second = mp.routing(), mp.routing()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert torch_internals.is_thread_routed()
    second.__exit__(None, None, None)
    assert not torch_internals.is_thread_routed()


def test_a_block_that_ends_in_another_thread_leaves_that_threads_own():
    with ThreadPoolExecutor(1) as pool, mp.routing():
        block = mp.routing()
        pool.submit(block.__enter__).result()
        block.__exit__(None, None, None)
        assert torch_internals.is_thread_routed()
    assert not torch_internals.is_thread_routed()


def test_a_thread_whose_block_ended_elsewhere_is_unrouted_after_its_next():
    def routed_after_a_block():
        with mp.routing():
            pass
        return torch_internals.is_thread_routed()

    with ThreadPoolExecutor(1) as pool:
        block = mp.routing()
        pool.submit(block.__enter__).result()
        block.__exit__(None, None, None)
        assert not pool.submit(routed_after_a_block).result()


def test_explain_tells_the_callers_routing_from_its_own():
    a = torch.randn(4, 4)
    assert "only under routing" in mp.explain(lambda: torch.einsum("ij,jk", a, a)).why
    assert "only under routing" not in mp.explain(lambda: mp.einsum("ij,jk", a, a)).why
