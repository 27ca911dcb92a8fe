"""The one rule for which layers are packed and how, in a model or in its checkpoint.

It goes by a module's name and widths, since those are all that a file tells.
"""

import re
from collections.abc import Iterable
from typing import Literal, TypeAlias

from tilewright._formats import FORMATS, Format
from tilewright._mx import Rounding

ModelFormat: TypeAlias = Literal["mxfp4", "nvfp4", "mxfp8"]

MODEL_FORMATS: dict[str, Format] = {"mxfp4": "e2m1", "nvfp4": "nvfp4", "mxfp8": "e4m3"}
"""From the name under which models are published to MXTensor's."""
EMBEDDING_FORMAT: Format = "e4m3"
"""Of the token embedding and the head, which lose too much in 4 bits."""
WIDE_FORMAT: Format = "e4m3"
"""Of the layers on which a budget of bits is spent."""

IN_A_BLOCK = r"(.*\.)?[0-9]+\."
"""Matches the start of a name inside one of a model's numbered layers."""
HEAD = r"(.*\.)?(lm_heads?|embed_out|head|classifier|score)(\.|$)|output(\.|$)"

# The model uses the weights of these layers without calling them.
_BYPASSED = {
    r"(.*\.)?dt_proj$": "Mamba's time step",
    r"(.*\.)?blocks\.[0-9]+\.(attention\.output|feed_forward\.value)$": "RWKV rescales it",
}
# transformers takes the word for the tensor's own name when it dequantises, and loses the layer.
_MISREAD = {r".*weight(\.|$)": "its name misleads transformers"}
# These would run, but rounding costs the most here and saves the least.
_SENSITIVE = {
    HEAD: "output head",
    r"(.*\.)?(gate|router|shared_expert_gate)(\.|$)": "router",
    r"(.*\.)?lora_[AB](\.|$)": "adapter",
}

# The neighbours that vLLM joins into one layer, from its models' `packed_modules_mapping`.
_FUSED = {
    "wkv_wgate": r"(?<=compressor\.)(wkv|wgate|kv_proj|gate_proj)",
    "qkv_proj": r"[qkv]_proj|query|key|value|w?[qkv]",
    "gate_up_proj": r"gate_proj|up_proj|w1|w3",
    "qkv_a_proj": r"q_a_proj|kv_a_proj_with_mqa|kv_proj|wq_a|wkv",
    "in_proj_qkvz": r"in_proj_qkv|in_proj_z",
    "in_proj_ba": r"in_proj_[ba]",
}


def model_format(name: object, caller: str) -> Format:
    """MXTensor's name for the format that a user chose for a model."""
    if not isinstance(name, str) or name not in MODEL_FORMATS:
        names = ", ".join(map(repr, MODEL_FORMATS))
        raise ValueError(f"{caller}: format must be one of {names}, got {name!r}")
    return MODEL_FORMATS[name]


def rounding_for(format: Format, asked: Rounding | None = None) -> Rounding:
    """How a model's block scales are rounded in this format, unless the user `asked` otherwise.

    In MXFP4, "even" loses the least and is what compressed-tensors does. In MXFP8, a larger scale
    costs almost no precision, so we take "rceil", which never saturates a weight.
    """
    if FORMATS[format].scale_type == "e8m0":
        return asked or ("even" if format == "e2m1" else "rceil")
    if asked is not None:
        raise ValueError(
            "a scale rounding is for MXFP4 and MXFP8, whose scales are powers of two; "
            "NVFP4 searches for each block's best scale"
        )
    return "floor"  # It is the default of `mx_quantize`, which takes no other for NVFP4.


def require_calibration_options(
    format: Format, rounding: Rounding | None, bits: float | None
) -> None:
    if rounding is not None:
        raise ValueError("calibration searches for each block's scale, so it takes no rounding")
    if bits is None:
        return
    least, most = FORMATS[format].bits_per_value, FORMATS[WIDE_FORMAT].bits_per_value
    if least == most:
        raise ValueError("bits chooses layers for MXFP8, so it needs a format of 4 bits")
    if not least <= bits <= most:
        raise ValueError(f"bits must be from {least} to {most} for this format, got {bits}")


def fused_group(module: str) -> str:
    """A label that this layer shares with exactly those that vLLM fuses with it.

    They must have one format and one tensor scale. Each expert's gate and up projections are a
    group of their own, though all of a layer's experts must also have one format.
    """
    module = module.removesuffix(".base_layer")  # PEFT may have wrapped it.
    start = module.rfind(".") + 1
    for fused, members in _FUSED.items():
        if re.compile(members).fullmatch(module, start):
            return module[:start] + fused
    return module


def first_reason(reasons: dict[str, str], name: str) -> str | None:
    """That of the first pattern that matches the name."""
    return next((reason for pattern, reason in reasons.items() if re.match(pattern, name)), None)


def reason_bypassed(name: str) -> str | None:
    return first_reason(_BYPASSED, name)


def has_blocks(names: Iterable[str]) -> bool:
    return any(re.match(IN_A_BLOCK, name) for name in names)


def reason_too_ragged(widths: Iterable[int], format: Format) -> str | None:
    """Checkpoints hold only whole blocks. `widths` has each weight's K."""
    block = FORMATS[format].block
    return f"K is not a multiple of {block}" if any(k % block for k in widths) else None


def reason_to_keep(
    name: str, widths: Iterable[int], *, blocks_only: bool, format: Format = "e2m1"
) -> str | None:
    """Why this linear layer, or these experts, stay dense. `widths` has each weight's K.

    `blocks_only` is for a model with numbered layers. Its heads, poolers and projectors have too
    many names to list, but all lie outside those layers.
    """
    if reason := first_reason(_SENSITIVE | _BYPASSED | _MISREAD, name):
        return reason
    if blocks_only and not re.match(IN_A_BLOCK, name):
        return "outside the layers"
    return reason_too_ragged(widths, format)
