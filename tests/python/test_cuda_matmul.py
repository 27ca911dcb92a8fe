"""mx_matmul at sizes that reach a GPU's every tile and split. PyTorch computes the float64 side."""

import pytest
import torch

import tilewright as tw
from backends import capture, product_error
from gpu_products import ROWS, WEIGHTS, Operands

FOLDED_N = 4097  # With 300 rows, this is large enough for `fast` to take the FP8 route on Hopper.
every_shape = pytest.mark.parametrize(("n", "k"), WEIGHTS)


@pytest.fixture
def operands(gpu):
    yield Operands(gpu)
    torch.cuda.empty_cache()


def product(a, b, dtype=torch.float32, **options):
    """Written twice, with the same bits, between margins that must stay poisoned."""
    m, n, results = a.shape[0], b.shape[0], []
    for margin in (64, 3):
        memory = torch.full((m * n + 2 * margin,), -(2.0**15), dtype=dtype, device=b.data.device)
        results.append(tw.mx_matmul(a, b, out=memory[margin:-margin].view(m, n), **options))
        assert (torch.cat([memory[:margin], memory[-margin:]]) == -(2.0**15)).all()
    assert torch.equal(*(result.view(torch.uint8) for result in results))
    return results[0]


def assert_product(got, a, b, bias=0):
    """`a` and `b` are float64."""
    want, magnitude = a @ b.T + bias, a.abs() @ b.abs().T + abs(bias)
    info = torch.finfo(got.dtype)
    allowed = product_error(a.shape[1]) * magnitude + info.eps / 2 * (want.abs() + info.tiny)
    wrong = (~torch.where(want.isnan(), got.isnan(), (got - want).abs() <= allowed)).nonzero()
    assert len(wrong) == 0, f"M={len(a)}: {len(wrong)} wrong, the first at {wrong[0].tolist()}"


@every_shape
def test_small_integers_multiply_exactly(operands, n, k):
    """Every partial sum fits float32, so not one term can hide in a tolerance."""
    b = operands.weights(n, k, (126, 128))
    b_values = operands.values(b)
    for m in ROWS:
        a = operands.activations(m, k, (126, 128), whole=True)
        assert torch.equal(product(a, b).double(), operands.values(a) @ b_values.T), f"M={m}"


@every_shape
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_random_values_with_a_bias(operands, n, k, dtype):
    b, bias = operands.weights(n, k), operands.normal(n)
    b_values = operands.values(b)
    for m in ROWS:
        for a in (operands.activations(m, k), operands.normal(m, k).to(dtype)):
            assert_product(product(a, b, dtype, bias=bias), operands.values(a), b_values, bias)


@pytest.mark.parametrize(("n", "k"), [*WEIGHTS, (301, 4112)])  # the last ends in half of a 32
@pytest.mark.parametrize("each_row", [False, True])
def test_nvfp4_weights_and_activations(operands, n, k, each_row):
    def stored(rows):
        return operands.nvfp4((rows,), k, operands.normal(rows if each_row else 1) / 100)

    b, bias = stored(n), operands.normal(n)
    b_values = operands.values(b)
    for m in ROWS:
        for a in (stored(m), operands.normal(m, k).bfloat16(), operands.normal(m, k)):
            assert_product(product(a, b, bias=bias), operands.values(a), b_values, bias)

        a, grad = operands.normal(m, k).requires_grad_(), operands.normal(m, n)
        (got,) = torch.autograd.grad(tw.mx_matmul(a, b), a, grad)
        assert_product(got, grad.double(), b_values.T)


@every_shape
@pytest.mark.parametrize("binades", [7, 14, 20])
def test_fast_keeps_small_weights_beside_large_ones(operands, n, k, binades):
    """The large blocks meet zeros, so the small ones make the whole result."""
    b = operands.weights(n, k, (120, 120))
    b.scale[:, ::4] += binades
    b_values = operands.values(b)
    for m in (64, 65, 513):
        a = operands.activations(m, k)
        a.data.view(m, -1, 32)[:, ::4] = 0
        want = operands.values(a) @ b_values.T
        error = product(a, b, precision="fast").double() - want
        assert (error.norm(dim=1) <= 1e-2 * want.norm(dim=1)).all(), f"M={m}"


