"""Writes tiny checkpoints with the installed release, and the logits that it computes from them.

Run it once for each release, and never again: the files stand for those that its users keep.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from safetensors.torch import save_file

import tilewright
from tilewright.cli import main
from tilewright.torch import from_pretrained, quantize_

COMMON = {"vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
MIXTURE = SIZES | {"num_local_experts": 2, "num_experts_per_tok": 2}
SETTINGS = {
    "llama": SIZES,
    "gpt2": {"n_embd": 32, "n_inner": 32, "n_layer": 1, "n_head": 2, "n_positions": 8},
    "mixtral": MIXTURE,
    "gpt_oss": MIXTURE,
}


def dense_model(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | SETTINGS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.state_dict().values():
        weight.add_(torch.randn_like(weight), alpha=0.15)
    return model.bfloat16()


def write(root):
    for kind, shard_size in {"llama": "10kB", "gpt2": "1GB", "mixtral": "1GB"}.items():
        with TemporaryDirectory() as dense:
            dense_model(kind).save_pretrained(dense, max_shard_size=shard_size)
            assert main(["quantize", dense, str(root / f"command-{kind}")]) == 0
    for kind, keep in {"gpt2": [], "mixtral": [], "gpt_oss": ["self_attn"]}.items():
        model = dense_model(kind)
        quantize_(model, keep=keep)
        model.save_pretrained(root / f"saved-{kind}")
    tokens = torch.tensor([[3, 7, 1, 4, 6, 5]])
    with torch.no_grad():
        logits = {
            folder.name: from_pretrained(folder, dtype=torch.float32)(tokens).logits
            for folder in root.iterdir()
        }
    save_file(logits | {"tokens": tokens}, root / "logits.safetensors")


if __name__ == "__main__":
    write(Path(__file__).with_name(tilewright.__version__))
