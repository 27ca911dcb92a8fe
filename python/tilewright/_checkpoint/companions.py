"""The files that belong with a model's weights, in a folder or on the Hugging Face hub."""

import errno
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
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)(?<!\.json)", re.ASCII)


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


def local_path(source: str) -> Path:
    """The path itself or, for an `owner/name` that is no path here, that model of the hub.

    The model's weights and their companions are fetched into the hub's cache.
    """
    if os.path.lexists(source) or not _HUB_NAME.fullmatch(source):
        return Path(source)
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise missing(
            Path(source), "; for a model of the hub, pip install huggingface_hub"
        ) from None
    spellings = {case(pattern) for pattern in _COMPANIONS for case in (str, str.upper, str.title)}
    wanted = ["model*.safetensors", *sorted(spellings)]
    try:
        return Path(snapshot_download(source, allow_patterns=wanted))
    except OSError as error:
        reason = f"no such file, and fetching it from the hub failed: {escaped(error)}"
        raise OSError(errno.ENOENT, reason, source) from None
