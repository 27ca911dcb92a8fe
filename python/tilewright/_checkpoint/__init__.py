"""Reads and writes model checkpoints, without PyTorch.

    tensors = map_tensors(path, mode="c")  # {key: MappedTensor}: all that a file or a folder stores
    pairs = pair_mx(tensors)               # {name: MXPair}: those of them that make MXTensors

A missing file raises FileNotFoundError and a damaged one ValueError.
"""

from tilewright._checkpoint.layouts import MXPair, pair_mx
from tilewright._checkpoint.load import load_mx
from tilewright._checkpoint.safetensors_file import MappedTensor
from tilewright._checkpoint.shards import map_tensors

__all__ = ["MXPair", "MappedTensor", "load_mx", "map_tensors", "pair_mx"]
