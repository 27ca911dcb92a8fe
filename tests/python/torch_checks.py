"""Ways to check what a call did under PyTorch: its exact results, and the operators it ran."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


class Recorder(TorchDispatchMode):
    """Notes each of our operators that is called, with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "tilewright":
            self.calls.append((function, args))
        return function(*args, **(kwargs or {}))
