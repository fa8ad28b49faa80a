"""`optimize(precision=...)`, against the plain model."""

import copy
import json
import math

import pytest
import torch
from support import Net, command, randomised, reloaded
from torch import nn

import megapick as mp
from megapick.algorithms.compiled import gemm, kernel, library, narrow
from megapick.runtime import registry

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def mlp(width=128, depth=3):
    layers = [one for _ in range(depth) for one in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*layers[:-1]).eval()


def convnet():
    def forward(self, x):
        x = self.stem(x).relu()
        return self.head((x + self.block(x)).relu().mean((2, 3)))

    block = nn.Sequential(
        nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 1)
    )
    parts = {"stem": nn.Conv2d(3, 64, 3, 2), "block": block, "head": nn.Linear(64, 10)}
    return randomised(Net(forward, **parts))


def encoder():
    return nn.TransformerEncoderLayer(128, 4, 256, batch_first=True).eval()


MODELS = {
    "mlp": (mlp, (16, 128)),
    "convnet": (convnet, (2, 3, 21, 21)),
    "encoder": (encoder, (2, 24, 128)),
}


def calls(*shape, count=8):
    return [torch.randn(shape) for _ in range(count)]


def rms_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.double().norm())


def largest_error(actual, expected):
    return float((actual - expected).abs().max() / expected.abs().max())


def precisions(fast):
    return {row.name: row.precision for row in fast.report.layers if row.report}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("precision", "limit"), [("bfloat16", 0.01), ("int8", 0.03)])
def test_it_is_narrow_and_near_at_every_size(name, precision, limit):
    if precision == "bfloat16" and not library.has("pairs"):
        pytest.skip("needs AVX-512 BF16")
    make, shape = MODELS[name]
    model = make()
    fast = mp.optimize(model, precision=precision, calibration=calls(*shape))
    assert precision in precisions(fast).values()
    report = fast.report.precision
    assert (report.calibration_calls, report.held_out_calls) == (4, 4)
    assert "too few" not in str(fast.report)
    for batch in 1, 5:
        x = torch.randn(batch, *shape[1:])
        output = fast(x)
        assert output.dtype == torch.float32
        assert 1e-5 < rms_error(output, model(x)) < limit
    assert report.rms_error / 4 < rms_error(output, model(x)) < report.rms_error * 4


@pytest.mark.parametrize("precision", ["int8_weights", "int8"])
def test_a_bfloat16_model_keeps_its_dtype(precision):
    model, x = mlp(256), torch.randn(3, 256)
    fast = mp.optimize(copy.deepcopy(model).bfloat16(), x.bfloat16(), precision=precision)
    assert set(precisions(fast).values()) == {precision}
    for rows in x, torch.randn(40, 256):
        assert fast(rows.bfloat16()).dtype == torch.bfloat16
        assert rms_error(fast(rows.bfloat16()), model(rows)) < 0.04


def test_without_it_nothing_is_narrow():
    mp.set_execution_strategy("PROFILE")
    fast = mp.optimize(mlp(depth=1), torch.randn(16, 128))
    assert fast.report.precision is None
    assert set(precisions(fast).values()) <= {"float32"}


@pytest.mark.parametrize("name", ["mlp", "convnet"])
def test_no_sample_depends_on_another_and_nothing_is_clipped(name):
    make, (_, *shape) = MODELS[name]
    model = make()
    fast = mp.optimize(model, precision="int8", calibration=calls(8, *shape))
    x = torch.randn(4, *shape)
    alone = fast(x)[0]
    x[1] *= 1e6
    x[2].view(-1)[5] = math.nan
    x[3].view(-1)[5] = math.inf
    output = fast(x)
    assert torch.equal(output[0], alone)
    assert rms_error(output[1], model(x)[1]) < 0.03
    assert output[2].isnan().all()
    assert not output[3].isfinite().any()


def test_outliers_are_smoothed():
    model, sizes = mlp(depth=1), torch.ones(128)
    sizes[::50] = 200
    model[0].weight /= sizes
    fast = mp.optimize(model, precision="int8", calibration=[x * sizes for x in calls(16, 128)])
    x = torch.randn(16, 128) * sizes
    assert precisions(fast) == {"0": "int8"}
    assert rms_error(fast(x), model(x)) < 0.06


