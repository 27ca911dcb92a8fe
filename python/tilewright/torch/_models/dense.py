"""Recognises the dense modules that MXLinear can stand in for."""

import sys
from typing import Any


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
