"""How `check` and `verify` show a verdict: as text, as JSON and as a picture."""

import textwrap
from pathlib import Path

from rich.text import Text

from tilewright._testbench.judging import Verdict
from tilewright._testbench.operators.base import Sampled
from tilewright._testbench.raw_files import write_whole
from tilewright._testbench.samples import Sample
from tilewright.cli.command import console, printable

_LABEL_WIDTH = 10


def status_word(passed: bool) -> Text:
    return Text("PASS", "green") if passed else Text("FAIL", "bold red")


def print_labelled(label: str, text: str, wrap: bool = True) -> None:
    """Only a terminal gets wrapped lines, so that a log has one line for each label."""
    terminal, lines = console(), [printable(text)]
    if wrap and terminal.is_terminal:
        lines = textwrap.wrap(lines[0], max(terminal.width - _LABEL_WIDTH - 2, 20))
    body = Text(f"\n  {'':{_LABEL_WIDTH}}".join(lines), "bold" if label == "cause" else "")
    terminal.print(Text.assemble("  ", (f"{label:{_LABEL_WIDTH}}", "dim"), body), soft_wrap=True)


def print_verdict(subject: str, verdict: Verdict) -> None:
    headline = Text.assemble(status_word(verdict.passed), f" {subject}: {verdict.summary}")
    console().print(headline, soft_wrap=True)
    for label, text in verdict.lines:
        print_labelled(label, text)
    if verdict.cause and verdict.cause.text != verdict.summary:
        print_labelled("cause", verdict.cause.text)


def as_json(op: Sampled, verdict: Verdict) -> dict[str, object]:
    head = {"op": op.name, "shape": op.shape, "dtype": op.dtype, "passed": verdict.passed}
    cause = verdict.cause and {"name": verdict.cause.name, "text": verdict.cause.text}
    return {**head, "summary": verdict.summary, **verdict.details, "cause": cause}


def save_plot(path: Path, sample: Sample, verdict: Verdict) -> None:
    from tilewright._testbench.plot import draw  # matplotlib is an extra.

    write_whole(path, draw(sample, verdict, path.suffix[1:].lower()))
