"""`load_mx`, which opens the MX tensors of a safetensors or GGUF checkpoint."""

import importlib.util
import os
from pathlib import Path

from tilewright._checkpoint.files import all_parts, is_gguf, visible_files
from tilewright._checkpoint.mx_tensors import find_mx, require_no_unread_mx
from tilewright._checkpoint.shards import map_tensors
from tilewright._mx import MXTensor
from tilewright._types import Array


def _gguf_file(path: Path) -> Path | None:
    """The GGUF file that `path` stands for, or None. In a folder, safetensors files come first."""
    if not path.is_dir():
        return path if is_gguf(path) else None
    files = [] if visible_files(path, ".safetensors") else visible_files(path, ".gguf")
    if len(files) > 1 and (others := sorted({*files} - {*all_parts(files[0])})):
        raise ValueError(f"{path}: holds both {files[0].name} and {others[0].name}; name one")
    return files[0] if files else None


def load_mx(path: str | os.PathLike[str]) -> dict[str, MXTensor[Array]]:
    """Opens the MXFP4, MXFP8 and NVFP4 tensors of a checkpoint.

    It reads the layouts of gpt-oss, DeepSeek-V4, compressed-tensors, Quark, MiMo and GGUF, and for
    NVFP4 that of ModelOpt too. A tensor scale that divides is inverted, so all multiply.

    Safetensors data is memory-mapped, read-only. GGUF orders its nibbles differently, so its
    tensors are converted into memory, still packed. Tensors in other formats are left out.

    Args:
        path: A safetensors or GGUF file, a sharded checkpoint's index, or a folder.

    Returns:
        MXTensors of shape [..., N, K] over NumPy arrays. Each is named by its data's key, less a
        `_blocks`, `.blocks` or `_packed` ending.

    Raises:
        FileNotFoundError: The file or a shard is missing.
        ValueError: A file is damaged, a scale or a tensor scale is missing, or shapes disagree.
            Or the result would be empty, though the file has weights in an unknown layout.
    """
    if (file := _gguf_file(Path(path))) is None:
        tensors = map_tensors(Path(path))
        if not (found := find_mx(tensors)):
            require_no_unread_mx(tensors)
        return {name: stored.tensor for name, stored in found.items()}
    if importlib.util.find_spec("gguf") is None:
        raise ModuleNotFoundError(
            f"{file}: reading GGUF needs the gguf package: pip install 'tilewright[gguf]'",
            name="gguf",
        )
    from tilewright._checkpoint.gguf_file import load_gguf

    return load_gguf(file)
