"""Makes the packed layer that replaces a dense module, and puts it in that one's place."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tilewright._mx import MXTensor, Precision
from tilewright.torch._models.dense import EXPERT_BIASES, Gate, is_llama4_experts
from tilewright.torch._models.embedding import MXEmbedding
from tilewright.torch._models.experts import MXExperts
from tilewright.torch._models.linear import MXLinear
from tilewright.torch._models.matrix import PackedMatrix, matrix_in
from tilewright.torch._models.packed import PackedLayer
from tilewright.torch._models.ranks import Share


class Llama4Experts(MXExperts):
    """Llama 4 weighs the tokens first, and hands every expert its own copy of them."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        """x is [E * T, H]."""
        experts = torch.arange(self.num_experts, device=x.device)
        index = experts.repeat_interleave(len(x) // self.num_experts)[:, None]
        return super().forward(x, index, x.new_ones(index.shape))


def replacement(
    dense: nn.Module,
    gate: Gate | None,
    weights: Sequence[MXTensor[Any]],
    share: Share,
    precision: Precision,
) -> PackedLayer:
    """`weights` hold this rank's share alone, and `gate` is None unless they are experts."""
    layer: PackedLayer
    if isinstance(dense, nn.Embedding):
        layer = MXEmbedding(weights[0])
    elif gate is None:
        layer = MXLinear(weights[0], share.of(dense.bias), precision=precision)
        layer.out_features = share.total
    else:
        biases = [getattr(dense, name, None) for name in EXPERT_BIASES]
        gate_up_bias, down_bias = (b if b is None else share.of(b.detach()) for b in biases)
        kind = Llama4Experts if is_llama4_experts(dense) else MXExperts
        gate_up, down = weights
        layer = kind(gate_up, down, gate_up_bias, down_bias, **gate, precision=precision)
        layer.num_experts = share.total
    layer._share = share
    layer._take_over_from(dense)
    return layer


def tied_replacement(dense: nn.Module, source: nn.Module, precision: Precision) -> PackedLayer:
    """For a layer that shared its weight with the one that `source` has replaced."""
    assert isinstance(source, PackedMatrix)
    weight = matrix_in(source._buffers, source._format, source._k)
    layer = replacement(dense, None, [weight], source._share, precision)
    assert isinstance(layer, PackedMatrix)
    layer._tie_to(source)
    return layer


class Slots:
    """Everywhere that a model refers to its modules.

    Some models, such as Mask2Former, call their layers through a plain list, which `set_submodule`
    would leave as it was.
    """

    def __init__(self, model: nn.Module) -> None:
        self._slots: dict[int, list[tuple[Any, Any]]] = defaultdict(list)
        for module in model.modules():
            for holder in vars(module).values():
                if isinstance(holder, list | dict):
                    for key, item in (
                        holder.items() if isinstance(holder, dict) else enumerate(holder)
                    ):
                        if isinstance(item, nn.Module):
                            self._slots[id(item)].append((holder, key))

    def replace(self, dense: nn.Module, layer: PackedLayer) -> None:
        for holder, key in self._slots.pop(id(dense)):
            holder[key] = layer
