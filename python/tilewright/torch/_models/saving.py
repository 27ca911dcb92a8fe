"""Lays out a packed model's tensors, and its `quantization_config`, as others read them."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from tilewright._checkpoint import MappedTensor, settings
from tilewright._checkpoint.layouts import COMPRESSED_TENSORS, GPT_OSS
from tilewright._checkpoint.rule import IN_A_BLOCK
from tilewright._checkpoint.settings import Settings
from tilewright._mx import MXTensor, mx_dequantize
from tilewright.torch._models.built_architecture import (
    fits_compressed_tensors,
    is_experts,
    standard_settings,
    true_settings,
)
from tilewright.torch._models.dense import EXPERT_WEIGHTS, as_rows, is_llama4_experts
from tilewright.torch._models.expanded import as_torch
from tilewright.torch._models.experts import MXExperts
from tilewright.torch._models.names import Names, Route, Tensors, as_usually_stored, usual_keys
from tilewright.torch._models.origin import Origin
from tilewright.torch._models.packed import MODEL_FORMAT, PackedLayer


@dataclass(frozen=True)
class Checkpoint:
    tensors: Tensors
    settings: Settings


def require_saveable(model: torch.nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, PackedLayer) and layer._share.group is not None:
            raise ValueError(
                "save_pretrained: this rank holds only its share of the model; "
                "load the model without a group to save it, or save each rank's state_dict()"
            )
        if isinstance(layer, PackedLayer) and {*layer._formats.values()} != {MODEL_FORMAT.name}:
            raise ValueError(
                f"save_pretrained: {name!r} has {max(layer._formats.values())} weights, and a "
                "model's checkpoint holds only MXFP4; save the model's state_dict()"
            )


def _matrices(tensors: Tensors) -> list[str]:
    return [key for key, tensor in tensors.items() if tensor.ndim >= 2]


def _is_dense(stored: MappedTensor) -> bool:
    return stored.array.ndim >= 2 and stored.array.itemsize > 1


class _Writer:
    """Takes the model's `state_dict` apart into packed weights and dense tensors."""

    def __init__(self, model: Any, state: Tensors, names: Names, origin: Origin) -> None:
        self._model, self._names, self._origin = model, names, origin
        self._dense = dict(state)
        self._packed: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        for module, layer in model.named_modules():
            if isinstance(layer, MXExperts):
                for leaf in EXPERT_WEIGHTS:
                    self._take(f"{module}.{leaf}", GPT_OSS.keys(f"{module}.{leaf}"))
            elif isinstance(layer, PackedLayer):
                self._take(f"{module}.weight", COMPRESSED_TENSORS.keys(f"{module}.weight"))
        self._require_a_fit()

    def _require_a_fit(self) -> None:
        """A loader builds the model from its config, and would misread or refuse anything else."""
        names, held = self._names, self._dense.keys() | self._packed.keys()
        differing = {name for name in held ^ names.state.keys() if re.match(IN_A_BLOCK, name)}
        faults = {name for name in differing if not names.is_dispensable(name)}
        faults |= {name for name in self._packed if name not in names.state or names.is_tied(name)}
        for name, tensor in self._dense.items():
            if tensor.shape != names.state.get(name, tensor).shape:
                faults.add(name)
        if faults:
            raise ValueError(
                f"save_pretrained: {min(faults)!r} is not as the config describes it, so the "
                "checkpoint would not load; bring the config up to date, unload any adapter, or "
                "save the model's state_dict()"
            )

    def _take(self, name: str, keys: tuple[str, ...]) -> None:
        if missing := [key for key in keys if key not in self._dense]:
            raise ValueError(f"save_pretrained: state_dict lacks {missing[0]!r}")
        data, scale = map(self._dense.pop, keys)
        self._packed[name] = data.reshape(*scale.shape[:-1], -1), scale

    def _dense_tensors(self) -> Tensors:
        """Under the keys that they came with, or else under those that transformers gives them."""
        names, tensors, placed = self._names, {}, set()
        for key, place in self._origin.places.items():
            if place.name in self._dense and place.route not in (
                Route.REARRANGED,
                Route.TRANSPOSED,
            ):
                tensors[key] = names.piece(place, self._dense[place.name], is_packed=False)
                placed.add(place.name)
        # transformers would join these with a packed weight, or with one that has its key already.
        joined = {names.joined_with(name) for name in (*self._packed, *placed)} - {None}
        rest = {}
        for name, tensor in self._dense.items():
            if name in placed:
                continue
            if name in names.state and is_llama4_experts(names.module(name.rpartition(".")[0])):
                keys = names.expert_keys(name)
                tensors |= zip(keys, tensor.mT.reshape(len(keys), -1, tensor.shape[1]), strict=True)
            elif names.joined_with(name) in joined:
                tensors[name] = tensor
            else:
                rest[name] = tensor
        return tensors | as_usually_stored(self._model, rest)

    def as_it_came(self) -> Checkpoint | None:
        """In the layout of its origin, if that describes the model's quantised weights still."""
        origin, names = self._origin, self._names
        method = origin.settings.get("quant_method")
        is_described = method != settings.METHOD or origin.settings.get("config_groups")
        if method in (None, "tilewright") or not is_described:
            return None
        if self._packed.keys() != {origin.places[key].name for key in origin.packed}:
            return None
        tensors = self._dense_tensors()
        for key, expanded in origin.expanded.items():
            if (now := tensors.pop(key, None)) is None:
                return None
            if not torch.equal(now, expanded.values().to(origin.dtype).to(now)):
                return None
        dense = _matrices(tensors)
        for expanded in origin.expanded.values():
            tensors |= {part.name: as_torch(part) for part in expanded.parts}
        for key, forms in origin.packed.items():
            place = origin.places[key]
            for form, whole in zip(forms, self._packed[place.name], strict=True):
                piece = names.piece(place, whole, is_packed=True)
                tensors[form.key] = piece.reshape(form.shape).view(form.dtype)
        if method != settings.METHOD:
            return Checkpoint(tensors, origin.settings)
        formats = dict.fromkeys(origin.packed, MODEL_FORMAT.name)
        true = true_settings(names, origin.settings, formats, dense, origin.expanded)
        return Checkpoint(tensors, true)

    def _is_gpt_oss(self) -> bool:
        is_all_experts = all(data.ndim == 3 for data, _ in self._packed.values())
        return is_all_experts and self._model.config.model_type == "gpt_oss"

    def _keys_of_packed(self) -> dict[str, tuple[str, ...]]:
        """Experts that compressed-tensors has no layout for are left out."""
        names, keys = self._names, {}
        linears = [name for name, (data, _) in self._packed.items() if data.ndim == 2]
        usual = usual_keys(self._model, [name for name in linears if not names.joined_with(name)])
        usual |= {p.name: key for key, p in self._origin.places.items() if p.route is Route.RENAMED}
        for name in list(self._packed):
            module = names.module(name.rpartition(".")[0])
            if is_experts(module):
                if fits_compressed_tensors(module):
                    keys[name] = names.expert_keys(name)
            elif key := names.linear_key(name, usual.get(name, name)):
                keys[name] = (key,)
            else:  # Loaders would rearrange it under any key. Its values fit any float exactly.
                values = mx_dequantize(MXTensor(*self._packed.pop(name), MODEL_FORMAT.name))
                self._dense[name] = as_rows(module, values).to(self._model.dtype)
        return keys

    def standard(self) -> Checkpoint:
        keys = {} if self._is_gpt_oss() else self._keys_of_packed()
        tensors = self._dense_tensors()
        dense = _matrices(tensors)
        for name, parts in self._packed.items():
            layout = COMPRESSED_TENSORS if name in keys else GPT_OSS
            tensors |= layout.dealt_out(keys.get(name, (name,)), *parts)
        if self._is_gpt_oss():
            modules = self._model.named_modules()
            experts = [n for n, m in modules if is_experts(m) and not isinstance(m, PackedLayer)]
            return Checkpoint(tensors, settings.gpt_oss(experts))
        if keys.keys() != self._packed.keys():
            return Checkpoint(tensors, settings.closed_to_all())
        packed = [key for some in keys.values() for key in some]
        dense += [key for key, stored in self._origin.passed_over.items() if _is_dense(stored)]
        true = standard_settings(self._names, dict.fromkeys(packed, MODEL_FORMAT.name), dense)
        return Checkpoint(tensors, true)


