"""One `optimize` at many shapes, and what it keeps in C, against the model in float64."""

import copy
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import (
    Net,
    assert_near,
    conv_block,
    counting,
    layout,
    program_of,
    randomised,
    setting,
    traces,
)
from torch import nn
from torch.utils import _pytree as pytree

import megapick as mp
from megapick.algorithms.compiled.kernel import Configured
from megapick.core import state
from megapick.graph.execution import lowering, program
from megapick.graph.execution.memory import KEPT_WEIGHTS
from megapick.optimization import compiled_graph
from megapick.runtime.devices.cpu import capabilities
from megapick.selection import size_rule
from megapick.tuning import brief, picking

IMAGES = [(1, 16, 12, 12), (3, 16, 9, 14), (1, 16, 21, 6), (2, 16, 12, 12)]
SENTENCES = [(1, 9, 32), (3, 20, 32), (2, 2, 32), (1, 70, 32)]


def conv(channels=16, filters=16, kernel=3, **options):
    return nn.Conv2d(channels, filters, kernel, **{"padding": kernel // 2, **options})


def check(model, shapes):
    """Optimize at the first shape, and compare at all."""
    model = randomised(model)
    optimized, exact = mp.optimize(model, torch.randn(shapes[0])), copy.deepcopy(model).double()
    assert optimized.report.chosen == "optimized", optimized.report
    with torch.no_grad():
        for shape in shapes * 2:  # the first call at a shape records, and the second runs that
            x = torch.randn(shape)
            results = optimized(x), exact(x.double()), model(x)
            for ours, expected, torchs in zip(*map(pytree.tree_leaves, results), strict=True):
                assert_near(ours, expected)
                assert layout(ours) == layout(torchs)
    assert optimized.report.calls == 2 * len(shapes)
    return optimized


def rows(optimized):
    return {row.name: row.chosen for row in optimized.report.layers}


def problems(optimized):
    return [row.report.problem for row in optimized.report.layers if row.report]


def test_no_other_shape_is_traced_or_tuned(monkeypatch):
    mp.configure(effort="full", time_budget=0)
    monkeypatch.setattr("megapick.graph.planning.search.LEAST_MARGIN", -1)  # whatever the timings
    model = randomised(nn.Sequential(conv_block(16), nn.AdaptiveAvgPool2d(1), conv(kernel=1)))
    with mp.execution_strategy("PROFILE"):
        optimized = mp.optimize(model, torch.randn(IMAGES[0]))
        before = mp.stats().problems_profiled
        for x in map(torch.randn, IMAGES):
            assert_near(optimized(x), model(x))
    assert (mp.stats().problems_profiled, traces(optimized)) == (before, 2)


@pytest.mark.parametrize("is_far_behind", [False, True])
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_kernel_that_did_not_pass_at_the_example_serves_no_other_shape(
    is_far_behind, is_copied, monkeypatch
):
    prepare = Configured.prepare

    def with_stray_relu(self, problem):
        is_even = problem.input.shape[-1] % 2 == 0  # which the probe at another shape is not
        return prepare(self, replace(problem, activation="relu") if is_even else problem)

    monkeypatch.setattr(Configured, "prepare", with_stray_relu)
    monkeypatch.setattr(brief, "far_behind", lambda seconds: 0 if is_far_behind else math.inf)
    monkeypatch.setattr("megapick.graph.planning.search.LEAST_MARGIN", -1)
    model, x = randomised(nn.Sequential(conv(32, 32))), torch.randn(2, 32, 30, 30)
    with mp.execution_strategy("PROFILE"):
        optimized = mp.optimize(model, torch.randn(2, 32, 28, 28))
        if is_copied:
            optimized = copy.deepcopy(optimized)
            optimized(torch.randn(2, 32, 28, 28))
        assert optimized.report.chosen == "optimized"
        served = []
        solve = lowering.LayerLowering.lower
        monkeypatch.setattr(
            lowering.LayerLowering, "lower", lambda *args: served.append(solve(*args)) or served[-1]
        )
        assert_near(optimized(x), model(x))
    assert [type(way) for way in served] == [lowering.InPython]


@pytest.mark.parametrize(("image", "is_kept"), [((9, 14), True), ((2, 60), False), ((3, 3), False)])
def test_winograd_is_not_kept_for_images_that_leave_its_tiles_empty(image, is_kept, monkeypatch):
    prepared, prepare = [], Configured.prepare
    monkeypatch.setattr(picking, "_time_in_graph", lambda trial: "f43" not in trial.name)
    monkeypatch.setattr("megapick.graph.planning.search.LEAST_MARGIN", -1)
    model, x = randomised(nn.Sequential(conv())), torch.randn(2, 16, *image)
    with mp.execution_strategy("PROFILE"):
        optimized = mp.optimize(model, torch.randn(2, 16, 12, 12))
        monkeypatch.setattr(
            Configured, "prepare", lambda one, *rest: prepared.append(one) or prepare(one, *rest)
        )
        assert_near(optimized(x), model(x))
    assert ["f43" in one.name for one in prepared] == [is_kept]


@pytest.mark.parametrize(
    ("strategy", "later", "is_searched"),
    [
        ("PROFILE", "PROFILE", True),
        ("PROFILE", "HEURISTIC", False),
        ("PROFILE_REPRODUCIBLE", "PROFILE_REPRODUCIBLE", False),
    ],
)
def test_a_class_of_sizes_that_has_paid_for_it_gets_a_search(
    strategy, later, is_searched, monkeypatch
):
    def time_in_graph(trial):
        return best not in trial.name

    monkeypatch.setattr(picking, "_time_in_graph", time_in_graph)
    monkeypatch.setattr("megapick.graph.planning.search.LEAST_MARGIN", -1)
    model, x = randomised(nn.Sequential(conv())), torch.randn(2, 16, 40, 40)
    mp.set_execution_strategy(strategy)
    best, prepared, prepare = "c_gemm", [], Configured.prepare
    optimized = mp.optimize(model, torch.randn(2, 16, 12, 12))
    mp.set_execution_strategy(later)
    best = "f43"
    with counting() as change:
        optimized(x)
    assert change.profiled == 0

    mp.configure(time_budget=4)  # the program outlasts its settings
    monkeypatch.setattr(size_rule, "_PAYBACK", 0)
    with counting() as change:
        optimized(x), optimized(x)
    assert change.profiled == is_searched
    monkeypatch.setattr(
        Configured, "prepare", lambda one, *rest: prepared.append(one) or prepare(one, *rest)
    )
    for input in x, torch.randn(2, 16, 40, 41):
        assert_near(optimized(input), model(input))
    assert {"f43" in one.name for one in prepared} == {is_searched}


@pytest.mark.parametrize(
    ("count", "kernel"),
    [(8, "c_few_rows"), (20, "c_gemm")],
)
def test_the_kernel_for_few_rows_gives_way_on_more(count, kernel, monkeypatch):
    prepared, prepare = [], Configured.prepare
    monkeypatch.setattr("megapick.algorithms.compiled.few_rows._HUGE_BYTES", 0)
    monkeypatch.setattr(picking, "_time_in_graph", lambda trial: "few_rows" not in trial.name)
    monkeypatch.setattr("megapick.graph.planning.search.LEAST_MARGIN", -1)
    model, x = randomised(nn.Sequential(nn.Linear(1024, 300))), torch.randn(count, 1024)
    with mp.execution_strategy("PROFILE"):
        optimized = mp.optimize(model, torch.randn(2, 1024))
        monkeypatch.setattr(
            Configured, "prepare", lambda one, *rest: prepared.append(one) or prepare(one, *rest)
        )
        assert_near(optimized(x), model(x))
    assert [one.step.source for one in prepared] == [kernel]


def test_an_image_far_smaller_than_the_filter_warns_of_its_speed():
    model, x = randomised(nn.Sequential(conv(kernel=7))), torch.randn(2, 16, 2, 40)
    optimized = mp.optimize(model, torch.randn(2, 16, 12, 12))
    with pytest.warns(mp.MegapickWarning, match="far smaller than the filter"):
        assert_near(optimized(x), model(x))


def test_a_shape_outside_the_guards_gets_a_trace_that_says_why():
    model = Net(lambda m, x: m.f(x) if x.shape[1] < 16 else -m.f(x), f=nn.Linear(32, 8)).eval()
    optimized = mp.optimize(model)
    for length in (9, 15, 40, 16, 20):
        x = torch.randn(2, length, 32)
        assert_near(optimized(x), model(x))
    first, second = optimized.report.traces
    assert (first.calls, second.calls) == (2, 3)
    assert "size()[1] <= 15" in second.why or "size()[1] < 16" in second.why


@pytest.mark.parametrize("shapes", [SENTENCES, SENTENCES[1:]])
def test_a_model_that_asks_whether_its_batch_is_one_serves_any_and_packs_once(shapes):
    mp.configure(force="c_gemm")
    model = Net(lambda m, x: m.f(x).tanh() * (2 if x.shape[0] == 1 else 3), f=nn.Linear(32, 8))
    optimized = check(model, shapes)
    assert "x".join(map(str, shapes[0])) in optimized.report.title
    assert len(state.process[KEPT_WEIGHTS]) == 1


@pytest.mark.parametrize("shapes", [SENTENCES, SENTENCES[1:]])
@pytest.mark.parametrize(
    "squeeze", [torch.squeeze, lambda x: x.squeeze(0), lambda x: torch.squeeze(input=x, dim=(0, 1))]
)
def test_a_batch_that_is_squeezed_away_when_it_is_one(squeeze, shapes):
    def forward(m, x):
        return squeeze(m.f(x)) / squeeze(x).shape[0]

    check(Net(forward, f=nn.Linear(32, 8)), shapes)


@pytest.mark.parametrize("batches", [(1, 2, 15, 16, 40), (16, 1, 3)])
def test_the_sizes_at_which_torch_changes_its_back_end_are_no_guards(batches):
    check(
        nn.Sequential(conv(), conv(kernel=1)), [(n, 16, 5, 6) for n in batches] + [(1, 16, 40, 40)]
    )


def test_a_pooling_or_a_slice_serves_odd_and_even_sizes():
    model = Net(lambda m, x: m.f(F.max_pool2d(x, 2)[:, :, 1:-1, -3:]), f=conv())
    optimized = check(model, [(2, 16, 12, 12), (3, 16, 9, 15), (1, 16, 21, 8)])
    assert len(problems(optimized)) == 1


@pytest.mark.filterwarnings("ignore:megapick")
@pytest.mark.parametrize("batches", [(1, 2), (2, 1)])
def test_a_write_that_only_some_layouts_let_through(batches):
    def forward(m, x):
        y = m.f(x)
        y.contiguous().relu_()
        return y

    model = Net(forward, f=nn.Conv3d(4, 8, 3)).eval().requires_grad_(False)
    inputs = [torch.randn(n, 6, 6, 6, 4).movedim(-1, 1) for n in batches]
    optimized = mp.optimize(model, inputs[0])
    for x in inputs:
        assert_near(optimized(x), model(x))


def test_an_image_smaller_than_the_filter_gets_the_models_error():
    optimized = mp.optimize(conv(kernel=5, stride=2, padding=0).eval(), torch.randn(2, 16, 9, 9))
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        optimized(torch.randn(2, 16, 4, 9))


def test_a_shape_that_the_model_refuses_gets_its_error():
    optimized = mp.optimize(nn.Linear(32, 8).eval(), torch.randn(2, 32))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        optimized(torch.randn(2, 31))


def test_dynamic_shapes_say_which_axes_of_the_example_vary():
    model, batch = nn.Linear(32, 8).eval(), {0: torch.export.Dim("batch", max=8)}
    optimized = mp.optimize(model, torch.randn(2, 5, 32), dynamic_shapes=(batch,))
    x = torch.randn(7, 5, 32)
    for input, count in (x, 1), (x[:, :4].contiguous(), 2):
        assert_near(optimized(input), model(input))
        assert traces(optimized) == count
    with pytest.raises(mp.SettingError, match="dynamic_shapes does not fit"):
        mp.optimize(model, x, dynamic_shapes=({5: torch.export.Dim("width")},))


def test_schedules_are_bounded(monkeypatch):
    monkeypatch.setattr(program, "_MOST_SHAPES", 3)
    model = nn.Linear(32, 8).eval()
    optimized = mp.optimize(model, torch.randn(2, 32))
    for count in [*range(1, 9)] * 2:
        x = torch.randn(count, 32)
        assert_near(optimized(x), model(x))
    assert len(program_of(optimized)._schedules) == 3


def test_the_compile_back_end_serves_a_dynamic_graph(monkeypatch):
    model = randomised(conv_block(16))
    compiled = torch.compile(model, backend="megapick", dynamic=True)
    with torch.no_grad():
        compiled(torch.randn(2, 16, 9, 14))
        monkeypatch.setattr(compiled_graph, "Planner", None)
        for shape in (3, 16, 11, 8), (4, 16, 20, 21):
            x = torch.randn(shape)
            assert_near(compiled(x), model(x))


def squeeze_and_excite(m, x):
    y = m.f(x)
    return y * F.hardsigmoid(m.up(m.down(y.mean((2, 3), keepdim=True)).relu()))


BETWEEN = {
    "squeeze and excite": lambda: Net(
        squeeze_and_excite, f=conv(), down=conv(16, 8, 1), up=conv(8, 16, 1)
    ),
    "a chain": lambda: Net(lambda m, x: (x.tanh() * 3 - x.exp()).clamp(-2, 2) / 7),
    "group norm": lambda: nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU()),
    "batch norm alone": lambda: nn.Sequential(nn.ReLU(), nn.BatchNorm2d(16), nn.LeakyReLU()),
    "softmax": lambda: nn.Softmax(1),
    "average": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive average": lambda: nn.AdaptiveAvgPool2d((3, 5)),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "bilinear": lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"),
    "bicubic": lambda: nn.Upsample((17, 8), mode="bicubic", align_corners=True),
    "views": lambda: Net(lambda m, x: x.unflatten(1, (2, 8)).transpose(1, 2).flatten(1, 2)),
    "slices": lambda: Net(lambda m, x: x[:, :, 1:] + x[:, :, :-1]),
    "concatenation": lambda: Net(
        lambda m, x: torch.cat([m.f(x).relu(), x[:, :3], m.g(x)], 1),
        f=conv(16, 8),
        g=conv(16, 5, 1),
    ),
}


