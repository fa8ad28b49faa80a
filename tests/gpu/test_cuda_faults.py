"""Kernels that ruin the CUDA context, faulty engines, and libraries that answer oddly."""

import itertools
import json
import mmap
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import BUILT_IN
from support import assert_near, is_vendors, listed, setting, trials

import megapick as mp
from megapick import workload
from megapick.algorithms.cuda import cudnn as cudnn_source
from megapick.core.problem import TensorSpec
from megapick.runtime import prepared, registry
from megapick.runtime.bindings import cublaslt, cudnn_errata
from megapick.runtime.bindings.cudnn_constants import Data, Heuristic
from megapick.runtime.bindings.cudnn_graph import Config, Convolution, Graph
from megapick.runtime.bindings.loading import VendorError
from megapick.tuning.closeness import tolerance
from megapick.workload import recording

pytestmark = pytest.mark.cudnn

ILLEGAL = "an illegal memory access was encountered"


def crash_at(gpu, is_fatal, error=ILLEGAL):
    def sabotage(identity, *_):
        if is_fatal(identity):
            gpu.lasting_error = error

    gpu.sabotage = sabotage


def restart(gpu):
    gpu.lasting_error = None
    mp.clear_algorithm_cache()


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
@pytest.mark.parametrize("fatal_launch", [1, 2, 4], ids=["first", "second", "while timed"])
def test_an_illegal_access_is_named_stored_and_skipped(fatal_launch, strategy, gpu, gemm):
    mp.set_execution_strategy(strategy)
    launches = itertools.count(1)
    crash_at(gpu, lambda knobs: knobs["ID"] == 2 and next(launches) >= fatal_launch)
    with pytest.raises(mp.DeviceLostError, match=f"cublaslt:id2_.*{ILLEGAL}.*will skip it"):
        mp.linear(*gemm)
    restart(gpu)
    report = mp.explain(mp.linear, *gemm)
    for trial in report.trials:
        is_kin = trial.name.startswith("cublaslt:id2_")
        assert (trial.is_disqualified, ILLEGAL in trial.reason) == (is_kin, is_kin)
    assert is_vendors(report)
    assert_near(mp.linear(*gemm), F.linear(*gemm))


def test_one_restart_is_enough_for_an_engine_with_many_configurations(gpu, layer):
    mp.set_execution_strategy("PROFILE")
    mp.configure(timed_runs=1)
    engines = [t.name.partition("_")[0] for t in listed(mp.conv2d, *layer[:2])[1]]
    faulty = max(engines, key=engines.count)
    crash_at(gpu, lambda engine: f"cudnn:eng{engine['engineId']}" == faulty)
    with pytest.raises(mp.DeviceLostError, match=faulty):
        mp.conv2d(*layer[:2])
    restart(gpu)
    report = mp.explain(mp.conv2d, *layer[:2])
    assert sum(trial.is_disqualified for trial in report.trials) == engines.count(faulty) > 1


def test_an_illegal_access_at_an_untuned_size_is_skipped_too(gpu, gemm):
    mp.set_execution_strategy("PROFILE")
    mp.configure(tuned_sizes=1)
    gpu.cost = lambda knobs: 1e-4 if knobs["ID"] == 2 else 5e-4
    x, w, b = gemm
    mp.linear(x, w, b)
    crash_at(gpu, lambda knobs: knobs["ID"] == 2)
    with pytest.raises(mp.DeviceLostError, match=r"id2_.* on linear 8x32.*will skip it"):
        mp.linear(x[:8], w, b)
    restart(gpu)
    gpu.sabotage = lambda *_: None
    mp.linear(x, w, b)
    assert mp.explain(mp.linear, x[:8], w, b).chosen.startswith("cublaslt:id1_")


def test_optimize_passes_it_on(gpu):
    mp.set_execution_strategy("PROFILE")
    crash_at(gpu, lambda identity: True)
    with pytest.raises(mp.DeviceLostError, match=r"cudnn:.*will skip it"):
        mp.optimize(torch.nn.Conv2d(8, 8, 3).eval(), torch.randn(1, 8, 6, 6))


