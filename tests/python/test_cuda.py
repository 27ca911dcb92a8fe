"""Streams, graphs, devices, scratch memory and late errors. All of it needs a GPU."""

import numpy as np
import pytest
import torch

import cases
import formulas
import tilewright as tw
from backends import BF16, GPUS, Backend, assert_close, capture, normal
from processes import run_python
from tilewright import _core

CASES = {
    "softmax_grad_front": cases.softmax_grad_front((70, 960)),
    "softmax_grad": cases.softmax_grad((70, 960)),
    "softmax_grad on long rows": cases.softmax_grad((2, 131072)),
    "non_finite_check": cases.non_finite_check([1, 1000, 70_001, 33] * 4),
    "mhc_post": cases.mhc_post(9, 4, 1024),
    "scatter_mean_div": cases.scatter_mean_div(300, 64),
    "scatter_mean": cases.scatter_mean((20_000, 16), 20_000, 500),
    "scatter_mean by atomics": cases.scatter_mean((900, 4), 900, 300, BF16, deterministic=False),
    "mx_quantize": cases.mx_quantize((70, 960), "e2m1"),
    "mx_dequantize": cases.mx_dequantize((70, 960), "e4m3"),
    "mx_matmul": cases.mx_matmul(5, 300, 2880),
    "mx_matmul on floats": cases.mx_matmul(40, 130, 77, np.float32),
    "mx_matmul fast": cases.mx_matmul(65, 8500, 1184, precision="fast"),
    "mx_grouped_matmul": cases.mx_grouped_matmul(40, 5, 130, 1056),
    "mx_experts": cases.mx_experts(9, 3, 5, 96, 160),
}


def every_case(but=()):
    names = [name for name in CASES if name not in but]
    return pytest.mark.parametrize("case", [CASES[name] for name in names], ids=names)


def draw(case, backend, seed):
    arrays = case.draw(np.random.default_rng(seed))
    return arrays, [backend.put(array) for array in arrays]


def overwrite(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@every_case()
def test_a_replayed_graph_computes_from_new_inputs(gpu, case):
    _, inputs = draw(case, gpu, 0)
    graph, result = capture(lambda: case.call(*inputs))
    for seed in (1, 2, 3, 1):
        arrays, fresh = draw(case, gpu, seed)
        overwrite(inputs, fresh)
        result.fill_(np.nan)
        graph.replay()
        case.check(gpu.get(result), arrays)


def test_the_very_first_calls_can_be_captured(gpu):
    code = """
import torch, tilewright as tw
from tilewright.bench.timers import capturing
x, index = torch.ones(2, 64, device="cuda"), torch.ones(2, dtype=torch.int64, device="cuda")
with capturing(torch) as graph:
    out = tw.scatter_mean(tw.mx_matmul(x, tw.mx_quantize(x, "e2m1")), index, 0, dim_size=2)
x.fill_(3)
graph.replay()
print(out.tolist())
"""
    done = run_python(code, TILEWRIGHT_CUDA_TIER=_core.gpu_info()["gpus"][0]["tier"])
    assert done.stdout == "[[0.0, 0.0], [576.0, 576.0]]\n", done.stderr


def test_a_green_context_stays_current_and_gives_right_results(gpu):
    code = """
import ctypes, torch, tilewright as tw
from torch.cuda.green_contexts import GreenContext

def current_context():
    handle = ctypes.c_void_p()
    ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(handle))
    return handle.value

x = torch.full((2, 8192), 3.0, device="cuda", dtype=torch.bfloat16)
primary, green = current_context(), GreenContext.create(num_sms=8, device_id=0)
green.set_context()
before = current_context()
out = tw.mx_matmul(x, tw.mx_quantize(x, "e2m1"))
tw.synchronize()
print(primary != before == current_context(), out.unique().tolist())
green.pop_context()
"""
    done = run_python(code, TILEWRIGHT_CUDA_TIER=_core.gpu_info()["gpus"][0]["tier"])
    assert done.stdout == "True [73728.0]\n", done.stderr


@every_case()
def test_work_queues_on_the_current_stream(gpu, case):
    (_, inputs), (arrays, fresh) = draw(case, gpu, 0), draw(case, gpu, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        case.call(*inputs)  # loading a kernel waits for the GPU, which would hide a wrong stream
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream gets to the old inputs first
        overwrite(inputs, fresh)
        got = gpu.get(case.call(*inputs))
    case.check(got, arrays)


@every_case()
def test_streams_that_run_at_once_share_nothing(gpu, case):
    jobs = [(torch.cuda.Stream(), *draw(case, gpu, seed)) for seed in range(4)]
    case.call(*jobs[0][2])
    torch.cuda.synchronize()
    torch.cuda._sleep(50_000_000)  # holds them all back, so that they start together
    results = []
    for stream, _, inputs in jobs:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            results.append(case.call(*inputs))
    tw.synchronize()
    assert all(stream.query() for stream, _, _ in jobs)
    for result, (_, arrays, _) in zip(results, jobs, strict=True):
        case.check(gpu.get(result), arrays)


class Tagged(torch.Tensor):
    pass


@every_case()
@pytest.mark.parametrize(
    "wrap", [torch.nn.Parameter, lambda t: t.as_subclass(Tagged)], ids=["parameter", "subclass"]
)
def test_parameters_and_subclasses_are_captured_like_plain_tensors(gpu, case, wrap):
    arrays, inputs = draw(case, gpu, 0)
    wrapped = [wrap(tensor) if tensor.is_floating_point() else tensor for tensor in inputs]
    with torch.no_grad():
        graph, result = capture(lambda: case.call(*wrapped))
    result.fill_(np.nan)
    graph.replay()
    case.check(gpu.get(result), arrays)


@every_case(but=["mx_quantize"])
def test_mixed_devices_are_refused_and_the_next_call_works(gpu, case):
    arrays, inputs = draw(case, gpu, 0)
    for position, array in enumerate(arrays):
        for host in (array, Backend("cpu").put(array)):
            with pytest.raises(ValueError, match=r"must be on (cpu|cuda:0) like "):
                case.call(*inputs[:position], host, *inputs[position + 1 :])
    case.check(gpu.get(case.call(*inputs)), arrays)


def test_the_tensor_on_another_device_is_named(gpu):
    here, there = gpu.put([1, 2], "f"), torch.ones(2)
    with pytest.raises(ValueError, match=r"^softmax_grad: y must be on cuda:0 like dy, got cpu$"):
        tw.softmax_grad(here, there)
    with pytest.raises(ValueError, match=r"^softmax_grad: out must be on cpu like dy, got cuda:0$"):
        tw.softmax_grad(there, there, out=here)
    assert gpu.list(here) == [1, 2]


@pytest.mark.skipif(len(GPUS) < 2, reason="needs two GPUs")
class TestSecondGpu:
    @every_case()
    def test_work_goes_where_the_tensors_are(self, gpu, case):
        second = Backend("cuda:1")
        arrays, inputs = draw(case, second, 0)
        result = case.call(*inputs)
        assert torch.cuda.current_device() == 0
        case.check(second.get(result), arrays)

    def test_two_gpus_do_not_mix(self, gpu):
        with pytest.raises(ValueError, match="y must be on cuda:0 like dy, got cuda:1"):
            tw.softmax_grad(gpu.put([1], "f"), Backend("cuda:1").put([1], "f"))


def test_scratch_memory_comes_from_pytorch_and_goes_back(gpu):
    _, (src, index) = draw(CASES["scatter_mean"], gpu, 0)
    out = gpu.zeros((500, 16), np.float32)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tw.scatter_mean(src, index, 0, out)
    assert torch.cuda.max_memory_allocated() >= before + 4 * len(index)  # the sorted order
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16], ids=["f32", "f16", "bf16"])
@pytest.mark.parametrize("width", [1, 4, 7, 64, 200])
def test_atomics_give_the_means_that_sorting_gives(gpu, width, dtype):
    """Of small integers, whose sums are exact in any order."""
    random = np.random.default_rng(width)
    src = gpu.strided(random.integers(-8, 9, (30_000, width)).astype(dtype), random)
    index = gpu.put(random.random(30_000) ** 8 * 700, np.int32)
    start = random.integers(-8, 9, (701, width)).astype(dtype)
    want = formulas.scatter_mean(gpu.get(src), gpu.get(index), 0, start)
    for deterministic in (True, False):
        got = tw.scatter_mean(src, index, 0, gpu.put(start), deterministic=deterministic)
        assert_close(gpu.get(got), *want, dtype)


