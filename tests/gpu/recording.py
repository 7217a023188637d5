"""A CUDA graph's behaviour on the CPU: the operations of one run are repeated on the very same tensors.

No Python of the captured function runs again. So an input that is not refilled in place stays stale, and a host value
that it read stays frozen, as they would on a GPU.
"""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

aten = torch.ops.aten
HOST_SYNCS = {aten._local_scalar_dense, aten.item, aten.nonzero, aten.equal, aten.is_nonzero, aten.masked_select}


class Recorder(TorchDispatchMode):
    """Notes each torch operation, so that it can be run again on the same tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket not in HOST_SYNCS, f"{func} waits for the device, which a capture forbids"
        out = func(*args, **(kwargs or {}))

        def again():
            if "empty" in func.__name__:  # Fresh memory holds anything.
                out.view(torch.uint8).fill_(255)
            elif not func.is_view:
                for kept, new in zip(tree_leaves(out), tree_leaves(func(*args, **(kwargs or {}))), strict=True):
                    kept.copy_(new)

        self.calls.append(again)
        return out


def capture(compute):
    recorder, run = Recorder(), InterpretedFunction.run

    def launch(kernel, *args, **settings):
        recorder.calls.append(lambda: run(kernel, *args, **settings))
        with _disable_current_modes():
            run(kernel, *args, **settings)

    with mock.patch.object(InterpretedFunction, "run", launch), recorder:
        out = compute()

    def replay():
        for call in recorder.calls:
            call()
        return out

    return replay
