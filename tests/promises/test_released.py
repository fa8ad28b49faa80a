"""What a release promised: its files open, and its calls work. Never edit formats/ or PUBLIC."""

import filecmp
import inspect
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ROOT, command, conv_block

import megapick as mp
from megapick import workload
from megapick.graph.planning.plan import GraphPlan
from megapick.graph.planning.precision.choice import PrecisionChoice
from megapick.runtime.devices.cpu import Cpu
from megapick.store import plans

VERSION_1 = ROOT / "tests" / "formats" / "1"
RELEASE_0_2 = VERSION_1.with_name("0.2.0")  # the same versions, with what that release added
RELEASE_0_3 = VERSION_1.with_name("0.3.0")


@pytest.fixture
def their_machine(monkeypatch):
    monkeypatch.setattr(Cpu, "fingerprint", lambda self: {"processor": "any"})
    mp.register("conv2d", name="quick", reproducible=True, version="1")(F.conv2d)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
@pytest.mark.parametrize("source", ["store", "plan"])
def test_stored_results_are_found(source, strategy, their_machine, conv, store_dir, capsys):
    if source == "store":
        shutil.copytree(VERSION_1 / "store", store_dir)
    else:
        assert command(capsys, "cache", "import", VERSION_1 / "plan.jsonl")[0] == 0
    mp.set_execution_strategy(strategy)
    mp.configure(on_miss="error")
    report = mp.explain(mp.conv2d, *conv)
    assert (report.chosen, report.seconds) == ("quick", pytest.approx(1e-4))


def test_a_models_plan_opens():
    (entry,) = (
        e for key, e in plans.read(VERSION_1 / "plan.jsonl") if key.problem["op"] == "graph"
    )
    (((step,),),) = entry.pins.values()
    assert GraphPlan.from_step(step).channels_last == ["conv2d"]


def test_a_models_plan_is_found_though_the_tracer_is_another(their_machine, capsys):
    command(capsys, "cache", "import", VERSION_1 / "plan.jsonl")
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.configure(op_compile=False)
    report = mp.optimize(conv_block().eval(), torch.randn(1, 8, 5, 5)).report
    assert (report.why, report.seconds_before, report.seconds) == ("from the stored plan", 2, 1)


def test_a_workload_opens():
    titles = []
    for job in workload.read(VERSION_1 / "workload.jsonl"):
        with job.instantiated(frozen_weights=False) as problem:
            titles.append(f"{problem} {problem.weights}")
    assert titles == [
        "conv_transpose1d 2x4x5:strided 4x2x3 stride=2 float32 cpu changing",
        "conv_transpose1d_weight_grad 2x4x5:strided 4x2x3 stride=2 float32 cpu changing",
        "conv2d 1x8x6x6:last 8x8x3x3:last padding=1,1 +bias +relu float32 cpu fixed",
        "linear 3x8 5x8 +bias float32 cpu hashed",
    ]


@pytest.mark.parametrize("name", ["optimized", "converted"])
def test_a_saved_model_opens_and_is_served(name):
    saved = torch.load(VERSION_1 / f"{name}.pt", weights_only=False)
    model, input = saved["model"], saved["input"]
    torch.testing.assert_close(model(input), saved["output"])
    if name == "optimized":
        assert model.report.chosen == "optimized"
    else:
        assert len(mp.explain_model(model, input).reports) == 3


def test_pickled_reports_and_settings_open():
    conv, linear, settings = pickle.loads((VERSION_1 / "reports.pickle").read_bytes())
    assert "conv2d 2x4x9x9" in repr(conv)
    assert conv.problem.flags.precision == "ieee"
    assert linear.problem.params.transposed
    assert linear.trials[0].row_invariant is True
    assert settings.timed_runs == 3
    assert isinstance(settings, mp.settings.Settings)


def test_routing_keeps_the_problems_of_a_released_store(their_machine, conv, store_dir):
    shutil.copytree(VERSION_1 / "store", store_dir)
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    mp.configure(on_miss="error")
    with mp.routing():
        assert mp.explain(F.conv2d, conv[0], torch.nn.Parameter(conv[1], False)).chosen == "quick"


@pytest.mark.parametrize("simulation_mode", [False, True])
def test_a_tune_kernel_cache_opens(simulation_mode, their_machine, tmp_path):
    cache = shutil.copy(VERSION_1 / "tune_kernel.jsonl", tmp_path)
    source = "void fill(float *x) { for (int i = 0; i < 4; i++) x[i] = VALUE; }"
    zeros = np.zeros(4, np.float32)
    options = {"answer": [zeros + 2], "cache": cache, "simulation_mode": simulation_mode}
    results, env = mp.tune_kernel("fill", source, 4, [zeros], {"VALUE": [1, 2]}, **options)
    assert [result["VALUE"] for result in (*results, *env["failures"])] == [2, 1]
    assert filecmp.cmp(cache, VERSION_1 / "tune_kernel.jsonl", shallow=False)


def test_a_stored_class_of_sizes_answers_a_new_size(their_machine, store_dir):
    mp.unregister("conv2d", "quick")
    shutil.copytree(RELEASE_0_2 / "store", store_dir)
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    layer, input = mp.Conv2d(16, 16, 1).requires_grad_(False), torch.randn(1, 16, 26, 26)
    mp.configure(on_miss="error")
    (report,) = mp.explain_model(layer, input).reports
    assert report.chosen.startswith("c_planar")


