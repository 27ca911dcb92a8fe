"""Switching a model from transformers to the hyper-connection kernels."""

import sys
from types import MethodType

from torch import nn

_SOURCE = "transformers.models.deepseek_v4.modeling_deepseek_v4"


def _refusal(reason: str) -> ValueError:
    return ValueError(f"accelerate: {reason}; the model is unchanged")


def _unknown(reason: str) -> ValueError:
    version = sys.modules["transformers"].__version__
    return _refusal(f"this DeepSeek-V4, from transformers {version}, cannot be patched: {reason}")


def _innermost_forward(module: nn.Module) -> str:
    """The attribute that holds the module's own forward pass.

    A `device_map` replaces `forward` on the instance, and keeps the original as `_old_forward`.
    """
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _is_wrapped_by_others(module: nn.Module) -> bool:
    forward: object = getattr(module, _innermost_forward(module))
    return forward != MethodType(type(module).forward, module)


def accelerate(model: nn.Module) -> list[str]:
    """Switches the hyper-connections of transformers' DeepSeek-V4 to tilewright, in place.

    Parameters, hooks and the `state_dict` stay as they are.

    Returns:
        The names of the modules that it replaced. A second call finds none left.

    Raises:
        ValueError: The model has no such modules, or they compute something that tilewright does
            not know. Nothing has changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, got {type(model).__name__}")
    nothing = f"{type(model).__name__} has no hyper-connections of transformers' DeepSeek-V4"
    # The module is slow to import, and no model can use it unless someone has imported it.
    if _SOURCE not in sys.modules:
        raise _refusal(nothing)
    try:
        from tilewright.torch._accelerate.deepseek_v4 import REPLACEMENTS
        from tilewright.torch._accelerate.rehearsal import rehearse
    except AttributeError as error:
        raise _unknown(str(error)) from error

    found = [pair for pair in model.named_modules() if isinstance(pair[1], tuple(REPLACEMENTS))]
    if not found:
        raise _refusal(nothing)
    done = tuple(REPLACEMENTS.values())
    chosen = {name: module for name, module in found if not isinstance(module, done)}
    for name, module in chosen.items():
        label = name or "the model"
        if type(module) not in REPLACEMENTS or _is_wrapped_by_others(module):
            raise _refusal(f"{label} is subclassed or wrapped, so call accelerate before that")
        try:
            rehearse(module)
        except Exception as error:  # Another version's code can fail in any way.
            raise _unknown(f"{label}: {error}") from error

    for module in chosen.values():
        module.__class__ = REPLACEMENTS[type(module)]
        if (name := _innermost_forward(module)) in vars(module):
            vars(module)[name] = MethodType(type(module).forward, module)
    return list(chosen)
