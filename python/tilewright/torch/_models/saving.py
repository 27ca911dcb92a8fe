"""Lays out a packed model's tensors, and its `quantization_config`, as others read them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from tilewright._checkpoint import MappedTensor, settings
from tilewright._checkpoint.layouts import COMPRESSED_LAYOUTS, GPT_OSS, LAYOUTS
from tilewright._checkpoint.settings import Settings
from tilewright._formats import Format
from tilewright._mx import MXTensor, mx_dequantize, select_rows
from tilewright.torch._models.built_architecture import (
    fits_compressed_tensors,
    is_experts,
    standard_settings,
    true_settings,
)
from tilewright.torch._models.dense import EXPERT_WEIGHTS, as_rows, is_llama4_experts
from tilewright.torch._models.expanded import as_torch
from tilewright.torch._models.foreign_settings import OUR_METHOD
from tilewright.torch._models.names import (
    Names,
    Place,
    Route,
    Tensors,
    as_usually_stored,
    usual_keys,
)
from tilewright.torch._models.origin import Origin, PackedForm
from tilewright.torch._models.packed import FP8_DTYPES, PackedLayer
from tilewright.torch._models.packed_state import PackedState


@dataclass(frozen=True)
class Checkpoint:
    tensors: Tensors
    settings: Settings
    modelopt_file: Settings | None = None


def require_saveable(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, PackedLayer) and layer._share.group is not None:
            raise ValueError(
                "save_pretrained: this rank holds only its share of the model; "
                "load the model without a group to save it, or save each rank's state_dict()"
            )


def _matrices(tensors: Tensors) -> list[str]:
    return [key for key, tensor in tensors.items() if tensor.ndim >= 2]


def _is_dense(stored: MappedTensor) -> bool:
    return stored.array.ndim >= 2 and stored.array.itemsize > 1


def _dealt_out(keys: tuple[str, ...], weight: MXTensor[torch.Tensor]) -> Tensors:
    """As linear layers that take equal runs of the rows, as compressed-tensors would if it can."""
    format, data = weight.format, weight.data
    layout = COMPRESSED_LAYOUTS.get(format) or next(x for x in LAYOUTS if x.format == format)
    data = data.view(FP8_DTYPES.get(format, data.dtype))
    return layout.dealt_out(keys, data, weight.scale, weight.tensor_scale)


def _gate_before_up(interleaved: MXTensor[torch.Tensor]) -> MXTensor[torch.Tensor]:
    rows = torch.arange(interleaved.shape[1], device=interleaved.data.device)
    return select_rows(interleaved, (slice(None), torch.cat([rows[::2], rows[1::2]])))


class _Writer:
    """Gives each of the model's weights its keys."""

    def __init__(self, model: Any, state: PackedState, names: Names, origin: Origin) -> None:
        self._model, self._names, self._origin = model, names, origin
        self._dense, self._packed, self._ties = state.dense, state.packed, state.ties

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

    def _in_form(self, place: Place, form: PackedForm) -> Tensors | None:
        """A packed weight as it was stored, unless its format or its tensor scale has changed."""
        weight = self._packed[self._ties.get(place.name, place.name)]
        if weight.format != form.format:
            return None
        tensors = {}
        for part, whole in ((form.data, weight.data), (form.scale, weight.scale)):
            piece = self._names.piece(place, whole, is_packed=True)
            piece = piece.mT if form.is_k_first else piece
            if place.name in self._ties:  # transformers would drop a second key for one tensor.
                piece = piece.clone()
            tensors[part.key] = piece.reshape(part.shape).view(part.dtype)
        if form.tensor_scale is not None and weight.tensor_scale is not None:
            key, stored, loaded = form.tensor_scale
            now = self._names.piece(place, weight.tensor_scale, is_packed=True).cpu()
            if not torch.equal(now, loaded.expand_as(now)):
                return None
            tensors[key] = stored
        return tensors

    def as_it_came(self) -> Checkpoint | None:
        """In the layout of its origin, if that describes the model's quantised weights still."""
        origin, names = self._origin, self._names
        method = origin.settings.get("quant_method")
        is_described = method != settings.METHOD or origin.settings.get("config_groups")
        if method in (None, OUR_METHOD) or not is_described:
            return None
        came_packed = {origin.places[key].name for key in origin.packed}
        if self._packed.keys() != {self._ties.get(name, name) for name in came_packed}:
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
        for key, form in origin.packed.items():
            if (stored := self._in_form(origin.places[key], form)) is None:
                return None
            tensors |= stored
        if method != settings.METHOD:
            return Checkpoint(tensors, origin.settings, origin.modelopt_file)
        formats = {key: form.format for key, form in origin.packed.items()}
        true = true_settings(names, origin.settings, formats, dense, origin.expanded)
        return Checkpoint(tensors, true)

    def _is_gpt_oss(self) -> bool:
        """Whether the layout of its release holds the model: only experts are packed, in MXFP4."""
        fits = all(len(w.shape) == 3 and w.format == GPT_OSS.format for w in self._packed.values())
        return fits and self._model.config.model_type == "gpt_oss"

    def _keys_of_linears(self) -> dict[str, str]:
        """Of embeddings too. A weight that loaders would rearrange under any key is made dense."""
        names, keys = self._names, {}
        linears = [name for name, weight in self._packed.items() if len(weight.shape) == 2]
        usual = usual_keys(self._model, [name for name in linears if not names.joined_with(name)])
        usual |= {p.name: key for key, p in self._origin.places.items() if p.route is Route.RENAMED}
        for name in linears:
            if key := names.linear_key(name, usual.get(name, name)):
                keys[name] = key
            else:
                module, values = names.module(name.rpartition(".")[0]), self._packed.pop(name)
                self._dense[name] = as_rows(module, mx_dequantize(values)).to(self._model.dtype)
        return keys

    def _has_a_standard_layout(self, name: str) -> bool:
        """Whether compressed-tensors' settings can describe this packed weight."""
        module = name.rpartition(".")[0]
        if self._packed[name].format not in COMPRESSED_LAYOUTS:
            return False
        if not is_experts(experts := self._names.module(module)):
            return True
        formats = {self._packed[f"{module}.{leaf}"].format for leaf in EXPERT_WEIGHTS}
        return len(formats) == 1 and fits_compressed_tensors(experts)

    def standard(self) -> Checkpoint:
        names, linear_keys = self._names, self._keys_of_linears()
        tensors, formats = self._dense_tensors(), dict[str, Format]()
        dense = _matrices(tensors)
        for name, weight in self._packed.items():
            stays_fused = name not in linear_keys and not self._has_a_standard_layout(name)
            if stays_fused and weight.format == GPT_OSS.format:
                tensors |= GPT_OSS.dealt_out((name,), weight.data, weight.scale)
                continue
            keys = (linear_keys[name],) if name in linear_keys else names.expert_keys(name)
            if name.endswith("gate_up_proj") and names.is_interleaved(Place(name, Route.RENAMED)):
                weight = _gate_before_up(weight)
            tensors |= _dealt_out(keys, weight)
            formats |= dict.fromkeys(keys, weight.format)
        if self._is_gpt_oss():
            modules = self._model.named_modules()
            experts = [n for n, m in modules if is_experts(m) and not isinstance(m, PackedLayer)]
            return Checkpoint(tensors, settings.gpt_oss(experts))
        if not all(map(self._has_a_standard_layout, self._packed)):
            return Checkpoint(tensors, settings.closed_to_all())
        dense += [key for key, stored in self._origin.passed_over.items() if _is_dense(stored)]
        return Checkpoint(tensors, standard_settings(names, formats, dense))


def _on_its_own(tensor: torch.Tensor) -> torch.Tensor:
    """transformers would copy all views of one storage at once, so each gets its own, in place."""
    tensor = tensor.contiguous()
    if tensor.ndim and tensor.untyped_storage().nbytes() > tensor.nbytes > 0:
        return from_dlpack(tensor.detach().view(torch.uint8)).view(tensor.dtype)
    return tensor


def checkpoint_of(model: Any, state: Tensors, names: Names, origin: Origin) -> Checkpoint:
    """`state` is the part of the model's `state_dict` that is worth saving."""
    parts = PackedState(model, state)
    parts.require_a_fit(names)
    writer = _Writer(model, parts, names, origin)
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
    return Checkpoint(unused | tensors, checkpoint.settings, checkpoint.modelopt_file)
