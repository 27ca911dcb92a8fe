"""The files that belong with a model's weights, in a folder or on the Hugging Face hub."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from tilewright._checkpoint.files import escaped, missing, visible_files

CONFIG = "config.json"

# Configs, tokenizers, chat templates, a model's own code, its licence and its adapter.
_COMPANIONS = ["*.json", "*.txt", "*.model", "*.model.v*", "*.spm", "*.codes", "*.tiktoken"]
_COMPANIONS += ["*.jinja", "*.py", "*.md", "licen[cs]e*", "notice*", "adapter_model.*"]
_TEMPLATES = "additional_chat_templates"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (".safetensors", ".json", ".gguf")


def companions(folder: Path) -> list[Path]:
    """The files to copy unchanged when the weights are written again."""
    files = [
        file
        for file in visible_files(folder, "")
        if any(fnmatchcase(file.name.lower(), pattern) for pattern in _COMPANIONS)
        and not fnmatchcase(file.name.lower(), "*.index*.json")  # it lists the old weights
        and file.name != CONFIG
    ]
    if (folder / _TEMPLATES).is_dir():
        files += visible_files(folder / _TEMPLATES, ".jinja")
    return files


def local_path(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The path itself or, for a string that names nothing here, that model of the hub.

    The model's weights and their companions are fetched into the hub's cache.
    """
    path = Path(source).expanduser()
    if not isinstance(source, str) or os.path.lexists(path):
        return path
    if not _HUB_NAME.fullmatch(source) or source.endswith(_FILE_ENDINGS):
        return path
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise missing(path, "; for a model of the hub, pip install huggingface_hub") from None
    spellings = {case(pattern) for pattern in _COMPANIONS for case in (str, str.upper, str.title)}
    patterns = ["model*.safetensors", *sorted(spellings)]
    # A pattern matches in subfolders too, which hold other copies of a model, and its results.
    unwanted = [f"*/{pattern}" for pattern in ["*.safetensors", *spellings - {"*.jinja"}]]
    try:
        return Path(
            snapshot_download(
                source, revision=revision, allow_patterns=patterns, ignore_patterns=unwanted
            )
        )
    except OSError as error:
        raise missing(path, f", and fetching it from the hub failed: {escaped(error)}") from None
