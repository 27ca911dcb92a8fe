"""Tells a checkpoint's layers apart without PyTorch, by the names that transformers' models use."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from tilewright._checkpoint import settings
from tilewright._checkpoint.layouts import keys_one_by_one
from tilewright._checkpoint.rule import IN_A_BLOCK, first_reason, has_blocks, reason_to_keep
from tilewright._checkpoint.safetensors_file import MappedTensor
from tilewright._checkpoint.selection import Packing, Selection, Table
from tilewright._formats import Format

_TOKEN_EMBEDDING = r"(.*\.)?(embed_tokens|embed_in|tok_embeddings|word_embeddings|wte|shared)"
_TOKEN_HEAD = r"(.*\.)?(lm_head|embed_out)|output"
_TIE = "tie_word_embeddings"
_LANGUAGE_MODEL = "CausalLM|LMHead|ConditionalGeneration"
_UNKNOWN_TIES = "only transformers can tell how the model uses it"
_NOT_LINEAR = {
    r"(.*\.)?(wte|wpe|shared|[^.]*(emb|relative_\w*bias)[^.]*)$(?<!embed_out)": "embedding",
    r".*embed\w*(\.layers)?\.[0-9]+$": "embedding",
    r"(.*\.)?([^.]*[nN]orm[^.]*|ln(_\w+)?)$": "norm",
    r"(.*\.)?(wo_a|o_a_proj)$": "grouped projection",
}
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)$")
_LLAMA_4 = ("llama4", "llama4_text")
_CONV1D = r"(.*\.)?(c_attn|q_attn|c_fc|c_proj)$"
# Others, such as gpt_bigcode and gpt_neo, give those names to ordinary linear layers.
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


def guessable_types_file(embeddings: bool) -> Path:
    return Path(__file__).with_name(f"guessable_{'embeddings' if embeddings else 'types'}.txt")


@cache
def guessable_types(embeddings: bool = False) -> frozenset[str]:
    """The types of model for which these guesses are known to agree with transformers."""
    return frozenset(guessable_types_file(embeddings).read_text().splitlines()[1:])


def _block(name: str) -> str:
    """Such as `transformer.h.3.`."""
    return numbered[0] if (numbered := re.match(IN_A_BLOCK, name)) else ""


def _is_fused(tensor: MappedTensor) -> bool:
    return tensor.array.ndim == 3 and re.search("expert|moe", tensor.name) is not None


def _orientations(tensors: Mapping[str, MappedTensor]) -> dict[str, set[bool]]:
    """Whether each block's GPT-2 layers are [K, N], where shapes tell: `c_attn` has more outputs
    than inputs, and a bias has one element for each output."""
    seen = defaultdict(set)
    for name, tensor in tensors.items():
        module, shape = name.removesuffix(".weight"), tensor.array.shape
        if len(shape) == len(set(shape)) == 2 and re.match(_CONV1D, module):
            if bias := tensors.get(f"{module}.bias"):
                seen[_block(name)].add(bias.array.size == shape[1])
            elif module.endswith("c_attn"):
                seen[_block(name)].add(shape[0] < shape[1])
    return seen


class GuessedArchitecture:
    """`format` is that of the linear layers, whose blocks must fit."""

    def __init__(
        self, tensors: Mapping[str, MappedTensor], config: Mapping[str, Any], format: Format
    ) -> None:
        kind = config.get("model_type")
        self._model_type = kind if isinstance(kind, str) else None
        self._has_own_code = "auto_map" in config
        self.tensors, self.format = tensors, format
        self._orientations = _orientations(tensors)
        self._has_blocks = has_blocks(
            name.rpartition(".")[0] for name, tensor in tensors.items() if tensor.array.ndim >= 2
        )
        self._embeddings, self._heads = self._stored(_TOKEN_EMBEDDING), self._stored(_TOKEN_HEAD)
        self._is_tied = self._guess_tie(config)
        self.is_sure = self._is_known(guessable_types())
        """If not, transformers may know the layers by other names, and is kept out."""

    def _guess_tie(self, config: Mapping[str, Any]) -> bool | None:
        """Whether the head is tied to the token embedding. It is None unless that is plain."""
        if len(self._embeddings) != 1 or len(self._heads) > 1:
            return None
        (embedding,) = self._embeddings
        alike = [t for t in self.tensors.values() if t.array.shape == embedding.array.shape]
        named = {tensor.name for tensor in (embedding, *self._heads)}
        others = [t for t in alike if t.name not in named and not re.match(IN_A_BLOCK, t.name)]
        if others or embedding.name.endswith("shared.weight"):
            return None  # More modules may be tied to it.
        parts = [part for part in (config, *config.values()) if isinstance(part, Mapping)]
        stated = {bool(part[_TIE]) for part in parts if _TIE in part}
        if self._heads:
            return stated.pop() if _TIE in config and len(stated) == 1 else None
        # Older configs leave the setting out where it is true.
        classes = config.get("architectures")
        has_head = not classes or re.search(_LANGUAGE_MODEL, str(classes))
        return True if has_head and False not in stated else None

    def _is_known(self, types: frozenset[str]) -> bool:
        """A model that brings its own code has its layers under their stored names."""
        return self._model_type is None or self._model_type in types or self._has_own_code

    def names_tell_enough(self, embeddings: bool) -> bool:
        """Whether transformers has nothing to add, about the embeddings too if those are packed."""
        if self._model_type is None:
            return True
        tensors = self.tensors.values()
        if any(_is_fused(tensor) and not self._fused_packing(tensor) for tensor in tensors):
            return False
        is_listed = self._model_type in guessable_types(embeddings)
        return is_listed and (self._is_tied is not None or not embeddings)

    def _is_conv1d(self, tensor: MappedTensor) -> bool:
        if not re.match(_CONV1D, tensor.name.removesuffix(".weight")):
            return False
        if len(seen := self._orientations[_block(tensor.name)]) == 1:
            return True in seen
        if self._model_type is None:
            raise ValueError(
                f"{tensor.file}: {tensor} is [K, N] in GPT-2 and [N, K] in other models; "
                "a config.json with a model_type must be beside it"
            )
        return self._model_type in _CONV1D_MODELS

    def _fused_packing(self, tensor: MappedTensor) -> Packing | None:
        """Shapes do not tell which axis is K, so only models that we know have theirs packed."""
        if fused := _FUSED_EXPERTS.match(tensor.name):
            if self._model_type == "gpt_oss":
                return Packing(tensor, (tensor.name,), transposed=True, is_gpt_oss=True)
            if self._model_type in _LLAMA_4:
                keys = keys_one_by_one(fused[1], fused[2], len(tensor.array))
                return Packing(tensor, keys, transposed=True)
        return None

    def packing(self, tensor: MappedTensor) -> Packing | str:
        module, _, leaf = tensor.name.rpartition(".")
        if not tensor.array.size:
            return "empty"
        if _is_fused(tensor):
            if (packing := self._fused_packing(tensor)) is None:
                return "fused experts"
        elif tensor.array.ndim > 2 or leaf != "weight":
            return "not a linear layer"
        elif reason := first_reason(_NOT_LINEAR, module):
            return reason
        else:
            packing = Packing(tensor, (tensor.name,), self._is_conv1d(tensor))
        widths = packing.rows.shape[-1:]
        reason = reason_to_keep(module, widths, blocks_only=self._has_blocks, format=self.format)
        return reason or packing

    def experts_of(self, key: str) -> str | None:
        return fused[1] if (fused := _FUSED_EXPERTS.match(key)) else settings.experts_of(key)

    def _stored(self, pattern: str) -> list[MappedTensor]:
        """The weights of the modules outside the numbered layers that match this pattern."""
        return [
            tensor
            for name, tensor in self.tensors.items()
            if re.fullmatch(rf"(?!{IN_A_BLOCK})({pattern})\.weight", name)
            if tensor.array.ndim == 2 and tensor.array.size
        ]

    def tables(self) -> list[Table]:
        found = (*self._embeddings, *self._heads)
        if self._is_tied is None or not self._is_known(guessable_types(embeddings=True)):
            return [Table(tensor.name, (tensor,), _UNKNOWN_TIES) for tensor in found]
        if self._is_tied:
            return [Table(found[0].name, found)]
        return [Table(tensor.name, (tensor,)) for tensor in found]

    def _is_misread(self, selection: Selection, formats: Mapping[str, Format]) -> bool:
        """Whether transformers would load the checkpoint with wrong weights."""
        if self._model_type in _LLAMA_4:  # transformers makes linear layers of its experts.
            loses_experts = any(map(self.experts_of, selection.kept))
        else:
            unread = [key for key, format in formats.items() if format != "e2m1"]
            loses_experts = any(map(settings.experts_of, [*selection.kept, *unread]))
        has_conv1d = any(p.transposed and p.rows.ndim == 2 for p in selection.packed.values())
        return loses_experts or has_conv1d or bool(self._is_tied and selection.tables)

    def settings(self, selection: Selection, formats: Mapping[str, Format]) -> settings.Settings:
        if selection.is_gpt_oss:
            return settings.gpt_oss(
                dict.fromkeys(filter(None, map(self.experts_of, selection.kept)))
            )
        has_embedding = any(tensor.name in selection.tables for tensor in self._embeddings)
        modules = settings.formats_of_modules(formats)
        schemes = settings.compressed_tensors(modules, has_embedding=has_embedding)
        dense = settings.modules_of(selection.kept, one_expert=False)
        standard = settings.ignoring(schemes, dense, settings.modules_of(formats, one_expert=True))
        is_safe = self.is_sure and not self._is_misread(selection, formats)
        return standard if is_safe else settings.closed_to_transformers(standard)
