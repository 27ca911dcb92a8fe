"""The private names of PyTorch that the operators cannot do without.

Importing this module imports PyTorch, and fails with a clear message if a name has gone.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., object])


def _missing(name: str) -> ImportError:
    return ImportError(
        f"tilewright needs {name}, which PyTorch {torch.__version__} does not have; "
        "upgrade tilewright, or use an earlier PyTorch"
    )


def _find(name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split(".")[1:], torch)
    except AttributeError:
        raise _missing(name) from None


_forward_ad = torch.autograd.forward_ad
_find("torch.autograd.forward_ad._current_level")
_find("torch.Tensor._base")
_count_dispatch_modes: Callable[[], int] = _find("torch._C._len_torch_dispatch_stack")
_dispatch_mode: Callable[[object], object] = _find("torch._C._get_dispatch_mode")
_TRACING_MODES = [_find(f"torch._C._TorchDispatchModeKey.{key}") for key in ("PROXY", "FAKE")]

# TorchScript is being removed, and once it has gone nothing is traced by it.
_is_jit_tracing: Callable[[], bool] = (
    _find("torch._C._is_tracing") if hasattr(torch.jit, "trace") else bool
)

is_inside_func_transform: Callable[[], bool] = _find("torch._C._are_functorch_transforms_active")
is_tracked_by_func_grad: Callable[[torch.Tensor], bool] = _find(
    "torch._C._functorch.is_gradtrackingtensor"
)


def is_recording() -> bool:
    """Whether PyTorch may be tracing or carrying tangents. Every call asks, so it must be quick."""
    return _forward_ad._current_level >= 0 or _is_jit_tracing() or _count_dispatch_modes() > 0


def _is_tracing_forward_mode() -> bool:
    return _forward_ad._current_level >= 0


# This is `torch.compiler.assume_constant_result`, without importing the compiler.
vars(_is_tracing_forward_mode)["_dynamo_marked_constant"] = True


def is_in_forward_mode() -> bool:
    """For compiled code, which needs both tests.

    The first becomes a guard, but PyTorch 2.11 reads its level only once in a graph. The second
    is run at each place in the graph, and so notices a `jvp` that begins later.
    """
    return _forward_ad._current_level >= 0 or _is_tracing_forward_mode()


def is_tracing() -> bool:
    """Whether PyTorch is building a graph, which would miss a direct call of the extension."""
    return _is_jit_tracing() or any(map(_dispatch_mode, _TRACING_MODES))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, which itself would spend seconds importing the compiler."""
    disable: Callable[[Function], Function] = _find("torch._compile._disable_dynamo")
    return disable(function)


def example_value(size: int | torch.SymInt) -> int | None:
    """A size in the call that is being traced, or None if it depends on a tensor's values.

    `int(size)` would tie the compiled graph to that one value.
    """
    return cast("int | None", size.node.hint) if isinstance(size, torch.SymInt) else size


def when_ready(tensor: torch.Tensor) -> torch.Tensor:
    """Waits for the collective, if any, that is still producing a DTensor's shard."""
    pending = _find("torch.distributed._functional_collectives.AsyncCollectiveTensor")
    ready: torch.Tensor = pending.wait(tensor) if isinstance(tensor, pending) else tensor
    return ready


def require_grad_scaler_hooks() -> None:
    """A subclass would not notice by itself that PyTorch had stopped calling what it overrides."""
    for method in ("_unscale_grads_", "_check_inf_per_device", "_check_scale_growth_tracker"):
        _find(f"torch.amp.GradScaler.{method}")
