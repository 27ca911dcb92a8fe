"""A scatter's cost follows its rows, not its segments: the pages it touches, the bytes it takes."""

import ctypes
import math
import mmap
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import _adapter, _core

SEGMENTS, WIDTH = 20_000, 64
IDS = [19_999, 7, 4000, 7, 0, 4000, 7]
JOINING = ["sum", "mean", "mul", "min", "max", "logsumexp"]


class Table:
    """A [SEGMENTS, WIDTH] tensor in fresh memory, whose pages exist only once read or written."""

    def __init__(self, by_columns=False):
        self.memory = mmap.mmap(-1, SEGMENTS * WIDTH * 4, flags=mmap.MAP_PRIVATE)
        self.memory.madvise(mmap.MADV_NOHUGEPAGE)
        array = np.frombuffer(self.memory, np.float32)
        array = array.reshape((SEGMENTS, WIDTH), order="F" if by_columns else "C")
        array[IDS] = np.random.default_rng(0).uniform(0.5, 2, (len(IDS), WIDTH))
        self.tensor = torch.from_numpy(array)
        self.used_pages = self.pages()

    def pages(self):
        flags = ctypes.create_string_buffer(len(self.memory) // mmap.PAGESIZE + 1)
        start, size = ctypes.c_void_p(self.tensor.data_ptr()), ctypes.c_size_t(len(self.memory))
        assert ctypes.CDLL(None).mincore(start, size, flags) == 0
        return {page for page, flag in enumerate(flags.raw) if flag & 1}

    def check_untouched(self):
        """Reading all of it then shows that a touch would have been seen."""
        assert self.pages() == self.used_pages
        self.tensor.detach().sum()
        assert self.pages() > self.used_pages


@contextmanager
def bytes_taken():
    """Collects the size of every result and every temporary."""
    sizes = []

    def empty(op, like, shape, dtype):
        sizes.append(math.prod(shape) * _adapter.NUMPY_DTYPES[dtype].itemsize)
        return _adapter.empty(op, like, shape, dtype)

    _core.allocate_with(empty)
    try:
        yield sizes
    finally:
        _core.allocate_with(None)


def rows(seed=1):
    return torch.rand(len(IDS), WIDTH, generator=torch.Generator().manual_seed(seed)) + 0.5


def indices(form):
    """The sparse index, and one that numbers the same groups 0 to 3."""
    sparse = torch.tensor(IDS)
    if form == "each column":
        sparse = torch.stack([sparse.roll(column) for column in range(WIDTH)], 1)
    dense = sparse.unique(return_inverse=True)[1]
    return tw.ScatterPlan(sparse) if form == "plan" else sparse, dense


def as_pair(result):
    return result if isinstance(result, tuple) else (result, None)


@pytest.mark.parametrize("name", JOINING)
@pytest.mark.parametrize("form", ["index", "plan", "each column"])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_few_rows_touch_only_their_part_of_out(name, form, with_gradients):
    scatter, used = getattr(tw, f"scatter_{name}"), sorted(set(IDS))
    sparse, dense = indices(form)
    for by_columns in (False, True):
        table, grad = Table(by_columns), Table(by_columns)
        src = rows().requires_grad_(with_gradients)
        want, want_arg = as_pair(scatter(src, dense, 0, table.tensor[used]))
        got, arg = as_pair(scatter(src, sparse, 0, table.tensor))
        assert got is table.tensor
        torch.testing.assert_close(got[used], want)
        if arg is not None:
            everywhere = torch.full((SEGMENTS, WIDTH), len(IDS))
            everywhere[used] = want_arg
            assert torch.equal(arg, everywhere)
        if with_gradients:
            with bytes_taken() as sizes:
                of_src = torch.autograd.grad(got, src, grad.tensor)
            assert sum(sizes) < 100_000
            torch.testing.assert_close(of_src, torch.autograd.grad(want, src, grad.tensor[used]))
            grad.check_untouched()
        table.check_untouched()


@pytest.mark.parametrize("name", ["sum", "mean", "mul", "min", "max"])
@pytest.mark.parametrize("is_view", [False, True])
def test_gradients_pass_through_an_out_that_is_written_in_place(name, is_view):
    def scatter(src, start):
        out = (start * 1)[:, 1:] if is_view else start[:, 1:] * 1
        getattr(tw, f"scatter_{name}")(src, torch.tensor([38, 2, 38]), 0, out)
        return out

    random = torch.Generator().manual_seed(0)
    src = torch.rand(3, 2, dtype=torch.float64, generator=random, requires_grad=True)
    start = torch.rand(40, 3, dtype=torch.float64, generator=random, requires_grad=True)
    assert torch.autograd.gradcheck(scatter, (src, start), fast_mode=True)


def test_a_write_that_is_refused_leaves_out_alone():
    src, index = rows().requires_grad_(), torch.arange(len(IDS))
    leaf = torch.zeros(100, WIDTH, requires_grad=True)
    with torch.no_grad():
        made_without_gradients = torch.zeros(101, WIDTH)[1:]
    with torch.inference_mode():
        for_inference = torch.zeros(100, WIDTH)
    one_of_many = (leaf * 1).split(50)[0]
    for out in (leaf, leaf[1:], made_without_gradients, for_inference, one_of_many):
        with pytest.raises(RuntimeError, match=r"(?i)in-?place"):
            tw.scatter_sum(src, index, 0, out)
        assert not out.detach().any()
    out = torch.zeros(100, WIDTH)
    for scatter in (tw.scatter_sum, tw.scatter_mul):
        with pytest.raises(IndexError, match=r"index\[5\] must be in \[0, 100\), got 100"):
            scatter(src, index * 20, 0, out)
        with pytest.raises(ValueError, match=r"index must have shape \[7\] to match dim 0 of src"):
            scatter(src, index[1:], 0, out)
    assert not out.any()
    assert not out.requires_grad


def test_a_gather_reads_only_its_rows_of_a_transposed_table():
    table, index = Table(by_columns=True), torch.tensor(IDS)
    assert torch.equal(tw.gather_coo(table.tensor, index), table.tensor[index])
    assert torch.equal(
        tw.gather_coo(table.tensor.T, index.expand(WIDTH, -1)), table.tensor.T[:, index]
    )
    table.check_untouched()


@pytest.mark.parametrize("softmax", [tw.scatter_softmax, tw.scatter_log_softmax])
@pytest.mark.parametrize("form", ["index", "plan", "each column"])
def test_a_softmax_takes_no_memory_for_its_largest_id(softmax, form):
    sparse, dense = indices("index" if form == "plan" else form)
    src, grad = rows().requires_grad_(), rows(2)
    with bytes_taken() as sizes:
        ids = sparse * 10**10 if form == "plan" else 2**63 - 3 - sparse * 10**14
        got = softmax(src, tw.ScatterPlan(ids) if form == "plan" else ids, 0)
        of_src = torch.autograd.grad(got, src, grad)
    assert sum(sizes) < 100 * src.nbytes
    want = softmax(src, dense, 0)
    torch.testing.assert_close((got, of_src), (want, torch.autograd.grad(want, src, grad)))


def test_out_stays_whole_if_autograd_cannot_save_the_index():
    with torch.inference_mode():
        index = torch.tensor(IDS)
    out = torch.zeros(SEGMENTS, WIDTH)
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        tw.scatter_sum(rows().requires_grad_(), index, 0, out)
    assert not out.any()


def test_the_plan_of_a_sparse_index_still_checks_it():
    with pytest.raises(IndexError, match=r"ScatterPlan: index\[1\] must be in \[0, 1000\), got -1"):
        tw.ScatterPlan(np.array([5, -1]), 1000)


@pytest.mark.parametrize("name", ["sum", "mean", "mul", "max"])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_short_last_axis_is_neither_sorted_nor_copied(name, is_shared):
    src = np.ones((100_000, 4), np.float32)
    index = np.array([0, 1, 0, 1])
    if not is_shared:
        index = np.tile(index, (len(src), 1))
    with bytes_taken() as sizes:
        results = as_pair(getattr(tw, f"scatter_{name}")(src, index))
    temporary = sum(sizes) - sum(result.nbytes for result in results if result is not None)
    assert temporary < 50_000 * _core.machine_info()["threads"]


def test_the_backward_pass_of_a_softmax_names_its_gradient():
    grad, groups = np.ones(3, np.float32), (np.zeros(2, np.int64), None, False, 0, None)
    with pytest.raises(ValueError, match=r"scatter_softmax_backward: index .* of grad \[3\]"):
        _core.scatter_softmax_backward(grad, grad, groups, False)
