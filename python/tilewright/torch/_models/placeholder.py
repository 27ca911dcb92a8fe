"""The frozen parameter that a packed layer shows in the place of a dense weight.

Libraries learn about a model from its parameters: transformers counts them, and PEFT finds a
mixture's experts among them. A placeholder gives them the dense weight's name, shape and dtype.

To PyTorch's C++ it is an empty tensor, so it takes no memory, and DistributedDataParallel sends
nothing for it. In Python, a read dequantises the layer's buffers, and a write is refused.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tilewright.torch._models.read_only import Function, Guarded, read, refuse_change

Reader = Callable[[torch.dtype], torch.Tensor]
"""Gives a weight's values in a dtype."""

SHAPE_QUERIES = {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__"}
_CONVERSIONS = {"data", "detach", "to", "cpu", "cuda", "float", "double", "half", "bfloat16"}
_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real"}
# The empty tensor answers these, and every other property.
_ABOUT_STORAGE = {
    *("data_ptr", "untyped_storage", "storage_offset", "stride", "is_contiguous", "get_device"),
    *("is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference", "is_shared"),
    *("is_pinned", "_is_view", "_has_compatible_shallow_copy_type", "__hash__", "__dir__"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "register_hook"),
}


class Update(NamedTuple):
    """A term that is added to a weight: `scale` times the matrix product of the factors."""

    scale: float
    factors: tuple[torch.Tensor, ...]

    def transposed(self) -> "Update":
        return Update(self.scale, tuple(factor.mT for factor in reversed(self.factors)))


class Placeholder(Guarded, nn.Parameter):
    """A weight of this shape, whose values `reader` gives.

    Args:
        like: Its dtype and device are taken.
        updates: What has been added to the packed values, and not yet multiplied out.
    """

    reader: Reader
    updates: tuple[Update, ...]
    _shape: torch.Size
    _is_hf_initialized = True  # so transformers does not try to give it random values

    def __new__(
        cls,
        like: torch.Tensor,
        shape: Sequence[int],
        reader: Reader,
        updates: tuple[Update, ...] = (),
    ) -> "Placeholder":
        empty = like.new_empty(0, *shape[1:])  # which has the strides of the whole
        self = torch.Tensor._make_subclass(cls, empty, False)
        self._shape, self.reader, self.updates = torch.Size(shape), reader, updates
        return self

    def converted(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Placeholder":
        """With the dtype and the device that `convert` gives a tensor."""
        return Placeholder(convert(self.new_empty(0)), self._shape, self.reader)

    def on(self, device: torch.device) -> "Placeholder":
        """Unlike `to`, it can leave the meta device."""
        return self.converted(lambda empty: empty.new_empty(0, device=device))

    def unguarded(self) -> torch.Tensor:
        values = self.reader(self.dtype).to(self.device)
        for scale, (product, *others) in self.updates:
            for factor in others:
                product = product @ factor
            values = values + scale * product
        return values

    def element_size(self) -> int:
        """The layer's buffers account for the memory."""
        return 0

    def requires_grad_(self, requires_grad: bool = True) -> "Placeholder":
        """It stays frozen, so that a whole model can be unfrozen as far as it can be trained."""
        return self

    def set_(self, source: object = None, *_: object, **__: object) -> "Placeholder":
        """A parametrisation begins by setting a parameter to itself."""
        if source is not self:
            refuse_change()
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Placeholder, (self.new_empty(0), tuple(self._shape), self.reader, self.updates)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Placeholder":
        return Placeholder(self, self._shape, copy.deepcopy(self.reader, memo), self.updates)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder(shape={list(self._shape)}, dtype={self.dtype}, device={self.device})"

    def _update_in(self, name: str, others: Sequence[Any], kwargs: dict[str, Any]) -> Update | None:
        """PEFT adds one adapter to a stack of experts with `baddbmm`, and several with `+`."""
        if not others or len(self._shape) != 3 or kwargs.keys() - {"alpha"}:
            return None
        if not all(type(other) is torch.Tensor for other in others):
            return None
        scale = kwargs.get("alpha", 1.0)
        if name == "baddbmm" and (*others[0].shape[:2], others[1].shape[2]) == self._shape:
            return Update(scale, tuple(others))
        if name in ("add", "__add__") and others[0].shape in (self._shape, self._shape[1:]):
            return Update(scale, (others[0].expand(self._shape),))
        return None

    def _is_packed_as(self, other: object) -> bool:
        return isinstance(other, Placeholder) and other.reader is self.reader and not other.updates

    @classmethod
    def __torch_function__(
        cls,
        func: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not args or not isinstance(args[0], Placeholder):
            return read(func, args, kwargs)
        self, *others = args
        is_get, is_set = func.__name__ == "__get__", func.__name__ == "__set__"
        name = func.__self__.__name__ if is_get or is_set else func.__name__  # type: ignore[attr-defined]
        if is_set:
            if name == "requires_grad":
                return None
            if name == "data" and not self._is_packed_as(others[0]):
                refuse_change()
        elif name in SHAPE_QUERIES:
            if not torch.compiler.is_compiling():  # A tracer must see what PyTorch's C++ sees.
                return func(torch.empty(self._shape, device="meta"), *others, **kwargs)
        elif name in _CONVERSIONS:
            if self.updates or not func(self.new_empty(0), *others, **kwargs).is_floating_point():
                return read(func, args, kwargs)
            return self.converted(lambda empty: func(empty, *others, **kwargs))
        elif update := self._update_in(name, others, kwargs):
            return Placeholder(self, self._shape, self.reader, (*self.updates, update))
        elif name in _VIEW_PROPERTIES or not (is_get or name in _ABOUT_STORAGE):
            return read(func, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
