"""The softmax, mhc and mx families under autograd, torch.compile and autocast."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given

import tilewright as tw
import tilewright.torch
from backends import FLOATS, assert_close, normal, product_error, random_shape, seeds
from processes import run_python
from random_mx import FORMATS, length_for, random_mx
from torch_checks import Recorder, assert_identical


@dataclass
class Problem:
    arrays: list
    ours: Callable
    formula: Callable
    """From a sign and float64 tensors. With +1 and magnitudes, it adds up the terms' magnitudes."""

    def leaves(self, on, random):
        return [on.strided(array, random).detach().requires_grad_() for array in self.arrays]


def any_float(random):
    return FLOATS[random.integers(3)]


def softmax(name, random, on, rows, width, dtype):
    dim = int(random.integers(-len(rows) - 1, len(rows) + 1))

    def formula(sign, dy, y):
        z = (dy * y).sum(dim, keepdim=True)
        return z.squeeze(dim) if name == "softmax_grad_front" else y * (dy + sign * z)

    arrays = [normal(random, (*rows, width), dtype) for _ in range(2)]
    return Problem(arrays, partial(getattr(tw, name), dim=dim), formula)


def mhc_post(random, on, rows, width, dtype, identity=False):
    n = int(random.choice([1, 3, 4, 4, 8]))
    parts = [((n, width), dtype), ((width,), dtype), ((n,), "f"), ((n, n), "f")]
    arrays = [normal(random, (*rows, *shape), kind) for shape, kind in parts[: 4 - identity]]

    def formula(sign, x, h_out, h_post, h_res=None):
        return h_post[..., None] * h_out[..., None, :] + (x if identity else h_res.mT @ x)

    def ours(x, h_out, h_post, h_res=None, **options):
        return tw.mhc_post(x, h_res, h_out, h_post, **options)

    return Problem(arrays, ours, formula)


def weights(random, on, rows, width, format):
    """In any of the OCP formats, unless `format` names one. Their K may be above `width`."""
    format = format or FORMATS[random.integers(3)]
    b, values = random_mx(on, random, (*rows, length_for(width, format)), format)
    return b, torch.tensor(values)


def mx_matmul(random, on, rows, width, dtype, format=None):
    n = int(random.integers(2, 150))
    b, values = weights(random, on, (n,), width, format)
    out_dtype = any_float(random).name
    return Problem(
        [normal(random, (*rows, b.k), dtype), normal(random, n, any_float(random))],
        lambda a, bias, **options: tw.mx_matmul(a, b, bias=bias, out_dtype=out_dtype, **options),
        lambda sign, a, bias: a @ (values.abs() if sign > 0 else values).T + bias,
    )


def mx_grouped_matmul(random, on, rows, width, dtype, format=None):
    """Rows at either end may be in no group."""
    m, groups, n = int(np.prod(rows)), int(random.integers(2, 5)), int(random.integers(2, 150))
    out_dtype = any_float(random).name
    b, values = weights(random, on, (groups, n), width, format)
    edges = np.sort(random.integers(m + 1, size=groups + 1))
    member = torch.tensor((edges[:-1, None] <= np.arange(m)) & (np.arange(m) < edges[1:, None]))
    offsets = on.put(edges)

    def ours(a, bias, **options):
        return tw.mx_grouped_matmul(
            a, b, offsets, bias=bias.view(groups, n), out_dtype=out_dtype, **options
        )

    def formula(sign, a, bias):
        products = a @ (values.abs() if sign > 0 else values).mT + bias.view(groups, 1, n)
        return (member[..., None] * products).sum(0)

    # The bias is flat, since a test lengthens every leaf that has more axes.
    arrays = [normal(random, (m, b.k), dtype), normal(random, (groups * n,), any_float(random))]
    return Problem(arrays, ours, formula)


PROBLEMS = {
    "softmax_grad_front": partial(softmax, "softmax_grad_front"),
    "softmax_grad": partial(softmax, "softmax_grad"),
    "mhc_post": mhc_post,
    "mhc_post identity": partial(mhc_post, identity=True),
    "mx_matmul": mx_matmul,
    "mx_matmul nvfp4": partial(mx_matmul, format="nvfp4"),
    "mx_grouped_matmul": mx_grouped_matmul,
    "mx_grouped_matmul nvfp4": partial(mx_grouped_matmul, format="nvfp4"),
}
each_problem = pytest.mark.parametrize("make", PROBLEMS.values(), ids=PROBLEMS)


def small(make, on, dtype=np.float32):
    random = np.random.default_rng(1)
    problem = make(random, on, (5, 3), 37, dtype)
    return problem, problem.leaves(on, random)


def with_gradients(function, leaves):
    result = function(*leaves)
    grad = torch.linspace(-1, 1, result.numel(), device=result.device).view(result.shape)
    return [result.detach(), *torch.autograd.grad(result, leaves, grad.to(result.dtype))]


