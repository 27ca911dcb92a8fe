"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from extras import needs

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


def text(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text(page), re.M | re.S)


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def run_python(page):
    exec("\n".join(blocks(page, "python")), {})


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples(page):
    if page == "docs/pyg.md":
        needs("torch_geometric")
    assert "assert" in "".join(blocks(page, "python"))
    run_python(page)


def run_commands(block, cli):
    """Each must print what the page shows, where a line of `...` stands for any lines."""
    commands = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M)
    for command, shown in commands:
        program, *arguments = shlex.split(command)
        if program != "tilewright":
            subprocess.run([program, *arguments], check=True)
            continue
        status, out, err = cli(*arguments)
        refused = shown.startswith("tilewright ")
        assert status == (2 if refused else int("NaN or Inf in" in shown or "FAIL" in shown))
        assert re.match(
            ".*".join(map(re.escape, re.split(r"\.\.\.\n?", shown))), out + err, re.S
        ), out
    return len(commands)


@pytest.mark.parametrize("page", ["README.md", "docs/samples.md", "docs/loss-scaling.md"])
def test_command_examples(page, cli):
    run_python(page)  # which writes the files that commands read
    assert run_commands("".join(blocks(page, "console")), cli)


def test_from_a_buggy_kernel_to_the_fix(cli, monkeypatch):
    needs("matplotlib")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv(
        "OPENBLAS_NUM_THREADS", "1"
    )  # or each run spends most of its time on threads
    Path("examples").symlink_to(ROOT / "examples")
    steps = re.findall(r"^```(console|diff)\n(.*?)^```", text("docs/npu-kernels.md"), re.M | re.S)
    assert [language for language, _ in steps].count("diff") == 2
    for language, block in steps:
        if language == "console":
            assert run_commands(block, cli)
            continue
        old, new = ("".join(re.findall(rf"^\{sign}(.*\n)", block, re.M)) for sign in "-+")
        source = Path("kernel.py").read_text()
        assert old in source
        Path("kernel.py").write_text(source.replace(old, new))


@pytest.mark.filterwarnings("ignore")  # transformers' and PEFT's advice
def test_model_examples(cli, monkeypatch):
    """On small random models under the same names, in place of downloads."""
    for package in ("transformers", "peft", "accelerate", "lightning"):
        needs(package)
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    import small_models

    monkeypatch.setattr("tilewright.torch._models.calibration.samples.TOKENS", 16)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(small_models.VOCABULARY)}, "w3"))
    smol = "HuggingFaceTB/SmolLM2-135M-Instruct"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template="w4").save_pretrained(smol)
    small_models.dense_model("llama").save_pretrained(smol)
    oss = small_models.dense_model("gpt_oss")
    small_models.save_with_twin(oss, Path("openai/gpt-oss-20b"), Path("twin"))
    (command,) = re.findall(r"^tilewright (.*)", blocks("docs/models.md", "sh")[0], re.M)
    assert all(command in text(page) for page in ("README.md", "docs/quantizing.md"))
    assert cli(*shlex.split(command))[0] == 0

    # They change global state, so they get a process of their own, and share it for its imports.
    pages = "docs/recipes.md", "docs/loss-scaling.md", "docs/models.md"
    examples = "\n".join(block for page in pages for block in blocks(page, "py"))
    without_inductor = 'fullgraph=True, backend="aot_eager"'  # which would take a minute
    Path("examples.py").write_text(examples.replace("fullgraph=True", without_inductor))
    one_rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    shown = subprocess.check_output([sys.executable, "examples.py"], env=os.environ | one_rank)
    assert b"'role': 'assistant', 'content': 'w" in shown


@pytest.mark.parametrize("page", pages_with("cpp"))
def test_cpp_snippets_come_from_the_examples(page):
    examples = [path.read_text("utf-8") for path in ROOT.glob("examples/*.cc")]
    for snippet in blocks(page, "cpp"):
        forms = snippet, textwrap.indent(snippet, "  ")
        assert any(form in example for form in forms for example in examples), snippet


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_fetch_content_snippet_configures(tmp_path):
    """Building it takes minutes, and is left to tools/check_release.sh."""
    (snippet,) = [block for block in blocks("docs/operators.md", "cmake") if "Fetch" in block]
    (tmp_path / "tilewright").symlink_to(ROOT)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(app LANGUAGES CXX)\n"
        f"add_executable(app tilewright/examples/softmax_grad.cc)\n{snippet}"
    )
    subprocess.run(["cmake", "-B", "build", "-DTILEWRIGHT_CUDA=OFF", "-Werror=dev"], check=True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
