import numpy as np
import pytest
import torch
import torch.nn.functional as F

import megapick as mp

rng = np.random.default_rng(0)


def test_numpy_arrays_are_shared_not_copied_and_come_back_as_numpy():
    seen = []

    @mp.register("matmul", name="spy")
    def spy(input, other):
        seen.append((input.data_ptr(), other.data_ptr()))
        return input @ other

    mp.configure(force="spy")
    a, b = rng.standard_normal((6, 9))[:, 2:7], rng.standard_normal((4, 5)).T
    result = mp.matmul(a, b)
    assert type(result) is np.ndarray
    np.testing.assert_allclose(result, a @ b)
    assert seen[-1] == (a.ctypes.data, b.ctypes.data)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "change",
    [
        read_only,
        lambda a: a[::-1],
        lambda a: a.astype(">f8"),
        lambda a: np.broadcast_to(a[0], a.shape),
    ],
)
def test_arrays_that_torch_cannot_hold_as_they_are(change):
    a, b = change(rng.standard_normal((5, 5))), rng.standard_normal((5, 5))
    np.testing.assert_allclose(mp.matmul(a, b, transpose_b=True), a @ b.T)


def test_a_convolution_of_arrays_ignores_autocast_and_keeps_no_copy(conv):
    x, w = conv
    bias = np.ones(6, np.float32)
    with torch.autocast("cpu"):
        result = mp.conv2d(x.numpy(), w.numpy(), bias, padding=1)
    np.testing.assert_allclose(result, F.conv2d(x, w, padding=1) + 1, atol=1e-5)
    assert mp.explain(mp.conv2d, x.numpy(), w.numpy()).problem.weights == "changing"


def test_mixed_kinds_are_refused():
    with pytest.raises(TypeError, match=r"numpy array with a torch\.Tensor"):
        mp.matmul(np.ones((2, 2)), torch.ones(2, 2))


@pytest.mark.parametrize("left", ["bool", "uint8", "int8", "int64", "float16", "float32"])
@pytest.mark.parametrize("right", ["int8", "int32", "float32", ">f8", "complex64"])
def test_mixed_dtypes_promote_as_in_numpy(left, right):
    a, b = np.arange(6).reshape(2, 3).astype(left), np.arange(6).reshape(3, 2).astype(right)
    np.testing.assert_array_equal(mp.matmul(a, b), a @ b, strict=True)
