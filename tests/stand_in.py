"""A GPU made of host memory.

cuDNN and cuBLASLt are the real libraries. Only the launches, and cuBLASLt's questions to the
device, are replaced, by code that reads the real descriptors and follows the real pointers.
Backward passes run on another thread.
"""

import contextlib
import ctypes
import itertools
import json
import threading
import types
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import torch
import torch.nn.functional as F
from backward_thread import BackwardThread
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megapick.algorithms.cuda import cudnn as cudnn_source
from megapick.core.device import FetchedFlag, Sample
from megapick.dispatch import training_cost
from megapick.runtime.bindings import cublaslt, cudnn, driver
from megapick.runtime.bindings.cublaslt_constants import Algo, Knob
from megapick.runtime.bindings.cudnn_graph import Target
from megapick.runtime.bindings.loading import Handles
from megapick.runtime.devices import DEVICES
from megapick.runtime.devices.cuda import Cuda

# From NVIDIA's published figures for the H100 SXM, not from a card.
H100 = {
    "deviceName": "NVIDIA H100 80GB HBM3",
    "deviceVer": 900,
    "driverVer": 13000,
    "cudaDeviceId": 0,
    "pciDeviceId": 0,
    "isTccDriver": 0,
    "supportCoopLaunch": 1,
    "multiProcessorCount": 132,
    "smCountOrigin": 0,
    "smClockRateKHz": 1_980_000,
    "memClockRateKHz": 2_619_000,
    "totalGlobalMem": 85_017_493_504,
    "l2CacheSize": 50 << 20,
    "warpSize": 32,
    "maxCtasPerSM": 32,
    "maxThreadsPerSM": 2048,
    "maxThreadsPerBlock": 1024,
    "maxRegistersPerSM": 1 << 16,
    "regsPerBlock": 1 << 16,
    "maxSharedMemoryPerBlock": 48 << 10,
    "maxSharedMemoryPerBlockOptin": 227 << 10,
    "reservedSharedMemoryPerBlock": 1 << 10,
    "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [2**31 - 1, 65535, 65535],
}


def tensor_at(pointer, dtype, shape, strides):
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(pointer)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def without_nans(tensor):
    """As after `fmax(x, 0)`, which the libraries are free to use."""
    return tensor.masked_fill(tensor.isnan(), 0)


