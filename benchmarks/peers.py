"""A model as Inductor, ONNX Runtime and OpenVINO run it."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

Function = Callable[..., torch.Tensor]
Inputs = tuple[torch.Tensor, ...]


def inductor(model: torch.nn.Module, mode: str | None = None, dynamic: bool = False) -> Function:
    import torch._inductor.config

    torch._inductor.config.freezing = True
    return torch.compile(model, dynamic=dynamic, mode=mode)


def export(model: torch.nn.Module, requests: Sequence[Inputs], path: Path) -> None:
    """To ONNX. Only the axes that differ among the requests are left open."""
    open_axes = tuple(
        {
            axis: torch.export.Dim.DYNAMIC
            for axis in range(tensors[0].dim())
            if len({tensor.shape[axis] for tensor in tensors}) > 1
        }
        for tensors in zip(*requests, strict=True)
    )
    shapes = open_axes if any(open_axes) else None
    torch.onnx.export(model, requests[0], path, dynamo=True, dynamic_shapes=shapes, verbose=False)


def onnx_runtime(path: Path) -> Function:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [spec.name for spec in session.get_inputs()]

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def openvino(path: Path, dtype: torch.dtype, cache: Path | None = None) -> Function:
    """With a `cache`, it keeps the compiled model there, and later starts from that."""
    import openvino

    settings = {
        # Left alone, it takes bfloat16 wherever the processor has it.
        "INFERENCE_PRECISION_HINT": "bf16" if dtype == torch.bfloat16 else "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "CACHE_DIR": str(cache or ""),
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        arrays = [tensor.numpy() for tensor in inputs]
        return torch.from_numpy(request.infer(arrays, share_inputs=True)[0])

    return run
