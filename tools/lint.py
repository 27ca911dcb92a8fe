"""Runs clang-format, ruff, mypy and clang-tidy, or with --format fixes the layout."""

import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lint_plan import ROOT, tidy_commands

CXX_FILES = sorted(
    path
    for folder in ("include", "src", "tests", "examples")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".h", ".cc", ".cuh", ".cu")
)
PYTHON_FOLDERS = ["python", "tests", "tools", "examples"]


def run(command: list[str]) -> bool:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        if Path(command[0]).name == "clang-tidy":
            print("$", shlex.join(command))  # a finding may need these very flags
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def imports_of_test_modules() -> list[str]:
    """Such an import ties two test files together."""
    return [
        f"{path.relative_to(ROOT)}:{number}: move what this shares to a module that is not test_*"
        for path in sorted((ROOT / "tests").rglob("*.py"))
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1)
        if re.match(r"\s*(from|import)\s+test_", line)
    ]


def main() -> bool:
    cxx_files = list(map(str, CXX_FILES))
    if "--format" in sys.argv:
        return run(["clang-format", "-i", *cxx_files]) and run(["ruff", "format", *PYTHON_FOLDERS])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        tidy, complaints = tidy_commands(CXX_FILES, pool)
        complaints += imports_of_test_modules()
        for complaint in complaints:
            print(complaint, flush=True)
        commands = [
            ["clang-format", "--dry-run", "--Werror", *cxx_files],
            ["ruff", "format", "--check", *PYTHON_FOLDERS],
            ["ruff", "check", *PYTHON_FOLDERS],
            ["mypy"],
            *tidy,
        ]
        failed = list(pool.map(run, commands)).count(False)
    print(f"lint: {failed} of {len(commands)} commands failed; {len(complaints)} other complaints")
    return failed == 0 and not complaints


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