@pytest.mark.parametrize("name", ["optimized", "converted"])
def test_a_model_with_a_plan_or_our_batch_norm_opens(name, their_machine):
    saved = torch.load(RELEASE_0_2 / f"{name}.pt", weights_only=False)
    with torch.no_grad():
        torch.testing.assert_close(saved["model"](saved["input"]), saved["output"])
    if name == "optimized":
        assert "saved with the model" in str(saved["model"].report)
    else:
        assert type(saved["model"][1]).__module__.startswith("megapick")


def test_a_workload_with_attention_and_complex_numbers_opens():
    titles = []
    for job in workload.read(RELEASE_0_2 / "workload.jsonl"):
        with job.instantiated(frozen_weights=False) as problem:
            titles.append(str(problem))
    assert titles == [
        "attention 2x4x70x32 2x4x70x32 +causal float32 cpu",
        "matmul 8x8 8x8 complex64 cpu",
    ]


@pytest.mark.parametrize(
    ("name", "tolerance"), [("convolutions", 1e-5), ("attention", 1e-5), ("int8", 0.03)]
)
@pytest.mark.parametrize("is_same_machine", [True, False])
@pytest.mark.filterwarnings("ignore::megapick.MegapickWarning")  # that it packs its weights again
def test_a_saved_program_gives_its_models_answers(name, tolerance, is_same_machine, request):
    if is_same_machine:
        request.getfixturevalue("their_machine")
    program = mp.load(RELEASE_0_3 / f"{name}.megapick")
    for inputs, expected in torch.load(RELEASE_0_3 / "calls.pt")[name]:
        torch.testing.assert_close(program(*inputs), expected, rtol=0, atol=tolerance)


def test_a_pickled_model_keeps_its_precisions():
    saved = torch.load(RELEASE_0_3 / "optimized.pt", weights_only=False)
    with torch.no_grad():
        torch.testing.assert_close(
            saved["model"](saved["input"]), saved["output"], rtol=0, atol=0.01
        )
    assert "1 int8, 1 int8_weights" in str(saved["model"].report)


def test_a_stored_choice_of_precisions_opens(capsys):
    assert command(capsys, "cache", "import", RELEASE_0_3 / "plan.jsonl")[0] == 0
    entries = plans.read(RELEASE_0_3 / "plan.jsonl")
    (entry,) = (entry for key, entry in entries if key.problem["op"] == "precision")
    (((step,),),) = entry.pins.values()
    layers = PrecisionChoice.from_data(json.loads(step.config)).layers.values()
    assert [layer.precision for layer in layers if layer] == ["bfloat16"]


def test_a_workload_with_precisions_and_attentions_gradient_opens():
    titles = []
    for job in workload.read(RELEASE_0_3 / "workload.jsonl"):
        with job.instantiated(frozen_weights=False) as problem:
            titles.append(str(problem))
    assert titles[1:] == [
        "attention_grad 2x4x140x32 2x4x70x32 +causal float32 cpu",
        "linear 16x128 64x128 +relu float32 as int8 cpu",
        "linear 16x64 32x64 float32 as int8_weights cpu",
    ]


PUBLIC = {
    "addmm": "input mat1 mat2",
    "bmm": "input mat2",
    "clear_algorithm_cache": "",
    "compile_kernel": "kernel_name kernel_source problem_size params",
    "configure": "settings",
    "conv1d": "input weight bias stride padding dilation groups",
    "conv2d": "input weight bias stride padding dilation groups",
    "conv3d": "input weight bias stride padding dilation groups",
    "conv_transpose1d": "input weight bias stride padding output_padding groups dilation",
    "conv_transpose2d": "input weight bias stride padding output_padding groups dilation",
    "conv_transpose3d": "input weight bias stride padding output_padding groups dilation",
    "convert": "model",
    "execution_strategy": "option",
    "explain": "function",
    "explain_model": "model",
    "get_conv_execution_strategy": "",
    "get_execution_strategy": "",
    "get_settings": "",
    "linear": "input weight bias",
    "matmul": "input other transpose_a transpose_b out",
    "mm": "input mat2",
    "optimize": "model example_inputs example_kwargs cuda_graph",
    "options": "settings",
    "register": "operator name reproducible transform supports version",
    "routing": "",
    "set_conv_execution_strategy": "option",
    "set_execution_strategy": "option",
    "stats": "",
    "unregister": "operator name",
    "distributed.tune": "workload_path timeout",
    "tune_kernel": "kernel_name kernel_source problem_size arguments tune_params",
}
PUBLIC |= {  # since 0.2.0
    "convert": "model batch_norm",
    "disable": "",
    "einsum": "",
    "enable": "",
    "optimize": "model example_inputs example_kwargs cuda_graph tolerance dynamic_shapes copy",
    "profile": "",
    "scaled_dot_product_attention": "query key value attn_mask dropout_p is_causal scale",
}
PUBLIC |= {  # since 0.3.0
    "enable": "optimize precision",
    "load": "path",
    "optimize": f"{PUBLIC['optimize']} precision calibration",
    "save": "model path",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_function_keeps_its_arguments(name):
    function = mp.distributed.tune if name == "distributed.tune" else getattr(mp, name)
    released = PUBLIC[name].split()
    assert list(inspect.signature(function).parameters)[: len(released)] == released
