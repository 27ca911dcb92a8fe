"""What `MXLinear.weight` returns: an MXTensor that code for dense layers can read too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from tilewright._mx import MXTensor, Precision, mx_matmul
from tilewright.torch._models.packed import dequantized, result_dtype
from tilewright.torch._models.packed_bytes import PackedBytes
from tilewright.torch._models.placeholder import SHAPE_QUERIES
from tilewright.torch._models.read_only import (
    BINARY_OPERATORS,
    Function,
    Guarded,
    read,
    refuse_change,
    refuse_share,
)

# These need no values, so nothing is dequantised for them.
_QUERIES = SHAPE_QUERIES | {
    *("is_cuda", "is_cpu", "is_meta", "is_sparse", "is_leaf", "is_floating_point", "is_complex"),
    *("layout", "grad", "grad_fn", "itemsize", "element_size", "get_device"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
}


class LinearWeight(Guarded, MXTensor[torch.Tensor]):
    """[N, K]. It has the methods of a frozen tensor, but `data` is the packed bytes.

    Args:
        packed: The whole weight or, if `is_share`, this rank's rows.
        dtype: That of the dense weight, in which reads see the values.
    """

    _is_hf_initialized = True  # so transformers does not try to give it random values

    def __init__(
        self,
        packed: MXTensor[torch.Tensor],
        dtype: torch.dtype,
        precision: Precision,
        is_share: bool,
    ) -> None:
        self._parts, self._packed = packed._parts, packed
        self.device, self.dtype = packed.data.device, dtype
        self._precision, self._is_share = precision, is_share

    @property
    def data(self) -> torch.Tensor:
        data = self._packed.data
        return data if torch.compiler.is_compiling() else data.as_subclass(PackedBytes)

    @data.setter
    def data(self, _: object) -> None:
        refuse_change()

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._packed.shape)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> "LinearWeight":
        if requires_grad:
            refuse_change()
        return self

    def data_ptr(self) -> int:
        return self._packed.data.data_ptr()

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Given only a device, it moves the bytes as any MXTensor does. Otherwise it is a read."""
        given = [*args, *kwargs.values()]
        if len(given) == 1 and isinstance(given[0], str | int | torch.device):
            moved = self._packed.to(given[0])
            return LinearWeight(moved, self.dtype, self._precision, self._is_share)
        return read(torch.Tensor.to, (self, *args), kwargs)

    def unguarded(self) -> torch.Tensor:
        if self._is_share:
            refuse_share()
        return dequantized(self._packed, self.dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"a packed weight has no attribute {name!r}")
        if name in _QUERIES:
            one = torch.empty((), dtype=self.dtype, device=self.device)
            return getattr(one.expand(self.shape), name)
        member = getattr(torch.Tensor, name)
        if not callable(member):
            return read(lambda values: getattr(values, name), (self,), {})
        return lambda *args, **kwargs: read(member, (self, *args), kwargs)

    def __len__(self) -> int:
        return self.shape[0]

    @classmethod
    def __torch_function__(
        cls,
        func: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            given = {**dict(zip(("input", "weight", "bias"), args, strict=False)), **kwargs}
            x, weight = given["input"], given["weight"]
            if isinstance(weight, LinearWeight) and not isinstance(x, Guarded):
                return weight._multiply(x, given.get("bias"))
        if torch.compiler.is_dynamo_compiling() and func.__name__ in ("matmul", "__getitem__"):
            _leave_graph_if_swapped(func, args)
        return read(func, args, kwargs)

    def _multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self._is_share:
            refuse_share()
        dtype, precision = result_dtype(x), self._precision
        return mx_matmul(x, self._packed, bias=bias, out_dtype=dtype, precision=precision)


def _leave_graph_if_swapped(func: Function, args: Sequence[Any]) -> None:
    """torch.compile turns `weight @ x` into `x @ weight` when `weight` is not a tensor."""
    if func is not torch.matmul and isinstance(args[1], LinearWeight):
        torch._dynamo.graph_break(msg="with a packed weight, write torch.matmul(a, b) for a @ b")


def _operator(name: str) -> Function:
    method = getattr(torch.Tensor, name)
    return lambda *args: read(method, args, {})


# Python looks for operators in the class, and never asks `__getattr__`.
for _name in (*BINARY_OPERATORS, *(f"r{name}" for name in BINARY_OPERATORS)):
    setattr(LinearWeight, f"__{_name}__", _operator(f"__{_name}__"))
for _name in ("neg", "abs", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "iter"):
    setattr(LinearWeight, f"__{_name}__", _operator(f"__{_name}__"))
for _name in ("setitem", *(f"i{name}" for name in BINARY_OPERATORS)):
    setattr(LinearWeight, f"__{_name}__", lambda *_: refuse_change())
