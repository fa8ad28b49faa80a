"""`optimize`: its passes against the model in float64, and the module that it returns."""

import copy
import io
import operator
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Net, assert_near, conv_block, layout, randomised
from torch import nn
from torch.utils import _pytree as pytree

import megapick as mp

IMAGE = (2, 8, 10, 10)


def conv(channels=8, filters=8, kernel=3, **options):
    return nn.Conv2d(channels, filters, kernel, **{"padding": kernel // 2, **options})


def check(model, *shapes, chosen="optimized"):
    """Optimize on one input, and compare on another."""
    model = randomised(model)
    optimized = mp.optimize(model, tuple(map(torch.randn, shapes)))
    assert optimized.report.chosen == chosen, optimized.report
    inputs = tuple(map(torch.randn, shapes))
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(*(x.double() for x in inputs))
        results = (optimized(*inputs), exact, model(*inputs))
    assert pytree.tree_structure(results[0]) == pytree.tree_structure(results[2])
    for actual, expected, torchs in zip(*map(pytree.tree_leaves, results), strict=True):
        assert_near(actual, expected)
        assert layout(actual) == layout(torchs)
    return optimized


def work(optimized):
    """The layers, with what was fused into each, and the operators that are left."""
    rows = []
    for row in optimized.report.layers:
        if row.report:
            problem = row.report.problem
            words = (problem.label, problem.residual and "add", problem.activation)
            rows.append("+".join(filter(None, words)))
        elif row.name != "(layout changes)":
            rows.append(row.name)
    return rows


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("activation", "name"),
    [(nn.ReLU, "relu"), (nn.ReLU6, "relu6"), (nn.SiLU, "silu"), (nn.Hardswish, "hardswish")],
)
def test_norm_residual_and_activation_become_one_layer(activation, name, in_place):
    add = operator.iadd if in_place else operator.add
    model = Net(
        lambda m, x: m.act(add(m.norm(m.conv(x)), x)),
        conv=conv(bias=False),
        norm=nn.BatchNorm2d(8),
        act=activation(inplace=in_place),
    )
    assert work(check(model, IMAGE)) == [f"conv2d+add+{name}"]


def scaled(m, x):
    inner = m.down(F.gelu(m.up(x.permute(0, 2, 3, 1))))
    return m.scale * inner.permute(0, 3, 1, 2) + x


def vector(*shape):
    return nn.Parameter(torch.rand(shape) + 0.5)


MODELS = {
    "through a permutation": (
        lambda: Net(scaled, up=nn.Linear(8, 9), down=nn.Linear(9, 8), scale=vector(8, 1, 1)),
        IMAGE,
        ["linear+gelu", "linear+add"],
    ),
    "addmm and a view": (
        lambda: Net(
            lambda m, x: F.gelu(
                torch.addmm(m.b, x.view(-1, 8), m.w).view(2, 5, 8) + x, approximate="tanh"
            ),
            w=vector(8, 8),
            b=vector(8),
        ),
        (2, 5, 8),
        ["linear+add+gelu_tanh", "(reshape)"],
    ),
    "a computed weight": (
        lambda: Net(lambda m, x: x @ (m.w * 2).t().softmax(0) / 3 - 1, w=vector(6, 8)),
        (4, 8),
        ["linear"],
    ),
    "grouped and transposed": (
        lambda: nn.Sequential(nn.ConvTranspose2d(8, 12, 3, 2, 1, 1, groups=4), nn.BatchNorm2d(12)),
        IMAGE,
        ["conv_transpose2d"],
    ),
    "1-d": (
        lambda: nn.Sequential(
            nn.Conv1d(3, 4, 3, padding="same"), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU()
        ),
        (2, 3, 9),
        ["conv1d+relu"],
    ),
    "3-d": (
        lambda: nn.Sequential(nn.Conv3d(3, 4, 2), nn.BatchNorm3d(4, affine=False)),
        (2, 3, 4, 5, 6),
        ["conv3d"],
    ),
    "a norm along another axis": (
        lambda: nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5)),
        (2, 5, 5),
        ["linear", "(elementwise)"],
    ),
    "a norm by the batch": (
        lambda: nn.Sequential(conv(), nn.BatchNorm2d(8, track_running_stats=False)),
        IMAGE,
        ["conv2d", "(batch_norm)"],
    ),
    "a scale for each pixel": (
        lambda: Net(lambda m, x: m.conv(x) * m.scale, conv=conv(), scale=vector(10)),
        IMAGE,
        ["conv2d", "(elementwise)"],
    ),
    "a result that is used twice": (
        lambda: Net(lambda m, x: ((y := m.conv(x)).relu(), y), conv=conv()),
        IMAGE,
        ["conv2d", "(elementwise)"],
    ),
    "added to itself, and a broadcast": (
        lambda: Net(lambda m, x: (y := m.a(x)) + y + (m.b(x) + x[:1]), a=conv(), b=conv()),
        IMAGE,
        ["conv2d", "conv2d", "(elementwise)"],
    ),
    "subtracted from, and alpha": (
        lambda: Net(lambda m, x: torch.add(m.b(1 - m.a(x)), x, alpha=2), a=conv(), b=conv()),
        IMAGE,
        ["conv2d", "conv2d", "(elementwise)"],
    ),
    "other bounds": (
        lambda: nn.Sequential(conv(), nn.Hardtanh(0, 0.5)),
        IMAGE,
        ["conv2d", "(elementwise)"],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_what_is_fused_and_what_is_not(name):
    make, shape, expected = MODELS[name]
    assert work(check(make(), shape)) == expected


def writes_through_a_view(m, x):
    y = m.block(x)
    flat = y.view(2, -1)
    y[:, :4] *= 2
    y.relu_()
    return flat + 1


def reads_before_and_after_a_write(m, x):
    y = m.block(x)
    kept = y.type_as(x)
    y.add_(1)
    return kept * y


def with_a_branch(m, x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.block(x),))


