"""The C kernels, and the compiling and caching of them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from cases import Case
from support import ACTIVATIONS, ROOT, assert_near, counting, layout, run_python, trials

import megapick as mp
from megapick import cli
from megapick.algorithms.compiled import (
    blocking,
    kernel,
    library,
    shapes,
    targets,
    versions,
    winograd,
)
from megapick.algorithms.compiled.gemm import Direct
from megapick.algorithms.compiled.library import BUILT
from megapick.core import operators, state
from megapick.core.problem import Geometry, MatmulParams
from megapick.dispatch import call_cache
from megapick.runtime import c_compiler, layouts, prepared, registry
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
    *(
        ("c_direct", conv((2, channels, 5, 37), (20, channels, 1, 1), layouts, stride=(2, stride)))
        for channels in (1, 19)
        for layouts in (LAST, ("contiguous",) * 2)
        for stride in (2, 3)
    ),
    ("c_winograd_f43", conv((1, 16, 1, 1), (16, 16, 3, 3), padding=1)),
    ("c_winograd_f43", conv((3, 17, 13, 35), (70, 17, 3, 3), padding=(2, 0))),
    ("c_winograd_f43", conv((2, 33, 21, 9), (31, 33, 3, 3), LAST, padding=5)),
    (
        "c_winograd_f43",
        conv((1, 20, 9, 8), (20, 18, 3, 3), ("sliced", "reversed"), "conv_transpose2d", padding=3),
    ),
    ("c_winograd_f43", conv((2, 17, 23, 150), (20, 17, 5, 10), stride=2, padding=(1, 3))),
    ("c_winograd_1d", conv((2, 33, 75), (31, 33, 3), name="conv1d", padding=1)),
    ("c_winograd_1d", conv((1, 16, 15, 9), (24, 16, 5, 5), LAST, padding=2)),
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
    ("c_direct", conv((1, 6, 4, 5, 6), (8, 3, 2, 3, 3), name="conv3d", padding=1, groups=2)),
    ("c_gemm", conv((2, 9, 5, 6), (9, 17, 1, 4), LAST, "conv_transpose2d", stride=2)),
    ("c_few_rows", linear((2,), 4099, 3)),
    ("c_few_rows", linear((), 1, 1)),
    ("c_few_rows", linear((1,), 300, 1031, torch.bfloat16)),
    ("c_few_rows", linear((13,), 70, 1031, weight="reversed")),
    ("c_few_rows", linear((2, 2), 49, 9, torch.bfloat16)),
    ("c_few_rows", linear((7,), 100, 6, torch.float16, "expanded")),
    ("c_planar", conv((1, 1, 1, 1), (4, 1, 1, 1))),
    ("c_planar", conv((2, 3, 37, 300), (33, 3, 7, 5), stride=2, padding=(3, 4))),
    ("c_planar", conv((3, 38, 5, 7), (200, 19, 1, 1), ("expanded", "sliced"), groups=2)),
    ("c_planar", conv((1, 4, 5, 5), (9, 4, 1, 1), stride=3, padding=3)),
    ("c_planar", conv((2, 5, 2601), (17, 5, 3), name="conv1d", dilation=2)),
    ("c_winograd_1d", conv((2, 257, 91), (260, 257, 3), name="conv1d", stride=2)),
    # The channels pass in chunks.
    ("c_winograd_f25", conv((2, 129, 7, 41), (128, 129, 5, 5), padding=2)),
    ("c_winograd_f23", conv((1, 200, 9, 8), (127, 200, 3, 3), LAST, padding=1)),
    ("c_winograd_f34", conv((1, 2048, 5, 6), (17, 2048, 4, 4))),
    ("c_winograd_1d", conv((3, 300, 50), (100, 300, 3), name="conv1d")),
    ("c_winograd_f25", conv((2, 33, 7, 41), (20, 33, 5, 5), padding=2)),
    ("c_winograd_f25", conv((1, 16, 9, 8), (16, 17, 5, 5), LAST, "conv_transpose2d", padding=1)),
    ("c_winograd_f34", conv((1, 17, 11, 59), (70, 17, 7, 4), LAST, padding=(3, 1))),
    # With few channels, the pieces share vectors.
    *(
        (name, conv((2, 3, 37, 151), (20, 3, 7, 7), layouts, stride=2, padding=(3, 8)))
        for name in ("c_winograd_f34", "c_winograd_f43")
        for layouts in (LAST, ("contiguous",) * 2)
    ),
    ("c_winograd_f43", conv((1, 1, 21, 190), (32, 1, 5, 20), stride=2)),
    ("c_winograd_f43", conv((1, 3, 67, 70), (16, 3, 11, 11), stride=4, padding=2)),
    ("c_winograd_f43", conv((1, 5, 4, 9, 9), (16, 5, 3, 3, 3), name="conv3d", padding=1)),
    ("c_winograd_1d", conv((2, 1, 400), (17, 1, 251), name="conv1d", padding=125)),
    ("c_direct", conv((2, 19, 7, 6), (20, 19, 1, 1), stride=2, padding=(3, 4))),
    ("c_direct", conv((2, 19, 1, 6), (20, 19, 1, 1), stride=2, padding=(1, 4))),
]
IDS = [f"{name}-{index}" for index, (name, _) in enumerate(CASES)]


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


@pytest.mark.parametrize("index", [2, 7, 16, 19, 22, 35, 41], ids=IDS.__getitem__)
def test_a_kernel_compiled_for_one_size_gives_the_same_bits(index, compiler_runs):
    name, case = CASES[index]
    tensors = case.tensors()
    problem = mp.explain(case.ours, *tensors, **case.options).problem
    source = registry.sources_for(problem)[name]
    usual, compiled = (kernel.Configured(source, kernel.Knobs(compiled=n)) for n in (0, 1))
    assert torch.equal(usual.prepare(problem)(*tensors), compiled.prepare(problem)(*tensors))
    assert compiler_runs() == 1


IMAGE, PLAIN = [(1, 16, 9, 9), (20, 16, 3, 3), (20,), (1, 20, 7, 7)], Geometry.plain(2)
DEPTHWISE = PLAIN._replace(groups=20), [(1, 20, 9, 9), (20, 1, 3, 3), (20,), (1, 20, 7, 7)]
ROWS = MatmulParams(True), [(3, 40), (20, 40), (20,), (3, 20)]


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
def test_an_activation_is_right_over_the_whole_range(activation):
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


def test_a_transposed_convolution_whose_outputs_meet_no_input_is_left_to_others():
    mp.configure(force="c_direct")
    x, w = torch.ones(1, 4, 2), torch.ones(4, 4, 3)
    options = {"stride": 2, "padding": 3, "dilation": 2}
    assert mp.explain(mp.conv_transpose1d, x, w, **options).chosen == "torch"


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
    registry.add(Direct())
    x, w = torch.randn(1, 3, 12, 12), torch.randn(16, 3, 3, 3)
    return lambda: mp.explain(mp.conv2d, x, w)


@pytest.mark.parametrize("op_compile", [None, False])
def test_the_library_serves_and_no_compiler_starts(op_compile, tuned, compiler_runs):
    mp.configure(op_compile=op_compile, force="c_*")
    assert tuned().chosen.startswith("c_direct")
    assert compiler_runs() == 0


def test_a_kernel_for_one_size_serves_only_under_op_compile(tuned):
    mp.configure(op_compile=True, force="c_*")
    assert trials(tuned())["c_direct:compiled"].is_verified
    mp.configure(op_compile=None)
    assert "only op_compile=True" in trials(tuned())["c_direct:compiled"].reason


def test_without_a_library_or_a_compiler_one_warning_says_so(bare, tuned, monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(mp.MegapickWarning, match="no C compiler at install") as caught:
        report, _ = tuned(), mp.linear(torch.ones(2, 2), torch.ones(2, 2))
    assert (list(trials(report)), len(caught)) == (["torch"], 1)
    cli.main(["doctor"])
    assert "missing, since there was no C compiler" in capsys.readouterr().out
    monkeypatch.delenv("CC")
    mp.clear_algorithm_cache()
    assert trials(tuned())["c_direct:any_size"].is_verified


def test_op_compile_false_does_not_build_the_library(bare, tuned, compiler_runs):
    mp.configure(op_compile=False)
    with pytest.warns(mp.MegapickWarning, match="op_compile=False forbids"):
        tuned()
    assert compiler_runs() == 0


def test_a_bare_checkout_builds_once_and_then_needs_no_compiler(
    bare, tuned, compiler_runs, store_dir, monkeypatch
):
    def start():
        state.process[BUILT].clear()
        mp.configure(force="c_direct")
        assert tuned().chosen == "c_direct:any_size"
        return compiler_runs()

    assert (start(), start()) == (1, 1)
    (path,) = store_dir.rglob("*.so")
    damaged = path.read_bytes()[:5000]
    path.unlink()  # this process has it mapped
    path.write_bytes(damaged)
    assert start() == 2
    monkeypatch.setenv("CC", "no-such-compiler")
    assert start() == 2
    assert (store_dir / "kernels").stat().st_mode & 0o777 == 0o700


def test_an_edited_source_does_not_run_the_installed_binary(monkeypatch):
    edited = targets.source() + "// edited"
    monkeypatch.setattr(targets, "source", lambda: edited)
    assert library.installed.__wrapped__(library.target()) is None


def test_an_install_without_a_compiler_succeeds(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "no-such-compiler" in done.stderr) == (0, True)


def test_no_second_pool_of_threads_is_loaded():
    code = """
        def pools():
            return {line.split()[-1] for line in open("/proc/self/maps") if "omp" in line}
        torch.set_num_threads(2)
        x, w, before = torch.ones(1, 3, 66, 66), torch.ones(16, 3, 3, 3), pools()
        print(mp.explain(mp.conv2d, x, w).chosen[:8], *mp.conv2d(x, w).unique().tolist())
        print(not any("libomp" in name or "libgomp" in name for name in pools() - before))
    """
    assert run_python(code, MEGAPICK_FORCE="c_direct").split() == ["c_direct", "27.0", "True"]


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
        prepared.build(problem, (step._replace(config='{"blocks": "f()", "compiled": 1}'),))


@pytest.mark.parametrize("name", ["c_direct", "c_direct:*"])
def test_a_kernel_is_forced_and_denied_by_its_name_or_a_pattern(name):
    x, w = torch.randn(1, 3, 9, 9), torch.randn(16, 3, 3, 3)
    with mp.options(force=name):
        assert mp.explain(mp.conv2d, x, w).chosen.startswith("c_direct:")
    with mp.options(force="c_d*", deny=name):
        assert mp.explain(mp.conv2d, x, w).chosen == "torch"


def test_a_step_of_the_first_release_runs_its_successor():
    x, w = torch.randn(1, 3, 9, 9), torch.randn(16, 3, 3, 3)
    problem = mp.explain(mp.conv2d, x, w).problem
    (step,) = candidates.by_name(problem, "c_direct")[0].plan
    knobs = '{"ROWS": 7, "VECTORS": 1, "PATCH_KIB": 32}'
    old = step._replace(name="c_direct:rows7_vectors1_patch_kib32", config=knobs)
    assert_near(prepared.build(problem, (old,))(x, w, None), F.conv2d(x, w))


@pytest.mark.parametrize("module", [kernel, shapes, blocking, winograd])
def test_a_kernels_version_covers_its_python(module, tmp_path, monkeypatch):
    before, edited = winograd.Winograd(4, 4).version, tmp_path / "edited.py"
    edited.write_text(Path(module.__file__).read_text() + "LANES = 3\n")
    monkeypatch.setattr(module, "__file__", str(edited))
    assert winograd.Winograd(4, 4).version != before


@pytest.mark.parametrize("strategy", ["PROFILE", "PROFILE_REPRODUCIBLE"])
def test_a_winners_new_version_answers_where_nothing_may_be_tuned(
    strategy, tuned, kernels_take, monkeypatch
):
    mp.set_execution_strategy(strategy)
    kernels_take(2e-4)
    before = tuned().chosen
    monkeypatch.setattr(Direct, "version", "later")
    mp.configure(on_miss="error")
    with counting() as change:
        assert tuned().chosen == before != "torch"
    assert change.profiled == 0


@pytest.mark.parametrize("filters", [128, 144])
def test_winograds_scratch_does_not_grow_with_the_image(filters):
    def scratch_bytes(side):
        x, w = torch.empty(1, 512, side, side), torch.empty(filters, 512, 9, 9)
        specs = [layouts.spec_of(tensor, cpu) for tensor in (x, w)]
        problem = operators.make_problem(
            "conv", Geometry.plain(2), [*specs, None], F32, cpu, "hashed"
        )
        algorithm = kernel.Configured(winograd.Winograd(4, 4), kernel.Knobs())
        return algorithm.bound(problem).scratch_bytes / problem.flags.threads

    cpu = DEVICES[torch.device("cpu")]
    assert max(map(scratch_bytes, (32, 84, 300))) < 16 << 20


@pytest.mark.parametrize(
    ("name", "code", "commented", "changed"),
    [
        ("k.c", 'f("a//b", 1);', '// why\n\nf("a//b", 1);  // "so"\n', 'f("a//b", 2);'),
        ("k.py", 'f("a#b", 1)', '"""A "b".\n"""\n# why\nf("a#b", 1)  # so\n', 'f("a#b", 2)'),
    ],
)
def test_a_version_changes_with_the_code_and_not_with_a_comment(
    name, code, commented, changed, tmp_path
):
    def version(text):
        (tmp_path / name).write_text(text)
        return versions._digest_of_code.__wrapped__(tmp_path / name)

    assert version(code) == version(commented) != version(changed)
