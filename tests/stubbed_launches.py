"""For `benchmarks/overhead.py --cuda`: cuDNN hits on the stand-in GPU, whose launch does nothing.

Run it from the root of a checkout. For each line that it reads, it prints the seconds of each call.
"""

import json
import sys
import tempfile
import timeit

import pytest
import torch

sys.path.insert(0, "tests")
import stand_in

import megapick as mp

folder = tempfile.TemporaryDirectory()
mp.configure(cache_dir=folder.name, force="cudnn")
patch = pytest.MonkeyPatch()
library = stand_in.cudnn.library()
set_attribute = library.cudnnBackendSetAttribute
stand_in.StandInGpu().install(patch)

x, weight, trained_x, trained_weight = (
    torch.randn(shape).half().contiguous(memory_format=torch.channels_last)
    for shape in [(2, 16, 8, 8), (16, 16, 3, 3)] * 2
)
leaves = (trained_x.requires_grad_(), trained_weight.requires_grad_())
output = mp.conv2d(*leaves)
grad = torch.ones_like(output)
calls = {
    "convolution": lambda: mp.conv2d(x, weight),
    "its backward": lambda: torch.autograd.grad(output, leaves, grad, retain_graph=True),
}
for call in calls.values():
    assert all(report.chosen.startswith("cudnn") for report in mp.explain_model(call).reports)
    call()

# The descriptors are the real library's, and only what needs a device is left out.
patch.setattr(library, "cudnnBackendSetAttribute", set_attribute)
patch.setattr(library, "cudnnSetStream", lambda *_: 0)
patch.setattr(library, "cudnnBackendExecute", lambda *_: 0)
for _ in sys.stdin:
    times = {name: timeit.timeit(call, number=300) / 300 for name, call in calls.items()}
    print(json.dumps(times), flush=True)
