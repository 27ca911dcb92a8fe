"""Past a limit, each reader refuses a file by name, whatever its size, under a cap on memory.

The files are sparse, so the large ones take no room.
"""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from checkpoints import INDEX

HUGE = 2**33
MANY = b"[]," * 2**20


def safetensors(header):
    return len(header).to_bytes(8, "little") + header + b"\0"


def one_tensor(shape, size=1):
    fields = {"dtype": "U8", "shape": shape, "data_offsets": [0, size]}
    return safetensors(json.dumps({"w": fields}).encode())


def npy(shape):
    header = repr({"descr": "<f4", "fortran_order": False, "shape": shape}).encode()
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + bytes(4)


def write(name, content, size=None):
    Path("in", name).write_bytes(content)
    os.truncate(Path("in", name), size or len(content))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


@pytest.fixture
def refusal(cli):
    """The message of a command, or of `load_mx`."""

    def run(reader, *arguments):
        tracemalloc.start()
        try:
            if reader == "load_mx":
                with pytest.raises(ValueError, match=r"^in/") as caught:
                    tw.load_mx("in")
                message = str(caught.value)
            else:
                status, out, message = cli(reader, *arguments)
                assert (status, out) == (2, "")
            assert tracemalloc.get_traced_memory()[1] < 2**23
        finally:
            tracemalloc.stop()
        assert list(Path().iterdir()) == [Path("in")]
        return message

    return run


FILE = "model.safetensors"
CHECKPOINTS = {
    "header": (FILE, (2**32).to_bytes(8, "little"), HUGE, f"at most {2**26} bytes"),
    "values": (FILE, safetensors(b'{"w": [' + MANY + b"1]}"), None, f"at most {2**21} values"),
    "axes": (FILE, one_tensor([1] * 33), None, "at most 32 axes"),
    "elements": (FILE, one_tensor([2**32, 2**32], 0), HUGE, "2^48 elements"),
    "truncated": (FILE, one_tensor([2**40], 2**40), HUGE, "truncated: 'w'"),
    "index": (INDEX, b"{", HUGE, f"at most {2**26} bytes"),
    "index's values": (INDEX, b'{"w": [' + MANY + b"1]}", None, f"at most {2**21} values"),
}


@pytest.mark.parametrize("command", ["load_mx", "scan in", "quantize in out"])
@pytest.mark.parametrize("case", CHECKPOINTS)
def test_checkpoints(refusal, command, case):
    name, content, size, cause = CHECKPOINTS[case]
    write(name, content, size)
    message = refusal(*command.split())
    assert (f"in/{name}: " in message, cause in message) == (True, True)


def test_the_config_of_a_checkpoint_to_quantise(refusal):
    write(FILE, one_tensor([1]))
    write("config.json", b"{", HUGE)
    assert f"config.json: expected at most {2**26} bytes" in refusal("quantize", "in", "out")


@pytest.mark.parametrize(
    ("content", "size", "cause"),
    [
        (b"\x93NUMPY\2\0" + (2**30).to_bytes(4, "little"), HUGE, "at most 10000 bytes"),
        (npy((1,) * 65), None, "dimension"),
        (npy((2**32, 2**32)), None, "overflow"),
        (npy((2**40,)), HUGE, "greater than file size"),
    ],
    ids=["header", "axes", "elements", "truncated"],
)
def test_npy_files(refusal, content, size, cause):
    write("x.npy", content, size)
    message = refusal("scan", "in")
    assert ("x.npy: not a readable" in message, cause in message) == (True, True)


def test_sample_files(cli, refusal):
    sample = ["softmax_grad", "in", "--shape"]
    assert cli("generate", *sample, "2,3")[0] == 0
    assert "less than 2^56" in refusal("check", *sample, f"{2**28},{2**28}")
    assert f"expected {2**42} bytes" in refusal("check", *sample, f"{2**20},{2**20}")
    np.zeros(6, np.float32).tofile("in/actual.bin")
    for name in ("actual.bin", "output/golden.bin", "input/input_y.bin"):
        os.truncate(Path("in", name), HUGE)
        message = refusal("check", *sample, "2,3", "--actual", "in/actual.bin")
        assert f"in/{name}: expected 24 bytes (float32 [2, 3]), got {HUGE} bytes" in message
