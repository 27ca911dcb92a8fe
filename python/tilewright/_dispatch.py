"""The choice between calling the extension directly and going through PyTorch's dispatcher.

The dispatcher costs several times as much as a small call, so it serves only what needs it:
gradients, tracing, tensor subclasses, and dtypes that autocast has made differ.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tilewright import _core
from tilewright._adapter import NeedsDispatcher, is_autocast

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _may_be_lowered_by_autocast(value: Any) -> bool:
    return is_autocast(value) and value.is_floating_point() and value.itemsize == 2


def with_torch_operator(direct: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Falls back on the function of the same name that `tilewright.torch` has `dispatched`."""
    name = direct.__name__

    @functools.wraps(direct)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        torch = sys.modules.get("torch")
        is_compiling = torch is not None and torch.compiler.is_dynamo_compiling()
        if not is_compiling:
            try:
                return direct(*args, **kwargs)
            except NeedsDispatcher:
                pass
            except TypeError:
                if not any(map(_may_be_lowered_by_autocast, (*args, *kwargs.values()))):
                    raise
        # Through the package, which waits for any thread that is still filling the table.
        from tilewright.torch import _library

        twin: Callable[..., Result] = _library.DISPATCHED[name]
        if is_compiling:
            return twin(*args, **kwargs)
        return _core.finish_before_exit(functools.partial(twin, *args, **kwargs))

    # torch.compile allows each code object only a few graphs.
    function: Any = call
    function.__code__ = function.__code__.replace(co_name=name)
    return call
