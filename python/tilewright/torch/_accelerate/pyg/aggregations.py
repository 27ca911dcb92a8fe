"""PyG's aggregations on tilewright's kernels, for layers whose messages have to exist.

The classes keep the originals' names, from which PyG derives a layer's `aggr` and its `repr`.
"""

from torch import Tensor, nn
from torch_geometric.nn import aggr as original

from tilewright import ScatterPlan, scatter
from tilewright.torch._accelerate.pyg.memory import remembered
from tilewright.torch._accelerate.pyg.operands import are_floats, is_eager, is_large, plain_index
from tilewright.torch._accelerate.pyg.reductions import graph_of_messages, reduce_nodes


def _index_to_sort(x: Tensor, index: Tensor | None, dim: int) -> Tensor | None:
    """The plain index, or None if this call is one for PyG."""
    if not (is_eager() and is_large(x, dim, x.size(dim)) and are_floats(x)):
        return None
    plain = plain_index(index, 1, x)
    return plain if plain is not None and len(plain) == x.size(dim) else None


class _Planned(original.Aggregation):
    """Overrides the one method through which PyG's simple aggregations reduce."""

    def reduce(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
        reduce: str = "sum",
    ) -> Tensor:
        if (plain := _index_to_sort(x, index, dim)) is not None and dim_size:
            if reduce in ("sum", "mean"):
                plan = remembered(self, ScatterPlan, plain, int(dim_size))
                return scatter(x, plan, dim, reduce=reduce)
            # `scatter_max` would give a tie's whole gradient to one message, whereas PyG shares it.
            # With a `ptr`, PyG may use another rule again.
            if reduce in ("min", "max") and ptr is None:
                graph = remembered(self, graph_of_messages, plain, int(dim_size))
                return reduce_nodes(x, dim % x.ndim, graph, reduce)
        out: Tensor = super().reduce(x, index, ptr, dim_size, dim, reduce)
        return out


class SumAggregation(_Planned, original.SumAggregation):
    pass


class MeanAggregation(_Planned, original.MeanAggregation):
    pass


class MinAggregation(_Planned, original.MinAggregation):
    pass


class MaxAggregation(_Planned, original.MaxAggregation):
    pass


class VarAggregation(_Planned, original.VarAggregation):
    """`StdAggregation` holds one of these."""


class SoftmaxAggregation(_Planned, original.SoftmaxAggregation):
    pass


class PowerMeanAggregation(_Planned, original.PowerMeanAggregation):
    pass


class MultiAggregation(original.MultiAggregation):
    """Calls each of its parts. The original goes round them, straight to PyG's `scatter`."""

    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> Tensor:
        # The original applies one part's `semi_grad` to all parts.
        semi_grads = (getattr(part, "semi_grad", False) for part in self.modules())
        if _index_to_sort(x, index, dim) is None or any(semi_grads):
            out: Tensor = super().forward(x, index, ptr, dim_size, dim)
        else:
            out = self.combine([part(x, index, ptr, dim_size, dim) for part in self.aggrs])
        return out


_REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    ours.__bases__[-1]: ours for ours in (*_Planned.__subclasses__(), MultiAggregation)
}

PLAIN_REDUCTIONS: dict[type[nn.Module], str] = {
    SumAggregation: "sum",
    MeanAggregation: "mean",
    MinAggregation: "min",
    MaxAggregation: "max",
}
"""The aggregations that are one `reduce` of `aggregate`."""


def is_known(module: nn.Module) -> bool:
    """Whether the module reduces through tilewright, or will once it has been switched."""
    return issubclass(_REPLACEMENTS.get(type(module), type(module)), _Planned)


def switch(aggregation: nn.Module) -> None:
    """Switches an aggregation and its parts. Other people's subclasses stay as they are."""
    for part in aggregation.modules():
        part.__class__ = _REPLACEMENTS.get(type(part), type(part))
