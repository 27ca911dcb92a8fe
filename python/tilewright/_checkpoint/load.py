import os
from pathlib import Path

from tilewright._checkpoint.layouts import pair_mx
from tilewright._checkpoint.shards import map_tensors
from tilewright._mx import MXTensor
from tilewright._types import Array


def load_mx(path: str | os.PathLike[str]) -> dict[str, MXTensor[Array]]:
    """Opens the MX tensors of a checkpoint: gpt-oss, DeepSeek-V4 or compressed-tensors.

    Safetensors data is memory-mapped, read-only. Tensors in other formats are left out.

    Args:
        path: A safetensors file, a sharded checkpoint's index, or a folder.

    Returns:
        MXTensors of shape [..., N, K] over NumPy arrays. Each is named by its data's key, less a
        `_blocks`, `.blocks` or `_packed` ending.

    Raises:
        FileNotFoundError: The file or a shard is missing.
        ValueError: A file is damaged, a scale is missing, or shapes disagree.
    """
    return {name: pair.tensor for name, pair in pair_mx(map_tensors(Path(path))).items()}
