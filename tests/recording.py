"""Seeing which of the private ops a public function calls, and with what."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def recorded_calls(run):
    """(op, arguments) for each compiled op that `run` reaches, in backward too."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace.startswith("rlhf_ext"):
                calls.append((op, args))
            return op(*args, **(kwargs or {}))

    with Recorder():
        run()
    return [
        (op, tuple(a.detach() if isinstance(a, torch.Tensor) else a for a in args))
        for op, args in calls
    ]
