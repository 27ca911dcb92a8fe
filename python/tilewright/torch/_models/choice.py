"""Applies the rule for what is packed to a model's modules, with what only modules can tell."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from tilewright._checkpoint.rule import has_blocks, reason_bypassed, reason_to_keep
from tilewright._formats import Format
from tilewright.torch._models.dense import loaded_class, overflows_float16, packable_weights
from tilewright.torch._models.peft_wrappers import trained_whole

# These multiply with their children's weights themselves.
_READ_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def is_transformers_model(kind: type) -> bool:
    base = loaded_class("transformers.modeling_utils", "PreTrainedModel")
    return base is not None and issubclass(kind, base)


def is_dispatched(module: nn.Module) -> bool:
    """Whether accelerate has wrapped its `forward`, to move its inputs or to fetch its weights."""
    return "_hf_hook" in vars(module)


def bypassed(model: nn.Module) -> dict[nn.Module, str]:
    """The layers whose weights the model uses without calling them, each with the reason."""
    found: dict[nn.Module, str] = {}
    for name, module in model.named_modules():
        if isinstance(module, _READ_WEIGHTS):
            found |= dict.fromkeys(module.modules(), "its parent reads its weight")
        elif reason := reason_bypassed(name):
            found[module] = reason
    return found


def has_own_behaviour(module: nn.Module) -> bool:
    """A packed embedding takes over the hooks on its result, which gradient checkpointing sets."""
    has_own_forward = "forward" in vars(module) and not is_dispatched(module)
    loses_hooks = module._forward_hooks and not isinstance(module, nn.Embedding)
    return bool(loses_hooks or module._forward_pre_hooks or has_own_forward)


def _added_by_task(model: Any) -> set[nn.Module]:
    """The head of a transformers model is whatever a task adds to the base model."""
    return set(model.modules()) - set(model.base_model.modules()) | {model.get_output_embeddings()}


def reasons_to_keep(model: nn.Module, format: Format = "e2m1") -> dict[str, str | None]:
    """For each linear layer and each set of experts: why it stays, or None to pack it."""
    if not is_transformers_model(type(model)):
        return _reasons(model, format, blocks_only=False, head=set()) | _reasons_inside(
            model, format
        )
    linears = (name for name, module in model.named_modules() if hasattr(module, "weight"))
    return _reasons(model, format, blocks_only=has_blocks(linears), head=_added_by_task(model))


def whole_model(part: nn.Module, owners: list[nn.Module]) -> nn.Module:
    """The transformers model that holds this part, or else the part itself."""
    return next((m for m in owners if m is not part and part in m.modules()), part)


def reasons_for_part(
    part: nn.Module, owners: list[nn.Module], format: Format
) -> dict[str, str | None]:
    """The same for what may be a part of a model, which alone knows its ties and its full names.

    Whoever passes a head or a projector by itself wants it packed.
    """
    owner = whole_model(part, owners)
    if owner is part:
        return reasons_to_keep(part, format)
    found = _reasons(owner, format, blocks_only=False, head=set())
    in_owner = {owner.get_submodule(name): reason for name, reason in found.items()}
    alone = reasons_to_keep(part, format) if is_transformers_model(type(part)) else {}
    modules = part.named_modules()
    return {name: in_owner[m] or alone.get(name) for name, m in modules if m in in_owner}


def _reasons_inside(wrapper: nn.Module, format: Format) -> dict[str, str | None]:
    """A transformers model is judged by itself, also inside another module, such as PEFT's."""
    found: dict[str, str | None] = {}
    for name, child in wrapper.named_children():
        judge = reasons_to_keep if is_transformers_model(type(child)) else _reasons_inside
        inside = judge(child, format)
        found |= {f"{name}.{inner}": reason for inner, reason in inside.items() if reason}
    return found


def _reasons(
    model: nn.Module, format: Format, blocks_only: bool, head: set[nn.Module]
) -> dict[str, str | None]:
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    is_half = any(weight.dtype == torch.float16 for weight in model.parameters())
    never_called = bypassed(model)
    trained = trained_whole(model)

    def reason(name: str, module: nn.Module, widths: list[int]) -> str | None:
        if found := reason_to_keep(name, widths, blocks_only=blocks_only, format=format):
            return found
        if module in head:
            return "output head"
        if any(uses[id(weight)] > 1 for weight in module.parameters(recurse=False)):
            return "tied"
        if module in trained:
            return "adapter"
        if has_own_behaviour(module):
            return "it has hooks"
        if is_half and overflows_float16(model, name):
            return "it overflows float16"
        return never_called.get(module)

    return {
        name: reason(name, module, [weight.shape[-1] for weight in weights.values()])
        for name, module in model.named_modules()
        if not isinstance(module, nn.Embedding) and (weights := packable_weights(module))
    }
