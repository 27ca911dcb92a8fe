"""The GPU's kernels, on small inputs: tools/gpu_run.sh runs this file under compute-sanitizer."""

import numpy as np
import pytest

import cases
import formulas
import tilewright as tw
from backends import BF16, assert_close, finish, normal, product_error
from gpu_products import MATMUL_SHAPES
from tilewright import _core
from tilewright._experts import mx_experts

F16, F32 = np.float16, np.float32

# The comments name the kernels or routes that a line is there for.
IN_EVERY_LAYOUT = [
    (cases.softmax_grad_front, (37, 64), F32),  # rows that share a warp
    (cases.softmax_grad_front, (3, 4096), BF16),  # a block for each row
    (cases.softmax_grad_front, (2, 40_001), F16),  # merge
    (cases.softmax_grad_front, (3, 70, 5), F32, 1),  # down columns
    (cases.softmax_grad, (37, 7), F16),
    (cases.softmax_grad, (3, 4096), BF16),
    (cases.softmax_grad, (2, 32_768), BF16),  # a full block, or a cluster
    (cases.softmax_grad, (1, 131_072), F32),  # apply, or the largest cluster
    (cases.softmax_grad, (1, 70_001), BF16),
    (cases.softmax_grad, (3, 70, 5), BF16, 1),
    (cases.softmax_grad, (1000, 33), F32, 0),
    (cases.non_finite_check, (1, 33, 5000), F16),
    (cases.non_finite_check, (7, 1025), np.float64),
    (cases.mhc_post, 3, 4, 264, BF16),
    (cases.mhc_post, 2, 11, 64, F32),  # streams through the cache
    (cases.scatter_mean_div, 33, 72, BF16),
    (cases.scatter_mean, (300, 72), 300, 50, F16),
    (cases.scatter_mean, (5, 40, 3), (5, 40), 9, F32, 1),  # an index for each batch
    (cases.scatter_mean, (300, 12), 300, 50, F32, 0, False),  # atomics
    (cases.mx_quantize, (5, 96), "e2m1", BF16),
    (cases.mx_quantize, (5, 77), "e4m3", F32),
    (cases.mx_dequantize, (5, 96), "e5m2", BF16),
    (cases.mx_dequantize, (5, 77), "e2m1", F32),
    (cases.mx_matmul, 3, 65, 160),
    (cases.mx_grouped_matmul, 21, 4, 65, 160),
    (cases.mx_experts, 5, 2, 3, 77, 33),
]
DENSE = [
    (cases.non_finite_check, (3,) * 260, F32),  # the large table
    (cases.scatter_mean, (60_000, 4), 60_000, 2, F32),  # leaves and branches
    *((cases.mx_matmul, *shape) for shape in MATMUL_SHAPES),
    (cases.mx_matmul, 5, 33, 77, "e2m1", "e2m1"),
    (cases.mx_matmul, 9, 130, 608, "e5m2", "e4m3"),
    (cases.mx_matmul, 70, 130, 96, BF16, "e5m2"),
    (cases.mx_matmul, 9, 130, 608, F16),
    (cases.mx_matmul, 9, 130, 608, F32),
    (cases.mx_grouped_matmul, 300, 3, 300, 1056, F16),
    (cases.mx_grouped_matmul, 4000, 40, 300, 288),  # bands of every width, in the widest tile
    (cases.mx_grouped_matmul, 900, 600, 5, 32),  # more groups than threads
    (cases.mx_experts, 1, 4, 6, 1056, 160),  # split-K
    (cases.mx_experts, 300, 2, 1100, 5, 3),  # counters in global memory
    *(
        (cases.mx_matmul, *shape, "e4m3", "e2m1", "fast")
        # Each folded tile, alone and in a cluster. Smaller products are not folded.
        for shape in [(65, 8500, 1184), (65, 4097, 4128), (129, 17001, 544), (129, 4097, 2880)]
    ),
]


def dense(gpu, array):
    return gpu.put(array)


def misaligned(gpu, array):
    return gpu.put(np.insert(array.ravel(), 0, 0))[1:].view(array.shape)


def gapped(gpu, array):
    return gpu.put(np.repeat(array, 2, -1))[..., 1::2]


