"""Translates between a checkpoint's keys and the weights of a transformers model.

transformers renames, stacks and splits stored tensors as it loads them, and has no public way to
ask how. This is the only module that uses its private names for that.
"""

import enum
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from tilewright._checkpoint.layouts import COMPRESSED_TENSORS, EXPERT_PARTS, keys_one_by_one
from tilewright.torch._models.dense import as_rows, is_llama4_experts, is_transposed

Tensors = dict[str, torch.Tensor]

_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])
_ONE_EXPERT = re.compile(r"(.*)\.([0-9]+)\.(gate_up|gate|up|down)_proj\.(weight|bias)")
_ALWAYS_OPTIONAL = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")


class Route(enum.Enum):
    """How a stored tensor reaches the model."""

    RENAMED = enum.auto()
    TRANSPOSED = enum.auto()
    """It holds all of a layer's experts, which transformers may transpose."""
    STACKED = enum.auto()
    """It is one expert's, and transformers stacks those."""
    ONE_BY_ONE = enum.auto()
    """It is one expert's, though the model's own checkpoints are fused."""
    REARRANGED = enum.auto()
    """transformers splits, joins or permutes it."""


@dataclass(frozen=True)
class Place:
    """Where in a model a stored tensor goes."""

    name: str
    """In the model's `state_dict`."""
    route: Route
    expert: int | None = None
    part: int = 0
    parts: int = 1
    """An expert's gate and up projections are two parts of one weight."""

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    def rows(self, count: int, interleaved: bool) -> slice:
        """Its own among the `count` rows of its expert."""
        if interleaved:
            return slice(self.part, None, self.parts)
        return slice(self.part * count // self.parts, (self.part + 1) * count // self.parts)


class Names:
    """`skeleton` is the dense model on the meta device."""

    def __init__(self, skeleton: Any) -> None:
        self.skeleton = skeleton
        self.state: Tensors = skeleton.state_dict()
        self.modules: dict[str, nn.Module] = dict(skeleton.named_modules())
        conversions = get_model_conversion_mapping(skeleton)
        self._renamings = [c for c in conversions if isinstance(c, WeightRenaming)]
        self._converters = [c for c in conversions if isinstance(c, WeightConverter)]
        self._reversed: Any = [converter.reverse_transform() for converter in self._converters]

    def module(self, name: str) -> nn.Module:
        module: nn.Module = self.skeleton.get_submodule(name)
        return module

    def is_tied(self, name: str) -> bool:
        tied = self.skeleton.all_tied_weights_keys
        return name in tied or name in tied.values()

    def tied_with(self, name: str) -> list[str]:
        """All the names of this weight, starting with the one that the others are tied to."""
        tied = self.skeleton.all_tied_weights_keys
        source = tied.get(name, name)
        return [source, *(target for target in tied if tied[target] == source)]

    def is_optional(self, key: str) -> bool:
        """Whether the model says that its checkpoints may hold this, such as a draft layer."""
        patterns = (*(self.skeleton._keys_to_ignore_on_load_unexpected or ()), *_ALWAYS_OPTIONAL)
        return any(re.search(pattern, key) for pattern in patterns)

    def may_be_missing(self, name: str) -> bool:
        patterns = self.skeleton._keys_to_ignore_on_load_missing or ()
        is_tied = name in self.skeleton.all_tied_weights_keys
        return is_tied or any(re.search(pattern, name) for pattern in patterns)

    def is_dispensable(self, name: str) -> bool:
        """Whether a checkpoint loads both with this tensor and without it."""
        is_unsaved = name in (self.skeleton._keys_to_ignore_on_save or ())
        return (
            is_unsaved or self.is_tied(name) or self.may_be_missing(name) or self.is_optional(name)
        )

    def renamed(self, key: str, known: dict[str, Any]) -> tuple[str, str | None]:
        """The model's name for a key, and the pattern of the converter that takes it, if any."""
        prefix = self.skeleton.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, known)
        return (key, None) if name not in known and key in known else (name, pattern)

    def place(self, key: str) -> Place | None:
        name, pattern = self.renamed(key, self.state)
        if name not in self.state:
            return self._place_one_by_one(key)
        if pattern is None:
            return Place(name, Route.RENAMED)
        converter = next(c for c in self._converters if pattern in c.source_patterns)
        steps = [type(operation).__name__ for operation in converter.operations]
        if self.state[name].ndim != 3:
            return Place(name, Route.REARRANGED)
        if steps in _STACKING and not is_transposed(self.module(name.rpartition(".")[0])):
            expert, patterns = int(re.findall(r"\.(\d+)\.", key)[-1]), converter.source_patterns
            return Place(name, Route.STACKED, expert, patterns.index(pattern), len(patterns))
        return Place(name, Route.TRANSPOSED if steps == ["Transpose"] else Route.REARRANGED)

    def _place_one_by_one(self, key: str) -> Place | None:
        if not (found := _ONE_EXPERT.fullmatch(key)):
            return None
        experts, expert, layer = found[1], int(found[2]), f"{found[3]}_proj"
        fused = "down_proj" if layer == "down_proj" else "gate_up_proj"
        parts = EXPERT_PARTS[fused] if layer != fused else (layer,)
        name = self.renamed(f"{experts}.{fused}", self.state)[0]
        name += "_bias" if found[4] == "bias" else ""
        if name not in self.state:
            return None
        return Place(name, Route.ONE_BY_ONE, expert, parts.index(layer), len(parts))

    def is_interleaved(self, place: Place) -> bool:
        return not getattr(self.module(place.module), "is_concatenated", True)

    def piece(self, place: Place, whole: torch.Tensor, *, is_packed: bool) -> torch.Tensor:
        """The view of a model's weight or bias that is stored for this place."""
        if place.expert is None:
            return whole
        if whole.ndim == 3 and not is_packed:
            whole = as_rows(self.module(place.module), whole)
        return whole[place.expert, place.rows(whole.shape[1], self.is_interleaved(place))]

    def is_transposed_in_file(self, place: Place, key: str, shape: tuple[int, ...]) -> bool:
        """Whether a dense weight of this shape is stored as [..., K, N]."""
        is_turned = False
        if place.route is Route.TRANSPOSED:
            pattern = self.renamed(key, self.state)[1]
            converter: Any = next(c for c in self._converters if pattern in c.source_patterns)
            fits = shape == self.state[place.name].shape
            is_turned = not (fits and converter.operations[0].check_dims)
        return place.expert is None and is_transposed(self.module(place.module)) != is_turned

    def reads_packed(self, key: str) -> bool:
        """Whether transformers finds this weight in compressed-tensors' layout."""
        if (place := self.place(key)) is None:
            return True  # Nothing in the model waits for it.
        module = self.module(place.module)
        if place.route is Route.RENAMED:
            wanted = dict.fromkeys(COMPRESSED_TENSORS.keys(place.name), True)
            found = [self.renamed(part, wanted) for part in COMPRESSED_TENSORS.keys(key)]
            return isinstance(module, nn.Linear) and found == [(name, None) for name in wanted]
        return place.route is Route.STACKED or is_llama4_experts(module)

    def reads_dense(self, key: str) -> bool:
        """The same for a dense weight. transformers expects all experts there to be packed."""
        if (place := self.place(key)) is None:
            return True
        if is_llama4_experts(self.module(place.module)):
            return place.route is Route.ONE_BY_ONE
        return place.expert is None

    def joined_with(self, name: str) -> str | None:
        """What transformers' own save would make of this weight, unless it only renames it."""
        made, pattern = rename_source_key(name, [], self._reversed, reverse=True)
        return None if pattern is None else made

    def linear_key(self, name: str, usual: str) -> str | None:
        """The key for a packed linear weight: its `usual` one if that leads back, or its own."""
        keys = [key for key in (usual, name) if self.place(key) == Place(name, Route.RENAMED)]
        return next(filter(self.reads_packed, keys), keys[0] if keys else None)

    def expert_keys(self, name: str) -> tuple[str, ...]:
        """The keys of a fused weight that is stored one by one, in the order of its rows."""
        whole = self.state[name]
        pattern = rename_source_key(name, [], self._reversed, reverse=True)[1]
        if any(c.source_patterns == [pattern] for c in self._reversed):  # It needs no other weight.
            keys = revert_weight_conversion(self.skeleton, {name: whole})
            places = {key: self.place(key) for key in keys}
            stacked = {k: p for k, p in places.items() if p and p.route is Route.STACKED}
            if len(stacked) == len(keys):
                return tuple(sorted(stacked, key=lambda k: (stacked[k].expert, stacked[k].part)))
        experts, _, fused = name.rpartition(".")
        (usual,) = usual_keys(self.skeleton, [f"{experts}.bias"]).values()
        keys = keys_one_by_one(usual.removesuffix(".bias"), fused, len(whole))
        is_found = (place := self.place(keys[0])) is not None and place.name == name
        return keys if is_found else keys_one_by_one(experts, fused, len(whole))


def usual_keys(model: Any, names: Iterable[str]) -> dict[str, str]:
    """The key that transformers' own save would give each of these, which it only renames."""
    markers = {name: torch.empty(0) for name in names}
    keys = {id(marker): key for key, marker in revert_weight_conversion(model, markers).items()}
    return {name: keys.get(id(marker), name) for name, marker in markers.items()}


def as_usually_stored(model: Any, tensors: Tensors) -> Tensors:
    stored: Tensors = revert_weight_conversion(model, tensors)
    return stored


def worth_saving(model: Any, state: Tensors) -> Tensors:
    """Less the second names of tied weights, and what the model never stores."""
    never: Collection[str] = model._keys_to_ignore_on_save or ()
    kept = {name: tensor for name, tensor in state.items() if name not in never}
    untied: Tensors = remove_tied_weights_from_state_dict(kept, model)
    return untied


def saves_only_adapter(model: Any) -> bool:
    """It does so after transformers' own `add_adapter` or `load_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))
