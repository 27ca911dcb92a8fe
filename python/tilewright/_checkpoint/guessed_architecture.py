"""Tells a checkpoint's layers apart without PyTorch, by the names that transformers' models use."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from tilewright._checkpoint import settings
from tilewright._checkpoint.layouts import GPT_OSS, keys_one_by_one
from tilewright._checkpoint.rule import IN_A_BLOCK, first_reason, has_blocks, reason_to_keep
from tilewright._checkpoint.safetensors_file import MappedTensor
from tilewright._checkpoint.selection import Packing, Selection

GUESSABLE_TYPES_FILE = Path(__file__).with_name("guessable_types.txt")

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


@cache
def guessable_types() -> frozenset[str]:
    """The types of model for which these guesses are known to agree with transformers."""
    return frozenset(GUESSABLE_TYPES_FILE.read_text().splitlines()[1:])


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
    """Unless `is_sure`, transformers may know its layers by other names, and is kept out."""

    def __init__(
        self, tensors: Mapping[str, MappedTensor], model_type: str | None, is_sure: bool
    ) -> None:
        self._model_type, self.is_sure = model_type, is_sure
        self._orientations = _orientations(tensors)
        self._has_blocks = has_blocks(
            name.rpartition(".")[0] for name, tensor in tensors.items() if tensor.array.ndim >= 2
        )
        self.has_unknown_experts = any(
            _is_fused(tensor) and not self._fused_packing(tensor) for tensor in tensors.values()
        )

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
                return Packing(tensor, (tensor.name,), transposed=True, layout=GPT_OSS)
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
        return reason_to_keep(module, widths, blocks_only=self._has_blocks) or packing

    def experts_of(self, key: str) -> str | None:
        return fused[1] if (fused := _FUSED_EXPERTS.match(key)) else settings.experts_of(key)

    def settings(self, selection: Selection) -> settings.Settings:
        dense_experts = dict.fromkeys(filter(None, map(self.experts_of, selection.kept)))
        if selection.is_gpt_oss():
            return settings.gpt_oss(dense_experts)
        dense = settings.modules_of(selection.kept, one_expert=False)
        packed = settings.modules_of(selection.packed_keys(), one_expert=True)
        standard = settings.ignoring(settings.compressed_tensors(), dense, packed)
        has_conv1d = any(p.transposed and p.rows.ndim == 2 for p in selection.packed.values())
        loses_experts = any(map(settings.experts_of, selection.kept)) or (
            self._model_type in _LLAMA_4 and dense_experts
        )
        if has_conv1d or loses_experts or not self.is_sure:
            return settings.closed_to_transformers(standard)
        return standard
