"""`enable(optimize=True)` and `megapick run --optimize`."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from support import ROOT, assert_near, conv_block
from torch import nn

import megapick as mp
from megapick.core.state import counters
from megapick.optimization import automatic


@pytest.fixture
def switches(monkeypatch):
    """A model switches at its second call, and stays. Gives the number of switches."""
    monkeypatch.setattr(
        automatic.Usage, "is_worth_optimizing", property(lambda usage: usage.calls > 0)
    )
    monkeypatch.setattr(automatic.Usage, "note_optimized_call", lambda *_: True)
    monkeypatch.setattr(counters, "models_optimized", 0)
    mp.enable(optimize=True)
    yield lambda: counters.models_optimized
    mp.disable()


@pytest.fixture
def model():
    return nn.Sequential(conv_block(), conv_block()).eval()


def assert_follows(model, calls=3):
    x = torch.randn(2, 8, 9, 9)
    expected = copy.deepcopy(model).double()(x.double())
    with torch.no_grad():
        for _ in range(calls):
            assert_near(model(x), expected)


def test_the_outermost_module_switches_and_follows_its_weights(switches, model):
    assert_follows(model)
    assert switches() == 1
    assert vars(model)[automatic._ATTRIBUTE].fast.report.chosen == "optimized"
    model[0][0].weight.data.mul_(3)
    assert_follows(model)
    model[1] = conv_block().eval()
    assert_follows(model)


def test_it_trains_on_after_a_switch(switches, model):
    assert_follows(model)
    optimiser, before = torch.optim.SGD(model.parameters(), 0.1), model[0][0].weight.clone()
    model.train()(torch.randn(2, 8, 9, 9)).square().mean().backward()
    optimiser.step()
    assert not torch.equal(before, model[0][0].weight)
    assert_follows(model.eval())


def test_a_call_with_a_gradient_or_in_training_never_switches(switches, model):
    x = torch.randn(2, 8, 9, 9)
    for _ in range(3):
        model.eval()(x)
        torch.no_grad()(model.train())(x)
    assert switches() == 0


def test_a_short_job_never_switches(model):
    mp.enable(optimize=True)
    try:
        assert_follows(model)
    finally:
        mp.disable()
    assert vars(model)[automatic._ATTRIBUTE].fast is None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_its_own_weights(switches, model, clone):
    assert_follows(model)
    twin = clone(model)
    nn.init.normal_(twin[0][0].weight)
    assert_follows(twin)
    assert_follows(model)


@pytest.mark.parametrize("owner", ["", "0.0"])
def test_a_later_hook_is_called_with_its_module(switches, model, owner):
    assert_follows(model)
    seen, module = [], model.get_submodule(owner)
    module.register_forward_hook(lambda given, *_: seen.append(given))
    with torch.no_grad():
        for _ in range(3):
            model(torch.randn(2, 8, 9, 9))
    assert seen == [module] * 3


def test_a_reproducible_model_switches_at_its_first_call(switches, model):
    mp.set_execution_strategy("REPRODUCIBLE")
    assert_follows(model, calls=1)
    assert switches() == 1


def test_a_model_that_does_not_gain_goes_back(switches, model, monkeypatch):
    monkeypatch.setattr(automatic.Usage, "note_optimized_call", lambda *_: False)
    with pytest.warns(mp.MegapickWarning, match="goes back"):
        assert_follows(model, calls=5)
    assert switches() == 1
    assert vars(model)[automatic._ATTRIBUTE].fast is None


@pytest.mark.parametrize(
    ("times", "stays"),
    [
        pytest.param([0.08] * 1000 + [0.15] * 200 + [0.08] * 100, True, id="a busy spell"),
        pytest.param([0.08] * 1000 + [60] + [0.08] * 100, True, id="a late trace"),
        pytest.param([20, 0.08, 20, 0.08] * 3 + [0.08] * 100, True, id="the first traces"),
        pytest.param([0.11] * 1000, False, id="a steady loss"),
        pytest.param([5] * 20, False, id="a trace for each call"),
    ],
)
def test_only_a_lasting_loss_sends_a_model_back(model, times, stays):
    usage = automatic.Usage(model)
    usage.note_plain_call(100, 0.1, 0.0)
    assert all(usage.note_optimized_call(seconds, 0.1) for seconds in times) == stays


@pytest.mark.filterwarnings("error:.*hashes the weights")
def test_generate_gives_the_same_tokens_and_hashes_once(switches):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=1, n_head=2)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.arange(5)[None]
    tokens = [model.generate(prompt, max_new_tokens=6).tolist() for _ in range(2)]
    assert switches() == 1
    mp.disable()
    assert tokens == [model.generate(prompt, max_new_tokens=6).tolist()] * 2


def test_disable_restores_torchs_own_call():
    original = nn.Module.__call__
    mp.enable(optimize=True)
    assert nn.Module.__call__ is not original
    mp.disable()
    assert nn.Module.__call__ is original


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"optimize": True, "precision": "i4"}])
def test_a_bad_precision_is_refused(options):
    original = nn.Module.__call__
    with pytest.raises(mp.SettingError, match="precision"):
        mp.enable(**options)
    assert nn.Module.__call__ is original


def test_the_command_says_what_it_optimized(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import torch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()).eval()\n"
        "torch.no_grad()(model)(torch.ones(2, 8))\n"
    )
    options = ["--optimize", "--strategy", "REPRODUCIBLE"]
    command = [sys.executable, "-m", "megapick", "run", *options, script]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "by optimizing 1 model" in done.stderr


@torch.no_grad()
def test_lazy_layers_odd_keywords_and_a_mapping_that_holds_itself(switches):
    lazy = nn.Sequential(nn.LazyLinear(3), nn.ReLU()).eval()
    assert lazy(torch.ones(2, 5)).shape == (2, 3)

    class Odd(nn.Sequential):
        def forward(self, module, features):
            return super().forward(module)

    features = {}
    features["self"] = features
    assert Odd(nn.Linear(5, 3)).eval()(module=torch.ones(2, 5), features=features).shape == (2, 3)


def test_a_saved_model_needs_no_more_safe_globals(switches, model, tmp_path):
    assert_follows(model)
    torch.save(model, tmp_path / "model.pt")
    with torch.serialization.safe_globals([type(part) for part in model.modules()]):
        assert_follows(torch.load(tmp_path / "model.pt"))


def test_a_far_size_says_nothing_of_a_calls_time(model):
    usage = automatic.Usage(model)
    usage.note_plain_call(100, 1.0, 0.0)
    assert (usage.expected(50).seconds, usage.expected(5)) == (0.5, None)


def test_one_threads_time_says_nothing_of_calls_that_wait_for_one_another(model, monkeypatch):
    usage = automatic.Usage(model)
    usage.note_plain_call(100, 1.0, 0.0)
    monkeypatch.setattr(counters, "models_running", 4)
    assert usage.expected(100) is None
    usage.note_plain_call(100, 4.0, 0.0)
    assert usage.expected(100).seconds == 4


def test_a_small_calls_saving_is_not_multiplied_for_a_larger_one(model):
    usage = automatic.Usage(model)
    usage.note_plain_call(4 * 1024, 1.0, 3.0)
    assert usage.expected(12 * 1024) is None


def test_the_operators_saving_is_carried_on_at_its_latest_rate():
    usage = automatic.Usage(nn.Sequential(nn.Linear(4, 4)))
    for saved in [0.0] * 50 + [3.0] * 15:  # nothing was tuned at first
        usage.note_plain_call(100, 1.0, saved)
    assert usage.expected(100) == pytest.approx((1.0, 3.0))
