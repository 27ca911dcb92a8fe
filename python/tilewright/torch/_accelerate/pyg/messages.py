"""Recognising a `message` method that only weights a neighbour's features.

A method is known by its bytecode, whatever its class and the names of its arguments. So users' own
layers are served too, and a method that a subclass or a later PyG has changed is never mistaken.
"""

import dis
from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from torch import Tensor
from torch_geometric.nn import MessagePassing


class Weighting(Enum):
    NONE = auto()
    OPTIONAL = auto()
    """A weight for each edge, which may be None."""
    BY_EDGE = auto()
    BY_HEAD = auto()
    """A weight for each edge and head."""


class Message(NamedTuple):
    weighting: Weighting
    features: str
    weight: str | None
    """The names of the two arguments of `propagate` that the message is made from."""


def _fingerprint(code: CodeType) -> tuple[object, ...]:
    """The bytecode, with local variables by number and everything else by value."""
    steps = (
        (step.opname, step.arg if step.opcode in dis.haslocal else repr(step.argval))
        for step in dis.get_instructions(code)
    )
    return code.co_argcount, code.co_kwonlyargcount, *steps


def _optional(self: object, x_j: Tensor, weight: Tensor | None) -> Tensor:
    return x_j if weight is None else weight.view(-1, 1) * x_j


_SAMPLES: list[tuple[Weighting, Callable[..., object]]] = [
    (Weighting.NONE, lambda self, x_j: x_j),
    (Weighting.OPTIONAL, _optional),
    (Weighting.BY_EDGE, lambda self, x_j, weight: weight.view(-1, 1) * x_j),
    (Weighting.BY_EDGE, lambda self, x_j, weight: x_j * weight.view(-1, 1)),
    (Weighting.BY_HEAD, lambda self, x_j, weight: weight.unsqueeze(-1) * x_j),
    (Weighting.BY_HEAD, lambda self, x_j, weight: x_j * weight.unsqueeze(-1)),
]
_KNOWN = {_fingerprint(sample.__code__): weighting for weighting, sample in _SAMPLES}


@lru_cache(maxsize=256)
def _recognise(code: CodeType) -> Message | None:
    weighting = _KNOWN.get(_fingerprint(code))
    if weighting is None:
        return None
    _, neighbour, *weights = names = code.co_varnames[: code.co_argcount]
    # PyG gives a meaning to some names, and gathers any argument that ends in "_i" or "_j".
    if MessagePassing.special_args.intersection(names) or not neighbour.endswith("_j"):
        return None
    if any(weight.endswith(("_i", "_j")) for weight in weights):
        return None
    return Message(weighting, neighbour.removesuffix("_j"), weights[0] if weights else None)


def message_of(layer: MessagePassing) -> Message | None:
    """What the layer's `message` computes, or None if that is anything else."""
    code = getattr(getattr(layer.message, "__func__", None), "__code__", None)
    return None if code is None else _recognise(code)
