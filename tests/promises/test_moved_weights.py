"""A program reads no memory that a weight has left."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing  # teaches ForkingPickler to move tensors to shared memory
from support import Net, assert_near, randomised, run_python, runner_of
from torch import nn

import megapick as mp
from megapick.graph.execution.schedule import Chain


@pytest.fixture(autouse=True)
def weights_are_read_in_place(monkeypatch):
    monkeypatch.setattr("megapick.algorithms.compiled.few_rows._HUGE_BYTES", 0)


def with_every_kind_of_constant(width):
    """A bias, a norm's weights, a formula's constant, and weights that no kernel packs."""
    model = Net(
        lambda m, x: m.last((m.norm(m.first(x)) * m.gain).tanh()),
        first=nn.Linear(width, width),
        norm=nn.LayerNorm(width),
        gain=nn.Parameter(torch.ones(width)),
        last=nn.Linear(width, width),
    )
    mp.configure(force="c_few_rows")
    return randomised(model).requires_grad_(False)


def overwrite_freed_memory(model):
    return [torch.full_like(weight, 7) for weight in model.parameters() for _ in range(8)]


def send(model):
    for weight in model.parameters():
        pickle.loads(ForkingPickler.dumps(weight))


def free_and_gather(model):
    """As FSDP does."""
    for weight in model.parameters():
        values = weight.clone()
        weight.untyped_storage().resize_(0)
        in_its_place = torch.full_like(values, 7)
        weight.untyped_storage().resize_(values.nbytes)
        weight.data.copy_(values)
        del in_its_place


def average_and_restore(model):
    for weight in model.parameters():
        backup = weight.clone()
        weight.data.add_(1)
        weight.data = backup


WAYS_IN = {
    "optimize": lambda model, x: mp.optimize(model, x, copy=False),
    "compile": lambda model, x: torch.compile(model, backend="megapick"),
}


@pytest.mark.parametrize("move", [send, free_and_gather, average_and_restore])
@pytest.mark.parametrize("way_in", WAYS_IN)
@pytest.mark.parametrize("width", [32, 384])
def test_answers_stay_when_weights_move(move, way_in, width):
    torch.compiler.reset()
    model, x = with_every_kind_of_constant(width), torch.randn(2, width)
    expected, fast = model(x), WAYS_IN[way_in](model, x)
    fast(x)
    move(model)
    _ = overwrite_freed_memory(model)
    for _ in range(3):
        assert_near(fast(x), expected)


def test_sending_a_snapshot_leaves_the_senders_answers():
    run_python("""
        from multiprocessing.reduction import ForkingPickler
        import pickle, torch.multiprocessing
        mp.configure(force="c_few_rows")
        model = torch.nn.Sequential(torch.nn.Linear(1024, 512), torch.nn.LayerNorm(512)).eval()
        fast, inputs = mp.optimize(model, torch.randn(2, 1024)), torch.randn(5, 1024).split([2, 3])
        before = list(map(fast, inputs))
        received = pickle.loads(ForkingPickler.dumps(fast))
        other_work = [torch.full((512,), 7.0) for _ in range(2000)]
        for one in (fast, received):
            assert all(map(torch.equal, map(one, inputs), before))
    """)


def test_small_constants_may_move_while_a_chain_runs(monkeypatch):
    model, x = with_every_kind_of_constant(32), torch.randn(2, 32)
    expected, fast, call = model(x), mp.optimize(model, x, copy=False), Chain.__call__
    calls = []

    def after_a_move(*arguments):
        calls.append([weight.data.fill_(7) for weight in model.parameters()])  # as once reused
        call(*arguments)

    monkeypatch.setattr(Chain, "__call__", after_a_move)
    assert_near(fast(x), expected)
    assert calls


@pytest.mark.filterwarnings("ignore:.*storage has been freed")
def test_a_weight_that_is_freed_behind_the_programs_back_raises():
    model, x = with_every_kind_of_constant(384), torch.randn(2, 384)
    fast = mp.optimize(model, x)
    runner_of(fast).model.first.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage of size 0"):
        fast(x)
