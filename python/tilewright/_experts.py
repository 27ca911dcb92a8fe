"""A mixture-of-experts block on MX weights. Its public form is `tilewright.torch.MXExperts`."""

import math

from tilewright import _core
from tilewright._dispatch import routed
from tilewright._mx import MXTensor, Precision, require_mx
from tilewright._types import DType, SameKind, Tensor

_mx_experts = routed(_core.mx_experts)


def mx_experts(
    x: SameKind,
    index: Tensor,
    weight: Tensor,
    gate: MXTensor[Tensor],
    up: MXTensor[Tensor],
    down: MXTensor[Tensor],
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    alpha: float = 1.0,
    limit: float = math.inf,
    up_offset: float = 0.0,
    first_expert: int = 0,
    total_experts: int | None = None,
    out_dtype: DType | None = None,
    precision: Precision = "exact",
) -> SameKind:
    """A mixture-of-experts block. Slot s sends token t to expert e = index[t, s]:

        g = min(gate[e] x[t] + gate_bias[e], limit)
        u = clamp(up[e] x[t] + up_bias[e], -limit, limit)
        hidden = g * sigmoid(alpha * g) * (u + up_offset)
        out[t] = sum over s, in order, of weight[t, s] * (down[e] hidden + down_bias[e])

    `hidden` may be rounded to the dtype of `x`.

    Args:
        x: The tokens, [..., H].
        index: [..., slots], int32 or int64, in [0, total_experts).
        weight: [..., slots].
        gate, up: [E, I, H]. They may be views of one tensor in which their rows alternate.
        down: [E, H, I].
        gate_bias, up_bias, down_bias: [E, I], [E, I] and [E, H].
        first_expert, total_experts: The tensors hold E experts from `first_expert` on, of
            `total_experts`, by default E. Any other expert adds nothing.
        out_dtype: float32 (the default), float16 or bfloat16.
        precision: As for `mx_matmul`, for each of the products.

    Returns:
        [..., H]. Its gradient reaches `x` and `weight`.
    """
    require_mx("mx_experts: gate", gate)
    require_mx("mx_experts: up", up)
    require_mx("mx_experts: down", down)
    tensors = (x, index, weight, gate._parts, up._parts, down._parts, gate_bias, up_bias, down_bias)
    settings = (alpha, limit, up_offset, first_expert, total_experts)
    return _mx_experts(tensors + settings, out_dtype, precision)