def test_a_large_scatter_repeats_its_bits(gpu):
    random = np.random.default_rng(0)
    src = gpu.put(normal(random, (500_000, 8), np.float32))
    index = gpu.put(random.random(500_000) ** 8 * 1000, np.int64)
    first, *others = (tw.scatter_mean(src, index, 0, dim_size=1000) for _ in range(5))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("deterministic", [True, False])
class TestBadIndex:
    MESSAGE = r"^scatter_mean: index\[1\] must be in \[0, 2\), got 4294967296$"

    @pytest.fixture
    def index(self, gpu):
        return gpu.put([0, 2**32, 0])  # its low half would be a good one

    @pytest.fixture
    def mean(self, gpu, index, deterministic):
        src = gpu.put([1, 2, 4], "f")
        return lambda: tw.scatter_mean(src, index, dim_size=2, deterministic=deterministic)

    def test_its_row_is_skipped_and_synchronize_raises_once(self, gpu, mean):
        assert gpu.list(mean()) == [2.5, 0]
        with pytest.raises(IndexError, match=self.MESSAGE):
            tw.synchronize()
        tw.synchronize()

    def test_the_next_scatter_raises_instead_and_the_one_after_works(self, gpu, mean):
        src, count = gpu.put([6, 8], "f"), gpu.put([1, 1])
        for scatter, want in [(tw.scatter_mean, [0, 7]), (tw.scatter_mean_div, [6, 8])]:
            mean()
            torch.cuda.synchronize()
            assert gpu.list(tw.softmax_grad_front(src, src)) == 100
            with pytest.raises(IndexError, match=self.MESSAGE):
                scatter(src, count)
            assert gpu.list(scatter(src, count)) == want

    def test_each_replay_reports_its_own(self, gpu, index, mean):
        index[1] = 1
        graph, result = capture(mean)
        for _ in range(2):
            index[1] = 2**32
            graph.replay()
            with pytest.raises(IndexError, match=self.MESSAGE):
                tw.synchronize()
            index[1] = 1
            graph.replay()
            tw.synchronize()
            assert gpu.list(result) == [2.5, 2]