def name(value):
    if isinstance(value, tuple):
        return " ".join(getattr(part, "__name__", str(part)) for part in value)[:80]
    return value.__name__


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [(recipe, layout) for recipe in IN_EVERY_LAYOUT for layout in (dense, misaligned, gapped)]
    + [(recipe, dense) for recipe in DENSE],
    ids=name,
)
def test_kernel(gpu, recipe, layout):
    make_case, *arguments = recipe
    case = make_case(*arguments)
    arrays = case.draw(np.random.default_rng(0))
    case.check(gpu.get(case.call(*(layout(gpu, array) for array in arrays))), arrays)


@pytest.mark.parametrize("layout", [dense, misaligned, gapped], ids=name)
@pytest.mark.parametrize("k", [608, 624])
def test_nvfp4_products(gpu, k, layout):
    random = np.random.default_rng(0)
    *parts, _ = formulas.nvfp4_quantize(random.standard_normal((130, k), F32))
    parts.append(random.random(130, F32))
    data, scale, tensor_scale = (layout(gpu, part) for part in parts)
    b = tw.MXTensor(data, scale, "nvfp4", tensor_scale=tensor_scale)
    values = formulas.nvfp4_dequantize(*parts)
    assert_close(
        gpu.get(tw.mx_matmul(b, b)), *formulas.matmul(values, values), F32, product_error(k)
    )


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(9, 65, 608), (513, 301, 608), (9, 17001, 96), (1024, 301, 608), (513, 4097, 96)],
)
def test_nvfp4_weights_in_each_hopper_tile(gpu, m, n, k):
    """The test above never reaches these, since NVFP4 activations go to the portable kernel."""
    random = np.random.default_rng(0)
    a = normal(random, (m, k), BF16)
    parts = formulas.nvfp4_quantize(random.standard_normal((n, k), F32))
    data, scale, tensor_scale = map(gpu.put, parts)
    got = tw.mx_matmul(
        gpu.put(a), tw.MXTensor(data, scale, "nvfp4", tensor_scale=tensor_scale), out_dtype=F32
    )
    want = formulas.matmul(a, formulas.nvfp4_dequantize(*parts))
    assert_close(gpu.get(got), *want, F32, product_error(k))


def test_finding_the_largest_index(gpu):
    index = np.random.default_rng(0).integers(0, 5000, 3001)
    means = gpu.get(tw.scatter_mean(gpu.put(index, F32), gpu.put(index)))
    assert (len(means), means[index].tolist()) == (index.max() + 1, index.tolist())


@pytest.mark.parametrize("deterministic", [True, False])
def test_bad_indices_reach_no_memory(gpu, deterministic):
    src, out = gpu.put(np.ones((5, 4)), F32), gpu.zeros((2, 4), F32)
    index = gpu.put([1, 2, -1, 2**40, -(2**63)])
    with pytest.raises(IndexError, match=r"index\[1\] must be in \[0, 2\), got 2$"):
        finish(lambda: tw.scatter_mean(src, index, 0, out, deterministic=deterministic))
    assert gpu.list(out) == [[0] * 4, [1] * 4]


@pytest.mark.parametrize("bad", [-1, 2**40, -(2**63), 2**63 - 1])
def test_bad_routing_reaches_no_memory(gpu, bad):
    x = gpu.put(np.ones((3, 32)), F32)
    b = tw.mx_quantize(gpu.put(np.ones((2, 32, 32)), F32), "e2m1")
    with pytest.raises(IndexError, match=rf"offsets\[1\] must be in \[0, 4\), got {bad}$"):
        finish(lambda: tw.mx_grouped_matmul(x, b, gpu.put([0, bad, 3])))
    with pytest.raises(IndexError, match=rf"index\[2, 0\] must be in \[0, 2\), got {bad}$"):
        finish(lambda: mx_experts(x, gpu.put([[1], [0], [bad]]), x[:, :1], b, b, b))


def test_the_plain_read_changes_nothing(gpu):
    values = np.random.default_rng(0).standard_normal(10_004, F32)
    tensor = gpu.put(values)
    _core.plain_read(tensor)
    assert gpu.get(tensor).tobytes() == values.tobytes()
