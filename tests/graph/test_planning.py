"""How a graph's plan is chosen, stored and replayed, and the same passes under `torch.compile`."""

import contextlib
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from support import (
    Net,
    assert_near,
    conv_block,
    counting,
    output_of,
    randomised,
    run_python,
    start_python,
)
from torch import nn

import megapick as mp
from megapick.graph import ir
from megapick.graph.passes import layout
from megapick.graph.planning.comparison import Comparison, default_tolerance
from megapick.graph.planning.costs import Costs
from megapick.graph.planning.planner import Planner
from megapick.graph.planning.probes import Probe
from megapick.runtime.devices.cpu import Cpu

IMAGE = (2, 8, 10, 10)


@pytest.fixture
def model():
    return randomised(nn.Sequential(conv_block(), nn.MaxPool2d(2), conv_block()))


@pytest.fixture
def whole_times(clock, monkeypatch):
    """The seconds of the plain model, and of each plan."""
    times = [2.0, 1.0, 1.0]
    monkeypatch.setattr(Costs, "of_whole_calls", lambda self, calls: times[: len(calls)])
    return times


def test_heuristic_times_nothing_and_leaves_the_disk_alone(model, store_dir, monkeypatch):
    monkeypatch.setattr(Cpu, "timer", None)
    with counting() as change:
        optimized = mp.optimize(model, torch.randn(IMAGE))
    assert (optimized.report.chosen, change.profiled, store_dir.exists()) == ("optimized", 0, False)


@pytest.mark.parametrize(("plain", "chosen"), [(2.0, "optimized"), (1.01, "plain")])
def test_the_verdict_of_the_whole_is_stored(plain, chosen, model, whole_times, clock):
    whole_times[0], x = plain, torch.randn(IMAGE)
    first = mp.optimize(model, x)
    mp.clear_algorithm_cache()
    whole_times[0] = 0.0
    with counting() as change:
        second = mp.optimize(model, x)
    assert (first.report.chosen, second.report.chosen, change.profiled) == (chosen, chosen, 0)
    assert "stored plan" in second.report.why
    assert torch.equal(first(x), second(x))
    assert torch.equal(second(x), model(x)) == (chosen == "plain")