@pytest.mark.parametrize("strategy", ["HEURISTIC", "PROFILE"])
@pytest.mark.filterwarnings("ignore:.*profile store")
def test_with_no_store_the_error_says_what_to_deny(strategy, gpu, gemm, store_dir):
    store_dir.touch()
    mp.set_execution_strategy(strategy)
    mp.configure(force="cublaslt")
    crash_at(gpu, lambda knobs: knobs["REDUCTION_SCHEME"] == 1)
    with pytest.raises(mp.DeviceLostError, match="MEGAPICK_DENY='cublaslt:") as caught:
        mp.linear(*gemm)
    restart(gpu)
    mp.configure(deny=str(caught.value).split("'")[-2])
    assert is_vendors(mp.explain(mp.linear, *gemm))


def test_no_candidate_is_blamed_for_the_hardware(gpu, gemm):
    mp.set_execution_strategy("PROFILE")
    crash_at(gpu, lambda knobs: True, "uncorrectable ECC error encountered")
    with pytest.raises(mp.DeviceLostError, match="ECC"):
        mp.linear(*gemm)
    restart(gpu)
    gpu.sabotage = lambda *_: None
    assert all(trial.is_verified for trial in mp.explain(mp.linear, *gemm).trials)


def test_a_winner_is_not_blamed_for_an_earlier_kernel(gpu, gemm):
    mp.set_execution_strategy("PROFILE")
    before = mp.explain(mp.linear, *gemm)
    gpu.lasting_error = "device-side assert triggered"
    with pytest.raises(mp.DeviceLostError, match="device-side assert"):
        mp.linear(*gemm)
    gpu.lasting_error = None
    assert trials(mp.explain(mp.linear, *gemm)) == trials(before)
    assert mp.explain(mp.linear, *gemm).chosen == before.chosen != "torch"
    gpu.lasting_error = "device-side assert triggered"
    with pytest.raises(mp.DeviceLostError, match="is unusable"):
        mp.linear(*gemm[:2])
    restart(gpu)
    assert all(trial.is_verified for trial in mp.explain(mp.linear, *gemm[:2]).trials)


def test_tune_kernel_stops_at_an_illegal_access_and_resumes_after_it(gpu, tmp_path):
    def kernel(x, block):
        gpu.lasting_error = ILLEGAL if block == 2 else None

    def tune():
        options = {"lang": "Python", "cache": tmp_path / "cache", "quiet": True}
        return mp.tune_kernel("kernel", kernel, 4, [torch.ones(4)], {"block": [1, 2, 3]}, **options)

    with pytest.raises(mp.DeviceLostError, match="'block': 2"):
        tune()
    restart(gpu)
    results, env = tune()
    assert ([result["block"] for result in results], len(env["failures"])) == ([1, 3], 1)


def described(unknown):
    spec = TensorSpec.dense((1, 8, 4, 4))
    return Convolution(unknown, Data.HALF, spec, spec, spec, (1, 1), (0, 0), (1, 1))


@pytest.mark.parametrize(
    ("unknown", "engine", "version", "capability", "is_barred"),
    [
        ("x", 23, 91900, (9, 0), True),
        ("w", 23, 91900, (9, 0), False),
        ("y", 23, 91400, (8, 0), True),
        ("y", 23, 91500, (8, 0), False),
        ("y", 5, 92301, (8, 6), True),
        ("y", 5, 92301, (9, 0), False),
        ("y", 5, 92400, (8, 6), False),
        ("y", 58, 92400, (12, 0), True),
        ("y", 58, 91900, (12, 0), False),
        ("x", 63, 92300, (12, 0), True),
        ("w", 63, 92400, (12, 0), True),
        ("w", 63, 92400, (9, 0), False),
    ],
)
def test_torchs_faulty_engines(unknown, engine, version, capability, is_barred):
    assert (
        cudnn_errata.bars(described(unknown), Config(engine, ()), version, capability) == is_barred
    )


