"""Two hooks around PyG's `propagate` that gather and reduce in one pass, without any messages.

A hook can change the arguments and the result of `propagate`, but cannot skip it. So the first
hook computes the result, and hands PyG a graph without nodes or edges that carries the result
along. The second hook returns it. No state lies on the layer, so threads may share one.
"""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from tilewright.torch._accelerate.pyg.aggregations import PLAIN_REDUCTIONS
from tilewright.torch._accelerate.pyg.memory import remembered
from tilewright.torch._accelerate.pyg.messages import Message, Weighting, message_of
from tilewright.torch._accelerate.pyg.operands import are_floats, is_eager, is_large, plain_edges
from tilewright.torch._accelerate.pyg.private import hooks_within_propagate
from tilewright.torch._accelerate.pyg.reductions import graph_of, reduce_nodes

_HANDLES, _RESULT = "_tilewright_hooks", "_tilewright_result"

# The arguments of `propagate`: the edges, `size`, and the rest by name.
Inputs = tuple[Any, Any, dict[str, Any]]


def attach(layer: MessagePassing) -> None:
    # An unpickled handle reserves its number, which a later hook would otherwise take over.
    vars(layer)[_HANDLES] = (
        layer.register_propagate_forward_pre_hook(_compute),
        layer.register_propagate_forward_hook(_deliver),
    )


def is_attached(layer: MessagePassing) -> bool:
    return _HANDLES in vars(layer)


def inherits(layer: MessagePassing, method: str) -> bool:
    """Whether the layer's method is still that of `MessagePassing`."""
    return getattr(getattr(layer, method), "__func__", None) is getattr(MessagePassing, method)


def fusible_reduction(layer: MessagePassing) -> str | None:
    """The layer's reduction, if nothing but that reduction would see the messages."""
    reduce = PLAIN_REDUCTIONS.get(type(layer.aggr_module))
    if reduce is None or layer.explain or "forward" in vars(layer.aggr_module):
        return None
    is_watched = hooks_within_propagate(layer) != [_compute, _deliver]
    is_standard = inherits(layer, "aggregate") and inherits(layer, "update")
    return reduce if is_standard and not is_watched else None


def _fits(weight: object, weighting: Weighting, x: Tensor, axis: int, edges: Tensor) -> bool:
    """Whether the message's product would give each edge its own weight, and broadcast no more."""
    if weight is None:
        return weighting in (Weighting.NONE, Weighting.OPTIONAL)
    if not are_floats(weight) or weight.device != x.device:
        return False
    if weighting is Weighting.BY_HEAD:
        return axis == 0 and x.ndim in (2, 3) and weight.shape == (edges.shape[1], *x.shape[1:-1])
    return axis == x.ndim - 2 and weight.shape in ((edges.shape[1],), (edges.shape[1], 1))


def _node_counts(layer: MessagePassing, features: Any, size: Any) -> tuple[int, int] | None:
    """The numbers of sources and targets, or None if PyG should judge the arguments."""
    is_pair = not isinstance(features, Tensor)
    sources, targets = features if is_pair else (features, None)
    given = [None, None] if size is None else list(size)
    if not isinstance(targets, Tensor | None) or len(given) != 2:
        return None
    if layer.flow == "target_to_source":
        # PyG's two versions of `propagate` disagree on which of a pair holds the sources then.
        if is_pair and targets is not sources:
            return None
        given.reverse()
    for side, nodes in enumerate((sources, targets)):
        if nodes is not None:
            if given[side] not in (None, nodes.shape[layer.node_dim]):
                return None
            given[side] = nodes.shape[layer.node_dim]
    num_sources, num_targets = given[0], given[0] if given[1] is None else given[1]
    return (int(num_sources), int(num_targets)) if num_sources and num_targets else None


def _backward_reads_features(reduce: str, weight: Tensor | None) -> bool:
    learns_weight = weight is not None and weight.requires_grad
    return torch.is_grad_enabled() and (learns_weight or reduce in ("min", "max"))


def _fused(layer: MessagePassing, message: Message, inputs: Inputs) -> Tensor | None:
    """The result of `propagate`, or None if this call is one for PyG."""
    given_edges, size, arguments = inputs
    features = arguments.get(message.features)
    x = features[0] if isinstance(features, (tuple, list)) and len(features) == 2 else features
    if not (isinstance(x, Tensor) and isinstance(given_edges, Tensor)):
        return None
    # The size is judged first, because a small call would feel the time of the other tests.
    if not is_large(x, layer.node_dim, given_edges.numel() // 2) or not are_floats(x):
        return None
    axis, edges = layer.node_dim % x.ndim, plain_edges(given_edges, x)
    if edges is None or (reduce := fusible_reduction(layer)) is None:
        return None

    if isinstance(given_edges, EdgeIndex):
        # Sorted edges may take PyG's sparse product, which has its own rules for ties and flow.
        is_usual = reduce in ("sum", "mean") and layer.flow == "source_to_target"
        if given_edges.is_sorted and not is_usual:
            return None
        size = given_edges.sparse_size()
    counts = _node_counts(layer, features, size)
    # A weight that is missing is not None, since `message` may have any default for it.
    weight = arguments.get(message.weight, NotImplemented) if message.weight else None
    if counts is None or not _fits(weight, message.weighting, x, axis, edges):
        return None

    if weight is not None and message.weighting is not Weighting.BY_HEAD:
        weight = weight.flatten()
    if message.weighting is not Weighting.BY_HEAD and _backward_reads_features(reduce, weight):
        # PyG saves its gathered copy of x, so a model may go on with `x += layer(x, edges)`.
        # Attention is spared this memory, because it reads features that it has made itself.
        x = x.clone()
    graph = remembered(layer, graph_of, edges, layer.flow, *counts)
    return reduce_nodes(x, axis, graph, reduce, weight)


def _compute(layer: MessagePassing, inputs: Inputs) -> Inputs | None:
    message = message_of(layer) if is_eager() else None
    if message is None or (result := _fused(layer, message, inputs)) is None:
        return None
    edges, _, arguments = inputs
    no_edges = result.new_empty(2, 0, dtype=edges.dtype)
    setattr(no_edges, _RESULT, result)
    emptied = {message.features: result.detach().narrow(layer.node_dim, 0, 0)}
    if message.weight and arguments[message.weight] is not None:
        emptied[message.weight] = arguments[message.weight].detach()[:0]
    return no_edges, None, arguments | emptied


def _deliver(layer: MessagePassing, inputs: Inputs, output: object) -> Tensor | None:
    return getattr(inputs[0], _RESULT, None)
