"""What `optimize` returns, used wherever the model was: in a library's code, and from a file."""

import copy
import dataclasses
from collections import OrderedDict

import pytest
import torch
from support import Net, assert_near, command, conv_block, randomised, reloaded, run_python, traces
from torch import nn

import megapick as mp
from megapick.graph.execution import program
from megapick.optimization.watching import WeightWatch
from megapick.runtime.devices.cpu import Cpu


@pytest.fixture
def programs_run(monkeypatch):
    calls, run = [], program.Program.__call__
    monkeypatch.setattr(program.Program, "__call__", lambda *a: calls.append(a[0]) or run(*a))
    return calls


class Classifier(nn.Module):
    num_classes = 4

    def __init__(self):
        super().__init__()
        self.model = nn.Linear(8, 4)

    def forward(self, x, longest=None, **options):
        if options.get("keeps"):
            self.kept = x
        return self.model(x[:longest] if longest and len(x) > longest else x)

    def labels(self, x):
        return self(x).argmax(1)


def test_attributes_and_methods_are_the_models():
    model, x = Classifier().eval(), torch.randn(3, 8)
    optimized = mp.optimize(model, x)
    assert optimized.num_classes == 4
    assert torch.equal(optimized.labels(x), model.labels(x))
    with pytest.raises(AttributeError, match="colour"):
        _ = optimized.colour


@pytest.mark.parametrize("prefix", ["", "model."], ids=["now", "release 0.2.0"])
@pytest.mark.parametrize("make", [Classifier, lambda: nn.Sequential(nn.Linear(8, 4))])
def test_a_state_dict_has_the_models_keys_and_the_old_ones_load(make, prefix):
    x, other = torch.randn(3, 8), make().eval()
    outer = nn.Sequential(mp.optimize(make().eval(), x))
    assert list(outer[0].state_dict()) == list(other.state_dict())
    outer.load_state_dict(other.state_dict(prefix=f"0.{prefix}"))
    assert_near(outer(x), other(x))


def test_arguments_that_change_nothing_do_not_miss_the_program(programs_run):
    model, x = Classifier().eval(), torch.randn(3, 8)
    optimized = mp.optimize(model, x)
    for options in {"return_dict": True}, {"longest": None}, {"longest": 4}:
        programs_run.clear()
        assert_near(optimized(x=x, **options), model(x))
        assert programs_run


def test_arguments_that_change_something_are_obeyed():
    model, x = Classifier().eval(), torch.randn(6, 8)
    optimized = mp.optimize(model, x[:3])
    optimized(x[:3], longest=4)
    assert_near(optimized(x, longest=4), model(x[:4]))
    optimized(x, keeps=True)
    assert optimized.kept is x


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self._temperature = nn.Linear(8, 4), 1.0

    def forward(self, x, temperature=None, limit=None):
        self._temperature = temperature or self._temperature
        sign = -1 if limit and max(x.tolist()[0]) > limit else 1
        return sign * self.layer(x) / self._temperature


def test_what_a_call_leaves_in_the_model_reaches_the_program():
    model, x = Tempered().eval(), torch.randn(3, 8)
    optimized = mp.optimize(model, x)
    for temperature in (2.0, 3.0, 4.0):
        assert_near(optimized(x, temperature), model(x, temperature))
        assert_near(optimized(x), model(x))
    with pytest.warns(UserWarning, match="too many traces.*temperature"):  # noqa: PT031
        for temperature in map(float, range(5, 10)):
            assert_near(optimized(x, temperature), model(x, temperature))
    assert_near(optimized(x), model(x))


@pytest.mark.filterwarnings("ignore:.*piece by piece")
def test_an_argument_that_matters_for_some_values_only():
    model, x = Tempered().eval(), torch.rand(3, 8)
    optimized = mp.optimize(model, x)
    for scale in (1, 100):
        assert_near(optimized(scale * x, limit=2), model(scale * x, limit=2))


@dataclasses.dataclass(slots=True)
class InSlots:
    scale: float = 1.0


class Scaling:
    scale = 1.0

    def __call__(self, *arguments):
        return arguments[-1] * self.scale


def rename(table):
    table["other"] = table.pop("scale")


