"""Every kernel on random problems against float64: sanitized, by clang, and for each processor."""

import contextlib
import itertools
import os
import shutil
import struct
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import narrow_cases
import pytest
import torch
import torch.nn.functional as F
from cases import LAYOUTS, make_tensor
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import ACTIVATIONS, assert_near

import megapick as mp
from megapick.algorithms.compiled import (
    attention,
    batch_norm,
    between,
    blocking,
    contract,
    elementwise,
    hashing,
    interleaved,
    kernel,
    library,
    packing_gemm,
    targets,
    tiny_products,
    weight_gradient,
)
from megapick.core import operators, state
from megapick.core.problem import AttentionParams, Geometry, MatmulParams, NormParams, TensorSpec
from megapick.runtime import layouts, packing
from megapick.runtime.devices import DEVICES
from megapick.runtime.devices.cpu import capabilities

CPU = DEVICES[torch.device("cpu")]
ALL_KERNELS = {s.name: s for s in state.process.sources.values() if isinstance(s, kernel.Kernel)}
KERNELS = {name: one for name, one in ALL_KERNELS.items() if not one.takes_narrow}
GRADIENTS = {
    s.name: s
    for s in state.process.sources.values()
    if isinstance(s, weight_gradient.WeightGradient)
}
ROUNDING = "c_gemm_rounding"
PAIRS = ("c_gemm_bfloat16", "c_direct_bfloat16", ROUNDING)
HAS_PAIRS = library.target() == targets.AVX512 and capabilities().get("avx512_bf16")
BETWEEN = ("max_pool", "mean", "resample", "layer_norm", "rms_norm", "group_norm", "softmax")
SANITIZED = ("-O0", "-fsanitize=address", "-DSANITIZED")
# The target, the compiler, more flags, and an emulator.
BUILDS = {
    "AVX-512, sanitized": (targets.AVX512, "cc", SANITIZED, ()),
    "AVX2, sanitized": (targets.AVX2, "cc", SANITIZED, ()),
    "AVX2": (targets.AVX2, "cc", (), ()),
    "clang": (library.target(), "clang", (), ()),
    "NEON": (targets.NEON, "aarch64-linux-gnu-gcc", ("-static",), ("qemu-aarch64",)),
}


def as_read(operand, tensor):
    tensor = layouts.laid_out(tensor, operand.layout) if operand.layout else tensor
    return operand.convert(tensor) if operand.convert else tensor


