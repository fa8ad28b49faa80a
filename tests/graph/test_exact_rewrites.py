"""What `optimize` rewrites gives the model's own numbers, up to one rounding."""

import copy
import itertools
import json
import math

import pytest
import torch
from support import Net, assert_near, randomised
from torch import nn

import megapick as mp
from megapick import offline, workload

HALVES = [torch.bfloat16, torch.float16]


def error(actual, exact):
    return float((actual.double() - exact).square().mean().sqrt())


def with_statistics(layer, norm, x):
    """Trained, so the norm takes away a large mean, and with it the digits of a folded weight."""
    model = nn.Sequential(layer, norm, nn.ReLU())
    norm.momentum = 1.0
    with torch.no_grad():
        layer.weight.abs_()
        model(x)
    return model.eval()


LAYERS = {
    "dense": lambda: (nn.Conv2d(32, 40, 3), nn.BatchNorm2d(40), (4, 32, 9, 9)),
    "first": lambda: (nn.Conv2d(3, 32, 3, bias=False), nn.BatchNorm2d(32), (4, 3, 12, 12)),
    "depthwise": lambda: (nn.Conv2d(20, 20, 3, groups=20), nn.BatchNorm2d(20), (4, 20, 9, 12)),
    "transposed": lambda: (nn.ConvTranspose1d(8, 12, 1, groups=2), nn.BatchNorm1d(12), (4, 8, 50)),
    "linear": lambda: (nn.Linear(64, 50), nn.BatchNorm1d(50), (200, 64)),
    "few rows": lambda: (nn.Linear(65, 50), nn.BatchNorm1d(50), (6, 65)),
}


@pytest.mark.parametrize("deny", [(), ("c_*",)], ids=["ours", "torch"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_batch_norm_in_half_precision_costs_no_digits(name, dtype, deny):
    mp.configure(deny=deny)
    layer, norm, shape = LAYERS[name]()
    x = torch.randn(shape) + 2
    model, x = with_statistics(layer, norm, x).to(dtype), x.to(dtype)
    optimized = mp.optimize(model, x)
    assert "+scale +relu" in str(optimized.report.layers[0].report.problem)
    with torch.no_grad():
        for input in (x, x[1:4]):
            exact = copy.deepcopy(model).double()(input.double())
            assert error(optimized(input), exact) <= 1.1 * error(model(input), exact)


@pytest.mark.parametrize(("factor", "is_scaled"), [(0.125, False), (0.3, True)])
def test_only_an_exact_factor_goes_into_a_half_precision_weight(factor, is_scaled):
    model = Net(lambda self, x: self.layer(x) * factor, layer=nn.Linear(32, 32)).eval().bfloat16()
    x = torch.randn(5, 32).bfloat16()
    optimized = mp.optimize(model, x)
    assert bool(optimized.report.layers[0].report.problem.scaling) == is_scaled
    assert_near(optimized(x), model(x))


def test_a_scaled_product_is_merged_with_plain_ones(monkeypatch):
    monkeypatch.setattr(
        "megapick.graph.planning.costs.Costs.of_whole_calls", lambda _, calls: [9, 1]
    )
    mp.set_execution_strategy("PROFILE")
    parts = {"q": nn.Linear(32, 16), "k": nn.Linear(32, 24, bias=False), "v": nn.Linear(32, 8)}
    model = Net(lambda self, x: (self.q(x) * 0.3, self.k(x), self.v(x)), **parts).eval().bfloat16()
    x = torch.randn(5, 32).bfloat16()
    optimized = mp.optimize(model, x)
    assert optimized.report.layers[0].report.problem.scaling.shape == (2, 48)
    for actual, expected in zip(optimized(x), model(x), strict=True):
        assert_near(actual, expected)


def test_a_scaled_layer_is_recorded_and_read_back(tmp_path):
    path, x = tmp_path / "work.jsonl", torch.randn(2, 8, 6, 6).bfloat16()
    mp.configure(record=path)
    model = randomised(nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))).bfloat16()
    problem = mp.optimize(model, x).report.layers[0].report.problem
    with workload.read(path)[0].instantiated(frozen_weights=False) as read:
        assert (read, read.scaling.shape) == (problem, (2, 8))
    line = json.loads(path.read_text().splitlines()[1])
    for wrong in ({"dtype": "float32"}, {"bias": True}):
        with pytest.raises(ValueError, match="half precision, in the place of its bias"):
            workload.parse(line | wrong)


def filled_attention(fill):
    def attend(self, x, keys, values, hidden):
        return (self.q(x) @ keys.mT / 4).masked_fill(hidden, fill).softmax(-1) @ values

    return Net(attend, q=nn.Linear(16, 16)).eval()


