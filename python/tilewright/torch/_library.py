"""Registering the operators with PyTorch, as `torch.ops.tilewright`. Those names are private."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

from tilewright._adapter import dtype_name, is_autocast, is_tensor, to_torch

Function = TypeVar("Function", bound=Callable[..., Any])

DISPATCHED: dict[str, Callable[..., Any]] = {}

_LIBRARY: Any = torch.library.Library("tilewright", "FRAGMENT")  # type: ignore[no-untyped-call]

# PyTorch would unregister the operators in an exit handler, under any daemon thread that is in one.
for _reference in weakref.getweakrefs(_LIBRARY):
    if isinstance(_reference.__callback__, weakref.finalize):
        _reference.__callback__.atexit = False


def dispatched(function: Function) -> Function:
    """Marks the twin of a public function, with its name and signature, for torch.ops to serve."""
    DISPATCHED[function.__name__] = function
    return function


def _tensors_in(value: Any) -> list[torch.Tensor]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    save: Callable[..., None] | None = None,
) -> Any:
    """An operator that returns new, dense tensors. `run` checks its arguments and `fake` need not.

    Without `backward`, differentiating it is an error: PyTorch would only warn, and give zero.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.tilewright, name).default

    def checked_fake(*values: Any) -> Any:
        """One meta argument brings a call here, where nothing would fill a real result."""
        results = fake(*values)
        real = [t.device for t in _tensors_in(results) if not t.is_meta]
        for argument, value in zip(operator._schema.arguments, values, strict=False):
            if real and any(t.is_meta for t in _tensors_in(value)):
                raise ValueError(f"{name}: {argument.name} must be on {real[0]}, got meta")
        return results

    torch.library.register_fake(f"tilewright::{name}", checked_fake, lib=_LIBRARY)

    def refuse(*_: Any) -> None:
        raise NotImplementedError(
            f"tilewright's {name} has no derivative, so a second derivative cannot pass through it"
        )

    torch.library.register_autograd(
        f"tilewright::{name}", backward or refuse, setup_context=save, lib=_LIBRARY
    )
    return operator


@cache
def _argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def gradients_by_name(operator: Any, **gradients: Any) -> tuple[torch.Tensor | None, ...]:
    """What a backward pass returns: these gradients, and None for each other argument."""
    return tuple(map(gradients.get, _argument_names(operator)))


def refuse_func_grad(op: str, value: torch.Tensor) -> None:
    """PyTorch's own error asks for a `setup_context`, in a class that it has generated itself."""
    if torch.compiler.is_compiling() or not torch._C._are_functorch_transforms_active():
        return
    is_tracked = torch._C._functorch.is_gradtrackingtensor(value)
    if is_tracked and value.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            f"{op}: tilewright's operators do not run inside torch.func.grad, vjp or jacrev; "
            "use torch.autograd.grad, backward() or torch.autograd.functional.jacobian"
        )


def tensor(op: str, argument: str, value: Any) -> Any:
    """An argument as the dispatcher needs it."""
    if isinstance(value, torch.Tensor):
        refuse_func_grad(op, value)
        return value
    if not is_tensor(value):
        kind = "None" if value is None else type(value).__name__
        raise TypeError(f"{op}: {argument} must be a NumPy array or a PyTorch tensor, got {kind}")
    return to_torch(value, "cpu")


def promoted(*operands: Any, at_least: torch.dtype | None = None) -> tuple[Any, ...]:
    """Under autocast, which makes dtypes differ, floats that must share one take the widest."""
    if not is_autocast(operands[0]) or not all(t.is_floating_point() for t in operands):
        return operands
    dtype = operands[0].dtype if at_least is None else at_least
    for operand in operands:
        dtype = torch.promote_types(dtype, operand.dtype)
    return tuple(operand.to(dtype) for operand in operands)


def spared(operand: Any, out: Any) -> Any:
    """For an operand that `out` may overwrite, and that the backward pass reads."""
    return operand.clone() if out is not None and torch.is_grad_enabled() else operand


def into(op: str, out: Any, result: Any) -> Any:
    """Gives `out`, if there is one, the values of `result` and its place in the autograd graph."""
    if out is None:
        return result
    if not isinstance(out, torch.Tensor):
        kind = type(out).__name__
        raise TypeError(
            f"{op}: out must be a PyTorch tensor to be traced or differentiated, got {kind}"
        )
    if out.dtype != result.dtype:
        wanted, given = dtype_name(result.dtype), dtype_name(out.dtype)
        raise TypeError(f"{op}: out must have dtype {wanted}, got {given}")
    if out.shape != result.shape:
        raise ValueError(f"{op}: out must have shape {list(result.shape)}, got {list(out.shape)}")
    if out.device != result.device:
        raise ValueError(f"{op}: out must be on {result.device}, got {out.device}")
    return out.copy_(result)
