"""Writes a short gpt-oss-20b with random weights, in the released layout, for compare_models.py."""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import GptOssConfig, GptOssForCausalLM


def random_tensors(config: GptOssConfig) -> dict[str, torch.Tensor]:
    with torch.device("meta"):
        shapes = {key: t.shape for key, t in GptOssForCausalLM(config).state_dict().items()}
    tensors = {}
    for key, shape in shapes.items():
        if key.endswith(("gate_up_proj", "down_proj")):
            experts, k, n = shape
            blocks = (experts, n, k // 32)
            tensors[f"{key}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(118, 122, blocks, dtype=torch.uint8)
        else:
            mean = 1.0 if "norm" in key else 0.0
            deviation = 1.0 if "embed" in key else 0.02  # so that tokens differ in their experts
            tensors[key] = torch.normal(mean, deviation, shape).bfloat16()
    return tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--width", type=int, default=2880)
    parser.add_argument("--vocabulary", type=int, default=4096)
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists")

    config = GptOssConfig(
        architectures=["GptOssForCausalLM"],
        num_hidden_layers=options.layers,
        num_local_experts=options.experts,
        hidden_size=options.width,
        intermediate_size=options.width,
        vocab_size=options.vocabulary,
        dtype=torch.bfloat16,
    )
    torch.manual_seed(0)
    tensors = random_tensors(config)
    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    config.quantization_config = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [*dense, "lm_head"],
    }
    config.save_pretrained(options.out)
    save_file(tensors, options.out / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
