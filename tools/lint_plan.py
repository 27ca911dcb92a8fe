"""Chooses few clang-tidy commands that together see every branch of every `#if`.

Each source file is checked in one of its x86 builds. Sections that those miss are then covered by
the fewest other builds: other instruction sets, Arm, and at last a header alone as CUDA.
"""

import hashlib
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from lint_sections import Skeleton

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/lint"
ARM_COMPILER = "aarch64-linux-gnu-g++"


@cache
def _openmp_flags() -> list[str]:
    """PyPI's clang-tidy has no omp.h, and cannot read GCC's; libomp-dev has one."""
    return [f"-idirafter{path.parent}" for path in Path("/usr/lib").glob("llvm-*/lib/**/omp.h")]


@cache
def _clang_tidy() -> str:
    """The program itself. PyPI's command is a Python script that costs more than a skeleton."""
    from clang_tidy import get_executable

    return str(get_executable("clang-tidy"))


@dataclass(frozen=True)
class Build:
    """One way to compile one file."""

    file: Path
    target: str
    flags: tuple[str, ...]

    def command(self) -> list[str]:
        options = ["--quiet"]
        if "-xcuda" in self.flags:  # this check does not see that assembly writes to a pointer
            options.append("--checks=-readability-non-const-parameter")
        return [_clang_tidy(), str(self.file), *options, "--", *self.flags, *_openmp_flags()]

    def with_flags(self, *flags: str) -> "Build":
        return replace(self, flags=(*self.flags, *flags))

    def rank(self) -> bytes:
        """Spreads the files over their targets, in a way that no other file has a say in."""
        return hashlib.sha256(f"{self.file.relative_to(ROOT)} {self.target}".encode()).digest()


def _builds_of(preset: str, files: list[Path], *options: str) -> list[Build]:
    """Configures a folder of its own, because clang-tidy cannot read GCC's precompiled headers."""
    folder = FOLDER / preset
    configure = ["cmake", "--preset", preset, "-B", str(folder), "-Wno-deprecated", *options]
    configure.append("-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON")
    subprocess.run(configure, cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
    builds = []
    for entry in json.loads((folder / "compile_commands.json").read_text()):
        compiler, *flags = shlex.split(entry["command"])
        # The stand-in's build has the same kernels as nvcc's.
        if Path(entry["file"]) in files and "nvcc" not in compiler:
            output = Path(flags[flags.index("-o") + 1])
            target = next(part for part in output.parts if part.endswith(".dir"))
            builds.append(Build(Path(entry["file"]), target, tuple(flags)))
    return builds


def _x86_builds(files: list[Path]) -> list[Build]:
    import nanobind

    python = [f"-Dnanobind_DIR={nanobind.cmake_dir()}", f"-DPython_EXECUTABLE={sys.executable}"]
    return _builds_of("test", files, "-DTILEWRIGHT_PYTHON=ON", *python)


def _arm_builds(files: list[Path]) -> list[Build]:
    plain = [build.with_flags("--target=aarch64-linux-gnu") for build in _builds_of("neon", files)]
    kernels = [build for build in plain if build.file.name.endswith(".simd.cc")]
    return plain + [build.with_flags("-march=armv8.2-a+dotprod") for build in kernels]


def _cuda_builds(files: set[Path], nvcc: str) -> list[Build]:
    """For the headers that the stand-in replaces, and what only nvcc takes of the others."""
    # Clang includes this header unasked, and the toolkit from PyPI lacks it.
    (FOLDER / "curand_mtgp32_kernel.h").touch()
    flags = ("-xcuda", "-std=c++20", "--cuda-device-only", "-nocudalib", f"-idirafter{FOLDER}")
    flags += (
        f"--cuda-path={Path(nvcc).resolve().parents[1]}",
        f"-I{ROOT}/include",
        f"-I{ROOT}/src",
    )
    return [
        Build(file, gpu, (*flags, f"--cuda-gpu-arch={gpu}"))
        for file in sorted(files)
        for gpu in ("sm_80", "sm_90a")
    ]


def tidy_commands(files: list[Path], pool: Executor) -> tuple[list[list[str]], list[str]]:
    """The commands, and a complaint about each section that none of them sees."""
    x86 = sorted(_x86_builds(files), key=Build.rank)
    first_builds: dict[Path, Build] = {}
    for build in x86:
        first_builds.setdefault(build.file, build)
    chosen = list(first_builds.values())
    nvcc = shutil.which("nvcc")

    with tempfile.TemporaryDirectory() as folder:
        skeleton = Skeleton(ROOT, files, Path(folder))

        def trace(builds: list[Build]) -> dict[Build, set[str]]:
            seen = pool.map(skeleton.seen_by, [build.command() for build in builds])
            return dict(zip(builds, seen, strict=True))

        unseen = skeleton.sections.difference(*trace(chosen).values())

        def cover_with(builds: list[Build]) -> None:
            seen = trace(builds)
            while any(unseen & sections for sections in seen.values()):
                # Of those that add the most, the one that sees the least is the quickest.
                best = max(seen, key=lambda build: (len(seen[build] & unseen), -len(seen[build])))
                chosen.append(best)
                unseen.difference_update(seen[best])

        cover_with([build for build in x86 if build not in chosen])
        if shutil.which(ARM_COMPILER):
            cover_with(_arm_builds(files))
        if nvcc:
            cover_with(_cuda_builds({ROOT / name.rpartition(":")[0] for name in unseen}, nvcc))

    complaints = [f"{name}: no build shows this code to clang-tidy" for name in sorted(unseen)]
    if missing := [tool for tool in (ARM_COMPILER, "nvcc") if not shutil.which(tool)]:
        print(f"lint: without {' and '.join(missing)}, {len(unseen)} sections are left to CI")
        complaints = []
    return [build.command() for build in chosen], complaints
