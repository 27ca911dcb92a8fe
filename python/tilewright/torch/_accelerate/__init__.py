"""`accelerate`, which switches a model from another library to tilewright's kernels."""

import sys

from torch import nn

from tilewright.torch._accelerate import hyper_connections


def _has_message_passing(model: nn.Module) -> bool:
    # PyG is slow to import, and no model can use it unless someone has imported it.
    layers = sys.modules.get("torch_geometric.nn")
    return layers is not None and any(isinstance(m, layers.MessagePassing) for m in model.modules())


def accelerate(model: nn.Module) -> list[str]:
    """Switches a model to tilewright, in place.

    It knows PyTorch Geometric's message-passing layers, and the hyper-connections of transformers'
    DeepSeek-V4. Parameters, hooks and the `state_dict` stay as they are.

    Returns:
        The names of the modules that it switched. A second call finds none left.

    Raises:
        ValueError: The model has no such modules, or its hyper-connections compute something that
            tilewright does not know. Nothing has changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, got {type(model).__name__}")
    found = hyper_connections.switch(model)  # It goes first, because only it can refuse.
    if _has_message_passing(model):
        from tilewright.torch._accelerate import pyg

        found |= pyg.switch(model)
    if not found:
        raise hyper_connections.refusal(
            f"{type(model).__name__} has no hyper-connections of transformers' DeepSeek-V4, and no "
            "layers of PyTorch Geometric that tilewright can speed up"
        )
    return [name for name, was_stock in found.items() if was_stock]
