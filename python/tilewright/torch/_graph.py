"""Sorting a graph, `aggregate` and its backward pass as PyTorch operators."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright import _core, _types
from tilewright._adapter import is_autocast
from tilewright.torch._library import tensor, twin
from tilewright.torch._operator import Gradients, Operator, dense_like
from tilewright.torch._records import Length, Record

_EXTREMES = ("min", "max")


class GraphParts(NamedTuple):
    """The tensors of a `Graph`, which tilewright/graph.h describes."""

    source_offsets: Tensor
    target_offsets: Tensor
    edges: Tensor


def _row_for_each_node(like: Tensor, offsets: Tensor) -> Tensor:
    return like.new_empty((offsets.shape[0] - 1, *like.shape[1:]))


class SortGraph(Operator[tuple[Tensor, Tensor, Tensor]], name="sort_graph"):
    source: Tensor
    target: Tensor
    num_sources: Length
    num_targets: Length

    def kernel(self) -> tuple[Tensor, Tensor, Tensor]:
        parts = _core.sort_graph(self.source, self.target, self.num_sources, self.num_targets)
        by_source, by_target, edges = (tensor("Graph", "graph", part) for part in parts)
        return by_source, by_target, edges

    def fake(self) -> tuple[Tensor, Tensor, Tensor]:
        # This module is slow to import, and only tracing needs it.
        from torch.fx.experimental.symbolic_shapes import guard_or_true

        # A count that depends on the data, such as `index.max() + 1`, is taken to fit in 32 bits.
        edges = self.source.shape[0]
        counts = edges, self.num_sources, self.num_targets
        fits = all(guard_or_true(count < 2**31 - 1) for count in counts)
        return (
            self.source.new_empty(self.num_sources + 1, dtype=torch.int64),
            self.source.new_empty(self.num_targets + 1, dtype=torch.int64),
            self.source.new_empty((2, edges, 2), dtype=torch.int32 if fits else torch.int64),
        )


class _Aggregated(Record):
    """What the backward pass of `aggregate` reads."""

    graph: GraphParts
    reduce: str
    weight: Tensor | None
    x: Tensor | None
    result: Tensor | None
    """Like `x`, it is None unless a gradient depends on it."""
    of_x: bool
    of_weight: bool
    """Whether each of the two inputs needs its gradient."""


class Aggregate(Operator[Tensor], name="aggregate"):
    x: Tensor
    graph: GraphParts
    reduce: str
    weight: Tensor | None

    def kernel(self) -> Tensor:
        return _core.aggregate(self.x, self.graph, self.reduce, self.weight)

    def fake(self) -> Tensor:
        return _row_for_each_node(self.x, self.graph.target_offsets)

    def save(self, result: Tensor) -> _Aggregated:
        is_extreme = self.reduce in _EXTREMES
        of_weight = self.weight is not None and self.weight.requires_grad
        return _Aggregated(
            self.graph,
            self.reduce,
            self.weight,
            x=self.x if is_extreme or of_weight else None,
            result=result if is_extreme else None,
            of_x=self.x.requires_grad,
            of_weight=of_weight,
        )

    @staticmethod
    def backward(saved: _Aggregated, grad: Tensor) -> Gradients:
        x, weight = AggregateBackward(grad, saved).call()
        return {"x": x if saved.of_x else None, "weight": weight if saved.of_weight else None}


class AggregateBackward(Operator[tuple[Tensor, Tensor]], name="aggregate_backward"):
    """Returns the gradients of `x` and `weight`. One that is not needed is empty.

    A sum or a mean is linear in each input, so these two operators give derivatives of any order.
    """

    grad: Tensor
    saved: _Aggregated

    def kernel(self) -> tuple[Tensor, Tensor]:
        s = self.saved
        x, weight = _core.aggregate_backward(
            self.grad, s.graph, s.reduce, s.weight, s.x, s.result, s.of_x, s.of_weight
        )
        return (
            self.grad.new_empty(0) if x is None else x,
            self.grad.new_empty(0) if weight is None else weight,
        )

    def fake(self) -> tuple[Tensor, Tensor]:
        grad, s = self.grad, self.saved
        return (
            _row_for_each_node(grad, s.graph.source_offsets) if s.of_x else grad.new_empty(0),
            dense_like(s.weight) if s.of_weight and s.weight is not None else grad.new_empty(0),
        )

    def backward(self, like_x: Tensor | None, like_weight: Tensor | None) -> Gradients:
        s = self.saved
        if s.reduce in _EXTREMES:
            return {}
        gradients = {"grad": torch.zeros_like(self.grad)}
        for name, value in (("x", s.x), ("weight", s.weight)):
            if value is not None:
                gradients[name] = torch.zeros_like(value)

        # The gradient of x depends on the weights, and that of the weights on x.
        if s.of_x and like_x is not None:
            gradients["grad"] = Aggregate(like_x, s.graph, s.reduce, s.weight).call()
            if s.weight is not None and s.weight.requires_grad:
                swapped = _Aggregated(s.graph, s.reduce, s.weight, like_x, None, False, True)
                _, gradients["weight"] = AggregateBackward(self.grad, swapped).call()
        if s.of_weight and like_weight is not None and s.x is not None:
            through_weight = Aggregate(s.x, s.graph, s.reduce, like_weight).call()
            gradients["grad"] = gradients["grad"] + through_weight
            if s.x.requires_grad:
                swapped = _Aggregated(s.graph, s.reduce, like_weight, None, None, True, False)
                gradients["x"], _ = AggregateBackward(self.grad, swapped).call()
        return gradients


@twin
def sort_graph(
    source: object, target: object, num_sources: object, num_targets: object
) -> tuple[Tensor, Tensor, Tensor]:
    return SortGraph.convert("Graph", source, target, num_sources, num_targets).call()


@twin
def aggregate(x: object, graph: _types.GraphParts, reduce: str, weight: object) -> Tensor:
    inputs = Aggregate.convert("aggregate", x, graph, reduce, weight)
    rows, weights = inputs.x, inputs.weight
    are_floats = weights is not None and rows.is_floating_point() and weights.is_floating_point()
    if weights is not None and are_floats and is_autocast(rows):
        widest = torch.promote_types(rows.dtype, weights.dtype)
        inputs = Aggregate(rows.to(widest), inputs.graph, reduce, weights.to(widest))
    return inputs.call()