@each_problem
@given(random=seeds)
def test_gradients_match_float64(on, make, random):
    rows, width = random_shape(random, [0, 1, 2]), int(random.integers(1, 200))
    problem = make(random, on, rows, width, any_float(random))
    leaves = problem.leaves(on, random)
    result = problem.ours(*leaves)
    grad = normal(random, result.shape, on.get(result.detach()).dtype)
    wanted = [i for i in range(len(leaves)) if random.random() < 0.8] or [0]
    for i, leaf in enumerate(leaves):
        leaf.requires_grad_(i in wanted)
    problem.ours(*leaves).backward(on.strided(grad, random))

    def in_float64(sign, prepare):
        *inputs, g = (torch.tensor(prepare(a.astype("d"))) for a in (*problem.arrays, grad))
        inputs = [t.requires_grad_() for t in inputs]
        return [t.numpy() for t in torch.autograd.grad(problem.formula(sign, *inputs), inputs, g)]

    want, magnitude = in_float64(-1, np.asarray), in_float64(1, np.abs)
    for i in wanted:
        dtype = problem.arrays[i].dtype
        assert_close(on.get(leaves[i].grad), want[i], magnitude[i], dtype, product_error(150))


@each_problem
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # opcheck's own
def test_opcheck(on, make):
    problem, leaves = small(make, on)
    with Recorder() as recorder:
        with_gradients(problem.ours, leaves)
    (forward, arguments), (backward, backward_arguments) = recorder.calls
    torch.library.opcheck(forward, arguments)
    torch.library.opcheck(
        backward, [a.detach() if torch.is_tensor(a) else a for a in backward_arguments]
    )


@pytest.mark.parametrize(("format", "k"), [("e2m1", 37), ("nvfp4", 48)])
def test_opcheck_of_packed_operands(on, format, k):
    x, ops = on.put(normal(np.random.default_rng(0), (3, k), "f")), torch.ops.tilewright
    parts = tw.mx_quantize(x, format)._parts
    torch.library.opcheck(ops.mx_quantize, (x, format, "floor"))
    torch.library.opcheck(ops.mx_dequantize, (*parts, torch.bfloat16))
    torch.library.opcheck(ops.mx_matmul, (*parts, *parts, None, torch.float32, "exact"))


