"""A linear layer with a packed weight."""

from functools import partial
from typing import Any, cast

import torch
from torch import distributed, nn

from tilewright._formats import FORMATS, Format
from tilewright._mx import MXTensor, Precision, mx_matmul
from tilewright._types import Tensor
from tilewright.torch._models.linear_weight import LinearWeight
from tilewright.torch._models.packed import (
    Buffers,
    PackedLayer,
    as_bytes,
    checked_bias,
    checked_precision,
    dequantized,
    require_four_bits,
    result_dtype,
    tensor_scale_buffer,
    unchecked,
)
from tilewright.torch._models.ranks import Share, joined, spread


def _matrix(buffers: Buffers, format: Format, k: int) -> MXTensor[torch.Tensor]:
    data, scale = buffers["weight_packed"], buffers["weight_scale"]
    return unchecked(data, scale, format, k, buffers["weight_tensor_scale"])


def _values(buffers: Buffers, format: Format, k: int, dtype: torch.dtype) -> torch.Tensor:
    return dequantized(_matrix(buffers, format, k), dtype)


class MXLinear(PackedLayer, nn.Linear):
    """An `nn.Linear` with a frozen 4-bit weight. The result has the dtype of x, or autocast's.

    Args:
        weight: An "e2m1" or "nvfp4" MXTensor, [N, K]. Its bytes are shared if they are dense and
            writable.
        bias: [N].
        precision: As for `mx_matmul`.
        group: Ranks that each keep a run of the N rows. They must all pass the same x, and all
            get the whole result.
    """

    weight_packed: torch.Tensor
    weight_scale: torch.Tensor
    weight_tensor_scale: torch.Tensor | None

    def __init__(
        self,
        weight: MXTensor[Any],
        bias: Tensor | None = None,
        *,
        precision: Precision = "exact",
        group: "distributed.ProcessGroup | None" = None,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a dense weight
        require_four_bits("MXLinear: weight", weight, "N, K")
        self.out_features, self.in_features = weight.shape
        self.precision = checked_precision("MXLinear", precision)
        self._share = share = Share(self.out_features, group)
        self._format = weight.format
        blocks = FORMATS[weight.format].block_count(weight.k)
        self.register_buffer("weight_packed", as_bytes(share.of(weight.data)))
        self.register_buffer("weight_scale", as_bytes(share.of(weight.scale[:, :blocks])))
        self.register_buffer("weight_tensor_scale", tensor_scale_buffer(weight, share))
        own = share.of(checked_bias("MXLinear", "bias", bias, weight))
        if own is not None and not isinstance(own, nn.Parameter):  # else an optimizer may hold it
            own = nn.Parameter(own, own.requires_grad)
        self._show_weight(torch.get_default_dtype() if own is None else own.dtype)
        self.register_parameter("bias", own)

    def _stand_in_for(self, dense: nn.Module) -> None:
        super()._stand_in_for(dense)
        self._show_weight(cast(torch.Tensor, dense.weight).dtype)

    def _show_weight(self, dtype: torch.dtype) -> None:
        reader = partial(_values, self._buffers, self._format, self.in_features)
        self._add_stand_in("weight", (self.out_features, self.in_features), dtype, reader)

    @property
    def weight(self) -> LinearWeight:  # type: ignore[override]
        """[N, K], or this rank's rows: an MXTensor that can be read as a dense layer's weight."""
        packed = _matrix(self._buffers, self._format, self.in_features)
        dtype = cast(torch.Tensor, self._parameters["weight"]).dtype
        return LinearWeight(packed, dtype, self.precision, self._share.group is not None)

    def _already_has(self, name: str, weight: object) -> bool:
        is_own = isinstance(weight, LinearWeight) and weight._parts[0] is self.weight_packed
        return is_own or super()._already_has(name, weight)

    @property
    def W_q(self) -> torch.Tensor:
        """PEFT calls `dequantize` on a layer that has this attribute, when DoRA needs values."""
        return self.weight_packed

    def dequantize(self) -> torch.Tensor:
        """The weight's values, [N, K]."""
        values: torch.Tensor = self.weight.detach()
        return values

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = _matrix(self._buffers, self._format, self.in_features)
        bias = self._parameters["bias"]  # Module.__getattr__ is slow
        share, dtype = self._share, result_dtype(x)
        if share.group is not None:
            x = spread(x, share)
        own = mx_matmul(x, weight, bias=bias, out_dtype=dtype, precision=self.precision)
        return own if share.group is None else joined(own, share)

    def extra_repr(self) -> str:
        return super().extra_repr() + self._describe_storage()
