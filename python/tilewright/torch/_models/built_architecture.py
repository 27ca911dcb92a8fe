"""Describes a checkpoint by the model that transformers builds from its config."""

from collections.abc import Collection, Iterable
from pathlib import Path

from torch import nn

from tilewright._checkpoint import settings
from tilewright._checkpoint.guessed_architecture import GuessedArchitecture
from tilewright._checkpoint.layouts import GPT_OSS
from tilewright._checkpoint.safetensors_file import MappedTensor
from tilewright._checkpoint.selection import Packing, Selection
from tilewright._checkpoint.settings import Settings
from tilewright.torch._models.choice import reasons_to_keep
from tilewright.torch._models.config import read_config, skeleton_of
from tilewright.torch._models.dense import EXPERT_BIASES, packable_weights
from tilewright.torch._models.names import Names, Route

_REARRANGED = "transformers rearranges it on loading"


def is_experts(module: nn.Module) -> bool:
    """Whether it holds fused experts, of whatever kind."""
    is_fused = any(weight.ndim == 3 for weight in module.parameters(recurse=False))
    return is_fused and "Expert" in type(module).__name__


def fits_compressed_tensors(experts: nn.Module) -> bool:
    """No library reads experts with biases, or with interleaved rows, in that layout."""
    has_bias = any(getattr(experts, name, None) is not None for name in EXPERT_BIASES)
    return not has_bias and getattr(experts, "is_concatenated", True)


def true_settings(
    names: Names,
    base: Settings,
    packed: Collection[str],
    dense: Collection[str],
    otherwise_quantized: Iterable[str] = (),
) -> Settings:
    """Makes compressed-tensors' settings hold for these keys, under every name that loaders use."""
    quantized = [*packed, *otherwise_quantized]
    modules = {place.module for place in map(names.place, quantized) if place}
    stored = settings.modules_of(dense, one_expert=False)
    built = [
        name
        for name, module in names.modules.items()
        if name not in modules and (isinstance(module, nn.Linear) or is_experts(module))
    ]
    never = {*modules, *settings.modules_of(quantized, one_expert=True)}
    result = settings.ignoring(base, [*built, *stored], never)
    is_read = all(map(names.reads_packed, packed)) and all(map(names.reads_dense, dense))
    return result if is_read else settings.closed_to_transformers(result)


class BuiltArchitecture:
    """For tensors that are no part of the model, such as draft layers, it relies on `guessed`."""

    def __init__(self, names: Names, guessed: GuessedArchitecture) -> None:
        self.names, self._guessed = names, guessed
        self._reasons = reasons_to_keep(names.skeleton)

    def packing(self, tensor: MappedTensor) -> Packing | str:
        names, key = self.names, tensor.name
        if (place := names.place(key)) is None:
            return self._guessed.packing(tensor)
        module = names.module(place.module)
        if place.module not in self._reasons:
            guess = self._guessed.packing(tensor)
            other = "experts of another kind" if is_experts(module) else "not a linear layer"
            return guess if isinstance(guess, str) and not is_experts(module) else other
        if place.name.endswith("_bias"):
            return "not a linear layer"
        if reason := self._reasons[place.module] or (names.is_tied(place.name) and "tied"):
            return reason
        if place.route is Route.REARRANGED:
            return _REARRANGED
        transposed = names.is_transposed_in_file(place, key, tensor.array.shape)
        if place.expert is not None:
            return Packing(tensor, (key,))
        if "weight" in packable_weights(module):
            return Packing(tensor, (names.linear_key(place.name, key) or key,), transposed)
        if names.skeleton.config.model_type == "gpt_oss":
            return Packing(tensor, (key,), transposed, GPT_OSS)
        if not fits_compressed_tensors(module):
            return "no layout holds these experts"
        return Packing(tensor, names.expert_keys(place.name), transposed)

    def experts_of(self, key: str) -> str | None:
        if (place := self.names.place(key)) is None:
            return self._guessed.experts_of(key)
        is_weight = is_experts(self.names.module(place.module)) and "_bias" not in place.name
        return place.module if is_weight else None

    def settings(self, selection: Selection) -> Settings:
        if selection.is_gpt_oss():
            return self._guessed.settings(selection)
        base = settings.compressed_tensors()
        return true_settings(self.names, base, selection.packed_keys(), selection.kept)


def built_architecture(file: Path, guessed: GuessedArchitecture) -> BuiltArchitecture:
    """Raises ValueError if transformers cannot build the model of this config.json."""
    return BuiltArchitecture(Names(skeleton_of(file, read_config(file, {})[0])), guessed)
