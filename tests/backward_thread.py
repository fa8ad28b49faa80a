"""Backward passes on a thread of their own, as torch's autograd engine runs those of a GPU.

The engine hands that thread torch's thread-local state, and none of Python's.
"""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack

_DEADLOCK_SECONDS = 200


class BackwardThread:
    def __init__(self):
        self._local = threading.local()
        self._worker = ThreadPoolExecutor(1, "backward", setattr, (self._local, "is_worker", True))
        self._run_backward = torch.autograd.graph._engine_run_backward

    def install(self, patch):
        for module in (torch.autograd, torch.autograd.graph):
            patch.setattr(module, "_engine_run_backward", self.run)
        return self

    def run(self, *args, **kwargs):
        if hasattr(self._local, "is_worker"):  # a pass inside another, as in a checkpoint
            return self._run_backward(*args, **kwargs)
        callers_state = _torchs_state()

        def work():
            with callers_state:
                return self._run_backward(*args, **kwargs)

        return self._worker.submit(work).result(_DEADLOCK_SECONDS)

    def stop(self):
        self._worker.shutdown()


def _torchs_state():
    """This thread's, as a context for another to enter."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    function_modes = list(map(torch._C._get_function_stack_at, range(_len_torch_function_stack())))
    dispatch_modes = list(map(torch._C._get_dispatch_stack_at, range(_len_torch_dispatch_stack())))
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    autocast_dtype, threads = torch.get_autocast_dtype("cpu"), torch.get_num_threads()

    @contextlib.contextmanager
    def entered():
        with contextlib.ExitStack() as stack:
            torch.set_autocast_dtype("cpu", autocast_dtype)
            torch.set_num_threads(threads)
            if hooks:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            for mode in function_modes:
                torch._C._push_on_torch_function_stack(mode)
                stack.callback(torch._C._pop_torch_function_stack)
            for mode in dispatch_modes:
                torch._C._push_on_torch_dispatch_stack(mode)
                stack.callback(torch._C._pop_torch_dispatch_stack, getattr(mode, "_mode_key", None))
            stack.enter_context(torch._C._ForceDispatchKeyGuard(*keys))
            yield

    return entered()
