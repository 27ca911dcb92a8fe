import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import distributed, nn

from tilewright._formats import FORMATS
from tilewright._mx import MXTensor, Precision, mx_matmul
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
from tilewright.torch._models.ranks import Share, joined, spread


class _Weight(MXTensor[torch.Tensor]):
    """Models and adapter libraries ask a layer's weight where and how to hold their own tensors."""

    def __init__(self, layer: "MXLinear") -> None:
        self._parts = layer._packed_weight()._parts
        self.device, self.dtype = layer.weight_packed.device, layer._dtype

    @property
    def data(self) -> torch.Tensor:
        """PEFT would take these bytes for floats, and gives a layer no other way to refuse."""
        caller = {} if torch.compiler.is_compiling() else sys._getframe(1).f_globals
        if caller.get("__name__", "").startswith("peft."):
            raise NotImplementedError(
                "MXLinear: PEFT needs a weight of floats to merge an adapter or to derive one "
                "from it, and this weight is packed in 4 bits; keep a LoRA adapter unmerged, or "
                "save it, merge it into the original model, and quantise that"
            )
        return self._parts[0]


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
        self.register_parameter("bias", own)
        self._dtype: torch.dtype = torch.get_default_dtype() if own is None else own.dtype

    @property
    def weight(self) -> MXTensor[torch.Tensor]:  # type: ignore[override]
        """[N, K], or this rank's rows, with the `device` and `dtype` of a dense layer's weight."""
        return _Weight(self)

    def stand_in_for(self, dense: nn.Module) -> None:
        super().stand_in_for(dense)
        self._dtype = cast(torch.Tensor, dense.weight).dtype

    def _packed_weight(self) -> MXTensor[torch.Tensor]:
        buffers = self._buffers  # Module.__getattr__ is slow
        data, scale = buffers["weight_packed"], buffers["weight_scale"]
        return unchecked(
            data, scale, self._format, self.in_features, buffers["weight_tensor_scale"]
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight, bias = self._packed_weight(), self._parameters["bias"]
        share, dtype = self._share, result_dtype(x)
        if share.group is not None:
            x = spread(x, share)
        own = mx_matmul(x, weight, bias=bias, out_dtype=dtype, precision=self.precision)
        return own if share.group is None else joined(own, share)

    def extra_repr(self) -> str:
        return super().extra_repr() + self._describe_storage()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to`, `half` and their like come through here."""
        self._dtype = fn(self.weight_scale.new_empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)
