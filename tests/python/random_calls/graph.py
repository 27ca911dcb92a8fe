"""Random calls of `aggregate`, each on a graph that it sorts first."""

import math

import numpy as np

import tilewright as tw
from random_calls.draw import F32, F64, FLOATS, INDICES, Case, Expected, summed


def _sort_and_aggregate(x, source, target, num_sources, num_targets, reduce, weight):
    graph = tw.Graph(source, target, num_sources, num_targets)
    return tw.aggregate(x, graph, reduce=reduce, weight=weight)


def _ends(draw, edges, nodes):
    skew, dtype = draw.pick([1, 1, 8]), draw.pick(INDICES)
    return draw.broadcast(
        (edges,), lambda shape: (draw.numpy.random(shape) ** skew * nodes).astype(dtype)
    )


def _by_node(ufunc, initial, index, nodes, terms):
    table = np.full((nodes, *terms.shape[1:]), initial, terms.dtype)
    ufunc.at(table, index, terms)
    return table


def _summed_by_node(index, nodes, terms, dtype):
    exact = terms.astype(np.longdouble) if dtype == F64 else terms
    value, size = (_by_node(np.add, 0, index, nodes, t).astype(F64) for t in (exact, abs(terms)))
    return summed(value, size, dtype, infinities_are_exact=False)


def _stored_messages(x, source, target, num_sources, num_targets, reduce, weight):
    """The result, and a function from its gradient to those of x and weight."""
    dtype, rows = x.dtype, x.astype(F64)[source]
    factors = np.ones(len(source)) if weight is None else weight.astype(F64)
    shared_axes = tuple(range(factors.ndim, x.ndim))
    factors = np.expand_dims(factors, shared_axes)
    counts = np.bincount(target, minlength=num_targets).reshape(-1, *[1] * (x.ndim - 1))
    if reduce in ("sum", "mean"):
        wins, divisors = 1, counts if reduce == "mean" else np.ones_like(counts)
        result = _summed_by_node(target, num_targets, rows * factors / divisors[target], dtype)
    else:
        messages = (rows * factors).astype(dtype).astype(F64)
        ufunc, initial = (np.maximum, -np.inf) if reduce == "max" else (np.minimum, np.inf)
        best = np.where(counts > 0, _by_node(ufunc, initial, target, num_targets, messages), 0)
        wins = (messages == best[target]).astype(F64)
        divisors = _by_node(np.add, 0, target, num_targets, wins) + (best == 0)
        result = Expected(best, dtype)

    def gradients(_, grad):
        of_messages = wins * (grad.astype(F64) / divisors)[target]
        products = of_messages * rows
        return {
            "x": _summed_by_node(source, num_sources, of_messages * factors, dtype),
            "weight": summed(
                products.sum(shared_axes), abs(products).sum(shared_axes), dtype, False
            ),
        }

    return result, gradients


def aggregate(draw):
    edges, heads, head_width = draw.extents(3) if draw.chance(0.5) else (*draw.extents(2, 2**15), 1)
    row = (heads, *draw.axes(head_width))
    row = () if math.prod(row) == 1 and draw.chance(0.5) else row
    most_nodes = max(1, min(2 * edges + 2, 2**15 // max(math.prod(row), 1)))
    sources, targets = draw.extent(most_nodes), draw.extent(most_nodes)
    dtype, reduce = draw.pick([*FLOATS, F32, F64]), draw.pick(["sum", "mean", "min", "max"])
    with_ties = np.round if reduce in ("min", "max") and draw.chance(0.5) else None
    weight_shape = draw.pick([None, (edges,), (edges, *row[:1])])
    arguments = {
        "x": draw.floats((sources, *row), dtype, with_ties),
        "source": _ends(draw, edges, sources),
        "target": _ends(draw, edges, targets),
        "num_sources": sources,
        "num_targets": targets,
        "reduce": reduce,
        "weight": weight_shape and draw.floats(weight_shape, dtype, with_ties, large=3),
    }
    wrong = [{"num_sources": sources + 1}, {"num_targets": -1}, {"reduce": "mul"}]
    for name, nodes in [("source", sources), ("target", targets)] if edges > 0 else []:
        wrong.append({name: draw.with_one(arguments[name], draw.pick([-1, nodes]))})
    result, gradients = _stored_messages(**arguments)
    differentiable = ["x", "weight"] if weight_shape else ["x"]
    return Case(
        _sort_and_aggregate, arguments, [result], differentiable, gradients, wrong, ["x", "weight"]
    )


OPERATORS = [aggregate] * 2
