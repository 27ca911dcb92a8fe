"""Runs a quantised language model beside its original, for their quality and their speed."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
import transformers

from tilewright._adapter import dtype_name
from tilewright.torch._models.config import read_config, skeleton_of, tokenizer_in
from tilewright.torch._models.pretrained import from_pretrained
from tilewright.torch._models.sampling import context_length, is_causal, require_known, sample_text
from tilewright.torch._quality import Quality, QualityMeter

TOKENS = 4096
WINDOW = 512
DECODED_TOKENS = 16
ROUNDS = 3

_SEED = 1_000_003  # It is not one that calibration would use, so the texts differ.

Item = TypeVar("Item")


class Track(Protocol):
    """Shows the progress of a loop over `items`."""

    def __call__(self, items: Sequence[Item], description: str) -> Iterable[Item]: ...


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    dtype: str


@dataclass(frozen=True)
class Speeds:
    """Each model's, in whichever of bfloat16 and float32 it is faster."""

    tokens: int
    original: Speed
    quantized: Speed


@dataclass(frozen=True)
class Comparison:
    quality: Quality
    prompt: Speeds
    decoding: Speeds


class _Checkpoint:
    """What can be learnt of a causal language model before its weights are read."""

    def __init__(self, folder: Path) -> None:
        if folder.is_file():
            raise ValueError(f"{folder}: expected a model's folder, got a file")
        self.folder = folder
        self.config, quantization = read_config(folder / "config.json", {})
        self.is_quantized = bool(quantization)
        skeleton = skeleton_of(folder / "config.json", self.config)
        self.model_class = type(skeleton)
        if not is_causal(skeleton):
            raise ValueError(
                f"{folder}: {self.model_class.__name__} is not a causal language model, "
                "so it has no next-token predictions to compare"
            )
        self.vocabulary_size: int = self.config.get_text_config().vocab_size
        self.window = context_length(self.config, WINDOW)
        self.tokenizer = tokenizer_in(folder, self.config)

    def load(self, dtype: torch.dtype) -> Any:
        if self.is_quantized:
            model = from_pretrained(self.folder, dtype=dtype)
        else:
            model, report = self.model_class.from_pretrained(
                self.folder, config=self.config, dtype=dtype, output_loading_info=True
            )
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"{self.folder}: lacks {missing[0]!r}, which would be random")
        # The checkpoint's own settings could stop a text early, or change how it is sampled.
        model.generation_config = transformers.GenerationConfig()  # type: ignore[no-untyped-call]
        return model


def _require_a_pair(original: _Checkpoint, quantized: _Checkpoint) -> None:
    if original.is_quantized:
        raise ValueError(f"{original.folder}: is quantised itself; the original comes first")
    if not quantized.is_quantized:
        raise ValueError(f"{quantized.folder}: is not quantised; `tilewright quantize` does that")
    sizes = original.vocabulary_size, quantized.vocabulary_size
    tokenizers = original.tokenizer, quantized.tokenizer
    if sizes[0] != sizes[1]:
        difference = f"{sizes[0]} tokens and {sizes[1]}"
    elif None not in tokenizers and tokenizers[0].get_vocab() != tokenizers[1].get_vocab():
        difference = "their tokenizers number the tokens differently"
    else:
        return
    raise ValueError(
        f"{original.folder} and {quantized.folder} have different vocabularies ({difference}), "
        "so their predictions cannot be compared"
    )


def _tokens_of(text: str, original: _Checkpoint, quantized: _Checkpoint) -> torch.Tensor:
    tokenizer = original.tokenizer if original.tokenizer is not None else quantized.tokenizer
    if tokenizer is None:
        raise ValueError(f"{original.folder}: has no tokenizer, which a text needs")
    tokens = tokenizer.encode(text, verbose=False)[:TOKENS]
    if len(tokens) < 2:
        raise ValueError(f"the text must have at least 2 tokens, got {len(tokens)}")
    require_known(tokens, tokenizer, original.config)
    return torch.tensor(tokens)


def _continue(model: Any, tokens: torch.Tensor, count: int) -> None:
    model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count)


def _sample(model: Any, window: int, track: Track) -> torch.Tensor:
    steps = iter(track(range(window - 1), "sampling text"))
    next(steps)
    return sample_text(model, TOKENS // window, window, _SEED, lambda _: next(steps, None))


def _quality(models: Sequence[Any], windows: Sequence[torch.Tensor], track: Track) -> Quality:
    meter = QualityMeter()
    for window in track(windows, "measuring quality"):
        original, quantized = (model(window[None], use_cache=False).logits[0] for model in models)
        meter.add(original, quantized, window)
    return meter.result()


class _Race:
    """Times one job on both models, in each dtype that they come in."""

    def __init__(self, job: Callable[[Any], object], tokens: int) -> None:
        self._job, self._tokens = job, tokens
        self._seconds: tuple[dict[str, list[float]], ...] = (defaultdict(list), defaultdict(list))

    def take_turns(self, models: Sequence[Any], dtype: str) -> None:
        for model, seconds in zip(models, self._seconds, strict=True):
            start = time.perf_counter()
            self._job(model)
            seconds[dtype].append(time.perf_counter() - start)

    def result(self) -> Speeds:
        original, quantized = (
            max(
                (Speed(self._tokens / statistics.median(s), dtype) for dtype, s in own.items()),
                key=lambda speed: speed.tokens_per_second,
            )
            for own in self._seconds
        )
        return Speeds(self._tokens, original, quantized)


@torch.no_grad()
def compare(original: Path, quantized: Path, text: str | None, track: Track) -> Comparison:
    """Measures quality on `text`, or else on one that the original samples."""
    pair = _Checkpoint(original), _Checkpoint(quantized)
    _require_a_pair(*pair)
    window, vocabulary_size = min(c.window for c in pair), pair[0].vocabulary_size
    tokens = None if text is None else _tokens_of(text, *pair)

    start = torch.randint(vocabulary_size, (1, window), generator=torch.Generator().manual_seed(0))
    decoded = min(DECODED_TOKENS, window)
    prompt = _Race(lambda model: _continue(model, start, 1), window)
    decoding = _Race(lambda model: _continue(model, start[:, :1], decoded), decoded)
    models: list[Any] = []
    for dtype in (torch.bfloat16, torch.float32):
        models.clear()  # first, so that memory never holds the original twice
        for checkpoint in track(pair[::-1], f"loading in {dtype_name(dtype)}"):
            models.insert(0, checkpoint.load(dtype))
            _continue(models[0], start[:, :1], 1)  # which reads the mapped weights in
        for race in track([prompt, decoding] * ROUNDS, f"timing in {dtype_name(dtype)}"):
            race.take_turns(models, dtype_name(dtype))

    if tokens is None:
        tokens = _sample(models[0], window, track).flatten()
    quality = _quality(models, torch.split(tokens, window), track)
    return Comparison(quality, prompt.result(), decoding.result())
