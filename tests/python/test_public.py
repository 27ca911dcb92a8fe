"""What is public must keep working, so nothing becomes public without being in the manual."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import tilewright as tw
import tilewright.torch
from tilewright.torch._library import DISPATCHED

ROOT = Path(__file__).parents[2]
MANUAL = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
PACKAGES = [tw, tilewright.torch]


def public(names):
    return {name for name in names if not name.startswith("_")}


def undocumented(names):
    return {name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", MANUAL)}


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_shows_only_what_it_lists(package):
    modules = public(module.name for module in pkgutil.iter_modules(package.__path__))
    assert modules <= {"torch", "cli", "bench"}  # the manual disowns the last two
    assert public(vars(package)) - modules == set(package.__all__)


@pytest.mark.parametrize("package", PACKAGES)
def test_every_name_and_member_has_a_docstring_and_is_in_the_manual(package):
    names = set(package.__all__)
    for name in package.__all__:
        value = getattr(package, name)
        assert value.__doc__, name
        if inspect.isclass(value):
            inherited = {member for base in value.__bases__ for member in dir(base)}
            names |= public(vars(value)) - inherited
    assert not undocumented(names)


def test_every_command_and_option_is_in_the_manual(cli):
    commands = re.findall(r"^    (\w+)  ", cli("--help")[1], re.M)
    assert "quantize" in commands
    helps = "".join(cli(command, "--help")[1] for command in commands)
    options = set(re.findall(r"^  (--[a-z-]+)", helps, re.M))
    assert "--fast-memory" in options
    assert not undocumented({*options, *(f"tilewright {command}" for command in commands)})


def test_functions_take_the_same_arguments_through_the_dispatcher():
    def arguments(function):
        spec = inspect.getfullargspec(inspect.unwrap(function))
        return spec.args, spec.defaults, spec.kwonlyargs, spec.kwonlydefaults

    twins = {name: DISPATCHED[name] for name in tw.__all__ if name in DISPATCHED}
    spelled_out = [name for name, twin in twins.items() if not inspect.getfullargspec(twin).varargs]
    assert "mx_matmul" in spelled_out
    for name in spelled_out:
        assert arguments(twins[name]) == arguments(getattr(tw, name)), name
