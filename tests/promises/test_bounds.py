"""A hopeless candidate costs little time, and a burst leaves little memory."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from cases import convolutions, products
from hypothesis import given
from support import Net, assert_near, randomised, trials
from torch import nn

import megapick as mp
from megapick.core import operators
from megapick.core.operators import sizes
from megapick.dispatch import call_cache
from megapick.graph.execution import memory
from megapick.tuning import pilot
from megapick.tuning.known_answer import KnownAnswer


def in_proportion(clock, name, seconds, whole):
    """A candidate whose time goes with the size of its input. Returns the sizes that it met."""
    met = []

    def run(x, *rest):
        met.append(x.numel())
        clock.charge(seconds * x.numel() / whole.numel())
        return F.conv2d(x, *rest)

    mp.register("conv2d", name=name, reproducible=True, version="1")(run)
    return met


@pytest.mark.parametrize("shape", [(64, 16, 12, 12), (1, 16, 200, 200)], ids=["batch", "image"])
def test_a_hopeless_candidate_never_meets_the_whole(shape, clock):
    x, w = torch.randn(shape), torch.randn(16, 16, 3, 3)
    clock.torch_seconds = 0.15
    met = in_proportion(clock, "hopeless", 40, x)
    in_proportion(clock, "quick", 0.1, x)
    report = mp.explain(mp.conv2d, x, w)
    assert report.chosen == "quick"
    assert trials(report)["hopeless"].reason == pilot.HOPELESS
    assert sum(met) * 40 / x.numel() < 2


def test_a_candidate_that_spoils_the_operands_on_a_piece_takes_the_blame(clock):
    clock.torch_seconds = 0.15
    clock.candidate("bad", 1, lambda x, w, *rest: F.conv2d(x, w.mul_(2), *rest))
    clock.candidate("good", 1e-3)
    report = mp.explain(mp.conv2d, torch.randn(64, 16, 12, 12), torch.randn(16, 16, 3, 3))
    assert (report.chosen, trials(report)["bad"].status) == ("good", "wrong")


def test_a_slow_first_call_is_no_verdict(clock):
    clock.torch_seconds = 0.15
    clock.candidate("compiles", lambda call: 3 if call == 1 else 1e-3)
    assert mp.explain(mp.conv2d, torch.randn(64, 16, 12, 12), torch.randn(16, 16, 3, 3)).chosen == (
        "compiles"
    )


def test_a_candidate_need_not_take_other_sizes(clock):
    clock.torch_seconds = 0.15
    clock.candidate("fixed", 1e-3, lambda x, *rest: F.conv2d(x.view(64, 16, 12, 12), *rest))
    x, w = torch.randn(64, 16, 12, 12), torch.randn(16, 16, 3, 3)
    assert mp.explain(mp.conv2d, x, w).chosen == "fixed"


def test_a_hopeless_candidate_gets_its_turn_when_the_leader_is_denied(clock):
    x, w = torch.randn(64, 16, 12, 12), torch.randn(16, 16, 3, 3)
    clock.torch_seconds = 0.15
    in_proportion(clock, "hopeless", 40, x)
    assert mp.explain(mp.conv2d, x, w).chosen == "torch"
    mp.configure(deny="torch")
    assert mp.explain(mp.conv2d, x, w).chosen == "hopeless"


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(convolutions([torch.float64]) | products([torch.float64]))
def test_every_piece_is_a_problem_that_torch_can_run(case):
    with call_cache.listening() as heard, mp.execution_strategy("PROFILE"):
        mp.configure(on_miss="heuristic")
        tensors = [t if t is None else t.requires_grad_() for t in case.tensors()]
        case.ours(*tensors, **case.options).sum().backward()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_FEWEST_ROWS", "_LEAST_SIDE", "_FEWEST_WINDOWS", "_FEWEST_PRODUCTS"):
            patch.setattr(pilot, name, 1)
        patch.setattr(pilot, "_GROWTH", 1.5)
        for problem in (call.choice.problem for call in heard if call.choice):
            whole = KnownAnswer(problem).operands
            for piece in pilot.pieces(problem, leading_seconds=100):
                assert sizes.work(piece) < sizes.work(problem)
                output = operators.torch_runner(piece)(*pilot._sliced_operands(piece, whole))
                assert output.shape == piece.output.shape


@pytest.fixture
def arenas(monkeypatch):
    """Those that are alive."""
    alive, init = weakref.WeakSet(), memory.Arena.__init__
    monkeypatch.setattr(memory.Arena, "__init__", lambda self, n: init(self, n) or alive.add(self))
    return alive


def convolutions_only():
    return nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Conv2d(32, 16, 3)).eval()


@pytest.mark.parametrize("is_same_model", [True, False])
def test_the_memory_of_a_large_request_goes_after_small_ones(is_same_model, arenas, in_c):
    small, large = torch.randn(1, 16, 12, 12), torch.randn(2, 16, 200, 200)
    model = mp.optimize(convolutions_only(), small)
    other = model if is_same_model else mp.optimize(convolutions_only(), small)
    model(large), model(large)
    assert max(arena.nbytes for arena in arenas) > large.nbytes
    for _ in range(120):
        other(small)
    assert sum(arena.nbytes for arena in arenas) < large.nbytes / 4


def test_an_arena_stays_while_large_requests_keep_coming(arenas, in_c):
    small, large = torch.randn(1, 16, 12, 12), torch.randn(1, 16, 100, 100)
    model = mp.optimize(convolutions_only(), small)
    model(large), model(large)
    kept = weakref.ref(max(arenas, key=lambda arena: arena.nbytes))
    for call in range(300):
        model(small if call % 50 else large)
    assert list(arenas) == [kept()]


def test_the_arenas_of_a_burst_go_and_the_last_goes_with_the_model(arenas, in_c):
    meeting = [threading.Barrier(1)]

    @torch.library.custom_op("megapick_tests::meet", mutates_args=())
    def meet(x: torch.Tensor) -> torch.Tensor:
        meeting[0].wait(30)
        return x.clone()

    meet.register_fake(torch.empty_like)
    x, plain = torch.randn(1, 16, 12, 12), convolutions_only()
    model = mp.optimize(Net(lambda net, x: meet(net.layers(x)), layers=plain).eval(), x)
    meeting[0] = threading.Barrier(6)
    threads = [threading.Thread(target=model, args=(x,)) for _ in range(6)]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    assert len(arenas) == 6
    meeting[0] = threading.Barrier(1)
    for _ in range(120):
        assert_near(model(x), plain(x))
    assert len(arenas) == 1
    del model, threads
    gc.collect()
    assert not arenas


@pytest.mark.parametrize("make", [lambda: nn.Conv2d(64, 64, 3), lambda: nn.Linear(256, 64)])
def test_a_layer_that_scales_its_sums_has_pieces_too(make):
    is_conv = isinstance(layer := make(), nn.Conv2d)
    model = nn.Sequential(layer, (nn.BatchNorm2d if is_conv else nn.BatchNorm1d)(64))
    x = torch.randn((16, 64, 12, 12) if is_conv else (512, 256)).bfloat16()
    problem = mp.optimize(randomised(model).bfloat16(), x).report.layers[0].report.problem
    pieces = pilot.pieces(problem, leading_seconds=1)
    assert pieces
    assert all(piece.scaling.shape == (2, piece.output.shape[1]) for piece in pieces)