@each_problem
def test_one_graph_serves_every_size(on, make):
    problem, leaves = small(make, on)
    compiled = torch.compile(
        lambda *t: problem.ours(*t), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    leaves = [leaf.detach().contiguous().requires_grad_() for leaf in leaves]
    assert_identical(with_gradients(compiled, leaves), with_gradients(problem.ours, leaves))
    longer = [torch.cat([t, t]).detach().requires_grad_() if t.ndim > 1 else t for t in leaves]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(with_gradients(compiled, longer), with_gradients(problem.ours, longer))


@pytest.mark.parametrize("format", FORMATS)
def test_mx_tensors_enter_and_leave_a_compiled_function(on, format):
    rounding = "floor" if format == "nvfp4" else "rceil"

    def function(x, t):
        quantized = tw.mx_quantize(x, format, scale_rounding=rounding)
        wrapped = tw.MXTensor(t.data, t.scale, format, k=x.shape[-1], tensor_scale=t.tensor_scale)
        padded = tw.MXTensor(t.data, t.scale, format, tensor_scale=t.tensor_scale)
        return quantized, tw.mx_matmul(quantized, wrapped), tw.mx_dequantize(padded, dtype=x.dtype)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in [(3, length_for(37, format)), (5, length_for(70, format))]:
        x = on.put(normal(np.random.default_rng(0), shape, np.float16))
        t = tw.mx_quantize(-x, format)
        (got, *got_rest), (want, *want_rest) = compiled(x, t), function(x, t)
        assert (type(got), got.format, got.shape) == (tw.MXTensor, format, shape)
        assert_identical([got.data, got.scale, *got_rest], [want.data, want.scale, *want_rest])
        assert_identical(got.tensor_scale, want.tensor_scale)


def test_inductor_trains_in_a_process_that_imported_nothing_else():
    done = run_python(
        "import tilewright as tw, torch\n"
        "x, h_post = torch.ones(2, 4, 32, requires_grad=True), torch.ones(2, 4)\n"
        "@torch.compile(fullgraph=True, dynamic=True)\n"
        "def layer(x, h_post, w, h_in):\n"
        "    return tw.mhc_post(x, None, tw.mx_matmul(h_in, tw.mx_quantize(w, 'e2m1')), h_post)\n"
        "h_in = torch.ones(2, 8, requires_grad=True)\n"
        "layer(x, h_post, torch.full((32, 8), 1.5), h_in).sum().backward()\n"
        "print(x.grad.unique().tolist(), h_in.grad.unique().tolist())"
    )
    assert done.stdout == "[1.0] [192.0]\n", done.stderr


@each_problem
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_the_dispatcher_is_not_used(on, make, mode, monkeypatch):
    problem, leaves = small(make, on)
    want = problem.ours(*leaves)
    with mode():
        compiled = torch.compile(lambda *t: problem.ours(*t), fullgraph=True, backend="aot_eager")
        assert_identical(compiled(*leaves), want)
        monkeypatch.setattr(tilewright.torch._library, "DISPATCHED", {})
        got = problem.ours(*leaves)
    assert_identical(got, want)
    assert not got.requires_grad


@each_problem
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_out_carries_the_gradient(on, make, compiled):
    problem, leaves = small(make, on)
    want = with_gradients(problem.ours, leaves)
    in_place = want[0].shape == leaves[0].shape

    def into_out(first, *rest):
        first = first.clone()
        out = first if in_place else torch.full_like(want[0], torch.nan)
        assert problem.ours(first, *rest, out=out) is out
        return out

    if compiled:
        into_out = torch.compile(into_out, fullgraph=True, backend="aot_eager")
    assert_identical(with_gradients(into_out, leaves), want)


def test_mhc_post_backward_repeats_on_long_streams(on):
    random = np.random.default_rng(0)
    shapes = [(130, 4, 4104), (130, 4, 4), (130, 4104), (130, 4)]
    leaves = [on.put(normal(random, shape, "f")).requires_grad_() for shape in shapes]

    def gradients(function, leaves):
        return torch.cat([g.flatten() for g in with_gradients(function, leaves)[1:]])

    def formula(x, h_res, h_out, h_post):
        return h_res.mT @ x + h_post[..., None] * h_out[:, None]

    got = on.on_any_threads(partial(gradients, tw.mhc_post, leaves))
    want = on.get(gradients(formula, [leaf.double() for leaf in leaves]))
    assert np.abs(got - want).max() < 1e-4


@each_problem
def test_a_second_derivative_is_an_error(on, make):
    problem, leaves = small(make, on)
    (first,) = torch.autograd.grad(
        problem.ours(*leaves).square().sum(), leaves[0], create_graph=True
    )
    with pytest.raises(NotImplementedError, match="_backward has no derivative"):
        first.sum().backward()


@pytest.mark.parametrize("name", [name for name in PROBLEMS if not name.startswith("mx_")])
def test_autocast_promotes_what_it_has_made_differ(on, name):
    problem, (first, *rest) = small(PROBLEMS[name], on)
    leaves = [first, *(t.detach().bfloat16().requires_grad_() for t in rest)]
    want = with_gradients(lambda *ts: problem.ours(*(t.float() for t in ts)), leaves)
    compiled = torch.compile(lambda *t: problem.ours(*t), fullgraph=True, backend="aot_eager")
    with torch.autocast(first.device.type, torch.bfloat16):
        assert_identical(with_gradients(problem.ours, leaves), want)
        assert_identical(with_gradients(compiled, leaves), want)
        assert_identical(problem.ours(*(t.detach() for t in leaves)), want[0])
        with pytest.raises(TypeError, match="must have dtype"):
            problem.ours(first.detach().int(), *leaves[1:])
    with pytest.raises(TypeError, match="must have dtype"):
        problem.ours(*leaves)


def test_autocast_leaves_mx_matmul_alone(on):
    problem, leaves = small(mx_matmul, on)
    with torch.autocast(leaves[0].device.type, torch.bfloat16):
        got = with_gradients(problem.ours, leaves)
    assert_identical(got, with_gradients(problem.ours, leaves))


def test_autocast_does_not_let_floats_pass_for_bytes(on):
    x = on.zeros(8, np.float16)
    with torch.autocast(x.device.type), pytest.raises(TypeError, match="data must hold bytes"):
        tw.MXTensor(x, x, "e4m3")


def test_bias_has_a_gradient_beside_packed_activations(on):
    a, b = (tw.mx_quantize(on.put(np.ones((rows, 8)), "f"), "e4m3") for rows in (5, 2))
    bias = on.zeros(2, "f").requires_grad_()
    tw.mx_matmul(a, b, bias=bias).sum().backward()
    assert bias.grad.tolist() == [5, 5]


def test_packed_bytes_never_get_a_silent_zero(on):
    x = on.put(np.ones((2, 8)), "f")
    t = tw.mx_quantize(x, "e4m3")
    b = tw.MXTensor(t.data.view(torch.float8_e4m3fn).requires_grad_(), t.scale, "e4m3")
    for result in (tw.mx_matmul(x, b), tw.mx_dequantize(b)):
        with pytest.raises(NotImplementedError, match="has no derivative"):
            result.sum().backward()


def test_mx_quantize_refuses_to_cut_a_gradient(on):
    x, message = on.zeros(8, "f").requires_grad_(), "mx_quantize: x must not require a gradient"

    def quantize(t):
        return tw.mx_quantize(t, "e4m3")

    for function in (quantize, torch.compile(quantize, backend="aot_eager")):
        with pytest.raises(ValueError, match=message):
            function(x)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=message):  # PyTorch wraps it
        torch.compile(quantize, fullgraph=True, backend="aot_eager")(x)
