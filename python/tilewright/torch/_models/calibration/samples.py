"""The inputs that a model is calibrated on: where they come from, and how it is run on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tilewright.torch._models.choice import is_transformers_model
from tilewright.torch._models.sampling import context_length, require_known, sample_text

TEXTS = 64
TOKENS = 256
"""In each text, unless the model's context is shorter."""

_SEED = 0
_PROBE_CHARACTERS = 32


def own_samples(model: Any, texts: int, advance: Callable[[float], None]) -> torch.Tensor:
    """[texts, tokens] that a causal language model writes itself.

    Every other text loses its first token, since not all of a model's inputs have a start token.
    """
    written = sample_text(model, texts, context_length(model.config, TOKENS + 1), _SEED, advance)
    samples = written[:, :-1].clone()
    samples[1::2] = written[1::2, 1:]
    return samples


def _markers(tokenizer: Any, text: str) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before a text, and after it."""
    bare, marked = (tokenizer.encode(text, add_special_tokens=adds) for adds in (False, True))
    start = next((i for i in range(len(marked)) if marked[i : i + len(bare)] == bare), 0)
    return marked[:start], marked[start + len(bare) :]


def windows_of(text: str, tokenizer: Any, config: Any, most: int) -> torch.Tensor:
    """Up to `most` windows, spread evenly over the text, each with the tokenizer's own markers."""
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    before, after = _markers(tokenizer, text.lstrip()[:_PROBE_CHARACTERS])
    require_known(before + tokens + after, tokenizer, config)
    length = context_length(config, TOKENS) - len(before) - len(after)
    if (count := len(tokens) // length) < 2:
        raise ValueError(
            f"the text has {len(tokens)} tokens, but calibration needs at least {2 * length}, "
            f"and does best with {most * length}"
        )
    starts = torch.linspace(0, count - 1, min(most, count)).round().long() * length
    return torch.tensor([before + tokens[i : i + length] + after for i in starts.tolist()])


def run(model: Any, samples: torch.Tensor) -> Any:
    """An encoder-decoder model is asked to repeat its text, so that its decoder sees text too."""
    if not is_transformers_model(type(model)):
        return model(samples)
    options: dict[str, Any] = {}
    if model.can_generate():
        options["use_cache"] = False
    if model.config.is_encoder_decoder and model.main_input_name == "input_ids":
        start = getattr(model.config, "decoder_start_token_id", None) or 0
        options["decoder_input_ids"] = nn.functional.pad(samples[:, :-1], (1, 0), value=start)
    return model(samples, **options)


def first_result(output: Any) -> torch.Tensor:
    """Of what a model returns: its logits, or else the first of its floating-point tensors."""
    values = output.values() if isinstance(output, dict) else output
    for value in values if isinstance(output, dict | tuple | list) else [output]:
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim:
            return value
    raise TypeError(f"the model must return a floating-point tensor, got {type(output).__name__}")