def test_the_drift_of_rounded_weights_is_taken_back():
    model = nn.Linear(512, 64).eval()
    fast = mp.optimize(
        model, precision="int8_weights", calibration=[x + 3 for x in calls(2, 512, count=32)]
    )
    x = torch.randn(4096, 512) + 3
    errors = fast(x) - model(x)
    assert errors.mean(0).square().mean() < 3 * errors.var(0).mean()


@pytest.mark.parametrize("precision", ["int8_weights", "int8"])
def test_an_input_far_smaller_than_the_calibration_is_as_accurate(precision):
    model = nn.Sequential(nn.Linear(128, 128, False), nn.ReLU(), nn.Linear(128, 128, False)).eval()
    large = [torch.rand(16, 128) * 255 for _ in range(8)]
    fast, x = mp.optimize(model, precision=precision, calibration=large), torch.rand(16, 128)
    assert 1e-5 < rms_error(fast(x), model(x)) < 0.02
    assert not fast(0 * x).any()


def test_a_volume_can_be_narrow():
    model, x = nn.Conv3d(32, 32, 3).eval(), torch.randn(1, 32, 6, 6, 6)
    fast = mp.optimize(model, x, precision="int8")
    assert set(precisions(fast).values()) == {"int8"}
    assert rms_error(fast(x), model(x)) < 0.02


def with_sensitive_branch():
    def forward(self, x):
        return self.a(x) * 0.01 + self.sensitive(x.flip(-1)) + self.b(x.roll(1, -1)) * 0.01

    return Net(forward, **{name: nn.Linear(128, 128) for name in ("a", "sensitive", "b")}).eval()


def test_only_the_sensitive_layer_is_kept_wider():
    model = with_sensitive_branch()
    fast = mp.optimize(model, precision="int8", calibration=calls(64, 128), tolerance=1e-3)
    assert precisions(fast) == {"a": "int8", "sensitive": "float32", "b": "int8"}
    assert "1 widened" in str(fast.report)
    x = torch.randn(64, 128)
    assert largest_error(fast(x), model(x)) < 1e-3


def test_it_says_when_the_tolerance_leaves_nothing_narrow():
    model, x = mlp(), torch.randn(16, 128)
    with pytest.warns(mp.MegapickWarning, match="gains nothing.*tolerance"):
        fast = mp.optimize(model, x, precision="int8", tolerance=1e-5)
    assert largest_error(fast(x), model(x)) < 1e-5


def test_logits_are_not_judged_by_their_offset():
    model = nn.Linear(128, 128).eval()
    model.weight.add_(30 * torch.randn(128))  # which all logits share
    with pytest.warns(mp.MegapickWarning, match="gains nothing"):
        mp.optimize(model, precision="int8", calibration=calls(16, 128))


def test_an_offset_does_not_hide_which_layer_does_the_harm():
    model = Net(lambda m, x: (m.head(x), m.body(x.flip(-1))), head=nn.Linear(128, 128), body=mlp())
    model.head.weight.add_(30 * torch.randn(128))
    model.head.bias.add_(1e5)
    fast = mp.optimize(model.eval(), precision="int8", calibration=calls(64, 128))
    assert fast.report.precision.layers["int8"] == 3
    assert precisions(fast)["head"] != "int8"


def test_a_layer_that_is_not_faster_stays_wide(kernels_take):
    for source in gemm.Gemm(), narrow.Int8Widened(), narrow.Int8FewRows():
        registry.add(source)
    kernels_take(1e-3)
    with pytest.warns(mp.MegapickWarning, match="would be faster"):
        mp.optimize(mlp(depth=1), torch.randn(2, 128), precision="int8_weights")


def test_the_rule_keeps_a_first_convolution_out_of_int8():
    fast = mp.optimize(convnet(), torch.randn(2, 3, 21, 21), precision="int8")
    assert precisions(fast)["stem"] != "int8"


