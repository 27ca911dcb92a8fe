"""Replaces the layers of a model in memory: it chooses them, packs their weights, and installs."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeAlias

import torch
from torch import distributed, nn

from tilewright._adapter import dtype_name
from tilewright._checkpoint.layouts import title
from tilewright._checkpoint.rule import (
    EMBEDDING_FORMAT,
    ModelFormat,
    fused_group,
    model_format,
    require_calibration_options,
    rounding_for,
)
from tilewright._formats import FORMATS, Format
from tilewright._mx import MXTensor, Precision, Rounding, mx_dequantize, row_scales
from tilewright._rounding import largest_magnitude, round_weight
from tilewright.torch._models.calibration.in_memory import calibrated, model_to_run
from tilewright.torch._models.choice import is_dispatched, reasons_for_part, whole_model
from tilewright.torch._models.dense import expert_gate, weights_in
from tilewright.torch._models.embedding_choice import token_matrices
from tilewright.torch._models.foreign_settings import OUR_METHOD
from tilewright.torch._models.owners import owners_of
from tilewright.torch._models.packed import FLOATS, checked_precision, holds_packed_layers
from tilewright.torch._models.ranks import Share
from tilewright.torch._models.replacement import Slots, replacement, tied_replacement
from tilewright.torch._models.state_migration import expand_packed_weight

PackedWeights: TypeAlias = Iterable[tuple[str, list[MXTensor[torch.Tensor]]]]
"""Each layer's name and its whole weights, in the order of `weights_in`."""


class Target(NamedTuple):
    """What a layer's weights become."""

    format: Format
    rounding: Rounding


@dataclass
class Choice:
    """It holds names and no modules, so that each dense layer is freed when it is replaced."""

    targets: dict[str, Target] = field(default_factory=dict)
    """The layers to pack."""
    ties: dict[str, str] = field(default_factory=dict)
    """Further layers to replace, each with the one among `targets` whose weight it shares."""
    left: list[str] = field(default_factory=list)
    """The linear layers and experts that the rule leaves dense."""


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
    if quantizer is not None and quantizer.quantization_config.quant_method != OUR_METHOD:
        raise ValueError(
            f"quantize_: the model is quantised already, by {type(quantizer).__name__}; load it "
            "with tilewright.torch.from_pretrained, or load the original"
        )


def _choose_layers(
    model: nn.Module, owners: list[nn.Module], kept: set[nn.Module], target: Target
) -> Choice:
    choice = Choice()
    for name, reason in reasons_for_part(model, owners, target.format).items():
        if reason:
            choice.left.append(name)
        elif model.get_submodule(name) not in kept:
            choice.targets[name] = target
    return choice


def _choose_embeddings(
    choice: Choice, model: nn.Module, owners: list[nn.Module], kept: set[nn.Module]
) -> None:
    names = {module: name for name, module in model.named_modules()}
    for layers, reason in token_matrices(whole_model(model, owners)):
        own = [names[layer] for layer in layers if layer in names]
        if not own or not kept.isdisjoint(layers):
            continue
        if len(own) < len(layers):
            reason = "it is tied to a layer outside the module that was passed"
        if reason:
            warnings.warn(f"quantize_: {own[0]} stays dense, since {reason}", stacklevel=3)
            continue
        choice.targets[own[0]] = Target(EMBEDDING_FORMAT, rounding_for(EMBEDDING_FORMAT))
        choice.ties |= dict.fromkeys(own[1:], own[0])
        choice.left = [name for name in choice.left if name not in own]


def _largest(weight: torch.Tensor) -> float:
    return 0.0 if weight.is_meta else largest_magnitude(weight.detach())


def _stays_finite(weight: torch.Tensor, target: Target) -> bool:
    """The largest magnitude tells, since it carries any NaN, and only it can round up to Inf."""
    shape = 1, FORMATS[target.format].block
    block = torch.full(shape, _largest(weight), dtype=torch.float32, device="cpu")
    if not block.isfinite().all():
        return False
    return bool(mx_dequantize(round_weight(block, *target)).isfinite().all())


def _require_packable(model: nn.Module, name: str, target: Target) -> None:
    if not name:
        raise ValueError("quantize_: a lone layer cannot be replaced in place; see MXLinear")
    module = model.get_submodule(name)
    for weight in weights_in(module).values():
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
        if not _stays_finite(weight, target):
            raise ValueError(
                f"quantize_: {name} holds NaN, Inf or a value too large for "
                f"{title(target.format)}, which would spoil its whole block"
            )


def _shared_largest(model: nn.Module, targets: dict[str, Target]) -> dict[str, float]:
    """For each linear layer with a tensor scale, the largest magnitude in its fused group.

    Experts are left out. Each of their matrices is a group, since it has both gate and up.
    """
    groups: dict[str, dict[str, float]] = defaultdict(dict)
    for name, target in targets.items():
        weight = weights_in(model.get_submodule(name)).get("weight")
        if weight is not None and FORMATS[target.format].has_tensor_scale:
            groups[fused_group(name)][name] = _largest(weight)
    return {name: max(group.values()) for group in groups.values() for name in group}