def _on_its_own(tensor: torch.Tensor) -> torch.Tensor:
    """transformers would copy all views of one storage at once, so each gets its own, in place."""
    tensor = tensor.contiguous()
    if tensor.ndim and tensor.untyped_storage().nbytes() > tensor.nbytes > 0:
        return from_dlpack(tensor.detach().view(torch.uint8)).view(tensor.dtype)
    return tensor


def checkpoint_of(model: Any, state: Tensors, names: Names, origin: Origin) -> Checkpoint:
    """`state` is the part of the model's `state_dict` that is worth saving."""
    writer = _Writer(model, state, names, origin)
    if (checkpoint := writer.as_it_came()) is None:
        checkpoint = writer.standard()
        if origin.settings.keys() - {"quant_method"}:  # They no longer hold, but are the user's.
            checkpoint.settings[settings.EARLIER] = origin.settings
    tensors = {key: _on_its_own(tensor) for key, tensor in checkpoint.tensors.items()}
    for key, stored in origin.rounded.items():
        now, original = tensors.get(key), as_torch(stored)
        if now is not None and now.dtype == origin.dtype and torch.equal(now, original.to(now)):
            tensors[key] = original
    unused = {key: as_torch(stored) for key, stored in origin.passed_over.items()}
    return Checkpoint(unused | tensors, checkpoint.settings)
