"""Lets a `state_dict` that has a layer packed load into a model that keeps that layer dense.

tilewright 0.1.0 packed some layers that `quantize_` now leaves, such as BERT's pooler.
"""

from typing import Any

import torch
from torch import nn

from tilewright._checkpoint.layouts import COMPRESSED_TENSORS
from tilewright._mx import MXTensor, mx_dequantize
from tilewright.torch._models.dense import as_rows


def expand_packed_weight(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`. Every float dtype holds the MXFP4 values exactly."""
    name = f"{prefix}weight"
    keys = COMPRESSED_TENSORS.keys(name)
    if name in state or f"{name}_tensor_scale" in state or any(key not in state for key in keys):
        return
    if state[keys[0]].dtype == torch.uint8:  # MXFP8 has the same keys.
        data, scale = (state.pop(key).view(torch.uint8) for key in keys)
        values = mx_dequantize(MXTensor(data, scale, "e2m1"))
        state[name] = as_rows(layer, values).to(layer.get_parameter("weight").dtype)
