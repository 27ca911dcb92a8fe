"""The private names that `accelerate` cannot do without in a PyTorch Geometric model.

Hooks are added through public calls, but no public call lists them.
"""

from collections.abc import Callable

import torch_geometric
from torch import nn
from torch_geometric.nn import MessagePassing

_LAYER_HOOKS = [
    f"_{step}_forward_{kind}"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate")
    for kind in ("pre_hooks", "hooks")
]
_MODULE_HOOKS = ["_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"]


def _hooks(module: nn.Module, lists: list[str]) -> list[Callable[..., object]]:
    try:
        return [hook for name in lists for hook in vars(module)[name].values()]
    except KeyError as name:
        raise RuntimeError(
            f"tilewright needs {name} of {type(module).__name__}, which it lacks in PyTorch "
            f"Geometric {torch_geometric.__version__}; upgrade tilewright, or use an earlier PyG"
        ) from None


def hooks_within_propagate(layer: MessagePassing) -> list[Callable[..., object]]:
    """Every hook that `propagate` may call. Those around the whole of it come first."""
    return _hooks(layer, _LAYER_HOOKS) + _hooks(layer.aggr_module, _MODULE_HOOKS)
