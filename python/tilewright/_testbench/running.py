"""Runs a user's command on a sample folder, without a shell."""

import os
import shlex
import signal
import subprocess
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilewright._testbench.folders import contents_of, fill
from tilewright._testbench.guesses import Cause
from tilewright._testbench.mistakes.layouts import explain_size
from tilewright._testbench.raw_files import RawFile
from tilewright._testbench.samples import Sample
from tilewright._testbench.wording import counted
from tilewright._types import Array

ACTUAL = "actual.bin"
_OUTPUT_KEPT = 2**16
_DECOY = -49152.0
"""It fills a false golden file. Every dtype holds it, and no right result comes near it."""
_SHELL_OPERATORS = {"&&", "||", "|", ";", "&", "<", ">", ">>", "2>&1"}


@dataclass(frozen=True)
class Outcome:
    """What a kernel did with one sample."""

    result: Array | None
    problem: Cause | None = None
    """Why there is no result to judge."""
    output: str = ""
    """The end of what it printed."""


HANG = "hang"


def split_command(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise ValueError(f"--run cannot be split into words: {error}") from None
    if not any("{}" in word for word in words):
        raise ValueError(f"--run must have {{}} where the sample's folder goes, got {command!r}")
    if operators := _SHELL_OPERATORS.intersection(words):
        raise ValueError(
            f"--run starts no shell, so {min(operators)} would be an argument; "
            "put the steps in a script"
        )
    return words


def _execute(arguments: list[str], timeout: float) -> tuple[int | None, str]:
    """The exit status, or None after a hang, and the end of the output."""
    try:
        process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise ValueError(f"cannot start {arguments[0]}: {error.strerror}") from None
    tail = bytearray()

    def drain() -> None:
        assert process.stdout
        with process.stdout as pipe:
            while chunk := os.read(pipe.fileno(), _OUTPUT_KEPT):
                tail.extend(chunk)
                del tail[:-_OUTPUT_KEPT]

    reader = threading.Thread(target=drain, daemon=True)
    status = None
    try:
        reader.start()
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(timeout)
    finally:
        # Its children die with it, or one of them could keep the device busy.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    reader.join(1)  # A daemon that the command started may hold the pipe open for ever.
    return status, bytes(tail).decode(errors="replace")


def _problem(status: int | None, timeout: float, path: Path, file: RawFile) -> Cause | None:
    if status is None:
        return Cause(HANG, f"the command was killed after {timeout:g} seconds (--timeout)")
    if status < 0:
        return Cause("crash", f"the command died of signal {-status}: {signal.strsignal(-status)}")
    if status > 0:
        return Cause("crash", f"the command exited with status {status}")
    if not path.is_file():
        return Cause("no result", f"the command left no {ACTUAL} in the sample's folder")
    if (size := path.stat().st_size) != file.size:
        text = f"{ACTUAL} has {size} bytes, where {file.dtype} {list(file.shape)} takes {file.size}"
        reason = explain_size(file, size)
        return Cause(reason.name, f"{text}: {reason.text}") if reason else Cause("wrong size", text)
    return None


@dataclass(frozen=True)
class Command:
    """A kernel behind a command line. Every `{}` in `words` stands for the sample's folder."""

    words: list[str]
    timeout: float

    def arguments(self, folder: Path) -> list[str]:
        return [word.replace("{}", str(folder)) for word in self.words]

    def __call__(self, sample: Sample) -> Outcome:
        with tempfile.TemporaryDirectory(prefix="tilewright-", ignore_cleanup_errors=True) as name:
            folder, file = Path(name), sample.op.result_file()
            contents = contents_of(sample)
            hides_golden = sample.recipe is not None and sample.recipe.hides_golden
            if hides_golden:
                contents[file.name] = file.encode(np.full(file.shape, _DECOY))
            fill(folder, contents)
            status, output = _execute(self.arguments(folder), self.timeout)
            if hides_golden and (status or 0) > 0 and (folder / ACTUAL).is_file():
                status = 0  # A command that checks itself against the false file must fail.
            if problem := _problem(status, self.timeout, folder / ACTUAL, file):
                return Outcome(None, problem, output)
            for input_file in map(sample.op.files().__getitem__, sample.inputs):
                path = folder / input_file.name
                if path.is_file() and path.read_bytes() != contents[input_file.name]:
                    text = (
                        f"the command rewrote {input_file.name}, as a script that makes data would"
                    )
                    return Outcome(None, Cause("inputs changed", text), output)
            result = file.read(folder / ACTUAL)
        if hides_golden and (copied := ((result == _DECOY) & (sample.golden != _DECOY)).sum()):
            text = f"the command copied {counted(copied, 'element')} from {file.name}"
            return Outcome(None, Cause("golden file copied", text), output)
        return Outcome(result, output=output)
