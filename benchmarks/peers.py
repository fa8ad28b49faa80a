"""A model as Inductor, ONNX Runtime and OpenVINO run it."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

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


def _openvino_request(model: Any, dtype: torch.dtype, cache: Path | None = None) -> Any:
    import openvino

    settings = {
        # Left alone, it takes bfloat16 wherever the processor has it.
        "INFERENCE_PRECISION_HINT": "bf16" if dtype == torch.bfloat16 else "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "CACHE_DIR": str(cache or ""),
    }
    return openvino.Core().compile_model(model, "CPU", settings).create_infer_request()


def openvino(path: Path, dtype: torch.dtype, cache: Path | None = None) -> Function:
    """With a `cache`, it keeps the compiled model there, and later starts from that."""
    request = _openvino_request(path, dtype, cache)

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        arrays = [tensor.numpy() for tensor in inputs]
        return torch.from_numpy(request.infer(arrays, share_inputs=True)[0])

    return run


def with_openvino_inside(model: torch.nn.Module) -> torch.nn.Module:
    """As optimum-intel does: the network is converted at its first call, for inputs of any size."""
    import openvino

    network = next((part for part in model.modules() if hasattr(part, "base_model")), model)
    plain, compiled = network.forward, []

    def convert(leaves: list[Any], structure: Any, tensors: list[torch.Tensor]) -> tuple[Any, Any]:
        def call(*given: torch.Tensor) -> Any:
            waiting = iter(given)
            own = [next(waiting) if torch.is_tensor(leaf) else leaf for leaf in leaves]
            args, kwargs = pytree.tree_unflatten(own, structure)
            return plain(*args, **kwargs)

        flat = torch.nn.ModuleList([network])
        flat.forward = lambda *given: tuple(pytree.tree_leaves(call(*given)))
        converted = openvino.convert_model(flat, example_input=tuple(tensors))
        return _openvino_request(converted, torch.float32), pytree.tree_structure(call(*tensors))

    def forward(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, dict(sorted(kwargs.items()))))
        tensors = list(filter(torch.is_tensor, leaves))
        compiled[:] = compiled or convert(leaves, structure, tensors)
        request, result = compiled
        outputs = request.infer([tensor.numpy() for tensor in tensors], share_inputs=True)
        return pytree.tree_unflatten(map(torch.from_numpy, outputs.to_tuple()), result)

    network.forward = functools.wraps(plain)(forward)
    return model


def quantized_by_nncf(path: Path, calibration: Sequence[Inputs], is_transformer: bool) -> Path:
    import nncf
    import openvino

    data = nncf.Dataset([[tensor.numpy() for tensor in inputs] for inputs in calibration])
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None  # which smooths outliers
    model = nncf.quantize(openvino.Core().read_model(path), data, model_type=kind)
    openvino.save_model(model, path.with_suffix(".xml"), compress_to_fp16=False)
    return path.with_suffix(".xml")


def quantized_by_onnx_runtime(
    path: Path, calibration: Sequence[Inputs], is_transformer: bool
) -> Path:
    """As its manual advises: dynamically for a transformer, and statically otherwise."""
    import onnx
    from onnxruntime import quantization

    model, result = onnx.load(path), path.with_suffix(".int8.onnx")
    model.graph.ClearField("value_info")  # its quantizer trips over the exporter's shapes
    if is_transformer:
        quantization.quantize_dynamic(model, result, per_channel=True)
        return result
    names = [one.name for one in model.graph.input]
    feeds = ({n: x.numpy() for n, x in zip(names, one, strict=True)} for one in calibration)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, object] | None:
            return next(feeds, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        model, result, Reader(), per_channel=True, activation_type=unsigned
    )
    return result