def steps_of(optimized):
    return [type(step).__name__ for step, _ in program_of(optimized).first.steps]


@pytest.mark.usefixtures("in_c")
class TestInC:
    @pytest.mark.parametrize("name", BETWEEN)
    def test_the_chain_is_not_broken(self, name):
        optimized = check(nn.Sequential(conv(), BETWEEN[name](), conv()), IMAGES)
        assert steps_of(optimized).count("Chain") == 1

    @pytest.mark.parametrize("kernel", ["c_gemm", "c_direct", "c_winograd_f43", "c_depthwise*"])
    @pytest.mark.parametrize("axis", [0, 1, 2, 3])
    def test_layers_write_into_a_concatenation(self, kernel, axis):
        groups = 16 if "depthwise" in kernel else 1
        layers = {name: conv(groups=groups) for name in "fg"}
        with mp.options(force=kernel):
            model = Net(lambda m, x: torch.cat([m.f(x), m.g(x).relu()], axis), **layers)
            optimized = check(model, [(1, 16, 40, 40), *IMAGES])
        assert rows(optimized)["f"].startswith(kernel.rstrip("*"))

    @pytest.mark.parametrize(
        ("activation", "name"),
        [
            (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu"),
            (
                lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))),
                "gelu_tanh",
            ),
            (lambda x: x * torch.sigmoid(x), "silu"),
            (lambda x: x / (1 + torch.exp(-x)), "silu"),
            (lambda x: x * F.relu6(x + 3) / 6, "hardswish"),
            (lambda x: x * torch.sigmoid(1.702 * x), None),
            (lambda x: x * 0.5 * (1 + torch.erf(x / 1.41)), None),
        ],
    )
    def test_an_activation_by_hand(self, activation, name):
        optimized = check(Net(lambda m, x: activation(m.f(x)), f=nn.Linear(32, 24)), SENTENCES)
        assert [problem.activation for problem in problems(optimized)] == [name]

    def test_rms_norm_by_hand(self):
        def forward(m, x):
            x = m.f(x)
            return m.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

        model = Net(forward, f=nn.Linear(32, 24), weight=nn.Parameter(torch.ones(24)))
        assert rows(check(model, SENTENCES))["(rms_norm)"] == "c_between"

    @pytest.mark.parametrize("equation", ["bld,de->ble", "bld,ed->bel", "de,bld->lbe"])
    def test_einsum_with_a_constant(self, equation):
        def forward(m, x):
            return torch.einsum(equation, *((x, m.w) if equation[0] == "b" else (m.w, x)))

        optimized = check(Net(forward, w=nn.Parameter(torch.randn(32, 32))), SENTENCES[1:3])
        assert [problem.op for problem in problems(optimized)] == ["matmul"]

    @pytest.mark.parametrize("masking", ["none", "-inf", "-1e9", "added", "added twice", "torch's"])
    def test_attention(self, masking):
        optimized = check(Net(attention(masking), f=nn.Linear(32, 96)), SENTENCES)
        assert [problem.op for problem in problems(optimized)] == ["matmul", "attention"]

    @pytest.mark.parametrize("masking", ["-inf", "-1e9", "added", "torch's"])
    def test_a_query_that_sees_nothing_gets_what_the_model_gives(self, masking):
        model = Net(attention(masking, diagonal=0), f=nn.Linear(32, 96)).eval()
        x = torch.randn(2, 9, 32)
        optimized = mp.optimize(model, x)
        assert optimized.report.chosen == "optimized"
        for _ in range(2):
            torch.testing.assert_close(optimized(x), model(x), equal_nan=True)


