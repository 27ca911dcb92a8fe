"""Which weights of a checkpoint to quantise. A file does not say what kind of layer a tensor
belongs to, so this goes by the names that transformers' models use."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from tilewright._checkpoint.layouts import BLOCK, TENSOR_SCALE_ENDINGS
from tilewright._checkpoint.safetensors_file import MappedTensor
from tilewright._types import Array

_WIDE_FLOATS = ("F64", "F32", "F16", "BF16")

# Patterns for a module's name.
_IN_A_BLOCK = r"(.*\.)?[0-9]+\."
_HEAD = r"(.*\.)?(lm_heads?|embed_out)(\.|$)|(head|output|score|classifier)(\.|$)"
_ROUTER = r"(.*\.)?(gate|gate\.wg|shared_expert_gate|router(\..*)?)$"
_EMBEDDING = (
    r"(.*\.)?(wte|wpe|shared|[^.]*(emb|relative_\w*bias)[^.]*)$|.*embed\w*(\.layers)?\.[0-9]+$"
)
_NORM = r"(.*\.)?([^.]*[nN]orm[^.]*|ln(_\w+)?)$"
_TIME_STEP = r"(.*\.)?dt_proj$"  # Mamba multiplies with its weight, and never calls it
_GROUPED = r"(.*\.)?(wo_a|o_a_proj)$"  # DeepSeek-V4's: each group of rows has its own input
_EXPERT = r"(.*\.experts)\.[0-9]+\."
_CONV1D = r"(.*\.)?(c_attn|q_attn|c_fc|c_proj)$"

# Others, such as gpt_bigcode and gpt_neo, give those names to ordinary linear layers.
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


@dataclass(frozen=True)
class Layer:
    """A weight to quantise."""

    stored: MappedTensor
    transposed: bool
    """Whether it is stored as [K, N]."""

    @property
    def rows(self) -> Array:
        """[N, K]."""
        return self.stored.array.T if self.transposed else self.stored.array


@dataclass
class Selection:
    layers: dict[str, Layer] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)
    """Why each other weight of two or more axes stays as it is."""
    ignore: list[str] = field(default_factory=list)
    """The modules that stay, as compressed-tensors matches them."""


def _require_unquantised(tensor: MappedTensor) -> None:
    is_weight = re.search(r"(weight|weight_packed|[._]blocks)$", tensor.name)
    is_narrow = is_weight and tensor.dtype not in _WIDE_FLOATS and tensor.array.ndim >= 2
    is_tensor_scale = tensor.name.endswith(TENSOR_SCALE_ENDINGS)
    if is_narrow or is_tensor_scale or tensor.dtype.startswith(("F4", "F6_")):
        raise ValueError(f"{tensor.file}: is quantised already: it holds {tensor}")


def _block(name: str) -> str:
    """Such as `transformer.h.3.`."""
    return numbered[0] if (numbered := re.match(_IN_A_BLOCK, name)) else ""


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


def _is_transposed(tensor: MappedTensor, seen: set[bool], model_type: object) -> bool:
    if not re.match(_CONV1D, tensor.name.removesuffix(".weight")):
        return False
    if len(seen) == 1:
        return True in seen
    if model_type is None:
        raise ValueError(
            f"{tensor.file}: {tensor} is [K, N] in GPT-2 and [N, K] in other models; "
            "a config.json with a model_type must be beside it"
        )
    return model_type in _CONV1D_MODELS


def _reason_in_name(module: str, has_blocks: bool) -> str | None:
    for pattern, reason in (
        (_HEAD, "output head"),
        (_EMBEDDING, "embedding"),
        (_NORM, "norm"),
        (_ROUTER, "router"),
        (_TIME_STEP, "Mamba's time step"),
        (_GROUPED, "grouped projection"),
    ):
        if re.match(pattern, module):
            return reason
    # Embeddings and heads have too many names to list, but lie outside the numbered layers.
    return "outside the layers" if has_blocks and not re.match(_IN_A_BLOCK, module) else None


def _reason_in_shape(tensor: MappedTensor) -> str | None:
    if tensor.array.ndim == 3 and re.search("expert|moe", tensor.name):
        return "fused experts"
    if tensor.array.ndim > 2 or tensor.name.rpartition(".")[2] != "weight":
        return "not a linear layer"
    return None if tensor.array.size else "empty"


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    """The pattern stands for any run of whole parts of a name."""
    if not (found := [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")]):
        raise ValueError(f"--keep must name modules or weights of the checkpoint, got {pattern!r}")
    return found


def _pattern_for(module: str) -> str:
    """A loader may put a prefix such as `transformer.` before the stored name."""
    return rf"re:(.*\.)?{re.escape(module)}$"


def _keep_experts_alike(selection: Selection) -> None:
    """Loaders fuse a layer's experts, so all are packed or none."""
    mixed = {found[1] for name in selection.kept if (found := re.match(_EXPERT, name))}
    for name in list(selection.layers):
        if (found := re.match(_EXPERT, name)) and found[1] in mixed:
            del selection.layers[name]
            selection.kept[name] = "like the other experts"


def select(
    tensors: Mapping[str, MappedTensor], model_type: object, keep: Sequence[str]
) -> Selection:
    """`keep` holds shell patterns for further modules that stay."""
    for tensor in tensors.values():
        _require_unquantised(tensor)
    weights = {n: t for n, t in tensors.items() if t.dtype in _WIDE_FLOATS and t.array.ndim >= 2}
    asked = {name for pattern in keep for name in _matching(weights, pattern)}
    has_blocks = any(_block(name.rpartition(".")[0]) for name in weights)
    orientations = _orientations(tensors)

    selection = Selection()
    for name, tensor in weights.items():
        reason = _reason_in_shape(tensor) or _reason_in_name(name.rpartition(".")[0], has_blocks)
        if reason or name in asked:
            selection.kept[name] = reason or "--keep"
            continue
        layer = Layer(tensor, _is_transposed(tensor, orientations[_block(name)], model_type))
        if layer.rows.shape[1] % BLOCK:
            selection.kept[name] = f"K is not a multiple of {BLOCK}"
        else:
            selection.layers[name] = layer
    _keep_experts_alike(selection)

    # A tied head is not stored, and loaders rename routers, so those go by pattern.
    selection.ignore = ["lm_head", f"re:{_HEAD}", f"re:{_ROUTER}"]
    if has_blocks:
        selection.ignore.append(f"re:(?!{_IN_A_BLOCK})")
    selection.ignore += [
        _pattern_for(name.removesuffix(".weight"))
        for name, reason in selection.kept.items()
        if name.endswith(".weight") and reason not in ("router", "output head")
    ]
    return selection
