"""A model's Python keeps its meaning under `optimize`, and a trace disturbs no other thread."""

import gc
import os
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Net, assert_near, conv_block, randomised, run_python, runner_of, traces
from torch import nn

import megapick as mp
from megapick.optimization import compiled_graph

SCALE = 1.0


def linear(forward, **parts):
    return Net(forward, f=nn.Linear(8, 8), **parts).eval()


def test_it_learns_from_its_first_call_and_one_trace_serves_every_mode_and_size():
    model = linear(lambda m, x: m.f(x).relu())
    fast = mp.optimize(model)
    assert (fast.report.why, traces(fast)) == ("it has not been called", 0)
    modes = torch.enable_grad, torch.no_grad, torch.inference_mode, mp.routing
    for rows, mode in enumerate(modes, 2):
        with mode():
            assert_near(fast(x := torch.randn(rows, 8)), model(x))
    assert (fast.report.calls, traces(fast)) == (4, 1)


@pytest.mark.parametrize("batch", [1, 3])
def test_after_an_example_no_batch_waits(batch, monkeypatch):
    model = randomised(conv_block())
    fast = mp.optimize(model, torch.randn(batch, 8, 6, 6))
    monkeypatch.delattr(compiled_graph, "Planner")
    for size in 1, 2, 40:
        assert_near(fast(x := torch.randn(size, 8, 9, 7)), model(x))
    assert (fast.report.calls, traces(fast)) == (3, 2)


def test_a_global_is_followed_and_the_report_names_it(monkeypatch):
    model, x = linear(lambda m, x: m.f(x) * SCALE), torch.randn(2, 8)
    fast = mp.optimize(model)
    fast(x)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    for _ in range(2):
        assert_near(fast(x), model(x))
    first, second = fast.report.traces
    assert (first.calls, second.calls, "SCALE" in second.why) == (1, 2, True)


def test_a_new_trace_names_the_argument():
    fast = mp.optimize(nn.Linear(8, 8).eval())
    fast(torch.randn(2, 8)), fast(input=torch.randn(2, 3, 8))
    assert "input" in fast.report.traces[1].why


def test_a_hook_sees_every_call():
    model, seen = linear(lambda m, x: m.f(x).relu()), []
    model.f.register_forward_hook(lambda module, given, output: seen.append(output))
    fast, inputs = mp.optimize(model, torch.ones(2, 8)), torch.randn(3, 2, 8)
    assert not seen
    for x in inputs:
        fast(x)
    assert_near(torch.stack(seen), F.linear(inputs, model.f.weight, model.f.bias))
    assert fast.report.calls == 3


@pytest.mark.filterwarnings("ignore:.*piece by piece")
@pytest.mark.parametrize("question", [torch.is_inference_mode_enabled, torch.is_grad_enabled])
def test_a_model_that_asks_for_the_mode_is_told_the_callers(question):
    model, x = linear(lambda m, x: m.f(x) + question()).requires_grad_(False), torch.randn(2, 8)
    fast = mp.optimize(model, x)
    for mode in torch.inference_mode, torch.enable_grad, torch.no_grad:
        with mode():
            assert_near(fast(x), model(x))


@pytest.mark.filterwarnings("ignore:.*piece by piece")
def test_a_size_is_an_int_to_the_models_python():
    model = linear(lambda m, x: m.f(x) * len(f"{x.shape[0]}") * isinstance(x.shape[0], int))
    fast = mp.optimize(model, torch.randn(3, 8))
    for rows in 3, 12, 100:
        assert_near(fast(x := torch.randn(rows, 8)), model(x))


def test_two_symbols_that_lowering_finds_equal():
    def forward(m, x, mask):
        y = m.f(x).masked_fill_(mask[:, None] == 0, -2)
        return m.f(y[:1].expand_as(y)) + y.transpose(2, 3)

    model = Net(forward, f=nn.Conv2d(8, 8, 1)).eval()
    fast = mp.optimize(model)
    for side in 6, 9:
        call = torch.randn(2, 8, side, side), torch.randint(2, (2, side, side))
        assert_near(fast(*call), model(*call))
    assert fast.report.calls == 2


