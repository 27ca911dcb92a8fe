"""Recognises the dense modules that MXLinear and MXExperts can stand in for."""

import itertools
import math
import sys
from typing import Any

import torch

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")
EXPERT_BIASES = ("gate_up_proj_bias", "down_proj_bias")


def _runs_as(module: Any, source: str, name: str) -> bool:
    """A subclass may have a `forward` of its own. A class that is not imported has no instances."""
    kind = getattr(sys.modules.get(source), name, None)
    return kind is not None and isinstance(module, kind) and type(module).forward is kind.forward


def linear_weight(module: Any) -> Any:
    """[N, K], or None for a module that is not just a product and a bias."""
    falcon = "transformers.models.falcon.modeling_falcon"
    if _runs_as(module, "torch.nn", "Linear") or _runs_as(module, falcon, "FalconLinear"):
        return module.weight
    return module.weight.T if _runs_as(module, "transformers.pytorch_utils", "Conv1D") else None


def overflows_float16(model: Any, name: str) -> bool:
    """Whether transformers runs this layer of a float16 model in float32, as it does T5's `wo`.

    A packed layer would return float16, and the model would clamp the Inf without a word.
    """
    kept = getattr(model, "_keep_in_fp32_modules", None) or ()
    return any(f".{part}." in f".{name}." for part in kept)


def expert_weights(module: Any) -> list[Any]:
    """[E, 2 I, H] and [E, H, I]."""
    weights = [getattr(module, name) for name in EXPERT_WEIGHTS]
    return [weight.mT for weight in weights] if module.is_transposed else weights


def expert_biases(module: Any) -> list[Any]:
    biases = (getattr(module, name, None) for name in EXPERT_BIASES)
    return [None if bias is None else bias.detach() for bias in biases]


def _first_of(module: Any, names: tuple[str, ...], default: float) -> float:
    found = (getattr(module, name, None) for name in names)
    return next((float(value) for value in found if isinstance(value, int | float)), default)


def expert_settings(module: Any) -> dict[str, Any] | None:
    """The keywords with which MXExperts computes what these experts of transformers do, if any.

    Models differ in their gated activation and do not declare it, so we try it on some numbers.
    """
    names = set(module.state_dict()) if hasattr(module, "_apply_gate") else set()
    if names - set(EXPERT_BIASES) != set(EXPERT_WEIGHTS) or not hasattr(module, "is_transposed"):
        return None
    if getattr(module, "has_post_expert_norm", False):
        return None
    alpha = _first_of(module, ("alpha", "swiglu_alpha"), 1.0)
    limit = _first_of(module, ("limit", "swiglu_limit"), math.inf)
    width = expert_weights(module)[0].shape[1]
    spiral = torch.arange(4 * width, dtype=torch.float32, device="cpu")
    probe = (spiral.sin() * (spiral % 13 - 2).exp2()).view(4, width)  # up to 1024, past any limit
    wanted = module._apply_gate(probe.clone())
    for interleaved, up_offset in itertools.product((False, True), (0.0, 1.0)):
        gate, up = (probe[:, ::2], probe[:, 1::2]) if interleaved else probe.chunk(2, 1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        if torch.allclose(gate * (alpha * gate).sigmoid() * (up + up_offset), wanted, atol=1e-6):
            return {
                "interleaved": interleaved,
                "alpha": alpha,
                "limit": limit,
                "up_offset": up_offset,
            }
    return None
