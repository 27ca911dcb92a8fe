"""The choice between calling the extension directly and going through PyTorch's dispatcher.

The dispatcher costs several times as much as a small call, so it serves only what needs it:
gradients, tracing, tensor subclasses, and dtypes that autocast has made differ. A call reaches it
through the *twin* of the extension's function: a function in `tilewright.torch` with the same name
and the same arguments.
"""

import sys
from collections.abc import Callable
from typing import TypeVar, cast

from tilewright import _core
from tilewright._adapter import NeedsDispatcher, is_autocast

Function = TypeVar("Function", bound=Callable[..., object])


def _twin(name: str) -> Callable[..., object]:
    # Importing from the package waits for any other thread that is still filling the table.
    from tilewright.torch import _library

    return _library.DISPATCHED[name]


def _may_be_lowered_by_autocast(value: object) -> bool:
    if type(value) is tuple:
        return any(map(_may_be_lowered_by_autocast, value))
    return is_autocast(value) and value.is_floating_point() and value.itemsize == 2


def _twin_may_succeed(error: Exception, arguments: tuple[object, ...]) -> bool:
    """Whether the twin may serve a call that the extension has refused with `error`."""
    if isinstance(error, TypeError):
        return _may_be_lowered_by_autocast(arguments)
    return isinstance(error, NeedsDispatcher)


def _with_autograd(direct: Callable[..., object], arguments: tuple[object, ...]) -> object:
    """Calls the twin. If that fails, the extension is asked why, since it explains better."""
    try:
        return _core.finish_before_exit(_twin(direct.__name__), arguments)
    except (RuntimeError, TypeError, ValueError, IndexError):
        try:
            return direct(*arguments)  # It writes nothing while an input needs a gradient.
        except Exception as explanation:
            if not _twin_may_succeed(explanation, arguments):
                raise explanation from None
        raise


def routed(direct: Function, *, differentiable: bool = True) -> Function:
    """A function of the extension that falls back on its twin where PyTorch has to see the call.

    Args:
        direct: The function of `_core`.
        differentiable: False spares a function without gradients the search of its arguments for
            a tensor that needs one.
    """
    name, goes_to_autograd = direct.__name__, _core.goes_to_autograd

    def call(*arguments: object) -> object:
        torch = sys.modules.get("torch")
        if torch is not None:
            if torch.compiler.is_dynamo_compiling():
                return _twin(name)(*arguments)
            if differentiable and goes_to_autograd(arguments):
                return _with_autograd(direct, arguments)
        try:
            return direct(*arguments)
        except Exception as error:
            if not _twin_may_succeed(error, arguments):
                raise
        return _core.finish_before_exit(_twin(name), arguments)

    # torch.compile allows a code object only a few graphs, so each function gets its own.
    call.__code__ = call.__code__.replace(co_name=name)
    return cast(Function, call)
