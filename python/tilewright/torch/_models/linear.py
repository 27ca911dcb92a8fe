"""A linear layer with a packed weight."""

from typing import Any, cast

import torch
from torch import distributed, nn

from tilewright._mx import MXTensor, Precision, matmul_of_parts
from tilewright._types import Tensor
from tilewright.torch._models.linear_weight import LinearWeight
from tilewright.torch._models.matrix import PackedMatrix, matrix_in
from tilewright.torch._models.packed import (
    Buffers,
    checked_bias,
    checked_precision,
    require_weight,
    result_dtype,
)
from tilewright.torch._models.ranks import joined, spread


class MXLinear(PackedMatrix, nn.Linear):
    """An `nn.Linear` with a frozen, packed weight. The result has the dtype of x, or autocast's.

    Args:
        weight: An MXTensor, [N, K]. Its bytes are shared if they are dense and writable.
        bias: [N].
        precision: As for `mx_matmul`.
        group: Ranks that each keep a run of the N rows. They must all pass the same x, and all
            get the whole result.
    """

    def __init__(
        self,
        weight: MXTensor[Any],
        bias: Tensor | None = None,
        *,
        precision: Precision = "exact",
        group: "distributed.ProcessGroup | None" = None,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a dense weight
        require_weight("MXLinear: weight", weight, "N, K")
        self.out_features, self.in_features = weight.shape
        self.precision = checked_precision("MXLinear", precision)
        self._hold(weight, group)
        own = self._share.of(checked_bias("MXLinear", "bias", bias, weight))
        if own is not None and not isinstance(own, nn.Parameter):  # else an optimizer may hold it
            own = nn.Parameter(own, own.requires_grad)
        self._show_weight(torch.get_default_dtype() if own is None else own.dtype)
        self.register_parameter("bias", own)

    @property
    def weight(self) -> LinearWeight:  # type: ignore[override]
        """[N, K], or this rank's rows: an MXTensor that can be read as a dense layer's weight."""
        packed = matrix_in(self._buffers, self._format, self.in_features)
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
        # Module.__getattr__ is slow, and so is making an MXTensor.
        buffers: Buffers = self._buffers
        bias = self._parameters["bias"]
        data, scale = buffers["weight_packed"], buffers["weight_scale"]
        weight: Any = data, scale, self._format, self.in_features, buffers["weight_tensor_scale"]
        share, dtype = self._share, result_dtype(x)
        if share.group is not None:
            x = spread(x, share)
        own: torch.Tensor = matmul_of_parts(x, None, weight, bias, dtype, self.precision, None)
        return own if share.group is None else joined(own, share)

    def extra_repr(self) -> str:
        return super().extra_repr() + self._describe_storage()
