"""Convolutions on which torch is wrong, crashes or hangs, on processors that have the features."""

import pytest
import torch
from cases import make_tensor
from support import Net, assert_near, keep_only

import megapick as mp
from megapick.core.operators import onednn_faults
from megapick.runtime import prepared

HALF, FLOAT = torch.bfloat16, torch.float32

# Input, weight, layout, dtype, and then stride, padding, dilation and groups.
WITH_AMX = [
    ((2, 12, 240), (17, 12, 8), "contiguous", HALF, 1, 0, 1, 1),
    ((1, 24, 7, 3), (4, 24, 2, 2), "contiguous", HALF, (1, 2), 0, 1, 1),
    ((1, 16, 38, 100), (4, 16, 4, 4), "contiguous", HALF, 4, (1, 0), 1, 1),
    ((2, 48, 1, 172), (128, 12, 2, 9), "contiguous", HALF, 1, (1, 12), (2, 3), 4),
    ((2, 17, 3, 1, 179), (1, 17, 3, 3, 3), "contiguous", HALF, (3, 2, 1), (1, 1, 0), 1, 1),
    ((2, 64, 33, 33), (64, 1, 3, 3), "last", HALF, 1, 2, 2, 64),
]
WITHOUT_AMX = [
    ((1, 24, 1), (2, 24, 3), "contiguous", HALF, 2, 1, 1, 1),
    ((2, 24, 20, 64), (64, 24, 3, 3), "last", HALF, 1, 6, 6, 1),
    ((1, 8, 3, 60), (8, 1, 3, 15), "contiguous", torch.float16, 1, 0, 1, 8),
    ((3, 4, 33, 1), (96, 1, 7, 3), "last", HALF, (1, 2), (0, 1), (3, 1), 4),
    ((2, 2, 1, 3, 14), (64, 1, 3, 5, 3), "last", HALF, (1, 4, 2), (1, 3, 2), 1, 2),
    ((3, 4, 14, 2), (12, 1, 2, 2), "last", HALF, (1, 2), (1, 0), 1, 4),
    ((2, 8, 50, 226), (32, 8, 1, 1), "last", FLOAT, 2, 0, 1, 1),
    ((8, 3, 64, 64), (16, 3, 1, 1), "last", FLOAT, 2, 0, 1, 1),
    ((2, 16, 21, 1), (8, 16, 2, 1), "last", FLOAT, 2, 1, (3, 2), 1),
    ((2, 32, 99), (64, 32, 9), "contiguous", FLOAT, 2, 24, 6, 1),
    ((2, 17, 5, 6, 15), (32, 17, 7, 3, 4), "last", FLOAT, 2, (3, 1, 1), 1, 1),
    ((2, 1, 9, 7), (3, 1, 7, 7), "last", FLOAT, (1, 2), 0, 1, 1),
    ((32, 1, 63), (571, 1, 31), "contiguous", FLOAT, 2, 0, 1, 1),
]
FAULTY = [(True, case) for case in WITH_AMX] + [(False, case) for case in WITHOUT_AMX]


@pytest.fixture
def processor(monkeypatch):
    """The rules of a processor with AVX-512, and a warning at any size."""

    def with_amx(has_amx):
        monkeypatch.setattr(onednn_faults, "_HAS_AVX512", True)
        monkeypatch.setattr(onednn_faults, "_HAS_AMX", has_amx)
        monkeypatch.setattr(prepared, "_NOTICEABLE_PRODUCTS", 0)

    return with_amx


def step(owner, case, dtype=None, **options):
    """The output and the gradients, with `owner`'s convolution."""
    image, filter_, layout, own_dtype, *geometry = case
    torch.manual_seed(0)
    shapes = (image, filter_, filter_[:1])
    leaves = [make_tensor(s, layout, own_dtype).to(dtype).requires_grad_() for s in shapes]
    output = getattr(owner, f"conv{len(image) - 2}d")(*leaves, *geometry)
    grad = make_tensor(output.shape, layout, own_dtype).to(dtype)
    return output, *torch.autograd.grad(output, leaves, grad, **options)


def assert_right(results, case):
    for actual, expected in zip(results, step(torch, case, torch.float64), strict=True):
        assert actual.dtype == case[3]
        assert_near(actual, expected)


@pytest.mark.parametrize("owner", [mp, torch])
@pytest.mark.parametrize(("has_amx", "case"), FAULTY)
def test_torch_answers_in_a_wider_dtype_and_says_so(processor, has_amx, case, owner):
    processor(has_amx)
    keep_only("torch")
    with mp.routing(), pytest.warns(mp.MegapickWarning, match="wider dtype"):
        results = step(owner, case)
    assert_right(results, case)


