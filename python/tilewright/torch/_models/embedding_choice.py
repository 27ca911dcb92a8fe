"""Finds the layers that `embeddings=True` packs: token embeddings, heads, and all tied to them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from tilewright._checkpoint.rule import EMBEDDING_FORMAT, HEAD, reason_too_ragged
from tilewright.torch._models.choice import bypassed, has_own_behaviour, is_transformers_model
from tilewright.torch._models.dense import is_transposed, packable_weights
from tilewright.torch._models.peft_wrappers import trained_whole
from tilewright.torch._models.placeholder import Placeholder


class TokenMatrix(NamedTuple):
    """A dense weight with a row for each token."""

    layers: list[nn.Module]
    """All that hold it, in the model's order. They are packed together or not at all."""
    reason_to_keep: str | None


def _token_layers(module: Any, name: str = "") -> Iterator[Any]:
    """A transformers model names its own. Elsewhere we take every embedding, and heads by name."""
    if not is_transformers_model(type(module)):
        if isinstance(module, nn.Embedding) or re.fullmatch(HEAD, name):
            yield module
        for own_name, child in module.named_children():
            yield from _token_layers(child, f"{name}.{own_name}".removeprefix("."))
        return
    for part in module.modules():
        if is_transformers_model(type(part)):
            yield part.get_output_embeddings()
            with suppress(NotImplementedError, AttributeError):  # It may take no tokens.
                yield part.get_input_embeddings()


def _reason(layer: nn.Module, trained: set[nn.Module], unused: dict[nn.Module, str]) -> str | None:
    weight = packable_weights(layer).get("weight")
    if weight is None or is_transposed(layer):
        return f"no packed layer does what this {type(layer).__name__} does"
    if layer in trained:
        return "an adapter trains it"
    if has_own_behaviour(layer):
        return "it has hooks"
    return unused.get(layer) or reason_too_ragged(weight.shape[-1:], EMBEDDING_FORMAT)


def token_matrices(model: nn.Module) -> list[TokenMatrix]:
    holders: dict[int, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if not isinstance(weight, Placeholder):
                holders[id(weight)].append(module)
    trained, unused = trained_whole(model), bypassed(model)
    found: dict[int, TokenMatrix] = {}
    for layer in _token_layers(model):
        layer = getattr(layer, "base_layer", layer)  # PEFT may have wrapped it.
        if isinstance(layer, nn.Embedding | nn.Linear) and id(layer.weight) in holders:
            layers = holders[id(layer.weight)]
            reasons = (_reason(holder, trained, unused) for holder in layers)
            found[id(layer.weight)] = TokenMatrix(layers, next(filter(None, reasons), None))
    return list(found.values())
