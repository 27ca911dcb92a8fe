"""Refuses the wrappers with which PEFT would train a packed weight itself.

They copy a module and unfreeze its parameters, among which a stand-in stays frozen: training would
run and leave the weight as it was. They ask the module nothing by which it could refuse, so we
watch them take it, through PyTorch's hook for that.
"""

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from tilewright.torch._models.stand_in import StandIn

_TRAIN_WHOLE_MODULES = {
    ("ModulesToSaveWrapper", "original_module"): "modules_to_save",
    ("LNTuningLayer", "base_layer"): "LN tuning",
}
"""By the wrapper's class and the attribute in which it keeps the module."""


def _check_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name not in ("original_module", "base_layer") or child is None:
        return
    wrapper = type(parent).__name__
    if method := _TRAIN_WHOLE_MODULES.get((wrapper, name)):
        if any(isinstance(parameter, StandIn) for parameter in child.parameters()):
            raise NotImplementedError(
                f"{method} would train the weights of a {type(child).__name__}, and packed weights "
                "are frozen; give it a LoRA adapter instead, or leave it unquantised"
            )
    elif wrapper == "ParamWrapper" and isinstance(child._parameters.get("weight"), StandIn):
        raise NotImplementedError(
            "target_parameters cannot adapt a packed linear layer; name it in target_modules"
        )


def watch_wrappers() -> None:
    register_module_module_registration_hook(_check_wrapper)