@pytest.mark.filterwarnings("ignore:.*wider dtype")  # where torch wins the race
@pytest.mark.parametrize("case", WITH_AMX + WITHOUT_AMX)
def test_tuning_survives_and_is_right(case):
    mp.set_execution_strategy("PROFILE")
    assert_right(step(mp, case), case)


@pytest.mark.parametrize("case", WITHOUT_AMX)
def test_gradients_that_keep_their_graph_are_right(case):
    results = step(mp, case, create_graph=True)
    assert_right(results, case)
    assert results[2].requires_grad


@pytest.mark.parametrize("owner", [mp, torch])
def test_a_bias_trains_beside_a_frozen_weight(owner):
    x = make_tensor((8, 3, 64, 64), "last", FLOAT).requires_grad_()
    bias = torch.zeros(16, requires_grad=True)
    with mp.routing():
        output = owner.conv2d(x, torch.randn(16, 3, 1, 1), bias, 2)
        output.backward(grad := torch.randn(output.shape))
    assert_near(bias.grad, grad.double().sum((0, 2, 3)))


@pytest.mark.filterwarnings("error::megapick.MegapickWarning")
def test_heuristic_takes_a_kernel_for_a_faulty_weight_gradient(processor):
    processor(False)
    case = ((8, 3, 64, 64), (16, 3, 1, 1), "last", FLOAT, 2, 0, 1, 1)
    assert_right(step(mp, case), case)


@pytest.mark.filterwarnings("ignore:.*wider dtype")
@pytest.mark.parametrize("casts_itself", [False, True])
def test_optimize_never_runs_a_faulty_layer_in_its_own_dtype(processor, casts_itself):
    def forward(model, x):
        with torch.autocast("cpu", enabled=casts_itself):
            return model.layer(x)

    processor(True)
    dtype = FLOAT if casts_itself else HALF
    model = Net(forward, layer=torch.nn.Conv1d(12, 17, 8)).to(dtype).eval()
    x = torch.randn(2, 12, 240).to(dtype)
    with torch.profiler.profile(record_shapes=True) as profile:
        fast = mp.optimize(model, (x,))
        output = fast(x)
    events = profile.profiler.kineto_results.events()  # on torch 2.11 only these have the dtypes
    calls = [event for event in events if event.name() == "aten::_convolution"]
    assert {call.dtypes()[0] for call in calls} <= {"float", "double"}
    assert calls
    assert_near(output, model.double()(x.double()))


@pytest.mark.filterwarnings("ignore::megapick.MegapickWarning")
@pytest.mark.parametrize("has_faulty_layer", [False, True])
def test_a_fused_encoder_keeps_its_dtype_under_autocast(processor, has_faulty_layer):
    def forward(model, x, sound):
        return model.encoder(x), model.layer(sound) if has_faulty_layer else sound + 1

    processor(True)
    encoder = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = Net(forward, encoder=encoder, layer=torch.nn.Conv1d(12, 17, 8)).eval()
    inputs = torch.randn(2, 7, 32), torch.randn(2, 12, 240)
    with torch.no_grad(), torch.autocast("cpu"):
        actual, expected = mp.optimize(model, inputs)(*inputs)[0], encoder(inputs[0])
    assert actual.dtype == expected.dtype
    assert_near(actual, expected)


@pytest.mark.filterwarnings("error::megapick.MegapickWarning")
@pytest.mark.parametrize("has_amx", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        ((1, 32, 2, 2), (32, 32, 3, 3), "last", HALF, 1, 1, 1, 1),
        ((1, 3, 32, 32), (16, 3, 7, 7), "last", HALF, 2, 3, 1, 1),
        ((1, 32, 100), (32, 32, 7), "contiguous", HALF, 1, 15, 5, 1),
        ((1, 8, 8, 8, 8), (8, 8, 3, 3, 3), "contiguous", HALF, 2, 1, 1, 1),
        ((2, 8, 14, 14), (16, 8, 1, 1), "sliced", FLOAT, 2, 0, 1, 1),
        ((1, 64, 14, 14), (32, 64, 1, 1), "last", FLOAT, 2, 0, 1, 1),
    ],
)
def test_ordinary_layers_are_not_widened(processor, has_amx, case):
    processor(has_amx)
    keep_only("torch")
    assert_right(step(mp, case), case)
