"""Refuses the wrappers with which PEFT would train a packed weight itself.

They copy a module and unfreeze its parameters, among which a placeholder stays frozen: training
would run and leave the weight as it was. They ask the module nothing by which it could refuse, so
we watch them take it, through PyTorch's hook for that.
"""

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from tilewright.torch._models.placeholder import Placeholder

_TRAIN_WHOLE_MODULES = {
    ("ModulesToSaveWrapper", "original_module"): "modules_to_save",
    ("LNTuningLayer", "base_layer"): "LN tuning",
    ("TrainableTokensLayer", "base_layer"): "trainable_token_indices",
}
"""By the wrapper's class and the attribute in which it keeps the module."""


def _check_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name not in ("original_module", "base_layer") or child is None:
        return
    if not any(isinstance(parameter, Placeholder) for parameter in child.parameters()):
        return
    wrapper = type(parent).__name__
    if method := _TRAIN_WHOLE_MODULES.get((wrapper, name)):
        raise NotImplementedError(
            f"{method} would train the weights of a {type(child).__name__}, and packed weights "
            "are frozen; give it a LoRA adapter instead, or leave it unquantised"
        )
    target = str(parent.parameter_name) if wrapper == "ParamWrapper" else ""
    if target == "weight":
        raise NotImplementedError(
            "target_parameters cannot adapt a packed linear layer; name it in target_modules"
        )
    if target.endswith("_bias"):
        raise NotImplementedError("target_parameters cannot adapt the biases of packed experts")


def _is_trained_whole(module: nn.Module) -> bool:
    """Whether it is such a wrapper, so that packing what it holds would freeze that."""
    wrapper = type(module).__name__
    adapts_a_linear = wrapper == "ParamWrapper" and module.parameter_name == "weight"
    return adapts_a_linear or any(wrapper == known for known, _ in _TRAIN_WHOLE_MODULES)


def trained_whole(model: nn.Module) -> set[nn.Module]:
    """The modules inside such wrappers."""
    return {part for m in filter(_is_trained_whole, model.modules()) for part in m.modules()}


def watch_wrappers() -> None:
    register_module_module_registration_hook(_check_wrapper)
