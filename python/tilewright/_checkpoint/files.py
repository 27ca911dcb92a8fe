"""The limits and file checks that the readers of all checkpoint formats share."""

import errno
import json
import math
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilewright._checkpoint.staging import is_vacant

MAX_HEADER_BYTES = 64 << 20
"""The limit on a header, an index or a config. A tensor takes about 130 bytes of the first two."""
MAX_JSON_VALUES = 1 << 21
"""Bounds memory, since a parsed value takes up to 200 bytes.

A tensor needs about 8 values in a header, and 1 in an index.
"""
MAX_AXES = 32
MAX_NAME = 1024

_NUMBERED = re.compile(r"(.*-)([0-9]{5})(-of-([0-9]{5})\.\w+)", re.DOTALL)


def missing(path: Path, reason: str = "") -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, f"no such file{reason}", str(path))


def escaped(error: Exception) -> str:
    """Shortens and escapes a library's message, which may quote any amount of the file."""
    return repr(str(error)[:300])[1:-1]


def past_limits(name: str, shape: Sequence[int]) -> str | None:
    """Says which limit a tensor exceeds, or returns None.

    An empty tensor's other sizes count too, since NumPy multiplies them.
    """
    if len(name) > MAX_NAME:
        return f"expected names of at most {MAX_NAME} characters, got {name[:60]!r}..."
    if len(shape) > MAX_AXES or math.prod(int(size) for size in shape if size) > 2**48:
        return f"{name!r} must have at most {MAX_AXES} axes and 2^48 elements"
    return None


def require_few_values(path: Path, text: bytes) -> None:
    """Refuses JSON with too many values before it is parsed.

    Each value follows a comma or an opening bracket, so counting those gives an upper bound.
    """
    if sum(map(text.count, b",[{")) > MAX_JSON_VALUES:
        raise ValueError(f"{path}: expected JSON of at most {MAX_JSON_VALUES} values")


def file_size(path: Path) -> int:
    """Returns the size of a regular file, and refuses others: `open` would wait on a pipe."""
    if not path.exists():
        raise missing(path)
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path}: expected a regular file, got a folder or a device")
    return status.st_size


def is_gguf(path: Path) -> bool:
    """Checks the first bytes as well as the name, since some tools save models with no suffix."""
    file_size(path)
    with path.open("rb") as file:
        return file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf"


def read_json(path: Path) -> dict[str, Any]:
    if (size := file_size(path)) > MAX_HEADER_BYTES:
        raise ValueError(f"{path}: expected at most {MAX_HEADER_BYTES} bytes of JSON, got {size}")
    require_few_values(path, text := path.read_bytes())
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not readable JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path}: expected a JSON object, got {type(content).__name__}")
    return content


def visible_files(folder: Path, ending: str) -> list[Path]:
    """Lists the folder's own files that have this ending, including broken links.

    Subfolders are skipped because they hold other copies, such as gpt-oss's original/.
    """
    return sorted(
        path
        for path in folder.iterdir()
        if path.name.lower().endswith(ending) and path.name[0] != "."
        if not path.is_dir() and not is_vacant(path)
    )


def all_parts(path: Path) -> list[Path]:
    """The files 1 to N that a name such as model-00002-of-00003.gguf implies. All must exist."""
    if not (numbered := _NUMBERED.fullmatch(path.name)):
        return [path]
    stem, _, ending, count = numbered.groups()
    parts = []
    for number in range(1, int(count) + 1):
        parts.append(path.with_name(f"{stem}{number:05}{ending}"))
        if not parts[-1].exists():
            raise missing(parts[-1], f", which {path.name} needs")
    return parts
