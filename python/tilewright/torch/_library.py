"""The `torch.ops.tilewright` namespace, whose names are private, and the table of twins.

A twin takes the arguments of the extension's function of the same name, and makes the same call
through PyTorch's dispatcher. `tilewright._dispatch` decides when.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tilewright._adapter import is_tensor, to_torch
from tilewright._torch_private import is_inside_func_transform, is_tracked_by_func_grad

Function = TypeVar("Function", bound=Callable[..., object])

DISPATCHED: dict[str, Callable[..., object]] = {}

# PyTorch has not annotated this class.
LIBRARY: Any = torch.library.Library("tilewright", "FRAGMENT")  # type: ignore[no-untyped-call]

# PyTorch would unregister the operators in an exit handler, even while a daemon thread runs one.
for _reference in weakref.getweakrefs(LIBRARY):
    if isinstance(_reference.__callback__, weakref.finalize):
        _reference.__callback__.atexit = False


def twin(function: Function) -> Function:
    """Registers a twin that is written by hand. `with_twin` derives one from an operator."""
    DISPATCHED[function.__name__] = function
    return function


def refuse_func_grad(op: str, value: torch.Tensor) -> None:
    """Says what to use in place of `torch.func.grad`.

    PyTorch's own error would ask for a `setup_context` in a class that it has generated itself.
    """
    if torch.compiler.is_compiling() or not is_inside_func_transform():
        return
    if is_tracked_by_func_grad(value) and value.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            f"{op}: tilewright's operators do not run inside torch.func.grad, vjp or jacrev; "
            "use torch.autograd.grad, backward() or torch.autograd.functional.jacobian"
        )


def tensor(op: str, argument: str, value: object) -> torch.Tensor:
    """An argument as the PyTorch tensor that the dispatcher needs. A NumPy array is copied."""
    if isinstance(value, torch.Tensor):
        refuse_func_grad(op, value)
        return value
    if not is_tensor(value):
        kind = "None" if value is None else type(value).__name__
        raise TypeError(f"{op}: {argument} must be a NumPy array or a PyTorch tensor, got {kind}")
    return to_torch(value, "cpu")
