"""How far a quantised language model's predictions lie from its original's."""

from dataclasses import dataclass

import torch

# Positions whose log-probabilities are held at once. A vocabulary can have 250,000 tokens.
_POSITIONS_AT_ONCE = 64


@dataclass(frozen=True)
class Quality:
    tokens: int
    kl_divergence: float
    """From the original's next-token distribution, in nats, as the mean over all positions."""
    equal_top_tokens: float
    """The share of positions at which both models find the same token likeliest."""
    original_perplexity: float
    quantized_perplexity: float


class QualityMeter:
    """Takes both models' logits a window at a time, and gives every position the same weight."""

    def __init__(self) -> None:
        self._positions = self._predicted = self._equal = 0
        self._divergence = 0.0
        self._losses = torch.zeros(2, dtype=torch.float64, device="cpu")

    @torch.no_grad()
    def add(self, original: torch.Tensor, quantized: torch.Tensor, tokens: torch.Tensor) -> None:
        """Adds logits [..., T, V] for the windows `tokens` [..., T], which hold no padding."""
        if original.shape != quantized.shape or original.shape[:-1] != tokens.shape:
            raise ValueError(
                f"logits of shapes {list(original.shape)} and {list(quantized.shape)} do not both "
                f"fit tokens of shape {list(tokens.shape)}"
            )
        if tokens.ndim > 1:
            for window in zip(original, quantized, tokens, strict=True):
                self.add(*window)
            return
        for start in range(0, len(tokens), _POSITIONS_AT_ONCE):
            end = start + _POSITIONS_AT_ONCE
            self._add_run(original[start:end], quantized[start:end], tokens[start + 1 : end + 1])

    def _add_run(
        self, original: torch.Tensor, quantized: torch.Tensor, following: torch.Tensor
    ) -> None:
        """`following` lacks its last token at the end of a window, where nothing follows."""
        want = original.log_softmax(-1, dtype=torch.float32)
        got = quantized.to(want.device).log_softmax(-1, dtype=torch.float32)
        # A token that the original rules out adds nothing, though its logarithms differ by NaN.
        terms = (want - got).mul_(want.exp()).masked_fill_(want.isneginf(), 0)
        self._divergence += terms.sum().item()
        self._equal += int((want.argmax(-1) == got.argmax(-1)).sum())
        self._positions += len(want)
        targets = following.to(want.device)[:, None]
        self._losses -= torch.stack([side.gather(1, targets).sum() for side in (want, got)]).cpu()
        self._predicted += len(targets)

    def result(self) -> Quality:
        if not self._predicted:
            raise ValueError("measuring a model's quality takes a window of at least two tokens")
        original, quantized = (self._losses / self._predicted).exp().tolist()
        count = self._positions
        return Quality(count, self._divergence / count, self._equal / count, original, quantized)