def unlike_the_example():
    """Its large channel reaches no output, and takes all the levels."""
    model, x = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)).eval(), torch.randn(64, 128)
    model[0].weight[:, 7] = 0
    x[:, 7] = 500
    return model, x


def test_a_real_call_that_is_over_the_limit_is_calibrated_on():
    model, x = unlike_the_example()
    fast = mp.optimize(model, torch.randn(64, 128), precision="int8")
    assert "too few" in str(fast.report)
    assert rms_error(fast(x), model(x)) < 0.1
    assert fast.report.precision.calibration_calls == 2
    for other in calls(64, 128, count=5):
        fast(other)
        fast(other)
    assert fast.report.precision.held_out_calls == 4


def test_neither_repeated_nor_large_calls_hide_a_later_error():
    model, x = unlike_the_example()
    fast, large = mp.optimize(model, precision="int8"), 1000 * torch.randn(64, 128)
    for _ in range(30):
        fast(large)
    assert rms_error(fast(x), model(x)) < 0.15


def test_a_stored_choice_is_checked_on_this_processs_first_call():
    mp.set_execution_strategy("PROFILE")
    model, x = unlike_the_example()
    mp.optimize(model, precision="int8")(torch.randn(64, 128))
    assert rms_error(mp.optimize(model, precision="int8")(x), model(x)) < 0.1


def test_under_reproducible_the_first_choice_is_pinned_for_all():
    mp.set_execution_strategy("HEURISTIC_REPRODUCIBLE")
    model, x = unlike_the_example()
    first = mp.optimize(model, torch.randn(64, 128), precision="int8")
    second = mp.optimize(model, x, precision="int8")
    with pytest.warns(mp.MegapickWarning, match="over the limit"):
        assert torch.equal(first(x), second(x))


def test_a_warm_start_times_nothing_and_repeats_the_bits():
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    model, inputs = mlp(depth=2), calls(16, 128)
    first = mp.optimize(model, precision="int8", calibration=inputs)
    mp.clear_algorithm_cache()
    mp.configure(on_miss="error")
    second = mp.optimize(model, precision="int8", calibration=inputs)
    assert precisions(first) == precisions(second)
    assert torch.equal(first(inputs[0]), second(inputs[0]))


def test_narrow_layers_are_recorded_and_tuned_offline(tmp_path, capsys):
    mp.set_execution_strategy("PROFILE")
    model, x, file = encoder(), torch.randn(1, 24, 128), tmp_path / "workload.jsonl"
    with mp.options(record=file):
        mp.optimize(model, precision="int8", calibration=[x])
    assert "int8" in {json.loads(line).get("precision") for line in file.read_text().splitlines()}
    assert command(capsys, "tune", file)[0] == 0
    mp.configure(on_miss="error")
    fast = mp.optimize(model, precision="int8", calibration=[x])
    assert "int8" in precisions(fast).values()


def test_changed_weights_are_quantized_anew():
    model, x = mlp(), torch.randn(16, 128)
    fast = mp.optimize(model, precision="int8", calibration=calls(16, 128), copy=False)
    fast(x)
    model[2].weight.data.normal_(0, 0.1)
    assert 1e-5 < rms_error(fast(x), model(x)) < 0.03


@pytest.mark.parametrize("again", [copy.deepcopy, reloaded])
def test_a_copy_keeps_the_choice(again):
    fast = mp.optimize(mlp(), precision="int8", calibration=[x + 1 for x in calls(16, 128)])
    x, twin = torch.randn(16, 128), again(fast)
    assert torch.equal(twin(x), fast(x))
    assert twin.report.precision == fast.report.precision


