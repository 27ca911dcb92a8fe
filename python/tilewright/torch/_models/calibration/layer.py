"""A layer that is being calibrated, and the means to compute it from any version of its weights."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from tilewright._mx import MXTensor, mx_matmul, select_rows
from tilewright.torch._models.dense import EXPERT_BIASES, Gate


class Matrix(NamedTuple):
    """Names one [N, K] matrix of a layer."""

    weight: int = 0
    """Its position in `Layer.weights`."""
    expert: int | None = None

    def of(self, weights: list[MXTensor[Any]]) -> MXTensor[Any]:
        whole = weights[self.weight]
        return whole if self.expert is None else select_rows(whole, self.expert)


Product: TypeAlias = Callable[[Matrix, torch.Tensor, torch.Tensor | None], torch.Tensor]
"""Multiplies inputs [..., K] with a matrix, in float32. For an expert, the last argument is [T, 1]:
the routing weight with which each row will count in the layer's result."""


@dataclass(eq=False)
class Layer:
    name: str
    group: str
    """A label that it shares with the layers that must have its format."""
    module: nn.Module
    """As it stands in the model, dense or packed."""
    weights: list[MXTensor[Any]]
    """A linear layer's weight, or the experts' `gate_up` and `down`, as they are rounded so far."""
    read: Callable[[Matrix], torch.Tensor]
    """Fetches a matrix of the original, in any dtype."""
    gate: Gate | None = None

    @property
    def size(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights)

    def times_original(self, matrix: Matrix, x: torch.Tensor, _: object = None) -> torch.Tensor:
        return x.float() @ self.read(matrix).to(x.device, torch.float32).T

    def times_rounded(self, matrix: Matrix, x: torch.Tensor, _: object = None) -> torch.Tensor:
        return mx_matmul(x, matrix.of(self.weights))

    def compute(self, product: Product, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
        """What the module returns for these arguments, if `product` does its multiplying."""
        if self.gate is not None:
            return self._mix(self.gate, product, x, *routing).to(x.dtype)
        out, bias = product(Matrix(), x, None), self.module.bias
        return (out if bias is None else out.add_(bias)).to(x.dtype)  # type: ignore[arg-type]

    def _mix(
        self, gate: Gate, product: Product, x: torch.Tensor, *routing: torch.Tensor
    ) -> torch.Tensor:
        count, tokens = self.weights[0].shape[0], x.reshape(-1, x.shape[-1])
        index, weight = routing or _routing_of_llama4(tokens, count)
        index, weight = index.reshape(len(tokens), -1), weight.reshape(len(tokens), -1)
        biases = [getattr(self.module, name, None) for name in EXPERT_BIASES]

        def project(matrix: Matrix, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
            out, bias = product(matrix, rows, counts), biases[matrix.weight]
            return out if bias is None else out.add_(bias[matrix.expert])

        total = torch.zeros_like(tokens, dtype=torch.float32)
        for expert in range(count):
            rows, slots = (index == expert).nonzero(as_tuple=True)
            if len(rows):
                counts = weight[rows, slots, None].float()
                hidden = _gated(gate, project(Matrix(0, expert), tokens[rows], counts))
                total.index_add_(0, rows, project(Matrix(1, expert), hidden, counts) * counts)
        return total.view(x.shape)


def head_of(model: nn.Module) -> nn.Linear | None:
    """The layer that makes a language model's logits."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return head if isinstance(head, nn.Linear) else None


def head_layer(head: nn.Linear, rounded: MXTensor[Any]) -> Layer:
    """For a dense head that is to be packed, alone or together with the embedding."""
    return Layer("the head", "the head", head, [rounded], lambda _: head.weight.detach())


def _routing_of_llama4(tokens: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Llama 4 hands every expert a copy of all tokens, with zeros for those of other experts."""
    index = torch.arange(experts, device=tokens.device).repeat_interleave(len(tokens) // experts)
    return index.masked_fill(~tokens.any(1), -1), tokens.new_ones(len(tokens))


def _gated(settings: Gate, both: torch.Tensor) -> torch.Tensor:
    gate, up = (both[:, ::2], both[:, 1::2]) if settings["interleaved"] else both.chunk(2, 1)
    gate, up = gate.clamp(max=settings["limit"]), up.clamp(-settings["limit"], settings["limit"])
    return gate * (settings["alpha"] * gate).sigmoid() * (up + settings["up_offset"])


@contextmanager
def running_as(layers: Iterable[Layer], forward: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Within it, calling a layer's module gives `forward(layer, *arguments)`."""

    def bound(layer: Layer) -> Callable[..., torch.Tensor]:
        return lambda *arguments, **named: forward(layer, *arguments, *named.values())

    with ExitStack() as restore:
        for layer in layers:  # A module with a `forward` of its own is never packed.
            vars(layer.module)["forward"] = bound(layer)
            restore.callback(vars(layer.module).pop, "forward")
        yield


def as_original(layer: Layer, *arguments: torch.Tensor) -> torch.Tensor:
    return layer.compute(layer.times_original, *arguments)
