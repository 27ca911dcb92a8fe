"""Prints the error of `precision="fast"` on a real model's layers, for docs/operators.md.

Usage: python tools/fast_error.py MODEL TEXT_FILE
"""

import statistics
import sys
from pathlib import Path

import torch
import transformers

import tilewright as tw
from tilewright.torch._models.dense import as_rows, packable_weights

TOKENS = 256


@torch.no_grad()
def main(name: str, text: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(text, verbose=False)[:TOKENS]
    calls = []
    for module in model.base_model.modules():
        if "weight" in packable_weights(module) and not isinstance(module, torch.nn.Embedding):
            module.register_forward_pre_hook(lambda layer, x: calls.append((layer, x[0][0])))
    model.base_model(torch.tensor([tokens]))

    for format in ("e2m1", "nvfp4"):
        errors, worst_row = [], 0.0
        for layer, x in calls:
            weight = tw.mx_quantize(as_rows(layer, layer.weight.detach()), format)
            want = x.double() @ tw.mx_dequantize(weight).double().T
            change = tw.mx_matmul(x, weight, precision="fast") - want
            errors.append((change.norm() / want.norm()).item())
            worst_row = max(worst_row, (change.norm(dim=1) / want.norm(dim=1)).max().item())
        print(
            f"{format}, {len(errors)} layers: median {statistics.median(errors):.3f}, "
            f"worst {max(errors):.3f}, worst row {worst_row:.2f}"
        )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).read_text("utf-8"))
