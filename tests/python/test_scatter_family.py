"""The torch_scatter functions: values and gradients against float64 PyTorch."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import tilewright as tw
from backends import BF16, normal, random_shape, seeds

REDUCE = {"sum": "sum", "mean": "mean", "mul": "prod", "min": "amin", "max": "amax"}
NAMES = [*REDUCE, "std", "logsumexp", "softmax", "log_softmax"]
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}


@pytest.fixture
def where(device):
    return "cpu" if device.name == "numpy" else device.name


def formula(name, src, index, dim, size, start=None):
    """`index` has the shape of `src`."""

    def reduce(values, how, start=None):
        shape = (*src.shape[:dim], size, *src.shape[dim + 1 :])
        base = src.new_full(shape, float(how == "prod")) if start is None else start
        return base.scatter_reduce(dim, index, values, how, include_self=start is not None)

    count = reduce(torch.ones_like(src), "sum")
    if name == "mean" and start is not None:
        return reduce(src, "sum", start) / count.clamp(min=1)
    if name in REDUCE:
        return reduce(src, REDUCE[name], start)
    if name == "std":
        squares = reduce((src - reduce(src, "mean").gather(dim, index)) ** 2, "sum")
        return (squares / (count - 1).clamp(min=1) + (count < 2)).sqrt() * (count > 1)
    log_sum = (reduce(src.exp(), "sum") + (count == 0)).log()
    log_softmax = src - log_sum.gather(dim, index)
    return {"logsumexp": log_sum, "softmax": log_softmax.exp(), "log_softmax": log_softmax}[name]


def values_of(result):
    return result[0] if isinstance(result, tuple) else result


def distinct(random, shape, dtype, where):
    """No ties in any dtype along an axis of up to 12, and products that stay in range."""
    values = random.uniform(0.6, 1.4, shape) * random.choice([-1, 1], shape)
    return torch.tensor(values).to(where, dtype).requires_grad_()


def check_with_gradients(random, got, want, inputs, exact_inputs):
    tolerance = TOLERANCES[inputs[0].dtype]
    assert got.dtype == inputs[0].dtype
    torch.testing.assert_close(got.double().cpu(), want, atol=tolerance, rtol=tolerance)
    grad = torch.tensor(random.standard_normal(tuple(got.shape))).to(got)
    ours = torch.autograd.grad(got, inputs, grad)
    theirs = torch.autograd.grad(want, exact_inputs, grad.double().cpu())
    for mine, exact in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine.double().cpu(), exact, atol=4 * tolerance, rtol=tolerance)


def exact(*tensors):
    return [tensor.detach().double().cpu().requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=25)
@given(random=seeds)
def test_values_and_gradients(where, name, random):
    outer, inner = random_shape(random, [0, 1, 2], 3), random_shape(random, [0, 1, 2], 5)
    length, size, dim = int(random.integers(13)), int(random.integers(1, 6)), len(outer)
    # 16-bit values would tie.
    dtype = list(TOLERANCES)[random.integers(2 if name in ("min", "max") else 4)]
    src = distinct(random, (*outer, length, *inner), dtype, where)
    if src.ndim > 1 and random.random() < 0.5:
        shape = src.shape[: random.integers(max(dim + 1, 2), src.ndim + 1)]
        index = torch.tensor(random.integers(0, size, tuple(shape)))
        full = index.reshape(*shape, *[1] * (src.ndim - len(shape)))
    else:
        index = torch.tensor(random.integers(0, size, length))
        full = index.reshape(length, *[1] * len(inner))
    groups = tw.ScatterPlan(index.to(where), size) if random.random() < 0.4 else index.to(where)

    inputs, options = [src], {"dim_size": size}
    if name in REDUCE and random.random() < 0.4:
        inputs.append(distinct(random, (*outer, size, *inner), dtype, where))
        options = {"out": inputs[1].clone()}
    got = values_of(getattr(tw, f"scatter_{name}")(src, groups, dim - src.ndim, **options))
    assert got is options.get("out", got)
    wide = exact(*inputs)
    want = formula(name, wide[0], full.expand(src.shape), dim, size, *wide[1:])
    check_with_gradients(random, got, want, inputs, wide)


@pytest.mark.parametrize("name", ["sum", "add", "mean", "min", "max", "gather"])
@settings(max_examples=15)
@given(random=seeds)
def test_segments_and_gathers(where, name, random):
    outer, inner = random_shape(random, [0, 1, 2], 3), random_shape(random, [0, 1], 5)
    length, size, dim = int(random.integers(1, 13)), int(random.integers(1, 6)), len(outer)
    lists = [extent if random.random() < 0.7 and extent else 1 for extent in outer]
    index = np.sort(random.integers(0, size, (*lists, length)))
    indptr = torch.tensor((index[..., None, :] < np.arange(size + 1)[:, None]).sum(-1)).to(where)
    index = torch.tensor(index)
    full = index.reshape(*index.shape, *[1] * len(inner)).expand(*outer, length, *inner)
    src = distinct(
        random, (*outer, size if name == "gather" else length, *inner), torch.float64, where
    )
    if name == "gather":
        results = [tw.gather_csr(src, indptr), tw.gather_coo(src, index.to(where))]
    else:
        results = [
            getattr(tw, f"segment_{name}_csr")(src, indptr),
            getattr(tw, f"segment_{name}_coo")(src, index.to(where), None, size),
            tw.segment_csr(src, indptr, reduce=name),
            tw.segment_coo(src, index.to(where), dim_size=size, reduce=name),
            tw.scatter(src, index.to(where), dim, None, size, name),
        ]
    for got in results:
        (wide,) = exact(src)
        kind = name.replace("add", "sum")
        want = wide.gather(dim, full) if name == "gather" else formula(kind, wide, full, dim, size)
        check_with_gradients(random, values_of(got), want, [src], [wide])


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "uint8"])
@pytest.mark.parametrize("name", REDUCE)
def test_integers_match_scatter_reduce(kind, name, dtype):
    random = np.random.default_rng(0)
    src, index = random.integers(-3, 4, (30, 5)).astype(dtype), random.integers(0, 9, 30)
    if name == "mean":
        src %= 7 if dtype == "uint8" else 127  # PyTorch's sum would wrap around
        src = np.minimum(src, 6) - (3 if dtype != "uint8" else 0)
    got = tw.scatter(kind.put(src), kind.put(index), 0, dim_size=10, reduce=name)
    want = torch.full((10, 5), int(name == "mul"), dtype=getattr(torch, dtype)).scatter_reduce(
        0,
        torch.tensor(index)[:, None].expand(30, 5),
        torch.tensor(src),
        REDUCE[name],
        include_self=False,
    )
    np.testing.assert_array_equal(kind.get(got), want.numpy(), strict=True)


def test_large_integers_are_exact(kind):
    src, index = kind.put([2**62 + 1, -(2**62) + 2, -7]), kind.put([0, 0, 1])
    assert kind.get(tw.scatter_sum(src, index)).tolist() == [3, -7]
    assert kind.get(tw.scatter_max(src, index)[0]).tolist() == [2**62 + 1, -7]
    assert kind.get(tw.scatter_mean(src, kind.put([0, 0, 0]))).tolist() == [-2]


@pytest.mark.parametrize(
    ("name", "src", "index", "start", "values", "arg"),
    [
        ("max", [-1, -2, -3], [0, 2, 0], None, [-1, 0, -2], [0, 3, 1]),
        ("min", [5, 1, 1], [0, 0, 0], None, [1], [1]),
        ("max", [1, np.nan, np.nan, 9], [0] * 4, None, [np.nan], [1]),
        ("max", [-np.inf], [0], None, [-np.inf], [0]),
        ("max", [1, 5], [0, 1], [1, 2, -3], [1, 5, -3], [2, 1, 2]),
    ],
)
def test_known_extremes(backend, name, src, index, start, values, arg):
    out = None if start is None else backend.put(start, "f")
    got = getattr(tw, f"scatter_{name}")(backend.put(src, "f"), backend.put(index), out=out)
    np.testing.assert_array_equal(backend.get(got[0]), values)
    assert (backend.get(got[1]).dtype, backend.list(got[1])) == (np.int64, arg)


def test_extreme_values_neither_overflow_nor_cancel(backend):
    index = backend.put([0, 0, 1, 1, 3])
    scores = backend.put([1000, 1000, -np.inf, -np.inf, np.inf], "f")
    np.testing.assert_allclose(
        backend.get(tw.scatter_logsumexp(scores, index)), [1000 + np.log(2), -np.inf, 0, np.inf]
    )
    masked = backend.put([1000, 1000, -np.inf, 0, -1e30], "f")
    assert backend.list(tw.scatter_softmax(masked, index)) == [0.5, 0.5, 0, 1, 1]
    offset = backend.put([1e6 + 1, 1e6 + 3, 7, 7, 5], "f")
    assert backend.list(tw.scatter_std(offset, index, unbiased=False)) == [1, 0, 0, 0]


def test_gradients_at_ties_zeros_and_equal_values(where):
    def gradient(function, values):
        src = torch.tensor(values, device=where, requires_grad=True)
        values_of(function(src, torch.tensor([0, 0, 0, 1, 1], device=where))).sum().backward()
        return src.grad.tolist()

    assert gradient(tw.scatter_max, [1.0, 4, 4, 2, 2]) == [0, 1, 0, 1, 0]
    assert gradient(tw.scatter_mul, [2.0, 0, 3, 0, 0]) == [0, 6, 0, 0, 0]
    assert gradient(tw.scatter_std, [2.0] * 5) == [0] * 5
    assert gradient(tw.scatter_logsumexp, [-np.inf] * 3 + [1, 1]) == [0, 0, 0, 0.5, 0.5]


def test_csr_overwrites_out_and_coo_joins_it(kind):
    src, out = kind.put([1, 2, 4], "f"), kind.put([10, 20], "f")
    assert kind.list(tw.segment_coo(src, kind.put([0, 0, 1]), out)) == [13, 24]
    assert tw.segment_csr(src, kind.put([0, 2, 3]), out) is out
    assert kind.list(out) == [3, 4]
    assert kind.list(tw.gather_csr(out, kind.put([0, 2, 3]), src)) == [3, 3, 4]


def test_nothing_at_all(where):
    src = torch.zeros(0, 0, 16, device=where, requires_grad=True)
    empty = torch.zeros(0, dtype=torch.int64, device=where)
    for result in [
        tw.scatter(src, empty, 0, dim_size=0, reduce="max"),
        tw.segment_csr(src, empty, reduce="mean"),
        tw.gather_csr(src, empty),
        tw.gather_coo(src, empty),
        tw.scatter_softmax(src, empty, 0),
    ]:
        assert torch.autograd.grad(result.sum(), src)[0].shape == result.shape == (0, 0, 16)


def test_pointers_that_fall_to_nothing_are_an_error_and_no_empty_result():
    with pytest.raises(IndexError, match=r"gather_csr: indptr\[2\] must be in .*, got -1"):
        tw.gather_csr(np.ones(2), np.array([0, 0, -1]))


@pytest.mark.parametrize("name", NAMES)
def test_a_plan_and_the_thread_count_change_no_bit(backend, name):
    random = np.random.default_rng(1)
    src = backend.put(normal(random, (5000, 20), BF16))
    index = backend.put((random.random(5000) ** 4 * 300).astype(np.int32))
    plan = pickle.loads(pickle.dumps(tw.ScatterPlan(index)))
    function = getattr(tw, f"scatter_{name}")
    want = backend.on_any_threads(lambda: values_of(function(src, index, 0)))
    assert backend.get(values_of(function(src, plan, 0))).tobytes() == want.tobytes()


def test_a_plan_keeps_its_own_index_and_serves_other_sizes(kind):
    index, src = kind.put([2, 0, 2]), kind.put([1, 2, 4], np.float64)
    plan = tw.ScatterPlan(index)
    index[:] = 1
    assert (plan.dim_size, kind.list(tw.scatter_sum(src, plan))) == (3, [2, 0, 5])
    assert kind.list(tw.scatter_sum(src, plan, dim_size=4)) == [2, 0, 5, 0]
    assert kind.list(tw.gather_coo(src, plan)) == [4, 1, 4]
    assert tw.scatter_sum(torch.ones(3), plan.to("cpu")).tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, i: tw.scatter(x, i, reduce="std"), ValueError, "scatter: reduce must be one of"),
        (lambda x, i: tw.segment_coo(x, i, reduce="mul"), ValueError, "segment_coo: reduce must"),
        (lambda x, i: tw.scatter_std(i, i), TypeError, "scatter_std: src must have dtype"),
        (lambda x, i: tw.scatter_softmax(i, i), TypeError, "scatter_softmax: src must have dtype"),
        (lambda x, i: tw.scatter_logsumexp(x, i, eps="0"), TypeError, "eps must be a number"),
        (lambda x, i: tw.segment_csr(x, i), IndexError, r"indptr\[2\] must be in \[2, 4\), got 1"),
        (lambda x, i: tw.gather_csr(x, i), ValueError, "gather_csr: indptr must have 4 entries"),
        (
            lambda x, i: tw.gather_coo(x[:2], i),
            IndexError,
            r"index\[1\] must be in \[0, 2\), got 2",
        ),
        (lambda x, i: tw.gather_coo(x, i, x), ValueError, "out must not share memory with src"),
        (lambda x, i: tw.ScatterPlan(i, 2), IndexError, r"ScatterPlan: index\[1\] must be in"),
        (lambda x, i: tw.ScatterPlan(x), TypeError, "ScatterPlan: index must have dtype int32"),
    ],
)
def test_errors(kind, call, error, message):
    def finish():
        call(kind.put([1, 2, 3], "f"), kind.put([0, 2, 1]))
        tw.synchronize()

    with pytest.raises(error, match=message):
        finish()


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (float(np.finfo("f4").min), "f4"),
        (float(np.finfo("f8").min), "f8"),
        (1_700_000_000_000_000_001, "i8"),
        (-(2**63), "i8"),
    ],
)
def test_a_mean_is_right_when_its_sum_does_not_fit(kind, value, dtype):
    src, index = kind.put(np.full(10, value, dtype)), kind.put(np.zeros(10, "i8"))
    for mean in (
        tw.scatter_mean(src, index),
        tw.scatter_mean(src, tw.ScatterPlan(index)),
        tw.segment_mean_coo(src, index),
        tw.segment_mean_csr(src, kind.put([0, 10])),
    ):
        # A float may be one place off, since the sum is rounded before it is divided.
        assert mean.tolist() == [
            value
            if dtype == "i8"
            else pytest.approx(value, rel=2**-52 if dtype == "f8" else 2**-23)
        ]
