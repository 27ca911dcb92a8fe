"""The one rule for which layers are packed, in a model or in its checkpoint.

It goes by a module's name and widths, since those are all that a file tells.
"""

import re
from collections.abc import Iterable

from tilewright._checkpoint.layouts import BLOCK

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


def first_reason(reasons: dict[str, str], name: str) -> str | None:
    """That of the first pattern that matches the name."""
    return next((reason for pattern, reason in reasons.items() if re.match(pattern, name)), None)


def reason_bypassed(name: str) -> str | None:
    return first_reason(_BYPASSED, name)


def has_blocks(names: Iterable[str]) -> bool:
    return any(re.match(IN_A_BLOCK, name) for name in names)


def reason_to_keep(name: str, widths: Iterable[int], *, blocks_only: bool) -> str | None:
    """Why this linear layer, or these experts, stay dense. `widths` has each weight's K.

    `blocks_only` is for a model with numbered layers. Its heads, poolers and projectors have too
    many names to list, but all lie outside those layers.
    """
    if reason := first_reason(_SENSITIVE | _BYPASSED | _MISREAD, name):
        return reason
    if blocks_only and not re.match(IN_A_BLOCK, name):
        return "outside the layers"
    return f"K is not a multiple of {BLOCK}" if any(k % BLOCK for k in widths) else None
