"""Switching a model from transformers to the hyper-connection kernels."""

import sys
from types import MethodType

from torch import nn

_SOURCE = "transformers.models.deepseek_v4.modeling_deepseek_v4"


def refusal(reason: str) -> ValueError:
    return ValueError(f"accelerate: {reason}; the model is unchanged")


def _unknown(reason: str) -> ValueError:
    version = sys.modules["transformers"].__version__
    return refusal(f"this DeepSeek-V4, from transformers {version}, cannot be patched: {reason}")


def _innermost_forward(module: nn.Module) -> str:
    """The attribute that holds the module's own forward pass.

    A `device_map` replaces `forward` on the instance, and keeps the original as `_old_forward`.
    """
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _is_wrapped_by_others(module: nn.Module) -> bool:
    forward: object = getattr(module, _innermost_forward(module))
    return forward != MethodType(type(module).forward, module)


def switch(model: nn.Module) -> dict[str, bool]:
    """Switches the model's hyper-connections, and says of each by name whether it was still stock.

    Raises:
        ValueError: One computes something that tilewright does not know. Nothing has changed.
    """
    # The module is slow to import, and no model can use it unless someone has imported it.
    if _SOURCE not in sys.modules:
        return {}
    try:
        from tilewright.torch._accelerate.deepseek_v4 import REPLACEMENTS
        from tilewright.torch._accelerate.rehearsal import rehearse
    except AttributeError as error:
        raise _unknown(str(error)) from error

    found = [pair for pair in model.named_modules() if isinstance(pair[1], tuple(REPLACEMENTS))]
    done = tuple(REPLACEMENTS.values())
    chosen = {name: module for name, module in found if not isinstance(module, done)}
    for name, module in chosen.items():
        label = name or "the model"
        if type(module) not in REPLACEMENTS or _is_wrapped_by_others(module):
            raise refusal(f"{label} is subclassed or wrapped, so call accelerate before that")
        try:
            rehearse(module)
        except Exception as error:  # Another version's code can fail in any way.
            raise _unknown(f"{label}: {error}") from error

    for module in chosen.values():
        module.__class__ = REPLACEMENTS[type(module)]
        if (name := _innermost_forward(module)) in vars(module):
            vars(module)[name] = MethodType(type(module).forward, module)
    return {name: name in chosen for name, _ in found}
