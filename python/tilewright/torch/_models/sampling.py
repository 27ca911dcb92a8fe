"""Text to test or calibrate a model on. A causal model writes its own, and needs no data set."""

from collections.abc import Callable
from typing import Any

import torch

_TOP_TOKENS = 50
# A tokenizer without a vocabulary still knows spaces, so it may miss only every other token.
_MOST_UNKNOWN = 1 / 3


def is_causal(model: Any) -> bool:
    """Whether this transformers model continues a text."""
    takes_tokens = model.main_input_name == "input_ids"
    return bool(model.can_generate() and takes_tokens and not model.config.is_encoder_decoder)


def context_length(config: Any, most: int) -> int:
    """`most`, or the model's context if that is shorter."""
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    return min(context, most) if context > 0 else most


def require_known(tokens: list[int], tokenizer: Any, config: Any) -> None:
    """Checks that both the tokenizer and the model can make sense of a text."""
    if tokens.count(tokenizer.unk_token_id) >= _MOST_UNKNOWN * len(tokens):
        raise ValueError(
            "the tokenizer lacks many of the text's words; the folder may lack its vocabulary"
        )
    if max(tokens) >= config.get_text_config().vocab_size:
        raise ValueError("the tokenizer has tokens that the model lacks")


@torch.no_grad()
def sample_text(
    model: Any, texts: int, length: int, seed: int, advance: Callable[[float], object]
) -> torch.Tensor:
    """Returns tokens [texts, length]. `advance` hears each further share of the work that is done.

    A text starts with the model's start token, if it has one. Three in four then get a random
    token, which sets them on different subjects. In the others a chat model holds a conversation.
    """
    from transformers import GenerationConfig

    random = torch.Generator().manual_seed(seed)
    config = model.config.get_text_config()
    # The end of a vocabulary often holds tokens that the model never saw.
    subjects = torch.randint(max(config.vocab_size // 2, 1), (texts, 1), generator=random)
    marker: Any = getattr(config, "bos_token_id", None)
    has_marker = isinstance(marker, int) and 0 <= marker < config.vocab_size
    prompts = (torch.full_like(subjects, marker) if has_marker else subjects).to(model.device)

    def draw(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """transformers would draw a random number for every token of the vocabulary."""
        top, candidates = scores.topk(min(_TOP_TOKENS, scores.shape[1]))
        odds = top.softmax(1).cpu()
        if odds.isnan().any():
            raise ValueError("the model's logits are NaN or Inf, so it cannot sample text")
        chosen = candidates.cpu().gather(1, odds.multinomial(1, generator=random))
        if has_marker and tokens.shape[1] == 1:
            chosen = torch.where(torch.arange(texts)[:, None] % 4 == 0, chosen, subjects)
        advance(1 / (length - 1))
        return scores.scatter_(1, chosen.to(scores.device), torch.inf)

    # The model's own settings could end a text early, or change how it is sampled.
    own_settings = model.generation_config
    model.generation_config = GenerationConfig()  # type: ignore[no-untyped-call]
    try:
        samples: torch.Tensor = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=length - 1,
            logits_processor=[draw],
        )
    finally:
        model.generation_config = own_settings
    return samples
