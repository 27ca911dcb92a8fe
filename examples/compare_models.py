"""Runs an MXFP4 checkpoint on tilewright and, dequantised, on transformers. It needs Linux.

It exits with 1 if their logits differ.
"""

import argparse
import math
import re
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tilewright.torch import from_pretrained

PROMPT = 128  # enough tokens to reach every expert
WINDOW = 512
TOLERANCE = 1e-4


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e6


def resident_megabytes(field: str) -> float:
    """Mapped files count, as far as they have been read."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def load_ours(folder: Path, dtype: torch.dtype) -> Iterator[tuple[str, Any]]:
    for precision in ("exact", "fast"):
        yield f"tilewright {precision}", from_pretrained(folder, dtype=dtype, precision=precision)


def load_dequantized(folder: Path, dtype: torch.dtype) -> Any:
    if AutoConfig.from_pretrained(folder).quantization_config["quant_method"] == "mxfp4":
        expand = transformers.Mxfp4Config(dequantize=True)
    else:
        expand = transformers.CompressedTensorsConfig(dequantize=True)
    load = AutoModelForCausalLM.from_pretrained
    return load(folder, quantization_config=expand, use_kernels=False).to(dtype)


def decoding_speed(model: Any, tokens: int) -> float:
    """Tokens a second from `generate`, in the median of three runs after a first."""
    start, seconds = torch.ones(1, 1, dtype=torch.long), []
    options = {"do_sample": False, "attention_mask": start, "pad_token_id": 0}
    for count in (2, tokens, tokens, tokens):
        began = time.perf_counter()
        model.generate(start, min_new_tokens=count, max_new_tokens=count, **options)
        seconds.append(time.perf_counter() - began)
    return tokens / statistics.median(seconds[1:])


def perplexity(model: Any, text: torch.Tensor) -> float:
    windows = text.split(WINDOW, 1)
    losses = [model(w, labels=w).loss.item() * (w.numel() - 1) for w in windows if w.numel() > 1]
    return math.exp(sum(losses) / (text.numel() - len(windows)))


def report_memory(folder: Path, prompt: torch.Tensor) -> None:
    before = resident_megabytes("VmRSS")
    from_pretrained(folder).generate(prompt, attention_mask=prompt >= 0, max_new_tokens=4)
    added, size = resident_megabytes("VmHWM") - before, megabytes(folder)
    print(f"checkpoint {size:.1f} MB; peak memory added {added:.1f} MB, {added / size:.2f} times")


def report_logits(folder: Path, prompt: torch.Tensor) -> bool:
    """In float32, since bfloat16's rounding can send a token to another expert."""
    got = from_pretrained(folder, dtype=torch.float32)(prompt).logits
    want = load_dequantized(folder, torch.float32)(prompt).logits
    error = ((got - want).abs().max() / want.abs().max()).item()
    print(f"logits differ by at most {error:.1e} of the largest")
    return error <= TOLERANCE


def report_speed(folder: Path, original: Path | None, tokens: int) -> None:
    for dtype in (torch.bfloat16, torch.float32):
        speeds = {name: decoding_speed(model, tokens) for name, model in load_ours(folder, dtype)}
        if original:
            dense = AutoModelForCausalLM.from_pretrained(original, dtype=dtype)
        else:
            dense = load_dequantized(folder, dtype)
        speeds["transformers"] = decoding_speed(dense, tokens)
        if hasattr(dense.config, "num_experts_per_tok"):
            dense.set_experts_implementation("eager")
            speeds["transformers with eager experts"] = decoding_speed(dense, tokens)
        print(f"tokens a second in {dtype}:", ", ".join(f"{k} {v:.1f}" for k, v in speeds.items()))
        del dense


def report_perplexity(folder: Path, original: Path | None, file: Path, tokens: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    words = file.read_text("utf-8-sig")
    text = tokenizer(words, truncation=True, max_length=tokens, return_tensors="pt").input_ids
    models = dict(load_ours(folder, torch.float32))
    if original:
        models["original"] = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    scores = (f"{name} {perplexity(model, text):.2f}" for name, model in models.items())
    print(f"perplexity over {text.numel()} tokens:", ", ".join(scores))


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gpt-oss, or what `tilewright quantize` wrote")
    parser.add_argument("--original", type=Path, help="the folder that was quantised")
    parser.add_argument("--decode", type=int, default=32, help="tokens to time; 0 times nothing")
    parser.add_argument("--text", type=Path, help="a UTF-8 file on which to measure perplexity")
    parser.add_argument("--text-tokens", type=int, default=8192, help="how much of it to read")
    options = parser.parse_args()

    config = AutoConfig.from_pretrained(options.folder)
    getattr(transformers, config.architectures[0])  # importing its code is not the model's cost
    torch.manual_seed(0)
    prompt = torch.randint(config.vocab_size, (1, PROMPT))
    if options.original:
        print(f"original {megabytes(options.original):.1f} MB")
    report_memory(options.folder, prompt)
    matches = report_logits(options.folder, prompt)
    if options.decode:
        report_speed(options.folder, options.original, options.decode)
    if options.text:
        report_perplexity(options.folder, options.original, options.text, options.text_tokens)
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
