"""From `conv2d` and `matmul` to the launch, on the real libraries and a stand-in GPU."""

import concurrent.futures
import ctypes
import threading

import pytest
import torch
import torch.nn.functional as F
from cases import convolutions, products
from hypothesis import given, settings
from support import (
    assert_near,
    channels_last,
    counting,
    is_vendors,
    layout,
    listed,
    run_python,
    setting,
    trials,
)

import megapick as mp
from megapick.algorithms.cuda import cudnn as cudnn_source
from megapick.algorithms.cuda.cudnn import CAPTURED_PLANS, graph_of
from megapick.algorithms.portable.other_layout import OtherLayout
from megapick.core import state
from megapick.core.problem import Geometry, MatmulParams
from megapick.dispatch import call_cache
from megapick.runtime import prepared, registry
from megapick.runtime.bindings import cublaslt, cudnn
from megapick.runtime.bindings.cudnn_constants import Heuristic, Note
from megapick.runtime.bindings.loading import load

pytestmark = [pytest.mark.cudnn, pytest.mark.filterwarnings("ignore:Using padding='same'")]


def check_forward_and_backward(case, gpu):
    tensors = [t if t is None else t.requires_grad_() for t in case.tensors()]
    doubles = [t if t is None else t.detach().double().requires_grad_() for t in tensors]
    expected, torchs = case.in_float64(doubles), case.torchs(*tensors, **case.options)
    grad = torch.randn(expected.shape).to(case.dtype)
    expected.backward(grad.double())
    with call_cache.listening() as heard:
        output = case.ours(*tensors, **case.options)
        output.backward(grad)
    assert_near(output, expected)
    assert layout(output) == layout(torchs)
    for ours, right in zip(tensors, doubles, strict=True):
        if ours is not None:
            assert_near(ours.grad, right.grad)
    return [call.choice.report for call in heard if call.choice]


@settings(max_examples=settings().max_examples * 2 // 3)
@given(convolutions())
def test_every_convolution_and_its_gradients_reach_cudnn_rightly(gpu, case):
    mp.set_execution_strategy("REPRODUCIBLE")
    mp.configure(force="cudnn")
    reports = check_forward_and_backward(case, gpu)
    assert [is_vendors(report) for report in reports] == [True] * 3
    assert all(len(report.trials) == 1 for report in reports)  # the first engine was right


@settings(max_examples=settings().max_examples * 5)
@given(products())
def test_every_product_and_its_gradients_reach_cublaslt_rightly(gpu, case):
    mp.configure(force="cublaslt")
    for report in check_forward_and_backward(case, gpu):
        bias = report.problem.bias
        assert is_vendors(report) or bias.shape != report.problem.output.shape[-1:]
        assert len(report.trials) == 1


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (lambda: torch.randn(6, 5).T, lambda: torch.randn(7, 6).T),
        (lambda: torch.randn(9, 20)[1:6, 4:10], lambda: torch.randn(6, 12)[:, :7]),
        (lambda: torch.randn(2, 3, 5, 6), lambda: torch.randn(2, 3, 7, 6).mT),
        (lambda: torch.randn(8, 5, 6)[::2], lambda: torch.randn(6, 7)),
        (lambda: torch.randn(5, 6), lambda: torch.randn(4, 6, 7)),
        (lambda: torch.randn(6), lambda: torch.randn(6, 7)[:, 0]),
    ],
)
def test_transposed_sliced_and_batched_operands_are_not_copied(gpu, left, right):
    _, candidates = listed(mp.matmul, left(), right())
    assert min(trial.workspace_bytes for trial in candidates) == 0