class StandInGpu(Cuda):
    """Also its own timer: `cost` says how long a launch takes, in seconds on the GPU."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.current_stream = 0x51
        self.capability = (9, 0)
        self.capturing = False
        self.capture_mode = 0
        self.heeds_nan_request = False  # the attribute is deprecated, so cuDNN may not
        self.launches = []  # (identity, handle, stream, thread)
        self.graphs = []
        self.replays = 0
        self.loaded_kernels = set()
        self.queries = 0
        self.plans_built = 0
        self.timed = 0
        self.was_disturbed = False
        self.lasting_error = None  # set it as a kernel's illegal access would
        self.on_release = lambda: None
        self.is_idle = True  # or else what was queued finishes only if the host waits for it
        self.cost = lambda identity: 5e-4
        self.torch_seconds = 1e-3
        self.host_seconds = {"torch": 10e-6, "launch": 20e-6}
        self.sabotage = lambda identity, output, workspace, nbytes: None

    def install(self, patch):
        patch.setitem(DEVICES, self.location, self)
        for module in (cudnn, cublaslt):
            patch.setattr(module, "handles", Handles(itertools.count(0x100).__next__))
        description = Target.described(json.dumps(H100)).description
        patch.setattr(
            cudnn_source, "target_for", lambda gpu: Target(gpu.handle(cudnn.handles), description)
        )
        exchange = types.SimpleNamespace(cuThreadExchangeStreamCaptureMode=self.exchange_mode)
        patch.setattr(driver, "library", lambda: exchange)
        patch.setattr(training_cost, "node_seconds", lambda: 60e-6)
        self.backward_thread = BackwardThread().install(patch)
        CudnnLaunches(self).install(patch)
        CublasltDevice(self).install(patch)
        return self

    def exchange_mode(self, mode):
        mode._obj.value, self.capture_mode = self.capture_mode, mode._obj.value
        return 0

    def unsafe_call(self):
        """Such as an allocation. Only the relaxed mode, 2, allows one during a capture."""
        assert not self.capturing or self.capture_mode == 2, "the capture is spoilt"

    def fingerprint(self):
        return {"gpu": "stand-in"}

    def identity(self):
        return "stand-in"

    def stream(self):
        return self.current_stream

    def is_current_stream_capturing(self):
        return self.capturing

    def record_graph(self, call):
        call()
        self.graphs.append(Scheduler(self, call))
        return self.graphs[-1]

    def synchronize(self):
        assert not self.capturing
        if self.lasting_error:
            raise torch.AcceleratorError(f"CUDA error: {self.lasting_error}")

    def fetch(self, flag):
        def query():
            StandInGpu.synchronize(self)  # for its errors
            return self.is_idle

        def wait():
            return query() or self.synchronize()

        event = types.SimpleNamespace(query=query, synchronize=wait)
        return FetchedFlag(flag, event)

    @contextlib.contextmanager
    def returning_memory(self):
        yield
        self.on_release()

    def while_current(self, function, *arguments):
        return function(*arguments)

    def _prepare_thread(self):
        return not self.capturing

    def timer(self, activation, weight_bytes, is_one_row=False):
        assert not self.capturing
        return self

    def now(self):
        return 0.0

    def once(self, call):
        result, sample = self.measure(call)
        return result, sample.cold + sample.host

    def sample(self, call):
        return self.measure(call)[1]

    def measure(self, call):
        """A call that launches nothing of the vendors' is taken for one of torch's."""
        self.synchronize()
        self.timed += 1
        before, replays = len(self.launches), self.replays
        result = call()
        self.synchronize()
        costs = [self.cost(launch[0]) for launch in self.launches[before:]]
        kernels = sum(costs) or self.torch_seconds
        host = len(costs) * self.host_seconds["launch"] or self.host_seconds["torch"]
        host = host if self.replays == replays else self.host_seconds["torch"]
        return result, Sample(kernels, max(kernels, host), host)

    def finish(self, identity, handle, stream, output, workspace, nbytes):
        if self.lasting_error:
            return 13
        if nbytes:
            # Both ends, so that a workspace that is too short shows in its guard zone.
            ctypes.memset(workspace, 0, 1)
            ctypes.memset(workspace + nbytes - 1, 0, 1)
        if str(identity) not in self.loaded_kernels:
            self.unsafe_call()
            self.loaded_kernels.add(str(identity))
        self.sabotage(identity, output, workspace, nbytes)
        self.launches.append((identity, handle, stream, threading.get_ident()))
        return 0


class Scheduler(TorchDispatchMode):
    """As a CUDA graph does, a replay runs no Python, and uses the memory of the capture."""

    def __init__(self, gpu, call):
        super().__init__()
        self.gpu, self.steps, before = gpu, [], len(gpu.launches)
        gpu.capturing = True
        try:
            with self:
                self.outputs = call()
        finally:
            gpu.capturing = False
        self.launches = gpu.launches[before:]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.steps.append((func, args, kwargs or {}, func(*args, **kwargs or {})))
        return self.steps[-1][-1]

    def exclusive_use(self):
        return contextlib.nullcontext()

    @torch.inference_mode()
    def replay(self):
        self.gpu.replays += 1
        self.gpu.launches += self.launches
        for func, args, kwargs, result in self.steps:
            again = func(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


# The numbers below are the headers', written out so as not to share a mistake with the binding.


class CudnnLaunches:
    DTYPES = {  # noqa: RUF012
        "CUDNN_DATA_FLOAT": torch.float32,
        "CUDNN_DATA_DOUBLE": torch.float64,
        "CUDNN_DATA_HALF": torch.float16,
        "CUDNN_DATA_BFLOAT16": torch.bfloat16,
    }

    def __init__(self, gpu):
        self.gpu, self.library = gpu, cudnn.library()
        self.real_set = self.library.cudnnBackendSetAttribute
        self.packs, self.streams, self.strict, self.wants_nans = {}, {}, {}, False

    def install(self, patch):
        patch.setattr(self.library, "cudnnBackendSetAttribute", self.set_attribute)
        patch.setattr(self.library, "cudnnSetStream", lambda h, s: self.streams.update({h: s}) or 0)
        patch.setattr(self.library, "cudnnBackendExecute", self.execute)

    def set_attribute(self, descriptor, attribute, type_, count, values):
        if attribute in (1000, 1001, 1003):  # a variant pack cannot be read back
            self.packs.setdefault(descriptor.value, {})[attribute] = values[:count]
        self.gpu.queries += attribute == 200
        self.gpu.plans_built += attribute == 401
        if (attribute, type_) == (2, 10):
            self.wants_nans = values[0] == 1
        if attribute == 300:  # a configuration's engine, which may have the note STRICT_NAN_PROP
            notes, found = (c_int32 * 32)(), c_int64()
            self.library.cudnnBackendGetAttribute(values[0], 1303, 11, 32, byref(found), notes)
            self.strict[descriptor.value] = 9 in notes[: found.value]
        if attribute == 401:  # a plan's configuration
            self.strict[descriptor.value] = self.strict[values[0]]
        if attribute in (200, 401):
            self.gpu.unsafe_call()
        return self.real_set(descriptor, attribute, type_, count, values)

    def execute(self, handle, plan, pack):
        text, nbytes, count = ctypes.create_string_buffer(1 << 16), c_int64(), c_int64()
        get = self.library.cudnnBackendGetAttribute
        assert get(plan, 405, 24, 0, byref(count), None) == 0
        assert get(plan, 405, 24, count.value, byref(count), text) == 0
        assert get(plan, 402, 3, 1, byref(count), byref(nbytes)) == 0
        descriptor, plan, pack = plan, json.loads(text.value), self.packs[pack.value]
        pointers = dict(zip(map(str, pack[1000]), pack[1001], strict=True))
        memory, shapes = {}, {}
        for tensor in plan["operationGraph"]["tensors"]:
            name = tensor["name"]
            shapes[name] = tensor["dim"]
            if not tensor["isVirtual"]:
                assert pointers[name] % tensor["ptrAlignment"] == 0
                dtype = self.DTYPES[tensor["dataType"]]
                memory[name] = tensor_at(pointers.pop(name), dtype, tensor["dim"], tensor["stride"])
        assert not pointers
        values = {name: tensor.double().contiguous() for name, tensor in memory.items()}
        keeps_nans = self.strict[descriptor.value] or (
            self.gpu.heeds_nan_request and self.wants_nans
        )
        for node in plan["operationGraph"]["nodes"]:
            name, values[name] = self.evaluate(node, values, shapes, keeps_nans)
            assert list(values[name].shape) == shapes[name]
        memory[name].copy_(values[name])
        stream = self.streams[handle]
        return self.gpu.finish(
            plan["engine"], handle, stream, memory[name], *pack[1003], nbytes.value
        )

    @staticmethod
    def evaluate(node, values, shapes, keeps_nans):
        if node.get("pointwiseMode") == "CUDNN_POINTWISE_ADD":
            return node["Y"], node["alpha1"] * values[node["X"]] + node["alpha2"] * values[
                node["B"]
            ]
        if node.get("pointwiseMode") == "CUDNN_POINTWISE_RELU_FWD":
            relu = values[node["X"]].clamp(node["lowerClip"], node["upperClip"])
            return node["Y"], relu if keeps_nans else without_nans(relu)
        assert (node["mode"], node["alpha"], node["beta"]) == ("CUDNN_CROSS_CORRELATION", 1, 0)
        assert node["mathPrec"] in ("CUDNN_DATA_FLOAT", "CUDNN_DATA_DOUBLE")
        rank = len(node["stride"])
        geometry = (node["stride"], node["pad"], node["dilation"], node.get("groupCount", 1))
        if "dX" in node:
            known = (shapes[node["dX"]], values[node["W"]], values[node["dY"]])
            return node["dX"], getattr(torch.nn.grad, f"conv{rank}d_input")(*known, *geometry)
        if "dW" in node:
            known = (values[node["X"]], shapes[node["dW"]], values[node["dY"]])
            return node["dW"], getattr(torch.nn.grad, f"conv{rank}d_weight")(*known, *geometry)
        convolve = getattr(F, f"conv{rank}d")
        return node["Y"], convolve(values[node["X"]], values[node["W"]], None, *geometry)


class CublasltDevice:
    """Invented algorithms: 1 needs 16-byte alignment and can split its sum; 2 takes anything."""

    DTYPES = {0: torch.float32, 1: torch.float64, 2: torch.float16, 14: torch.bfloat16}  # noqa: RUF012
    TILES = (11, 15, 18, 20)
    REFUSED_TILE = 18

    def __init__(self, gpu):
        self.gpu, self.library = gpu, cublaslt.library()

    def install(self, patch):
        patch.setattr(self.library, "cublasLtMatmulAlgoGetHeuristic", self.suggest)
        patch.setattr(self.library, "cublasLtMatmulAlgoCheck", self.check)
        patch.setattr(self.library, "cublasLtMatmulAlgoCapGetAttribute", self.capability)
        patch.setattr(self.library, "cublasLtMatmul", self.multiply)

    def read(self, kind, descriptor, attribute, ctype):
        value, get = ctype(), getattr(self.library, f"cublasLt{kind}GetAttribute")
        size = c_size_t(ctypes.sizeof(value))
        assert get(descriptor, attribute, byref(value), size, byref(c_size_t())) == 0
        return value.value

    @staticmethod
    def knobs(algo):
        return {knob.name: cublaslt.knob(algo, knob) for knob in Knob}

    def workspace(self, algo):
        return (
            1000 * self.knobs(algo)["SPLITK_NUM"] + 1 if self.knobs(algo)["SPLITK_NUM"] > 1 else 0
        )

    def suggest(self, handle, desc, a, b, c, d, preference, room, results, found):
        self.gpu.queries += 1
        limit = self.read("MatmulPreference", preference, 1, c_uint64)
        mask = self.read("MatmulPreference", preference, 3, c_uint32)
        aligned = min(self.read("MatmulPreference", preference, i, c_uint32) for i in (5, 6, 7, 8))
        for id_, tile, split, scheme in [
            (1, 15, 4, 1),
            (1, 15, 2, 2),
            (1, 20, 1, 0),
            (2, 11, 1, 0),
        ]:
            knobs = {Knob.ID: id_, Knob.TILE_ID: tile, Knob.SPLITK_NUM: split}
            algo = self.make(knobs | {Knob.REDUCTION_SCHEME: scheme})
            if not scheme & ~mask and self.workspace(algo) <= limit and (id_ == 2 or aligned >= 16):
                result = results[found._obj.value]
                result.algo, result.workspaceSize = algo, self.workspace(algo)
                found._obj.value += 1
        return 0

    @staticmethod
    def make(knobs):
        # The id is read-only to the API; it is the first word of the struct.
        algo = Algo()
        algo.data[0] = knobs.pop(Knob.ID)
        return cublaslt.with_knobs(algo, knobs)

    def check(self, handle, desc, a, b, c, d, algo, result):
        knobs = self.knobs(algo._obj)
        if knobs["TILE_ID"] == self.REFUSED_TILE or knobs["CLUSTER_SHAPE_ID"] not in (0, 3):
            return 15
        result._obj.workspaceSize = self.workspace(algo._obj)
        return 0

    def capability(self, algo, attribute, buffer, room, written):
        is_fancy = self.knobs(algo._obj)["ID"] == 1
        answers = {0: [is_fancy], 1: [7 * is_fancy], 2: [0], 6: self.TILES * is_fancy}
        answers |= {7: [2 * is_fancy], 13: []}
        values = answers.get(attribute, [16 if is_fancy else 2])
        written._obj.value = 4 * len(values)
        if buffer is not None:
            assert room == 4 * len(values)
            buffer[:] = values
        return 0

    def matrix(self, pointer, layout):
        fields = [
            (0, c_uint32),
            (2, c_uint64),
            (3, c_uint64),
            (4, c_int64),
            (5, c_int32),
            (6, c_int64),
        ]
        data, rows, columns, leading, batch, step = (
            self.read("MatrixLayout", layout, *field) for field in fields
        )
        assert leading >= rows
        return tensor_at(pointer, self.DTYPES[data], (batch, rows, columns), (step, 1, leading))

    def multiply(self, handle, desc, alpha, a, a_at, b, b_at, beta, c, c_at, d, d_at, *rest):
        algo, workspace, nbytes, stream = rest
        identity = self.knobs(algo._obj) | {"compute": self.read("MatmulDesc", desc, 0, c_int32)}
        assert nbytes >= self.workspace(algo._obj)
        assert identity["ID"] == 2 or not (a | b | c | d) % 16
        scale_type = self.read("MatmulDesc", desc, 1, c_int32)
        assert ctypes.sizeof(alpha._obj) == self.DTYPES[scale_type].itemsize
        left, right, output = self.matrix(a, a_at), self.matrix(b, b_at), self.matrix(d, d_at)
        left = left.mT if self.read("MatmulDesc", desc, 3, c_int32) else left
        right = right.mT if self.read("MatmulDesc", desc, 4, c_int32) else right
        result = alpha._obj.value * torch.bmm(left.double(), right.double())
        if beta._obj.value:
            result += beta._obj.value * self.matrix(c, c_at)
        epilogue = self.read("MatmulDesc", desc, 7, c_uint32)
        if epilogue & 4:
            pointer = self.read("MatmulDesc", desc, 8, c_void_p)
            result += tensor_at(pointer, output.dtype, (output.shape[1], 1), (1, 0))
        result = without_nans(result.relu()) if epilogue & 2 else result
        result = F.gelu(result, approximate="tanh") if epilogue & 32 else result
        assert result.shape == output.shape
        output.copy_(result)
        return self.gpu.finish(identity, handle, stream, output, workspace, nbytes)
