"""Under a real limit on memory. The random calls also refuse each allocation in turn."""

import pytest

from processes import run_python

PROGRAM = """
import mmap, pathlib, resource
import numpy as np
import tilewright as tw

x, out = np.ones((2, 4096, 1024), "f")
tw.set_num_threads(64)
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
_, most = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (used + ({spare} << 20), most))
try:
    {call}
except MemoryError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_AS, (most, most))
print(out.min(), out.max(), tw.softmax_grad(x, x)[-1, -1])
"""


def under_limit(call, spare=4):
    done = run_python(PROGRAM.format(call=call, spare=spare))
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("tw.softmax_grad(x, x)", "softmax_grad: no memory for a float32 result of shape"),
        ("tw.scatter_max(x, np.zeros(4096, int), 0, out)", "scatter_max: no memory for a"),
        ("tw.softmax_grad(x[:, ::-1], x, out=out)", "softmax_grad: no memory for its temporary"),
    ],
    ids=["result", "second result", "scratch"],
)
def test_it_is_an_error_that_leaves_out_alone_and_the_next_call_works(call, message):
    error, values = under_limit(call)
    assert error.startswith(message)
    assert values == "1.0 1.0 -1023.0"


@pytest.mark.parametrize("spare", [4, 30])
def test_a_call_makes_do_with_the_threads_that_can_start(spare):
    assert under_limit("tw.softmax_grad(x, x, out=out)", spare) == ["-1023.0 -1023.0 -1023.0"]
