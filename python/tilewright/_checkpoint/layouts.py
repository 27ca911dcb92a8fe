"""How each writer of checkpoints names and stores the parts of an MX tensor, a row each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import ml_dtypes
import numpy as np

from tilewright._formats import FORMATS, Format
from tilewright._types import Array

if TYPE_CHECKING:
    import torch

Bytes = TypeVar("Bytes", Array, "torch.Tensor")

MAX_MX_AXES = 12
"""As for every operator."""

PACKED = ("U8", "I8", "F4")
E8M0 = ("U8", "F8_E8M0")
E4M3 = ("F8_E4M3",)
E5M2 = ("F8_E5M2",)


@dataclass(frozen=True)
class Part:
    ending: str
    """Of its key. What comes before, the *stem*, is the same for all parts of a tensor."""
    dtypes: tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    """Of safetensors files."""

    format: Format
    name_ending: str
    """Follows the stem in the name that the whole tensor gets."""
    data: Part
    scale: Part
    tensor_scale: Part | None = None
    tensor_scale_divides: bool = False
    has_block_axis: bool = False
    """Whether the data is [..., N, blocks, bytes] and not [..., N, bytes]."""
    has_lookalikes: bool = False
    """Whether other formats have the same keys and dtypes, so that only the shapes tell."""
    refused: tuple[str, ...] = ()
    """The endings of further parts that would change the values, and that we cannot apply."""

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(filter(None, (self.data, self.scale, self.tensor_scale)))

    def keys(self, weight: str) -> tuple[str, ...]:
        """Of the data, the block scales and, if the format has one, the tensor scale."""
        stem = weight.removesuffix(self.name_ending)
        return tuple(stem + part.ending for part in self.parts)

    def dealt_out(
        self, weights: Sequence[str], data: Bytes, scale: Bytes, tensor_scale: Bytes | None = None
    ) -> dict[str, Bytes]:
        """What to store for `weights`, which take equal runs of the rows [..., N, bytes].

        The parts are an MXTensor's, as uint8, and come back in the dtypes that files have.
        `tensor_scale` multiplies and broadcasts against the rows, and must not vary in a run.
        """
        if self.has_block_axis:
            (weight,) = weights
            blocks = data.reshape(*scale.shape, -1)
            return dict(zip(self.keys(weight), (blocks, scale), strict=True))
        runs = [
            _as_stored(whole, part).reshape(len(weights), -1, whole.shape[-1])
            for whole, part in ((data, self.data), (scale, self.scale))
        ]
        if tensor_scale is not None:
            factors = _one_for_each(weights, tensor_scale, tuple(data.shape[:-1]))
            runs.append(1 / factors if self.tensor_scale_divides else factors)
        return {
            key: run[place]
            for place, weight in enumerate(weights)
            for key, run in zip(self.keys(weight), runs, strict=True)
        }


def _as_stored(raw: Bytes, part: Part) -> Bytes:
    """Loaders convert a tensor by value, so e4m3 numbers must not be stored as integers."""
    if part.dtypes != E4M3:
        return raw
    if isinstance(raw, np.ndarray):
        typed: Array = raw.view(ml_dtypes.float8_e4m3fn)
        return typed
    import torch

    return raw.view(torch.float8_e4m3fn)


def _one_for_each(weights: Sequence[str], tensor_scale: Bytes, rows: tuple[int, ...]) -> Bytes:
    """The tensor scale of each weight's run of the rows, as [weights, 1]."""
    if isinstance(tensor_scale, np.ndarray):
        by_row = np.broadcast_to(tensor_scale, rows).reshape(len(weights), -1)
    else:
        by_row = tensor_scale.expand(rows).reshape(len(weights), -1)
    for weight, factors in zip(weights, by_row, strict=True):
        if (factors != factors[0]).any():
            raise ValueError(f"{weight!r} must have one tensor scale for all its rows to be stored")
    return by_row[:, :1]


_GLOBAL_SCALE = Part("weight_global_scale", ("F32",))
_SCALE_2 = Part("weight_scale_2", ("F32", "BF16"))
TENSOR_SCALE_ENDINGS = (_GLOBAL_SCALE.ending, _SCALE_2.ending, "weight_tensor_scale")
"""The last is in the `state_dict` of our own layers, which is no checkpoint layout."""

_OFFSETS_AND_ORDER = ("weight_zero_point", "weight_g_idx")

