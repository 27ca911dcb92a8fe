"""torch_scatter's segment and gather functions. They work along the last axis of the index."""

from tilewright._scatter_calls import (
    ScatterPlan,
    by_index,
    by_indptr,
    gather_groups,
    named_reduction,
    reduce_groups,
    select_in_groups,
)
from tilewright._types import SameKind, Tensor

_REDUCTIONS = ("sum", "add", "mean", "min", "max")


def segment_csr(
    src: SameKind, indptr: SameKind, out: SameKind | None = None, reduce: str = "sum"
) -> SameKind:
    """Reduces runs of slices. For a one-axis `indptr`:

        out[s] = reduce(src[indptr[s] : indptr[s + 1]])

    Args:
        src: The values, as for `scatter`.
        indptr: int32 or int64, [..., segments + 1], never falling and within the length of `src`.
            Its leading axes are broadcast to those of `src`.
        out: Where to write the result. It is overwritten.
        reduce: "sum" or "add", "mean", "min" or "max". Empty segments are 0.
    """
    kind = named_reduction("segment_csr", reduce, _REDUCTIONS)
    return reduce_groups("segment_csr", kind, src, by_indptr(indptr), out)


def segment_sum_csr(src: SameKind, indptr: SameKind, out: SameKind | None = None) -> SameKind:
    """`segment_csr` with `reduce="sum"`."""
    return reduce_groups("segment_sum_csr", "sum", src, by_indptr(indptr), out)


def segment_mean_csr(src: SameKind, indptr: SameKind, out: SameKind | None = None) -> SameKind:
    """`segment_csr` with `reduce="mean"`."""
    return reduce_groups("segment_mean_csr", "mean", src, by_indptr(indptr), out)


def segment_min_csr(
    src: SameKind, indptr: SameKind, out: SameKind | None = None
) -> tuple[SameKind, SameKind]:
    """`segment_csr` with `reduce="min"`, and the positions as in `scatter_min`."""
    return select_in_groups("segment_min_csr", "min", src, by_indptr(indptr), out)


def segment_max_csr(
    src: SameKind, indptr: SameKind, out: SameKind | None = None
) -> tuple[SameKind, SameKind]:
    """`segment_csr` with `reduce="max"`, and the positions as in `scatter_max`."""
    return select_in_groups("segment_max_csr", "max", src, by_indptr(indptr), out)


def segment_coo(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    out: SameKind | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> SameKind:
    """`scatter` along the last axis of `index`, which need not be sorted.

    `reduce` is "sum" or "add", "mean", "min" or "max".
    """
    kind = named_reduction("segment_coo", reduce, _REDUCTIONS)
    return reduce_groups("segment_coo", kind, src, by_index(index, None, dim_size), out)


def segment_sum_coo(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    out: SameKind | None = None,
    dim_size: int | None = None,
) -> SameKind:
    """`segment_coo` with `reduce="sum"`."""
    return reduce_groups("segment_sum_coo", "sum", src, by_index(index, None, dim_size), out)


def segment_mean_coo(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    out: SameKind | None = None,
    dim_size: int | None = None,
) -> SameKind:
    """`segment_coo` with `reduce="mean"`."""
    return reduce_groups("segment_mean_coo", "mean", src, by_index(index, None, dim_size), out)


def segment_min_coo(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    out: SameKind | None = None,
    dim_size: int | None = None,
) -> tuple[SameKind, SameKind]:
    """`segment_coo` with `reduce="min"`, and the positions as in `scatter_min`."""
    return select_in_groups("segment_min_coo", "min", src, by_index(index, None, dim_size), out)


def segment_max_coo(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    out: SameKind | None = None,
    dim_size: int | None = None,
) -> tuple[SameKind, SameKind]:
    """`segment_coo` with `reduce="max"`, and the positions as in `scatter_max`."""
    return select_in_groups("segment_max_coo", "max", src, by_index(index, None, dim_size), out)


def gather_csr(src: SameKind, indptr: SameKind, out: SameKind | None = None) -> SameKind:
    """Repeats each slice over its run: out[indptr[s] : indptr[s + 1]] = src[s]. Other rows are 0.

    Without `out`, the last pointer gives the length, for which a GPU must wait.
    """
    return gather_groups("gather_csr", src, by_indptr(indptr), out)


def gather_coo(
    src: SameKind, index: SameKind | ScatterPlan[Tensor], out: SameKind | None = None
) -> SameKind:
    """out[i] = src[index[i]], along the last axis of `index`, which need not be sorted."""
    tensor, plan, *_ = by_index(index, None, None)
    return gather_groups("gather_coo", src, (tensor, plan, False, None, None), out)


segment_add_csr = segment_sum_csr
segment_add_coo = segment_sum_coo
