"""The GPU tests' shapes must keep reaching every tile when plans change. This needs no GPU."""

import itertools

import pytest

from backends import GPUS
from gpu_products import MATMUL_SHAPES, ROWS, WEIGHTS
from tilewright import _core

SWEEP = list(
    itertools.product(
        [2**power + 1 for power in range(12)],
        [round(1.5**power) for power in range(10, 28)],
        [96, 544, 2880, 8192],
    )
)


@pytest.fixture(params=["portable", "hopper"])
def tier(request):
    _core.use_tier(request.param)
    yield
    _core.use_tier(GPUS[0]["tier"] if GPUS else "hopper")


def routes(shapes):
    """On an H100: each kernel, with the block size and shared memory that tell its tiles apart."""
    plans = (_core.mx_matmul_cuda_plan(*shape, 132, 227 * 1024) for shape in shapes)
    launches = [launch for plan in plans for launch in plan["launches"]]
    tiles = {(launch["kernel"], launch["threads"], launch["shared_bytes"]) for launch in launches}
    return tiles | {("in a cluster", launch["cluster"] > 1) for launch in launches}


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize(
    "shapes",
    [MATMUL_SHAPES, [(m, n, k) for m in ROWS for n, k in WEIGHTS]],
    ids=["sanitized", "large"],
)
def test_the_matmul_shapes_reach_every_tile_that_a_sweep_does(shapes):
    assert routes(shapes) >= routes(SWEEP)