# These are the layouts that we write.
GPT_OSS = Layout("e2m1", "", Part("_blocks", PACKED), Part("_scales", E8M0), has_block_axis=True)
COMPRESSED_TENSORS = Layout(
    "e2m1",
    "weight",
    Part("weight_packed", PACKED),
    Part("weight_scale", E8M0),
    refused=_OFFSETS_AND_ORDER,
)
COMPRESSED_LAYOUTS: dict[Format, Layout] = {
    "e2m1": COMPRESSED_TENSORS,
    "nvfp4": Layout(
        "nvfp4",
        "weight",
        Part("weight_packed", PACKED),
        Part("weight_scale", E4M3),
        _GLOBAL_SCALE,
        tensor_scale_divides=True,
        refused=_OFFSETS_AND_ORDER,
    ),
    "e4m3": Layout(
        "e4m3", "weight", Part("weight", E4M3), Part("weight_scale", E8M0), has_lookalikes=True
    ),
}
"""compressed-tensors' layout for each format that it has."""

LAYOUTS = (
    GPT_OSS,
    # gpt-oss, as it was first released.
    Layout("e2m1", "", Part(".blocks", PACKED), Part(".scales", E8M0), has_block_axis=True),
    # DeepSeek-V4's experts.
    Layout("e2m1", "weight", Part("weight", PACKED), Part("scale", E8M0)),
    # Quark and MiMo.
    Layout(
        "e2m1",
        "weight",
        Part("weight", ("U8", "F4")),
        Part("weight_scale", E8M0),
        refused=(*_OFFSETS_AND_ORDER, "pre_quant_scale"),
    ),
    *COMPRESSED_LAYOUTS.values(),
    # ModelOpt and Quark. After AWQ, a weight is right only for activations that are scaled first.
    Layout(
        "nvfp4",
        "weight",
        Part("weight", PACKED),
        Part("weight_scale", E4M3),
        _SCALE_2,
        has_lookalikes=True,
        refused=("pre_quant_scale",),
    ),
    # Others' MXFP8. Its lookalikes have a scale for each tile.
    Layout("e4m3", "weight", Part("weight", E4M3), Part("scale", E8M0), has_lookalikes=True),
    Layout("e5m2", "weight", Part("weight", E5M2), Part("scale", E8M0), has_lookalikes=True),
    Layout("e5m2", "weight", Part("weight", E5M2), Part("weight_scale", E8M0), has_lookalikes=True),
)


def weights_of(key: str) -> set[str]:
    """The weights whose data or block scales this key would be, in any layout."""
    return {
        key.removesuffix(part.ending) + layout.name_ending
        for layout in LAYOUTS
        for part in (layout.data, layout.scale)
        if key.endswith(part.ending)
    }


EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""The layers of one expert that make each of the fused weights, in the order of their rows."""


def keys_one_by_one(experts: str, fused: str, count: int) -> tuple[str, ...]:
    """compressed-tensors has no fused weights, and stores each expert's as linear layers."""
    parts = EXPERT_PARTS[fused]
    return tuple(f"{experts}.{expert}.{part}.weight" for expert in range(count) for part in parts)


@dataclass(frozen=True)
class GGUFLayout:
    """A row is a run of *groups*, each of some blocks' scales and then their codes.

    Byte j of a block's codes holds element j, and the one half a block after it.
    """

    format: Format
    blocks: int
    """In a group."""

    @property
    def elements(self) -> int:
        return self.blocks * FORMATS[self.format].block

    @property
    def nbytes(self) -> int:
        return FORMATS[self.format].row_bytes(self.elements)


GGUF_LAYOUTS = {39: GGUFLayout("e2m1", blocks=1), 40: GGUFLayout("nvfp4", blocks=4)}
"""By the number of the type, which older releases of the gguf package do not all know."""


def title(format: Format) -> str:
    """What a format is called where checkpoints are published."""
    description = FORMATS[format]
    return f"MXFP{description.bits}" if description.scale_type == "e8m0" else format.upper()


def tensor_scale_shapes(rows: tuple[int, ...]) -> str:
    """In words, the shapes that `for_each_matrix` takes."""
    return f"[], [1] or {list(rows[:-1])}" if len(rows) > 1 else "[] or [1]"


def for_each_matrix(stored: Array, rows: tuple[int, ...]) -> Array | None:
    """A float32 copy of a stored tensor scale, shaped as `mx_quantize` would for rows [..., N].

    It is None unless the checkpoint has one number in all, or one for each matrix of a stack. The
    latter is stored as [E], which as it stands would broadcast against N.
    """
    stack = rows[:-1]
    shape = (*stack, 1) if rows else ()
    if stored.size == 1:
        return np.full(shape, stored.astype(np.float32).item(), np.float32)
    if stored.shape in (stack, shape, (*shape, 1)):
        return np.array(stored, np.float32).reshape(shape)
    return None
