"""Calibrates the layers that `quantize_` is about to replace, whose originals are in the model."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from rich.console import Console
from torch import nn

from tilewright._adapter import dtype_name
from tilewright._checkpoint.rule import fused_group
from tilewright._mx import MXTensor
from tilewright.torch._models.calibration.layer import Layer, Matrix, head_layer, head_of
from tilewright.torch._models.calibration.progress import Progress
from tilewright.torch._models.calibration.samples import TEXTS, own_samples
from tilewright.torch._models.calibration.steps import calibrate, stages_for
from tilewright.torch._models.choice import is_transformers_model, whole_model
from tilewright.torch._models.dense import expert_gate, loaded_class, weights_in
from tilewright.torch._models.sampling import is_causal

Weights = dict[str, list[MXTensor[torch.Tensor]]]


def _model_that_takes(samples: torch.Tensor, part: nn.Module, whole: Any) -> nn.Module:
    shape = list(samples.shape)
    if not samples.ndim or not samples.numel():
        raise ValueError(f"quantize_: calibrate must be a batch of inputs, got shape {shape}")
    model: Any = whole
    if (peft_model := loaded_class("peft", "PeftModel")) and isinstance(model, peft_model):
        model = model.get_base_model()
    if not is_transformers_model(type(model)):
        return cast(nn.Module, model)
    if model.main_input_name != "input_ids":
        # Such as Whisper, whose decoder would need the text that goes with the sound.
        needs_a_text = model.config.is_encoder_decoder and model.can_generate()
        return cast(nn.Module, model.get_encoder() if needs_a_text else model)
    if samples.is_floating_point() and part is not whole:  # Such as images for a vision tower.
        return part
    if samples.is_floating_point() or samples.ndim < 2:
        raise ValueError(
            f"quantize_: {type(model).__name__} takes token ids [texts, tokens], but calibrate is "
            f"{dtype_name(samples.dtype)} {shape}; for other inputs, pass the part that takes them"
        )
    return cast(nn.Module, model)


def model_to_run(part: nn.Module, owners: list[nn.Module], samples: object) -> nn.Module:
    """Checks the `calibrate` of `quantize_`, and finds the model that takes or writes it."""
    whole = whole_model(part, owners)
    if isinstance(samples, torch.Tensor):
        return _model_that_takes(samples, part, whole)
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
    """Afterwards the model is as it was, even RWKV, which divides some weights when it first runs.

    A save would store those as they are, and loading would divide them again.
    """
    modes = {module: module.training for module in model.modules()}
    undivided: list[Any] = [m for m in modes if getattr(m, "layers_are_rescaled", None) is False]
    try:
        model.eval()
        yield
    finally:
        for rwkv in undivided:
            rwkv.train()._rescale_layers()
        for module, mode in modes.items():
            module.training = mode


def _read(originals: list[torch.Tensor], matrix: Matrix) -> torch.Tensor:
    whole = originals[matrix.weight]
    return whole if matrix.expert is None else whole[matrix.expert]


def calibrated(
    runner: nn.Module,
    part: nn.Module,
    plain: Weights,
    tables: Mapping[nn.Module, MXTensor[torch.Tensor]],
    samples: torch.Tensor | None,
    bits: float | None,
) -> Weights:
    """Improves the `plain` weights of layers of `part`, by running `runner`, which holds them.

    `tables` has the embeddings and heads that are to be packed. A head's bytes change in place.
    """
    layers = []
    for name, weights in plain.items():
        module = part.get_submodule(name)
        # They are taken now, since PEFT adds an adapter to the experts' weights while they run.
        originals = [weight.detach() for weight in weights_in(module).values()]
        read, gate = partial(_read, originals), expert_gate(module)
        layers.append(Layer(name, fused_group(name), module, weights, read, gate))
    head = head_of(runner)
    packed_head = head_layer(head, tables[head]) if head is not None and head in tables else None
    device = next(runner.parameters()).device
    if device.type == "meta":
        raise ValueError("quantize_: a model on the meta device has no weights to calibrate")
    if bits is not None and any(weight.is_inference() for weight in runner.parameters()):
        raise ValueError(
            "quantize_: bits needs gradients, so load the model outside torch.inference_mode()"
        )
    progress = Progress(stages_for(samples is None, bits), Console(stderr=True))
    with _evaluating(runner), progress:
        if samples is None:
            samples = own_samples(runner, TEXTS, progress.of("sampling text"))
        samples = samples.detach().to(device, copy=True)  # Autograd refuses an inference tensor.
        unreached = calibrate(runner, layers, packed_head, samples, bits, progress)
    if unreached:
        others = f" and {len(unreached) - 1} more" if len(unreached) > 1 else ""
        warnings.warn(
            f"quantize_: the samples never reach {unreached[0].name}{others}, so those weights are "
            "rounded to nearest",
            stacklevel=4,
        )
    return {layer.name: layer.weights for layer in layers}
