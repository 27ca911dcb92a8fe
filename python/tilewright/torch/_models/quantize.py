"""Replaces the layers of a model in memory."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch import distributed, nn

from tilewright._adapter import dtype_name
from tilewright._checkpoint.conversion import DEFAULT_ROUNDING
from tilewright._mx import Precision, Rounding, mx_dequantize, mx_quantize
from tilewright.torch._models.choice import is_dispatched, reasons_for_part
from tilewright.torch._models.dense import expert_gate, packable_weights
from tilewright.torch._models.owners import owners_of
from tilewright.torch._models.packed import (
    FLOATS,
    MODEL_FORMAT,
    checked_precision,
    holds_packed_layers,
)
from tilewright.torch._models.ranks import Share
from tilewright.torch._models.replacement import Slots, replacement
from tilewright.torch._models.state_migration import expand_packed_weight


def _named(model: nn.Module, keep: Iterable[str]) -> set[nn.Module]:
    found: set[nn.Module] = set()
    for pattern in [keep] if isinstance(keep, str) else keep:
        named = [m for name, m in model.named_modules() if fnmatchcase(f".{name}", f"*.{pattern}")]
        if not named:
            raise ValueError(f"quantize_: keep must name modules of the model, got {pattern!r}")
        found.update(*(module.modules() for module in named))
    return found


def _require_no_other_quantizer(model: nn.Module) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and quantizer.quantization_config.quant_method != "tilewright":
        raise ValueError(
            f"quantize_: the model is quantised already, by {type(quantizer).__name__}; load it "
            "with tilewright.torch.from_pretrained, or load the original"
        )


def _stays_finite(weight: torch.Tensor, rounding: Rounding) -> bool:
    """The extremes tell, since they carry any NaN, and only they can round up to Inf."""
    if weight.is_meta or not weight.numel():
        return True
    extremes = torch.stack([weight.amin(), weight.amax()]).float().cpu()
    packed = mx_quantize(extremes, MODEL_FORMAT.name, scale_rounding=rounding)
    return bool(mx_dequantize(packed).isfinite().all())


def _require_packable(model: nn.Module, name: str, rounding: Rounding) -> None:
    module = model.get_submodule(name)
    for weight in packable_weights(module).values():
        if is_dispatched(module) or (weight.is_meta and any(map(is_dispatched, model.modules()))):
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
    multiple of 32, or that transformers keeps in float32 in a float16 model. In a transformers
    model, so does all that lies outside its numbered layers.

    Args:
        model: Any module, on any device. It may be a part of a larger model.
        keep: More modules to leave, with all that they hold. Each is a glob for the last parts
            of a name, such as "self_attn" or "layers.0.*_proj".
        scale_rounding: As for `mx_quantize`, but the default is "even", which loses less.
        precision: As for `mx_matmul`.
        group: Ranks that each have this same model, and keep a share of each new layer.

    Returns:
        The names of the modules that were replaced.

    Raises:
        ValueError: A weight to pack holds NaN or Inf, another library has quantised the model,
            or a `device_map` offloads it or spreads it over devices. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_: model must be an nn.Module, got {type(model).__name__}")
    checked_precision("quantize_", precision)
    kept, owners = _named(model, keep), owners_of(model)
    for owner in owners:
        _require_no_other_quantizer(owner)
    reasons = reasons_for_part(model, owners)
    chosen = [name for name, reason in reasons.items() if reason is None]
    names = [name for name in chosen if model.get_submodule(name) not in kept]
    if "" in names:
        raise ValueError("quantize_: a lone layer cannot be replaced in place; see MXLinear")
    for name in names:  # Nothing has changed yet.
        _require_packable(model, name, scale_rounding)
    slots = Slots(model)
    for name in names:
        dense = model.get_submodule(name)
        weights = packable_weights(dense).values()
        share = Share(len(next(iter(weights))), group)
        own = [
            mx_quantize(share.of(weight.detach()), MODEL_FORMAT.name, scale_rounding=scale_rounding)
            for weight in weights
        ]
        slots.replace(dense, replacement(dense, expert_gate(dense), own, share, precision))
    for name in (name for name, reason in reasons.items() if reason):
        dense = model.get_submodule(name)
        if not dense._load_state_dict_pre_hooks:
            dense.register_load_state_dict_pre_hook(expand_packed_weight)  # type: ignore[no-untyped-call]
    for owner in filter(holds_packed_layers, owners):
        from tilewright.torch._models.quantizer import adopt  # It imports transformers.

        adopt(owner)
    return names