def test_the_installed_torch_bars_no_engine_that_we_run():
    path = Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary:
        found = re.findall(rb'"operation" *: *"(\w+)",\s*"engine" *: *(\d+)', binary)
    ours = {(rule.operation, rule.engine) for rule in cudnn_errata._OF_TORCH}
    assert found
    assert {(operation.decode(), int(engine)) for operation, engine in found} <= ours


def errata(monkeypatch, folder, text):
    path = folder / f"errata{len(list(folder.iterdir()))}.json"
    path.write_text(text if isinstance(text, str) else json.dumps({"version": 1, "rules": text}))
    monkeypatch.setenv("CUDNN_ERRATA_JSON_FILE", str(path))


def test_the_errata_file_is_obeyed(gpu, layer, tmp_path, monkeypatch):
    def names():
        return {trial.name for trial in listed(mp.conv2d, *layer)[1]}

    problem, candidates = listed(mp.conv2d, *layer)
    everything = names()
    trial = next(t for t in candidates if re.fullmatch(r"cudnn:eng\d+_k.*", t.name))
    engine, knob = trial.name.removeprefix("cudnn:eng").split("_")[:2]
    rule = {"rule_id": "mine", "operation": "ConvFwd", "engine": int(engine)}
    of_engine = {name for name in everything if name.startswith(f"cudnn:eng{engine}_")}
    fingerprints = [cudnn_errata.fingerprint()]
    for more, barred in [
        ({"cudnn_version_end": 90000}, set()),
        ({"operation": "ConvBwdData"}, set()),
        ({"knob": [f"_{knob}"]}, {name for name in of_engine if f"_{knob}" in name}),
        ({"cudnn_version_start": 8000, "cudnn_version_end": -1}, of_engine),
    ]:
        errata(monkeypatch, tmp_path, [rule | more])
        assert everything - names() == barred
        assert cudnn_errata.fingerprint() not in fingerprints
        fingerprints.append(cudnn_errata.fingerprint())
    with pytest.raises(ValueError, match="does not accept"):
        prepared.build(problem, trial.plan)
    assert not list(cudnn_source.Cudnn().neighbours(problem, trial.plan[0]))


@pytest.mark.parametrize("text", ["{", '{"rules": [{"engine": 1}]}', '{"rules": [7]}', "[]"])
def test_with_a_damaged_errata_file_no_engine_runs(text, gpu, layer, tmp_path, monkeypatch):
    errata(monkeypatch, tmp_path, text)
    mp.set_execution_strategy("PROFILE")
    with pytest.warns(mp.MegapickWarning, match=r"CUDNN_ERRATA_JSON_FILE .* not a list of errata"):
        assert mp.explain(mp.conv2d, *layer).chosen == "torch"


