"""`mp.einsum`, against torch's in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, layout
from torch.utils.checkpoint import checkpoint

import megapick as mp
from megapick.dispatch import einsum


@st.composite
def contractions(draw):
    """Each label of the large operand is kept, summed or a batch axis. Both lie in any order."""
    kinds = draw(st.lists(st.sampled_from("kkssb"), min_size=2, max_size=4))
    large = draw(st.permutations("abcXY"))[: len(kinds)]
    rows = draw(st.sampled_from(["", "r", "rz"]))
    sizes = {axis: draw(st.sampled_from([1, 8, 9, 9])) for axis in large} | {"r": 2, "z": 1}
    small = [axis for axis, kind in zip(large, kinds, strict=True) if kind != "k"] + list(rows)
    output = [axis for axis, kind in zip(large, kinds, strict=True) if kind != "s"] + list(rows)
    terms = draw(st.permutations([draw(st.permutations(small)), large]))
    operands = []
    for axes in terms:
        order = draw(st.permutations(axes))
        tensor = torch.randn([sizes[axis] for axis in order])
        operands.append(tensor.permute([order.index(axis) for axis in axes]))
    equation = ",".join(map("".join, terms)) + "->" + "".join(draw(st.permutations(output)))
    return equation.replace("a", "...") if draw(st.booleans()) else equation, operands


def test_any_contraction_has_torchs_values_strides_and_gradients(monkeypatch):
    monkeypatch.setattr(einsum, "FEWEST_ELEMENTS", 0)
    planned = []

    @given(contractions())
    def check(contraction):
        equation, operands = contraction
        planned.append(einsum.plan_for(equation, operands))
        ours, wide = (
            [t.to(d).requires_grad_() for t in operands] for d in (torch.float32, torch.float64)
        )
        actual, expected = mp.einsum(equation, *ours), torch.einsum(equation, *wide)
        assert_near(actual, expected)
        assert layout(actual) == layout(expected)
        gradients = (
            torch.autograd.grad(y.sin().sum(), x) for y, x in ((actual, ours), (expected, wide))
        )
        for pair in zip(*gradients, strict=True):
            assert_near(*pair)

    check()
    assert any(planned)


@pytest.mark.parametrize(
    "equation", ["jk,ijkl->il", "ijkl,jl", "...k,i...kl->il...", "ik,ijkl->lj"]
)
def test_the_large_operand_is_not_copied(equation):
    small, large = torch.randn(24, 24), torch.randn(24, 24, 24, 24)
    operands = (large, small) if equation.startswith("ijkl") else (small, large)

    def copied(function):
        with torch.profiler.profile(record_shapes=True) as profile:
            result = function(equation, *operands)
        copies = (
            event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"
        )
        return result, large.numel() in map(np.prod, copies)

    (actual, ours), (expected, theirs) = copied(mp.einsum), copied(torch.einsum)
    assert (ours, theirs) == (False, True)
    assert_near(actual, expected)


def test_every_form_of_the_arguments_and_torchs_errors():
    a, b = torch.randn(3, 4), torch.randn(4, 5)
    assert mp.explain(mp.einsum, "ij,jk", a, b).problem.op == "matmul"
    for arguments in [
        ("ij,jk", [a, b]),
        (a, [0, 1], b, [1, 2]),
        (a, [0, 1], b, [1, 2], [2, 0]),
        ("ij,jk,lk", a, b, b),
        ("ij->", a),
    ]:
        assert_near(mp.einsum(*arguments), torch.einsum(*arguments))
    with pytest.raises(RuntimeError, match="does not broadcast"):
        mp.einsum("ij,jk", a, a)
    with pytest.raises(ValueError, match="at least one operand"):
        mp.einsum()


def test_arrays_come_back_as_arrays():
    a, b = np.arange(6).reshape(2, 3), np.ones((3, 2), np.float32)
    narrow = a.astype(np.int8)
    for arguments in [("ij,jk", a, b), (a, [0, 1], b, [1, 2], [2, 0]), ("ij->i", narrow)]:
        np.testing.assert_array_equal(mp.einsum(*arguments), np.einsum(*arguments), strict=True)


def test_a_checkpoint_may_be_recomputed_outside_the_block():
    small, large = torch.randn(24, 24, requires_grad=True), torch.randn(24, 24, 24, 24)
    with mp.routing():
        output = checkpoint(torch.einsum, "jk,ijkl->il", small, large, use_reentrant=False)
    output.sum().backward()
    assert_near(small.grad, large.double().sum((0, 3)))


@pytest.mark.parametrize("equation", ["bchw,bchw->bhw", "bchw,cbwh->wbh", "bchw,bchw->w"])
def test_dot_products_along_an_outer_axis(equation):
    operands = torch.randn(2, 24, 24, 24, 24).unbind()
    assert isinstance(einsum.plan_for(equation, operands), einsum.Dots)
    actual, expected = (
        mp.einsum(equation, *operands),
        torch.einsum(equation, *(t.double() for t in operands)),
    )
    assert_near(actual, expected)
    assert layout(actual) == layout(expected)
