"""torch_scatter's scatter functions, with its signatures, and CANN's last step of a mean."""

from tilewright import _core
from tilewright._dispatch import routed
from tilewright._scatter_calls import (
    ScatterPlan,
    by_index,
    named_reduction,
    reduce_groups,
    select_in_groups,
    softmax_groups,
)
from tilewright._types import SameKind, Tensor

_scatter_mean_div = routed(_core.scatter_mean_div)


def scatter_mean_div(src: SameKind, count: SameKind, *, out: SameKind | None = None) -> SameKind:
    """The last step of a scatter mean: turns sums into means.

        out[r, :] = src[r, :] * (1 / count[r]), or src[r, :] where count[r] is 0

    Args:
        src: The sums.
        count: float32 or integers, with a shape that is a prefix of `src`'s.
        out: Where to write the result. It may be `src`.

    Returns:
        The means, with the shape and dtype of `src`.
    """
    return _scatter_mean_div(src, count, out)


def scatter(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    dim: int = -1,
    out: SameKind | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
    *,
    deterministic: bool = True,
) -> SameKind:
    """Reduces the slices of `src` that share an index. For `dim=0`:

        out[s] = reduce(out[s], and each src[i] where index[i] == s)

    Args:
        src: The values: float64, float32, float16, bfloat16, or an integer other than uint64.
        index: int32 or int64, or a ScatterPlan. With one axis it lines up with `dim`; otherwise it
            gains trailing axes. Either way it is broadcast to `src`.
        dim: The axis to reduce along.
        out: Where to write the result. What it holds joins the reduction, but not the count.
        dim_size: The size of the result along `dim`, if there is no `out`. It defaults to the
            largest index plus one, for which a GPU must wait.
        reduce: "sum" or "add", "mul", "mean", "min" or "max".
        deterministic: False allows a GPU to use atomics for a sum or a mean.

    Returns:
        The dtype of `src`, and its shape except along `dim`. Empty segments are 0, or 1 for "mul".

    Raises:
        IndexError: An index is out of range. On the CPU `out` is unchanged. A GPU skips the row,
            and the error comes from `synchronize()` or the next scatter there.
    """
    kind = named_reduction("scatter", reduce, ("sum", "add", "mul", "mean", "min", "max"))
    groups = by_index(index, dim, dim_size)
    return reduce_groups("scatter", kind, src, groups, out, deterministic)


def scatter_sum(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    dim: int = -1,
    out: SameKind | None = None,
    dim_size: int | None = None,
    *,
    deterministic: bool = True,
) -> SameKind:
    """out[s] + the sum of src[i] where index[i] == s. The arguments are those of `scatter`."""
    groups = by_index(index, dim, dim_size)
    return reduce_groups("scatter_sum", "sum", src, groups, out, deterministic)


def scatter_mean(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    dim: int = -1,
    out: SameKind | None = None,
    dim_size: int | None = None,
    *,
    deterministic: bool = True,
) -> SameKind:
    """Averages the slices of `src` that share an index. The arguments are those of `scatter`.

        out[s] = (out[s] + sum of src[i] where index[i] == s) / max(number of such i, 1)

    Integer means round down.
    """
    groups = by_index(index, dim, dim_size)
    return reduce_groups("scatter_mean", "mean", src, groups, out, deterministic)


def scatter_mul(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    dim: int = -1,
    out: SameKind | None = None,
    dim_size: int | None = None,
) -> SameKind:
    """out[s] * the product of src[i] where index[i] == s. The arguments are those of `scatter`."""
    return reduce_groups("scatter_mul", "mul", src, by_index(index, dim, dim_size), out)


def scatter_min(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    dim: int = -1,
    out: SameKind | None = None,
    dim_size: int | None = None,
) -> tuple[SameKind, SameKind]:
    """Each segment's smallest value, and its position along `dim`. See `scatter_max`."""
    return select_in_groups("scatter_min", "min", src, by_index(index, dim, dim_size), out)


def scatter_max(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    dim: int = -1,
    out: SameKind | None = None,
    dim_size: int | None = None,
) -> tuple[SameKind, SameKind]:
    """Each segment's largest value, and its position along `dim`. See `scatter` for arguments.

    The lowest position wins a tie, and takes the gradient. NaN beats any number. Where a segment is
    empty, or `out` is not beaten, the position is `src.shape[dim]`.
    """
    return select_in_groups("scatter_max", "max", src, by_index(index, dim, dim_size), out)


def scatter_std(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    dim: int = -1,
    out: SameKind | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> SameKind:
    """Each segment's standard deviation, for floats. The other arguments are those of `scatter`.

    out[s] = sqrt((out[s] + sum of (src[i] - mean[s]) ** 2) / max(count[s] - unbiased, 1))
    """
    groups = by_index(index, dim, dim_size)
    return reduce_groups("scatter_std", "std", src, groups, out, unbiased=unbiased)


def scatter_logsumexp(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    dim: int = -1,
    out: SameKind | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> SameKind:
    """log(exp(out[s]) + sum of exp(src[i]) where index[i] == s), for floats, without overflow.

    `eps` is added to the sum once its largest term is scaled to 1. The other arguments are those of
    `scatter`.
    """
    groups = by_index(index, dim, dim_size)
    return reduce_groups("scatter_logsumexp", "logsumexp", src, groups, out, eps=eps)


def scatter_softmax(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    dim: int = -1,
    dim_size: int | None = None,
) -> SameKind:
    """exp(src[i]) / sum of exp(src[j]) where index[j] == index[i], for floats. It is like `src`.

    The arguments are those of `scatter`.
    """
    return softmax_groups(src, by_index(index, dim, dim_size), False, 0.0)


def scatter_log_softmax(
    src: SameKind,
    index: SameKind | ScatterPlan[Tensor],
    dim: int = -1,
    eps: float = 1e-12,
    dim_size: int | None = None,
) -> SameKind:
    """The logarithm of `scatter_softmax`: src[i] - scatter_logsumexp(...)[index[i]]."""
    return softmax_groups(src, by_index(index, dim, dim_size), True, eps)


scatter_add = scatter_sum