def _rounded(model: nn.Module, targets: dict[str, Target]) -> PackedWeights:
    """It makes one layer's weights at a time, so the model never takes more memory than before."""
    largest = _shared_largest(model, targets)
    for name, target in targets.items():
        weights = weights_in(model.get_submodule(name)).values()
        yield name, [round_weight(w.detach(), *target, largest=largest.get(name)) for w in weights]


def _calibrated(
    runner: nn.Module,
    model: nn.Module,
    choice: Choice,
    layers: list[str],
    samples: torch.Tensor | None,
    bits: float | None,
) -> PackedWeights:
    """`layers` names the linear layers and experts. The other targets are embeddings and heads."""
    with torch.inference_mode(False):  # Weighing the layers takes gradients.
        plain = dict(_rounded(model, choice.targets))
        sources = {name: name for name in plain.keys() - layers} | choice.ties
        tables = {model.get_submodule(name): plain[source][0] for name, source in sources.items()}
        own = {name: plain[name] for name in layers}
        return (plain | calibrated(runner, model, own, tables, samples, bits)).items()


def _own_part(weight: MXTensor[torch.Tensor], share: Share) -> MXTensor[torch.Tensor]:
    data, scale, factors = map(share.of, (weight.data, weight.scale, row_scales(weight)))
    return MXTensor(data, scale, weight.format, k=weight.k, tensor_scale=factors)


def _install(
    model: nn.Module,
    packed: PackedWeights,
    choice: Choice,
    precision: Precision,
    group: "distributed.ProcessGroup | None",
) -> None:
    slots = Slots(model)
    for name, weights in packed:
        dense, share = model.get_submodule(name), Share(weights[0].shape[0], group)
        own = [_own_part(weight, share) for weight in weights]
        slots.replace(dense, replacement(dense, expert_gate(dense), own, share, precision))
    for name, source in choice.ties.items():
        dense = model.get_submodule(name)
        slots.replace(dense, tied_replacement(dense, model.get_submodule(source), precision))
    for dense in map(model.get_submodule, choice.left):
        if not dense._load_state_dict_pre_hooks:
            dense.register_load_state_dict_pre_hook(expand_packed_weight)  # type: ignore[no-untyped-call]


def quantize_(
    model: nn.Module,
    *,
    format: ModelFormat = "mxfp4",
    calibrate: bool | torch.Tensor = False,
    bits: float | None = None,
    embeddings: bool = False,
    keep: Iterable[str] = (),
    scale_rounding: Rounding | None = None,
    precision: Precision = "exact",
    group: "distributed.ProcessGroup | None" = None,
) -> list[str]:
    """Replaces a model's linear layers with MXLinear and its experts with MXExperts, in place.

    Norms, routers, tied weights, LoRA adapters and Mamba's `dt_proj` stay as they are, and so by
    default do embeddings and the head. So does a layer that has forward hooks or a `forward` of its
    own, whose K is no multiple of the format's block, or that transformers keeps in float32 in a
    float16 model. In a transformers model, so does all that lies outside its numbered layers.
    Layers that are packed already stay too, so several calls make a model of mixed formats.

    Args:
        model: Any module, on any device. It may be a part of a larger model.
        format: "mxfp4", "nvfp4" or "mxfp8". In NVFP4, layers that vLLM fuses, such as the query,
            key and value projections, share a tensor scale.
        calibrate: Whether to choose codes and scales by GPTQ, which takes minutes. With True, a
            causal language model samples its own text. A tensor is a batch of the model's inputs,
            such as token ids [texts, tokens] without padding.
        bits: The average for each weight of the new linear layers and experts. What it leaves above
            the format's own puts the most harmed ones in MXFP8. It turns `calibrate` on.
        embeddings: Whether to pack the token embedding and the head too, as MXFP8. A tied pair
            shares its bytes. If one of them must stay dense, a warning gives the reason.
        keep: More modules to leave, with all that they hold. Each is a glob for the last parts
            of a name, such as "self_attn" or "layers.0.*_proj".
        scale_rounding: As for `mx_quantize`. The default is "even" for MXFP4, which loses less,
            and "rceil" for MXFP8, which never saturates. NVFP4 searches for each block's scale.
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
    element_format = model_format(format, "quantize_")
    target = Target(element_format, rounding_for(element_format, scale_rounding))
    kept, owners = _named(model, keep), owners_of(model)
    for owner in owners:
        _require_no_other_quantizer(owner)
    runner = None
    if calibrate is not False or bits is not None:
        require_calibration_options(element_format, scale_rounding, bits)
        runner = model_to_run(model, owners, calibrate)

    choice = _choose_layers(model, owners, kept, target)
    layers = list(choice.targets)
    if embeddings:
        _choose_embeddings(choice, model, owners, kept)
    for name, own_target in choice.targets.items():  # Nothing has changed yet.
        _require_packable(model, name, own_target)

    if runner is None or not layers:
        packed = _rounded(model, choice.targets)
    else:
        samples = calibrate if isinstance(calibrate, torch.Tensor) else None
        packed = _calibrated(runner, model, choice, layers, samples, bits)

    _install(model, packed, choice, precision, group)
    for owner in filter(holds_packed_layers, owners):
        from tilewright.torch._models.quantizer import adopt  # It imports transformers.

        adopt(owner)
    replaced = choice.targets.keys() | choice.ties.keys()
    return [name for name, _ in model.named_modules() if name in replaced]