@every_shape
def test_fast_stays_within_a_hundredth(operands, n, k):
    b, bias = tw.mx_quantize(operands.normal(n, k), "e2m1"), operands.normal(n) * 50
    b_values = operands.values(b)
    for m in ROWS:
        a = tw.mx_quantize(operands.normal(m, k), "e4m3")
        want = operands.values(a) @ b_values.T
        error = product(a, b, bias=bias, precision="fast").double() - bias - want
        assert (error.norm(dim=1) <= 1e-2 * want.norm(dim=1)).all(), f"M={m}"


@pytest.mark.parametrize("m", [128, 4096])
def test_fast_keeps_long_sums_that_do_not_cancel(operands, m):
    """FP8 tensor cores truncate, so left to themselves they would lose a tenth of these."""
    x = operands.normal(8192, 8192)
    for values in (x, x.abs()):  # The diagonal of a Gram matrix, and non-negative data.
        a, b = tw.mx_quantize(values[:m], "e4m3"), tw.mx_quantize(values, "e2m1")
        want = operands.values(a) @ operands.values(b).T
        error = product(a, b, precision="fast").double() - want
        assert (error.norm(dim=1) <= 1e-2 * want.norm(dim=1)).all()
        assert (error.diagonal().abs() <= 1e-2 * want.diagonal()).all()


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("m", [9, 37, 300])
def test_nan_reaches_exactly_the_outputs_that_use_it(operands, m, precision):
    a, b = operands.activations(m, 2880), operands.weights(FOLDED_N, 2880)
    b.scale[5, 0] = b.scale[8, -1] = b.scale[300, 41] = a.scale[2, 0] = a.scale[7, -1] = 255
    a.data[4, 77] = 0x7F
    want = operands.values(a) @ operands.values(b).T
    assert torch.equal(product(a, b, precision=precision).isnan(), want.isnan())


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("m", [1, 37, 300])
@pytest.mark.parametrize(
    ("a_scales", "b_scales"),
    [((90, 160), (90, 160)), ((10, 30), (230, 252)), ((220, 246), (2, 20)), ((119, 122), (2, 200))],
    ids=str,
)
def test_scales_across_the_range_of_float32(operands, m, a_scales, b_scales, precision):
    """FP8 cannot hold these, so `fast` must be exact too."""
    a, b = operands.activations(m, 2880, a_scales), operands.weights(FOLDED_N, 2880, b_scales)
    assert_product(product(a, b, precision=precision), operands.values(a), operands.values(b))


@pytest.mark.parametrize("m", [1, 16, 300])
def test_one_large_scale_among_small_ones(operands, m):
    """Only one warp then takes the branch for large scales."""
    a, b = operands.activations(m, 4096), operands.weights(1023, 4096)
    b.scale[17, 5] = b.scale[700, -1] = 135
    assert_product(product(a, b), operands.values(a), operands.values(b))


@pytest.mark.parametrize("m", [1, 16, 300])
def test_calls_in_a_graph_see_what_the_call_before_wrote(operands, m):
    """Kernels may start before their predecessor ends, and must still wait for its results."""
    side, layers = 2048, [operands.weights(2048, 2048, (119, 121)) for _ in range(6)]
    rewritten = operands.weights(side, side)
    x = operands.normal(len(layers) + 1, m, side).bfloat16()

    def forward():
        for i, layer in enumerate(layers):
            if i % 2:  # by a kernel: a copy would not overlap
                torch.add(layer.scale, 0, out=rewritten.scale)
                torch.add(layer.data, 0, out=rewritten.data)
            tw.mx_matmul(x[i], rewritten if i % 2 else layer, out=x[i + 1])

    graph, _ = capture(forward)
    x.copy_(operands.normal(*x.shape))
    graph.replay()
    for i, layer in enumerate(layers):
        assert_product(x[i + 1], x[i].double(), operands.values(layer))
