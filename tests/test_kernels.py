"""The C kernels, and the compiling and caching of them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from cases import Case
from support import assert_near, counting, layout, run_python, trials

import megapick as mp
from megapick.algorithms import portable
from megapick.algorithms.compiled import kernel, tiling, winograd
from megapick.algorithms.compiled import shapes as conv_shapes
from megapick.algorithms.compiled.direct import CompiledDirect
from megapick.algorithms.compiled.kernel import FLAGS
from megapick.core import state
from megapick.core.problem import Geometry, MatmulParams
from megapick.dispatch import call_cache
from megapick.runtime import c_compiler, prepared, registry
from megapick.runtime.devices import DEVICES
from megapick.selection import candidates

F32 = torch.float32


def conv(image, weight, layouts=("contiguous", "contiguous"), name="conv2d", **options):
    filters = weight[1] * options.get("groups", 1) if "transpose" in name else weight[0]
    return Case(
        name, [*zip((image, weight), layouts, strict=True), ((filters,), "sliced")], F32, options
    )


def linear(rows, depth, columns, dtype=F32, weight="contiguous"):
    operands = [
        ((*rows, depth), "contiguous"),
        ((columns, depth), weight),
        ((columns,), "contiguous"),
    ]
    return Case("linear", operands, dtype)


LAST = ("last", "last")
# Sizes at and around the edges of vectors, tiles, patches and the image itself.
CASES = [
    ("c_winograd_f43", conv((1, 16, 1, 1), (16, 16, 3, 3), padding=1)),
    ("c_winograd_f43", conv((3, 17, 13, 35), (70, 17, 3, 3), padding=(2, 0))),
    ("c_winograd_f43", conv((2, 33, 21, 9), (31, 33, 3, 3), LAST, padding=5)),
    (
        "c_winograd_f43",
        conv((1, 20, 9, 8), (20, 18, 3, 3), ("sliced", "reversed"), "conv_transpose2d", padding=3),
    ),
    ("c_winograd_f23", conv((2, 40, 7, 7), (48, 40, 3, 3), ("contiguous", "last"), padding=1)),
    ("c_direct", conv((1, 1, 1, 1), (8, 1, 1, 1))),
    ("c_direct", conv((2, 3, 37, 300), (33, 3, 7, 5), stride=2, padding=(3, 4))),
    (
        "c_direct",
        conv((1, 128, 9, 11), (70, 128, 3, 2), LAST, stride=(1, 2), padding=1, dilation=(2, 3)),
    ),
    ("c_direct", conv((3, 19, 5, 7), (65, 19, 1, 1), ("expanded", "odd_ones"))),
    ("c_direct", conv((1, 4, 5, 5), (9, 4, 1, 1), LAST, stride=2, padding=3)),
    ("c_direct", conv((2, 5, 601), (17, 5, 3), name="conv1d", padding=1)),
    ("c_direct", conv((2, 5, 20), (5, 9, 4), name="conv_transpose1d", padding=2, dilation=2)),
    ("c_gemm", linear((3, 11), 128, 35, weight="reversed")),
    ("c_gemm", linear((2,), 1100, 300)),
    ("c_gemm", conv((3, 19, 5, 7), (2, 19, 1, 1), LAST)),
    ("c_gemm", conv((1, 4, 5, 5), (9, 4, 1, 1), LAST, stride=2, padding=3)),
    (
        "c_gemm",
        conv((2, 100, 9, 11), (70, 100, 3, 2), LAST, stride=(1, 2), padding=1, dilation=(2, 3)),
    ),
    ("c_gemm", conv((1, 9, 6, 5), (9, 17, 3, 3), LAST, "conv_transpose2d", padding=1)),
    ("c_depthwise_last", conv((1, 4, 1, 2), (4, 1, 7, 7), LAST, padding=3, groups=4)),
    ("c_depthwise_last", conv((2, 35, 9, 61), (35, 1, 3, 3), LAST, stride=2, padding=1, groups=35)),
    (
        "c_depthwise_last",
        conv((1, 17, 12, 43), (17, 1, 2, 5), LAST, stride=(3, 1), padding=8, dilation=2, groups=17),
    ),
    ("c_depthwise", conv((1, 4, 1, 1), (4, 1, 7, 7), padding=3, groups=4)),
    ("c_depthwise", conv((2, 35, 23, 270), (35, 1, 3, 3), stride=2, padding=1, groups=35)),
    (
        "c_depthwise",
        conv((1, 17, 40, 9), (17, 1, 5, 2), LAST, stride=(3, 1), dilation=2, groups=17),
    ),
    ("c_depthwise", conv((1, 48, 530), (48, 1, 4), name="conv1d", padding=3, groups=48)),
    ("c_depthwise", conv((2, 6, 7, 8), (6, 1, 3, 4), name="conv_transpose2d", padding=1, groups=6)),
    ("c_depthwise", conv((1, 5, 3, 140), (5, 1, 2, 131), groups=5)),
    ("c_depthwise_last", conv((1, 5, 14, 15), (5, 1, 13, 11), LAST, padding=2, groups=5)),
    ("c_direct", conv((1, 131, 4, 5), (9, 131, 2, 2), LAST)),
    ("c_direct", conv((1, 2, 14, 15), (9, 2, 13, 11))),
    ("c_winograd_f43", conv((1, 165, 5, 5), (16, 165, 3, 3))),
    ("c_few_rows", linear((2,), 4099, 3)),
    ("c_few_rows", linear((), 1, 1)),
    ("c_few_rows", linear((13,), 70, 1031, weight="reversed")),
    ("c_few_rows", linear((2, 2), 49, 9, torch.bfloat16)),
    ("c_few_rows", linear((7,), 100, 6, torch.float16, "expanded")),
]
IDS = [f"{name}-{index}" for index, (name, _) in enumerate(CASES)]
PROCESSORS = [{"avx512_f": True}, {"architecture": "x86_64"}, {"architecture": "arm64"}]


@pytest.fixture(autouse=True)
def compiling():
    mp.configure(op_compile=None)


def check(name, case):
    mp.configure(force=name)
    tensors = case.tensors()
    assert mp.explain(case.ours, *tensors, **case.options).chosen.startswith(name)
    actual = case.ours(*tensors, **case.options)
    assert_near(actual, case.in_float64(tensors))
    assert layout(actual) == layout(case.torchs(*tensors, **case.options))


@pytest.mark.parametrize(("name", "case"), CASES, ids=IDS)
def test_a_kernel_agrees_with_float64(name, case):
    check(name, case)


@pytest.mark.parametrize("index", range(1, len(CASES), 2), ids=IDS[1::2])
def test_kernels_with_other_vector_widths_and_threads(index, monkeypatch):
    monkeypatch.setattr(tiling, "capabilities", lambda: PROCESSORS[1 + index // 2 % 2])
    monkeypatch.setattr(tiling, "_PRODUCTS_PER_THREAD", 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        check(*CASES[index])
    finally:
        torch.set_num_threads(threads)


MAIN = """
#include <stdlib.h>
static void *zeros(size_t bytes) {{ return bytes ? calloc(bytes, 1) : NULL; }}
static int32_t in_turn(int64_t first, int64_t end, int64_t grain, Worker *work, void *job) {{
    for (int64_t thread = end; thread-- > first;) work(thread, thread + 1, job);
    return 0;
}}
int main(void) {{
    megapick_parallel_for = in_turn;
    void *weight = zeros({weight}), *packed = zeros({packed});
    {pack}
    run(zeros({input}), packed ? packed : weight, zeros({bias}), NULL, zeros({output}),
        zeros(THREADS * SCRATCH_BYTES));
}}
"""


def run_under_address_sanitizer(name, case, folder, output_shortfall=0):
    problem = mp.explain(case.ours, *case.tensors(), **case.options).problem
    template = registry.sources_for(problem)[name]
    (default,) = template.algorithms(problem)
    build, itemsize = template.build(problem, default._knobs), problem.dtype.itemsize
    main = MAIN.format(
        weight=problem.weight.span * itemsize,
        packed=build.packed_bytes,
        pack="" if build.rearrange or not build.packed_bytes else "pack(weight, packed);",
        input=problem.nbytes(problem.input),
        bias=problem.nbytes(problem.bias),
        output=problem.nbytes(problem.output) - output_shortfall,
    )
    flags = [*FLAGS, *c_compiler.host_flags(), "-O0", "-fsanitize=address"]
    command = [*c_compiler.find().command, *flags, "-o", folder / "program", "-xc", "-"]
    subprocess.run(command, input=default.source(problem) + main, text=True, check=True)
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run(folder / "program", env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("name", "case"), CASES, ids=IDS)
def test_address_sanitizer_finds_nothing(name, case, tmp_path):
    result = run_under_address_sanitizer(name, case, tmp_path)
    assert result.returncode == 0, result.stderr


def test_address_sanitizer_would_find_an_overrun(tmp_path):
    result = run_under_address_sanitizer(*CASES[1], tmp_path, output_shortfall=4)
    assert "heap-buffer-overflow" in result.stderr


IMAGE, PLAIN = [(1, 16, 9, 9), (20, 16, 3, 3), (20,), (1, 20, 7, 7)], Geometry.plain(2)
DEPTHWISE = PLAIN._replace(groups=20), [(1, 20, 9, 9), (20, 1, 3, 3), (20,), (1, 20, 7, 7)]
ROWS = MatmulParams(True), [(3, 40), (20, 40), (20,), (3, 20)]
ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "hardswish": F.hardswish,
}


def fused(name, params, operands, activation):
    mp.configure(force=name)
    op, cpu = "conv" if isinstance(params, Geometry) else "matmul", DEVICES[torch.device("cpu")]
    choice = call_cache.choose(state.current, cpu, op, params, operands, "hashed", activation)
    assert choice.report.chosen.startswith(name)
    return choice.run(*operands)


@pytest.mark.parametrize(
    ("name", "params", "shapes", "activation"),
    [
        ("c_winograd_f43", PLAIN, IMAGE, "relu"),
        ("c_direct", PLAIN, IMAGE, "silu"),
        ("c_gemm", PLAIN, IMAGE, "gelu"),
        ("c_depthwise", *DEPTHWISE, "relu6"),
        ("c_depthwise_last", *DEPTHWISE, "hardswish"),
        ("c_few_rows", *ROWS, "gelu_tanh"),
        *[("onednn_packed_conv", PLAIN, IMAGE[:n], a) for n in (3, 4) for a in ACTIVATIONS],
        *[("onednn_packed_gemm", ROWS[0], ROWS[1][:n], a) for n in (3, 4) for a in ACTIVATIONS],
        ("im2col", PLAIN, IMAGE, "relu"),
        (
            "other_layout>winograd_f23",
            PLAIN,
            [(1, 32, 9, 9), (32, 32, 3, 3), (32,), (1, 32, 7, 7)],
            "gelu",
        ),
    ],
)
def test_bias_residual_and_activation_are_applied(name, params, shapes, activation):
    operands = [torch.randn(shape) for shape in shapes]
    operands = [
        t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t for t in operands
    ]
    operands[-1][(0,) * operands[-1].dim()] = float("nan")
    x, w, b, *residual = (tensor.double() for tensor in operands)
    sums = torch.convolution(x, w, b, *params) if x.dim() == 4 else F.linear(x, w, b)
    expected = ACTIVATIONS[activation](sums + sum(residual)).float()
    actual = fused(name, params, operands, activation)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0, equal_nan=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("processor", PROCESSORS[::2])
def test_an_activation_is_right_over_the_whole_range(activation, processor, monkeypatch):
    monkeypatch.setattr(tiling, "capabilities", lambda: processor)
    sizes = torch.cat([torch.logspace(-30, 30, 300), torch.linspace(0, 12, 1700)])
    x = torch.cat([sizes, -sizes, torch.tensor([float("nan")])])[:, None]
    actual = fused("c_gemm", MatmulParams(True), [x, torch.ones(1, 1), None], activation)
    expected = ACTIVATIONS[activation](x.double()).float()
    torch.testing.assert_close(actual, expected, atol=4e-7, rtol=6e-7, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "weight"), [("c_winograd_f43", (24, 16, 3, 3)), ("c_depthwise", (16, 1, 3, 3))]
)
def test_the_input_gradient_is_served_too(name, weight):
    mp.configure(force=name)
    x, w, groups = (
        torch.randn(2, 16, 9, 10, requires_grad=True),
        torch.randn(weight),
        16 // weight[1],
    )
    output = mp.conv2d(x, w, padding=1, groups=groups)
    assert mp.explain(output.backward, output.detach()).chosen.startswith(name)
    assert_near(
        x.grad, torch.nn.grad.conv2d_input(x.shape, w, output.detach(), padding=1, groups=groups)
    )


def test_a_packed_filter_is_not_stale():
    mp.configure(force="c_winograd_f43")
    x, w = torch.randn(1, 16, 8, 8), torch.randn(16, 16, 3, 3)
    before = mp.conv2d(x, w)
    w.data.neg_()
    assert torch.equal(mp.conv2d(x, w), -before)


@pytest.fixture
def compiler_runs(tmp_path, monkeypatch):
    """Counts how often the compiler is started."""
    script, log = tmp_path / "counting-cc", tmp_path / "runs"
    script.write_text(f'#!/bin/sh\necho >> "{log}"\nexec "{shutil.which("cc")}" "$@"\n')
    script.chmod(0o755)
    log.touch()
    monkeypatch.setenv("CC", str(script))
    return lambda: len(log.read_text())


@pytest.fixture
def tuned(clock):
    registry.add(CompiledDirect())
    x, w = torch.randn(1, 3, 12, 12), torch.randn(16, 3, 3, 3)
    return lambda: mp.explain(mp.conv2d, x, w)


def kernels(report):
    return [trial for trial in report.trials if trial.attributes.compiled]


def test_op_compile_false_starts_no_compiler(tuned, compiler_runs):
    mp.configure(op_compile=False)
    assert [trial.reason for trial in kernels(tuned())] == ["compiled, and op_compile is off"]
    assert compiler_runs() == 0


def test_a_quick_problem_is_compiled_only_on_request(tuned, clock, compiler_runs):
    clock.torch_seconds = 50e-6
    assert "under 100 us" in kernels(tuned())[0].reason
    with counting() as change, mp.execution_strategy("PROFILE_REPRODUCIBLE"):
        tuned()
    assert (compiler_runs(), change.profiled) == (0, 0)
    mp.configure(op_compile=True)
    assert len([trial for trial in kernels(tuned()) if trial.is_verified]) == compiler_runs() > 1


def test_without_a_compiler_explain_says_so_and_one_found_later_is_used(tuned, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    report = tuned()
    assert (report.chosen, trials(report)["torch"].status) == ("torch", "ok")
    assert "no C compiler was found (looked for no-such-compiler)" in kernels(report)[0].reason
    monkeypatch.delenv("CC")
    mp.clear_algorithm_cache()
    assert kernels(tuned())[0].is_verified


def test_a_warm_start_compiles_nothing_and_a_damaged_object_is_rebuilt(compiler_runs, store_dir):
    def start():
        code = """
            mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
            x, w = torch.ones(1, 3, 12, 12), torch.ones(16, 3, 3, 3)
            print(mp.explain(mp.conv2d, x, w).chosen[:8], mp.conv2d(x, w).mean().item())
        """
        before = compiler_runs()
        assert (
            run_python(code, MEGAPICK_FORCE="c_direct", MEGAPICK_OP_COMPILE="") == "c_direct 27.0"
        )
        return compiler_runs() - before

    assert start() >= 1
    assert start() == 0
    for path in store_dir.rglob("*.so"):
        path.write_bytes(path.read_bytes()[:5000])
    assert start() == 1
    assert (store_dir / "kernels").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("compiler", ["cc", "clang"])
def test_a_compiler_without_openmp_serves_and_no_second_pool_is_loaded(compiler, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    script = tmp_path / "like-apples"
    script.write_text(f'#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec {compiler} "$@"\n')
    script.chmod(0o755)
    code = """
        def pools():
            return {line.split()[-1] for line in open("/proc/self/maps") if "omp" in line}
        torch.set_num_threads(2)
        x, w, before = torch.ones(1, 3, 66, 66), torch.ones(16, 3, 3, 3), pools()
        print(mp.explain(mp.conv2d, x, w).chosen[:8], *mp.conv2d(x, w).unique().tolist())
        print(not any("libomp" in name or "libgomp" in name for name in pools() - before))
    """
    settings = {"CC": str(script), "MEGAPICK_FORCE": "c_direct", "MEGAPICK_OP_COMPILE": ""}
    assert run_python(code, **settings).split() == ["c_direct", "27.0", "True"]


def test_a_folder_that_others_can_write_to_is_not_used(store_dir):
    (store_dir / "kernels").mkdir(parents=True)
    (store_dir / "kernels").chmod(0o777)
    with pytest.warns(mp.MegapickWarning, match="others can write"):
        assert c_compiler.load("int answer(void) { return 42; }", []).answer() == 42
    assert not list(store_dir.rglob("*.so"))


def test_stored_knobs_never_become_code():
    problem = mp.explain(mp.conv2d, torch.ones(1, 3, 9, 9), torch.ones(16, 3, 3, 3)).problem
    (step,) = candidates.by_name(problem, "c_direct")[0].plan
    with pytest.raises(ValueError, match="invalid literal"):
        prepared.build(
            problem, (step._replace(config=step.config.replace(": ", ': "f()", "_": ', 1)),)
        )


@pytest.mark.parametrize("module", [kernel, conv_shapes, tiling, winograd, portable.winograd])
def test_a_kernels_version_covers_its_python(module, tmp_path, monkeypatch):
    before, edited = winograd.CompiledWinograd(4).version, tmp_path / "edited.py"
    edited.write_text(Path(module.__file__).read_text() + "LANES = 3\n")
    monkeypatch.setattr(module, "__file__", str(edited))
    monkeypatch.setattr(kernel, "_version", kernel._version.__wrapped__)
    assert winograd.CompiledWinograd(4).version != before


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
def test_a_winners_new_version_answers_where_nothing_may_be_tuned(
    strategy, tuned, clock, monkeypatch
):
    mp.set_execution_strategy(strategy)
    prepare = kernel.Kernel.prepare

    def quick(self, problem):
        run = prepare(self, problem)
        return lambda *operands: clock.charge(2e-4) or run(*operands)

    monkeypatch.setattr(kernel.Kernel, "prepare", quick)
    before = tuned().chosen
    monkeypatch.setattr(CompiledDirect, "version", "later")
    mp.configure(on_miss="error")
    with counting() as change:
        assert tuned().chosen == before != "torch"
    assert change.profiled == 0
