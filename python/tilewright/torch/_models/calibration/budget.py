"""Spends a budget of bits on MXFP8 for the layers that 4 bits harm the most."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from tilewright._checkpoint.rule import WIDE_FORMAT, reason_too_ragged, rounding_for
from tilewright._formats import FORMATS
from tilewright._mx import MXTensor, mx_quantize
from tilewright.torch._models.calibration.layer import Layer, Matrix


def choose_wide_layers(harm: Mapping[Layer, float], bits: float) -> list[Layer]:
    """Takes those with the most harm for their size, while the average stays within `bits`."""
    groups: dict[str, list[Layer]] = defaultdict(list)
    for layer in harm:
        groups[layer.group].append(layer)

    def size(group: list[Layer]) -> int:
        return sum(layer.size for layer in group)

    def density(group: list[Layer]) -> float:
        return sum(harm[layer] for layer in group) / max(size(group), 1)

    narrow = FORMATS[next(iter(harm)).weights[0].format].bits_per_value
    share = (bits - narrow) / (FORMATS[WIDE_FORMAT].bits_per_value - narrow)
    room, chosen = round(share * size(list(harm))), []
    for group in sorted(groups.values(), key=density, reverse=True):
        widths = [weight.k for layer in group for weight in layer.weights]
        if size(group) <= room and not reason_too_ragged(widths, WIDE_FORMAT):
            room -= size(group)
            chosen += group
    return chosen


def widen(layer: Layer) -> None:
    """Gives the layer the plain rounding of its original in the wide format."""

    def rounded(matrix: Matrix) -> MXTensor[torch.Tensor]:
        original = layer.read(matrix).float()
        return mx_quantize(original, WIDE_FORMAT, scale_rounding=rounding_for(WIDE_FORMAT))

    def rounded_experts(weight: int, count: int) -> MXTensor[torch.Tensor]:
        experts = [rounded(Matrix(weight, expert)) for expert in range(count)]
        data, scale = (
            torch.stack([e.data for e in experts]),
            torch.stack([e.scale for e in experts]),
        )
        return MXTensor(data, scale, WIDE_FORMAT)

    if layer.gate is None:
        layer.weights = [rounded(Matrix())]
    else:
        layer.weights = [rounded_experts(i, w.shape[0]) for i, w in enumerate(layer.weights)]
