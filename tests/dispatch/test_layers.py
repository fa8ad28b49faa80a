import copy

import pytest
import torch
from support import assert_near, counting, run_python
from torch import nn

import megapick as mp


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [1, "same", "valid"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_conv_layer_is_torchs(rank, padding, padding_mode):
    mp.configure(force="im2col")
    options = {"padding": padding, "padding_mode": padding_mode, "groups": 2}
    ours, torchs = (getattr(home, f"Conv{rank}d")(4, 6, 4, **options) for home in (mp, nn))
    ours.load_state_dict(torchs.state_dict())
    for x in torch.randn(2, 4, *[6] * rank), torch.randn(4, *[6] * rank):
        assert mp.explain(ours, x).chosen == "im2col"
        assert_near(ours(x), torchs(x))
    assert repr(ours) == repr(torchs)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_transposed_layer_takes_an_output_size(rank):
    torchs = getattr(nn, f"ConvTranspose{rank}d")(4, 6, 3, stride=2, padding=1)
    ours, x = mp.convert(copy.deepcopy(torchs)), torch.randn(2, 4, *[5] * rank)
    assert mp.explain(ours, x).problem.label == f"conv_transpose{rank}d"
    assert_near(ours(x, output_size=[10] * rank), torchs(x, output_size=[10] * rank))


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def test_convert_changes_nothing_but_the_classes():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)), Doubled(4, 4)).eval()
    model[1][0].weight = model[0].weight
    model[0].register_forward_hook(lambda module, inputs, output: output + 1)
    x = torch.randn(3, 4)
    expected, parameters, keys = model(x), list(model.parameters()), list(model.state_dict())
    assert mp.convert(mp.convert(model)) is model
    assert [type(m) for m in (model[0], model[1][0], model[2])] == [mp.Linear, mp.Linear, Doubled]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model[1][0].weight is model[0].weight
    assert (list(model.state_dict()), model[0].training) == (keys, False)
    assert torch.equal(model(x), expected)


def test_convert_reaches_parametrised_and_lazy_layers():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3))
    x = torch.randn(1, 4, 8, 8)
    expected = normed(x)
    model = mp.convert(nn.Sequential(normed, nn.LazyConv2d(2, 1)))
    model(x)
    assert len(mp.explain_model(model, x).reports) == 2
    nn.utils.parametrize.remove_parametrizations(normed, "weight")
    assert type(normed) is type(model[1]) is mp.Conv2d
    assert_near(normed(x), expected)


def test_convert_names_a_wrong_argument():
    with pytest.raises(TypeError, match="OrderedDict"):
        mp.convert(nn.Linear(2, 2).state_dict())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_converted_model_can_be_scripted_and_traced():
    mp.configure(force="im2col")
    model = mp.convert(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))).eval()
    x, other = torch.randn(1, 3, 4, 4), torch.randn(5, 3, 4, 4)
    expected = model(other)
    assert_near(torch.jit.trace(model, x)(other), expected)
    assert_near(torch.jit.script(model)(other), expected)
    assert type(model[0]) is mp.Conv2d
    transposed = mp.ConvTranspose2d(3, 2, 3, stride=2)
    assert_near(torch.jit.script(transposed)(x), transposed(x))


def test_explain_model_counts_each_problem():
    model = mp.convert(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)))
    x = torch.randn(3, 4)
    with torch.no_grad():
        report = mp.explain_model(model, x)
    assert report.calls == (2, 1)
    assert "linear 3x4 2x4 +bias" in str(report)
    with pytest.raises(ValueError, match="explain_model"):
        mp.explain(model, x)


def test_registered_products_serve_matmul_and_linear():
    @mp.register("matmul", name="mine", supports=lambda problem: problem.input.shape[0] == 3)
    def mine(input, other):
        return torch.einsum("ik,kj->ij", input, other)

    mp.configure(force="mine")
    x, w, b = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    assert mp.explain(mp.matmul, x, w.T).chosen == mp.explain(mp.linear, x, w, b).chosen == "mine"
    assert_near(mp.linear(x, w, b), x @ w.T + b)
    assert mp.explain(mp.matmul, x[:2], w.T).chosen == "torch"


@pytest.mark.parametrize(
    ("operator", "name", "complaint"),
    [("conv4d", "a", "conv2d"), ("conv2d", "torch", "built-in"), ("conv2d", "a>b", "cannot name")],
)
def test_register_refuses_with_the_cause(operator, name, complaint):
    with pytest.raises(ValueError, match=complaint):
        mp.register(operator, name=name)(torch.conv2d)


@pytest.mark.model
def test_pretrained_resnet50_tunes_itself_and_starts_again_without_timing():
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images = torch.randn(1, 3, 224, 224)
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    with torch.no_grad(), counting() as change:
        expected = model(images).logits
        logits = mp.convert(model)(images).logits
    assert change.profiled == 24
    assert_near(logits, expected)
    assert torch.equal(logits.topk(5).indices, expected.topk(5).indices)

    printed = run_python("""
        import transformers
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        torch.manual_seed(1)
        mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
        with torch.no_grad():
            logits = mp.convert(model)(torch.randn(1, 3, 224, 224)).logits
        print(mp.stats().problems_profiled, logits.tolist())
    """)
    torch.manual_seed(1)
    with torch.no_grad():
        assert printed == f"0 {model(torch.randn(1, 3, 224, 224)).logits.tolist()}"