@pytest.mark.parametrize("fused", ["cudnn:fused_*", "cudnn:eng*"])
@pytest.mark.parametrize(
    ("residual", "activation"), [(False, None), (False, "relu"), (True, "relu")]
)
def test_bias_residual_and_relu_fused_or_not(gpu, layer, fused, residual, activation):
    mp.configure(force=fused, keep_nans=False)
    z = [torch.randn(2, 16, 6, 6).half()] * residual
    choice = call_cache.choose(
        state.current, gpu, "conv", Geometry.plain(2), (*layer, *z), "changing", activation
    )
    expected = F.conv2d(*(t.double() for t in layer)) + sum(z)
    assert choice.report.chosen.startswith(fused[:-1])
    assert_near(choice.run(*layer, *z), expected.relu() if activation else expected)


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
def test_cublaslt_epilogues(gpu, gemm, activation, residual, with_bias):
    mp.configure(force="cublaslt", keep_nans=False)
    operands = (
        *gemm[:2],
        gemm[2] if with_bias else None,
        *[torch.randn(40, 24).half().T] * residual,
    )
    choice = call_cache.choose(
        state.current, gpu, "matmul", MatmulParams(True), operands, "changing", activation
    )
    expected = F.linear(*(t if t is None else t.double() for t in operands[:3])) + sum(operands[3:])
    assert is_vendors(choice.report)
    assert_near(
        choice.run(*operands),
        expected.relu() if activation == "relu" else F.gelu(expected, approximate="tanh"),
    )


def test_the_candidates_are_the_union_of_the_modes(gpu):
    problem, candidates = listed(
        mp.conv2d, channels_last(32, 64, 56, 56)[:1], channels_last(64, 64, 3, 3), dilation=2
    )
    graph = graph_of(problem, fused=False)
    modes = [set(graph.suggestions(mode)) for mode in Heuristic]
    assert len({trial.name for trial in candidates}) == len(candidates) > max(map(len, modes))
    assert len(candidates) <= len(set.union(*modes))


def notes_of(problem, candidates):
    graph = graph_of(problem, fused=False)
    engines = [int(t.name.partition("eng")[2].partition("_")[0]) for t in candidates]
    return [graph.traits(engine).notes for engine in engines]


def test_tf32_follows_torchs_flags(gpu):
    x, w = (channels_last(*shape, dtype=torch.float32) for shape in [(2, 32, 8, 8), (32, 32, 3, 3)])
    a = torch.randn(8, 8)
    for precision, compute in [("tf32", 77), ("ieee", 68)]:
        with setting(torch.backends.cudnn.conv, "fp32_precision", precision):
            notes = set().union(*notes_of(*listed(mp.conv2d, x, w)))
        assert (Note.TENSOR_CORE in notes) == (precision == "tf32")
        assert Note.DOWN_CONVERT_INPUTS not in notes
        with (
            setting(torch.backends.cuda.matmul, "fp32_precision", precision),
            mp.options(force="cublaslt"),
        ):
            mp.matmul(a, a)
        assert gpu.launches[-1][0]["compute"] == compute


def test_a_stored_engine_is_held_to_the_notes_again(gpu):
    x, w = (channels_last(*shape, dtype=torch.float32) for shape in [(2, 32, 8, 8), (32, 32, 3, 3)])
    problem, candidates = listed(mp.conv2d, x, w)
    pairs = zip(candidates, notes_of(problem, candidates), strict=True)
    tf32 = next(trial for trial, notes in pairs if Note.TENSOR_CORE in notes)
    with setting(torch.backends.cudnn.conv, "fp32_precision", "ieee"):
        strict, _ = listed(mp.conv2d, x, w)
    with pytest.raises(ValueError, match="does not accept"):
        prepared.build(strict, tf32.plan)


def test_reproducible_drops_nondeterministic_engines_and_torchs_own_backward(gpu):
    x, w = torch.randn(2, 4, 8, 8, requires_grad=True), torch.randn(4, 4, 3, 3, requires_grad=True)
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    for report in mp.explain_model(lambda: mp.conv2d(x, w).sum().backward()).reports[1:]:
        engines = [trial for trial in report.trials if not trial.is_torch]
        for trial, notes in zip(engines, notes_of(report.problem, engines), strict=True):
            assert (trial.status == "excluded") == (Note.NONDETERMINISTIC in notes)
        assert trials(report)["torch"].status == "excluded"
        assert any(trial.status == "excluded" for trial in engines)


