"""Makes `save_pretrained` write a folder that `from_pretrained` reads back."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from tilewright._checkpoint.conversion import quantization_config
from tilewright.torch._models.dense import linear_weight
from tilewright.torch._models.experts import MXExperts
from tilewright.torch._models.packed import MODEL_FORMAT, PackedLayer
from tilewright.torch._models.staged_save import save_staged


def _refuse_a_share(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "save_pretrained: this rank holds only its share of the model; "
        "load the model without a group to save it, or save each rank's state_dict()"
    )


def _save_packed(model: Any, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """It checks the layers now, since others may have been put in after the config was made."""
    for name, layer in model.named_modules():
        if isinstance(layer, PackedLayer) and layer._format != MODEL_FORMAT.name:
            raise ValueError(
                f"save_pretrained: {name!r} has {layer._format} weights, and a model's checkpoint "
                "holds only MXFP4; save the model's state_dict()"
            )
    return save_staged(model, save, *args, **kwargs)


def _quantization_config(model: Any, layers: list[PackedLayer]) -> dict[str, Any]:
    """Names another library's layout where the keys are exactly that, so that it can load them."""
    experts = [layer for layer in layers if isinstance(layer, MXExperts)]
    modules = dict(model.named_modules())
    if not experts:
        dense = [name for name, module in modules.items() if linear_weight(module) is not None]
        return quantization_config(ignore=dense)
    if model.config.model_type == "gpt_oss" and experts == layers:
        dense = [name for name, module in modules.items() if hasattr(module, "gate_up_proj")]
        return {"quant_method": "mxfp4", "modules_to_not_convert": dense}
    return {"quant_method": "tilewright"}


def prepare_saving(model: Any) -> None:
    """Does nothing to a model that is not transformers', or that has no packed layer."""
    layers = [module for module in model.modules() if isinstance(module, PackedLayer)]
    if not layers or not hasattr(model, "save_pretrained"):
        return
    model.config.quantization_config = _quantization_config(model, layers)
    model._weight_conversions = []  # they would take packed bytes for floats, and cut them up
    if any(layer._share.group is not None for layer in layers):
        model.save_pretrained = _refuse_a_share
    elif getattr(model.save_pretrained, "func", None) is not _save_packed:
        model.save_pretrained = partial(_save_packed, model, model.save_pretrained)
