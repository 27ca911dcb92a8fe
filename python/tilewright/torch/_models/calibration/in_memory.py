"""Calibrates the layers that `quantize_` is about to replace, whose originals are in the model."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from rich.console import Console
from torch import nn

from tilewright._checkpoint.rule import fused_group
from tilewright._mx import MXTensor
from tilewright.torch._models.calibration.layer import Layer, Matrix
from tilewright.torch._models.calibration.progress import Progress
from tilewright.torch._models.calibration.samples import TEXTS, own_samples
from tilewright.torch._models.calibration.steps import calibrate, stages_for
from tilewright.torch._models.choice import is_transformers_model
from tilewright.torch._models.dense import expert_gate, weights_in
from tilewright.torch._models.sampling import is_causal

Weights = dict[str, list[MXTensor[torch.Tensor]]]


def model_to_run(whole: nn.Module, owners: list[nn.Module], samples: object) -> nn.Module:
    """Checks the `calibrate` of `quantize_`. `whole` is the model that holds the layers."""
    if isinstance(samples, torch.Tensor):
        if not samples.ndim or not samples.numel():
            shape = list(samples.shape)
            raise ValueError(f"quantize_: calibrate must be a batch of inputs, got shape {shape}")
        return whole
    if not isinstance(samples, bool):
        raise TypeError(
            "quantize_: calibrate must be a bool or a tensor of inputs, such as a tokenizer's "
            f"input_ids, got {type(samples).__name__}"
        )
    writers = [m for m in (whole, *owners) if is_transformers_model(type(m)) and is_causal(m)]
    if not writers:
        raise ValueError(
            f"quantize_: {type(whole).__name__} is no causal language model, so it cannot sample "
            "its own text; pass a batch of its inputs as calibrate"
        )
    return writers[0]


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _read(module: nn.Module, matrix: Matrix) -> torch.Tensor:
    whole = list(weights_in(module).values())[matrix.weight].detach()
    return whole if matrix.expert is None else whole[matrix.expert]


def calibrated(
    runner: nn.Module,
    part: nn.Module,
    plain: Weights,
    samples: torch.Tensor | None,
    bits: float | None,
) -> Weights:
    """Improves the `plain` weights of layers of `part`, by running `runner`, which holds them."""
    layers = []
    for name, weights in plain.items():
        module = part.get_submodule(name)
        read, gate = partial(_read, module), expert_gate(module)
        layers.append(Layer(name, fused_group(name), module, weights, read, gate))
    device = next(runner.parameters()).device
    if device.type == "meta":
        raise ValueError("quantize_: a model on the meta device has no weights to calibrate")
    progress = Progress(stages_for(samples is None, bits), Console(stderr=True))
    with _evaluating(runner), progress:
        if samples is None:
            samples = own_samples(runner, TEXTS, progress.of("sampling text"))
        unreached = calibrate(runner, layers, samples.detach().to(device), bits, progress)
    if unreached:
        others = f" and {len(unreached) - 1} more" if len(unreached) > 1 else ""
        warnings.warn(
            f"quantize_: the samples never reach {unreached[0].name}{others}, so those weights are "
            "rounded to nearest",
            stacklevel=3,
        )
    return {layer.name: layer.weights for layer in layers}
