"""A batch is cut into pieces where a tensor reaches 2^31 elements."""

import math

import pytest
import torch
from cases import convolutions
from hypothesis import assume, given
from hypothesis import strategies as st
from support import assert_near, layout, setting

import megapick as mp
from megapick.algorithms.portable import split_batch
from megapick.core import operators
from megapick.core.operators.convolution import output_shape
from megapick.core.problem import Geometry, TensorSpec
from megapick.core.trial import Limits
from megapick.runtime import registry
from megapick.selection import candidates
from megapick.tuning import memory

pytestmark = [pytest.mark.cudnn, pytest.mark.filterwarnings("ignore:Using padding='same'")]

OPS = ["conv", "conv_input_grad", "conv_weight_grad"]


@pytest.fixture(autouse=True)
def registered(gpu):
    registry.add(split_batch.SplitBatch())


@given(convolutions(), st.sampled_from([2, 6, 7, 13]), st.sampled_from(["", ">cudnn"]))
def test_pieces_give_the_output_and_both_gradients(monkeypatch, case, batch, inner):
    (shape, order), (weight, _), _ = case.operands
    assume(case.options["padding"] != "same")
    assume(inner or case.dtype != torch.bfloat16)  # on the stand-in that is oneDNN, with its faults
    case.operands[0] = ((batch, *shape[1 - len(weight) :]), order)
    tensors = [t if t is None else t.requires_grad_() for t in case.tensors()]
    doubles = [t if t is None else t.detach().double().requires_grad_() for t in tensors]
    expected = case.in_float64(doubles)
    grad = torch.randn(expected.shape).to(case.dtype)
    expected.backward(grad.double())

    monkeypatch.setattr(split_batch, "TOO_MANY_ELEMENTS", max(tensors[0].numel(), grad.numel()))
    monkeypatch.setattr(split_batch, "_PIECES_AT_THE_LIMIT", 2)
    mp.configure(force="split_batch" + inner)

    def step():
        output = case.ours(*tensors, **case.options)
        output.backward(grad)
        assert_near(output, expected)
        assert layout(output) == layout(case.torchs(*tensors, **case.options))

    chosen = [report.chosen for report in mp.explain_model(step).reports]
    assert [name.startswith("split_batch" + inner) for name in chosen] == [True] * 3
    for ours, right in zip(tensors[:2], doubles, strict=False):
        assert_near(ours.grad, right.grad)


def large(gpu, op, input, weight, stride=1):
    geometry = Geometry.plain(2)._replace(stride=(stride, stride))
    x, w, y = map(TensorSpec.dense, (input, weight, output_shape(input, weight, geometry)))
    operands = (x, w, None) if op == "conv" else (y, x, w)
    return operators.make_problem(op, geometry, operands, torch.bfloat16, gpu)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("input", "weight", "stride"),
    [
        ((64, 128, 513, 513), (128, 128, 3, 3), 2),
        ((127, 3, 1024, 1024), (32, 3, 3, 3), 1),
        ((2, 64, 4096, 4096), (64, 64, 1, 1), 1),
    ],
    ids=["the input", "the output of a prime batch", "exactly"],
)
def test_it_is_listed_at_real_sizes_with_pieces_under_the_limit(input, weight, stride, op, gpu):
    problem = large(gpu, op, input, weight, stride)
    (trial,) = candidates.by_name(problem, "split_batch")
    assert not memory.is_too_large(problem, Limits(), trial)
    piece = split_batch.SplitBatch().subproblem(problem)
    assert max(spec.span for spec in (piece.output, *piece.operands) if spec) < 2**31
    assert candidates.by_name(problem, "split_batch>cudnn")


@pytest.mark.parametrize("input", [(63, 128, 513, 513), (2, 128, 4096, 4096)], ids=math.prod)
def test_it_is_not_listed_under_the_limit_or_where_one_sample_reaches_it(input, gpu):
    assert not candidates.by_name(large(gpu, "conv", input, (128, 128, 3, 3)), "split_batch")


def test_half_sums_are_split_only_if_torchs_flag_allows_it(gpu):
    with setting(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False):
        problems = [large(gpu, op, (64, 128, 513, 513), (128, 128, 3, 3)) for op in OPS]
    assert [bool(candidates.by_name(p, "split_batch")) for p in problems] == [True, True, False]
