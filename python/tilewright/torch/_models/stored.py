"""Sorts a checkpoint's tensors into those that stay packed and those that transformers loads."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tilewright._checkpoint import MappedTensor, StoredMX, find_mx, map_tensors
from tilewright._checkpoint.safetensors_file import FLOATS
from tilewright._checkpoint.settings import Settings
from tilewright._formats import FORMATS, Format
from tilewright._mx import MXTensor, select_rows
from tilewright._types import Array
from tilewright.torch._models.choice import bypassed
from tilewright.torch._models.dense import as_rows, is_transposed, packable_weights
from tilewright.torch._models.expanded import ExpandedMX, as_torch, find_fp8, torch_dtype
from tilewright.torch._models.foreign_settings import fp8_tiles, modelopt_file
from tilewright.torch._models.fused_experts import find_fused_experts
from tilewright.torch._models.names import Names, Place, Route, Tensors
from tilewright.torch._models.origin import Origin, PackedForm, passed_over
from tilewright.torch._models.packed import TENSOR_SCALE_ENDING


@dataclass
class PackedWeight:
    """What a checkpoint has for one parameter: all of it, or matrices for each expert."""

    shape: tuple[int, ...]
    """[..., N, K]."""
    format: Format
    interleaved: bool
    pieces: dict[Place, MXTensor[Array]]

    def run(self, start: int, stop: int) -> MXTensor[Array]:
        """Along the first axis. No other bytes are read."""
        first = next(iter(self.pieces))
        if first.expert is None:
            return select_rows(self.pieces[first], slice(start, stop))
        (_, rows, k), format = self.shape, FORMATS[self.format]
        data = np.empty((stop - start, rows, format.data_bytes(k)), np.uint8)
        scale = np.empty((stop - start, rows, format.block_count(k)), np.uint8)
        factors = np.empty((stop - start, rows), np.float32) if format.has_tensor_scale else None
        for place, matrix in self.pieces.items():
            if place.expert is not None and start <= place.expert < stop:
                within = place.expert - start, place.rows(rows, self.interleaved)
                data[within], scale[within] = matrix.data, matrix.scale
                if factors is not None:
                    factors[within] = matrix.tensor_scale
        return MXTensor(data, scale, self.format, tensor_scale=factors)


def _are_equal(a: MXTensor[Array], b: MXTensor[Array]) -> bool:
    pairs = zip(a._parts, b._parts, strict=True)
    return all(np.array_equal(np.asarray(first), np.asarray(second)) for first, second in pairs)


class StoredModel:
    """Making one checks the checkpoint against the model, and reads none of its weights."""

    def __init__(self, folder: Path, names: Names, settings: Settings, dtype: torch.dtype) -> None:
        self._folder, self._names = folder, names
        self.packed: dict[str, dict[str, PackedWeight]] = {}
        """By the names of the module and of its weight."""
        self.ties: dict[str, str] = {}
        """Further packed modules, each with the one in `packed` whose weight it shares."""
        self.expanded_modules: list[str] = []
        """Those that are stored packed, but cannot run so."""

        tensors = map_tensors(folder, "c")
        self.origin = origin = Origin(
            settings,
            modelopt_file(folder, settings),
            dtype,
            passed_over=passed_over(names, tensors),
        )
        self._dense = {key: t for key, t in tensors.items() if key not in origin.passed_over}
        for key, stored in self._dense.items():
            if key.endswith(TENSOR_SCALE_ENDING):  # transformers saves one of our layers so.
                raise ValueError(
                    f"{stored.file}: {stored} is from a packed layer's state_dict, which is no "
                    "checkpoint; call quantize_ on a model with such layers before you save it"
                )
        fused = list(find_fused_experts(self._dense, names))
        self._k_first = {experts.key for experts in fused if experts.is_k_first}
        found = find_mx(self._dense) | {experts.key: experts.stored for experts in fused}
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
        """A module stays packed if all its weights are, and a packed layer can replace it."""
        origin, names = self.origin, self._names
        taken = set(origin.places.values())
        partly_dense = {place.name for place in taken}
        by_module: dict[str, dict[str, MXTensor[Array]]] = defaultdict(dict)
        for key, mx in found.items():
            origin.places[key] = place = self._place(key, mx.tensor, parts[key][0], taken)
            if not partly_dense.isdisjoint(set(names.tied_with(place.name)) - {place.name}):
                data = parts[key][0]
                raise ValueError(
                    f"{data.file}: {data} is packed, so it cannot be tied to a dense weight, as "
                    "config.json asks"
                )
            by_module[place.module][key] = mx.tensor

        never_called = bypassed(names.skeleton)

        def weights_of(name: str) -> Tensors:
            module = names.module(name)
            return {} if module in never_called else packable_weights(module)

        for name, tensors in by_module.items():
            weights, places = weights_of(name), [origin.places[key] for key in tensors]
            tied = {other for place in places for other in names.tied_with(place.name)}
            tied_modules = {other.rpartition(".")[0] for other in tied} - {name}
            if (
                weights
                and all(place.route is not Route.REARRANGED for place in places)
                and not any(f"{name}.{leaf}" in partly_dense for leaf in weights)
                and all("weight" in weights_of(other) for other in tied_modules)
                and (packed := self._packed_weights(name, weights, tensors))
            ):
                self.packed[name] = packed
                for key, tensor in tensors.items():
                    origin.packed[key] = PackedForm.of(tensor, parts[key], key in self._k_first)
                continue
            self.expanded_modules.append(name)
            for key, tensor in tensors.items():
                transposed = origin.places[key].expert is None and is_transposed(names.module(name))
                origin.expanded[key] = ExpandedMX(parts[key], tensor, transposed)
        self._tie()

    def _tie(self) -> None:
        """As in transformers, a tied weight stays apart only if it is stored with other values."""
        matrices = {
            name: next(iter(weights["weight"].pieces.values()))
            for name, weights in self.packed.items()
            if "weight" in weights and self._names.is_tied(f"{name}.weight")
        }
        for name in matrices:
            modules = [key.rpartition(".")[0] for key in self._names.tied_with(f"{name}.weight")]
            if name != next(module for module in modules if module in matrices):
                continue
            for other in modules:
                if other == name:
                    continue
                if other not in matrices or _are_equal(matrices[other], matrices[name]):
                    self.ties[other] = name
                    self.packed.pop(other, None)

    def _place(
        self, key: str, tensor: MXTensor[Array], data: MappedTensor, taken: set[Place]
    ) -> Place:
        names, about = self._names, f"{data.file}: {data}"
        if (place := names.place(key)) is None:
            raise ValueError(f"{about} is no weight of {type(names.skeleton).__name__}")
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

    def _packed_weights(
        self, name: str, weights: Tensors, tensors: dict[str, MXTensor[Array]]
    ) -> dict[str, PackedWeight] | None:
        """None for experts that MXExperts cannot stack: of several formats, or with part blocks."""
        places = {self.origin.places[key]: tensor for key, tensor in tensors.items()}
        packed = {}
        for leaf, weight in weights.items():
            pieces = {p: tensor for p, tensor in places.items() if p.name == f"{name}.{leaf}"}
            if not pieces:
                raise ValueError(f"{self._folder}: lacks packed weights for '{name}.{leaf}'")
            format, *others = {tensor.format for tensor in pieces.values()}
            if others or (weight.ndim == 3 and weight.shape[-1] % FORMATS[format].block):
                return None
            interleaved = self._names.is_interleaved(next(iter(pieces)))
            packed[leaf] = PackedWeight(tuple(weight.shape), format, interleaved, pieces)
        return packed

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
        quantized |= {f"{module}.weight" for module in self.ties}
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
