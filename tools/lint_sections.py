"""Finds which parts of the C++ source a clang-tidy command would see.

A section is the code between two conditional directives, such as `#ifdef` and `#else`, or a whole
file that has none. To learn which sections a command sees, we run it on a skeleton of the source:
a copy that keeps the directives, and has an `#error` in place of each section. That is exact, and
far quicker than the real command.
"""

import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

CONDITIONAL = re.compile(r"\s*#\s*(if|elif|else|endif)")
KEPT_DIRECTIVE = re.compile(r"\s*#\s*(define|undef|include|pragma once)")
NOTHING_TO_LINT = re.compile(r"\s*($|//|#\s*pragma)")
# The skeleton's system headers are empty, except those whose macros a condition tests.
REAL_SYSTEM_HEADERS = {"sys/mman.h", "unistd.h"}


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


class Skeleton:
    """Writes the skeleton of `files`, which lie under `root`, into `folder`."""

    def __init__(self, root: Path, files: Iterable[Path], folder: Path) -> None:
        self.sections: set[str] = set()  # each as "path:line"
        self._moved_folders: dict[str, str] = {}
        self._system_folder = folder / "system"
        for file in files:
            name, source = file.relative_to(root), file.read_text("utf-8")
            _write(folder / name, self._strip(name, source))
            self._moved_folders[str(root / name.parts[0])] = str(folder / name.parts[0])
            for header in set(re.findall(r"#include <(.+?)>", source)) - REAL_SYSTEM_HEADERS:
                _write(self._system_folder / header, "")

    def _strip(self, name: Path, source: str) -> str:
        kept, marked, continues = [], False, False
        for number, line in enumerate(source.splitlines(), 1):
            is_conditional = CONDITIONAL.match(line)
            if is_conditional:
                marked = False
            elif not (marked or continues or NOTHING_TO_LINT.match(line)):
                self.sections.add(f"{name}:{number}")
                kept.append(f"#error section {name}:{number}")
                marked = True
            if continues or is_conditional or KEPT_DIRECTIVE.match(line):
                kept.append(line)
                continues = line.endswith("\\")
        return "\n".join(kept) + "\n"

    def seen_by(self, command: list[str]) -> set[str]:
        """`command` is clang-tidy, a file, its options, `--` and the compiler's flags."""
        for real, moved in self._moved_folders.items():
            command = [word.replace(real, moved) for word in command]
        any_check = "--checks=misc-unused-alias-decls"  # clang-tidy does not run without one
        flags = [f"-isystem{self._system_folder}", *command[command.index("--") + 1 :]]
        command = [*command[:2], any_check, "--", *flags, "-ferror-limit=0"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return set(re.findall(r"error: section (\S+)", done.stdout))
