"""Replaces the layers of a model in memory."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import distributed, nn

from tilewright._adapter import dtype_name
from tilewright._checkpoint.conversion import DEFAULT_ROUNDING
from tilewright._mx import Precision, Rounding, mx_dequantize, mx_quantize
from tilewright.torch._models.dense import (
    expert_biases,
    expert_settings,
    expert_weights,
    linear_weight,
    overflows_float16,
)
from tilewright.torch._models.experts import MXExperts
from tilewright.torch._models.linear import MXLinear
from tilewright.torch._models.packed import FLOATS, MODEL_FORMAT, checked_precision
from tilewright.torch._models.saving import prepare_saving

_HEADS = {"lm_head", "head", "classifier", "score", "embed_out"}
_ROUTERS = {"gate", "router", "shared_expert_gate"}
_TIME_STEPS = {"dt_proj"}  # Mamba multiplies with its weight, and never calls it
_ADAPTERS = {"lora_A", "lora_B"}  # packing would freeze them

# These multiply with their children's weights themselves.
_READ_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def _weights(module: nn.Module) -> list[Any]:
    """As [..., N, K]. There are none in a module that we cannot replace."""
    if (weight := linear_weight(module)) is not None:
        return [weight]
    return expert_weights(module) if expert_settings(module) else []


def _named(model: nn.Module, keep: Iterable[str]) -> set[nn.Module]:
    found: set[nn.Module] = set()
    for pattern in [keep] if isinstance(keep, str) else keep:
        named = [m for name, m in model.named_modules() if fnmatchcase(f".{name}", f"*.{pattern}")]
        if not named:
            raise ValueError(f"quantize_: keep must name modules of the model, got {pattern!r}")
        found.update(*(module.modules() for module in named))
    return found


def _head(model: Any) -> set[Any]:
    """In transformers, it is whatever a task adds to the base model."""
    body = getattr(model, "base_model", model)
    output = getattr(model, "get_output_embeddings", lambda: None)()
    return set(model.modules()) - set(body.modules()) | {output}


def _is_dispatched(module: nn.Module) -> bool:
    """Whether accelerate has wrapped its `forward`, to move its inputs or to fetch its weights."""
    return "_hf_hook" in vars(module)


def _chosen(model: nn.Module, keep: Iterable[str]) -> list[str]:
    kept = _named(model, keep) | _head(model)
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    is_half = any(weight.dtype == torch.float16 for weight in model.parameters())
    chosen = []
    for name, module in model.named_modules():
        parts = name.split(".")
        if isinstance(module, _READ_WEIGHTS):
            kept.update(module.modules())
        if module in kept or (_HEADS | _ROUTERS | _TIME_STEPS | _ADAPTERS).intersection(parts):
            continue
        if is_half and overflows_float16(model, name):
            continue
        is_tied = any(uses[id(weight)] > 1 for weight in module.parameters(recurse=False))
        has_own_forward = "forward" in vars(module) and not _is_dispatched(module)
        has_hooks = module._forward_hooks or module._forward_pre_hooks or has_own_forward
        weights = [] if is_tied or has_hooks else _weights(module)
        if weights and all(weight.shape[-1] % MODEL_FORMAT.block == 0 for weight in weights):
            chosen.append(name)
    return chosen


def _stays_finite(weight: torch.Tensor, rounding: Rounding) -> bool:
    """The extremes tell, since they carry any NaN, and only they can round up to Inf."""
    if weight.is_meta or not weight.numel():
        return True
    extremes = torch.stack([weight.amin(), weight.amax()]).float().cpu()
    packed = mx_quantize(extremes, MODEL_FORMAT.name, scale_rounding=rounding)
    return bool(mx_dequantize(packed).isfinite().all())


def _require_packable(model: nn.Module, name: str, rounding: Rounding) -> None:
    module = model.get_submodule(name)
    for weight in _weights(module):
        if _is_dispatched(module) or (weight.is_meta and any(map(_is_dispatched, model.modules()))):
            raise ValueError(
                f"quantize_: {name} is offloaded or dispatched by a device_map, which a packed "
                "layer cannot follow; load the model on one device, or use `tilewright quantize`, "
                "which needs little memory"
            )
        if weight.dtype not in FLOATS:
            raise TypeError(
                f"quantize_: {name} must have float32, float16 or bfloat16 weights, "
                f"got {dtype_name(weight.dtype)}"
            )
        if not _stays_finite(weight.detach(), rounding):
            raise ValueError(
                f"quantize_: {name} holds NaN, Inf or a value too large for MXFP4, which would "
                "spoil its whole block"
            )


def quantize_(
    model: nn.Module,
    *,
    keep: Iterable[str] = (),
    scale_rounding: Rounding = DEFAULT_ROUNDING,
    precision: Precision = "exact",
    group: "distributed.ProcessGroup | None" = None,
) -> list[str]:
    """Replaces a model's linear layers with MXLinear and its experts with MXExperts, in place.

    Embeddings, norms, routers, tied weights, the head, LoRA adapters and Mamba's `dt_proj` stay as
    they are. So does a layer that has forward hooks or a `forward` of its own, whose K is no
    multiple of 32, or that transformers keeps in float32 in a float16 model.

    Args:
        model: Any module, on any device.
        keep: More modules to leave, with all that they hold. Each is a glob for the last parts
            of a name, such as "self_attn" or "layers.0.*_proj".
        scale_rounding: As for `mx_quantize`, but the default is "even", which loses less.
        precision: As for `mx_matmul`.
        group: Ranks that each have this same model, and keep a share of each new layer.

    Returns:
        The names of the modules that were replaced.

    Raises:
        ValueError: A weight to pack holds NaN or Inf, or a `device_map` offloads the model or
            spreads it over devices. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_: model must be an nn.Module, got {type(model).__name__}")
    checked_precision("quantize_", precision)
    names = _chosen(model, keep)
    if "" in names:
        raise ValueError("quantize_: a lone layer cannot be replaced in place; see MXLinear")
    for name in names:  # before anything changes
        _require_packable(model, name, scale_rounding)
    for name in names:
        dense: Any = model.get_submodule(name)
        weights: Any = [
            mx_quantize(weight.detach(), MODEL_FORMAT.name, scale_rounding=scale_rounding)
            for weight in _weights(dense)
        ]
        if settings := expert_settings(dense):
            layer: Any = MXExperts(*weights, *expert_biases(dense), **settings, group=group)
        else:
            layer = MXLinear(weights[0], dense.bias, group=group)
        layer.precision = precision
        layer.stand_in_for(dense)
        model.set_submodule(name, layer)
    prepare_saving(model)
    return names
