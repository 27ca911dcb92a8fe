"""A bad argument names the operator, itself, what was expected and what was given."""

import re
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright as tw
from backends import finish
from torch_checks import Recorder


def mx(t, rows, k, format="e2m1"):
    return tw.mx_quantize(t(rows, k), format)


def overlapping(t):
    storage = t(7)
    return tw.softmax_grad(storage[:6], t(6), out=storage[1:])


def out_is_y(t):
    y = t(6)
    return tw.softmax_grad(t(6), y, out=y)


# fmt: off
CASES = [
    (lambda t: tw.softmax_grad(t(2, 3), t(2, 4)), ValueError,
     "softmax_grad: y must have shape [2, 3] to match dy [2, 3], got [2, 4]"),
    (lambda t: tw.softmax_grad(t(2, dtype="f8"), t(2)), TypeError,
     "softmax_grad: dy must have dtype float32, float16 or bfloat16, got float64"),
    (lambda t: tw.softmax_grad(t(2), t(2, dtype="f2")), TypeError,
     "softmax_grad: y must have dtype float32 to match dy, got float16"),
    (lambda t: tw.softmax_grad(t(2), t(2), dim=1), IndexError,
     "softmax_grad: dim must be in [-1, 0] for dy [2], got 1"),
    (lambda t: tw.softmax_grad(t(2), t(2), dim=0.0), TypeError,
     "softmax_grad: dim must be an integer, got float"),
    (lambda t: tw.softmax_grad(t(), t()), ValueError,
     "softmax_grad: dy must have at least one axis, got shape []"),
    (lambda t: tw.softmax_grad([1.0], t(1)), TypeError,
     "softmax_grad: dy must be a NumPy array or a PyTorch tensor, got list"),
    (lambda t: tw.softmax_grad(t(*[1] * 13), t(1)), ValueError,
     "softmax_grad: dy must have at most 12 axes, got 13"),
    (overlapping, ValueError,
     "softmax_grad: out must be exactly dy or share no memory with it, got views that overlap"),
    (out_is_y, ValueError,
     "softmax_grad: out must not share memory with y, got views that overlap"),
    (lambda t: tw.softmax_grad_front(t(2, 3), t(2, 3), out=t(2, 1)), ValueError,
     "softmax_grad_front: out must have shape [2] to match dy [2, 3], got [2, 1]"),
    (lambda t: tw.softmax_grad_front(t(2, 3), t(2, 3), out=t(2, dtype="f2")), TypeError,
     "softmax_grad_front: out must have dtype float32, got float16"),
    (lambda t: tw.non_finite_check([t(1), t(1, dtype="i4")]), TypeError,
     "non_finite_check: tensors[1] must have dtype float32, float16, bfloat16 or float64, "
     "got int32"),
    (lambda t: tw.non_finite_check([t(1), None]), TypeError,
     "non_finite_check: tensors[1] must be a NumPy array or a PyTorch tensor, got None"),
    (lambda t: tw.non_finite_check({"w": t(1)}), TypeError,
     "non_finite_check: tensors must be a list of tensors, got dict"),
    (lambda t: tw.mhc_post(t(8, 4, 512), t(8, 4, 3), t(8, 512), t(8, 4)), ValueError,
     "mhc_post: h_res must have shape [8, 4, 4] to match x [8, 4, 512], got [8, 4, 3]"),
    (lambda t: tw.mhc_post(t(4), None, t(4), t(4)), ValueError,
     "mhc_post: x must have shape [..., n, D], got [4]"),
    (lambda t: tw.mhc_post(t(4, 5), None, t(5), t(4, dtype="f2")), TypeError,
     "mhc_post: h_post must have dtype float32, got float16"),
    (lambda t: tw.scatter_mean_div(t(4, 5), t(5)), ValueError,
     "scatter_mean_div: count must have a shape that is a prefix of src's [4, 5], got [5]"),
    (lambda t: tw.scatter_mean(t(4, 5), t(4)), TypeError,
     "scatter_mean: index must have dtype int32 or int64, got float32"),
    (lambda t: tw.scatter_mean(t(4, 5), t(4, dtype="i8")), ValueError,
     "scatter_mean: index must have shape [5] to match dim -1 of src [4, 5], got [4]"),
    (lambda t: tw.scatter_mean(t(4, 5), t(4, 2, dtype="i8")), ValueError,
     "scatter_mean: index must have a shape that broadcasts to the leading axes of src [4, 5], "
     "got [4, 2]"),
    (lambda t: tw.scatter_mean(t(4, 5), t(4, dtype="i8"), 0, t(2, 6)), ValueError,
     "scatter_mean: out must have the shape of src [4, 5] except along dim 0, got [2, 6]"),
    (lambda t: tw.scatter_mean(t(4), t(4, dtype="i8"), dim_size=-1), ValueError,
     "scatter_mean: dim_size must be in [0, 72057594037927936), got -1"),
    (lambda t: tw.scatter_mean(t(4), t(4, dtype="i8"), dim_size=2**50), MemoryError,
     "scatter_mean: no memory for a float32 result of shape [1125899906842624]"),
    (lambda t: tw.softmax_grad(t(2), t(2), dim=2**40), ValueError,
     "softmax_grad: dim must fit in 32 bits, got 1099511627776"),
    (lambda t: tw.scatter_mean(t(2, 0), t(2, dtype="i8"), 0, dim_size=1), IndexError,
     "scatter_mean: index[0] must be in [0, 1), got 1"),
    (lambda t: tw.mx_quantize(t(4), "fp4"), ValueError,
     "mx_quantize: format must be one of 'e4m3', 'e5m2', 'e2m1', 'nvfp4', got 'fp4'"),
    (lambda t: tw.mx_quantize(t(4), "e2m1", scale_rounding=None), ValueError,
     "mx_quantize: scale_rounding must be one of 'floor', 'ceil', 'rceil', 'even', got None"),
    (lambda t: tw.MXTensor(t(2, 32, dtype="u1"), t(2, 1, dtype="u1"), "e2m1"), ValueError,
     "MXTensor: scale must have shape [2, 2], or longer rows, to match e2m1 data [2, 32], "
     "got [2, 1]"),
    (lambda t: tw.MXTensor(t(2, 4, dtype="u1"), t(2, 1, dtype="u1"), "e2m1", k=6), ValueError,
     "MXTensor: k must be 7 or 8 for e2m1 data [2, 4], got 6"),
    (lambda t: tw.MXTensor(t(4, dtype=ml_dtypes.float8_e5m2), t(1, dtype="u1"), "e4m3"), TypeError,
     "MXTensor: data must have dtype int8, uint8 or float8_e4m3fn, got float8_e5m2"),
    (lambda t: tw.mx_dequantize(mx(t, 1, 2), dtype=np.float64), TypeError,
     "mx_dequantize: dtype must be float32, float16 or bfloat16, got float64"),
    (lambda t: tw.mx_matmul(t(1, 32), mx(t, 3, 64)), ValueError,
     "mx_matmul: b must have shape [N, 32] to match a [1, 32], got [3, 64]"),
    (lambda t: tw.mx_matmul(t(1, 2), None), TypeError,
     "mx_matmul: b must be an MXTensor, got NoneType"),
    (lambda t: tw.mx_matmul(t(1, 2), mx(t, 3, 2), bias=t(2)), ValueError,
     "mx_matmul: bias must have shape [3] to match b [3, 2], got [2]"),
    (lambda t: tw.mx_matmul(t(1, 2), mx(t, 3, 2), out_dtype="float16", out=t(1, 3)), TypeError,
     "mx_matmul: out must have dtype float16 to match out_dtype, got float32"),
    (lambda t: tw.mx_matmul(t(1, 2), mx(t, 3, 2), precision="int8"), ValueError,
     "mx_matmul: precision must be one of 'exact', 'fast', got 'int8'"),
    (lambda t: tw.set_num_threads(-1), ValueError,
     "set_num_threads: n must be in [0, 1024], got -1"),
]
# fmt: on


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_message_and_nothing_written(kind, call, error, message):
    made = []

    def ones(*shape, dtype="f4"):
        made.append(kind.put(np.ones(shape), dtype))
        return made[-1]

    with pytest.raises(error, match=f"^{re.escape(message)}$"):
        finish(lambda: call(ones))
    assert all((kind.get(tensor) == 1).all() for tensor in made)


