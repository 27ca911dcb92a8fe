"""Random calls of the scatter operators."""

import math

import numpy as np

import formulas
import tilewright as tw
from random_calls.draw import (
    F32,
    F64,
    FLOATS,
    INDICES,
    INTEGERS,
    Case,
    is_float,
    summed,
)
from random_calls.segments import REDUCTIONS, Segments, gathered, softmax


def _shapes(draw):
    """The axes before `dim`, its length, the axes after it, and the number of segments."""
    outer, length, inner = draw.extents(3) if draw.chance(0.35) else (1, *draw.extents(2, 2**15))
    most = 20 * length + 200 if draw.chance(0.2) else 2 * length + 2  # The first is often sparse.
    segments = draw.extent(max(1, min(most, 2**16 // max(outer * inner, 1))))
    return draw.axes(outer), length, draw.axes(inner), segments


def _values(draw, shape, reduce):
    if reduce in ("sum", "mean", "mul", "min", "max", "gather") and draw.chance(0.2):
        return draw.bits(shape, draw.pick(INTEGERS)) if reduce != "mean" else _small(draw, shape)
    dtype = draw.pick([*FLOATS, F32, F64])
    if reduce == "mul":  # near 1, so that long products stay in range
        spread = min(0.3, 10 / max(*shape, 1))
        return draw.floats(shape, dtype, lambda x: np.copysign(np.exp(x * spread), x), large=3)
    if reduce in ("min", "max", "gather") and draw.chance(0.3):
        return draw.bits(shape, dtype) if draw.chance(0.5) else draw.floats(shape, dtype, np.round)
    return draw.floats(shape, dtype)


def _small(draw, shape):
    dtype = draw.pick(INTEGERS)
    return draw.integers(shape, dtype, -100 * (dtype.kind == "i"), 100)


def _index(draw, shape, segments):
    def make(shape):
        skew = draw.pick([1, 1, 8])
        index = np.asarray(draw.numpy.random(shape) ** skew * segments).astype(draw.pick(INDICES))
        return np.sort(index) if draw.chance(0.3) else index

    return draw.broadcast(shape, make)


class _Grouping:
    """How one call names its segments: the arguments for that, and what they mean."""

    def __init__(self, draw, style, is_gather=False):
        outer, length, inner, size = _shapes(draw)
        self.rows = (*outer, length, *inner)
        self.axis = len(outer)
        lists = tuple(1 if extent > 0 and draw.chance(0.4) else extent for extent in outer)
        if style == "csr":
            full = self._by_pointers(draw, lists, length, size, is_gather)
        else:
            if style == "coo":
                shape = (*lists, length)
            elif draw.chance(0.6):
                shape = (length,)
            else:
                shape = (*lists, length, *inner[: draw.integer(0, len(inner))])
            index = _index(draw, shape, size)
            self.arguments = {"index": index}
            if style == "scatter":
                self.arguments["dim"] = draw.dim(self.axis, len(self.rows))
            bad = [-1, np.iinfo(index.dtype).min]
            self.wrong = [{"index": draw.with_one(index, v)} for v in bad if index.size > 0]
            full = index.reshape((1,) * self.axis + shape) if index.ndim == 1 else index
        self.full = full.reshape(full.shape + (1,) * (len(self.rows) - full.ndim))
        self.size = size

    def _by_pointers(self, draw, lists, length, size, is_gather):
        indptr = np.sort(_index(draw, (*lists, size + 1), length + 1))
        if draw.chance(0.7):
            indptr[..., 0], indptr[..., -1] = 0, length
        self.arguments = {"indptr": indptr}
        bad = [-1] if is_gather else [-1, length + 1]
        self.wrong = [{"indptr": draw.with_one(indptr, v)} for v in bad if indptr.size > 0]
        full = np.empty((*lists, length), np.int64)
        for at in np.ndindex(lists):
            full[at] = np.searchsorted(indptr[at], np.arange(length), "right") - 1
        return np.where(full < size, full, -1)

    def with_size(self, draw):
        """Adds `dim_size`, or lets the index decide."""
        index = self.arguments["index"]
        if draw.chance(0.3):
            self.size = int(index.max(initial=-1)) + 1
            return
        self.arguments["dim_size"] = self.size
        self.wrong.append({"dim_size": -1})
        if index.size > 0:
            self.wrong.append({"index": draw.with_one(index, self.size)})

    def segments(self):
        return Segments(self.full, self.rows, self.axis, self.size)

    def case(self, draw, function, src, results, gradients, **more):
        def planned(index, **arguments):
            size = arguments.pop("dim_size", None)
            return function(index=tw.ScatterPlan(index, size), **arguments)

        has_plan = "index" in self.arguments and draw.chance(0.3)
        return Case(
            planned if has_plan else function,
            {"src": src, **self.arguments, **more},
            results,
            ["src"] * is_float(src.dtype),
            lambda *given: {"src": gradients(*given)},
            self.wrong if math.prod(self.rows) > 0 else (),  # or the index may not be read
            free=("src", "index", "indptr", "out", "unbiased", "deterministic"),
        )


def _reduction(draw, style, reduce):
    by = _Grouping(draw, style)
    src = _values(draw, by.rows, reduce)
    options, start = {}, None
    if style == "csr":
        options["out"] = draw.out(by.segments().shape, src.dtype)
    elif draw.chance(0.3):
        shape = by.segments().shape
        start = draw.floats(shape, src.dtype, abs, 3) if is_float(src.dtype) else np.ones(shape)
        start = options["out"] = start.astype(src.dtype, order="C")
    else:
        by.with_size(draw)
    settings = {"unbiased": draw.chance(0.5)} if reduce == "std" else {}
    results, gradients = REDUCTIONS[reduce](by.segments(), src, start, **settings)

    suffix = "" if style == "scatter" else f"_{style}"
    stem = "scatter" if style == "scatter" else "segment"
    function = getattr(tw, f"{stem}_{reduce}{suffix}")
    if reduce in ("sum", "mean", "mul") and draw.chance(0.3):
        function, options["reduce"] = getattr(tw, stem + suffix), reduce
    return by.case(draw, function, src, results, gradients, **options, **settings)


def _operator(name, body, *arguments):
    def operator(draw):
        return body(draw, *arguments)

    operator.__name__ = name
    return operator


def _softmax(draw, log):
    by = _Grouping(draw, "scatter")
    by.with_size(draw)
    src = _values(draw, by.rows, "softmax")
    function = tw.scatter_log_softmax if log else tw.scatter_softmax
    return by.case(draw, function, src, *softmax(by.segments(), src, log))


def _gather(draw, style):
    by = _Grouping(draw, style, is_gather=True)
    src = _values(draw, by.segments().shape, "gather")
    out = draw.out(by.rows, src.dtype)
    if style == "csr" and out is None:  # the pointers give the length
        length = int(by.arguments["indptr"].max(initial=0))
        by.rows = (*by.rows[: by.axis], length, *by.rows[by.axis + 1 :])
        by.full = by.full[(slice(None),) * by.axis + (slice(length),)]
    function = getattr(tw, f"gather_{style}")
    return by.case(draw, function, src, *gathered(by.segments(), src), out=out)


def scatter_mean_div(draw):
    rows, width = map(draw.axes, draw.extents(2, 2**15))
    src = draw.floats((*rows, *width), draw.pick(FLOATS))
    count = draw.integers(rows, draw.pick(INTEGERS), 0, 5)
    count = (
        draw.sprinkled(count.astype(F32), [np.nan, np.inf, -0.0, -2.5])
        if draw.chance(0.4)
        else count
    )

    def gradients(_, grad):
        return {"src": summed(*formulas.scatter_mean_div(grad, count), src.dtype)}

    arguments = {"src": src, "count": count, "out": draw.out(src.shape, src.dtype, src)}
    want = summed(*formulas.scatter_mean_div(src, count), src.dtype)
    return Case(tw.scatter_mean_div, arguments, [want], ["src"], gradients, free=("src", "count"))


OPERATORS = [
    *[scatter_mean_div, _operator("scatter_mean", _reduction, "scatter", "mean")] * 2,
    *(_operator(f"scatter_{name}", _reduction, "scatter", name) for name in REDUCTIONS),
    *(
        _operator(f"segment_{name}_{style}", _reduction, style, name)
        for name in ("sum", "mean", "min", "max")
        for style in ("coo", "csr")
    ),
    *(_operator(f"gather_{style}", _gather, style) for style in ("coo", "csr")),
    _operator("scatter_softmax", _softmax, False),
    _operator("scatter_log_softmax", _softmax, True),
]
