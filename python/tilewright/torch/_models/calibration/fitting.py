"""Runs GPTQ on every layer, in one forward pass of the model over all the samples.

Each matrix is fitted at the moment that the model first uses it, so the layers after it see its
rounding. This needs no knowledge of the architecture, and holds only one dense matrix, one Hessian
and the activations of that moment.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch import nn

from tilewright._formats import FORMATS
from tilewright._rounding import Feedback, fit_matrix
from tilewright.torch._models.calibration.hessian import feedback_from
from tilewright.torch._models.calibration.layer import Layer, Matrix, head_of, running_as
from tilewright.torch._models.calibration.samples import run


class _Fitter:
    def __init__(self, wanted: list[Layer], advance: Callable[[int], None]) -> None:
        self.fitted: dict[Layer, set[Matrix]] = {layer: set() for layer in wanted}
        self._called: set[Layer] = set()
        self._advance = advance
        self._latest_input: torch.Tensor | None = None
        self._feedback: Feedback | None = None

    def forward(self, layer: Layer, *arguments: torch.Tensor) -> torch.Tensor:
        product = partial(self._product, layer) if layer in self.fitted else layer.times_rounded
        out = layer.compute(product, *arguments)
        if layer not in self._called:
            self._called.add(layer)
            self._advance(layer.size)
        return out

    def _product(
        self, layer: Layer, matrix: Matrix, x: torch.Tensor, counts: torch.Tensor | None
    ) -> torch.Tensor:
        if matrix not in self.fitted[layer]:
            self.fit(layer, matrix, x, counts)
        return layer.times_rounded(matrix, x)

    def fit(
        self, layer: Layer, matrix: Matrix, x: torch.Tensor, counts: torch.Tensor | None
    ) -> None:
        """Overwrites the matrix's bytes, unless the inputs are all zero."""
        rounded = matrix.of(layer.weights)
        if x is not self._latest_input:  # The query, key and value projections share theirs.
            self._latest_input, self._feedback = x, None
            try:
                self._feedback = feedback_from(x, counts, FORMATS[rounded.format].block)
            except OverflowError:
                raise ValueError(
                    f"the samples give {layer.name} inputs that are NaN, Inf or too large to square"
                ) from None
        if self._feedback is None:
            return
        factors = None if rounded.tensor_scale is None else rounded.tensor_scale.cpu().numpy()
        fit = fit_matrix(layer.read(matrix), rounded.format, factors, self._feedback)
        rounded.data.copy_(torch.from_numpy(fit.data))
        rounded.scale.copy_(torch.from_numpy(fit.scale))
        self.fitted[layer].add(matrix)


class _HeadReached(Exception):
    """Ends the pass early, since the logits of all samples would take gigabytes."""


@torch.no_grad()
def fit_layers(
    model: nn.Module,
    layers: list[Layer],
    wanted: list[Layer],
    samples: torch.Tensor,
    advance: Callable[[int], None],
) -> list[Layer]:
    """Fits the `wanted` layers, and returns those that no sample reached.

    Args:
        layers: All that run with their rounded weights.
        wanted: Some of those, and perhaps the head.
        advance: Hears the size of each of `layers` that the pass has got past.
    """
    fitter, head = _Fitter(wanted, advance), head_of(model)

    def stop_at_head(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        for layer in wanted:
            if layer.module is head:
                fitter.fit(layer, Matrix(), inputs[0], None)
        raise _HeadReached

    with running_as(layers, fitter.forward), suppress(_HeadReached), ExitStack() as hooks:
        if head is not None and all(layer.module is not head for layer in layers):
            hooks.enter_context(head.register_forward_pre_hook(stop_at_head))
        run(model, samples)
    return [layer for layer in wanted if not fitter.fitted[layer]]
