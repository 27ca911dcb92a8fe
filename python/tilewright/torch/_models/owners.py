"""Finds the transformers models that a module belongs to, or holds.

`quantize_` may be given only a part of a model, whose `save_pretrained` must describe the new
layers all the same. A module does not know its parent, so we ask the garbage collector.
"""

import gc

from torch import nn

from tilewright.torch._models.choice import is_transformers_model


def owners_of(module: nn.Module) -> list[nn.Module]:
    """The outermost transformers models that share a layer with it."""
    layers = {layer for layer in module.modules() if layer._parameters}
    objects = [*gc.get_objects(), *module.modules()]  # The collector omits frozen objects.
    kinds = set(filter(is_transformers_model, set(map(type, objects))))
    models = {
        model: None for model in objects if type(model) in kinds and "_modules" in vars(model)
    }
    holders = [model for model in models if not layers.isdisjoint(model.modules())]
    inner = {part for model in holders for part in model.modules() if part is not model}
    return [model for model in holders if model not in inner]
