"""On a GPU too a first call gets a brief search, and only the user's word a full one."""

import pytest
import torch
from support import channels_last, counting, is_vendors, listed
from torch import nn

import megapick as mp
from megapick import offline
from megapick.algorithms.cuda.triton_gemm import TritonGemm
from megapick.algorithms.portable.other_layout import OtherLayout
from megapick.runtime import prepared, registry
from megapick.tuning import brief

pytestmark = pytest.mark.cudnn

STRATEGIES = ["PROFILE", "PROFILE_REPRODUCIBLE"]
OVERHEAD = 2e-3  # of one measurement, for its loop and its synchronisations


@pytest.fixture(autouse=True)
def scripted_clock(gpu):
    mp.set_execution_strategy("PROFILE")
    gpu.time, measure = 0.0, gpu.measure

    def charging(call):
        result, sample = measure(call)
        gpu.time += sample.loop + OVERHEAD
        return result, sample

    gpu.measure, gpu.now = charging, lambda: gpu.time


def first_call(function, *operands):
    return mp.explain_model(function, *operands).reports[-1]


def verified(report):
    return [trial for trial in report.trials if trial.is_verified]


def engines(gpu, operands):
    """cuDNN's listed configurations, each with the identity that its launches have."""
    problem, trials = listed(mp.conv2d, *operands)
    for trial in trials:
        prepared.build(problem, trial.plan)(*operands)
    return list(zip(trials, (launch[0] for launch in gpu.launches[-len(trials) :]), strict=True))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_few_engines_are_tried_and_the_next_process_times_nothing(strategy, gpu, layer):
    mp.set_execution_strategy(strategy)
    report = first_call(mp.conv2d, *layer)
    assert is_vendors(report)
    assert len(verified(report)) < 15 < len(report.trials) / 3
    assert {t.reason for t in report.trials if t.status == "untried"} == {brief.LEFT_OUT}
    mp.clear_algorithm_cache()
    gpu.timed = 0
    assert (first_call(mp.conv2d, *layer).chosen, gpu.timed) == (report.chosen, 0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_training_step_spends_a_fraction_of_a_second_on_each_problem(strategy, gpu):
    mp.set_execution_strategy(strategy)
    layers = nn.Conv2d(16, 32, 1), nn.Conv2d(32, 32, 3, bias=False), nn.Conv2d(32, 16, 3, 2)
    model = mp.convert(nn.Sequential(*layers).half().to(memory_format=torch.channels_last))
    with counting() as change:
        model(channels_last(2, 16, 9, 9)).sum().backward()
    assert change.profiled == 8
    assert gpu.time / change.profiled < 0.25


ASKING = {
    "explain": lambda operands: mp.explain(mp.conv2d, *operands),
    "effort": lambda operands: mp.options(effort="full")(mp.conv2d)(*operands),
    "tune": lambda operands: offline.tune(listed(mp.conv2d, *operands)[0]),
}


@pytest.mark.parametrize("way", ASKING)
def test_a_full_search_completes_it(way, gpu, layer):
    operands = (*layer[:2], None)
    last, identity = engines(gpu, operands)[-1]
    gpu.cost = lambda engine: 1e-4 if engine == identity else 5e-4
    assert first_call(mp.conv2d, *operands).chosen != last.name
    ASKING[way](operands)
    mp.clear_algorithm_cache()
    assert first_call(mp.conv2d, *operands).chosen == last.name


def test_a_full_search_tunes_inside_a_rewrite_that_the_brief_one_timed(gpu, layer):
    registry.add(OtherLayout())
    x, w = (tensor.contiguous() for tensor in layer[:2])
    last = []
    gpu.sabotage = lambda identity, output, *_: last.append(output.stride(1) == 1)
    gpu.cost = lambda identity: 1e-4 if last[-1] else 9e-4
    assert first_call(mp.conv2d, x, w).chosen.startswith("cudnn:")
    assert mp.explain(mp.conv2d, x, w).chosen.startswith("other_layout>cudnn:")


def test_the_search_goes_on_past_a_modest_lead_to_the_workaround_for_a_slow_path(gpu, layer):
    operands = (*layer[:2], None)
    listing = engines(gpu, operands)
    turns = brief.turns([trial for trial, _ in listing])
    cure, identity = [one for one, turn in zip(listing, turns, strict=True) if not turn][-1]
    assert [trial for trial, _ in listing].index(cure) > 15
    gpu.torch_seconds, gpu.cost = 0.06, lambda engine: 2e-4 if engine == identity else 0.03
    assert first_call(mp.conv2d, *operands).chosen == cure.name


def test_under_reproducible_a_rewrite_avoids_a_gradients_slow_path(gpu, layer):
    registry.add(OtherLayout())
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    output = mp.conv2d(layer[0].requires_grad_(), layer[1])
    last = []
    gpu.sabotage = lambda identity, output, *_: last.append(output.stride(1) == 1)
    gpu.torch_seconds, gpu.cost = 0.07, lambda identity: 0.07 if last[-1] else 2e-3
    assert first_call(output.sum().backward).chosen.startswith("other_layout>cudnn:")


def test_nothing_is_compiled(gpu, gemm):
    pytest.importorskip("triton")
    registry.add(TritonGemm())
    gpu.torch_seconds, gpu.cost = 0.05, lambda identity: 0.05
    compiled = [t for t in first_call(mp.linear, *gemm).trials if t.attributes.compiled]
    assert {trial.reason for trial in compiled} == {brief.LEFT_OUT}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_longer_search_of_an_earlier_release_goes_on_answering(strategy, gpu, gemm):
    mp.set_execution_strategy(strategy)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(brief, "is_wanted", lambda *_: False)
        chosen = first_call(mp.linear, *gemm).chosen
    mp.clear_algorithm_cache()
    gpu.timed = 0
    assert (first_call(mp.linear, *gemm).chosen, gpu.timed) == (chosen, 0)
