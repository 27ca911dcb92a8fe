"""Python's threads and processes, with one random call of each operator."""

import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import tilewright as tw
from mhc_formulas import as_tuple
from processes import run_python
from random_calls.draw import Draw
from random_calls.memory import to_numpy, to_torch
from random_calls.trial import OPERATORS, bits_of
from stress import outcomes
from tilewright import _core

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:This process .* fork")


@pytest.fixture(scope="module")
def cases():
    return [operator(Draw(seed)) for seed, operator in enumerate(OPERATORS)]


@pytest.fixture
def _three_workers():
    threshold = _core.set_bytes_per_worker(1)
    tw.set_num_threads(3)
    yield
    tw.set_num_threads(0)
    _core.set_bytes_per_worker(threshold)


def copies(case, convert=np.asarray):
    return {
        name: convert(value.copy()) if isinstance(value, np.ndarray) else value
        for name, value in case.arguments.items()
    }


def bits(case, with_gradients=False):
    arguments = copies(case, to_torch if with_gradients else np.asarray)
    names = case.differentiable if with_gradients and arguments.get("out") is None else ()
    leaves = [arguments[name].requires_grad_() for name in names]
    results = as_tuple(case.function(**arguments))
    if leaves:
        results += torch.autograd.grad(results[0], leaves, results[0], materialize_grads=True)
    return [bits_of(to_numpy(result)) for result in results]


@pytest.mark.usefixtures("_three_workers")
def test_many_threads_at_once_get_the_bits_of_one(cases):
    calls = [partial(bits, case, gradients) for case in cases for gradients in (False, True)]
    alone = [call() for call in calls]
    order = list(range(len(calls))) * 8
    random.Random(0).shuffle(order)
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda i: calls[i]() == alone[i], order))
    assert all(together)


def test_a_thread_waits_for_another_that_is_registering_the_operators():
    done = run_python(
        "import sys, threading, torch, tilewright as tw\n"
        "x = torch.ones(2, requires_grad=True)\n"
        "def call(): print(end=str(tw.softmax_grad(x, x).requires_grad))\n"
        "class Pause:\n"
        "    def find_spec(name, *_):\n"
        "        if name == 'tilewright.torch._softmax':\n"
        "            second.start(); second.join(0.5)\n"
        "second = threading.Thread(target=call)\n"
        "sys.meta_path.insert(0, Pause)\n"
        "call()"
    )
    assert done.stdout == "TrueTrue", done.stderr


