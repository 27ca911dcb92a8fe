"""Sorts a checkpoint's tensors into those that stay packed and those that transformers loads."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from tilewright._checkpoint import MappedTensor, StoredMX, find_mx, map_tensors
from tilewright._checkpoint.layouts import BLOCK, title
from tilewright._checkpoint.safetensors_file import FLOATS
from tilewright._checkpoint.settings import Settings
from tilewright._formats import FORMATS
from tilewright._mx import MXTensor, select_rows
from tilewright._types import Array
from tilewright.torch._models.choice import bypassed
from tilewright.torch._models.dense import as_rows, is_transposed, packable_weights
from tilewright.torch._models.expanded import ExpandedMX, as_torch, find_fp8, torch_dtype
from tilewright.torch._models.foreign_settings import fp8_tiles
from tilewright.torch._models.names import Names, Place, Route, Tensors
from tilewright.torch._models.origin import Origin, PartForm, passed_over
from tilewright.torch._models.packed import MODEL_FORMAT, TENSOR_SCALE_ENDING


@dataclass
class PackedWeight:
    """What a checkpoint has for one parameter: all of it, or matrices for each expert."""

    shape: tuple[int, ...]
    """[..., N, K]."""
    interleaved: bool
    pieces: dict[Place, MXTensor[Array]] = field(default_factory=dict)

    def run(self, start: int, stop: int) -> MXTensor[Array]:
        """Along the first axis. No other bytes are read."""
        first = next(iter(self.pieces))
        if first.expert is None:
            return select_rows(self.pieces[first], slice(start, stop))
        _, rows, k = self.shape
        data = np.empty((stop - start, rows, MODEL_FORMAT.data_bytes(k)), np.uint8)
        scale = np.empty((stop - start, rows, MODEL_FORMAT.block_count(k)), np.uint8)
        for place, matrix in self.pieces.items():
            if place.expert is not None and start <= place.expert < stop:
                within = place.expert - start, place.rows(rows, self.interleaved)
                data[within], scale[within] = matrix.data, matrix.scale
        return MXTensor(data, scale, MODEL_FORMAT.name)


class StoredModel:
    """Making one checks the checkpoint against the model, and reads none of its weights."""

    def __init__(self, folder: Path, names: Names, settings: Settings, dtype: torch.dtype) -> None:
        self._folder, self._names = folder, names
        self.packed: dict[str, dict[str, PackedWeight]] = {}
        """By the names of the module and of its weight."""
        self.expanded_modules: list[str] = []
        """Those that are stored in MXFP4, but cannot run so."""

        tensors = map_tensors(folder, "c")
        self.origin = origin = Origin(settings, dtype, passed_over=passed_over(names, tensors))
        self._dense = {key: t for key, t in tensors.items() if key not in origin.passed_over}
        for key, stored in self._dense.items():
            if key.endswith(TENSOR_SCALE_ENDING):  # transformers saves one of our layers so.
                raise ValueError(f"{stored.file}: {stored} is NVFP4's, and models run only MXFP4")
        found = find_mx(self._dense)
        parts = {key: [self._dense.pop(part) for part in mx.keys] for key, mx in found.items()}
        origin.expanded |= find_fp8(self._dense, fp8_tiles(folder / "config.json", settings))
        for expanded in origin.expanded.values():
            for part in expanded.parts:
                del self._dense[part.name]

        for key in (*self._dense, *origin.expanded):
            if place := names.place(key):
                origin.places[key] = place
        self._sort(found, parts)
        for key, stored in self._dense.items():
            place = origin.places.get(key)
            if place and names.state[place.name].is_floating_point() and stored.dtype not in FLOATS:
                raise ValueError(f"{stored.file}: {stored} must hold floats, or have an MX scale")
        self._require_all_experts()

    def _sort(self, found: dict[str, StoredMX], parts: dict[str, list[MappedTensor]]) -> None:
        """A module stays packed if all its weights are MXFP4, and a packed layer can replace it."""
        origin, taken = self.origin, set(self.origin.places.values())
        partly_dense = {place.name for place in taken}
        by_module: dict[str, list[str]] = defaultdict(list)
        for key, mx in found.items():
            origin.places[key] = place = self._place(key, mx.tensor, parts[key][0], taken)
            by_module[place.module].append(key)

        never_called = bypassed(self._names.skeleton)
        for name, keys in by_module.items():
            module = self._names.module(name)
            weights = {} if module in never_called else packable_weights(module)
            is_mxfp4 = all(found[key].tensor.format == MODEL_FORMAT.name for key in keys)
            if (
                weights
                and is_mxfp4
                and all(origin.places[key].route is not Route.REARRANGED for key in keys)
                and not any(f"{name}.{leaf}" in partly_dense for leaf in weights)
                and not any(w.ndim == 3 and w.shape[-1] % BLOCK for w in weights.values())
            ):
                self._keep_packed(name, weights, {key: found[key].tensor for key in keys})
                for key in keys:
                    origin.packed[key] = tuple(map(PartForm.of, parts[key]))
                continue
            if is_mxfp4:
                self.expanded_modules.append(name)
            for key in keys:
                transposed = origin.places[key].expert is None and is_transposed(module)
                origin.expanded[key] = ExpandedMX(parts[key], found[key].tensor, transposed)

    def _place(
        self, key: str, tensor: MXTensor[Array], data: MappedTensor, taken: set[Place]
    ) -> Place:
        names, about = self._names, f"{data.file}: {data}"
        if FORMATS[tensor.format].scale_type != MODEL_FORMAT.scale_type:
            raise ValueError(f"{about} is {title(tensor.format)}, and models run only MXFP4")
        if (place := names.place(key)) is None:
            raise ValueError(f"{about} is no weight of {type(names.skeleton).__name__}")
        if names.is_tied(place.name):
            raise ValueError(f"{about} is packed, so it cannot be tied, as config.json asks")
        if place in taken and place.route is not Route.REARRANGED:
            raise ValueError(f"{about} makes {place.name!r} both packed and dense")
        self._require_expert(place, about)
        whole = names.state[place.name]
        if place.route is not Route.REARRANGED:
            rows = as_rows(names.module(place.module), whole) if whole.ndim > 1 else whole
            if tensor.shape != (wanted := names.piece(place, rows, is_packed=True).shape):
                raise ValueError(
                    f"{about} holds {list(tensor.shape)} values; config.json implies {list(wanted)}"
                )
        return place

    def _require_expert(self, place: Place, about: str) -> None:
        if place.expert is not None and place.expert >= len(whole := self._names.state[place.name]):
            raise ValueError(f"{about} is past the {len(whole)} experts of config.json")

    def _keep_packed(
        self, name: str, weights: Tensors, tensors: dict[str, MXTensor[Array]]
    ) -> None:
        self.packed[name] = {}
        for leaf, weight in weights.items():
            places = {self.origin.places[key]: tensor for key, tensor in tensors.items()}
            pieces = {p: tensor for p, tensor in places.items() if p.name == f"{name}.{leaf}"}
            if not pieces:
                raise ValueError(f"{self._folder}: lacks MXFP4 weights for '{name}.{leaf}'")
            interleaved = self._names.is_interleaved(next(iter(pieces)))
            self.packed[name][leaf] = PackedWeight(tuple(weight.shape), interleaved, pieces)

    def _require_all_experts(self) -> None:
        """Each row of a weight that is stored in pieces must be in exactly one of them."""
        pieces: dict[str, list[Place]] = defaultdict(list)
        for key, place in self.origin.places.items():
            self._require_expert(place, f"{self._folder}: {key!r}")
            pieces[place.name].append(place)
        for name, places in pieces.items():
            if all(place.expert is None for place in places):
                continue
            experts, parts = len(self._names.state[name]), places[0].parts
            stored = {(place.expert, place.part) for place in places if place.parts == parts}
            for expert, part in np.ndindex(experts, parts):
                if (expert, part) not in stored:
                    raise ValueError(f"{self._folder}: lacks expert {expert} of {name!r}")
            if len(places) > experts * parts:
                raise ValueError(f"{self._folder}: holds {name!r} twice, in two layouts")

    def remember_unrounded(self) -> None:
        self.origin.rounded = {
            key: stored
            for key, stored in self._dense.items()
            if stored.dtype in FLOATS and torch_dtype(stored) != self.origin.dtype
        }

    def dense(self) -> Tensors:
        """All that is not packed, for transformers to load."""
        origin, names = self.origin, self._names
        tensors = {key: as_torch(stored) for key, stored in self._dense.items()}
        tensors |= {key: form.values().to(origin.dtype) for key, form in origin.expanded.items()}
        for key, place in origin.places.items():
            if place.route is Route.ONE_BY_ONE and key in tensors:
                given = tensors.pop(key)
                if place.name not in tensors:
                    tensors[place.name] = given.new_empty(names.state[place.name].shape)
                piece = names.piece(place, tensors[place.name], is_packed=False)
                if piece.shape != given.shape:
                    raise ValueError(
                        f"{self._folder}: {key!r} has shape {list(given.shape)}; "
                        f"config.json implies {list(piece.shape)}"
                    )
                piece.copy_(given)
        return tensors

    def shortfall(self) -> dict[str, list[object]]:
        """The missing and misshapen tensors, if the model needs far more than is stored.

        transformers finds every one, but only after it has allocated them all.
        """
        origin = self.origin
        quantized = {origin.places[k].name for k in origin.places if k not in self._dense}
        wanted = {
            name: tensor.shape
            for name, tensor in self._names.state.items()
            if name not in quantized and not self._names.may_be_missing(name)
        }
        elements = sum(stored.array.size for stored in self._dense.values())
        elements += sum(form.parts[0].array.size for form in origin.expanded.values())
        if sum(map(math.prod, wanted.values())) <= 2 * elements:
            return {"missing_keys": [], "mismatched_keys": []}
        misshapen: list[object] = []
        for key, stored in self._dense.items():
            if place := origin.places.get(key):
                given = stored.array.shape
                if (
                    shape := wanted.pop(place.name, given)
                ) != given and place.route is Route.RENAMED:
                    misshapen.append((place.name, given, shape))
        return {"missing_keys": list(wanted), "mismatched_keys": misshapen}