def test_the_report_has_a_bar_for_each_layer(model, whole_times, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    report = mp.optimize(model, torch.randn(IMAGE)).report
    row = next(line for line in repr(report).splitlines() if line.startswith("*.0 (2x) "))
    # The scripted clock gives each call a millisecond, and each layer stands for three.
    assert row.split()[-5:] == ["6.00", "ms", "2.00", "ms", "█" * 8 + "░" * 16]
    assert "plain 2.00 s, optimized 1.00 s: 2.00x" in repr(report)


@pytest.mark.parametrize("strategy", ["HEURISTIC", "PROFILE"])
def test_products_that_share_an_input_are_merged(strategy, whole_times):
    mp.set_execution_strategy(strategy)
    parts = {"q": nn.Linear(8, 4), "k": nn.Linear(8, 5, bias=False), "v": nn.Linear(8, 6)}
    model, x = (
        Net(lambda m, x: (m.q(x), m.k(x).view(-1), m.v(x)), **parts).eval(),
        torch.randn(3, 8),
    )
    optimized = mp.optimize(model, x)
    assert sum(row.report is not None for row in optimized.report.layers) == 1
    torch.testing.assert_close(optimized(x), model(x), check_stride=True)


def test_the_layouts_are_the_cheapest_of_all(monkeypatch):
    blocks = {name: conv_block() for name in "abcd"}
    model = Net(lambda m, x: m.d(m.b(y := m.a(x)) * m.c(y)), **blocks).eval()
    graphs, solve = [], Planner.solve
    monkeypatch.setattr(
        Planner, "solve", lambda one, *rest: graphs.append(one.graph) or solve(one, *rest)
    )
    mp.optimize(model)(torch.randn(IMAGE))
    (graph,) = graphs
    free = layout.images(graph)
    a, b, c, product, d = free
    edges = [(None, a), (a, b), (a, c), (b, product), (c, product), (product, d), (d, None)]

    def cost(times, last):
        changes = sum((one in last) != (other in last) for one, other in edges)
        return 2 * changes + sum(times[node, node in last] for node in free)

    subsets = [set(s) for size in range(6) for s in itertools.combinations(free, size)]
    for seed in range(30):
        draw = random.Random(seed)
        times = {(node, last): draw.randint(1, 9) for node in free for last in (False, True)}
        keys = layout.cheapest_layouts(graph, lambda *key, t=times: t[key], lambda value: 2)
        found = {node for node in free if ir.key_of(node) in keys}
        assert cost(times, found) == min(cost(times, subset) for subset in subsets)


def test_a_mixed_plan_runs_if_it_wins(model, whole_times, monkeypatch):
    monkeypatch.setattr(Costs, "of_node", lambda self, node, last: (node.name == "conv2d") != last)
    whole_times[2] = 0.5
    mp.configure(effort="full")  # a brief search would be content with the rule's layouts
    optimized = mp.optimize(model, x := torch.randn(IMAGE))
    problems = [row.report.problem for row in optimized.report.layers if row.report]
    assert [problem.output.is_channels_last for problem in problems] == [True, False]
    assert_near(optimized(x), model(x))


def test_a_plan_outlasts_its_strategy_but_not_a_ban(model, whole_times, clock):
    clock.candidate("quick", 1e-4, reproducible=False)
    optimized, x = mp.optimize(model, torch.randn(IMAGE)), torch.randn(IMAGE)

    def calls():
        optimized(x)
        clock.calls.clear()
        assert_near(optimized(x), model(x))
        return clock.calls["quick"]

    with mp.execution_strategy("HEURISTIC"):
        assert calls() == 2
    with mp.options(deny="quick"):
        assert calls() == 0
    optimized = mp.optimize(model, x)
    with mp.execution_strategy("PROFILE_REPRODUCIBLE"):
        assert calls() == 0


def test_on_miss_error_names_a_layer(model, whole_times):
    mp.configure(on_miss="error")
    with pytest.raises(mp.NotTunedError, match="conv2d 2x8x10x10"):
        mp.optimize(model, torch.randn(IMAGE))


OPTIMIZED_DIGEST = """
    import hashlib, subprocess
    from support import conv_block, randomised
    torch.manual_seed(0)
    torch.set_num_threads(1)
    started, popen = [], subprocess.Popen.__init__
    def start(self, command, *args, **kwargs):
        started.append(command)
        popen(self, command, *args, **kwargs)
    subprocess.Popen.__init__ = start
    model = randomised(torch.nn.Sequential(conv_block(32), torch.nn.MaxPool2d(2)))
    x = torch.randn(1, 32, 40, 40)
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    digest = hashlib.sha256(mp.optimize(model, (x,))(x).numpy()).hexdigest()
    print(digest, mp.stats().problems_profiled, sum("-shared" in command for command in started))
"""


def test_processes_give_the_same_bits_and_a_second_start_times_and_compiles_nothing():
    settings = {"MEGAPICK_TIME_BUDGET": "1"}
    racers = [start_python(OPTIMIZED_DIGEST, **settings) for _ in range(2)]
    digests, profiled, compiled = zip(*(output_of(racer).split() for racer in racers), strict=True)
    assert digests[0] == digests[1]
    assert max(map(int, profiled)) > 0
    assert compiled == ("0", "0")
    assert run_python(OPTIMIZED_DIGEST, **settings).split() == [digests[0], "0", "0"]


@pytest.mark.cudnn
def test_on_the_cuda_path_a_block_is_one_fused_launch(gpu, monkeypatch):
    monkeypatch.setattr(Costs, "of_whole_calls", lambda self, calls: [2.0, 1.0, 1.0][: len(calls)])
    gpu.cost = lambda identity: 1e-4
    mp.set_execution_strategy("PROFILE")
    mp.configure(force="cudnn:fused_*")
    model = randomised(Net(lambda m, x: (m.f(x) + x).relu(), f=conv_block()[:2]))
    optimized = mp.optimize(model, x := torch.randn(IMAGE))
    gpu.launches.clear()
    assert_near(optimized(x), model(x))
    assert len(gpu.launches) == 1


def broken(m, x):
    y = m.a(x)
    return m.b(y if y.sum().item() > -1e9 else -y)


class TestCompileBackend:
    @pytest.fixture(autouse=True)
    def variants(self, monkeypatch):
        torch._dynamo.reset()
        made, solve = [], Planner.solve
        monkeypatch.setattr(Planner, "solve", lambda *given: made.append(solve(*given)) or made[-1])
        with torch.no_grad():
            yield made

    def test_each_side_of_a_graph_break_is_optimized_once(self, variants):
        model, x = randomised(Net(broken, a=conv_block(), b=conv_block())), torch.randn(IMAGE)
        compiled = torch.compile(model, backend="megapick")
        for _ in range(3):
            assert_near(compiled(x), model(x))
        assert [variant.report.chosen for variant in variants] == ["optimized"] * 2

    @pytest.mark.parametrize("frozen", [False, True])
    def test_changed_weights_and_other_instances_are_never_stale(self, frozen, variants):
        mp.configure(frozen_weights=frozen)
        models, x = [randomised(conv_block()) for _ in range(2)], torch.randn(IMAGE)
        compiled = [torch.compile(model, backend="megapick") for model in models]
        for step in range(4):
            for model, run in zip(models, compiled, strict=True):
                assert_near(run(x), model(x))
            if step == 1:
                mean = models[0][1].running_mean
                (mean if frozen else mean.data).add_(1)
        assert len(variants) == 3

    def test_changing_shapes_share_one_program(self, model, variants):
        compiled = torch.compile(model, backend="megapick", dynamic=True)
        for size in range(14, 30, 2):  # even, or pooling has Dynamo make a second graph
            x = torch.randn(2, 8, size, 12)
            assert_near(compiled(x), model(x))
        assert [variant.report.chosen for variant in variants] == ["optimized"]

    def test_training_gets_its_gradients(self, model, variants):
        x, weight = torch.randn(IMAGE), model[0][0].weight
        with torch.enable_grad():
            runs = (torch.compile(model.train(), backend="megapick"), model)
            assert_near(*(torch.autograd.grad(run(x).square().sum(), weight)[0] for run in runs))
        assert not variants

    def test_an_output_that_is_a_view_stays_one(self):
        def forward(m, x):
            y = m.block(x)
            part = y[0]
            torch._dynamo.graph_break()
            part.zero_()
            return y

        model, x = randomised(Net(forward, block=conv_block())), torch.randn(IMAGE)
        assert_near(torch.compile(model, backend="megapick")(x), model(x))


def test_a_plan_for_other_algorithms_answers_where_none_may_be_tuned(
    model, whole_times, clock, monkeypatch
):
    monkeypatch.setattr(Costs, "of_node", lambda self, node, last: 10 * last)
    whole_times[2], x = 0.5, torch.randn(IMAGE)
    expected = mp.optimize(model, x)(x)
    clock.candidate("new", 1e-4)
    mp.configure(on_miss="error")
    optimized = mp.optimize(model, x)
    assert "stored for other algorithms" in optimized.report.why
    assert torch.equal(optimized(x), expected)


def test_an_operators_keywords_are_its_own():
    @torch.library.custom_op("megapick_tests::stepped", mutates_args=())
    def stepped(x: torch.Tensor, *, step: int, own: int) -> torch.Tensor:
        return x * step + own

    stepped.register_fake(lambda x, *, step, own: torch.empty_like(x))
    mp.set_execution_strategy("PROFILE")
    mp.configure(effort="full", time_budget=0.1)
    model = Net(lambda m, x: stepped(m.fc(x), step=2, own=1), fc=torch.nn.Linear(4, 4)).eval()
    assert mp.optimize(model, torch.randn(2, 4)).report.chosen != "operators"


@pytest.mark.parametrize(
    ("dtype", "error", "passes"),
    [(torch.bfloat16, 0.1, True), (torch.bfloat16, 3, False), (torch.float32, 0.1, False)],
)
def test_where_a_half_precision_model_has_lost_its_digits_a_program_need_only_be_as_close(
    dtype, error, passes
):
    exact = torch.ones(8, dtype=torch.float64)
    reference = SimpleNamespace(
        in_float64=lambda _: [exact], same_random_numbers=contextlib.nullcontext
    )
    comparison = Comparison(reference, default_tolerance(dtype, "ieee"), None)
    probe = Probe("a chaotic input", [], [(exact + 0.8).to(dtype)])
    assert (comparison.difference(lambda _: [(exact - error).to(dtype)], [probe]) is None) == passes
