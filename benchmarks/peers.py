"""A model as Inductor and as ONNX Runtime run it."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

Call = Callable[[], torch.Tensor]


def inductor(
    model: torch.nn.Module, inputs: tuple[torch.Tensor, ...], mode: str | None = None
) -> Call:
    import torch._inductor.config

    torch._inductor.config.freezing = True
    compiled = torch.compile(model, dynamic=False, mode=mode)
    return lambda: compiled(*inputs)


def onnx_runtime(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, inputs, path, dynamo=True, verbose=False)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {spec.name: t.numpy() for spec, t in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])
