"""Lets PyTorch's functions read a packed weight, and refuses those that would write to it.

A read gets a dequantised copy. A write to that copy would be lost without a word, and so would a
write to a view of it, so such views are guarded too.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

Function = Callable[..., Any]

BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_IN_PLACE_OPERATORS = {
    f"__i{name}__" for name in (*BINARY_OPERATORS, "div", "and", "or", "xor", "lshift", "rshift")
}
_shares_memory: Function = torch._C._is_alias_of  # type: ignore[attr-defined]

WAY_OUT = (
    "Keep a LoRA adapter unmerged and with its usual initialisation, or save it, merge it into the "
    "original model, and quantise that. To train or edit a layer itself, leave it unquantised."
)


def refuse_change() -> NoReturn:
    raise NotImplementedError(
        "this weight is packed and cannot be changed, as merging an adapter, PiSSA and "
        f"the like would change it. {WAY_OUT}"
    )


def refuse_share(*_: object) -> NoReturn:
    raise NotImplementedError(
        "this weight is packed and dealt out over a group, so no rank can read it whole; call its "
        "layer instead, or load the model without `group`"
    )


class Guarded:
    """Stands for values that may be read and not written."""

    __slots__ = ()

    def unguarded(self) -> torch.Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls,
        func: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return read(func, args, kwargs or {})


def leaves(value: object) -> Iterator[object]:
    """The items of nested lists and tuples, in which functions such as `cat` take tensors."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def mapped(convert: Function, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([mapped(convert, item) for item in value])
    return convert(value)


def call_with(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any], convert: Function
) -> Any:
    converted = {key: mapped(convert, value) for key, value in kwargs.items()}
    return func(*mapped(convert, tuple(args)), **converted)


def written(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[object]:
    """The arguments that a call would write to."""
    name = func.__name__.partition(".")[0]  # an operator's name ends in that of its overload
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place or name in _IN_PLACE_OPERATORS or name in ("__setitem__", "__set__"):
        return leaves(args[0] if args else kwargs.get("tensor"))  # as nn.init passes it
    return leaves(args[0] if kwargs.get("inplace") else kwargs.get("out"))


def read(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls one of PyTorch's functions with values in the place of each guarded argument."""
    if any(isinstance(target, Guarded) for target in written(func, args, kwargs)):
        refuse_change()
    copies: list[torch.Tensor] = []

    def unguard(value: object) -> object:
        if not isinstance(value, Guarded):
            return value
        copies.append(value.unguarded())
        return copies[-1]

    def guard(value: object) -> object:
        if isinstance(value, torch.Tensor) and any(_shares_memory(value, t) for t in copies):
            return value.as_subclass(_View)
        return value

    result = call_with(func, args, kwargs, unguard)
    return result if torch.compiler.is_compiling() else mapped(guard, result)


class _View(Guarded, torch.Tensor):
    """What would share the memory of a dense weight, such as its transpose."""

    def unguarded(self) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)
