"""At a size that nothing has checked, only our kernels run, or torch's call as eager makes it."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import Net, assert_near, layout, randomised
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import megapick as mp

FORMATS = [torch.contiguous_format, torch.channels_last]


class Convolutions(TorchDispatchMode):
    """Notes those that reach a library, and how their images lie."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if "conv" in str(func):
            self.seen.add((str(func), args[0].dtype, args[0].shape, tuple(layout(result))))
        return result


@pytest.fixture
def faulty_library(monkeypatch):
    """torch's convolution is far off on images that are 5 wide, unless they lie as in eager."""

    def install(eagers):
        right = torch.convolution

        def faulty(input, *rest):
            output = right(input, *rest)
            is_met = input.shape[-1] == 5 and not output.is_contiguous(memory_format=eagers)
            return output * 1e30 if is_met else output

        monkeypatch.setattr(torch, "convolution", faulty)

    return install


def network():
    return randomised(
        nn.Sequential(
            nn.Conv2d(8, 32, 1),
            nn.Conv2d(32, 64, 3, padding=1, groups=32),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.ConvTranspose2d(64, 32, 3, padding=1, groups=4),
            nn.Conv2d(32, 32, 3, padding=2, dilation=2, groups=8),
            nn.Conv2d(32, 32, 1),
        )
    )


@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("example_width", [5, 24])
def test_a_fault_that_eager_does_not_meet_is_not_met(
    example_width, dtype, memory_format, faulty_library
):
    faulty_library(memory_format)
    model = network().to(dtype, memory_format=memory_format)
    optimized = mp.optimize(model, torch.randn(2, 8, 24, example_width).to(dtype))
    for height in (24, 9):
        x = torch.randn(2, 8, height, 5).to(dtype)
        assert_near(optimized(x), model(x))


@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
def test_a_computed_filter_meets_its_image_as_in_eager(memory_format):
    def filtered(net, x, w):
        return F.conv2d(net.layers(x).contiguous(memory_format=memory_format), w)

    layers = nn.Sequential(nn.Conv2d(8, 32, 3), nn.Conv2d(32, 32, 3))
    model, w = Net(filtered, layers=layers).eval(), torch.randn(4, 32, 3, 3)
    optimized = mp.optimize(model, (torch.randn(2, 8, 24, 24), w))
    x = torch.randn(2, 8, 11, 13)
    with Convolutions() as eager:
        expected = model(x, w)
    with Convolutions() as ours:
        assert_near(optimized(x, w), expected)
    assert ours.seen
    assert ours.seen <= eager.seen


def test_a_thin_volume_in_bfloat16():
    layer = nn.Conv3d(1, 8, 5, stride=(1, 1, 2), padding=(2, 4, 2), dilation=(1, 2, 1))
    model = nn.Sequential(layer).eval().bfloat16()
    optimized = mp.optimize(model, torch.randn(2, 1, 9, 9, 9).bfloat16())
    x = torch.randn(3, 1, 9, 9, 2).bfloat16()
    assert_near(optimized(x), model.double()(x.double()))


@pytest.mark.parametrize("length", [199, 48], ids=["the example's", "another"])
def test_a_nan_reaches_the_same_outputs_as_in_eager(length):
    model = nn.Sequential(nn.Conv1d(48, 96, 3, padding=1, groups=48)).eval().bfloat16()
    optimized = mp.optimize(model, torch.randn(2, 48, 199).bfloat16())
    for place in range(0, 48, 5):
        x = torch.randn(2, 48, length).bfloat16()
        x[1, place, place] = math.nan
        assert torch.equal(optimized(x).isnan(), model(x).isnan())


@pytest.fixture
def launches_at(gpu, gemm):
    """Calls a linear layer on so many rows, and counts the vendor's kernels that this runs."""
    x, w, b = gemm
    mp.configure(tuned_sizes=1)

    def count(rows):
        before = len(gpu.launches)
        assert_near(mp.linear(x[:rows], w, b), F.linear(x[:rows], w, b))
        return len(gpu.launches) - before

    return count


@pytest.mark.cudnn
def test_a_new_size_does_not_stall_a_gpu(gpu, launches_at, monkeypatch):
    mp.set_execution_strategy("PROFILE")
    launches_at(24)
    stalls, gpu.is_idle = [], False
    monkeypatch.setattr(gpu, "synchronize", lambda: stalls.append("waits"))
    gpu.on_release = lambda: stalls.append("empties the cache")
    assert [launches_at(20) for _ in range(3)] == [1, 0, 0]  # the check, while torch answers
    gpu.is_idle = True
    assert [launches_at(20) for _ in range(3)] == [1, 1, 1]
    assert not stalls


@pytest.mark.cudnn
def test_a_late_verdict_keeps_a_wrong_kernel_from_ever_answering(gpu, launches_at):
    mp.set_execution_strategy("PROFILE")
    launches_at(24)
    gpu.sabotage = lambda identity, output, *_: output.add_(1)
    for gpu.is_idle in (False, False, True):
        launches_at(20)
    assert launches_at(20) == 0


@pytest.mark.cudnn
def test_reproducible_waits_for_the_verdict(gpu, launches_at):
    mp.set_execution_strategy("PROFILE_REPRODUCIBLE")
    launches_at(24)
    gpu.is_idle = False
    assert [launches_at(20) for _ in range(2)] == [2, 1]


@pytest.mark.cudnn
def test_the_callers_own_failed_assertion_is_not_blamed_on_a_kernel(gpu, launches_at):
    mp.set_execution_strategy("PROFILE")
    launches_at(24)
    gpu.is_idle = False
    launches_at(20)
    gpu.lasting_error = "device-side assert triggered"
    with pytest.raises(mp.DeviceLostError, match=r"assert triggered\. Restart the process\.$"):
        launches_at(20)
