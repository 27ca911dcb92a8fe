"""The steps of a calibration, which the command and `quantize_` share."""

import torch
from torch import nn

from tilewright.torch._models.calibration.budget import choose_wide_layers, widen
from tilewright.torch._models.calibration.fitting import fit_layers
from tilewright.torch._models.calibration.harm import measure_harm
from tilewright.torch._models.calibration.layer import Layer
from tilewright.torch._models.calibration.progress import Progress, Stage


def stages_for(samples_itself: bool, bits: float | None) -> list[Stage]:
    wanted: dict[Stage, bool] = {
        "sampling text": samples_itself,
        "rounding layers": True,
        "weighing layers": bits is not None,
        "widening layers": bits is not None,
    }
    return [stage for stage, is_wanted in wanted.items() if is_wanted]


def calibrate(
    model: nn.Module,
    layers: list[Layer],
    head: Layer | None,
    samples: torch.Tensor,
    bits: float | None,
    progress: Progress,
) -> list[Layer]:
    """Improves each layer's `weights`, and returns the layers that keep their plain rounding.

    `head` is given if that is to be packed too. It keeps its format, and takes none of the `bits`.
    """
    total = sum(layer.size for layer in layers)
    wanted = layers if head is None else [*layers, head]
    unreached = fit_layers(model, layers, wanted, samples, progress.of("rounding layers", total))
    if set(unreached).issuperset(layers):
        raise ValueError("the samples reach none of the layers, so there is nothing to calibrate")
    if bits is None:
        return unreached
    harm = measure_harm(model, layers, samples, progress.of("weighing layers"))
    wide = choose_wide_layers(harm, bits)
    for layer in wide:
        widen(layer)
    if wide:  # Plain MXFP8 can do as much harm as 4 bits with GPTQ.
        fit_layers(model, layers, wide, samples, progress.of("widening layers", total))
    return unreached