def test_heuristic_leaves_the_gpu_to_torch_unless_it_must_be_reproducible(gpu, layer):
    x, w, b = layer

    def backward_reports():
        return mp.explain_model(
            lambda: mp.conv2d(x, w.requires_grad_(), b).sum().backward()
        ).reports

    assert [report.chosen for report in backward_reports()] == ["torch"]
    mp.set_execution_strategy("REPRODUCIBLE")
    assert [is_vendors(report) for report in backward_reports()] == [False, True]
    with setting(torch.backends.cudnn, "deterministic", True):
        assert not any(map(is_vendors, backward_reports()))
    with setting(torch.backends.cudnn, "benchmark", True):
        assert all(map(is_vendors, backward_reports()))


def test_only_safe_reductions_under_reproducible_or_torchs_flag(gpu, gemm):
    gpu.cost = lambda knobs: 1e-4 if knobs["REDUCTION_SCHEME"] == 1 else 5e-4

    def scheme():
        mp.linear(*gemm)
        return gpu.launches[-1][0]["REDUCTION_SCHEME"]

    mp.set_execution_strategy("PROFILE")
    assert scheme() == 1
    with setting(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False):
        assert scheme() in (0, 2)
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    assert scheme() in (0, 2)


@pytest.mark.parametrize(
    "change", [("SPLITK_NUM", 8), ("CLUSTER_SHAPE_ID", 3), ("CUSTOM_OPTION", 2)]
)
def test_a_neighbour_of_a_cublaslt_algorithm_can_win(gpu, gemm, change):
    gpu.cost = lambda knobs: 1e-4 if change in knobs.items() else 5e-4 + 1e-5 * knobs["ID"]
    mp.set_execution_strategy("PROFILE")
    report = mp.explain(mp.linear, *gemm)
    assert change in gpu.launches[-1][0].items()
    assert not any("tile18" in trial.name for trial in report.trials)  # the check refuses it


def test_a_neighbour_of_a_cudnn_engine_can_win(gpu, layer):
    mp.set_execution_strategy("PROFILE")
    x, w, _ = layer
    problem, candidates = listed(mp.conv2d, x, w)
    for trial in candidates:
        prepared.build(problem, trial.plan)(x, w, None)
    suggested = [launch[0] for launch in gpu.launches]
    steps = [trial.plan[0] for trial in candidates]
    near = [{n.step for n in cudnn_source.Cudnn().neighbours(problem, step)} for step in steps]
    leader = next(one for one, found in zip(suggested, near, strict=True) if found - set(steps))
    gpu.cost = lambda engine: 4e-4 if engine == leader else 5e-4 if engine in suggested else 1e-4
    report = mp.explain(mp.conv2d, x, w)
    assert is_vendors(report)
    assert report.chosen not in [trial.name for trial in candidates]


def test_the_other_layout_gets_its_own_engine(gpu, layer, monkeypatch):
    registry.add(OtherLayout())
    mp.set_execution_strategy("PROFILE")
    mp.configure(timed_runs=3)
    x, w = (tensor.contiguous() for tensor in layer[:2])
    last = []
    gpu.sabotage = lambda identity, output, *_: last.append(output.stride(1) == 1)
    gpu.cost = lambda identity: 1e-4 if last[-1] else 9e-4
    assert mp.explain(mp.conv2d, x, w).chosen.startswith("other_layout>cudnn:")
    assert mp.conv2d(x, w).is_contiguous()


def test_workspace_stays_within_the_limit(gpu, layer):
    mp.set_execution_strategy("PROFILE")
    mp.configure(workspace_limit=0, timed_runs=1)
    sizes = []
    gpu.sabotage = lambda identity, output, workspace, nbytes: sizes.append(nbytes)
    report = mp.explain(mp.conv2d, *layer[:2])
    assert set(sizes) == {0}
    assert any("workspace_limit" in trial.reason for trial in report.trials)


