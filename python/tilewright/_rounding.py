"""Chooses the codes and scales of a model's weights, with more care than `mx_quantize` takes."""

import math
from typing import Any, NamedTuple

import numpy as np

from tilewright import _core
from tilewright._adapter import is_torch_tensor
from tilewright._formats import FORMATS, Format
from tilewright._mx import MXTensor, Rounding, mx_quantize
from tilewright._types import Array, Tensor

# The search may put a block's largest magnitude on an element as low as this.
_LOWEST_TOP_ELEMENT = 3.75
_LARGEST_BLOCK_SCALE = 448


class Feedback(NamedTuple):
    """What GPTQ needs to know of a layer's inputs. src/ops/mx/fit/fit.h describes both parts."""

    order: Array
    factor: Array


def largest_magnitude(weight: Tensor) -> float:
    """It is NaN if the weight holds a NaN."""
    if 0 in weight.shape:
        return 0.0
    return float(np.maximum(-float(weight.min()), float(weight.max())))


def _tensor_scale_for(largest: float) -> float:
    """The least power of two under which every block scale that the search tries fits in e4m3.

    Libraries multiply by the tensor scale or divide by its reciprocal, before the block's scale or
    after it. With a power of two, they all get the same bits.
    """
    if not 0 < largest < math.inf:
        return 1.0
    _, exponent = math.frexp(largest / (_LOWEST_TOP_ELEMENT * _LARGEST_BLOCK_SCALE))
    return math.ldexp(1, min(max(exponent, -126), 126))


def _as_float32(matrix: Tensor) -> Array:
    if is_torch_tensor(matrix):
        return matrix.detach().cpu().float().numpy()
    return np.asarray(matrix, np.float32)


def fit_matrix(
    matrix: Tensor, format: Format, tensor_scale: Array | None, feedback: Feedback | None = None
) -> MXTensor[Array]:
    """Searches each block's scale, and with `feedback` runs GPTQ.

    Args:
        matrix: [N, K], on any device.
        tensor_scale: [1] or [N] powers of two, if the format has a tensor scale.
    """
    values = _as_float32(matrix)
    if tensor_scale is not None:
        values = values / tensor_scale[:, None]
    return MXTensor(*_core.mx_fit(values, format, feedback), format, tensor_scale=tensor_scale)


def _searched(matrix: Tensor, format: Format, largest: float | None) -> MXTensor[Array]:
    values = _as_float32(matrix)
    factor = _tensor_scale_for(largest_magnitude(values) if largest is None else largest)
    return fit_matrix(values, format, np.full(1, factor, np.float32))


def _stacked(matrices: list[MXTensor[Array]], stack: tuple[int, ...]) -> MXTensor[Array]:
    """Matrices of one shape and format as one tensor, [*stack, N, K]."""

    def join(parts: list[Any]) -> Array:
        return np.stack(parts).reshape(*stack, *parts[0].shape)

    data, scale = join([m.data for m in matrices]), join([m.scale for m in matrices])
    first = matrices[0]
    factors = None if first.tensor_scale is None else join([m.tensor_scale for m in matrices])
    return MXTensor(data, scale, first.format, tensor_scale=factors)


def round_weight(
    weight: Tensor, format: Format, rounding: Rounding, *, largest: float | None = None
) -> MXTensor[Any]:
    """Rounds [..., N, K] weights without calibration, into the same kind of tensor.

    Args:
        weight: On any device.
        format: NVFP4's scales are searched. A search gains nothing where they are powers of two.
        rounding: Of scales that are powers of two.
        largest: The largest magnitude of all the weights that share this one's tensor scale. By
            default each matrix has a tensor scale of its own.
    """
    if FORMATS[format].scale_type == "e8m0":
        return mx_quantize(weight, format, scale_rounding=rounding)
    if 0 in weight.shape or getattr(weight, "is_meta", False):
        return mx_quantize(weight, format)
    stack = tuple(weight.shape[:-2])
    packed = _stacked([_searched(weight[i], format, largest) for i in np.ndindex(stack)], stack)
    return packed.to(weight.device) if is_torch_tensor(weight) else packed