def weights(*shape):
    return tw.mx_quantize(torch.ones(shape), "e2m1")


INDEX = torch.tensor([0, 1, 0, 1])
POINTERS = torch.tensor([0, 1, 4])

# Each gets two tensors of [4, 4].
OVERLAPS = {
    "scatter_sum": lambda x, y: tw.scatter_sum(x, INDEX, 0, x[:2]),
    "scatter_max": lambda x, y: tw.scatter_max(x, INDEX, 0, x),
    "segment_csr": lambda x, y: tw.segment_csr(x, POINTERS, x[2:]),
    "gather_coo": lambda x, y: tw.gather_coo(x[:2], INDEX, x),
    "scatter_mean_div": lambda x, y: tw.scatter_mean_div(x, y[0], out=x.T),
    "count": lambda x, y: tw.scatter_mean_div(x, y[0], out=y),
    "softmax_grad": lambda x, y: tw.softmax_grad(x[:3], y[:3], out=x[1:]),
    "y": lambda x, y: tw.softmax_grad(x, y, out=y),
    "softmax_grad_front": lambda x, y: tw.softmax_grad_front(x, y, out=x[0]),
    "itself": lambda x, y: tw.softmax_grad(x, x, out=y[0].expand(4, 4)),
    "mhc_post": lambda x, y: tw.mhc_post(x, None, y[0], y[1], out=x.T),
    "h_res": lambda x, y: tw.mhc_post(x, y, x[0].clone(), x[1].clone(), out=y),
    "mx_matmul": lambda x, y: tw.mx_matmul(x, weights(4, 4), out=x),
    "bias": lambda x, y: tw.mx_matmul(x, weights(4, 4), bias=y[0], out=y),
    "mx_grouped_matmul": lambda x, y: tw.mx_grouped_matmul(x, weights(2, 4, 4), POINTERS, out=x),
    "offsets": lambda x, y: tw.mx_grouped_matmul(
        x, weights(2, 4, 4), y.detach()[0, :3].view(torch.int32), out=y
    ),
}


