"""An optimized or compiled model follows every change, and one example does not mislead it."""

import copy
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Net, assert_near, conv_block, counting, randomised, traces
from torch import nn

import megapick as mp
from megapick.optimization import compiled_graph

IMAGE = (2, 8, 6, 6)


def fused_step(model):
    weights = list(model.requires_grad_().parameters())
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(weights, lr=0.1, fused=True).step()


def load_in_inference_mode(model, assign):
    with torch.inference_mode():
        model.load_state_dict(randomised(conv_block()).state_dict(), assign=assign)


def gather_statistics(model):
    model.train()(5 + torch.randn(IMAGE))
    model.eval()


CHANGES = {
    "a fused optimiser": fused_step,
    "a new submodule": lambda model: model.__setitem__(0, nn.Conv2d(8, 8, 3, padding=1).eval()),
    "a load": lambda model: load_in_inference_mode(model, False),
    "a load that assigns": lambda model: load_in_inference_mode(model, True),
    "new statistics": gather_statistics,
    "new data": lambda model: setattr(model[0].weight, "data", torch.randn(8, 8, 3, 3)),
    "an attribute": lambda model: setattr(model[1], "eps", 3.0),
}


@pytest.mark.parametrize("change", [*CHANGES, "a hook"])
def test_an_optimized_model_follows(change):
    optimized = mp.optimize(randomised(conv_block()), x := torch.randn(IMAGE))
    before = optimized(x)
    with torch.no_grad():
        hook = lambda model: model[0].register_forward_hook(lambda *given: -given[2])  # noqa: E731
        CHANGES.get(change, hook)(optimized.model)
        assert (optimized.model(x) - before).abs().max() > 0.01
        assert_near(optimized(x), optimized.model(x))


@pytest.mark.parametrize("change", CHANGES)
def test_without_a_copy_it_follows_the_model_itself(change):
    model, x = randomised(conv_block()), torch.randn(IMAGE)
    optimized = mp.optimize(model, x, copy=False)
    with torch.no_grad():
        before = optimized(x)
        model.to(memory_format=torch.channels_last)
        CHANGES[change](model)
        assert (model(x) - before).abs().max() > 0.01
        assert_near(optimized(x), model(x))
    assert optimized.report.chosen == "optimized"
    assert optimized.model is model


@pytest.mark.parametrize("name", ["weight", "calls"])
def test_without_a_copy_optimize_itself_writes_to_no_weight(name):
    model = Net(lambda m, x: m.f(x) * getattr(m.f, name).add_(1).sum(), f=nn.Linear(8, 8)).eval()
    model.f.register_buffer("calls", torch.zeros(2))
    before = copy.deepcopy(model.state_dict())
    mp.optimize(model, torch.randn(2, 8), copy=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_without_a_copy_a_call_in_grad_mode_says_that_it_is_slower():
    model, x = nn.Linear(8, 8).eval(), torch.randn(2, 8)
    optimized = mp.optimize(model, x, copy=False)
    with pytest.warns(UserWarning, match="under torch.no_grad"):
        optimized(x).sum().backward()
    assert_near(model.weight.grad, x.sum(0).expand(8, 8))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_compiled_model_follows_a_change(change, frozen):
    torch._dynamo.reset()
    mp.configure(frozen_weights=frozen)
    model, x = randomised(conv_block()), torch.randn(IMAGE)
    compiled = torch.compile(model, backend="megapick")
    with torch.no_grad():
        compiled(x)
        CHANGES[change](model)
        for _ in range(2):
            assert_near(compiled(x), model(x))


@pytest.fixture
def plans(monkeypatch):
    made, planner = [], compiled_graph.Planner
    monkeypatch.setattr(compiled_graph, "Planner", lambda *given: made.append(1) or planner(*given))
    return made


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_computed_weight_is_no_change(norm, plans):
    model, x = nn.Sequential(norm(nn.Conv2d(8, 8, 3))).eval(), torch.randn(IMAGE)
    optimized = mp.optimize(model)
    for _ in range(4):
        assert_near(optimized(x), model(x))
    assert (optimized.report.calls, len(plans), traces(optimized)) == (4, 1, 1)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_changed_weight_is_packed_again_with_no_trace_and_no_timing(frozen, clock, monkeypatch):
    monkeypatch.setattr("megapick.graph.planning.search.LEAST_MARGIN", -1)
    mp.configure(frozen_weights=frozen)
    model, x = randomised(conv_block()).requires_grad_(False), torch.randn(IMAGE)
    optimized = mp.optimize(model, copy=False)
    optimized(x)
    (model[0].weight if frozen else model[0].weight.data).mul_(2)
    with counting() as change:
        assert_near(optimized(x), model(x))
    assert (optimized.report.calls, traces(optimized), change.profiled) == (2, 1, 0)


def test_weights_that_change_between_all_calls_are_not_packed_for_each(plans):
    model, x = randomised(conv_block()).requires_grad_(False), torch.randn(IMAGE)
    optimized = mp.optimize(model, copy=False)
    with pytest.warns(mp.MegapickWarning, match="change between all calls"):  # noqa: PT031
        for _ in range(8):
            model[0].weight.mul_(1.1)
            assert_near(optimized(x), model(x))
    assert_near(optimized(x), model(x))
    assert (len(plans), optimized.report.calls) == (5, 5)


def test_a_large_table_is_read_where_it_lies(plans):
    model = nn.Sequential(nn.Embedding(4000, 32), nn.Linear(32, 8)).eval().requires_grad_(False)
    optimized, tokens = mp.optimize(model, copy=False), torch.randint(4000, (2, 5))
    for _ in range(2):
        assert_near(optimized(tokens), model(tokens))
        model[0].weight.data.neg_()
    assert len(plans) == 1


def test_another_thread_count_keeps_the_program_and_its_kernels(plans, monkeypatch):
    monkeypatch.setattr("megapick.graph.planning.search.LEAST_MARGIN", -1)
    mp.set_execution_strategy("PROFILE")
    model, x = randomised(conv_block(16)), torch.randn(2, 16, 20, 20)
    optimized, threads = mp.optimize(model), torch.get_num_threads()
    optimized(x)
    try:
        torch.set_num_threads(threads + 1)
        with counting() as change:
            assert_near(optimized(x), model(x))
    finally:
        torch.set_num_threads(threads)
    assert (len(plans), traces(optimized), change.profiled, optimized.report.calls) == (1, 1, 0, 2)


def test_during_a_rebuild_every_thread_gets_the_new_programs_bits():
    mp.set_execution_strategy("REPRODUCIBLE")
    optimized = mp.optimize(randomised(conv_block()), x := torch.randn(IMAGE))
    optimized.model[0].weight.neg_()
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(optimized, [x] * 40))
    assert all(torch.equal(output, optimized(x)) for output in outputs)