@pytest.mark.parametrize(
    "forward",
    [
        writes_through_a_view,
        reads_before_and_after_a_write,
        with_a_branch,
        lambda m, x: (m.block(x).add(0).gt_(0.5) + m.block(-x).add(0).gt_(0.5)) * 1.0,
        lambda m, x: m.block(x).view(2, -1),
        lambda m, x: m.block(x).as_strided((5, 7), (11, 3)) + 0,
        lambda m, x: torch.view_as_complex(m.block(x).view(2, 400, 2)).abs(),
        lambda m, x: m.block(m.block(x).flip(0)).transpose(1, 3),
        lambda m, x: {"a": [m.block(x), (x, m.block[0].weight + 1)], "b": m.block(x).chunk(2, 1)},
    ],
)
def test_writes_views_and_nested_outputs(forward):
    check(Net(forward, block=conv_block()), IMAGE)


STEPS = [
    lambda: Net(lambda m, x, _: m.f(x), f=conv()),
    lambda: Net(lambda m, x, _: m.f(x), f=conv(kernel=1, bias=False)),
    lambda: Net(lambda m, x, _: m.f(x), f=conv(groups=8)),
    lambda: Net(lambda m, x, _: m.f(x), f=nn.BatchNorm2d(8)),
    lambda: Net(lambda m, x, _: m.f(x), f=nn.Linear(6, 6)),
    lambda: Net(lambda m, x, _: m.f(x.movedim(1, 3)).permute(0, 3, 1, 2), f=nn.LayerNorm(8)),
    lambda: Net(lambda m, x, other: m.f(torch.cat([x, other], 1)), f=conv(16, 8, 1)),
    lambda: Net(lambda m, x, other: x + other),
    lambda: Net(lambda m, x, other: other * x.mean((2, 3), keepdim=True).sigmoid()),
    lambda: Net(lambda m, x, _: x.relu()),
    lambda: Net(lambda m, x, _: x * m.scale, scale=vector(8, 1, 1)),
    lambda: Net(lambda m, x, _: x.transpose(2, 3)),
    lambda: Net(lambda m, x, _: F.max_pool2d(x, 3, 1, 1)),
    lambda: Net(lambda m, x, _: x.flatten(1).reshape(x.shape).contiguous()),
]


