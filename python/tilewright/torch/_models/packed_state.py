"""Sorts a model's `state_dict` into packed and dense weights, and checks it against the config."""

import re
from typing import Any

import torch

from tilewright._checkpoint.rule import IN_A_BLOCK
from tilewright._formats import FORMATS, Format
from tilewright._mx import MXTensor
from tilewright.torch._models.dense import EXPERT_WEIGHTS
from tilewright.torch._models.experts import MXExperts
from tilewright.torch._models.matrix import MATRIX_BUFFERS, PackedMatrix
from tilewright.torch._models.names import Names, Tensors


class PackedState:
    """Every weight is under the name that it has in the dense model.

    Args:
        state: What is worth saving of the `state_dict`, which has a tied weight only once.
    """

    def __init__(self, model: Any, state: Tensors) -> None:
        self.dense = dict(state)
        self.packed: dict[str, MXTensor[torch.Tensor]] = {}
        """Their parts are uint8, and a tensor scale has a value for each row."""
        self.ties: dict[str, str] = {}
        """The other names of tied weights, each with its name in `packed`."""
        matrices: dict[int, list[tuple[str, Format]]] = {}
        for module, layer in model.named_modules(remove_duplicate=False):
            if isinstance(layer, MXExperts):
                for leaf in EXPERT_WEIGHTS:
                    name = f"{module}.{leaf}"
                    keys = [f"{name}_{part}" for part in ("blocks", "scales", "tensor_scale")]
                    self._take(name, layer._formats[f"{leaf}_blocks"], keys)
            elif isinstance(layer, PackedMatrix):
                matrices.setdefault(id(layer.weight_packed), []).append((module, layer._format))
        for tied in matrices.values():
            stored = [(m, format) for m, format in tied if f"{m}.{MATRIX_BUFFERS[0]}" in state]
            for module, format in stored or tied:
                self._take(f"{module}.weight", format, [f"{module}.{b}" for b in MATRIX_BUFFERS])
            others = (f"{module}.weight" for module, _ in set(tied) - set(stored))
            self.ties |= dict.fromkeys(others, f"{stored[0][0]}.weight")

    def _take(self, name: str, format: Format, keys: list[str]) -> None:
        keys = keys if FORMATS[format].has_tensor_scale else keys[:2]
        if missing := [key for key in keys if key not in self.dense]:
            raise ValueError(f"save_pretrained: state_dict lacks {missing[0]!r}")
        data, scale, *factors = map(self.dense.pop, keys)
        data = data.view(torch.uint8).reshape(*scale.shape[:-1], -1)
        tensor_scale = factors[0] if factors else None
        self.packed[name] = MXTensor(
            data, scale.view(torch.uint8), format, tensor_scale=tensor_scale
        )

    def _loads_as(self, name: str, names: Names) -> str | None:
        """The packed weight that a loader would give this name."""
        return next((n for n in (name, *names.tied_with(name)) if n in self.packed), None)

    def require_a_fit(self, names: Names) -> None:
        """A loader builds the model from its config, and would misread or refuse anything else."""
        packed = self.packed.keys() | self.ties.keys()
        held = self.dense.keys() | packed
        differing = {name for name in held ^ names.state.keys() if re.match(IN_A_BLOCK, name)}
        faults = {name for name in differing if not names.is_dispensable(name)}
        faults |= packed - names.state.keys()
        faults |= {name for name in packed if not packed.issuperset(names.tied_with(name))}
        faults |= {name for name in self.ties if self._loads_as(name, names) != self.ties[name]}
        for name, tensor in self.dense.items():
            if tensor.shape != names.state.get(name, tensor).shape:
                faults.add(name)
        if faults:
            raise ValueError(
                f"save_pretrained: {min(faults)!r} is not as the config describes it, so the "
                "checkpoint would not load; bring the config up to date, unload any adapter, or "
                "save the model's state_dict()"
            )
