"""The experts of a mixture, with packed weights."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import distributed, nn

from tilewright._adapter import dtype_name
from tilewright._experts import mx_experts
from tilewright._formats import FORMATS, Format
from tilewright._mx import MXTensor, Precision, mx_grouped_matmul
from tilewright._types import Tensor
from tilewright.torch._models.dense import EXPERT_WEIGHTS
from tilewright.torch._models.packed import (
    Buffers,
    PackedLayer,
    as_bytes,
    checked_bias,
    checked_precision,
    dequantized,
    require_weight,
    result_dtype,
    tensor_scale_buffer,
    unchecked,
)
from tilewright.torch._models.placeholder import Placeholder, Update
from tilewright.torch._models.ranks import Share, added, spread
from tilewright.torch._models.routing import Routing


def _stack(buffers: Buffers, format: Format, name: str) -> MXTensor[torch.Tensor]:
    """[E, N, K]."""
    data, scale = buffers[f"{name}_blocks"].flatten(2), buffers[f"{name}_scales"]
    k = scale.shape[2] * FORMATS[format].block
    return unchecked(data, scale, format, k, buffers[f"{name}_tensor_scale"])


def _values(
    buffers: Buffers, format: Format, name: str, is_k_first: bool, dtype: torch.dtype
) -> torch.Tensor:
    values = dequantized(_stack(buffers, format, name), dtype)
    return values.mT if is_k_first else values


def _biases(buffers: Buffers, dtype: torch.dtype) -> torch.Tensor:
    biases = (buffers[f"{name}_bias"] for name in EXPERT_WEIGHTS)
    return torch.cat([bias.to(dtype) for bias in biases if bias is not None], 1)


class MXExperts(PackedLayer):
    """The E experts of a mixture, with frozen, packed weights and frozen biases.

        g = min(gate[e] x + its bias, limit);  u = clamp(up[e] x + its bias, -limit, limit)
        expert(e, x) = down[e] (g * sigmoid(alpha * g) * (u + up_offset)) + its bias
        out[t] = sum over j of weight[t, j] * expert(index[t, j], x[t])

    The defaults give SwiGLU. It is called as transformers' experts are.

    Args:
        gate_up: An MXTensor, [E, 2 I, H]. H is a multiple of the format's block, 32 or 16. With a
            tensor scale of shape [E, 2 I], gate and up each have their own.
        down: [E, H, I], in any format whose block divides I. The bytes of both are shared if they
            are dense and writable.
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
        require_weight("MXExperts: gate_up", gate_up, "E, 2 I, H")
        require_weight("MXExperts: down", down, "E, H, I")
        experts, hidden, inner = down.shape
        if gate_up.shape != (experts, 2 * inner, hidden):
            raise ValueError(
                f"MXExperts: gate_up must have shape {[experts, 2 * inner, hidden]} to match down "
                f"{list(down.shape)}, got {list(gate_up.shape)}"
            )
        for axis, length, weight in (("H", hidden, gate_up), ("I", inner, down)):
            if length % (block := FORMATS[weight.format].block):
                raise ValueError(
                    f"MXExperts: {axis} must be a multiple of {block} for {weight.format}, "
                    f"got {length}"
                )
        self.num_experts, self.hidden_size, self.intermediate_size = experts, hidden, inner
        self.interleaved = interleaved
        self.alpha, self.limit, self.up_offset = alpha, limit, up_offset
        self.precision = checked_precision("MXExperts", precision)
        self._formats = {"gate_up_proj_blocks": gate_up.format, "down_proj_blocks": down.format}
        self._share = share = Share(experts, group)
        for name, weight, bias in (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias)):
            format = FORMATS[weight.format]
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
        self.is_transposed = False  # PEFT shapes an adapter's factors by it
        self._show_weights(torch.get_default_dtype(), is_k_first=False)

    def _take_over_from(self, dense: nn.Module) -> None:
        super()._take_over_from(dense)
        self.is_transposed = getattr(dense, "is_transposed", False)
        gate_up, down = (getattr(dense, name) for name in EXPERT_WEIGHTS)
        # Llama 4 keeps [E, K, N] and does not say so. At most one of the two can be square.
        hidden, inner = self.hidden_size, self.intermediate_size
        self._show_weights(down.dtype, (gate_up.shape[1], down.shape[1]) == (hidden, inner))

    def _show_weights(self, dtype: torch.dtype, is_k_first: bool) -> None:
        """The placeholders are [E, K, N] if `is_k_first`, and else [E, N, K] as the bytes are."""
        self._is_k_first = is_k_first
        buffers, bias_width = self._buffers, 0
        for name in EXPERT_WEIGHTS:
            format = self._formats[f"{name}_blocks"]
            _, n, k = _stack(buffers, format, name).shape
            shape = (self.num_experts, k, n) if is_k_first else (self.num_experts, n, k)
            reader = partial(_values, buffers, format, name, is_k_first)
            self._add_placeholder(name, shape, dtype, reader)
            bias_width += 0 if buffers[f"{name}_bias"] is None else n
        if bias_width:  # They are buffers, which would not be counted among the parameters.
            shape_of_biases = self.num_experts, bias_width
            self._add_placeholder("biases", shape_of_biases, dtype, partial(_biases, buffers))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """PEFT asks without `recurse`, and would silently skip a bias that it did not find."""
        yield from super().named_parameters(prefix, recurse, remove_duplicate)
        if not recurse:
            yield from (item for item in self.named_buffers(prefix) if item[0].endswith("_bias"))

    def _halves(self, gate_up: Any) -> Any:
        if gate_up is None:
            return None, None
        return (gate_up[:, ::2], gate_up[:, 1::2]) if self.interleaved else gate_up.chunk(2, 1)

    def _own_weights(self) -> list[MXTensor[torch.Tensor]]:
        return [_stack(self._buffers, self._formats[f"{w}_blocks"], w) for w in EXPERT_WEIGHTS]

    def _matrices(self) -> tuple[MXTensor[torch.Tensor], ...]:
        """Gate, up and down."""
        format, hidden = self._formats["gate_up_proj_blocks"], self.hidden_size
        gate_data, up_data = self._halves(self.gate_up_proj_blocks.flatten(2))
        gate_scale, up_scale = self._halves(self.gate_up_proj_scales)
        gate_factor, up_factor = self._halves(self.gate_up_proj_tensor_scale)
        return (
            unchecked(gate_data, gate_scale, format, hidden, gate_factor),
            unchecked(up_data, up_scale, format, hidden, up_factor),
            _stack(self._buffers, self._formats["down_proj_blocks"], "down_proj"),
        )

    def forward(self, x: torch.Tensor, index: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """x is [T, H]; index and weight are [T, k]."""
        share, dtype = self._share, result_dtype(x)
        if share.group is not None:
            x, weight = spread(x, share), spread(weight, share)
        own_dtype = dtype if share.group is None else torch.float32  # rounded once, when whole
        if "parametrizations" in self._modules:  # as while PEFT has an adapter active
            out = self._adapted(x, index, weight).to(own_dtype)
        else:
            out = self._fused(x, index, weight, own_dtype)
        return out if share.group is None else added(out, share).to(dtype)

    def _fused(
        self, x: torch.Tensor, index: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        gate, up, down = self._matrices()
        gate_bias, up_bias = self._halves(self.gate_up_proj_bias)
        return mx_experts(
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
            first_expert=self._share.start,
            total_experts=self._share.total,
            precision=self.precision,
            out_dtype=dtype,
        )

    def _adapted(self, x: torch.Tensor, index: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """The same in float32, with what has been added to the placeholders."""
        if index.shape != weight.shape or index.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"MXExperts: index and weight must have one shape, with a row for each of x "
                f"{list(x.shape)}, got {list(index.shape)} and {list(weight.shape)}"
            )
        if index.dtype not in (torch.int32, torch.int64):
            given = dtype_name(index.dtype)
            raise TypeError(f"MXExperts: index must have dtype int32 or int64, got {given}")
        tokens, index, weight = (t[None].flatten(0, -2) for t in (x, index, weight))
        routing = Routing(index, self._share)
        gate, up = self._halves(self._product("gate_up_proj", routing.rows_of(tokens), routing))
        if self.limit < math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        hidden = gate * torch.sigmoid(self.alpha * gate) * (up + self.up_offset)
        rows = self._product("down_proj", hidden.to(x.dtype), routing)
        return routing.weighted_sum(rows, weight).view(x.shape)

    def _product(self, name: str, rows: torch.Tensor, routing: Routing) -> torch.Tensor:
        packed = _stack(self._buffers, self._formats[f"{name}_blocks"], name)
        bias = self._buffers[f"{name}_bias"]
        out = mx_grouped_matmul(rows, packed, routing.offsets, bias=bias, precision=self.precision)
        for update in self._updates(name):
            out = out + routing.times(rows, update)
        return out

    def _updates(self, name: str) -> list[Update]:
        """What parametrisations have added to a weight, as [E, K, N]."""
        if name in self._parameters:
            return []
        adapted = getattr(self, name)
        if not isinstance(adapted, Placeholder):
            raise NotImplementedError(
                f"MXExperts: {name} is packed, so an adapter can only add to it, as LoRA does"
            )
        updates = []
        for scale, factors in adapted.updates:
            if self._share.group is not None:  # Every rank has all the factors, and uses some.
                factors = tuple(spread(factor, self._share) for factor in factors)
            update = Update(scale, factors)
            updates.append(update if self._is_k_first else update.transposed())
        return updates

    def extra_repr(self) -> str:
        names = ("num_experts", "hidden_size", "intermediate_size", "alpha", "limit", "up_offset")
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in (*names, "interleaved"))
        return settings + self._describe_storage()
