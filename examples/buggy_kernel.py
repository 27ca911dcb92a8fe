"""A float32 softmax_grad, cut up as on an NPU, with two bugs that `tilewright verify` finds.

    tilewright verify softmax_grad --run 'python examples/buggy_kernel.py {}'

docs/npu-kernels.md fixes them.
"""

import json
import sys
from pathlib import Path

import numpy as np

CORES = 40
BLOCK = 8  # The floats in 32 bytes, which is the least that a core can move.


def kernel(core: int, dy: np.ndarray, y: np.ndarray, dx: np.ndarray) -> None:
    """What one core does."""
    rows, cols = y.shape
    share = max(rows // CORES, 1)
    mine = slice(core * share, (core + 1) * share)
    summed = cols // BLOCK * BLOCK
    total = (dy[mine, :summed] * y[mine, :summed]).sum(1, keepdims=True)
    dx[mine] = y[mine] * (dy[mine] - total)


def main(folder: Path) -> None:
    """What the host does."""
    shape = json.loads((folder / "sample.json").read_bytes())["shape"]
    dy = np.fromfile(folder / "input/input_x.bin", np.float32).reshape(shape)
    y = np.fromfile(folder / "input/input_y.bin", np.float32).reshape(shape)
    dx = np.zeros(shape, np.float32)
    for core in range(CORES):
        kernel(core, dy, y, dx)
    dx.tofile(folder / "actual.bin")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