def random_model(steps):
    def forward(m, x):
        values = [x, m.first(x)]
        for step, (_, source, other) in zip(m.steps, steps, strict=True):
            values.append(step(values[-1 - source % len(values)], values[other % len(values)]))
        return values[-1], values[len(values) // 2], values[1].sum(1)

    return Net(forward, first=conv(), steps=nn.ModuleList(make() for make, _, _ in steps))


GRAPHS = st.lists(
    st.tuples(st.sampled_from(STEPS), st.sampled_from([0, 0, 0, 1, 3]), st.integers(0, 9)),
    min_size=3,
    max_size=14,
)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(y := m.a(x)) + y,
        lambda m, x: m.c(m.b(y := m.a(x)).sin()) + y,
        lambda m, x: (m.c(m.b(y := m.a(x)).sin()) + y, y * 2),
        lambda m, x: ((y := m.a(x))[1], m.c(m.b(x).sin()) + y),
        lambda m, x: (y := m.a(x), view := y.transpose(2, 3), m.c(view) + y)[2],
        lambda m, x: m.b(m.a(x).sin()) + x,
    ],
)
def test_a_residual_is_overwritten_only_once_nothing_needs_it(forward):
    mp.configure(force="onednn_packed_conv")
    model = Net(forward, a=conv_block(), b=conv(), c=conv()).to(memory_format=torch.channels_last)
    check(model, IMAGE)