@pytest.mark.parametrize("deny", [(), ("c_*",)], ids=["ours", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [1, 9], ids=["one row", "a row for each query"])
@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_a_key_that_masked_fill_hides_cannot_reach_the_output(fill, rows, dtype, deny):
    mp.configure(deny=deny, force=None if deny else "c_*")
    model = filled_attention(fill).to(dtype)

    def inputs(keys):
        operands = [torch.randn(2, 3, count, 16).to(dtype) for count in (9, keys, keys)]
        hidden = torch.rand(2, 1, rows, keys) < 0.3
        hidden[..., 0], hidden[..., -5:] = False, True
        return *operands, hidden

    optimized = mp.optimize(model, inputs(40))
    assert ("c_attention" in [layer.chosen for layer in optimized.report.layers]) != bool(deny)
    for count, garbage in itertools.product((40, 211), (math.nan, math.inf, 3e38)):
        x, keys, values, hidden = inputs(count)
        keys[:, :, -5:] = garbage
        assert_near(optimized(x, keys, values, hidden), model(x, keys, values, hidden))
    hidden[0] = True
    keys[1, 0, 0] = math.nan  # which is seen
    actual, expected = optimized(x, keys, values, hidden), model(x, keys, values, hidden)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_near(actual.nan_to_num(), expected.nan_to_num())


def test_a_filled_attention_is_recorded_and_tuned(tmp_path):
    operands = *(torch.randn(1, 2, 12, 16) for _ in "qkv"), torch.rand(12, 12) < 0.3
    with mp.options(record=tmp_path / "work.jsonl"):
        mp.optimize(filled_attention(-1e9), operands)
    job = next(job for job in workload.read(tmp_path / "work.jsonl") if job.op == "attention")
    with job.instantiated(frozen_weights=False) as problem:
        assert problem.params.mask_replaces
        assert [t.is_verified for t in offline.tune(problem).report.trials] == [True, True]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize(
    "options",
    [{"scale_factor": s} for s in (1.05, 2, 2.1, (0.7, 1.5))] + [{"size": (18, 121)}],
    ids=str,
)
def test_upsampling_picks_eagers_pixels_at_every_size(options, mode, layout):
    model = nn.Sequential(nn.Conv2d(4, 16, 1), nn.Upsample(mode=mode, **options)).eval()
    optimized = mp.optimize(model.to(memory_format=layout), torch.randn(2, 4, 12, 14))
    for size in [(9, 70), (10, 10), (18, 130), (4, 5)]:
        x = torch.randn(2, 4, *size)
        x[0, :, 2, 3] = math.nan
        actual, expected = optimized(x), model(x)
        assert torch.equal(actual.isnan(), expected.isnan())
        assert_near(actual.nan_to_num(), expected.nan_to_num())


def test_a_score_under_the_fill_loses_to_the_hidden_keys_as_in_eager(in_c):
    model, hidden = filled_attention(-1e9), torch.ones(1, 1, 9, 9, dtype=torch.bool).triu(1)
    x, keys, values = torch.randn(3, 2, 3, 9, 16)
    optimized = mp.optimize(model, (x, keys, values, hidden))
    keys[:, :, 0] = -1e12 * model.q(x).detach()[:, :, 0]
    assert_near(*(run(x, keys, values, hidden)[:, :, 0] for run in (optimized, model)))


@pytest.mark.parametrize("deny", [(), ("c_*",)], ids=["ours", "torch"])
@pytest.mark.parametrize("masking", ["filled", "added", "none"])
def test_a_row_with_no_finite_score_is_nan_as_in_eager(masking, deny, tmp_path):
    def attend(self, x, key, hidden):
        scores = self.query(x) @ key.mT
        if masking == "filled":
            scores = scores.masked_fill(hidden, -math.inf)
        elif masking == "added":
            scores = scores + torch.zeros(20, 20).masked_fill(hidden, -math.inf)
        return scores.softmax(-1) @ x

    mp.configure(deny=deny, force=None if deny else "c_*")
    model = Net(attend, query=nn.Linear(16, 16)).eval().requires_grad_(False)
    model.query.weight.abs_(), model.query.bias.abs_()
    x, key = torch.rand(2, 2, 20, 16), torch.rand(2, 2, 20, 16)
    hidden = torch.ones(20, 20, dtype=torch.bool).triu(1)
    fast = mp.optimize(model, (x, key, hidden))
    assert ("c_attention" in str(fast.report)) != bool(deny)
    mp.save(fast, tmp_path / "model")
    key[0, 0, : 20 if masking == "none" else 1, 0] = -math.inf
    hidden[7] = True
    x[1, 1], key[1, 1, 3, 0] = 0, -math.inf  # zeros that are right, beside an infinity
    expected = model(x, key, hidden)
    assert expected[0, 0, 0].isnan().all()
    for run in fast, mp.load(tmp_path / "model"):
        torch.testing.assert_close(run(x, key, hidden), expected, equal_nan=True, atol=1e-4, rtol=0)
