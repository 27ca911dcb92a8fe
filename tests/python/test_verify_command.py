"""`verify` with real processes. The kernels are shell scripts and C, which start quickly."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from extras import needs

RIGHT = '(cd "$1" && "$DIVIDE")\n'
COPY = 'cp "$1/output/golden.bin" "$1/actual.bin"\n'
ZEROS = 'head -c "$(wc -c < "$1/output/golden.bin")" /dev/zero > "$1/actual.bin"\n'
HANG_WITH_A_CHILD = "echo waiting; sleep 100 & echo $! >> children; wait\n"
OPERATOR = ["scatter_mean_div", "--shape", "_,16"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The folder for temporary files, with a name that no shell would leave alone."""
    folder = tmp_path / "a b;touch hacked $(touch hacked) 'c {} [red]"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture(scope="module")
def divide(tmp_path_factory):
    program = tmp_path_factory.mktemp("kernel") / "divide"
    source = Path(__file__).parent / "npu_kernels/divide.c"
    subprocess.run(["cc", source, "-o", program], check=True)
    return program


@pytest.fixture
def verify(cli, divide, monkeypatch):
    monkeypatch.setenv("DIVIDE", str(divide))

    def run(script, *options, op=OPERATOR):
        Path("kernel.sh").write_text(script)
        return cli("verify", *op, "--run", "sh kernel.sh {}", *options)

    return run


def with_rows(rows, script):
    return f'if grep -q \'"shape": \\[{rows},\' "$1/sample.json"; then\n{script}else\n{RIGHT}fi\n'


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def children_are_dead():
    def is_alive(pid):
        try:
            return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return False

    return not any(map(is_alive, Path("children").read_text().split()))


def test_a_right_kernel_passes_and_leaves_nothing(verify, scratch):
    status, out, err = verify(RIGHT, "--keep", "kept", "--standard", "opbase")
    assert (status, err) == (0, "")
    assert f"all {out.count('  PASS  ')} samples passed" in out
    assert "share that matches 1, must be at least 0.99" in out
    assert not [*scratch.iterdir(), *Path().glob("kept"), *Path().glob("hacked")]


def test_a_result_that_comes_from_the_golden_file_fails(verify):
    status, out, _ = verify(COPY)
    assert (status, out.count("  FAIL  ")) == (1, 1)
    assert "the command copied 16 elements from output/golden.bin" in out


def test_a_command_may_check_itself_against_the_golden_file(verify):
    assert verify(RIGHT + 'cmp "$1/output/golden.bin" "$1/actual.bin"\n')[0] == 0


def test_a_failure_is_shrunk_and_kept_and_its_commands_repeat_it(verify, cli, scratch):
    status, out, _ = verify(ZEROS)
    assert (status, "shrunk from 240,16:\nFAIL 1,16: 16 of 16 elements wrong" in out) == (1, True)
    (kept,) = scratch.iterdir()
    again, check = (shlex.split(line[12:]) for line in out.splitlines()[-2:])
    assert (again, cli(*check[1:])[0]) == (["sh", "kernel.sh", str(kept)], 1)
    Path("kernel.sh").write_text(RIGHT)
    subprocess.run(again, check=True)
    assert cli(*check[1:])[0] == 0
    assert not Path("hacked").exists()


def test_json_has_every_sample_and_the_diagnosis(verify):
    needs("matplotlib")
    options = ["--json", "--keep", "kept", "--workers", 8, "--plot", "errors.svg"]
    status, out, err = verify(ZEROS, *options)
    report = json.loads(out)
    assert (status, report["passed"], err.count("FAIL")) == (1, False, len(report["samples"]))
    assert [9, 16] in [sample["shape"] for sample in report["samples"]]  # one more than 8 cores
    failure = report["failure"]
    assert (failure["cause"]["name"], failure["folder"]) == ("all zeros", "kept")
    assert failure["plan"]["involved"][0]["worker"] == 0
    assert "<svg" in Path("errors.svg").read_text()


