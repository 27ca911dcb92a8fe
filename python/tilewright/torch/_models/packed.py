"""What the modules with packed weights have in common."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch
from torch import nn

from tilewright._adapter import dtype_name, to_torch
from tilewright._formats import Format
from tilewright._mx import MXTensor, Precision, mx_dequantize, require_mx, row_scales
from tilewright.torch._library import tensor
from tilewright.torch._models.peft_wrappers import watch_wrappers
from tilewright.torch._models.placeholder import Placeholder, Reader
from tilewright.torch._models.ranks import Share
from tilewright.torch._models.read_only import refuse_change, refuse_share
from tilewright.torch._models.unaware_save import refuse_unaware_save

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
Buffers = dict[str, Any]
"""A layer's own table of buffers, which stays the same object when they move or are loaded."""
TENSOR_SCALE_ENDING = "_tensor_scale"
"""Of the name of each buffer that holds a tensor scale."""

FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}

watch_wrappers()


def require_weight(argument: str, weight: MXTensor[Any], axes: str) -> None:
    require_mx(argument, weight)
    if getattr(weight.tensor_scale, "requires_grad", False):
        raise ValueError(f"{argument}.tensor_scale gets no gradient, so detach it first")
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
    result: torch.Tensor = part.as_subclass(torch.Tensor).detach().view(torch.uint8).contiguous()
    return result


def tensor_scale_buffer(weight: MXTensor[Any], share: Share) -> torch.Tensor | None:
    """A copy with a value for each of this rank's rows, if the format has a tensor scale.

    Its shape thus follows from the layer's alone, so any `state_dict` of such a layer fits.
    """
    own = share.of(row_scales(weight))
    if own is None:
        return None
    copy: torch.Tensor = own.clone() if isinstance(own, torch.Tensor) else to_torch(own, "cpu")
    return copy.contiguous()


def result_dtype(x: torch.Tensor) -> torch.dtype:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def unchecked(
    data: Any, scale: Any, format: Format, k: int, tensor_scale: Any
) -> MXTensor[torch.Tensor]:
    """The operators check their arguments anyway, and decoding feels every microsecond."""
    weight: MXTensor[torch.Tensor] = MXTensor.__new__(MXTensor)
    weight._parts = (data, scale, format, k, tensor_scale)
    return weight


def dequantized(weight: MXTensor[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    return mx_dequantize(weight, dtype=dtype if dtype in FLOATS else None).to(dtype)


class PackedLayer(nn.Module):
    """Its packed weights are uint8 buffers, and their tensor scales float32 ones.

    Its parameters include a Placeholder for each weight, which `state_dict` leaves out.
    """

    _formats: dict[str, Format]
    """Of each weight, by the name of the buffer that holds its elements."""
    _share: Share
    _placeholders: tuple[str, ...] = ()
    """Their names."""

    def _own_weights(self) -> list[MXTensor[torch.Tensor]]:
        """Views of this rank's packed weights, as [..., N, K]."""
        raise NotImplementedError

    def _take_over_from(self, dense: nn.Module) -> None:
        """Takes over what a model and its adapters may ask of the module that this one replaces."""
        self.train(dense.training)

    def _add_placeholder(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, reader: Reader
    ) -> None:
        like = next(self.buffers(recurse=False)).new_empty(0, dtype=dtype)
        is_whole = self._share.group is None
        self._parameters[name] = Placeholder(like, shape, reader if is_whole else refuse_share)
        if name not in self._placeholders:
            self._placeholders += (name,)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._placeholders:
            super().__setattr__(name, value)
        elif not self._already_has(name, value):  # PEFT gives a layer its own weight back
            refuse_change()

    def _already_has(self, name: str, weight: object) -> bool:
        return weight is self._parameters.get(name)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to`, `half` and their like come through here. They convert floats, and move integers."""
        kept = [t for name, t in self._buffers.items() if name.endswith(TENSOR_SCALE_ENDING)]

        def convert(value: torch.Tensor) -> torch.Tensor:
            if isinstance(value, Placeholder):
                return value.converted(fn)
            if any(value is tensor_scale for tensor_scale in kept):
                return fn(value.view(torch.int32)).view(torch.float32)
            return fn(value)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        # A compiled graph holds the placeholders' dtypes as constants, and PyTorch 2.11 checks them
        # again only after the dictionary of parameters has been written to.
        parameters = self._parameters.copy()
        self._parameters.clear()
        self._parameters.update(parameters)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """MXFP8's two kinds have the same keys and shapes, so their dtypes must tell them apart."""
        refuse_unaware_save()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._placeholders:
            destination.pop(prefix + name, None)
        for name, format in self._formats.items():
            if format in FP8_DTYPES and not keep_vars:
                destination[prefix + name] = destination[prefix + name].view(FP8_DTYPES[format])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """PyTorch would convert bytes by their values, and accept a rounded tensor scale."""
        for name, buffer in self.named_buffers(recurse=False):
            key = prefix + name
            if (given := state_dict.get(key)) is None:
                continue
            if key.endswith(TENSOR_SCALE_ENDING) and given.dtype != torch.float32:
                raise TypeError(f"{key} must have dtype float32, got {dtype_name(given.dtype)}")
            if buffer.dtype == torch.uint8:
                if given.itemsize != 1:
                    raise TypeError(f"{key} must hold bytes, got {dtype_name(given.dtype)}")
                format = self._formats.get(name)
                is_fp8 = given.dtype in FP8_DTYPES.values()
                if format and is_fp8 and given.dtype != FP8_DTYPES.get(format):
                    raise TypeError(f"{key} must hold {format}, got {dtype_name(given.dtype)}")
                state_dict[key] = given.view(torch.uint8)
        hidden = {name: t for name, t in self._parameters.items() if isinstance(t, Placeholder)}
        self._parameters.update(dict.fromkeys(hidden))  # PyTorch expects no key for a None
        try:
            super()._load_from_state_dict(state_dict, prefix, *rest)
        finally:
            device = next(self.buffers(recurse=False)).device  # `assign` may have changed it
            for name, t in hidden.items():
                self._parameters[name] = t if t.device == device else t.on(device)

    def _describe_storage(self) -> str:
        formats = "/".join(dict.fromkeys(self._formats.values()))
        return f", format={formats}{self._share.describe()}"


def holds_packed_layers(model: nn.Module) -> bool:
    return any(isinstance(module, PackedLayer) for module in model.modules())
