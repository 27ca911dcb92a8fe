"""What is public must keep working, so nothing becomes public without a row in the index."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import tilewright as tw
import tilewright.torch

ROOT = Path(__file__).parents[2]
PACKAGES = [tw, tilewright.torch]
# Members of the packed layers that are not for users: the package calls the first, and PEFT looks
# for the other two by name.
INTERNAL = {"W_q", "dequantize"}


def public(names):
    return {name for name in names if not name.startswith("_")}


def indexed(heading):
    """The names in one table of docs/api.md, each with the target of its row's link."""
    page = (ROOT / "docs/api.md").read_text("utf-8")
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    links = {}
    for names, phrase in re.findall(r"^\| (`.*?`) \| (.*) \|$", section, re.M):
        (target,) = re.findall(r"\]\((.*?)\)", phrase)
        for name in re.findall(r"`(.*?)`", names):
            assert name not in links, f"{name} has two rows"
            links[name] = target
    return links


def own_members(kind):
    """The methods and properties that tilewright adds to those of other libraries' classes."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tilewright")]
    theirs = {name for base in kind.__mro__ if base not in ours for name in dir(base)}
    return public(name for base in ours for name in vars(base)) - theirs - INTERNAL


def instance_attributes():
    """The index may also list an attribute that only an instance has."""
    gate_up, down = (tw.mx_quantize(torch.ones(1, rows, 32), "e2m1") for rows in (64, 32))
    examples = [
        tilewright.torch.MXLinear(tw.mx_quantize(torch.ones(1, 32), "e2m1")),
        tilewright.torch.MXExperts(gate_up, down),
        tilewright.torch.HyperConnection(torch.tanh, 2),
    ]
    return {f"{type(example).__name__}.{name}" for example in examples for name in dir(example)}


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_shows_only_what_it_lists(package):
    modules = public(module.name for module in pkgutil.iter_modules(package.__path__))
    assert modules <= {"torch", "cli", "bench"}  # The manual says that the last two are private.
    assert public(vars(package)) - modules == set(package.__all__)


@pytest.mark.parametrize("package", PACKAGES)
def test_the_index_has_exactly_the_python_names(package):
    defined = set(package.__all__) | ({"__version__"} & set(vars(package)))
    for name in package.__all__:
        value = getattr(package, name)
        assert value.__doc__, name
        if inspect.isclass(value):
            defined |= {f"{name}.{member}" for member in own_members(value)}
    listed = set(indexed(package.__name__))
    assert listed == defined | (listed & instance_attributes())


def test_the_index_has_exactly_the_cpp_names_and_links_each_to_its_header():
    declaration = r"^(?:(?:struct|class|enum class|using) (\w+)|\w[\w:<>, ]* (\w+)\()"
    declared = {
        type_name or function: f"../include/tilewright/{header.name}"
        for header in ROOT.glob("include/tilewright/*.h")
        for type_name, function in re.findall(declaration, header.read_text("utf-8"), re.M)
    }
    assert indexed("C++") == declared


def test_every_command_and_option_is_in_the_manual(cli):
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    commands = re.findall(r"^    (\w+)  ", cli("--help")[1], re.M)
    assert "quantize" in commands
    helps = "".join(cli(command, "--help")[1] for command in commands)
    options = set(re.findall(r"^  (--[a-z-]+)", helps, re.M))
    assert "--fast-memory" in options
    names = {*options, *(f"tilewright {command}" for command in commands)}
    assert not {name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", manual)}