def test_a_write_through_a_reshape_reaches_its_base_when_eagers_does():
    def forward(m, x):
        y = m.f(x).transpose(0, 1)
        y.reshape(-1).mul_(2)
        return y

    model = linear(forward)
    fast = mp.optimize(model, torch.randn(3, 8))
    for rows in 3, 1:
        assert_near(fast(x := torch.randn(rows, 8)), model(x))


def test_sizes_whose_arithmetic_explodes_become_fixed_but_for_the_batch():
    def forward(m, x):
        for layer in m.layers:
            pad = [max((-(-n // 2) - 1) * 2 + 3 - n, 0) for n in x.shape[2:]]
            x = layer(
                F.pad(x, [pad[1] // 2, pad[1] - pad[1] // 2, pad[0] // 2, pad[0] - pad[0] // 2])
            )
        return x

    model = Net(forward, layers=nn.ModuleList(nn.Conv2d(4, 4, 3, 2) for _ in range(7))).eval()
    fast = mp.optimize(model)
    for batch, side in (2, 300), (3, 300), (2, 257):
        assert_near(fast(x := torch.randn(batch, 4, side, side)), model(x))
        assert not vars(x)
    assert [trace.calls for trace in fast.report.traces] == [2, 1]
    assert "grows without bound" in fast.report.traces[0].why


def test_many_models_of_one_class_neither_share_nor_use_up_their_traces():
    x = torch.randn(2, 8)
    for scale in range(12):
        model = linear(lambda m, x: m.f(x) * m.scale, scale=scale + 0.5)
        fast = mp.optimize(model)
        assert_near(fast(x), model(x))
        assert (fast.report.calls, traces(fast)) == (1, 1)


@pytest.mark.filterwarnings("ignore:.*piece by piece")
@pytest.mark.parametrize("forward", [lambda m, x: m.f(x), lambda m, x: m.f(x if x.any() else -x)])
def test_its_weights_go_with_it(forward):
    fast = mp.optimize(linear(forward), x := torch.randn(2, 8))
    fast(x)
    storage = weakref.ref(fast.f.weight.untyped_storage())
    del fast
    gc.collect(), gc.collect()
    assert storage() is None


@pytest.mark.parametrize("outer", [mp.optimize, lambda m: torch.compile(m, backend="eager")])
def test_it_can_be_a_part_of_a_model_that_is_traced(outer):
    model, x = linear(lambda m, x: m.g(m.f(x)), g=nn.Linear(8, 4)), torch.randn(2, 8)
    expected, model.f = model(x), mp.optimize(model.f, x)
    with torch.no_grad():
        assert_near(outer(model)(x), expected)


def test_its_weights_can_be_swapped():
    model, x = nn.Linear(8, 8).eval().requires_grad_(False), torch.randn(2, 8)
    fast = mp.optimize(model, x, copy=False)
    torch.utils.swap_tensors(model.weight, nn.Parameter(torch.randn(8, 8), False))
    assert_near(fast(x), model(x))


def test_a_first_call_of_another_size_takes_the_stored_plan(clock, monkeypatch):
    monkeypatch.setattr("megapick.graph.planning.search.LEAST_MARGIN", -1)
    model = randomised(conv_block())
    mp.optimize(model)(torch.randn(2, 8, 9, 9))
    mp.clear_algorithm_cache()
    fast = mp.optimize(model)
    assert_near(fast(x := torch.randn(5, 8, 20, 13)), model(x))
    assert fast.report.why == "from the stored plan"
    assert fast.report.layers[0].report.problem.input.shape == (2, 8, 9, 9)


@pytest.mark.parametrize("strategy", ["HEURISTIC", "PROFILE"])
def test_under_batch_invariant_a_program_gives_a_sample_the_same_bits_in_any_batch(strategy):
    def forward(m, x):
        tokens = m.block(x).flatten(2).mT
        y = m.norm(F.gelu(m.f(tokens)) + (tokens @ tokens.mT).softmax(-1) @ tokens)
        return m.f(y.mean(1).sigmoid()).tanh()

    mp.set_execution_strategy(strategy)
    mp.configure(batch_invariant=True)
    parts = {"block": conv_block(24), "f": nn.Linear(24, 24), "norm": nn.LayerNorm(24)}
    model, x = randomised(Net(forward, **parts)), torch.randn(37, 24, 7, 5)
    fast = mp.optimize(model, x[:4])
    whole = fast(x)
    assert_near(whole, model(x))
    for start, end in (0, 1), (36, 37), (3, 5), (11, 30):
        assert torch.equal(fast(x[start:end]), whole[start:end])
    assert fast.report.calls == 5


# Other threads


@pytest.fixture
def during_a_trace(monkeypatch):
    """Runs a function in another thread, while this one is inside Dynamo."""

    def run(function):
        results, lower = [], compiled_graph.lower

        def lower_later(*arguments):
            thread = threading.Thread(target=lambda: results.append(function()))
            thread.start()
            thread.join()
            return lower(*arguments)

        monkeypatch.setattr(compiled_graph, "lower", lower_later)
        bystander = threading.Timer(60, int)  # a server has its threads before a trace begins
        bystander.start()
        mp.optimize(nn.Linear(8, 8).eval())(torch.ones(2, 8))
        bystander.cancel()
        return results[0]

    return run


def test_another_thread_is_not_told_that_it_is_compiling(during_a_trace):
    flags = torch.compiler.is_compiling, torch.compiler.is_exporting
    assert during_a_trace(lambda: [flag() for flag in flags]) == [False, False]


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand(1).item()])
def test_another_threads_generator_is_not_rewound(draw, during_a_trace):
    assert during_a_trace(draw) != draw()


FORKING = """
import os, threading
from megapick.optimization import compiled_graph

torch.set_num_threads(1)
inside, lower = threading.Event(), compiled_graph.lower
compiled_graph.lower = lambda *given: (inside.set(), threading.Event().wait(0.5), lower(*given))[2]

def serve():
    fast = mp.optimize(torch.nn.Linear(8, 8).eval())
    fast(torch.ones(2, 8))
    return fast.report.calls

threading.Thread(target=serve).start()
inside.wait()
if not (child := os.fork()):
    import signal
    signal.alarm(60)
    os._exit(serve())
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_during_a_trace_can_optimize():
    assert run_python(FORKING).strip() == "1"


class Scaled(nn.Linear):
    shared = 1.0

    def forward(self, x):
        return super().forward(x) * self.shared * self.table["a"] * self.steps[0] * self.options.b


@pytest.mark.parametrize(
    "change",
    [
        lambda fast: setattr(Scaled, "shared", 3.0),
        lambda fast: fast.table.update(a=3.0),
        lambda fast: fast.steps.insert(0, 3.0),
        lambda fast: setattr(fast.options, "b", 3.0),
        lambda fast: setattr(fast, "last", None),
    ],
)
def test_a_private_snapshot_follows_what_its_parts_share_with_others(change, monkeypatch):
    monkeypatch.setattr(Scaled, "shared", 1.0)
    shared = {"table": {"a": 1.0}, "steps": [1.0], "options": types.SimpleNamespace(b=1.0)}
    forward = lambda m, x: m.block(x) * (1 if m.last else 3)  # noqa: E731
    model = Net(forward, block=nn.Sequential(Scaled(8, 8)), last=nn.ReLU(), **shared).eval()
    vars(model.block[0]).update(shared)
    fast, x = mp.optimize(model), torch.randn(2, 8)
    expected = 3 * fast(x)
    fast(x), fast(x), change(fast)
    assert_near(fast(x), expected)
    assert runner_of(fast).owner.is_private


OUTSIDE = nn.Linear(8, 8).requires_grad_(False)


@torch.no_grad()
@pytest.mark.parametrize("copy", [True, False])
def test_a_parameter_or_a_module_among_the_arguments_is_an_input(copy):
    model, x = linear(lambda m, x, prompt, head: head(m.f(x) + prompt)), torch.randn(2, 8)
    fast = mp.optimize(model, copy=copy)
    for _ in range(6):
        call = x, nn.Parameter(torch.randn(8)), nn.Linear(8, 3)
        assert_near(fast(*call), model(*call))
    assert (fast.report.calls, traces(fast)) == (6, 1)


def test_a_weight_from_outside_the_snapshot_is_followed():
    model, x = linear(lambda m, x: OUTSIDE(m.f(x))), torch.randn(2, 8)
    fast = mp.optimize(model, x)
    OUTSIDE.weight.neg_()
    assert_near(fast(x), model(x))


def test_a_module_that_a_call_returns_is_followed():
    model, x = linear(lambda m, x: (m.f(x), m.f)), torch.randn(2, 8)
    fast = mp.optimize(model, x)
    before, layer = fast(x)
    layer.weight.neg_(), layer.bias.neg_()
    assert_near(fast(x)[0], -before)


def test_a_patched_forward_holds_the_copy_in_its_defaults_too():
    model, x = nn.Sequential(nn.Linear(8, 8)).eval().requires_grad_(False), torch.randn(2, 8)
    model[0].forward = lambda x, inner=model[0].forward: 2 * inner(x)
    fast, expected = mp.optimize(model, x), model(x)
    model[0].weight.neg_()
    assert_near(fast(x), expected)


def test_a_later_hook_for_all_modules_runs():
    model, x = linear(lambda m, x: m.f(x).exp()), torch.randn(2, 8)
    fast = mp.optimize(model, x)
    with nn.modules.module.register_module_forward_hook(lambda *given: -given[2]):
        assert_near(fast(x), model(x))
    assert_near(fast(x), model(x))


@pytest.mark.filterwarnings("ignore:megapick")
@pytest.mark.parametrize("library", [random, np.random], ids=["Python", "NumPy"])
def test_a_random_number_is_drawn_once_a_call(library):
    model, x = linear(lambda m, x: m.f(x) * library.uniform(1, 9)), torch.randn(2, 8)
    library.seed(0)
    expected = torch.stack([model(x) for _ in range(3)])
    fast = mp.optimize(model, copy=False)
    fast(x), library.seed(0)
    assert_near(torch.stack([fast(x) for _ in range(3)]), expected)


def test_a_graph_break_under_one_switch_leaves_other_calls_whole():
    model = linear(lambda m, x, picks: (y := m.f(x))[y > 0] if picks else m.f(x))
    fast = mp.optimize(model)
    with pytest.warns(mp.MegapickWarning, match="piece by piece"):
        fast(torch.randn(2, 8), True)
    fast(torch.randn(2, 8), False)
    assert fast.report.why == "HEURISTIC"


class WithOurNames(nn.Sequential):
    def prepare(self, x):
        return 2 * x

    def _forward(self, x):
        return self[0](x)

    def logits(self, x):
        return self._forward(self.prepare(x))


def test_the_models_own_names_and_constructor_are_not_hidden():
    model, x = WithOurNames(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).eval(), torch.randn(2, 8)
    fast = mp.optimize(model, x)
    assert_near(fast.logits(x), model.logits(x))
    assert_near(fast[:2](x), model[:2](x))


def test_torch_compile_takes_it_as_the_first_thing_that_it_sees():
    code = """
    fast = mp.optimize(torch.nn.Linear(8, 8).eval())
    print(torch.compile(fast, backend="eager")(torch.ones(2, 8)).shape)
    """
    assert run_python(code) == "torch.Size([2, 8])"
