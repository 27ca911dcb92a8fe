"""What a packed linear layer and a packed embedding share: one matrix, which they may both hold."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import distributed, nn

from tilewright._formats import FORMATS, Format
from tilewright._mx import MXTensor
from tilewright.torch._models.packed import (
    Buffers,
    PackedLayer,
    as_bytes,
    dequantized,
    tensor_scale_buffer,
    unchecked,
)
from tilewright.torch._models.ranks import Share

MATRIX_BUFFERS = ("weight_packed", "weight_scale", "weight_tensor_scale")


def matrix_in(buffers: Buffers, format: Format, k: int) -> MXTensor[torch.Tensor]:
    data, scale = buffers["weight_packed"], buffers["weight_scale"]
    return unchecked(data, scale, format, k, buffers["weight_tensor_scale"])


def _values(buffers: Buffers, format: Format, k: int, dtype: torch.dtype) -> torch.Tensor:
    return dequantized(matrix_in(buffers, format, k), dtype)


class _Tables(NamedTuple):
    """Where a layer keeps its tensors. Tied layers know each other's, which makes no cycle."""

    buffers: Buffers
    parameters: dict[str, Any]


class PackedMatrix(PackedLayer):
    """A layer whose `weight` is [N, K]. With a group, each rank keeps a run of the rows.

    PyTorch ties parameters but not buffers: it would move and load each layer's copy by itself.
    So a tied layer hands its tensors to the others whenever it may have got new ones.
    """

    weight_packed: torch.Tensor
    weight_scale: torch.Tensor
    weight_tensor_scale: torch.Tensor | None

    def _hold(self, weight: MXTensor[Any], group: "distributed.ProcessGroup | None") -> None:
        self._share = share = Share(weight.shape[0], group)
        self._format, self._k = weight.format, weight.k
        self._formats = {"weight_packed": weight.format}
        blocks = FORMATS[weight.format].block_count(weight.k)
        self.register_buffer("weight_packed", as_bytes(share.of(weight.data)))
        self.register_buffer("weight_scale", as_bytes(share.of(weight.scale[:, :blocks])))
        self.register_buffer("weight_tensor_scale", tensor_scale_buffer(weight, share))
        self._tied = [_Tables(self._buffers, self._parameters)]

    def _own_weights(self) -> list[MXTensor[torch.Tensor]]:
        return [matrix_in(self._buffers, self._format, self._k)]

    def _take_over_from(self, dense: nn.Module) -> None:
        super()._take_over_from(dense)
        self._show_weight(cast(torch.Tensor, dense.weight).dtype)

    def _show_weight(self, dtype: torch.dtype) -> None:
        reader = partial(_values, self._buffers, self._format, self._k)
        self._add_placeholder("weight", (self._share.total, self._k), dtype, reader)

    def _tie_to(self, other: "PackedMatrix") -> None:
        """Gives up its own matrix for that of `other`, which has the same format and shape."""
        other._tied += self._tied
        self._tied = other._tied
        other._update_tied()

    def _update_tied(self) -> None:
        for buffers, parameters in self._tied:
            buffers.update({name: self._buffers[name] for name in MATRIX_BUFFERS})
            parameters["weight"] = self._parameters["weight"]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._update_tied()
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._update_tied()