def attention(masking, diagonal=1):
    def forward(m, x):
        query, key, value = m.f(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        hidden = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(diagonal)
        if masking == "torch's":
            return F.scaled_dot_product_attention(query, key, value, ~hidden)
        scores = query @ key.transpose(-1, -2) / 4
        if masking == "added twice":
            scores = x[:, None, None, :, 0] + scores
        if masking.startswith("added"):
            scores = scores + torch.where(hidden, -math.inf, 0).to(x.dtype)
        elif masking != "none":
            scores = scores.masked_fill(hidden, float(masking))
        return scores.softmax(-1) @ value

    return forward


def test_one_spatial_axis_keeps_its_channels_last():
    layers = nn.Conv1d(16, 32, 3, 2), nn.GroupNorm(32, 32), nn.GELU(), nn.Conv1d(32, 16, 3)
    model = Net(
        lambda m, x: m.g(m.f(x).transpose(1, 2)), f=nn.Sequential(*layers), g=nn.Linear(16, 4)
    )
    optimized = check(model, [(1, 16, 40), (3, 16, 17)])
    assert problems(optimized)[1].output.is_channels_last


@pytest.mark.skipif(not capabilities().get("avx512_bf16"), reason="needs AVX-512 BF16")
@pytest.mark.parametrize("precision", ["bf16", "ieee"])
def test_float32_is_rounded_only_where_torchs_flags_allow_it(precision):
    model, x = nn.Linear(32, 64).eval(), torch.randn(SENTENCES[1])
    with setting(torch.backends.mkldnn.matmul, "fp32_precision", precision):
        optimized = mp.optimize(model, torch.randn(SENTENCES[0]))
        actual = optimized(x)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    rounded = (tensor.to(dtype).double() for tensor in (x, model.weight))
    assert_near(actual, F.linear(*rounded, model.bias.double()))


@pytest.mark.parametrize("how", ["its dtype", "autocast"])
def test_bfloat16(how):
    model = randomised(nn.Sequential(conv_block(16), nn.GroupNorm(2, 16), conv(kernel=1)))
    exact = copy.deepcopy(model).double()
    dtype = torch.float32 if how == "autocast" else torch.bfloat16
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        optimized = mp.optimize(model.to(dtype), torch.randn(IMAGES[0]).to(dtype))
        assert {problem.dtype for problem in problems(optimized)} == {torch.bfloat16}
        for shape in IMAGES * 2:
            x = torch.randn(shape).to(dtype)
            assert optimized(x).dtype == model(x).dtype
            assert_near(optimized(x), exact(x.double()))


def test_an_operator_that_copies_at_one_shape_alone_reads_what_c_has_written():
    # At the example's batch of one this is a view, so there Python reads no result.
    def forward(model, x):
        return model.g(model.f(x).transpose(0, 1).contiguous().ravel().view(-1, 8))

    check(Net(forward, f=nn.Linear(32, 8), g=nn.Linear(8, 8)), SENTENCES)


def test_the_first_call_at_a_shape_draws_the_models_random_numbers():
    model = Net(lambda m, x: m.f(x + torch.rand_like(x)), f=nn.Linear(32, 8)).eval()
    optimized, x = mp.optimize(model, torch.randn(SENTENCES[1])), torch.randn(SENTENCES[2])
    results = []
    for function in optimized, model:
        torch.manual_seed(1)
        results.append((function(x), torch.rand(1)))
    torch.testing.assert_close(*results)


def test_blocks_that_take_like_views_each_read_their_own_tensor():
    def forward(self, x):
        for layer in self.layers:
            halves = layer(x).chunk(2, -1)
            # Alike in all but their offsets, their sizes or their arguments.
            first, second = (half.unflatten(-1, (4, 8)).transpose(1, 2) for half in halves)
            early, late = first[..., :4], second[..., 4:]
            x = (first * second + torch.cat([early, late], -1)).transpose(1, 2).flatten(2)
        return x

    layers = nn.ModuleList(nn.Linear(32, 64) for _ in range(3))
    check(Net(forward, layers=layers), SENTENCES)