def test_an_absent_errata_file_is_reported(gpu, layer, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDNN_ERRATA_JSON_FILE", str(tmp_path / "absent.json"))
    with pytest.warns(mp.MegapickWarning, match="is ignored: cannot read"):
        assert listed(mp.conv2d, *layer)[1]


def test_a_plan_is_built_once(gpu, layer):
    problem, candidates = listed(mp.conv2d, *layer)
    prepared.build(problem, candidates[0].plan)
    assert (len(candidates) > 20, gpu.plans_built) == (True, 1)


def test_a_failing_mode_b_leaves_the_other_modes(gpu, layer, monkeypatch):
    suggest = Graph.suggestions

    def without_b(graph, mode):
        if mode == Heuristic.B:
            raise VendorError("CUDNN_STATUS_INTERNAL_ERROR", 4000)
        return suggest(graph, mode)

    monkeypatch.setattr(Graph, "suggestions", without_b)
    assert len(listed(mp.conv2d, *layer)[1]) > 20


@pytest.mark.parametrize(
    ("function", "status"), [("Check", 15), ("Check", 14), ("CapGetAttribute", 7)]
)
def test_what_cublaslt_suggests_runs_even_if_it_will_not_check_it(
    function, status, gpu, gemm, monkeypatch
):
    monkeypatch.setattr(cublaslt.library(), f"cublasLtMatmulAlgo{function}", lambda *_: status)
    mp.set_execution_strategy("PROFILE")
    for _ in range(2):  # the second time from the store
        report = mp.explain(mp.linear, *gemm)
        assert is_vendors(report)
        assert [trial.is_verified for trial in report.trials] == [True] * 5
        mp.clear_algorithm_cache()


@pytest.mark.parametrize("call", ["conv", "gemm"])
def test_a_stored_winner_is_built_and_loaded_without_spoiling_a_capture(call, gpu, layer, gemm):
    function, operands = (mp.conv2d, layer) if call == "conv" else (mp.linear, gemm)
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.configure(timed_runs=1)
    expected = function(*operands)
    mp.clear_algorithm_cache()
    gpu.loaded_kernels.clear()
    gpu.launches.clear()
    gpu.capturing = True
    assert torch.equal(function(*operands), expected)
    assert (len(gpu.launches), gpu.capture_mode) == (1, 0)


def test_a_capture_on_a_cold_thread_does_not_blame_the_store(gpu, gemm):
    mp.set_execution_strategy("PROFILE")
    expected = mp.linear(*gemm)
    mp.clear_algorithm_cache()
    gpu.capturing = True
    with ThreadPoolExecutor(1) as pool, pytest.warns(mp.MegapickWarning) as caught:
        assert_near(pool.submit(mp.linear, *gemm).result(), expected)
    (message,) = (str(warning.message) for warning in caught)
    assert ("warm up on this thread" in message, "store" in message) == (True, False)


def test_torch_may_have_the_error_of_a_transform_on_a_gpu(gpu, conv, monkeypatch):
    right = torch.convolution
    monkeypatch.setattr(torch, "convolution", lambda *args: right(*args) * (1 + 5e-6))
    mp.set_execution_strategy("PROFILE")
    mp.configure(deny="cudnn")
    with setting(torch.backends.cudnn.conv, "fp32_precision", "ieee"):
        report = mp.explain(mp.conv2d, *conv)
    assert report.trials[0].status == "ok"
    assert report.trials[0].error > sum(tolerance(report.problem, transform=False))


def test_timings_with_and_without_filled_memory_are_kept_apart(gpu, gemm):
    plain = mp.explain(mp.linear, *gemm).problem
    torch.use_deterministic_algorithms(True)
    try:
        filling = mp.explain(mp.linear, *gemm).problem
    finally:
        torch.use_deterministic_algorithms(False)
    assert plain.as_data() != filling.as_data()
    flags = workload.parse(json.loads(json.dumps(recording.describe(filling)))).flags
    with gpu.set_flags_to("matmul", filling.dtype, flags):
        assert mp.explain(mp.linear, *gemm).problem == filling
    assert not torch.are_deterministic_algorithms_enabled()


def test_torch_may_mask_by_a_finite_number(gpu, monkeypatch):
    """As torch 2.11 does for cuDNN, which then gives a query that sees no key the mean value."""
    attend = F.scaled_dot_product_attention

    def finitely(query, key, value, mask, *rest, **options):
        operands = (tensor.float() for tensor in (query, key, value))
        mask = torch.where(mask, 0.0, -65504.0)
        return attend(*operands, mask, *rest, **options).to(query.dtype)

    monkeypatch.setattr(F, "scaled_dot_product_attention", finitely)
    registry.add(BUILT_IN[None, "math_attention"])
    mp.set_execution_strategy("PROFILE")
    operands = *torch.randn(3, 2, 4, 64, 64).bfloat16(), torch.ones(64, 64).tril().bool()
    report = mp.explain(mp.scaled_dot_product_attention, *operands)
    assert [trial.is_verified for trial in report.trials] == [True, True]
