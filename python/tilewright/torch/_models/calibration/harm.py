"""Estimates how much each layer's rounding changes the model's results.

Rounding moves a layer's output at each token by some d. With g the gradient there of the log
probability of a token that the model itself draws, the KL divergence grows by the mean of
(g . d)^2 / 2. One backward pass gives that for all layers at once. For a model without logits, g
is the gradient of a random projection of its result, and the estimate is of the squared error.
"""

from collections.abc import Callable

import torch
from torch import nn

from tilewright.torch._models.calibration.layer import Layer, as_original, running_as
from tilewright.torch._models.calibration.samples import first_result, run

# A quarter of the samples is enough, and small batches keep the backward pass's memory small.
_SHARE_OF_SAMPLES = 4
_BATCHES = 8


def _random_objective(output: object, random: torch.Generator) -> torch.Tensor:
    result = first_result(output)
    if result is getattr(output, "logits", None) and result.shape[-1] > 1:
        log_odds = result.flatten(0, -2).log_softmax(1, dtype=torch.float32)
        bounds = log_odds.detach().exp().cumsum(1)
        draws = torch.rand(len(bounds), 1, generator=random).to(bounds) * bounds[:, -1:]
        return torch.gather(log_odds, 1, torch.searchsorted(bounds, draws)).sum()
    return (result * torch.randn(result.shape, generator=random).to(result)).sum()


@torch.enable_grad()
def measure_harm(
    model: nn.Module, layers: list[Layer], samples: torch.Tensor, advance: Callable[[float], None]
) -> dict[Layer, float]:
    """Only the ratios mean anything. `advance` hears each further share of the work."""
    dials: list[tuple[Layer, torch.Tensor]] = []

    def forward(layer: Layer, *arguments: torch.Tensor) -> torch.Tensor:
        """Adds d times a zero for each token. That zero's gradient is g . d."""
        out = layer.compute(layer.times_rounded, *arguments)
        with torch.no_grad():
            change = out - as_original(layer, *arguments)
        dials.append((layer, out.new_zeros(*out.shape[:-1], 1, requires_grad=True)))
        return torch.addcmul(out, dials[-1][1], change)

    harm, random = dict.fromkeys(layers, 0.0), torch.Generator().manual_seed(0)
    chosen = torch.randperm(len(samples), generator=random)[::_SHARE_OF_SAMPLES]
    batches = samples[chosen].chunk(_BATCHES)
    for batch in batches:
        with running_as(layers, forward):
            objective = _random_objective(run(model, batch), random)
            zeros = [dial for _, dial in dials]
            slopes = torch.autograd.grad(objective, zeros, materialize_grads=True)
        for (layer, _), slope in zip(dials, slopes, strict=True):
            harm[layer] += slope.double().square().sum().item()
        dials.clear()
        advance(1 / len(batches))
    return harm