@pytest.mark.parametrize(
    "change",
    [
        lambda fast: setattr(fast.slots, "scale", 3.0),
        lambda fast: setattr(fast.callable, "scale", 3.0),
        lambda fast: setattr(*fast.f._forward_hooks.values(), "scale", 3.0),
        lambda fast: setattr(fast, "_scale", 3.0),
        lambda fast: rename(fast.table),
    ],
)
def test_a_change_is_seen_wherever_it_hides(change):
    def forward(m, x):
        return m.callable(m.f(x)) * m.slots.scale * m._scale * m.table.get("scale", 3.0)

    held = {"slots": InSlots(), "callable": Scaling(), "table": {"scale": 1.0}, "_scale": 1.0}
    model, x = Net(forward, f=nn.Linear(8, 4), **held).eval(), torch.randn(3, 8)
    model.f.register_forward_hook(Scaling())
    optimized = mp.optimize(model, x)
    change(optimized)
    assert_near(optimized(x), 3 * model(x))


class Singleton:
    scale = 1.0

    def __deepcopy__(self, memo):
        return self


@pytest.mark.parametrize(
    "reach",
    [
        lambda fast: fast.model.f.weight,
        lambda fast: fast.f.weight,
        lambda fast: next(fast.parameters()),
        lambda fast: fast.state_dict()["f.weight"],
        lambda fast: next(fast.children()).weight,
        lambda fast: next(nn.Sequential(fast).parameters()),
        lambda fast: copy.copy(fast).model.f.weight,
    ],
)
def test_the_model_is_checked_from_when_anything_has_reached_it(reach, monkeypatch):
    model, x = nn.Sequential(OrderedDict(f=nn.Linear(8, 4, bias=False))).eval(), torch.randn(3, 8)
    first = mp.optimize(model, x)
    for fast in reloaded(first), first:
        fast(x)
        with monkeypatch.context() as patch:
            patch.delattr(WeightWatch, "sees_change")
            assert (fast.training, hasattr(fast, "colour")) == (False, False)
            assert "Linear" in f"{fast} {fast.report}"
            assert_near(fast.eval()(x), model(x))
        reach(fast).mul_(3)
        assert_near(fast(x), 3 * model(x))


def test_what_a_copy_shares_with_the_model_is_checked():
    model = Net(lambda m, x: m.f(x) * m.held.scale, f=nn.Linear(8, 4), held=Singleton()).eval()
    optimized = mp.optimize(model, x := torch.randn(3, 8))
    model.held.scale = 3.0
    assert_near(optimized(x), model(x))


def pick_last(m, x, last):
    return m.f(x)[torch.arange(x.shape[0]), last - m.back]


@pytest.mark.parametrize("back", [0, 8])
def test_a_call_with_indices_beyond_the_example_rebuilds_the_program(back):
    model = Net(pick_last, f=nn.Linear(8, 4), back=back).eval()
    optimized = reloaded(mp.optimize(model, (torch.randn(2, 4, 8), torch.tensor([1, 3]) + back)))
    call = torch.randn(2, 9, 8), torch.tensor([8, 7]) + back
    with pytest.raises(IndexError):
        optimized(call[0], call[1] + 50)
    assert_near(optimized(*call), model(*call))
    assert optimized.report.chosen == "optimized"


def test_an_encoder_inside_generate(programs_run):
    transformers = pytest.importorskip("transformers")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()}
    config = transformers.WhisperConfig(**sizes, d_model=16, max_source_positions=20)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    audio = torch.randn(1, 80, 40)
    expected = model.generate(audio, max_new_tokens=4)
    model.model.encoder = mp.optimize(model.model.encoder, audio)
    programs_run.clear()
    assert torch.equal(model.generate(audio, max_new_tokens=4), expected)
    assert programs_run


def wide_block():
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))


def with_a_branch(m, x):
    y = m.first(x)
    return m.second(y) if y.sum() > 0 else -m.second(y)


@torch.no_grad()
def test_the_parts_of_a_model_that_branches_on_its_data(programs_run):
    model = Net(with_a_branch, first=wide_block(), second=wide_block()).eval()
    with pytest.warns(UserWarning, match="piece by piece: Data-dependent.*test_in_place"):
        optimized = mp.optimize(model, torch.randn(2, 256))
    assert optimized.report.chosen == "optimized"
    for served in optimized, reloaded(optimized):
        for count in range(2, 5):
            x = torch.randn(count, 256)
            served(x)
            programs_run.clear()
            assert_near(served(x), model(x))
            assert len(programs_run) == 2
    optimized.second[2].bias += 1
    model.second[2].bias.data += 1
    assert_near(optimized(x), model(x))


