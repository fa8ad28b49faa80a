"""Models that keep state from call to call: in buffers, in their inputs, or in recurrent layers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_near
from torch import nn
from torch.utils._pytree import tree_leaves

import megapick as mp


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def is_all_by_programs(fast):
    return {trace.chosen for trace in fast.report.traces} == {"optimized"}


class Streaming(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.conv, self.how = nn.Conv1d(16, 32, 5), how
        self.register_buffer("past", torch.zeros(1, 16, 4))

    def forward(self, x):
        seen = torch.cat([self.past, x], -1)
        if self.how == "copied":
            self.past.copy_(seen[..., -4:])
        elif self.how == "through views":
            self.past[..., :2] = seen[..., -4:-2]
            self.past[..., 2:] = seen[..., -2:]
        else:
            self.past = seen[..., -4:].clone()
        return self.conv(seen).relu()


@pytest.mark.parametrize("is_copied", [True, False])
@pytest.mark.parametrize("how", ["copied", "through views", "replaced"])
def test_a_streaming_convolution_keeps_its_state(how, is_copied):
    model = Streaming(how).eval()
    fast = mp.optimize(copy.deepcopy(model), copy=is_copied)
    for length in (8, 8, 8, 8, 3, 20, 8):
        x = torch.randn(1, 16, length)
        assert_near(fast(x), model(x))
    assert is_all_by_programs(fast)
    assert torch.equal(fast.past, model.past)


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x, total):
        total[1:] += self.layer(x)[1:]
        return total[0], x * 2


def test_a_write_to_an_input_is_made_once_and_in_its_own_memory(tmp_path):
    model, x = Accumulating().eval(), torch.randn(3, 16)
    fast, totals = mp.optimize(model), [torch.ones(5, 16)[1:4] for _ in range(2)]
    for _ in range(3):
        (row, _), _ = fast(x, totals[0]), model(x, totals[1])
        assert_near(*totals)
        assert row.data_ptr() == totals[0].data_ptr()
    assert is_all_by_programs(fast)
    with pytest.raises(ValueError, match="writes"):
        mp.save(fast, tmp_path / "model")
    twin = x.clone()
    with pytest.warns(mp.MegapickWarning, match="shares its memory"):
        assert_near(fast(x, x[:])[1], model(twin, twin[:])[1])
    both = [[torch.from_numpy(array) for _ in "xt"] for array in (x.numpy(), twin.numpy())]
    assert_near(fast(*both[0])[1], model(*both[1])[1])


def test_a_large_buffer_is_not_copied_for_a_small_write():
    model, x, total = Accumulating().eval(), torch.randn(3, 16), torch.zeros(9000, 16)
    model.forward = lambda x, total: total[:3].copy_(model.layer(x))
    with pytest.warns(mp.MegapickWarning, match="part of a large buffer"):
        mp.optimize(model)(x, total)
    assert_near(total[:3], model.layer(x))


def test_a_method_of_the_users_sees_its_own_modules_and_writes():
    class Adapting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(16, 16)

        def forward(self, x):
            return self.layer(x)

        def twice(self, x, weight):
            first = self(x)
            weight.data.neg_()
            return first, self(x)

        def kind(self):
            return type(self.layer)

    model, x = Adapting().eval(), torch.randn(3, 16)
    fast = mp.optimize(model)
    for actual, expected in zip(
        *(one.twice(x, one.layer.weight) for one in (fast, model)), strict=True
    ):
        assert_near(actual, expected)
    assert fast.kind() is nn.Linear


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.RNN, {"nonlinearity": "relu", "bias": False}),
        (nn.GRU, {"num_layers": 2, "batch_first": True}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}),
        (nn.LSTM, {"proj_size": 16, "batch_first": True}),
        (nn.RNNCell, {}),
        (nn.GRUCell, {}),
        (nn.LSTMCell, {}),
    ],
)
def test_a_recurrent_step_runs_a_program(kind, options):
    model, is_cell = kind(24, 32, **options).eval(), "Cell" in kind.__name__
    fast, states = mp.optimize(model), [None, None]
    shape = (3, 24) if is_cell else (3, 1, 24) if options.get("batch_first") else (1, 3, 24)
    for x in torch.randn(4, *shape):
        outputs = [one(x, state) for one, state in zip((fast, model), states, strict=True)]
        states = outputs if is_cell else [state for _, state in outputs]
        for actual, expected in zip(*map(tree_leaves, outputs), strict=True):
            assert_near(actual, expected)
    assert is_all_by_programs(fast)


class Decoder(nn.Module):
    """It returns its cache, and has a method that calls it."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 96)

    def forward(self, x, keys, values):
        query, key, value = self.layer(x).unflatten(-1, (6, 16)).transpose(1, 2).chunk(3, 1)
        keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        attended = F.scaled_dot_product_attention(query, keys, values)
        return attended.transpose(1, 2).flatten(2), keys, values

    def run(self, x, edits):
        keys = values = torch.ones(len(x), 2, 2, 16)
        for step in range(300):
            x, keys, values = self(x, keys, values)
            if edits and step == 5:
                self.layer.weight.data.mul_(0.5)
        return x, keys


@pytest.mark.parametrize("edits", [False, True])
def test_a_returned_cache_lies_as_in_eager_and_a_methods_own_writes_are_followed(edits):
    model, x = Decoder().eval(), torch.randn(2, 1, 32)
    fast = mp.optimize(model)
    for actual, expected in zip(fast.run(x, edits), model.run(x, edits), strict=True):
        assert_near(actual, expected)
        assert actual.is_contiguous() == expected.is_contiguous()
    assert is_all_by_programs(fast)


def test_sines_and_cosines_are_right_at_any_magnitude():
    class Waves(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x, angles):
            return self.layer(x), angles.sin(), angles.cos()

    angles = torch.logspace(-30, 38, 4001) * torch.randn(4001).sign()
    fast = mp.optimize(Waves().eval(), (torch.ones(2, 4), angles))
    assert "still torch's: nothing" in str(fast.report)
    angles[:3] = torch.tensor([torch.inf, torch.nan, 0])
    _, *waves = fast(torch.ones(2, 4), angles)
    for actual, expected in zip(waves, (angles.double().sin(), angles.double().cos()), strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=2e-7, atol=1e-12, equal_nan=True)
