"""Describes a checkpoint by the model that transformers builds from its config."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from torch import nn

from tilewright._checkpoint import settings
from tilewright._checkpoint.guessed_architecture import GuessedArchitecture
from tilewright._checkpoint.layouts import COMPRESSED_LAYOUTS
from tilewright._checkpoint.safetensors_file import MappedTensor
from tilewright._checkpoint.selection import Packing, Selection, Table
from tilewright._checkpoint.settings import Settings
from tilewright._formats import Format
from tilewright.torch._models.choice import reasons_to_keep
from tilewright.torch._models.config import read_config, skeleton_of
from tilewright.torch._models.dense import EXPERT_BIASES, packable_weights
from tilewright.torch._models.embedding_choice import TokenMatrix, token_matrices
from tilewright.torch._models.names import Names, Place, Route, usual_keys

_REARRANGED = "transformers rearranges it on loading"


def is_experts(module: nn.Module) -> bool:
    """Whether it holds fused experts, of whatever kind."""
    is_fused = any(weight.ndim == 3 for weight in module.parameters(recurse=False))
    return is_fused and "Expert" in type(module).__name__


def fits_compressed_tensors(experts: nn.Module) -> bool:
    """No library reads experts with biases, or with interleaved rows, in that layout."""
    has_bias = any(getattr(experts, name, None) is not None for name in EXPERT_BIASES)
    return not has_bias and getattr(experts, "is_concatenated", True)


def _has_embedding(names: Names, keys: Iterable[str]) -> bool:
    places = filter(None, map(names.place, keys))
    return any(isinstance(names.module(place.module), nn.Embedding) for place in places)


def _is_read_rightly(names: Names, key: str, format: Format) -> bool:
    """Whether transformers gets this packed weight's values from compressed-tensors' layout."""
    if (place := names.place(key)) is None:
        return True  # Nothing in the model waits for it.
    if names.is_tied(place.name):
        return False  # It ties the codes, and leaves the other module without their scales.
    if place.route is Route.STACKED:
        return format == "e2m1"  # It drops NVFP4's tensor scale, and misreads MXFP8's scales.
    if place.route is not Route.RENAMED or format not in COMPRESSED_LAYOUTS:
        return names.reads_packed(key)
    layout = COMPRESSED_LAYOUTS[format]
    wanted = dict.fromkeys(layout.keys(place.name), True)
    found = [names.renamed(part, wanted) for part in layout.keys(key)]
    is_supported = isinstance(names.module(place.module), nn.Linear | nn.Embedding)
    return is_supported and found == [(name, None) for name in wanted]


def true_settings(
    names: Names,
    base: Settings,
    packed: Mapping[str, Format],
    dense: Collection[str],
    otherwise_quantized: Iterable[str] = (),
) -> Settings:
    """Makes compressed-tensors' settings hold for these keys, under every name that loaders use.

    `packed` has the format of each packed weight, by the key that the weight would have if dense.
    """
    quantized = [*packed, *otherwise_quantized]
    modules = {place.module for place in map(names.place, quantized) if place}
    stored = settings.modules_of(dense, one_expert=False)
    kinds = (nn.Linear, nn.Embedding) if _has_embedding(names, quantized) else nn.Linear
    built = [
        name
        for name, module in names.modules.items()
        if name not in modules and (isinstance(module, kinds) or is_experts(module))
    ]
    never = {*modules, *settings.modules_of(quantized, one_expert=True)}
    result = settings.ignoring(base, [*built, *stored], never)
    is_read = all(_is_read_rightly(names, key, format) for key, format in packed.items())
    is_read &= all(map(names.reads_dense, dense))
    return result if is_read else settings.closed_to_transformers(result)


def standard_settings(
    names: Names, packed: Mapping[str, Format], dense: Collection[str]
) -> Settings:
    """The whole `quantization_config` for weights in compressed-tensors' layouts.

    `packed` is as for `true_settings`. It has a tied pair once, as the checkpoint does.
    """
    formats = settings.formats_of_modules(packed)
    formats |= {p.module: format for key, format in packed.items() if (p := names.place(key))}
    base = settings.compressed_tensors(formats, has_embedding=_has_embedding(names, packed))
    return true_settings(names, base, packed, dense)


class BuiltArchitecture:
    """For tensors that are no part of the model, such as draft layers, it relies on `guessed`."""

    def __init__(self, names: Names, guessed: GuessedArchitecture) -> None:
        self.names, self._guessed = names, guessed
        self._reasons = reasons_to_keep(names.skeleton, guessed.format)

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
            return Packing(tensor, (key,), transposed, is_gpt_oss=True)
        if not fits_compressed_tensors(module):
            return "no layout holds these experts"
        return Packing(tensor, names.expert_keys(place.name), transposed)

    def experts_of(self, key: str) -> str | None:
        if (place := self.names.place(key)) is None:
            return self._guessed.experts_of(key)
        is_weight = is_experts(self.names.module(place.module)) and "_bias" not in place.name
        return place.module if is_weight else None

    def _table(self, matrix: TokenMatrix, places: Mapping[str, Place]) -> Table | None:
        """None if the checkpoint lacks the matrix. `places` has every stored matrix's."""
        names = self.names
        held = {k: p for k, p in places.items() if names.module(p.module) in matrix.layers}
        if not held:
            return None
        source = names.tied_with(next(iter(held.values())).name)[0]
        keys = sorted(held, key=lambda key: held[key].name != source)
        stored = tuple(self._guessed.tensors[key] for key in keys)
        if any(place.route is not Route.RENAMED for place in held.values()):
            return Table(keys[0], stored, _REARRANGED)
        is_stored = held[keys[0]].name == source
        usual = keys[0] if is_stored else usual_keys(names.skeleton, [source])[source]
        return Table(names.linear_key(source, usual) or keys[0], stored, matrix.reason_to_keep)

    def tables(self) -> list[Table]:
        matrices = (key for key, t in self._guessed.tensors.items() if t.array.ndim == 2)
        places = {key: place for key in matrices if (place := self.names.place(key))}
        found = (self._table(matrix, places) for matrix in token_matrices(self.names.skeleton))
        return list(filter(None, found))

    def settings(self, selection: Selection, formats: Mapping[str, Format]) -> Settings:
        if selection.is_gpt_oss:
            return self._guessed.settings(selection, formats)
        return standard_settings(self.names, formats, selection.kept)


def built_architecture(file: Path, guessed: GuessedArchitecture) -> BuiltArchitecture:
    """Raises ValueError if transformers cannot build the model of this config.json."""
    return BuiltArchitecture(Names(skeleton_of(file, read_config(file, {})[0])), guessed)