@torch.no_grad()
def test_a_decoder_keeps_its_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    config = transformers.Qwen2Config(
        **sizes, vocab_size=99, num_attention_heads=4, num_key_value_heads=2
    )
    model, tokens = transformers.Qwen2ForCausalLM(config).eval(), torch.randint(99, (1, 7))
    optimized = mp.optimize(model)
    ours, theirs = (
        one(tokens[:, 6:], None, None, one(tokens[:, :6]).past_key_values).logits
        for one in (optimized, model)
    )
    assert_near(ours, theirs)
    assert (optimized.report.calls, traces(optimized)) == (2, 2)


@pytest.fixture
def tuned(monkeypatch):
    model = randomised(nn.Sequential(conv_block(16), conv_block(16), nn.MaxPool2d(2)))
    x = torch.randn(1, 16, 40, 40)
    with mp.execution_strategy("PROFILE"), mp.options(force="c_winograd_f43"):
        monkeypatch.setattr(
            "megapick.graph.planning.search.LEAST_MARGIN", -1
        )  # whatever the timings
        return mp.optimize(model, x), x


def test_one_file_gives_the_same_bits_with_no_store_compiler_or_strategy(tuned, tmp_path):
    optimized, x = tuned
    inputs = [x, torch.randn(2, 16, 31, 50)]
    torch.save((optimized, inputs, list(map(optimized, inputs))), tmp_path / "model.pt")
    code = f"""
import os, torch, warnings
torch.set_num_threads({torch.get_num_threads()})
warnings.simplefilter("error", UserWarning)
fast, inputs, outputs = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
assert all(map(torch.equal, map(fast, inputs), outputs))
print(fast.report.why, fast.report.layers[0].chosen)
"""
    printed = run_python(code, MEGAPICK_CACHE_DIR=str(tmp_path / "empty"), PATH="")
    assert "saved with the model c_winograd_f43" in printed
    assert not (tmp_path / "empty").exists()


def test_elsewhere_a_saved_model_says_once_what_differs(tuned, monkeypatch):
    (optimized, x), expected = tuned, tuned[0](tuned[1])
    lenient, strict = reloaded(optimized), reloaded(optimized)
    monkeypatch.setattr(Cpu, "fingerprint", lambda self: {"processor": "another"})
    with pytest.warns(UserWarning, match="does not serve here.*processor"):
        assert_near(lenient(x), expected)
    assert_near(lenient(x), expected)
    with mp.options(on_miss="error"), pytest.raises(mp.NotTunedError, match="processor"):
        strict(x)


def test_an_exported_store_has_the_plan_and_its_winners(tuned, tmp_path, capsys):
    optimized, x = tuned
    command(capsys, "cache", "export", tmp_path / "plans.json")
    with mp.options(cache_dir=tmp_path / "other", on_miss="error", force="c_winograd_f43"):
        command(capsys, "cache", "import", tmp_path / "plans.json")
        with mp.execution_strategy("PROFILE"):
            again = mp.optimize(optimized, x)
    assert again.report.why == "from the stored plan"
    assert torch.equal(again(x), optimized(x))


@pytest.mark.parametrize("columns", [70, 200])
def test_the_report_groups_blocks_fits_and_ends_with_what_is_torchs(columns, monkeypatch, clock):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr("megapick.graph.planning.search.LEAST_MARGIN", -1)
    blocks = nn.Sequential(*(conv_block() for _ in range(5)))
    name = "a_very_long_name_for_the_blocks_of_this_model"
    model = Net(lambda m, x: getattr(m, name)(x).cumsum(1), **{name: blocks}).eval()
    lines = str(mp.optimize(model, torch.randn(1, 8, 6, 6)).report).splitlines()
    assert sum(".*.0 (5x)" in line for line in lines) == 1
    assert max(map(len, lines)) <= columns
    assert lines[-1].startswith("still torch's: 5 layers, ")
    assert "cumsum" in lines[-1]
