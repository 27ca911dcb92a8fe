"""Recognises the dense modules that a packed layer can replace."""

import inspect
import itertools
import math
import sys
from typing import Any, TypedDict

import torch
from torch import nn

from tilewright.torch._models.placeholder import Placeholder

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")
EXPERT_BIASES = ("gate_up_proj_bias", "down_proj_bias")


class Gate(TypedDict):
    """The keywords that describe the gated activation of an MXExperts."""

    interleaved: bool
    alpha: float
    limit: float
    up_offset: float


def loaded_class(source: str, name: str) -> Any:
    """None if its library is not imported. Then there are no instances to look for."""
    return getattr(sys.modules.get(source), name, None)


def _runs_as(module: nn.Module, source: str, name: str) -> bool:
    """A subclass may have a `forward` of its own."""
    kind = loaded_class(source, name)
    return kind is not None and isinstance(module, kind) and type(module).forward is kind.forward


def is_llama4_experts(module: nn.Module) -> bool:
    return _runs_as(module, "transformers.models.llama4.modeling_llama4", "Llama4TextExperts")


def is_transposed(module: nn.Module) -> bool:
    """Whether its weights are [..., K, N]."""
    is_conv1d = _runs_as(module, "transformers.pytorch_utils", "Conv1D")
    return is_conv1d or is_llama4_experts(module) or getattr(module, "is_transposed", False)


def _is_linear(module: nn.Module) -> bool:
    """Whether it is just a product and a bias."""
    return (
        _runs_as(module, "torch.nn", "Linear")
        or _runs_as(module, "transformers.models.falcon.modeling_falcon", "FalconLinear")
        or _runs_as(module, "transformers.pytorch_utils", "Conv1D")
    )


def _is_embedding(module: nn.Module) -> bool:
    """Whether it finds its rows with `nn.Embedding.forward`, whatever it then does with them.

    A `forward` that calls no `super` must read the weight itself, and would dequantise all of it.
    """
    if not isinstance(module, nn.Embedding) or module.max_norm is not None:
        return False
    weight = module._parameters.get("weight")
    if weight is None or isinstance(weight, Placeholder):
        return False
    forward = type(module).forward
    return forward is nn.Embedding.forward or "super" in inspect.unwrap(forward).__code__.co_names


def _first_of(module: nn.Module, names: tuple[str, ...], default: float) -> float:
    found = (getattr(module, name, None) for name in names)
    return next((float(value) for value in found if isinstance(value, int | float)), default)


def _gated(module: Any, gate_up: torch.Tensor) -> Any:
    if is_llama4_experts(module):
        gate, up = gate_up.chunk(2, 1)
        return module.act_fn(gate) * up
    return module._apply_gate(gate_up)


def expert_gate(module: nn.Module) -> Gate | None:
    """The keywords with which MXExperts computes what these experts of transformers do, if any.

    Models differ in their gated activation and do not declare it, so we try it on some numbers.
    """
    has_interface = hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")
    if not (has_interface or is_llama4_experts(module)):
        return None
    if set(module.state_dict()) - set(EXPERT_BIASES) != set(EXPERT_WEIGHTS):
        return None
    if getattr(module, "has_post_expert_norm", False):
        return None
    alpha = _first_of(module, ("alpha", "swiglu_alpha"), 1.0)
    limit = _first_of(module, ("limit", "swiglu_limit"), math.inf)
    width = as_rows(module, module.get_parameter(EXPERT_WEIGHTS[0])).shape[1]
    spiral = torch.arange(4 * width, dtype=torch.float32, device="cpu")
    probe = (spiral.sin() * (spiral % 13 - 2).exp2()).view(4, width)  # It reaches past any limit.
    wanted = _gated(module, probe.clone())
    for interleaved, up_offset in itertools.product((False, True), (0.0, 1.0)):
        gate, up = (probe[:, ::2], probe[:, 1::2]) if interleaved else probe.chunk(2, 1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        if torch.allclose(gate * (alpha * gate).sigmoid() * (up + up_offset), wanted, atol=1e-6):
            return Gate(interleaved=interleaved, alpha=alpha, limit=limit, up_offset=up_offset)
    return None


def as_rows(module: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """A view of one of the module's weights as [..., N, K]. It also turns that back."""
    return weight.mT if is_transposed(module) else weight


def weights_in(module: nn.Module) -> dict[str, torch.Tensor]:
    """By name, as [..., N, K], for a module that a packed layer can replace."""
    names = ("weight",) if hasattr(module, "weight") else EXPERT_WEIGHTS
    return {name: as_rows(module, getattr(module, name)) for name in names}


def packable_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """The same for any module. There are none if no packed layer can replace it."""
    is_packable = _is_linear(module) or _is_embedding(module) or expert_gate(module)
    return weights_in(module) if is_packable else {}


def overflows_float16(model: nn.Module, name: str) -> bool:
    """Whether transformers runs this layer of a float16 model in float32, as it does T5's `wo`.

    A packed layer would return float16, and the model would clamp the Inf without a word.
    """
    kept = getattr(model, "_keep_in_fp32_modules", None) or ()
    return any(f".{part}." in f".{name}." for part in kept)
