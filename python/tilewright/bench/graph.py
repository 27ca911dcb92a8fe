"""Benchmark workloads for `Graph` and `aggregate`, with their PyTorch peers."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import _core
from tilewright._adapter import to_numpy
from tilewright._types import Array
from tilewright.bench.checking import Reference, is_close
from tilewright.bench.environment import Environment
from tilewright.bench.timers import over
from tilewright.bench.timing import Contest, Workload

_EDGES_A_NODE = 20
_WIDTH = 64
_SLACK = 2.0**-20
# An end of an edge is node floor(u ** power * nodes), for a uniform u. With a power of 4, the k-th
# largest degree falls like k ** -0.75.
_POWERS = {"random": 1, "power-law": 4}


class _Problem:
    """A graph, with enough sets of features to keep each other out of the caches."""

    def __init__(self, nodes: int, degrees: str, env: Environment) -> None:
        self.nodes, self.torch = nodes, env.torch
        edges = nodes * _EDGES_A_NODE
        ranks = (env.random.random((2, edges)) ** _POWERS[degrees] * nodes).astype(np.int64)
        self.source, self.target = (env.random.permutation(nodes)[end] for end in ranks)
        self.ends = env.tensor(self.source), env.tensor(self.target)
        self.graph = tw.Graph(*self.ends, nodes, nodes)
        feature_bytes = nodes * _WIDTH * 4
        self.sets = [
            (env.normal((nodes, _WIDTH), "float32"),) for _ in range(env.copies(feature_bytes))
        ]
        self.grad = env.normal((nodes, _WIDTH), "float32")
        # One pass moves at least the features, the result, and an int32 for each edge.
        self.nbytes = 2 * feature_bytes + 4 * edges

    @cached_property
    def matrix(self) -> Any:
        """The graph as a CSR matrix of ones, in which repeated edges stay apart."""
        source, target = self.ends
        rows, order = target.sort(stable=True)
        offsets = self.torch.searchsorted(rows, self.torch.arange(self.nodes + 1).to(rows))
        ones, shape = self.grad.new_ones(len(order)), (self.nodes, self.nodes)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch says that CSR tensors are in beta.
            return self.torch.sparse_csr_tensor(offsets, source[order], ones, shape)

    def by_csr_product(self, reduce: str, x: Any) -> Any:
        return self.matrix @ x if reduce == "sum" else self.torch.sparse.mm(self.matrix, x, reduce)

    def by_embedding_bag(self, reduce: str, x: Any) -> Any:
        columns, starts = self.matrix.col_indices(), self.matrix.crow_indices()[:-1]
        return self.torch.nn.functional.embedding_bag(columns, x, starts, mode=reduce)

    def by_messages(self, reduce: str, x: Any) -> Any:
        """What PyTorch Geometric does with an `edge_index`."""
        source, target = self.ends
        index, kind = target[:, None].expand(-1, _WIDTH), "amax" if reduce == "max" else reduce
        messages = x.index_select(0, source)
        return x.new_zeros(x.shape).scatter_reduce_(0, index, messages, kind, include_self=False)

    def is_sum(self, result: Any, index: Array, terms: Array) -> bool:
        """Whether the last column of `result` holds the sums of the terms that share an index."""
        sums = (np.bincount(index, values, self.nodes) for values in (terms, abs(terms)))
        return is_close(to_numpy(result[:, -1]), Reference(*sums), _SLACK)

    def last_column_of_messages(self) -> Array:
        column: Array = to_numpy(self.sets[0][0][:, -1])[self.source]
        return column


def _sum(nodes: int, degrees: str, env: Environment) -> Contest:
    problem = env.shared(_Problem, nodes, degrees)
    contest = Contest(
        over(partial(tw.aggregate, graph=problem.graph), problem.sets),
        partial(problem.is_sum, index=problem.target, terms=problem.last_column_of_messages()),
        ceiling=("copy", problem.nbytes),
    )
    if env.torch:
        peers = {"embedding_bag": problem.by_embedding_bag, "CSR product": problem.by_csr_product}
        for name, peer in peers.items():
            contest.peers[name] = over(partial(peer, "sum"), problem.sets)
    return contest


def _shares(problem: _Problem, reduce: str) -> Array:
    """The part of its target's gradient that each edge gets, in the last column."""
    target, messages = problem.target, problem.last_column_of_messages()
    if reduce == "sum":
        return np.ones(len(target))
    wins = np.ones(len(target))
    if reduce == "max":
        largest = np.full(problem.nodes, -np.inf, np.float32)
        np.maximum.at(largest, target, messages)
        wins *= messages == largest[target]
    shares: Array = wins / np.bincount(target, wins)[target]
    return shares


def _with_backward(reduce: str, nodes: int, degrees: str, env: Environment) -> Contest:
    problem = env.shared(_Problem, nodes, degrees)
    ours = partial(tw.aggregate, graph=problem.graph, reduce=reduce)

    def both(forward: Callable[[Any], Any], x: Any) -> Any:
        leaf = x.detach().requires_grad_()
        return env.torch.autograd.grad(forward(leaf), leaf, problem.grad)[0]

    def without_autograd(x: Any) -> Any:
        parts = problem.graph._parts
        return _core.aggregate_backward(problem.grad, parts, reduce, None, x, ours(x), True, False)[
            0
        ]

    terms = to_numpy(problem.grad[:, -1])[problem.target] * _shares(problem, reduce)
    contest = Contest(
        over(partial(both, ours) if env.torch else without_autograd, problem.sets),
        partial(problem.is_sum, index=problem.source, terms=terms),
        ceiling=("copy", 2 * problem.nbytes),
        rounds=None if env.is_gpu else 7,
    )
    if env.torch:
        # On a GPU the CSR product only sums, and its backward pass cannot be captured.
        name = "scatter_reduce" if env.is_gpu else "CSR product"
        peer = problem.by_messages if env.is_gpu else problem.by_csr_product
        # One set is enough for a peer whose own temporary tensors flush the caches.
        contest.peers[name] = over(partial(both, partial(peer, reduce)), problem.sets[:1])
    return contest


def _sort_and_sum(nodes: int, degrees: str, env: Environment) -> Contest:
    """A mini-batch's graph serves only one step, so here its sort is timed too."""
    problem = env.shared(_Problem, nodes, degrees)
    contest = Contest(
        over(lambda x: tw.aggregate(x, tw.Graph(*problem.ends, nodes, nodes)), problem.sets),
        partial(problem.is_sum, index=problem.target, terms=problem.last_column_of_messages()),
        ceiling=("copy", problem.nbytes + 12 * len(problem.source)),
    )
    if env.torch:
        contest.peers["scatter_reduce"] = over(partial(problem.by_messages, "sum"), problem.sets)
    return contest


def _workloads(nodes: int, batch_nodes: int) -> list[Workload]:
    jobs = {"aggregate sum": _sum} | {
        f"aggregate {reduce} and backward": partial(_with_backward, reduce)
        for reduce in ("sum", "mean", "max")
    }
    rows = [(name, job, nodes, degrees) for degrees in _POWERS for name, job in jobs.items()]
    return [
        Workload(
            f"{name} {size}x{_WIDTH}, {size * _EDGES_A_NODE} edges {degrees}",
            partial(job, size, degrees),
        )
        for name, job, size, degrees in [
            *rows,
            ("Graph and sum", _sort_and_sum, batch_nodes, "random"),
        ]
    ]


WORKLOADS = _workloads(100_000, 5_000)
GPU_WORKLOADS = _workloads(1_000_000, 50_000)
