from tilewright import _core
from tilewright._types import SameKind


def scatter_mean_div(src: SameKind, count: SameKind, *, out: SameKind | None = None) -> SameKind:
    """The last step of a scatter mean: turns sums into means.

        out[r, :] = src[r, :] * (1 / count[r]), or src[r, :] where count[r] is 0

    Args:
        src: The sums.
        count: float32 or integers, with a shape that is a prefix of `src`'s.
        out: Where to write the result. It may be `src`.

    Returns:
        The means, with the shape and dtype of `src`.

    Raises:
        IndexError: On a GPU, an earlier `scatter_mean` met an index out of range.
    """
    return _core.scatter_mean_div(src, count, out)


def scatter_mean(
    src: SameKind,
    index: SameKind,
    dim: int = -1,
    out: SameKind | None = None,
    dim_size: int | None = None,
    *,
    deterministic: bool = True,
) -> SameKind:
    """Averages the slices of `src` that share an index, as torch_scatter does. For `dim=0`:

        out[s] = (out[s] + sum of src[i] where index[i] == s) / max(number of such i, 1)

    Args:
        src: The values.
        index: int32 or int64. With one axis it lines up with `dim`; otherwise it gains trailing
            axes. Either way it is broadcast to `src`.
        dim: The axis to reduce along.
        out: Where to write the result. What it holds joins the sum, but not the count.
        dim_size: The size of the result along `dim`, if there is no `out`. It defaults to the
            largest index plus one. Reading that waits for a GPU, which a CUDA graph cannot capture.
        deterministic: False allows a GPU to use atomics, whose last bits vary from call to call.
            The CPU always repeats its bits.

    Returns:
        The means, with the dtype of `src` and its shape except along `dim`. Empty segments are 0.

    Raises:
        IndexError: An index is out of range. On the CPU, `out` is then unchanged. A GPU skips that
            slice, and the error is raised once, later: by `synchronize()`, or by a scatter call
            on a GPU after this one has run.
    """
    return _core.scatter_mean(src, index, dim, out, dim_size, deterministic)