def under_a_mode(function):
    def recorded(*tensors):
        with Recorder():
            return function(*tensors)

    return recorded


ROUTES = {
    "eager": lambda function: function,
    "mode": under_a_mode,
    "make_fx": make_fx,
    "symbolic": partial(make_fx, tracing_mode="symbolic", _allow_non_fake_inputs=True),
    "compiled": partial(torch.compile, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", OVERLAPS)
def test_an_overlapping_out_is_refused_on_every_route(name, route):
    with pytest.raises(ValueError, match=r"out must .* overlap") as direct:
        OVERLAPS[name](torch.ones(4, 4), torch.ones(4, 4))
    with_gradients = route in ("eager", "mode")  # Otherwise these two would call directly.
    x, y = (torch.ones(4, 4, requires_grad=with_gradients).clone() for _ in range(2))
    torch.compiler.reset()
    error = RuntimeError if route == "compiled" else ValueError  # The compiler wraps any error.
    with pytest.raises(error, match=re.escape(str(direct.value))):
        ROUTES[route](OVERLAPS[name])(x, y)
    assert (x == 1).all()
    assert (y == 1).all()


def test_an_overlap_is_found_between_tensors_that_wrap_the_same_array():
    array = np.ones(7, np.float32)
    dy, out = torch.from_numpy(array[:6]), torch.from_numpy(array[1:])
    with pytest.raises(ValueError, match="out must be exactly dy or share no memory with it"):
        tw.softmax_grad(dy, torch.ones(6, requires_grad=True), out=out)


def test_a_compiled_out_may_interleave_with_an_input_and_the_check_leaves_the_graph():
    def function(storage):
        tw.softmax_grad(storage[:, 0], storage[:, 1], out=storage[:, 2])
        y = storage[:, 1]
        return tw.softmax_grad(storage[:, 0], y, out=y.clone())

    graphs = []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph.code) or make_boxed_func(graph)
    )
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for rows, stance in [(2, "default"), (5, "fail_on_recompile")]:
        want = torch.rand(rows, 3)
        got = want.clone()
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(got), function(want))
        assert torch.equal(got, want)
    assert "softmax_grad" in graphs[0]
    assert "check_out" not in graphs[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, index: tw.softmax_grad(x, x, dim=1.5),
        lambda x, index: tw.scatter_sum(x, index, 2**70),
        lambda x, index: tw.scatter_softmax(x, index, dim_size="2"),
        lambda x, index: tw.scatter_sum(x, index, dim_size=torch.tensor(2.5)),
        lambda x, index: tw.softmax_grad(x, x, dim=torch.tensor(0.5)),
        lambda x, index: tw.scatter_logsumexp(x, index, eps=None),
        lambda x, index: tw.mx_matmul(x, tw.mx_quantize(torch.ones(3, 2), "e2m1"), precision=1),
    ],
)
def test_a_bad_option_is_the_same_error_with_gradients(call):
    with pytest.raises((TypeError, ValueError), match=" must ") as without:
        call(torch.ones(2), torch.arange(2))
    with pytest.raises(without.type, match=re.escape(str(without.value))):
        call(torch.ones(2, requires_grad=True), torch.arange(2))


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (torch.ones(2).to_sparse(), TypeError, "be a dense tensor, got a torch.sparse_coo one"),
        (np.ma.ones(2, "f"), TypeError, "have no mask, got a MaskedArray"),
        (np.array(["a", "b"]), TypeError, "have a standard float or integer dtype, got str32"),
        (np.ones(2, ml_dtypes.float4_e2m1fn), TypeError, "hold two e2m1 values in each byte"),
    ],
)
def test_tensors_that_cannot_be_read(value, error, message):
    with pytest.raises(error, match=f"^scatter_mean: index must {message}"):
        tw.scatter_mean(torch.ones(2), value)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.frombuffer(bytes(8), "f"), "be writable, got a read-only array"),
        (np.ones(2, ">f"), "have native byte order"),
        (torch.ones(1).expand(2), "have an address of its own for each element"),
        (torch.ones(2, dtype=torch.complex64).conj().imag, "hold its own values"),
    ],
)
def test_outputs_that_cannot_be_written(out, message):
    with pytest.raises(ValueError, match=f"^softmax_grad: out must {message}"):
        tw.softmax_grad(torch.ones(2), torch.ones(2), out=out)


def test_out_must_be_a_tensor_to_carry_a_gradient():
    with pytest.raises(TypeError, match=r"^softmax_grad: out must be a PyTorch tensor to be"):
        tw.softmax_grad(torch.ones(2, requires_grad=True), torch.ones(2), out=np.ones(2, "f"))


def test_views_that_interleave_without_sharing_are_fine(kind):
    storage = kind.put([[1, 0.25, 9], [3, 0.75, 9]], "f")
    tw.softmax_grad(storage[:, 0], storage[:, 1], out=storage[:, 2])
    assert kind.list(storage) == [[1, 0.25, -0.375], [3, 0.75, 0.375]]