@pytest.mark.filterwarnings("ignore:.*(nested tensors|piece by piece)")
@pytest.mark.parametrize("nested", [False, True])
def test_a_padded_mask_that_the_example_lacked(nested):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested).eval()
    x, mask = torch.randn(2, 7, 16), torch.zeros(2, 7, dtype=torch.bool)
    optimized = mp.optimize(model, (x,), {"src_key_padding_mask": mask})
    mask[1, 4:] = True
    with torch.no_grad():
        assert_near(*(run(x, src_key_padding_mask=mask) for run in (optimized, model)))


@pytest.mark.filterwarnings("ignore:megapick")
def test_a_storage_offset_is_not_baked_in():
    def forward(m, x):
        return m.f(x.as_strided((3, 4), (2, 1), x.storage_offset()))

    model, data = Net(forward, f=nn.Linear(4, 3)).eval(), torch.randn(2, 8)
    optimized = mp.optimize(model, data[0])
    assert_near(optimized(data[1]), model(data[1]))


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (lambda: torch.Generator().manual_seed(1), lambda g: torch.rand(1, generator=g)),
        (lambda: np.random.default_rng(1), lambda g: g.random()),
        (lambda: random.Random(1), lambda g: g.random()),
    ],
    ids=["torch", "NumPy", "Python"],
)
@pytest.mark.filterwarnings("ignore:megapick")
def test_a_private_generator_is_not_baked_in(generator, draw):
    own, twin, x = generator(), generator(), torch.ones(4)
    model = Net(lambda m, x: m.f(x) + draw(own), f=nn.Linear(4, 3)).eval()
    optimized = mp.optimize(model)
    for _ in range(2):
        assert_near(optimized(x), model.f(x) + draw(twin))


@pytest.mark.parametrize("scale", [1e-6, 3e4])
def test_a_scale_is_folded_only_if_float16_holds_the_result(scale):
    model = Net(lambda m, x: m.f(x) * scale, f=nn.Linear(64, 8, bias=False)).eval().half()
    model.f.weight.data *= 30 if scale > 1 else 1
    optimized = mp.optimize(model, torch.zeros(4, 64).half())
    x = (torch.randn(4, 64) * (1e-3 if scale > 1 else 1e3)).half()
    exact = F.linear(x.double(), model.f.weight.double()) * scale
    assert (optimized(x) - exact).abs().max() < 2e-3 * exact.abs().max()


@pytest.mark.filterwarnings("ignore:megapick")
def test_a_gradient_inside_enable_grad():
    def forward(m, x):
        with torch.enable_grad():
            return torch.autograd.grad(m.f(x).tanh().sum(), x)[0]

    torch._dynamo.reset()
    model, x = Net(forward, f=nn.Linear(4, 4)).eval(), torch.randn(2, 4, requires_grad=True)
    optimized = mp.optimize(model, x)
    with torch.no_grad():
        for run in (optimized, torch.compile(model, backend="megapick")):
            assert_near(run(x), model(x))


