"""The steps of a hyper-connection that come before a sublayer."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import mhc_formulas
import tilewright as tw
from backends import FLOATS, normal, random_shape, seeds
from mhc_formulas import as_tuple, assert_near
from torch_checks import Recorder, assert_identical

NAMES = ["mhc_sinkhorn", "mhc_reduce", "mhc_coefficients", "mhc_pre", "mhc_post_pre"]
each_function = pytest.mark.parametrize("name", NAMES)
each_variant = pytest.mark.parametrize(
    ("name", "head"), [(name, False) for name in NAMES] + [(name, True) for name in NAMES[3:]]
)


def draw(name, random, tokens, n, width, dtype, head):
    def floats(*shape):
        return normal(random, shape, np.float32)

    if name == "mhc_sinkhorn":
        return [(2 * floats(*tokens, n, n)).astype(dtype)]
    x = normal(random, (*tokens, n, width), dtype)
    if name == "mhc_reduce":
        return [x, floats(*tokens, n)]
    mixes, scales = (n, random.choice([1, 3])) if head else (n * (n + 2), 3)
    parameters = [floats(mixes, n * width) * (n * width) ** -0.5, floats(scales), floats(mixes)]
    post = [floats(*tokens, n, n), normal(random, (*tokens, width), dtype), floats(*tokens, n)]
    return [x, *(post if name == "mhc_post_pre" else []), *parameters]


def any_problem(name, random):
    tokens = random_shape(random, [0, 1, 2], 5) if random.random() < 0.8 else (67,)
    n, width = int(random.integers(1, 9)), int(random.choice([1, 2, 9, 64, 333]))
    arrays = draw(name, random, tokens, n, width, FLOATS[random.integers(3)], random.random() < 0.2)
    if name == "mhc_post_pre" and random.random() < 0.2:
        arrays[1] = None
    options = {}
    if name != "mhc_reduce" and random.random() < 0.5:
        options = {"iters": int(random.integers(1, 30)), "eps": 0.01}
        options |= {} if name == "mhc_sinkhorn" else {"norm_eps": 0.3}
    return arrays, options


def each(function, values):
    return [None if value is None else function(value) for value in values]


def double(array):
    return torch.tensor(array.astype(np.float64))


def in_float64(name, inputs, options, first_result):
    if name != "mhc_post_pre":
        return as_tuple(getattr(mhc_formulas, name)(*inputs, **options))
    x = mhc_formulas.mhc_post(*inputs[:4])
    rounded = x + (double(first_result) - x).detach()  # the pre step reads the streams as stored
    return x, *as_tuple(mhc_formulas.mhc_pre(rounded, *inputs[4:], **options))


@each_function
@settings(max_examples=20)
@given(random=seeds)
def test_values_match_float64(backend, name, random):
    arrays, options = any_problem(name, random)
    inputs = each(partial(backend.strided, random=random), arrays)
    call = partial(getattr(tw, name), *inputs, **options)
    got = [backend.get(result) for result in as_tuple(call())]
    backend.on_any_threads(lambda: as_tuple(call())[-1])

    want = in_float64(name, each(double, arrays), options, got[0])
    like_x = {"mhc_reduce": 1, "mhc_pre": 1, "mhc_post_pre": 2}.get(name, 0)
    for position, (ours, exact) in enumerate(zip(got, want, strict=True)):
        assert ours.dtype == (arrays[0].dtype if position < like_x else np.float32)
        assert_near(double(ours).to(getattr(torch, ours.dtype.name)), exact)


@each_function
@settings(max_examples=30)
@given(random=seeds)
def test_gradients_match_float64(on, name, random):
    arrays, options = any_problem(name, random)
    leaves = each(lambda array: on.strided(array, random).detach(), arrays)
    without = as_tuple(getattr(tw, name)(*leaves, **options))
    wanted = [i for i, a in enumerate(arrays) if a is not None and random.random() < 0.8] or [0]
    doubles = each(double, arrays)
    for i in wanted:
        leaves[i].requires_grad_(), doubles[i].requires_grad_()
    results = as_tuple(getattr(tw, name)(*leaves, **options))
    assert_identical(results, without)

    used = [i for i in range(len(results)) if random.random() < 0.8] or [0]
    grads = [normal(random, results[i].shape, on.get(without[i]).dtype) for i in used]
    given_grads = [on.strided(grad, random) for grad in grads]
    got, again = (
        torch.autograd.grad(
            [results[i] for i in used], [leaves[i] for i in wanted], given_grads, retain_graph=True
        )
        for _ in range(2)
    )
    assert_identical(got, again)
    assert [on.get(grad).tobytes() for grad in given_grads] == [grad.tobytes() for grad in grads]

    exact = in_float64(name, doubles, options, on.get(without[0]))
    inputs = [doubles[i] for i in wanted]
    loss = sum((exact[i] * double(grad)).sum() for i, grad in zip(used, grads, strict=True))
    want = torch.autograd.grad(loss + 0 * inputs[0].sum(), inputs, materialize_grads=True)
    for i, ours, exact in zip(wanted, got, want, strict=True):
        assert ours.dtype == leaves[i].dtype
        # The gradient of the new streams is rounded between the two steps, as in two calls.
        rounding = 2 * torch.finfo(leaves[0].dtype).eps if name == "mhc_post_pre" and i < 4 else 0
        assert_near(ours, exact, 1e-4 + rounding)


@given(random=seeds)
@settings(max_examples=15)
def test_the_fused_call_is_the_two_calls(backend, random):
    arrays, options = any_problem("mhc_post_pre", random)
    inputs = each(backend.put, arrays)
    got = tw.mhc_post_pre(*inputs, **options)
    x = tw.mhc_post(*inputs[:4])
    want = x, *as_tuple(tw.mhc_pre(x, *inputs[4:], **options))
    assert [backend.get(t).tobytes() for t in got] == [backend.get(t).tobytes() for t in want]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_streams_of_zeros(backend, dtype):
    weight = backend.put(normal(np.random.default_rng(0), (24, 32), "f"))
    inputs = (
        backend.zeros((3, 4, 8), dtype),
        weight,
        backend.put([1] * 3, "f"),
        backend.zeros(24, "f"),
    )
    h_in, h_post, h_res = results = tw.mhc_pre(*inputs)
    assert (backend.list(h_in), backend.list(h_post)) == ([[0] * 8] * 3, [[1] * 4] * 3)
    assert np.abs(backend.get(h_res) - np.float32(0.24999976)).max() <= 2**-25
    if backend.name != "numpy":
        with_gradients = tw.mhc_pre(*(t.requires_grad_() for t in inputs))
        assert_identical(with_gradients, results)
        gradients = torch.autograd.grad(sum(t.sum() for t in with_gradients), inputs)
        assert all(gradient.isfinite().all() for gradient in gradients)


@each_function
def test_read_only_and_broadcast_arrays(name):
    arrays = draw(name, np.random.default_rng(0), (5,), 4, 40, FLOATS[2], head=False)
    views = [np.broadcast_to(array[:1], array.shape) for array in arrays]
    got, want = (as_tuple(getattr(tw, name)(*given)) for given in (views, map(np.array, views)))
    assert [array.tobytes() for array in got] == [array.tobytes() for array in want]


def small(name, on, head=False, tokens=(5, 2)):
    arrays = draw(name, np.random.default_rng(1), tokens, 3, 37, np.float32, head)
    return [on.put(array).requires_grad_() for array in arrays]


def with_gradients(function, leaves):
    results = as_tuple(function(*leaves))
    grads = [torch.linspace(-1, 1, t.numel()).view(t.shape).to(t) for t in results]
    return [*(t.detach() for t in results), *torch.autograd.grad(results, leaves, grads)]


@each_variant
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # opcheck's own
def test_opcheck(on, name, head):
    leaves = small(name, on, head)
    with Recorder() as recorder:
        with_gradients(getattr(tw, name), leaves)
    forward, (backward, arguments), *_ = recorder.calls
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    torch.library.opcheck(*forward, test_utils=checks)
    detached = [a.detach() if torch.is_tensor(a) else a for a in arguments]
    torch.library.opcheck(backward, detached, test_utils=checks)


@each_variant
def test_one_graph_serves_every_number_of_tokens(on, name, head):
    function = getattr(tw, name)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, tokens in [("default", (5, 2)), ("fail_on_recompile", (7, 4))]:
        leaves = small(name, on, head, tokens)
        with torch.compiler.set_stance(stance):
            assert_identical(with_gradients(compiled, leaves), with_gradients(function, leaves))


@each_function
def test_a_second_derivative_is_an_error(on, name):
    leaves = small(name, on)
    loss = as_tuple(getattr(tw, name)(*leaves))[-1].square().sum()
    (first,) = torch.autograd.grad(loss, leaves[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="_backward has no derivative"):
        first.sum().backward()


@pytest.mark.parametrize("name", NAMES[1:])
def test_autocast_promotes_what_it_has_lowered(on, name):
    function, (x, *rest) = getattr(tw, name), small(name, on)
    leaves = [x, *(t.detach().bfloat16().requires_grad_() for t in rest)]
    want = with_gradients(lambda *ts: function(*(t.float() for t in ts)), leaves)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_identical(with_gradients(function, leaves), want)
        with torch.no_grad():
            assert_identical(as_tuple(function(*leaves))[0], want[0])


# fmt: off
ERRORS = [
    (lambda t: tw.mhc_sinkhorn(t(2, 3)), ValueError,
     "mhc_sinkhorn: logits must have shape [..., n, n] with n at most 8, got [2, 3]"),
    (lambda t: tw.mhc_sinkhorn(t(2, 2), iters=0), ValueError,
     "mhc_sinkhorn: iters must be in [1, 1000], got 0"),
    (lambda t: tw.mhc_sinkhorn(t(2, 2), iters=2.0), TypeError,
     "mhc_sinkhorn: iters must be an integer, got float"),
    (lambda t: tw.mhc_reduce(t(2, 4, 5), t(4)), ValueError,
     "mhc_reduce: h_pre must have shape [2, 4] to match x [2, 4, 5], got [4]"),
    (lambda t: tw.mhc_coefficients(t(9, 1), t(9, 9), t(1), t(9)), ValueError,
     "mhc_coefficients: x must have shape [..., n, D] with n from 1 to 8, got [9, 1]"),
    (lambda t: tw.mhc_pre(t(2, 5), t(10, 8), t(3), t(8)), ValueError,
     "mhc_pre: weight must have shape [8, 10], or [2, 10] for h_pre alone, to match x [2, 5], "
     "got [10, 8]"),
    (lambda t: tw.mhc_pre(t(2, 5), t(8, 10), t(8), t(3)), ValueError,
     "mhc_pre: scale must have shape [3] to match weight [8, 10], got [8]"),
    (lambda t: tw.mhc_pre(t(2, 5), t(8, 10, dtype="f2"), t(3), t(8)), TypeError,
     "mhc_pre: weight must have dtype float32, got float16"),
    (lambda t: tw.mhc_pre(t(2, 5), t(8, 10), t(3), None), TypeError,
     "mhc_pre: bias must be a NumPy array or a PyTorch tensor, got None"),
    (lambda t: tw.mhc_pre(t(2, 5), t(8, 10), t(3), t(8), norm_eps=-1), ValueError,
     "mhc_pre: norm_eps must be finite and at least 0, got -1"),
    (lambda t: tw.mhc_pre(t(2, 5), t(8, 10), t(3), t(8), eps=None), TypeError,
     "mhc_pre: eps must be a number, got NoneType"),
    (lambda t: tw.mhc_post_pre(t(2, 5), None, t(4), t(2), t(8, 10), t(3), t(8)), ValueError,
     "mhc_post_pre: h_out must have shape [5] to match x [2, 5], got [4]"),
]
# fmt: on


@pytest.mark.parametrize(("call", "error", "message"), ERRORS, ids=[case[2] for case in ERRORS])
def test_errors_are_the_same_with_gradients(on, call, error, message):
    for gradients in (False, True):
        with (
            pytest.raises(error, match=f"^{re.escape(message)}$"),
            torch.set_grad_enabled(gradients),
        ):
            call(lambda *shape, dtype="f4": on.zeros(shape, dtype).requires_grad_())
