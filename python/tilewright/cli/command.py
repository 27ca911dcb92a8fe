"""What the commands share: errors, options and the form of a report."""

import argparse
import importlib.util
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from tilewright._testbench.wording import counted as counted


class UsageError(Exception):
    """The command cannot do what was asked. The message says why."""


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            value = int(text)
        except ValueError:
            value = low - 1
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {low} to {high}, got {text!r}"
            )
        return value

    return parse


def read_text(file: Path, most_characters: int) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(most_characters)
    except UnicodeDecodeError as error:
        raise UsageError(f"{file}: is not UTF-8 text ({error.reason}); save it as that") from None
    if "\0" in text:
        raise UsageError(f"{file}: is not UTF-8 text (it holds zero bytes); save it as that")
    if not text.strip():
        raise UsageError(f"{file}: holds no text")
    return text


def require_transformers(what: str) -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise UsageError(f"{what} needs PyTorch and transformers: pip install 'tilewright[models]'")


def _without_non_finite(value: Any) -> Any:
    """JSON has no NaN or Inf, so they become strings."""
    if isinstance(value, dict):
        return {key: _without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_non_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def print_json(report: Any) -> None:
    print(json.dumps(_without_non_finite(report), indent=2))


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Leaves a broken pipe to `main`. rich would exit with 1, our status for a mismatch."""
        raise BrokenPipeError


def console(stderr: bool = False) -> Console:
    """A console that interprets no markup, and does not squeeze piped tables into 80 columns."""
    plain = _Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = 200
    return plain


def printable(text: str) -> str:
    """Escapes unprintable characters, so that a name from a file cannot control the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class FileProgress(progress.Progress):
    """Shows progress on standard error: a bar on a terminal, and otherwise a line for each file."""

    def __init__(self, files: int, total_bytes: int) -> None:
        terminal = console(stderr=True)
        super().__init__(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TimeRemainingColumn(),
            console=terminal,
            transient=True,
            disable=not terminal.is_terminal,
        )
        self._steps = (f"{number}/{files}" for number in range(1, files + 1))
        self._bytes = self.add_task("", total=total_bytes)

    def next_file(self, name: str) -> None:
        step = f"{next(self._steps)} {printable(name)}"
        self.update(self._bytes, description=step)
        if self.disable:
            print(step, file=sys.stderr, flush=True)

    def add_bytes(self, count: int) -> None:
        self.advance(self._bytes, count)