@pytest.mark.parametrize("fault", ["workspace", "output", "unwritten"])
def test_a_kernel_that_strays_is_disqualified(gpu, gemm, fault):
    def sabotage(knobs, output, workspace, nbytes):
        if nbytes and fault == "unwritten":
            output[0, -1, -1] = float("nan")
        elif nbytes:
            ctypes.memset(
                workspace + nbytes if fault == "workspace" else output.data_ptr() - 1, 0, 1
            )

    gpu.sabotage = sabotage
    mp.set_execution_strategy("PROFILE")
    report = mp.explain(mp.linear, *gemm)
    for trial in report.trials:
        assert (trial.status == "wrong") == (trial.workspace_bytes > 0)
    assert "split1" in report.chosen


@pytest.mark.parametrize("call", ["conv", "gemm"])
def test_alignment_is_in_the_key(gpu, layer, gemm, call):
    function, (x, *rest) = (mp.conv2d, layer) if call == "conv" else (mp.linear, gemm)
    shifted = torch.empty(x.numel() + 1).half()[1:].as_strided(x.shape, x.stride()).copy_(x)
    mp.configure(force="cu*")
    expected = function(x, *rest)
    assert_near(function(shifted, *rest), expected)  # the stand-in checks the pointers
    assert is_vendors(mp.explain(function, shifted, *rest))
    assert mp.stats().cached_choices == 2


@pytest.mark.parametrize("call", ["conv", "gemm"])
def test_each_thread_has_its_own_handle_and_follows_the_stream(gpu, layer, gemm, call):
    function, operands = (mp.conv2d, layer) if call == "conv" else (mp.linear, gemm)
    mp.configure(force="cu*")
    expected, barrier = function(*operands), threading.Barrier(3)

    def work(_):
        result = function(*operands)
        barrier.wait()
        return result

    gpu.current_stream = 0x52
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(result, expected) for result in pool.map(work, range(3)))
    _, handles, streams, _ = zip(*gpu.launches[-4:], strict=True)
    assert (len(set(handles)), streams) == (4, (0x51, 0x52, 0x52, 0x52))


def test_under_capture_nothing_is_tuned_and_nothing_is_forgone(gpu, gemm):
    mp.set_execution_strategy("PROFILE")
    gpu.capturing = True
    assert_near(mp.linear(*gemm), F.linear(*gemm))
    assert (gpu.timed, gpu.launches, mp.stats().cached_choices) == (0, [], 0)
    gpu.capturing = False
    tuned = mp.explain(mp.linear, *gemm).chosen
    mp.clear_algorithm_cache()
    gpu.capturing, gpu.timed = True, 0
    assert mp.explain(mp.linear, *gemm).chosen == tuned != "torch"
    assert gpu.timed == 0


def test_a_new_thread_makes_no_handle_during_a_capture(gpu, gemm):
    mp.configure(force="cublaslt")
    expected = mp.linear(*gemm)
    gpu.capturing = True
    with concurrent.futures.ThreadPoolExecutor(1) as pool, pytest.warns(mp.MegapickWarning):
        assert_near(pool.submit(mp.linear, *gemm).result(), expected)
    assert is_vendors(mp.explain(mp.linear, *gemm))


def test_a_stored_cublaslt_algorithm_is_checked_again(gpu, gemm, monkeypatch):
    mp.set_execution_strategy("PROFILE")
    assert is_vendors(mp.explain(mp.linear, *gemm))
    mp.clear_algorithm_cache()
    monkeypatch.setattr(cublaslt.library(), "cublasLtMatmulAlgoCheck", lambda *args: 15)
    monkeypatch.setattr(cublaslt.library(), "cublasLtMatmulAlgoGetHeuristic", lambda *args: 15)
    with pytest.warns(mp.MegapickWarning, match="does not accept"):
        assert mp.explain(mp.linear, *gemm).chosen == "torch"