@settings(max_examples=settings().max_examples // 2)
@given(GRAPHS, st.sampled_from([None, "onednn_packed_conv"]))
def test_any_graph_agrees_with_float64(steps, force):
    mp.configure(force=force)
    check(random_model(steps), (2, 8, 6, 6))


def test_the_model_is_left_alone_and_the_result_keeps_its_snapshot():
    model, x = randomised(conv_block()), torch.randn(IMAGE)
    before, expected = copy.deepcopy(model.state_dict()), model(x)
    random_state, example = torch.get_rng_state(), x.clone()
    optimized = mp.optimize(model, (x,))
    assert torch.equal(random_state, torch.get_rng_state())
    assert torch.equal(x, example)
    assert (type(model[0]), model[0].weight.requires_grad) == (nn.Conv2d, True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model[0].weight.data.zero_()
    assert_near(optimized(x), expected)
    assert_near(optimized(x[:1]), expected[:1])


def test_training_mode_and_bad_arguments_are_refused_with_the_reason():
    model, x = conv_block(), torch.randn(IMAGE)
    with pytest.raises(ValueError, match=r"training mode.*model.eval\(\)"):
        mp.optimize(model, (x,))
    model.eval()[1].train()
    with pytest.raises(ValueError, match="its module '1' is in training mode"):
        mp.optimize(model, (x,))
    with pytest.raises(TypeError, match="Module, not function"):
        mp.optimize(lambda x: x, (x,))
    with pytest.raises(TypeError, match="tuple of arguments, not int"):
        mp.optimize(model.eval(), 3)
    with pytest.raises(TypeError, match="takes 2 positional arguments"):
        mp.optimize(model, (x, x))
    with pytest.raises(RuntimeError, match="to have 8 channels"):
        mp.optimize(model, (x[:, :3],))


def test_other_inputs_get_right_answers():
    model, x = randomised(conv_block()), torch.randn(IMAGE)
    optimized = mp.optimize(model, x)
    for other in [torch.randn(3, 8, 7, 5), x.mT, x.contiguous(memory_format=torch.channels_last)]:
        assert_near(optimized(other), model(other))
        assert layout(optimized(other)) == layout(model(other))
    with torch.autocast("cpu"):
        assert optimized(x).dtype == torch.bfloat16
    gradients = [torch.autograd.grad(f(x.requires_grad_()).sum(), x)[0] for f in (optimized, model)]
    assert_near(*gradients)
    assert optimized.prepare(torch.randn(1, 8, 4, 4)).chosen == "optimized"


class WithOptions(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = conv()

    def forward(self, x, extra, scale=1, flip=False):
        y = (self.conv(x) - extra["image"]) * scale
        return (y.flip(0) if flip else y), None, 7


def test_keywords_numbers_and_a_tensor_passed_twice():
    model, x, other = WithOptions().eval(), torch.randn(IMAGE), torch.randn(IMAGE)
    optimized = mp.optimize(model, (x, {"image": x}), {"scale": 2})
    assert optimized.report.chosen == "optimized"
    optimized.prepare((x, {"image": other}), {"scale": 2})
    for options in [{"scale": 2}, {"scale": 3}, {"scale": 2, "flip": True}, {}]:
        actual = optimized(extra={"image": other}, x=x, **options)
        assert_near(actual[0], model(x, {"image": other}, **options)[0])
        assert actual[1:] == (None, 7)


def test_the_order_of_keywords_is_kept():
    class Joined(nn.Linear):
        def forward(self, **parts):
            return super().forward(torch.cat(list(parts.values())))

    model, parts = Joined(4, 3).eval(), {"b": torch.randn(2), "a": torch.randn(2)}
    optimized = mp.optimize(model, parts)
    for named in (parts, dict(reversed(parts.items()))):
        assert_near(optimized(**named), model(**named))


def test_a_model_that_writes_into_its_batch_still_does():
    model, batch = (
        Net(lambda m, b: b.update(y=m.f(b["x"])), f=nn.Linear(4, 3)).eval(),
        {"x": torch.ones(4)},
    )
    optimized = mp.optimize(model, (batch,))
    assert list(batch) == ["x"]
    optimized(batch)
    assert_near(batch["y"], model.f(batch["x"]))


def test_outputs_are_the_same_tensor_only_if_they_were():
    model = Net(lambda m, x: ((y := m.f(x)), y.clone(), y), f=nn.Linear(4, 3)).eval()
    first, copied, same = mp.optimize(model, torch.ones(4))(torch.ones(4))
    assert (first is same, first.data_ptr() == copied.data_ptr()) == (True, False)


def test_it_is_an_ordinary_module():
    model, x = randomised(conv_block()), torch.randn(IMAGE)
    with torch.inference_mode():
        optimized = mp.optimize(model, (x,))
    saved = io.BytesIO()
    torch.save(optimized, saved)
    saved.seek(0)
    for twin in (torch.load(saved, weights_only=False), copy.deepcopy(optimized)):
        assert torch.equal(twin(x), optimized(x))
    assert_near(nn.Sequential(optimized).train()(x), model(x))
    for assign in (False, True):
        model = randomised(conv_block())
        optimized.load_state_dict(mp.optimize(model, x).state_dict(), assign=assign)
        assert_near(optimized(x[:1]), model(x[:1]))
        assert_near(optimized(x), model(x))
    optimized.model[0].weight.detach().neg_()
    assert_near(optimized(x), optimized.model(x))
    optimized.model[0].bias = nn.Parameter(torch.ones(8), requires_grad=False)
    assert_near(optimized(x), optimized.model(x))
    with pytest.warns(mp.MegapickWarning, match="its weights need gradients"):
        assert optimized.requires_grad_(True)(x).requires_grad
    with torch.no_grad():
        assert_near(optimized.double()(x.double()), optimized.model(x.double()))


def counts_its_calls(m, x):
    m.block[1].num_batches_tracked += 1
    return m.block(x) * m.block[1].num_batches_tracked


def remembers(m, x):
    output, m.last = m.block(x) + getattr(m, "last", 0), x.clone()
    return output


def counts_in_a_dict(m, x):
    m.notes["steps"][0] += 1
    return m.block(x) * m.notes["steps"][0]


def counts_in_python(m, x):
    m.seen = getattr(m, "seen", 0) + 1
    return m.block(x) * m.seen


@pytest.mark.parametrize(
    ("forward", "why"),
    [
        (lambda m, x: m.block(x) if x.sum() > 0 else -x, "piece by piece: Data-dependent"),
        (lambda m, x: (y := m.block(x))[y > 0.1], "piece by piece"),
        (counts_its_calls, None),
        (lambda m, x: m.block(x) + m.plain.add_(1), None),
        (lambda m, x: m.block(x.mul_(2)), None),
        (counts_in_python, None),
        (remembers, None),
        (counts_in_a_dict, None),
        (lambda m, x: m.block(x) + 0 * random.random(), "piece by piece"),
    ],
)
def test_effects_happen_once_a_call_and_any_loss_of_speed_gets_one_warning(forward, why, capfd):
    state = {"notes": {"steps": [0]}, "plain": torch.zeros(1)}
    model, x = randomised(Net(forward, block=conv_block(), **state)), torch.rand(IMAGE)
    example = x.clone()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mp.MegapickWarning)
        optimized = mp.optimize(model, (example,))
        assert torch.equal(example, x)
        for input in (x, -x, x, x):
            assert_near(optimized(input.clone()), model(input.clone()))
    texts = [str(one.message) for one in caught if one.category is mp.MegapickWarning]
    assert [why in text for text in texts] == [True] if why else not texts, texts
    assert why or optimized.report.calls == 4
    assert not capfd.readouterr().err


@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_a_scripted_model_still_runs():
    model, x = randomised(conv_block()), torch.randn(IMAGE)
    with pytest.warns(mp.MegapickWarning, match="piece by piece"):
        assert_near(mp.optimize(torch.jit.script(model), x)(x), model(x))


def test_the_plain_model_is_kept_if_the_outputs_differ():
    model = Net(lambda m, x: (m.block(x) * 1e7).sin(), block=conv_block())
    with pytest.warns(mp.MegapickWarning, match="differs by"):
        optimized = mp.optimize(randomised(model), x := torch.randn(IMAGE))
    assert optimized.report.chosen == "plain"
    assert torch.equal(optimized(x), model(x))


def test_random_numbers_are_still_drawn():
    model = randomised(Net(lambda m, x: m.block(x) + torch.randn(IMAGE), block=conv_block()))
    optimized = mp.optimize(model, x := torch.randn(IMAGE))
    assert optimized.report.chosen == "optimized"
    assert not torch.equal(optimized(x), optimized(x))


def test_a_nan_reaches_the_output():
    model, x = randomised(nn.Sequential(conv(32, 32), nn.ReLU())), torch.randn(1, 32, 12, 12)
    optimized = mp.optimize(model, x)
    x[0, 0, 5, 5] = float("nan")
    assert torch.equal(optimized(x).isnan(), model(x).isnan())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes(dtype):
    model, x = randomised(conv_block()).to(dtype), torch.randn(IMAGE).to(dtype)
    optimized = mp.optimize(model, x)
    assert (optimized.report.chosen, optimized(x).dtype) == ("optimized", dtype)
    assert_near(optimized(x), model.double()(x.double()))


def test_a_transformer_with_its_nested_output():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=64)).eval()
    tokens, mask = torch.randint(1000, (2, 9)), torch.ones(2, 9, dtype=torch.long)
    optimized = mp.optimize(model, {"input_ids": tokens, "attention_mask": mask})
    assert optimized.report.chosen == "optimized"
    mask[1, 4:] = 0  # the example had no padding
    for length in (9, 6):
        inputs = tokens[:, :length], mask[:, :length]
        actual, expected = optimized(*inputs), model(*inputs)
        assert type(actual) is type(expected)
        assert_near(actual.last_hidden_state, expected.last_hidden_state)
        assert_near(actual.pooler_output, expected.pooler_output)