@pytest.mark.parametrize("precision", ["bfloat16", "int8_weights", "int8"])
@pytest.mark.filterwarnings("ignore:.*packed again")
def test_a_file_carries_it_and_is_smaller(precision, tmp_path, monkeypatch):
    if precision == "bfloat16" and not library.has("pairs"):
        pytest.skip("needs AVX-512 BF16")
    model, x = nn.Sequential(encoder(), mlp(depth=8)).eval(), torch.randn(2, 24, 128)
    fast = mp.optimize(model, precision=precision, calibration=calls(2, 24, 128))
    mp.save(fast, tmp_path / "narrow")
    mp.save(mp.optimize(model, x), tmp_path / "wide")
    share = (tmp_path / "narrow").stat().st_size / (tmp_path / "wide").stat().st_size
    assert share < (0.6 if precision == "bfloat16" else 0.4)
    assert torch.equal(mp.load(tmp_path / "narrow")(x), fast(x))
    expected = fast(x)
    monkeypatch.setattr(library, "has", lambda feature: False)
    kernel._arguments.cache_clear()
    assert rms_error(mp.load(tmp_path / "narrow")(x), expected) < 0.01
    kernel._arguments.cache_clear()


@pytest.mark.filterwarnings("ignore:.*piece by piece")
def test_the_errors_of_pieces_are_held_to_the_limit_together():
    class Block(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            torch._dynamo.graph_break()
            return x

    model = nn.Sequential(*(Block(128, 128, bias=False) for _ in range(6))).eval()
    fast = mp.optimize(model, precision="int8", calibration=calls(64, 128), tolerance=0.014)
    x = torch.randn(64, 128)
    assert 1e-4 < largest_error(fast(x), model(x)) < 0.017
    assert fast.report.precision.largest_error <= 0.014
    assert fast.report.precision.sensitive


def test_integer_outputs_are_judged_by_the_share_that_differs():
    model = Net(lambda self, x: self.layers(x).argmax(-1), layers=mlp()).eval()
    fast = mp.optimize(model, precision="int8", calibration=calls(512, 128), tolerance=0.015)
    x = torch.randn(4096, 128)
    assert (fast(x) != model(x)).float().mean() < 0.02


def test_the_compile_back_end_takes_it():
    model, x = mlp(), torch.randn(16, 128)
    compiled = torch.compile(model, backend="megapick", options={"precision": "int8"})
    assert 1e-5 < rms_error(compiled(x), model(x)) < 0.03


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"precision": "int4"}, mp.SettingError, "'bfloat16', 'int8_weights', 'int8'"),
        ({"calibration": [torch.ones(128)]}, mp.SettingError, "no precision"),
        ({"precision": "int8", "calibration": []}, mp.SettingError, "no call"),
        ({"precision": "int8", "calibration": ["text"]}, TypeError, r"calibration\[0\]"),
        (
            {"precision": "int8", "calibration": [torch.ones(128), torch.ones(3)]},
            ValueError,
            r"calibration\[1\]",
        ),
    ],
)
def test_bad_requests_name_their_cause(options, error, words):
    with pytest.raises(error, match=words):
        mp.optimize(mlp(), **options)


@pytest.mark.parametrize(
    ("config", "precision"),
    [
        (lambda q: q.Int8WeightOnlyConfig(), "int8_stored"),
        (lambda q: q.Int8DynamicActivationInt8WeightConfig(), "int8_symmetric"),
        (lambda q: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(64)), "int8_stored"),
        (lambda q: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)), "float32"),
        (
            lambda q: q.IntxWeightOnlyConfig(torch.int8, mapping_type=q.MappingType.ASYMMETRIC),
            "float32",
        ),
    ],
)
def test_torchaos_weights_keep_their_values(config, precision, tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    parts = {"a": nn.Linear(128, 70), "b": nn.Linear(128, 70)}
    model = Net(lambda self, x: self.a(x) * 2 * self.b(x), **parts).eval()
    quantization.quantize_(model, config(quantization))
    fast = mp.optimize(model, torch.randn(9, 128), copy=False)
    assert set(precisions(fast).values()) == {precision}
    for x in torch.randn(1, 128), torch.randn(40, 128):
        assert largest_error(fast(x), model(x)) < 1e-5
    mp.save(fast, tmp_path / "file")
    assert largest_error(mp.load(tmp_path / "file")(x), model(x)) < 1e-5
    model.a.weight.qdata.data[0] = 1
    assert largest_error(fast(x), model(x)) < 1e-5
