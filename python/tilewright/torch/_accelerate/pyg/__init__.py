"""Switching PyTorch Geometric's layers to tilewright.

A layer gets whichever of these apply to it. Each one looks at every call, and leaves to PyG's own
code the calls that it cannot serve with the same result.

- `fusion`: hooks that gather and reduce in one pass, if a message is a neighbour times a weight.
- `aggregations`: the scatter kernels, for messages that have to exist.
- `layers`: the normalisation of GCN and the softmax of GAT, which lie outside `propagate`.
"""

from torch import nn
from torch_geometric.nn import MessagePassing

from tilewright.torch._accelerate.pyg import aggregations, fusion, layers


def _can_gain(module: nn.Module) -> bool:
    return (
        isinstance(module, MessagePassing)
        and fusion.inherits(module, "aggregate")
        and module.aggr_module is not None
        and any(map(aggregations.is_known, module.aggr_module.modules()))
    )


def switch(model: nn.Module) -> dict[str, bool]:
    """Switches the layers that can gain, and says of each by name whether it was still stock."""
    found = {name: module for name, module in model.named_modules() if _can_gain(module)}
    was_stock = {name: not fusion.is_attached(layer) for name, layer in found.items()}
    for name, layer in found.items():
        if was_stock[name]:
            fusion.attach(layer)
            aggregations.switch(layer.get_submodule("aggr_module"))
            layers.switch(layer)
    return was_stock
