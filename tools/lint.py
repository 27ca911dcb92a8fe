"""Runs clang-format, ruff, mypy and clang-tidy. `make lint` prepares the build folders it reads."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CXX_FILES = sorted(
    str(path)
    for folder in ("include", "src", "tests", "examples")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".h", ".cc", ".cuh", ".cu")
)
PYTHON_FOLDERS = ["python", "tests", "tools", "examples"]
# A short kernel that is checked with every instruction set, so that each one's header is seen.
CHECKED_IN_EVERY_BUILD = ROOT / "src/ops/scatter/cpu/index_kernels.simd.cc"


def run(command: list[str]) -> bool:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def no_test_module_is_imported() -> bool:
    """Importing one ties two files together, and runs its tests twice if it takes their names."""
    found = [
        f"{path.relative_to(ROOT)}:{number}: move what this shares to a module that is not test_*"
        for path in sorted((ROOT / "tests").rglob("*.py"))
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.match(r"\s*(from|import)\s+test_", line)
    ]
    print(*found, sep="\n", end="\n" * bool(found))
    return not found


def chosen_build(file: Path, builds: list[list[str]]) -> list[str]:
    """By a hash of the file's name and each target's, so that no other file has a say."""

    def rank(flags: list[str]) -> bytes:
        output = Path(flags[flags.index("-o") + 1])
        target = next(part for part in output.parts if part.endswith(".dir"))
        return hashlib.sha256(f"{file.relative_to(ROOT)} {target}".encode()).digest()

    return min(builds, key=rank)


def tidy_commands() -> list[list[str]]:
    """One for each source file, though a kernel is built up to six times."""
    # PyPI's clang-tidy has no omp.h, and cannot read GCC's; libomp-dev has one.
    openmp = [f"-idirafter{path.parent}" for path in Path("/usr/lib").glob("llvm-*/**/omp.h")]
    builds: dict[Path, list[list[str]]] = {}
    for folder in ("test", "python"):
        for entry in json.loads((ROOT / "build" / folder / "compile_commands.json").read_text()):
            if "nvcc" in entry["command"]:
                continue  # the stand-in's build has the same kernels
            if entry["file"] in CXX_FILES and (folder == "test" or "src/python" in entry["file"]):
                builds.setdefault(Path(entry["file"]), []).append(shlex.split(entry["command"])[1:])
    pairs = [(CHECKED_IN_EVERY_BUILD, flags) for flags in builds.pop(CHECKED_IN_EVERY_BUILD)]
    pairs += [(file, chosen_build(file, own)) for file, own in builds.items()]
    return [["clang-tidy", "--quiet", str(file), "--", *flags, *openmp] for file, flags in pairs]


def main() -> bool:
    if "--format" in sys.argv:
        return run(["clang-format", "-i", *CXX_FILES]) and run(["ruff", "format", *PYTHON_FOLDERS])
    commands = [
        ["clang-format", "--dry-run", "--Werror", *CXX_FILES],
        ["ruff", "format", "--check", *PYTHON_FOLDERS],
        ["ruff", "check", *PYTHON_FOLDERS],
        ["mypy"],
        *tidy_commands(),
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failed = list(pool.map(run, commands)).count(False)
    print(f"lint: {failed} of {len(commands)} checks found something")
    return no_test_module_is_imported() and failed == 0


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
