"""Changing shapes, `shared_batch_size` and `batch_invariant`."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, conv_block, counting, listed, randomised, trials

import megapick as mp
from megapick import offline
from megapick.algorithms import rules
from megapick.algorithms.compiled.gemm import Gemm
from megapick.algorithms.cpu.half_as_float32 import HalfAsFloat32
from megapick.algorithms.cpu.mkl_gemm import MklPackedGemm
from megapick.algorithms.cpu.onednn_conv import OnednnPackedConv
from megapick.algorithms.cpu.onednn_gemm import OnednnPackedGemm
from megapick.core import state
from megapick.runtime import packing, prepared, registry
from megapick.selection import size_rule
from megapick.store import files
from megapick.tuning import picking

WEIGHT = torch.randn(8, 4, 3, 3, generator=torch.Generator().manual_seed(1))


def at(width, batch=1, make=torch.randn):
    """The report on one call, whose result is checked."""
    x, results = make(batch, 4, 6, width), []
    (report,) = mp.explain_model(lambda: results.append(mp.conv2d(x, WEIGHT))).reports
    assert_near(results[0], F.conv2d(x.double(), WEIGHT.double()))
    return report


def tune_three():
    mp.configure(tuned_sizes=3)
    for width in (10, 11, 100):
        at(width)


def test_later_sizes_reuse_the_nearest(clock):
    clock.candidate("narrow", 1e-4, supports=lambda problem: problem.input.shape[3] < 60)
    clock.candidate("any", 2e-4)
    with counting() as change:
        tune_three()
        time = clock.time
        assert [at(width).chosen for width in (12, 200, 55)] == ["narrow", "any", "any"]
    assert (change.profiled, clock.time) == (3, time)
    assert "reused from conv2d 1x4x6x100" in at(200).why


def test_a_winner_that_does_not_support_the_size_gives_way_to_the_next(clock):
    clock.candidate("odd", 1e-4, supports=lambda problem: problem.input.shape[3] != 12)
    clock.candidate("any", 2e-4)
    tune_three()
    assert at(12).chosen == "any"


@pytest.mark.parametrize("image", [(1, 1), (3, 5), (200, 2), (2, 200)])
def test_times_on_large_images_do_not_choose_for_tiny_ones_of_the_same_work(image, clock):
    def choice_for(batch, height, width):
        x = torch.randn(batch, 4, height + 2, width + 2)
        return mp.explain_model(lambda: mp.conv2d(x, WEIGHT)).reports[0]

    clock.candidate("quick", 1e-4)
    choice_for(1, 20, 20)
    assert "reused" in choice_for(25, 4, 4).why
    with counting() as change:
        assert "reused" not in choice_for(400 // (image[0] * image[1]), *image).why
        assert "reused" in choice_for(800 // (image[0] * image[1]), *image).why
    assert change.profiled == 1


def wrong_in_one_place(x, *arguments):
    output = F.conv2d(x, *arguments)
    output[0, 5, 1, 2] *= 1.5
    return output


def failing(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.mark.parametrize("make", [torch.randn, torch.zeros])
@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
@pytest.mark.parametrize(
    "fault",
    [
        wrong_in_one_place,
        lambda x, *rest: F.conv2d(x, *rest) + x.zero_().sum(),
        failing(MemoryError()),
        failing(ValueError()),
    ],
)
def test_a_reused_algorithm_is_checked_on_data_of_its_own(make, strategy, fault, clock):
    mp.set_execution_strategy(strategy)
    clock.candidate(
        "mine", 1e-4, lambda x, *rest: (fault if x.shape[3] == 13 else F.conv2d)(x, *rest)
    )
    tune_three()
    assert (at(12, make=make).chosen, at(13, make=make).chosen) == ("mine", "torch")
    mp.clear_algorithm_cache()
    assert at(13).chosen == "torch"


def test_a_pin_gives_way_once_it_is_known_to_be_wrong(clock):
    faults = []
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    clock.candidate("mine", 1e-4, lambda *arguments: F.conv2d(*arguments) + len(faults))
    tune_three()
    assert at(12).chosen == "mine"
    faults.append(1)
    mp.clear_algorithm_cache()
    with mp.execution_strategy("PROFILE"):
        assert trials(at(12))["mine"].status == "wrong"
    mp.clear_algorithm_cache()
    assert at(12).chosen == "torch"


def test_reproducible_bits_stay_when_results_arrive_later(clock):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    clock.candidate("quick", 1e-4)
    chosen = []
    for on_miss in ("heuristic", "tune", "heuristic"):
        mp.configure(on_miss=on_miss)
        chosen.append(at(10).chosen)
    assert chosen == ["torch", "quick", "torch"]


def test_a_spent_budget_pins_nothing(clock, store_dir):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.configure(total_time_budget=0)
    with pytest.warns(mp.MegapickWarning, match="total_time_budget"):
        at(10)
    assert not store_dir.exists()


def test_a_shared_batch_size_serves_from_a_read_only_store(clock, monkeypatch):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    clock.candidate("quick", 1e-4)
    at(10, 4)
    mp.configure(shared_batch_size=4, on_miss="error")
    monkeypatch.setattr(files, "replace_file", failing(OSError("read-only")))
    with pytest.warns(mp.MegapickWarning, match="read-only"):
        assert {at(10, batch).chosen for batch in (1, 3)} == {"quick"}
    assert not files.open_store(mp.get_settings().cache_dir).has_unsaved


def test_a_weights_gradient_has_no_batch_to_share(clock):
    mp.configure(shared_batch_size=8)
    report = mp.explain(mp.Linear(24, 40)(torch.ones(5, 24)).sum().backward)
    assert report.why == "tuned in this process"


@pytest.mark.parametrize(
    ("strategy", "last"), [("PROFILE", "wide"), ("PROFILE_REPRODUCIBLE", "any")]
)
def test_a_class_that_runs_long_enough_is_tuned_unless_its_bits_must_stay(strategy, last, clock):
    mp.set_execution_strategy(strategy)
    clock.torch_seconds = 0.5
    clock.candidate("any", 0.1)
    clock.candidate("wide", 0.01, supports=lambda problem: problem.input.shape[3] > 20)
    at(10)
    chosen = [at(width).chosen for _ in range(30) for width in range(40, 45)]
    assert (chosen[:30], chosen[-5:]) == (["any"] * 30, [last] * 5)
    mp.clear_algorithm_cache()
    with counting() as change:
        assert at(46).chosen == last
    assert change.profiled == 0


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
def test_the_store_holds_a_file_for_each_class_of_sizes(strategy, clock, store_dir):
    mp.set_execution_strategy(strategy)
    clock.candidate("quick", 1e-4)
    with counting() as change:
        assert {at(width).chosen for width in range(20, 260)} == {"quick"}
        mp.clear_algorithm_cache()
        assert {at(width).chosen for width in (77, 1000)} == {"quick"}
    assert (change.profiled, len(list(store_dir.rglob("*.json")))) == (1, 7)


@pytest.mark.parametrize("tune", [mp.explain, lambda *call: offline.tune(listed(*call)[0])])
def test_a_size_keeps_the_bits_of_its_class_when_it_is_tuned_later(tune, clock):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    clock.candidate("any", 1e-4)
    clock.candidate("wide", 1e-5, supports=lambda problem: problem.input.shape[3] > 20)
    assert [at(width).chosen for width in (10, 40)] == ["any", "any"]
    mp.clear_algorithm_cache()
    tune(mp.conv2d, torch.ones(1, 4, 6, 40), WEIGHT)
    mp.configure(on_miss="error")
    assert [at(width).chosen for width in (40, 41)] == ["any", "any"]


def test_a_process_that_lacks_the_algorithm_of_a_class_says_so(clock):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    clock.candidate("mine", 1e-4)
    at(10), at(40)
    mp.unregister("conv2d", "mine")
    with pytest.warns(mp.MegapickWarning, match="mine is not available"):
        assert at(41).chosen == "torch"


def test_a_new_algorithm_gets_its_trial_in_a_stored_class(clock):
    at(10), at(40)
    clock.candidate("new", 1e-4)
    assert at(41).chosen == "new"


def test_a_stored_class_outlasts_a_new_algorithm_where_nothing_may_be_tuned(clock):
    clock.candidate("old", 1e-4)
    at(10), at(40)
    clock.candidate("new", 1e-5)
    mp.configure(on_miss="error")
    assert at(41).chosen == "old"


def test_a_call_that_has_paid_for_a_search_does_not_wait_for_another_threads(clock, monkeypatch):
    x = torch.ones(1, 4, 6, 40)
    at(10), mp.conv2d(x, WEIGHT)
    monkeypatch.setattr(size_rule, "_PAYBACK", 0)
    with ThreadPoolExecutor(1) as other, counting() as change, state.tuning_lock:
        other.submit(mp.conv2d, x, WEIGHT).result(timeout=60)
    assert change.profiled == 0
    with counting() as change:
        mp.conv2d(x, WEIGHT)
    assert change.profiled == 1


def test_explain_tunes_a_size_that_has_reused_another(clock):
    clock.candidate("wide", 1e-4, supports=lambda problem: problem.input.shape[3] > 20)
    assert [at(width).chosen for width in (10, 40)] == ["torch", "torch"]
    assert mp.explain(mp.conv2d, torch.ones(1, 4, 6, 40), WEIGHT).chosen == "wide"
    assert at(40).chosen == "wide"


def test_an_image_far_shorter_than_the_filter_is_tuned_on_its_own(clock):
    weight = torch.randn(4, 4, 63)
    reports = [
        mp.explain_model(mp.conv1d, torch.ones(1, 4, length), weight, padding=31).reports[0]
        for length in (400, 40, 20)
    ]
    assert ["reused" in report.why for report in reports] == [False, True, False]


def test_one_row_is_tuned_on_its_own(clock, kernels_take):
    mp.configure(frozen_weights=True)
    registry.add(Gemm())
    weight, chosen = torch.randn(64, 64), []
    for rows, share in [(2, 0.8), (1, 1.2)]:
        kernels_take(clock.torch_seconds * share)
        chosen.append(mp.explain_model(mp.linear, torch.ones(rows, 64), weight).reports[0].chosen)
    assert chosen == ["c_gemm:any_size", "torch"]


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
@pytest.mark.parametrize("algorithm", [OnednnPackedConv, OnednnPackedGemm, MklPackedGemm])
def test_all_sizes_share_one_packed_weight(algorithm, strategy, clock, monkeypatch):
    mp.set_execution_strategy(strategy)
    registry.add(algorithm())
    monkeypatch.setattr(picking, "_beats", lambda trial, baseline: not trial.is_torch)
    is_conv = algorithm is OnednnPackedConv
    layer = mp.Conv1d(16, 16, 3) if is_conv else mp.Linear(16, 16)
    sizes = []
    with torch.no_grad():
        for length in range(20, 40):
            x = torch.randn(1, 16, length) if is_conv else torch.randn(length, 16)
            assert_near(layer(x), (F.conv1d if is_conv else F.linear)(x, layer.weight, layer.bias))
            sizes.append(packing.packed_bytes())
        assert mp.explain_model(layer, x).reports[0].chosen == (
            algorithm.name if algorithm is OnednnPackedGemm else "torch"
        )
    assert sizes[3] == sizes[-1] > 0


def test_a_released_pin_does_not_run_onednn_on_another_sizes_layout(clock, monkeypatch):
    registry.add(OnednnPackedConv())
    mp.configure(force="onednn_packed_conv")
    x, weight = torch.randn(1, 4, 6, 19), WEIGHT
    problem = mp.explain_model(mp.conv2d, x, weight).reports[0].problem
    shapes, reorder = [], torch.ops.mkldnn._reorder_convolution_weight
    monkeypatch.setattr(
        torch.ops.mkldnn,
        "_reorder_convolution_weight",
        lambda *given: shapes.append(given[-1]) or reorder(*given),
    )
    packing.forget()
    run = prepared.build(problem, (OnednnPackedConv().step._replace(config="4x4x6x9"),))
    assert_near(run(x, weight, None), F.conv2d(x.double(), weight.double()))
    assert shapes == [x.shape]


def test_training_and_attention_on_changing_lengths_stop_tuning(clock):
    layer = mp.Linear(8, 8)

    def step(length):
        x = layer(torch.randn(2, length, 8, requires_grad=True))
        mp.matmul(mp.matmul(x, x.mT).softmax(-1), x).sum().backward()

    for length in range(9, 40):
        step(length)
    with counting() as change:
        for length in range(40, 60):
            step(length)
    assert change.profiled == 0


def test_memory_stays_flat(clock, monkeypatch):
    monkeypatch.setattr(state, "MOST_CACHED", 64)
    weight, rows, held = torch.randn(2, 2), torch.randn(1000, 2), []
    tracemalloc.start()
    try:
        for length in range(1, 641):
            mp.linear(rows[:length], weight)
            if length % 320 == 0:
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert mp.stats().cached_choices <= 64
    assert held[1] - held[0] < 100_000  # a choice takes several thousand bytes


def test_the_total_budget_ends_all_tuning(clock):
    clock.candidate("quick", 1e-4)
    at(10)
    mp.configure(total_time_budget=mp.stats().tuning_seconds)
    with (
        pytest.warns(mp.MegapickWarning, match="total_time_budget") as caught,
        counting() as change,
    ):
        chosen = [
            at(10).chosen,
            at(11).chosen,
            mp.explain(mp.conv2d, torch.ones(1, 4, 3, 3), WEIGHT[:2]).chosen,
        ]
    assert (chosen, len(caught), change.profiled) == (["quick", "quick", "torch"], 1, 0)


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
def test_a_shared_batch_size_is_the_only_one_tuned(strategy, clock):
    mp.set_execution_strategy(strategy)
    mp.configure(shared_batch_size=4)
    batches = []
    clock.candidate("quick", 1e-4, lambda x, *rest: batches.append(len(x)) or F.conv2d(x, *rest))
    with counting() as change:
        reports = [at(10, batch) for batch in (1, 7, 4, 2)]
    assert (change.profiled, {report.chosen for report in reports}) == (1, {"quick"})
    assert max(map(batches.count, (1, 7, 2))) < batches.count(4)  # they are only checked


CALLS = {
    "linear": (mp.linear, F.linear, (300,), (70, 300)),
    "linear on sequences": (mp.linear, F.linear, (5, 300), (70, 300)),
    "conv1d": (mp.conv1d, F.conv1d, (24, 30), (20, 24, 3)),
    "conv2d": (mp.conv2d, F.conv2d, (32, 9, 9), (32, 32, 3, 3)),
    "conv_transpose2d": (mp.conv_transpose2d, F.conv_transpose2d, (16, 5, 5), (16, 16, 3, 3)),
}


@pytest.mark.parametrize("strategy", ["HEURISTIC", "PROFILE"])
@pytest.mark.parametrize("name", CALLS)
def test_a_samples_bits_do_not_depend_on_its_batch(name, strategy):
    mp.set_execution_strategy(strategy)
    mp.configure(batch_invariant=True, effort="full", time_budget=0.3)
    ours, torchs, sample, weight = CALLS[name]
    x, w = torch.randn(37, *sample), torch.randn(weight)
    bias = torch.randn(w.shape[name.endswith("transpose2d")])
    whole, order = ours(x, w, bias), torch.randperm(37)
    assert_near(whole, torchs(x.double(), w.double(), bias.double()))
    for part in [order, order[:2], order[:17], slice(3, 4), slice(1, None, 5), 36]:
        assert torch.equal(ours(x[part], w, bias), whole[part])


@pytest.mark.parametrize("bias", [(), (1, 96), (37, 96), "and a vector for a weight"])
def test_batch_invariance_of_other_products_by_one_matrix(bias):
    mp.configure(batch_invariant=True)
    x, w = torch.randn(37, 512), torch.randn(512, 96)
    if isinstance(bias, str):
        whole, alone, expected = mp.matmul(x, w[:, 0]), mp.matmul(x[:1], w[:, 0]), x @ w[:, 0]
    else:
        b = torch.randn(bias)
        whole, alone, expected = (
            mp.addmm(b, x, w),
            mp.addmm(b[:1] if bias else b, x[:1], w),
            b + x @ w,
        )
    assert_near(whole, expected)
    assert torch.equal(whole[:1], alone)


def by_place(input, other):
    output = input @ other
    output[1::2] = (input.double() @ other.double())[1::2]
    return output


def test_an_algorithm_that_treats_rows_unalike_is_found_out(clock):
    mp.configure(batch_invariant=True)
    mp.register("matmul", name="by_place", reproducible=True)(by_place)
    x, w = torch.randn(40, 200), torch.randn(30, 200)
    assert "not batch-invariant" in trials(mp.explain(mp.linear, x, w))["by_place"].reason
    mp.set_execution_strategy("HEURISTIC")
    mp.configure(force="by_place")
    assert torch.equal(mp.linear(x[1:], w), mp.linear(x, w)[1:])


def test_batch_invariant_implies_reproducible(clock):
    clock.candidate("unrepeatable", 1e-4, reproducible=False)
    assert at(10).chosen == "unrepeatable"
    mp.configure(batch_invariant=True)
    assert at(10).chosen == "torch"


def test_it_holds_for_an_optimized_model_and_in_training():
    model, x = randomised(conv_block(32)), torch.randn(5, 32, 8, 8)
    optimized = mp.optimize(model, x)
    mp.configure(batch_invariant=True)
    assert torch.equal(optimized(x)[2:3], optimized(x[2:3]))
    gradients = [
        torch.autograd.grad(f(x, model[0].weight).sum(), model[0].weight)[0]
        for f in (mp.conv2d, F.conv2d)
    ]
    assert_near(*gradients)


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("name", ["linear on sequences", "conv2d"])
def test_our_kernels_take_an_invariant_batch_whole(name, is_last):
    mp.configure(batch_invariant=True)
    ours, _, sample, weight = CALLS[name]
    x, w = torch.randn(37, *sample), torch.randn(weight)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else x
    report = mp.explain(ours, x, w)
    assert (report.chosen[:2], "at a time" in report.why) == ("c_", False)
    assert torch.equal(ours(x, w)[5:6], ours(x[5:6], w))


def test_nothing_is_borrowed_across_the_edge_of_a_slow_path(clock, monkeypatch):
    monkeypatch.setattr(rules, "capabilities", lambda: {"architecture": "x86_64"})
    registry.add(HalfAsFloat32())
    weight = torch.randn(256, 256).bfloat16()
    inputs = (torch.ones(rows, 256).bfloat16() for rows in (16, 24, 64))
    reports = [mp.explain_model(mp.linear, x, weight).reports[0] for x in inputs]
    assert ["reused" in report.why for report in reports] == [False, True, False]
    assert trials(reports[-1])["half_as_float32"].is_verified


@pytest.mark.parametrize("widths", [(10, 40, 1000), (1000, 300, 10)])
def test_a_far_size_borrows_nothing(widths, clock):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    clock.candidate("far", 1e-4, supports=lambda problem: problem.input.shape[3] == widths[2])
    assert [at(width).chosen for width in widths] == ["torch", "torch", "far"]


def test_searches_that_are_due_together_do_not_fall_on_one_call(clock, monkeypatch):
    clock.torch_seconds = 1.0
    at(10)
    monkeypatch.setattr(size_rule, "_PAYBACK", 1e9)
    mp.configure(time_budget=0)
    at(10)
    with counting() as change:
        at(40), at(100)
    assert change.profiled == 1


def test_a_read_only_store_keeps_the_bits_of_a_class_beside_unpinned_timings(clock, monkeypatch):
    clock.candidate("any", 1e-4)
    with mp.execution_strategy("PROFILE_REPRODUCIBLE"):
        at(10), at(40)
    mp.explain(mp.conv2d, torch.ones(1, 4, 6, 40), WEIGHT)
    monkeypatch.setattr(files, "replace_file", failing(OSError("read-only")))
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    assert at(40).chosen == "any"


def test_the_rule_takes_no_kernel_that_would_waste_its_work():
    narrow = torch.nn.Conv2d(256, 256, (7, 1), groups=256).eval()
    assert mp.optimize(narrow, torch.ones(2, 256, 200, 1)).report.layers[0].chosen[:2] != "c_"
    mp.configure(batch_invariant=True)
    x, w = torch.ones(1, 32, 9, 9), torch.ones(32, 32, 3, 3)
    assert mp.explain(mp.conv2d, x, w, dilation=4).chosen == "torch"


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
@pytest.mark.parametrize("name", ["c_direct", "c_planar", "c_winograd_f43"])
def test_a_new_size_takes_its_classs_kernel_without_reading_the_store(name, strategy, monkeypatch):
    mp.set_execution_strategy(strategy)
    mp.configure(force=name, tuned_sizes=1)
    layer, loads, load = mp.Conv2d(16, 16, 3).requires_grad_(False), [], files.Store._read
    for width in (40, 41):
        layer(torch.randn(1, 16, 12, width))
    monkeypatch.setattr(files.Store, "_read", lambda *given: loads.append(given) or load(*given))
    inputs = [torch.randn(shape) for shape in [(1, 16, 12, 42), (2, 16, 21, 13), (1, 16, 6, 100)]]
    outputs = [layer(x) for x in inputs]
    assert not loads
    for x, output in zip(inputs, outputs, strict=True):
        assert_near(output, F.conv2d(x.double(), layer.weight.double(), layer.bias.double()))
        state.advance_epoch()
        assert torch.equal(layer(x), output)  # by the long way


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@torch.no_grad()
def test_heuristic_keeps_torch_where_it_loses_little_to_reordering(two_threads):
    depthwise, pointwise = mp.Conv2d(512, 512, 3, groups=512), mp.Conv2d(512, 24, 1)
    large, small = torch.randn(8, 512, 14, 14), torch.randn(8, 512, 9, 14)
    assert [mp.explain(depthwise, x).chosen[:2] for x in (large, small)] == ["c_", "to"]
    assert mp.explain(pointwise, large).chosen.startswith("c_")
    torch.set_num_threads(1)
    assert mp.explain(pointwise, large).chosen == "torch"


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("c_planar", lambda: mp.Conv2d(64, 96, 1)),
        ("c_depthwise", lambda: mp.Conv2d(64, 64, 3, groups=64)),
    ],
)
def test_heuristic_takes_a_kernel_for_inference_with_channels_first(name, make, two_threads):
    layer, x = make(), torch.randn(2, 64, 56, 56)
    call = partial(F.conv2d, groups=layer.groups)
    torchs = call(x, layer.weight, layer.bias)
    assert torch.equal(layer(x), torchs)  # in training
    with torch.no_grad():
        output = layer(x)
        with mp.options(force=name):
            assert torch.equal(layer(x), output)
        assert_near(output, call(x.double(), layer.weight.double(), layer.bias.double()))
        assert mp.explain(layer, x).chosen.startswith(name)
        assert mp.explain(layer, x.to(memory_format=torch.channels_last)).chosen == "torch"
