"""Reads and writes model checkpoints, without PyTorch.

    tensors = map_tensors(path, mode="c")  # {key: MappedTensor}: all that a file or a folder stores
    found = find_mx(tensors)               # {name: StoredMX}: those of them that make MXTensors

A missing file raises FileNotFoundError and a damaged one ValueError.
"""

from tilewright._checkpoint.load import load_mx
from tilewright._checkpoint.mx_tensors import StoredMX, find_mx
from tilewright._checkpoint.safetensors_file import MappedTensor
from tilewright._checkpoint.shards import map_tensors

__all__ = ["MappedTensor", "StoredMX", "find_mx", "load_mx", "map_tensors"]
