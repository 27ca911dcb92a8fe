import re
import shlex
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.cli import main

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/models.md",
        "docs/operators.md",
        "docs/scatter.md",
        "docs/checkpoints.md",
        "docs/loss-scaling.md",
        "docs/hyper-connections.md",
        "docs/pytorch.md",
    ],
)
def test_python_examples(page):
    code = "\n".join(blocks(page, "python"))
    assert "assert" in code
    exec(code, {})


@pytest.mark.parametrize("page", ["README.md", "docs/samples.md"])
def test_command_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    commands = re.findall(
        r"^\$ tilewright (.*)\n((?:[^$].*\n)*)", "".join(blocks(page, "console")), re.M
    )
    assert commands
    for command, shown in commands:
        assert main(shlex.split(command)) == 0
        assert capsys.readouterr().out.startswith(shown.partition("...")[0])


def test_every_public_name_has_a_docstring_and_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    for name in tw.__all__:
        assert getattr(tw, name).__doc__
        assert name in manual