@pytest.mark.parametrize(
    ("script", "name", "text"),
    [
        (RIGHT + "exit 3\n", "crash", "exited with status 3"),
        ("kill -SEGV $$\n", "crash", "died of signal 11"),
        ("", "no result", "left no actual.bin"),
        ('mkfifo "$1/actual.bin"\n', "no result", "left no actual.bin"),
        ('rm -r "$1"\n', "no result", "left no actual.bin"),
        (
            'echo > "$1/actual.bin"\n',
            "wrong size",
            "has 1 bytes, where float32 [41, 16] takes 2624",
        ),
        (ZEROS + 'cp "$1/actual.bin" "$1/input/src.bin"\n', "inputs changed", "input/src.bin"),
        (ZEROS + 'cp "$1/actual.bin" "$1/output/golden.bin"\n', "all zeros", "is zero"),
    ],
)
def test_one_bad_run_fails_only_its_sample(verify, script, name, text):
    status, out, _ = verify(with_rows(41, "seq 100\n" + script), "--json")
    (failed,) = [sample for sample in json.loads(out)["samples"] if not sample["passed"]]
    assert (status, failed["shape"], failed["cause"]["name"]) == (1, [41, 16], name)
    assert text in failed["cause"]["text"]
    assert failed["output"][-2:] == ["99", "100"]


def test_a_crash_shows_the_last_lines_as_text(verify):
    script = "seq 100000; printf 'bad \\033[2J \\377 [bold]' >&2; exit 1\n"
    out = verify(with_rows(41, script), "--keep", "kept")[1]
    assert "100000\n            bad \\x1b[2J \ufffd [bold]\n" in out
    assert "99900" not in out
    assert "99900" in Path("kept/command.log").read_text("utf-8")


def test_each_kind_of_problem_shows_its_output(verify):
    script = with_rows(7, "echo out of memory; exit 1\n").replace(RIGHT, ZEROS)
    assert "exited with status 1\n  output    out of memory\n" in verify(script)[1]


def test_hangs_are_killed_with_their_children_and_end_the_run(verify):
    status, out, _ = verify(HANG_WITH_A_CHILD, "--timeout", 0.3)
    assert (status, out.count("  hang\n")) == (1, 3)
    assert "were not run, after 3 hangs" in out
    assert "killed after 0.3 seconds" in out
    wait_until(children_are_dead)


def test_a_child_that_outlives_the_command_holds_nothing_up(verify):
    assert verify("sleep 100 & echo $! >> children\n" + RIGHT)[0] == 0
    wait_until(children_are_dead)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_command_too(scratch, number):
    Path("kernel.sh").write_text(HANG_WITH_A_CHILD)
    # A job in the background inherits an ignored SIGINT.
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from tilewright.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", code, "verify", *OPERATOR, "--run", "sh kernel.sh {}"]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as process:
        wait_until(lambda: Path("children").exists() and Path("children").read_text())
        process.send_signal(number)
        assert (process.wait(), process.stderr.read()) == (128 + number, b"")
    wait_until(children_are_dead)
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("./missing {}", "cannot start ./missing: No such file"),
        ("./kernel.sh {}", "cannot start ./kernel.sh: Permission denied"),
        ("make && ./run {}", "starts no shell, so && would be an argument"),
    ],
)
def test_a_command_that_cannot_start_exits_2(cli, scratch, command, message):
    Path("kernel.sh").write_text(RIGHT)
    status, out, err = cli("verify", *OPERATOR, "--run", command)
    assert (status, out, message in err) == (2, "", True)
    assert not list(scratch.iterdir())


def test_keep_replaces_only_an_earlier_failure(verify, cli):
    flag_of_zero = 'head -c 4 /dev/zero > "$1/actual.bin"\n'
    assert verify(ZEROS, "--keep", "kept")[0] == 1
    status, out, _ = verify(flag_of_zero, "--keep", "kept", op=["non_finite_check"])
    assert (status, "the flag is 0 whatever the input" in out) == (1, True)
    names = {"actual.bin", "command.log", "input_t0.bin", "sample.json"}
    assert {path.name for path in Path("kept").iterdir()} == names

    Path("kept/notes.txt").write_text("mine")
    cli("generate", "softmax_grad", "generated", "--shape", "2,2")
    for folder in ("kept", "generated", ".", "kernel.sh", "kernel.sh/kept"):
        assert verify(ZEROS, "--keep", folder)[:2] == (2, "")
    assert Path("kept/notes.txt").read_text() == "mine"
