"""BatchNorm in training under routing, against torch's own in float64."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, command
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import megapick as mp
from megapick.dispatch import batch_norm
from megapick.runtime.prepared import PreparedCall

OURS = "_BatchNormBackward"


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(batch_norm, "_FEWEST_ELEMENTS", 1)


@pytest.fixture
def forced():
    mp.configure(force="c_batch_norm")


def layers(kind=nn.BatchNorm2d, channels=5, **options):
    layer = kind(channels, **options)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    return layer, copy.deepcopy(layer).double()


def step(layer, x):
    """It calls the layer twice before backward, and writes to its output."""
    x = x.to(layer.weight.dtype).requires_grad_()
    first = layer(x)
    node = first.grad_fn.name()
    y = first.mul_(2) + layer(x * x)
    weights = torch.arange(y.numel()).view(y.shape).sin().to(y.dtype)
    grads = torch.autograd.grad((y * weights).sum(), (x, *layer.parameters()))
    return node, [y, *grads, *(buffer.to(y.dtype) for buffer in layer.buffers())]


def assert_trains_alike(layer, exact, x, node=OURS):
    with mp.routing():
        ran, actual = step(layer, x.clone())
    assert ran == node
    for pair in zip(actual, step(exact, x)[1], strict=True):
        assert_near(*pair)


@given(
    st.integers(4, 6),
    st.integers(1, 9),
    st.lists(st.integers(3, 19), min_size=1, max_size=3),
    st.sampled_from([0.1, 1.0, None]),
    st.booleans(),
)
def test_outputs_gradients_and_running_statistics(batch, channels, image, momentum, tracks):
    kind = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[len(image) - 1]
    pair = layers(kind, channels, momentum=momentum, track_running_stats=tracks)
    with mp.options(force="c_batch_norm"):
        assert_trains_alike(*pair, torch.randn(batch, channels, *image) + 1)


def test_both_problems_are_verified_and_raced():
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    reports = mp.explain_model(step, layers()[0], torch.randn(4, 5, 9, 9)).reports
    for op in ("batch_norm", "batch_norm_grad"):
        trials = next(one.trials for one in reports if one.problem and one.problem.op == op)
        assert {one.name for one in trials if one.is_verified} == {"torch", "c_batch_norm"}


def test_a_block_is_explained_by_its_convolution():
    block = nn.Sequential(nn.Conv2d(5, 5, 3), nn.BatchNorm2d(5))
    assert mp.explain(block, torch.randn(4, 5, 9, 9)).problem.label == "conv2d"


def test_a_large_mean_costs_no_digits(forced):
    layer, exact = layers()
    x = torch.randn(4, 5, 30, 30) + 1e5
    with mp.routing():
        assert_near(layer(x), exact(x.double()))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [0, 5])
def test_what_is_not_finite_spoils_its_own_channel(forced, value, place):
    x = torch.randn(4, 5, 3, 3)
    x[0, 2].view(-1)[place] = value
    layer, exact = layers()
    with mp.routing():
        actual = layer(x)
    assert torch.equal(actual.isnan(), exact(x.double()).isnan())


def test_second_derivatives(forced):
    def penalty(layer, x):
        x = x.to(layer.weight.dtype).requires_grad_()
        (grad,) = torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), (x, layer.weight))

    (layer, exact), x = layers(), torch.randn(4, 5, 6, 6)
    with mp.routing():
        actual = penalty(layer, x.clone())
    for pair in zip(actual, penalty(exact, x), strict=True):
        assert_near(*pair)


def test_a_checkpoint_may_be_recomputed_outside_routing(forced):
    (layer, exact), x = layers(), torch.randn(4, 5, 6, 6, requires_grad=True)
    with mp.routing():
        y = checkpoint(layer, x, use_reentrant=False)
    assert y.grad_fn.name() == OURS
    y.tanh().sum().backward()
    exact(x.double()).tanh().sum().backward()
    assert_near(layer.weight.grad, exact.weight.grad)


@pytest.mark.parametrize("unpack", [torch.Tensor.bfloat16, torch.Tensor.double])
def test_a_hook_that_gives_back_another_dtype_gets_torchs_error(forced, unpack):
    layer, x = layers()[0], torch.randn(4, 5, 6, 6, requires_grad=True)
    hooks = saved_tensors_hooks(lambda t: t, lambda t: unpack(t) if t.dim() > 1 else t)
    with mp.routing():
        layer(x).sum().backward()
        with hooks, pytest.raises(RuntimeError, match=r"scalar type|mixed dtype"):
            layer(x).sum().backward()


def test_tiny_images_do_not_reuse_the_choice_of_large_ones():
    mp.set_execution_strategy("PROFILE")
    before = mp.stats().problems_profiled
    with mp.routing(), torch.no_grad():
        for shape in (2, 5, 16, 16), (256, 5, 1, 2):
            layers()[0](torch.randn(shape))
    assert mp.stats().problems_profiled == before + 2


def test_the_rest_stays_with_torch(forced):
    x, torchs = torch.randn(4, 5, 6, 6), "NativeBatchNormBackward0"
    assert_trains_alike(*layers(), x.contiguous(memory_format=torch.channels_last), torchs)
    assert_trains_alike(*(one.eval() for one in layers()), x, torchs)
    with mp.options(force=None):  # under HEURISTIC
        assert_trains_alike(*layers(), x, torchs)
    with mp.routing(), pytest.raises(RuntimeError, match="should contain 5 elements"):
        F.batch_norm(x, None, None, torch.ones(4), torch.ones(4), training=True)


def test_a_miss_can_be_an_error():
    mp.set_execution_strategy("PROFILE")
    with mp.options(on_miss="error"), pytest.raises(mp.NotTunedError, match="batch_norm"):
        assert_trains_alike(*layers(), torch.randn(4, 5, 6, 6), "NativeBatchNormBackward0")


def test_a_recorded_step_can_be_tuned_offline(tmp_path, capsys):
    path, x = tmp_path / "work.jsonl", torch.randn(4, 5, 6, 6)
    with mp.options(record=path):
        assert_trains_alike(*layers(eps=1e-3), x)
    lines = [json.loads(line) for line in path.read_text().splitlines()[1:]]
    assert [one["op"] for one in lines] == ["batch_norm", "batch_norm_grad"]
    command(capsys, "tune", path)
    mp.clear_algorithm_cache()
    mp.set_execution_strategy("PROFILE")
    with mp.options(on_miss="error"):
        assert_trains_alike(*layers(eps=1e-3), x)


@pytest.mark.parametrize(
    ("kind", "rank"), [(nn.BatchNorm1d, 1), (nn.BatchNorm2d, 2), (nn.BatchNorm3d, 3)]
)
def test_convert_takes_it_on_request(kind, rank, forced):
    (layer, exact), x = layers(kind), torch.randn(3, 5, *[4] * rank)
    assert type(mp.convert(layer)) is kind
    layer = copy.deepcopy(mp.convert(layer, batch_norm=True))
    node, actual = step(layer, x.clone())
    assert node == OURS
    for pair in zip(actual, step(exact, x.clone())[1], strict=True):
        assert_near(*pair)
    assert_near(layer.eval()(x), exact.eval()(x.double()))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("trace", [torch.jit.script, torch.fx.symbolic_trace])
def test_a_converted_one_can_be_traced(trace):
    (layer, exact), x = layers(), torch.randn(3, 5, 4, 4)
    assert_near(trace(mp.convert(nn.Sequential(layer), batch_norm=True))(x), exact(x.double()))


def test_so_can_one_that_was_lazy():
    model, x = mp.convert(nn.Sequential(nn.LazyBatchNorm1d()), batch_norm=True), torch.randn(3, 5)
    expected = model(x)
    assert type(model[0]) is mp.BatchNorm1d
    assert torch.equal(torch.fx.symbolic_trace(model)(x), expected)


def test_torch_answers_if_the_kernel_that_gives_the_statistics_raises(monkeypatch):
    mp.configure(force="c_batch_norm")
    x = torch.randn(4, 5, 6, 6)
    assert_trains_alike(*layers(), x)

    def failing(*operands):
        raise MemoryError

    monkeypatch.setattr(PreparedCall, "__call__", failing)
    with pytest.warns(mp.MegapickWarning, match="c_batch_norm raised"):
        assert_trains_alike(*layers(), x)