def test_a_failed_binding_warns_once_with_the_cause(gpu, layer, monkeypatch):
    monkeypatch.setattr(cudnn, "library", lambda: load("libabsent.so.9", "absent.dll", {}))
    mp.set_execution_strategy("PROFILE")
    with pytest.warns(mp.MegapickWarning, match="has not loaded libabsent") as caught:
        results = [mp.conv2d(*layer, padding=padding) for padding in (0, 1)]
    assert len(caught) == 1
    assert torch.equal(results[0], F.conv2d(*layer))


def test_cudnn_switched_off_is_not_listed(gpu, layer):
    with setting(torch.backends.cudnn, "enabled", False):
        assert listed(mp.conv2d, *layer)[1] == []


def test_a_new_process_rebuilds_the_winners_with_no_query_and_no_timing(gpu, layer, gemm):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.configure(timed_runs=3)
    gpu.cost = lambda identity: 1e-4 + 1e-6 * (len(str(identity)) % 50)
    with counting() as change:
        names = [mp.explain(mp.conv2d, *layer).chosen, mp.explain(mp.linear, *gemm).chosen]
    assert change.profiled == 2
    assert "torch" not in names
    printed = run_python("""
        import pytest
        from stand_in import StandInGpu
        gpu = StandInGpu().install(pytest.MonkeyPatch())
        mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
        x, w = (torch.ones(n, 16, s, s).half().contiguous(memory_format=torch.channels_last)
                for n, s in [(2, 8), (16, 3)])
        print(mp.explain(mp.conv2d, x, w, torch.ones(16).half()).chosen)
        operands = torch.ones(24, 32).half(), torch.ones(40, 32).half(), torch.ones(40).half()
        print(mp.explain(mp.linear, *operands).chosen, gpu.queries, gpu.timed, len(gpu.launches))
    """)
    assert printed.split() == [*names, "0", "0", "2"]


def test_a_captured_plan_outlives_the_cache(gpu, layer):
    mp.configure(force="cudnn")
    mp.conv2d(*layer)
    assert not state.process[CAPTURED_PLANS]
    gpu.capturing = True
    mp.conv2d(*layer)
    assert len(state.process[CAPTURED_PLANS]) == 1


def test_a_routed_product_with_an_activation_keeps_torchs_epilogue(gpu):
    mp.configure(force="cublaslt")
    x, w, b = torch.randn(24, 32), torch.randn(32, 40), torch.randn(40)
    report = mp.explain(torch._addmm_activation, b, x, w, use_gelu=True)
    assert ("torch fuses its activation" in report.why, gpu.launches) == (True, [])


def test_a_batch_invariant_product_gets_the_gelu_that_torch_has_on_a_gpu(gpu):
    mp.configure(batch_invariant=True)
    x, w, b = torch.randn(24, 32), torch.randn(32, 40), torch.randn(40)
    with mp.routing():
        output = torch._addmm_activation(b, x, w, use_gelu=True)
    expected = F.gelu(x @ w + b, approximate="tanh")
    torch.testing.assert_close(output, expected, rtol=0, atol=5e-5)  # erf's is 5e-4 away


def test_a_handles_stream_is_set_only_when_it_changes(gpu, layer, monkeypatch):
    mp.configure(force="cudnn")
    library, streams = cudnn.library(), []
    set_stream = library.cudnnSetStream
    monkeypatch.setattr(
        library, "cudnnSetStream", lambda h, s: streams.append(s) or set_stream(h, s)
    )
    for gpu.current_stream, gpu.capturing in [(7, False), (8, False), (8, True), (7, False)]:
        for padding in (0, 1, 0):  # two plans, which share the handle
            mp.conv2d(*layer, padding=padding)
            assert gpu.launches[-1][2] == gpu.current_stream
    assert streams == [7, 8, 8, 7]


def test_a_hit_on_the_default_stream_does_not_ask_about_a_capture(gpu, layer):
    mp.configure(force="cudnn")
    gpu.current_stream = 0
    mp.conv2d(*layer)
    gpu.launches.clear()
    gpu.is_current_stream_capturing = None
    mp.conv2d(*layer)
    assert len(gpu.launches) == 1