@pytest.mark.filterwarnings("ignore:.*operator by operator")
def test_the_back_end_writes_to_buffers_and_draws_as_often_as_eager():
    def forward(m, x):
        return m.block(x) + torch.rand(1) + m.block[1].running_mean.add_(1).sum()

    torch._dynamo.reset()
    model, x = randomised(Net(forward, block=conv_block())), torch.randn(IMAGE)
    results = []
    for run in (copy.deepcopy(model), torch.compile(model, backend="megapick")):
        torch.manual_seed(1)
        with torch.no_grad():
            results.append(torch.stack([run(x), run(x)]))
    assert_near(*results)


def amplified(factor):
    forward = lambda m, x: {"calm": x + 1, "wild": (m.block(x) * factor).sin()}  # noqa: E731
    return randomised(Net(forward, block=conv_block()))


def test_a_plan_may_be_as_far_from_float64_as_the_model_is():
    assert mp.optimize(amplified(1e3), torch.randn(IMAGE)).report.chosen == "optimized"


@pytest.mark.parametrize("example", [0, 1, float("nan")])
def test_a_tolerance_holds_exactly_and_the_output_is_named(example):
    with pytest.warns(mp.MegapickWarning, match=r"output 1 differs by .* 1e-05 is allowed"):
        report = mp.optimize(amplified(1e3), example * torch.randn(IMAGE), tolerance=1e-5).report
    assert (report.chosen, report.seconds) == ("plain", None)
    assert mp.optimize(amplified(1e7), torch.ones(IMAGE), tolerance=2).report.chosen == "optimized"


@pytest.mark.parametrize("tolerance", [-1, "1e-3", float("nan"), True])
def test_a_bad_tolerance_is_refused(tolerance):
    with pytest.raises(mp.SettingError, match="tolerance must be a number"):
        mp.optimize(nn.Linear(4, 3).eval(), torch.ones(4), tolerance=tolerance)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
        ({"options": {"x": 1}}, "no option 'x'"),
    ],
)
def test_the_back_end_refuses_what_it_does_not_take(arguments, complaint):
    torch._dynamo.reset()
    with pytest.raises(Exception, match=complaint):
        torch.compile(nn.Linear(4, 3), backend="megapick", **arguments)(torch.ones(4))


def test_the_back_end_takes_a_tolerance():
    torch._dynamo.reset()
    compiled = torch.compile(amplified(1e3), backend="megapick", options={"tolerance": 1e-6})
    with pytest.warns(mp.MegapickWarning, match="1e-06 is allowed"), torch.no_grad():
        compiled(torch.randn(IMAGE))


def streams(m, x):
    output, m.past = m.f(x + m.past), x.clone()
    return output


def calibrates(m, x):
    m.scale = m.scale or float(x.std()) + 1e-3
    return m.f(x) / m.scale


@pytest.mark.parametrize("forward", [streams, calibrates])
@pytest.mark.filterwarnings("ignore:.*piece by piece")
def test_a_zero_example_does_not_hide_a_state(forward):
    model = Net(forward, f=nn.Linear(4, 3), past=torch.zeros(4), scale=None).eval()
    optimized = mp.optimize(model, torch.zeros(4))
    for x in torch.randn(3, 4):
        assert_near(optimized(x), model(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.tensors[0].mul_(3),
        lambda m: setattr(m.config, "factor", 3),
        lambda m: m.config.table.update(shift=3),
        lambda m: m.steps.update({"a": m.steps.pop("a")}),
        lambda m: setattr(m.steps.a.weight, "data", m.steps.a.weight.data.t()),
    ],
)
def test_a_change_deep_inside_is_followed_and_an_equal_number_is_none(change, plans):
    def forward(m, x):
        for step in m.steps.values():
            x = step(x)
        return x * m.tensors[0] * m.config.factor + m.config.table["shift"]

    config = types.SimpleNamespace(factor=1.5, table={"shift": 0})
    steps = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Tanh()})
    model = Net(forward, tensors=[torch.ones(1, 4)], config=config, steps=steps).eval()
    optimized = mp.optimize(model, x := torch.randn(4))
    optimized.model.config.factor = float("1.5")
    optimized(x)
    assert len(plans) == 1
    change(optimized.model)
    assert_near(optimized(x), optimized.model(x))


def test_ties_on_a_made_input_do_not_cost_the_plan():
    def peaks(m, x):
        heat = m.block(x)
        return heat * (F.max_pool2d(heat, 3, 1, 1) == heat)

    for _ in range(4):
        model = randomised(Net(peaks, block=nn.Sequential(conv_block(), conv_block()[:2])))
        assert mp.optimize(model, torch.randn(2, 8, 32, 32)).report.chosen == "optimized"


def test_compiled_models_that_share_their_first_weight_keep_their_programs(plans):
    torch._dynamo.reset()
    first, x = nn.Linear(4, 4), torch.ones(4)
    models = [nn.Sequential(first, nn.Linear(4, 4)).eval() for _ in range(2)]
    compiled = [torch.compile(model, backend="megapick") for model in models]
    with torch.no_grad():
        for index in [0, 0, 1, 1] * 3:
            assert_near(compiled[index](x), models[index](x))
    assert len(plans) == 2
