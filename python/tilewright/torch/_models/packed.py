"""What the modules with packed weights have in common."""

from typing import Any, get_args

import torch
from torch import nn

from tilewright._adapter import dtype_name, to_torch
from tilewright._mx import MXTensor, Precision, require_mx
from tilewright.torch._library import tensor
from tilewright.torch._models.ranks import Share

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def require_mxfp4(argument: str, weight: MXTensor[Any], axes: str) -> None:
    require_mx(argument, weight)
    if weight.format != "e2m1":
        raise ValueError(f"{argument} must have format e2m1, got {weight.format}")
    if len(weight.shape) != len(axes.split(",")):
        raise ValueError(f"{argument} must have shape [{axes}], got {list(weight.shape)}")


def checked_precision(caller: str, precision: Precision) -> Precision:
    if precision not in get_args(Precision):
        raise ValueError(f'{caller}: precision must be "exact" or "fast", got {precision!r}')
    return precision


def checked_bias(layer: str, name: str, bias: Any, weight: MXTensor[Any]) -> Any:
    if bias is None:
        return None
    bias = tensor(layer, name, bias)
    if bias.shape != weight.shape[:-1]:
        wanted, given = list(weight.shape[:-1]), list(bias.shape)
        raise ValueError(f"{layer}: {name} must have shape {wanted}, got {given}")
    return bias


def as_bytes(part: Any) -> torch.Tensor:
    """As uint8, which `Module.half` and its like leave alone: they would convert an e8m0."""
    if not isinstance(part, torch.Tensor):
        can_share = part.flags.writeable and part.flags.c_contiguous
        part = torch.from_numpy(part.view("u1")) if can_share else to_torch(part, "cpu")
    result: torch.Tensor = part.detach().view(torch.uint8).contiguous()
    return result


def result_dtype(x: torch.Tensor) -> torch.dtype:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def unchecked(data: Any, scale: Any, k: int) -> MXTensor[torch.Tensor]:
    """The operators check their arguments anyway, and decoding feels every microsecond."""
    weight: MXTensor[torch.Tensor] = MXTensor.__new__(MXTensor)
    weight._parts = (data, scale, "e2m1", k, None)
    return weight


class PackedLayer(nn.Module):
    """Its packed weights are uint8 buffers."""

    precision: Precision
    _share: Share

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """PyTorch would convert each value to uint8, where it is the bits that count."""
        for key, buffer in self.named_buffers(prefix.removesuffix("."), recurse=False):
            if buffer.dtype == torch.uint8 and (given := state_dict.get(key)) is not None:
                if given.itemsize != 1:
                    raise TypeError(f"{key} must hold bytes, got {dtype_name(given.dtype)}")
                state_dict[key] = given.view(torch.uint8)
        super()._load_from_state_dict(state_dict, prefix, *rest)