@pytest.mark.usefixtures("in_c")
class TestWithCompiledKernels:
    @settings(max_examples=settings().max_examples // 3)
    @given(GRAPHS)
    def test_buffers_are_reused_only_once_they_are_free(self, steps):
        optimized = check(random_model(steps), (2, 8, 6, 6))
        assert all(row.chosen.startswith("c_") for row in optimized.report.layers if row.report)

    @pytest.mark.filterwarnings("ignore:.*piece by piece")
    def test_a_result_that_is_a_view_for_some_data_is_copied_too(self):
        def forward(m, x):
            width = (x[0] > 0).sum().item()
            return m.f(x)[:, :width].reshape(-1)

        model, positive = Net(forward, f=nn.Linear(8, 8)).eval(), torch.rand(4, 8) + 1
        optimized = mp.optimize(model, positive * torch.tensor([1, -1] * 4))
        first, _ = optimized(positive), optimized(2 * positive)
        assert_near(first, model(positive))

    def test_an_earlier_output_is_never_overwritten_and_threads_do_not_mix(self):
        blocks = nn.Sequential(*(conv_block() for _ in range(4)))
        model = randomised(Net(lambda m, x: ((y := m.f(x)), y[0]), f=blocks)).to(
            memory_format=torch.channels_last
        )
        inputs = [torch.randn(IMAGE) for _ in range(64)]
        optimized = mp.optimize(model, inputs[0])
        with ThreadPoolExecutor(4) as pool:
            outputs = list(pool.map(optimized, inputs))
        for x, output in zip(inputs, outputs, strict=True):
            torch.testing.assert_close(output, model(x), atol=1e-4, rtol=0)

    @pytest.mark.parametrize(
        "between",
        [
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            nn.MaxPool2d((2, 3)),
            nn.AdaptiveAvgPool2d(1),
            Net(lambda m, x: x.mean([-1, -2])),
            Net(lambda m, x: m.f(x.permute(0, 2, 3, 1)), f=nn.LayerNorm(19)),
            Net(lambda m, x: F.layer_norm(x.permute(0, 2, 3, 1) + 30, (10, 19))),
        ],
    )
    def test_pooling_and_layer_norm_in_c(self, between):
        model = nn.Sequential(conv(8, 19, 1), between)
        optimized = check(model, IMAGE)
        assert str(optimized.report).endswith("still torch's: nothing")
        x = torch.randn(IMAGE)
        x[0, 0, 4, 4] = float("nan")
        assert torch.equal(optimized(x).isnan(), model(x).isnan())