class Program:
    def __init__(self, name, folder, monkeypatch):
        self.target, compiler, flags, emulator = BUILDS[name]
        if not all(map(shutil.which, (compiler, *emulator))):
            pytest.skip(f"needs {compiler} {' '.join(emulator)}")
        is_native = self.target in targets.of_this_architecture()
        if not (emulator or (is_native and self.target.lanes <= library.target().lanes)):
            pytest.skip(f"needs {self.target.name}")
        names = {
            *BETWEEN,
            "elementwise",
            "attention",
            "few_queries",
            "attention_gradient",
            "tiny_products",
            *(k.name[2:] for k in ALL_KERNELS.values()),
        }
        names |= {"packing_gemm", "double_gemm", *(name[2:] for name in GRADIENTS)}
        names |= {"batch_norm", "batch_norm_grad", "hash", "interleaved", "interleaved_gradient"}
        entries = {f"KERNEL({name})" for name in names}
        entries |= {f"PACKER({k.packer})" for k in KERNELS.values() if k.packer}
        listing = "#define EACH_EXPORTED " + " ".join(entries)
        driver = Path(__file__).with_name("kernel_driver.c").read_text()
        flags = [*targets.FLAGS, *self.target.flags, *flags, "-o", folder / "program"]
        source = f"{targets.source()}{listing}\n{driver}"
        subprocess.run([compiler, *flags, "-xc", "-", "-lm"], input=source, text=True, check=True)
        self._command, self._patch = [*emulator, folder / "program"], monkeypatch

    @contextlib.contextmanager
    def targeted(self):
        installed = library.load()
        with self._patch.context() as patch:
            patch.setattr(library, "target", lambda: self.target)
            patch.setattr(library, "load", lambda: installed)
            yield

    def run(self, names, function, tensors, output, dtype, shortfall=0):
        given = [bytes(function.arguments)]
        given += [b"" if t is None else bytes(packing.bytes_of(t)) for t in tensors]
        data = b"".join(struct.pack("q", len(part)) + part for part in given)
        data += struct.pack("q", output.numel * dtype.itemsize - shortfall)
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
        done = subprocess.run(
            [*self._command, *names], input=data, env=environment, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        return torch.frombuffer(bytearray(done.stdout), dtype=dtype).as_strided(*output[:2])

    def call(self, algorithm, problem, operands, bias=None, name=None):
        with self.targeted():
            call = algorithm.prepare(problem)
            call = algorithm.spans_call(problem) if hasattr(algorithm, "spans_call") else call
        tensors = [one and as_read(one, operands[one.place]) for one in call.inputs]
        tensors[2] = tensors[2] if bias is None else bias
        sizes = call.output, call.dtype
        return self.run([name or algorithm.name[2:]], call.function, tensors, *sizes)

    def solve(self, source, algorithm, problem, operands, shortfall=0):
        with self.targeted():
            lowered = source.lowered(problem)
            phases, packed = algorithm.arguments(problem), source.packed_bytes(problem)
        input, weight = (operands[place] for place in lowered.operands)
        if packed and not source.packer:
            weight = source.weight_operand(problem, phases).convert(weight)
        weight = source.for_packer(problem, weight)
        if source.name == "c_planar" and not packed:
            weight = weight.contiguous()
        bias, residual = [*operands[2:], None][:2]
        tensors = layouts.laid_out(input, lowered.input), weight, bias, residual
        names = [source.name[2:], *filter(None, [packed and source.packer])]
        function = library.bind(names[0], phases).function
        return self.run(names, function, tensors, problem.output, problem.dtype, shortfall)


THREADS = st.integers(1, 7) | st.integers(8, 64)
COUNTS = st.sampled_from([1, 3, 4, 8, 15, 16, 17, 33, 48, 64, 70, 131, 150])


@st.composite
def convolutions(draw, name):
    is_winograd, is_depthwise = "winograd" in name, "depthwise" in name
    rank = draw(
        st.sampled_from([2, 2, 3])
        if "winograd_f" in name or "winograd_g" in name
        else st.integers(1, 3)
    )

    def per_axis(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    groups = draw(COUNTS if is_depthwise else st.sampled_from([1, 1, 1, 2, 3]))
    least = 16 if is_winograd else 1
    channels, filters = (1 if is_depthwise else max(least, draw(COUNTS)) for _ in range(2))
    if is_winograd and name in KERNELS and groups == 1 and draw(st.booleans()):
        channels = draw(st.sampled_from([1, 3, 4, 7, 13, 15, 129, 200]))  # few, or in chunks
    if name == "c_stencil":
        groups, (channels, filters) = draw(COUNTS), (draw(st.integers(1, 4)) for _ in "cf")
    window = per_axis(*[(1, 2, 3, 5, 7, 40, 140), (1, 1, 3, 3, 5, 7, 12), (1, 2, 3)][rank - 1])
    stride, dilation = per_axis(1, 1, 1, 2, 3), per_axis(1, 1, 1, 2, 3)
    if is_winograd:
        # Taps and strides at which the pieces save enough.
        taps = {"c_winograd_f25": 5, "c_winograd_f34": 4}.get(name, 3)
        whole = [*[(taps, 1)] * 3, (2 * taps, 2), (3 * taps, 1)]
        axes = per_axis(*whole, (2, 1), (4, 1), (5, 1), (4, 2), (5, 2), (8, 3), (11, 2))
        axes = (*((min(k, 2), s) for k, s in axes[:-2]), *axes[-2:])
        if name in GRADIENTS:
            axes = (*[(1, 2)] * (rank - 2), (3, 1), (3, 1))
        dilation, (window, stride) = (1,) * rank, zip(*axes, strict=True)
    padding, is_transposed = per_axis(0, 0, 1, 3), draw(st.integers(0, 3)) == 0
    is_transposed &= name not in PAIRS and not (is_winograd and max(stride) > 1)
    extra = tuple(draw(st.integers(0, step - 1)) * is_transposed for step in stride)
    geometry = Geometry(stride, padding, dilation, is_transposed, extra, groups)
    sizes = per_axis(*[(1, 9, 70, 600), (1, 2, 7, 18, 40, 75), (1, 3, 9)][rank - 1])
    if not is_transposed:
        sizes = [n + gap * (k - 1) for n, gap, k in zip(sizes, dilation, window, strict=True)]
    weight = (groups * channels, filters) if is_transposed else (groups * filters, channels)
    input, weight = (draw(st.integers(1, 3)), groups * channels, *sizes), (*weight, *window)
    assume(min(operators.convolution.output_shape(input, weight, geometry)) > 0)
    is_last = name in ("c_gemm", "c_gemm_bfloat16", ROUNDING, "c_depthwise_last")
    is_last = is_last or (name not in ("c_planar", "c_stencil") and draw(st.booleans()))
    layout = "last" if is_last else draw(st.sampled_from(LAYOUTS))
    dtypes = [torch.float32, *[torch.bfloat16] * (name == "c_depthwise_last")]
    return geometry, (input, layout), weight, groups * filters, draw(st.sampled_from(dtypes))


@st.composite
def products(draw, name):
    rows, columns = draw(st.just(1) | st.integers(1, 20) | COUNTS), draw(COUNTS | st.just(467))
    depth, is_linear = draw(COUNTS | st.sampled_from([300, 2100, 4500])), draw(st.booleans())
    dtypes = [torch.float32, *[torch.float16, torch.bfloat16] * (name == "c_few_rows")]
    weight = (columns, depth) if is_linear else (depth, columns)
    input = ((rows, depth), "contiguous")
    return MatmulParams(is_linear), input, weight, columns, draw(st.sampled_from(dtypes))


def doubled(shape, axis):
    return tuple(size * (1 + (i == axis % len(shape))) for i, size in enumerate(shape))


@st.composite
def problems(draw, name):
    is_product = name == "c_few_rows" or ("c_gemm" in name and draw(st.booleans()))
    params, input, weight, filters, dtype = draw((products if is_product else convolutions)(name))
    if name == "c_direct_bfloat16":
        dtype = torch.bfloat16
    elif name in PAIRS:
        dtype, (shape, layout) = dtype if name == ROUNDING else torch.bfloat16, input
        axis, inner = (-1, int(params.transposed)) if is_product else (1, 1)
        input, weight = (doubled(shape, axis), layout), doubled(weight, inner)
    assume(torch.Size(input[0]).numel() * torch.Size(weight).numel() < 1e8 * weight[1])
    torch.manual_seed(0)
    operands = [
        make_tensor(*input, dtype),
        make_tensor(weight, draw(st.sampled_from(LAYOUTS)), dtype),
    ]
    thirds = [None, torch.randn(filters).to(dtype)]
    if dtype != torch.float32 and params != MatmulParams(transposed=False):
        thirds.append(torch.randn(2, filters))
    operands.append(thirds[draw(st.integers(0, len(thirds) - 1))])
    specs = [None if t is None else layouts.spec_of(t, CPU) for t in operands]
    activation = draw(st.none() | st.sampled_from(list(ACTIVATIONS)))
    op = "matmul" if is_product else "conv"
    problem = operators.make_problem(op, params, specs, dtype, CPU, "hashed", activation)
    if input[1] == "last" or name == "c_direct_bfloat16":  # whatever torch would give
        problem = replace(problem, output=TensorSpec.dense(problem.output.shape, True))
    if draw(st.booleans()):
        operands.append(layouts.allocate(problem, problem.output).normal_())
        problem = replace(problem, operands=(*problem.operands, problem.output))
    problem = replace(problem, flags=problem.flags._replace(threads=draw(THREADS)))
    if name == ROUNDING:
        problem = replace(problem, flags=problem.flags._replace(precision="bf16"))
    assume(KERNELS[name].supports(problem) and operators.sizes.work(problem) < 3e7)
    return problem, operands, kernel.Knobs(draw(st.sampled_from([10, 50, 100, 200])))


def in_float64(problem, operands):
    wide = [None if t is None else t.double().contiguous() for t in operands]
    sums = operators.torch_runner(problem.unfused)(*wide[:2], wide[2] if problem.bias else None)
    if problem.scaling:
        scale, shift = wide[2].view(2, -1, *[1] * (sums.dim() - 2))
        sums = sums * scale + shift
    sums = sums + sum(wide[3:])
    return ACTIVATIONS[problem.activation](sums) if problem.activation else sums


def on_one_thread(problem):
    return replace(problem, flags=problem.flags._replace(threads=1))


def check_layers(name, program):
    @settings(max_examples=settings().max_examples // (2 if program else 1))
    @given(problems(name))
    def check(drawn):
        problem, operands, knobs = drawn
        algorithm = kernel.Configured(KERNELS[name], knobs)
        actual = installed = algorithm.prepare(problem)(*operands)
        assert torch.equal(algorithm.prepare(on_one_thread(problem))(*operands), actual)
        if program:
            actual = program.solve(KERNELS[name], algorithm, problem, operands)
            assert program.target != library.target() or torch.equal(actual, installed)
        if name == ROUNDING:
            operands = [t.bfloat16() for t in operands[:2]] + operands[2:]
        assert_near(actual, in_float64(problem, operands))

    check()


DTYPES = st.sampled_from(elementwise.DTYPES)


def on_threads(draw, op, params, operands):
    specs = [None if t is None else layouts.spec_of(t, CPU) for t in operands]
    problem = operators.make_problem(op, params, specs, operands[0].dtype, CPU, "changing")
    return replace(problem, flags=problem.flags._replace(threads=draw(THREADS)))


def check_weight_gradients(name, program):
    @settings(max_examples=settings().max_examples // (3 if program else 1))
    @given(convolutions(name), st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS), st.data())
    def check(drawn, weight_layout, grad_layout, data):
        geometry, (image, layout), weight, filters, _ = drawn
        dtype = torch.float32 if "winograd" in name else data.draw(DTYPES)
        features = operators.convolution.output_shape(image, weight, geometry)
        assume(torch.Size(features).numel() * torch.Size(weight).numel() < 3e7 * filters)
        torch.manual_seed(0)
        given = (features, grad_layout), (image, layout), (weight, weight_layout)
        operands = [make_tensor(*one, dtype) for one in given]
        problem = on_threads(data.draw, "conv_weight_grad", geometry, operands)
        assume(GRADIENTS[name].supports(problem))
        call, bias = GRADIENTS[name].prepare(problem), torch.empty(filters, dtype=dtype)
        actual = call(*operands)
        if call.sums:
            assert torch.equal(call.with_inputs((*call.inputs[:2], bias, None))(*operands), actual)
            assert_near(bias, operands[0].double().transpose(0, 1).flatten(1).sum(1))
        if program:
            actual = program.call(GRADIENTS[name], problem, operands, bias if call.sums else None)
        wide = (t.double().contiguous() for t in operands)
        assert_near(actual, operators.torch_runner(problem)(*wide))

    check()


def check_interleaved(program):
    names = st.sampled_from(["c_direct", "c_stencil", "c_depthwise"])
    dtypes = st.sampled_from([torch.float32, torch.float64, *library.FLOATS])
    ops = st.sampled_from(["conv", "conv_input_grad", "conv_weight_grad"])

    @settings(max_examples=settings().max_examples * (1 if program else 4))
    @given(names.flatmap(convolutions), st.sampled_from([1, 2, 17, 40]), dtypes, ops, st.data())
    def check(drawn, batch, dtype, op, data):
        geometry, (image, layout), weight, filters, _ = drawn
        image = (batch, *image[1:])
        features = operators.convolution.output_shape(image, weight, geometry)
        assume(torch.Size(features).numel() * torch.Size(weight).numel() < 1e7 * filters)
        assume(torch.Size(features).numel() + torch.Size(image).numel() < 1e6)
        torch.manual_seed(0)
        shapes = [image, weight, (filters,)] if op == "conv" else [features, image, weight]
        lying = [layout, *(data.draw(st.sampled_from(LAYOUTS)) for _ in range(2))]
        operands = [make_tensor(*one, dtype) for one in zip(shapes, lying, strict=True)]
        problem = on_threads(data.draw, op, geometry, operands)
        if op == "conv" and dtype != torch.float64 and data.draw(st.booleans()):
            operands.append(layouts.allocate(problem, problem.output).normal_())
            activation = data.draw(st.sampled_from(list(ACTIVATIONS)))
            problem = replace(
                problem, operands=(*problem.operands, problem.output), activation=activation
            )
        is_gradient = op == "conv_weight_grad"
        algorithm = (interleaved.InterleavedGradient if is_gradient else interleaved.Interleaved)()
        assume(algorithm.supports(problem))
        actual = algorithm.prepare(problem)(*operands)
        if op == "conv" and not problem.is_fused:  # the tiles differ with the batch and the threads
            alone = [operands[0][-1:], *operands[1:]]
            other = on_threads(data.draw, op, geometry, alone)
            assert torch.equal(algorithm.prepare(other)(*alone), actual[-1:])
        if program:
            actual = program.call(algorithm, problem, operands)
            actual = actual.sum(0).to(dtype) if is_gradient else actual
        wide = [t.double().contiguous() for t in operands]
        run = (
            partial(in_float64, problem)
            if op == "conv"
            else lambda wide: operators.torch_runner(problem)(*wide)
        )
        assert_near(actual, run(wide))

    check()


def check_tiny_products(program):
    sides, lying = st.sampled_from([1, 1, 2, 3, 4, 16, 17]), st.sampled_from(LAYOUTS)
    batches = st.sampled_from([(2,), (17,), (5, 7), (1000,), (3, 1, 811)])
    dtypes = st.sampled_from([*library.FLOATS, torch.float64])

    @settings(max_examples=settings().max_examples // (2 if program else 1))
    @given(st.tuples(sides, sides | st.just(40), sides), batches, dtypes, st.data())
    def check(sizes, batch, dtype, data):
        torch.manual_seed(0)
        operands = [
            make_tensor((*batch, *s), data.draw(lying), dtype) for s in (sizes[:2], sizes[1:])
        ]
        if data.draw(st.booleans()):
            operands[1] = operands[1].mT.contiguous().mT
        problem = on_threads(data.draw, "matmul", MatmulParams(), [*operands, None])
        algorithm = tiny_products.TinyProducts()
        assume(algorithm.supports(problem))
        run = partial(program.call, algorithm, problem) if program else None
        actual = run(operands) if run else algorithm.prepare(problem)(*operands)
        assert_near(actual, operands[0].double() @ operands[1].double())

    check()


def check_changing_products(program):
    batches = st.sampled_from([(), (), (), (3,), (1,), (2, 3), (2, 1), (2, 1, 3)])
    lying = st.sampled_from([*LAYOUTS, "reversed"])
    dtypes = DTYPES | st.sampled_from([torch.float32, torch.float64])
    sides = COUNTS | st.sampled_from([2, 600, 1600])
    depths = COUNTS | st.sampled_from([2, 1025, 2100, 40_001])

    @settings(max_examples=settings().max_examples // (2 if program else 1))
    @given(st.tuples(sides, depths, sides), batches, batches, lying, lying, dtypes, st.data())
    def check(sizes, left_batch, right_batch, left_layout, right_layout, dtype, data):
        rows, depth, columns = sizes
        batch = operators.matmul.broadcast(left_batch, right_batch)
        assume(batch is not None and torch.Size((*batch, *sizes)).numel() < 5e7)
        assume(torch.Size(batch).numel() * depth * max(rows, columns) < 3e6)
        is_linear = not right_batch and data.draw(st.booleans())
        right = (columns, depth) if is_linear else (*right_batch, depth, columns)
        torch.manual_seed(0)
        operands = [
            make_tensor((*left_batch, rows, depth), left_layout, dtype),
            make_tensor(right, right_layout, dtype),
            make_tensor((columns,), "sliced", dtype) if is_linear else None,
        ]
        problem = on_threads(data.draw, "matmul", MatmulParams(is_linear), operands)
        algorithm = (
            packing_gemm.DoubleGemm if dtype == torch.float64 else packing_gemm.PackingGemm
        )()
        actual = algorithm.prepare(problem)(*operands)
        assert torch.equal(algorithm.prepare(on_one_thread(problem))(*operands), actual)
        actual = program.call(algorithm, problem, operands) if program else actual
        assert_near(actual, in_float64(problem, operands))

    check()


def check_between(program):
    @given(st.sampled_from(BETWEEN), COUNTS, st.integers(3, 12), THREADS, st.data())
    def check(name, channels, width, threads, data):
        layouts_ = ["contiguous"] * (name not in BETWEEN[:3]) + ["last"] * (
            name not in BETWEEN[3:5]
        )
        layout = data.draw(st.sampled_from(layouts_))
        x = make_tensor((2, channels, 5, width), layout, data.draw(DTYPES))
        window, stride = data.draw(st.integers(2, 3)), data.draw(st.integers(1, 3))
        pooling = {"kernel_size": window, "stride": stride, "padding": width % 2}
        rows = {"normalized_shape": x.shape[1:], "weight": None, "eps": 1e-3}
        operator, given = {
            "max_pool": ("max_pool2d", pooling | {"dilation": 1}),
            "mean": ("mean", {"dim": (2, 3)}),
            "resample": ("avg_pool2d", pooling),
            "layer_norm": ("layer_norm", rows),
            "rms_norm": ("rms_norm", rows),
            "group_norm": (
                "group_norm",
                {
                    "num_groups": data.draw(st.sampled_from([1, 2 - channels % 2, channels])),
                    "eps": 1e-3,
                },
            ),
            "softmax": ("softmax", {"dim": 1 if layout == "last" else 3}),
        }[name]
        function = getattr(F, operator, None) or torch.mean
        expected, spec = function(x.double(), **given), TensorSpec(x.shape, x.stride())
        with program.targeted():
            recipe = between.OPERATORS[operator](
                spec, expected.shape, given | {"operator": function}
            )
        bound, _ = recipe.bind(threads, x.dtype)
        tensors = x, recipe.weight, recipe.bias, None
        actual = program.run([name], bound, tensors, recipe.output, x.dtype)
        assert_near(actual, expected)

    check()


def check_formulas(program):
    step, kinds = elementwise.Instruction, contract.Operation
    formula = (step(kinds.TANH, 0), step(kinds.SIGMOID, 1), step(kinds.MULTIPLY, 2, 3))

    @settings(max_examples=settings().max_examples // 3)
    @given(st.permutations(range(3)), st.tuples(COUNTS, COUNTS), st.integers(0, 2), DTYPES, THREADS)
    def check(order, sizes, broadcast, dtype, threads):
        x = torch.randn(3, *sizes).to(dtype).permute(order)
        y = torch.randn(x.shape).narrow(broadcast, 0, 1).contiguous()
        output = TensorSpec.dense(x.shape)
        specs = (*(TensorSpec(t.shape, t.stride()) for t in (x, y)), output)
        with program.targeted():
            dtypes = (dtype, y.dtype, dtype)
            bound, _ = elementwise.bind(formula, specs, dtypes, threads, program.target)
        actual = program.run(["elementwise"], bound, (x, y, None, None), output, dtype)
        assert_near(actual, x.double().tanh() * y.double().sigmoid())

    check()


def check_attention(program):
    @settings(max_examples=settings().max_examples // 3)
    @given(
        st.tuples(*[COUNTS] * 4),
        st.sampled_from(["", "causal", "bool", "added"]),
        DTYPES,
        st.data(),
    )
    def check(sizes, masking, dtype, data):
        queries, keys, depth, width = sizes
        algorithm = data.draw(st.sampled_from([attention.FusedAttention(), attention.FewQueries()]))
        if isinstance(algorithm, attention.FewQueries):
            queries, keys = 1 + queries % 4, keys * data.draw(st.sampled_from([1, 5]))
        shapes = (queries, depth), (keys, depth), (keys, width), (queries, keys)
        *operands, mask = (torch.randn(1, 2, *shape).to(dtype) for shape in shapes)
        operands[0] = torch.randn(1, 2 * data.draw(st.integers(1, 5)), queries, depth).to(dtype)
        mask = mask[:, :1]
        operands.append({"bool": mask > -1, "added": mask}.get(masking))
        params = AttentionParams(masking == "causal", None, masking == "bool")
        problem = on_threads(data.draw, "attention", params, operands)
        both = (algorithm.prepare(p) for p in (problem, on_one_thread(problem)))
        assert torch.equal(*(call(*operands) for call in both))
        with program.targeted():
            call = algorithm.prepare(problem)
        sizes = call.output, dtype
        wide = [t if t is None or t.dtype == torch.bool else t.double() for t in operands]
        expected = F.scaled_dot_product_attention(
            *wide, is_causal=params.is_causal, enable_gqa=True
        )
        assert_near(program.run([algorithm.name[2:]], call.function, operands, *sizes), expected)

    check()


def check_attention_gradient(program):
    @settings(max_examples=settings().max_examples // 4)
    @given(COUNTS, COUNTS, COUNTS, st.sampled_from(["", "causal", "bool"]), st.data())
    def check(queries, keys, depth, masking, data):
        operands = [torch.randn(1, 2, rows, depth) for rows in (2 * queries, keys, keys)]
        operands.append(torch.rand(1, 1, queries, keys) > 0.3 if masking == "bool" else None)
        params = AttentionParams(masking == "causal", None, masking == "bool")
        problem = on_threads(data.draw, "attention_grad", params, operands)
        wide = [t.double() for t in operands[:3]]
        expected = operators.torch_runner(problem)(*wide, operands[3])
        assert_near(program.call(attention.AttentionGradient(), problem, operands), expected)

    check()


def check_batch_norm(program):
    @settings(max_examples=settings().max_examples // 3)
    @given(st.sampled_from(["batch_norm", "batch_norm_grad"]), COUNTS, COUNTS, st.data())
    def check(op, channels, pixels, data):
        shape = (data.draw(st.integers(2, 4)), channels, pixels + 1)
        operands = [torch.randn(one) + 1 for one in operators.batch_norm.operand_shapes(op, shape)]
        problem = on_threads(data.draw, op, NormParams(), operands)
        sums = torch.empty(batch_norm.BatchNorm().prepare(problem).sums)
        actual = program.call(batch_norm.BatchNorm(), problem, operands, sums, op)
        assert_near(actual, operators.torch_runner(problem)(*(t.double() for t in operands)))

    check()


def check_narrow(name, program, features):
    source = ALL_KERNELS[name]

    @settings(max_examples=settings().max_examples // (3 if program else 1))
    @given(narrow_cases.layers(name), THREADS, st.sampled_from([10, 100]))
    def check(case, threads, blocks):
        problem = replace(case.problem, flags=case.problem.flags._replace(threads=threads))
        algorithm = kernel.Configured(source, kernel.Knobs(blocks))
        assume(source.supports(problem))
        if program:
            actual = program.solve(source, algorithm, problem, case.operands)
        else:
            actual = algorithm.prepare(problem)(*case.operands)
            alone = algorithm.prepare(on_one_thread(problem))(*case.operands)
            assert torch.equal(alone.nan_to_num(), actual.nan_to_num())
        case.check(actual)

    has = library.has
    emulates = program and program.target == targets.NEON  # and so has all its instructions
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "has", lambda f: features and (f == "quads" if emulates else has(f)))
        kernel._arguments.cache_clear()
        check()
    kernel._arguments.cache_clear()


def check_hash(program):
    """Against NH in Python's integers."""
    blocks, size = 19, hashing.BLOCK_BYTES
    data, keys = (torch.randint(256, (n, size), dtype=torch.uint8) for n in (blocks, 2))

    def nh(block, key):
        pairs = zip(*(t.view(torch.uint32).tolist() for t in (block, key)), strict=True)
        words = [(word + secret) % 2**32 for word, secret in pairs]
        return sum(a * b for a, b in zip(words[::2], words[1::2], strict=True)) % 2**64

    output, function = TensorSpec.dense((blocks, 2)), hashing.bound(blocks, threads=3)
    actual = program.run(["hash"], function, [data, keys, None, None], output, torch.uint64)
    assert actual.tolist() == [[nh(block, key) for key in keys] for block in data]


@pytest.fixture(autouse=True)
def many_threads(monkeypatch):
    monkeypatch.setattr(blocking, "_PRODUCTS_PER_THREAD", 1)
    monkeypatch.setattr(blocking, "_PRODUCTS_FOR_STEALING", 1 << 14)
    monkeypatch.setattr(elementwise, "_ELEMENTS_PER_THREAD", 1)


@pytest.mark.parametrize("name", KERNELS)
def test_the_installed_library(name):
    if name in PAIRS and not HAS_PAIRS:
        pytest.skip("needs AVX-512 BF16")
    check_layers(name, None)


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_installed_weight_gradients(name):
    check_weight_gradients(name, None)


@pytest.mark.parametrize("features", [True, False])
@pytest.mark.parametrize("name", narrow_cases.KERNELS)
def test_the_installed_narrow_kernels(name, features):
    check_narrow(name, None, features)


def test_the_installed_interleaved_kernels():
    check_interleaved(None)
    check_tiny_products(None)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_ragged_tile_carries_no_nan_to_a_tap_that_never_meets_it(value):
    mp.configure(force="c_interleaved*")
    image, weight = torch.rand(1, 2, 40_001), torch.randn(4, 2, 3, requires_grad=True)
    image[0, 0, -1] = value
    ours, torchs = (
        torch.autograd.grad(f(image, weight).sum(), weight)[0] for f in (mp.conv1d, F.conv1d)
    )
    torch.testing.assert_close(ours, torchs, equal_nan=True, rtol=1e-4, atol=0)
    assert not ours.isfinite().all()


def test_the_installed_packing_gemm():
    check_changing_products(None)


@pytest.mark.parametrize("build", BUILDS)
def test_another_build(build, tmp_path, monkeypatch):
    program = Program(build, tmp_path, monkeypatch)
    for name in KERNELS:
        if name not in PAIRS or (HAS_PAIRS and program.target == targets.AVX512):
            check_layers(name, program)
    for name in GRADIENTS:
        check_weight_gradients(name, program)
    for name in narrow_cases.KERNELS:
        # Only the installed target's pairs are lowered for here, before the program is targeted.
        check_narrow(name, program, name == "c_int8" or program.target == library.target())
    check_narrow("c_int8", program, False)
    check_interleaved(program)
    check_tiny_products(program)
    check_changing_products(program)
    check_between(program)
    check_formulas(program)
    check_attention(program)
    check_attention_gradient(program)
    check_batch_norm(program)
    check_hash(program)
    if "sanitized" in build:
        operands = [torch.ones(3, 5), torch.ones(7, 5), None]
        specs = [layouts.spec_of(t, CPU) for t in operands[:2]]
        problem = operators.make_problem(
            "matmul", MatmulParams(True), [*specs, None], torch.float32, CPU, "hashed"
        )
        gemm = KERNELS["c_gemm"]
        with pytest.raises(AssertionError, match="heap-buffer-overflow"):
            program.solve(gemm, kernel.Configured(gemm, kernel.Knobs()), problem, operands, 4)


@pytest.mark.skipif(not HAS_PAIRS, reason="needs AVX-512 BF16")
@pytest.mark.parametrize(
    ("channels", "window", "options", "is_taken"),
    [
        (3, 7, {"stride": 2}, True),
        (255, 3, {}, False),
        (3, 1, {"stride": 4}, False),
        (3, 3, {"dilation": 8}, False),
    ],
)
@torch.no_grad()
def test_the_rule_gives_only_first_layers_to_the_direct_pairs(channels, window, options, is_taken):
    model = torch.nn.Conv2d(channels, 32, window, **options).eval().bfloat16()
    x = torch.randn(1, channels, 24, 24).bfloat16()
    fast = mp.optimize(model, x)
    assert ("c_direct_bfloat16" in str(fast.report)) == is_taken
    assert_near(fast(x), model.double()(x.double()))


@pytest.mark.skipif(not HAS_PAIRS, reason="needs AVX-512 BF16")
@torch.no_grad()
def test_a_square_weight_and_its_transpose_are_packed_apart():
    x, weight = torch.randn(5, 32).bfloat16(), torch.nn.Parameter(torch.randn(32, 32).bfloat16())
    with mp.options(force=PAIRS[0]):
        for ours, theirs in (mp.linear, F.linear), (mp.matmul, torch.matmul):
            assert mp.explain(ours, x, weight).chosen.startswith(PAIRS[0])
            assert_near(ours(x, weight), theirs(x.double(), weight.double()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", ["contiguous", "reversed"])
@pytest.mark.parametrize("depth", [70, 2101, 40_001])
def test_a_right_operand_that_is_packed_first_gives_the_same_bits(
    depth, layout, dtype, monkeypatch
):
    monkeypatch.setattr(packing_gemm, "_GAIN_FOR_SHARING", 0)
    operands = [
        make_tensor((2, 40, depth), layout, dtype),
        make_tensor((2, depth, 83), layout, dtype),
        None,
    ]
    problem = on_threads(lambda _: 9, "matmul", MatmulParams(), operands)
    packing_gemm._bound.cache_clear()
    shared = packing_gemm.PackingGemm().prepare(problem)
    assert (
        contract.Arguments.from_buffer_copy(shared.function.arguments).stage
        == contract.Stage.PREPARING
    )
    monkeypatch.setattr(packing_gemm, "_GAIN_FOR_SHARING", 100)
    alone = packing_gemm.PackingGemm().prepare(on_one_thread(problem))
    assert torch.equal(shared(*operands), alone(*operands))
    assert_near(shared(*operands), in_float64(problem, operands))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("layout", ["contiguous", "last"])
def test_a_transposed_layers_last_outputs_see_nothing_past_the_input(rank, layout):
    """With no padding, the last outputs of a phase can still lie beyond the input's reach."""
    served = set()
    shapes = [(16, 16, 1), (2, 2, 1), (1, 1, 16)]  # channels and filters in a group, and groups
    for taps, stride, extra, (channels, filters, groups) in itertools.product(
        (1, 2, 3, 4), (2, 3), (0, 1), shapes
    ):
        geometry = Geometry.plain(rank)._replace(
            stride=(stride,) * rank, transposed=True, output_padding=(extra,) * rank, groups=groups
        )
        operands = [
            make_tensor((2, groups * channels, *[5] * rank), layout, torch.float32),
            make_tensor((groups * channels, filters, *[taps] * rank), layout, torch.float32),
            None,
        ]
        specs = [t if t is None else layouts.spec_of(t, CPU) for t in operands]
        problem = operators.make_problem("conv", geometry, specs, torch.float32, CPU)
        for source in (one for one in KERNELS.values() if one.supports(problem)):
            run = kernel.Configured(source, kernel.Knobs()).prepare(problem)
            assert_near(run(*operands), in_float64(problem, operands))
            served.add(source.name)
    assert "c_direct" in served


@pytest.mark.parametrize("filter_kind", ["random", "counting"])
@pytest.mark.parametrize("layout", ["contiguous", "last"])
@pytest.mark.parametrize(("channels", "filters"), [(24, 40), (200, 100), (150, 270)])
@pytest.mark.parametrize("name", ["c_winograd_f23", "c_winograd_f43"])
def test_winograd_in_stages_gives_the_same_bits(name, channels, filters, layout, filter_kind):
    input = make_tensor((2, channels, 9, 11), layout, torch.float32)
    input[1, 3, 4, 5] = torch.nan
    weight = torch.randn(filters, channels, 3, 3)
    operands = [input, weight if filter_kind == "random" else weight.sign(), torch.randn(filters)]
    geometry = Geometry.plain(2)._replace(padding=(1, 1))
    specs = [layouts.spec_of(t, CPU) for t in operands]
    problem = operators.make_problem("conv", geometry, specs, torch.float32, CPU, "hashed", "gelu")
    algorithm = kernel.Configured(KERNELS[name], kernel.Knobs())
    one, many = (replace(problem, flags=problem.flags._replace(threads=n)) for n in (1, 64))
    assert [len(algorithm.arguments(each)) for each in (one, many)] == [1, 3]
    expected, actual = (algorithm.prepare(each)(*operands) for each in (one, many))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert_near(actual[0], in_float64(problem, operands)[0])