def lets_another_thread_run(call, seconds):
    """While `call` repeats, with the interpreter told never to hand the GIL over by itself."""
    start, progress = threading.Event(), []
    other = threading.Thread(target=lambda: progress.append(start.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        start.set()
        deadline = time.monotonic() + seconds
        while not progress and time.monotonic() < deadline:
            call()
        return bool(progress)
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_every_operator_releases_the_gil(cases):
    assert not lets_another_thread_run(_core.machine_info, 0.1)
    for case in cases:
        assert lets_another_thread_run(partial(case.function, **copies(case)), 120)


@pytest.mark.usefixtures("_three_workers")
def test_a_forked_child_gets_the_bits_of_its_parent(cases):
    parents = [bits(case) for case in cases]
    in_child = outcomes(range(len(cases)), lambda i: bits(cases[i]) == parents[i], "fork")
    assert [same for _, same, _ in in_child] == [True] * len(cases)


@pytest.mark.parametrize("ones", ["numpy.ones(shape, 'f')", "torch.ones(shape)"])
def test_a_new_thread_follows_the_number_that_pytorch_was_given(ones):
    done = run_python(
        "import os, threading, numpy, torch, tilewright as tw\n"
        "shape = 2048, 512\n"
        f"x = {ones}\n"
        "def count_helpers():\n"
        "    before = set(os.listdir('/proc/self/task'))\n"
        "    tw.non_finite_check([x])\n"
        "    print(len(set(os.listdir('/proc/self/task')) - before))\n"
        "for threads in 1, 3:\n"
        "    torch.set_num_threads(threads)\n"
        "    thread = threading.Thread(target=count_helpers)\n"
        "    thread.start(); thread.join()",
        OMP_NUM_THREADS="2",
    )
    assert done.stdout.split() == ["0", "2"], done.stderr


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="OpenMP spins only on several cores")
def test_threads_that_must_share_a_core_stop_waiting_for_each_other():
    done = run_python(
        "import os, resource, numpy as np, tilewright as tw\n"
        "x = np.ones((128, 512), 'f')\n"
        "tw.softmax_grad(x, x)\n"
        "core = min(os.sched_getaffinity(0))\n"
        "for thread in os.listdir('/proc/self/task'): os.sched_setaffinity(int(thread), {core})\n"
        "def preemptions(): return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw\n"
        "before = preemptions()\n"
        "for _ in range(400): tw.softmax_grad(x, x)\n"
        "print(preemptions() - before)",
        OMP_NUM_THREADS="2",
        OMP_WAIT_POLICY="active",
    )
    # Each call on two spinning threads ends only when the scheduler has preempted the caller.
    assert int(done.stdout) < 200, done.stderr


BUSY_DAEMONS = """
import os, signal, sys, threading, numpy as np, tilewright as tw
x = np.ones((256, 256), "f")
index = np.arange(256) % 7
class SlowZero:
    def __index__(self):
        threading.Event().wait(0.01)
        return 0
def repeat(call, started):
    while True:
        call()
        started.set()
for call in (
    lambda: tw.softmax_grad(x, x),
    lambda: tw.scatter_max(x, index),
    lambda: tw.softmax_grad(x, x, dim=SlowZero()),
    tw.synchronize,
):
    started = threading.Event()
    threading.Thread(target=repeat, args=(call, started), daemon=True).start()
    started.wait()
signal.alarm(60)
class SlowToFinalise:
    def __del__(self, sleep=__import__("time").sleep):
        sleep(0.1)
sys.modules["slow"] = SlowToFinalise()
"""


def test_daemon_threads_inside_calls_leave_the_exit_status_alone():
    done = run_python(BUSY_DAEMONS + "sys.exit(7)")
    assert (done.returncode, done.stderr) == (7, "")


def test_the_exit_waits_for_a_daemon_thread_inside_the_dispatcher():
    done = run_python(
        "import sys, threading, time, torch, tilewright as tw\n"
        "from tilewright.torch import _library\n"
        "started, twin = threading.Event(), _library.DISPATCHED['softmax_grad']\n"
        "def slow_twin(*arguments):\n"
        "    started.set(); time.sleep(0.5); print(twin(*arguments).tolist(), flush=True)\n"
        "_library.DISPATCHED['softmax_grad'] = slow_twin\n"
        "x = torch.ones(2, requires_grad=True)\n"
        "threading.Thread(target=tw.softmax_grad, args=(x, x), daemon=True).start()\n"
        "started.wait(); sys.exit(7)"
    )
    assert (done.returncode, done.stdout) == (7, "[-1.0, -1.0]\n"), done.stderr


def test_a_forked_child_does_not_wait_for_the_calls_of_its_parent():
    done = run_python(
        BUSY_DAEMONS + "if os.fork() == 0: signal.alarm(60); sys.exit(7)\n"
        "print(os.waitstatus_to_exitcode(os.wait()[1]))"
    )
    assert (done.returncode, done.stdout) == (0, "7\n"), done.stderr


def test_an_exit_handler_can_still_wait_for_a_call_in_a_daemon_thread():
    done = run_python(
        "import atexit, signal, threading\n"
        "start = threading.Event()\n"
        "atexit.register(lambda: (start.set(), thread.join()))\n"
        "import numpy as np, tilewright as tw\n"
        "def work(): start.wait(); print(tw.non_finite_check([np.float32([np.inf])]))\n"
        "thread = threading.Thread(target=work, daemon=True)\n"
        "thread.start(); signal.alarm(60)"
    )
    assert (done.returncode, done.stdout) == (0, "[1.]\n"), done.stderr
