"""Kernels for `verify` to judge, in float32 NumPy. Each takes an operator's inputs by name."""

import numpy as np

from tilewright._testbench.running import Outcome


def run(kernel, sample):
    """As a command would: the result is raw bytes, which are read as the golden file's dtype."""
    op, file = sample.op, sample.op.result_file()
    inputs = {name: array.copy() for name, array in sample.inputs.items()}
    with np.errstate(all="ignore"):
        if op.name == "non_finite_check":
            result = kernel(list(inputs.values()))
            result = result if isinstance(result, np.ndarray) else np.float32([result])
        elif op.name == "scatter_mean":
            result = kernel(**inputs, segments=op.shape[2])
        else:
            result = kernel(**inputs)
    return Outcome(np.frombuffer(result.tobytes(), file.dtype).reshape(file.shape))
