import math
from typing import Any

import torch
from torch import distributed

from tilewright._experts import mx_experts
from tilewright._formats import FORMATS
from tilewright._mx import MXTensor, Precision
from tilewright._types import Tensor
from tilewright.torch._models.packed import (
    PackedLayer,
    as_bytes,
    checked_bias,
    checked_precision,
    require_four_bits,
    result_dtype,
    tensor_scale_buffer,
    unchecked,
)
from tilewright.torch._models.ranks import Share, added, spread


class MXExperts(PackedLayer):
    """The E experts of a mixture, with frozen 4-bit weights and frozen biases.

        g = min(gate[e] x + its bias, limit);  u = clamp(up[e] x + its bias, -limit, limit)
        expert(e, x) = down[e] (g * sigmoid(alpha * g) * (u + up_offset)) + its bias
        out[t] = sum over j of weight[t, j] * expert(index[t, j], x[t])

    The defaults give SwiGLU. It is called as transformers' experts are.

    Args:
        gate_up: An "e2m1" or "nvfp4" MXTensor, [E, 2 I, H]. H and I are multiples of the format's
            block, 32 or 16. With a tensor scale of shape [E, 2 I], gate and up each have their own.
        down: [E, H, I], in the same format. The bytes of both are shared if they are dense and
            writable.
        gate_up_bias: [E, 2 I].
        down_bias: [E, H].
        interleaved: Whether the gate is the even rows of `gate_up`, and not its first half.
        precision: As for `mx_matmul`.
        group: Ranks that each keep a run of the experts. They must all pass the same arguments,
            and all get the whole result.
    """

    gate_up_proj_blocks: torch.Tensor
    gate_up_proj_scales: torch.Tensor
    gate_up_proj_tensor_scale: torch.Tensor | None
    gate_up_proj_bias: torch.Tensor | None
    down_proj_blocks: torch.Tensor
    down_proj_scales: torch.Tensor
    down_proj_tensor_scale: torch.Tensor | None
    down_proj_bias: torch.Tensor | None

    def __init__(
        self,
        gate_up: MXTensor[Any],
        down: MXTensor[Any],
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        interleaved: bool = False,
        alpha: float = 1.0,
        limit: float = math.inf,
        up_offset: float = 0.0,
        precision: Precision = "exact",
        group: "distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        require_four_bits("MXExperts: gate_up", gate_up, "E, 2 I, H")
        require_four_bits("MXExperts: down", down, "E, H, I")
        if down.format != gate_up.format:
            raise ValueError(
                f"MXExperts: down must have format {gate_up.format} to match gate_up, "
                f"got {down.format}"
            )
        experts, hidden, inner = down.shape
        if gate_up.shape != (experts, 2 * inner, hidden):
            raise ValueError(
                f"MXExperts: gate_up must have shape {[experts, 2 * inner, hidden]} to match down "
                f"{list(down.shape)}, got {list(gate_up.shape)}"
            )
        format = FORMATS[down.format]
        if hidden % format.block or inner % format.block:
            raise ValueError(
                f"MXExperts: H and I must be multiples of {format.block}, got {hidden} and {inner}"
            )
        self.num_experts, self.hidden_size, self.intermediate_size = experts, hidden, inner
        self.interleaved = interleaved
        self.alpha, self.limit, self.up_offset = alpha, limit, up_offset
        self.precision = checked_precision("MXExperts", precision)
        self._format = format.name
        self._share = share = Share(experts, group)
        for name, weight, bias in (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias)):
            blocks, block_bytes = format.block_count(weight.k), format.data_bytes(format.block)
            data = as_bytes(share.of(weight.data))
            self.register_buffer(
                f"{name}_proj_blocks", data.view(*data.shape[:2], blocks, block_bytes)
            )
            self.register_buffer(
                f"{name}_proj_scales", as_bytes(share.of(weight.scale[..., :blocks]))
            )
            self.register_buffer(f"{name}_proj_tensor_scale", tensor_scale_buffer(weight, share))
            own = share.of(checked_bias("MXExperts", f"{name}_bias", bias, weight))
            if getattr(bias, "requires_grad", False):
                raise ValueError(f"MXExperts: {name}_bias gets no gradient, so detach it first")
            self.register_buffer(f"{name}_proj_bias", own)

    def _halves(self, gate_up: Any) -> Any:
        if gate_up is None:
            return None, None
        return (gate_up[:, ::2], gate_up[:, 1::2]) if self.interleaved else gate_up.chunk(2, 1)

    def _matrices(self) -> tuple[MXTensor[torch.Tensor], ...]:
        """Gate, up and down."""
        format, hidden, inner = self._format, self.hidden_size, self.intermediate_size
        gate_data, up_data = self._halves(self.gate_up_proj_blocks.flatten(2))
        gate_scale, up_scale = self._halves(self.gate_up_proj_scales)
        gate_factor, up_factor = self._halves(self.gate_up_proj_tensor_scale)
        down_data = self.down_proj_blocks.flatten(2)
        return (
            unchecked(gate_data, gate_scale, format, hidden, gate_factor),
            unchecked(up_data, up_scale, format, hidden, up_factor),
            unchecked(down_data, self.down_proj_scales, format, inner, self.down_proj_tensor_scale),
        )

    def forward(self, x: torch.Tensor, index: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """x is [T, H]; index and weight are [T, k]."""
        share, dtype = self._share, result_dtype(x)
        gate, up, down = self._matrices()
        gate_bias, up_bias = self._halves(self.gate_up_proj_bias)
        if share.group is not None:
            x, weight = spread(x, share), spread(weight, share)
        out: torch.Tensor = mx_experts(
            x,
            index,
            weight,
            gate,
            up,
            down,
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=self.down_proj_bias,
            alpha=self.alpha,
            limit=self.limit,
            up_offset=self.up_offset,
            first_expert=share.start,
            total_experts=share.total,
            precision=self.precision,
            out_dtype=dtype if share.group is None else torch.float32,  # rounded once, when whole
        )
        return out if share.group is None else added(out, share).to(dtype)

    def extra_repr(self) -> str:
        names = ("num_experts", "hidden_size", "intermediate_size", "alpha", "limit", "up_offset")
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in (*names, "interleaved"))
        return settings + self._describe_storage()
