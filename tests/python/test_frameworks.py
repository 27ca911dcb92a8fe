"""Tensors as users really pass them."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright as tw
from backends import BF16, normal
from processes import run_python

# Each takes a way to present an array, and passes every one of its tensors through it.
OPERATORS = {
    "softmax_grad_front": lambda x, show: tw.softmax_grad_front(show(x), show(x + x)),
    "softmax_grad": lambda x, show: tw.softmax_grad(show(x), show(x + x)),
    "non_finite_check": lambda x, show: tw.non_finite_check([show(x)]),
    "mhc_post": lambda x, show: tw.mhc_post(
        show(x), show(x[:, :4].astype("f")), show(x[0]), show(x[:, 0].astype("f"))
    ),
    "mhc_pre": lambda x, show: tw.mhc_pre(
        show(x), *(show(part.astype("f")) for part in (np.tile(x, 4), x[:1, 0], x[:, 0]))
    ),
    "scatter_mean_div": lambda x, show: tw.scatter_mean_div(show(x), show(np.full(4, 3))),
    "scatter_mean": lambda x, show: tw.scatter_mean(show(x), show(np.full((4, 40), 1)), 0),
    "mx_quantize": lambda x, show: tw.mx_quantize(show(x), "e4m3").data,
    "mx_dequantize": lambda x, show: tw.mx_dequantize(weights(x, show)),
    "mx_matmul": lambda x, show: tw.mx_matmul(show(x), weights(x, show), bias=show(x[:, 0])),
}
WITHOUT_GRADIENT = ("non_finite_check", "mx_quantize", "mx_dequantize")
DIFFERENTIABLE = [name for name in OPERATORS if name not in WITHOUT_GRADIENT]


def weights(x, show):
    t = tw.mx_quantize(x, "e2m1")
    return tw.MXTensor(show(t.data), show(t.scale), "e2m1")


def data(dtype=np.float32):
    """Rows are equal, so that it can be broadcast."""
    return np.tile(normal(np.random.default_rng(0), 40, dtype), (4, 1))


def memory_mapped(array, folder):
    path = folder / f"{len(list(folder.iterdir()))}.bin"
    array.tofile(path)
    return np.memmap(path, array.dtype, "r", shape=array.shape)


def packed_field(array, _):
    records = np.zeros(array.shape, [("tag", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def broadcast(array, _):
    return np.broadcast_to(array[:1], array.shape) if (array == array[:1]).all() else array


PRESENTATIONS = {
    "memory map": memory_mapped,
    "broadcast": broadcast,
    "reversed": lambda a, _: np.flip(np.flip(a).copy()),
    "column-major": lambda a, _: np.asfortranarray(a),
    "misaligned": lambda a, _: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(
        a.shape
    ),
    "packed field": packed_field,
    "big-endian": lambda a, _: a if a.dtype == BF16 else a.astype(a.dtype.newbyteorder(">")),
}


@pytest.mark.parametrize("dtype", [np.float32, BF16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("presentation", PRESENTATIONS)
@pytest.mark.parametrize("op", OPERATORS)
def test_any_array_gives_the_result_of_a_plain_copy(op, presentation, dtype, tmp_path):
    want = OPERATORS[op](data(dtype), np.ascontiguousarray)
    got = OPERATORS[op](data(dtype), lambda array: PRESENTATIONS[presentation](array, tmp_path))
    assert (type(got), got.dtype, got.shape) == (np.ndarray, want.dtype, want.shape)
    assert got.tobytes() == want.tobytes()


class Tagged(torch.Tensor):
    pass


def for_floats(convert):
    return lambda array: (
        convert(torch.tensor(array)) if array.dtype.kind == "f" else torch.tensor(array)
    )


@pytest.mark.parametrize(
    "convert",
    [
        torch.nn.Parameter,
        lambda t: t.as_subclass(Tagged),
        lambda t: torch.complex(t, -t).conj().imag,
    ],
    ids=["parameter", "subclass", "lazily negated"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("op", OPERATORS)
def test_any_tensor_gives_the_result_of_a_plain_one(op, mode, convert):
    with mode():
        got = OPERATORS[op](data(), for_floats(convert))
    assert type(got) is torch.Tensor
    assert got.numpy().tobytes() == OPERATORS[op](data(), np.asarray).tobytes()


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_a_gradient_is_never_dropped_silently(op):
    got = OPERATORS[op](data(), for_floats(torch.Tensor.requires_grad_))
    assert got.grad_fn is not None
    assert got.detach().numpy().tobytes() == OPERATORS[op](data(), np.asarray).tobytes()


# The size of scatter_mean's result depends on the values of its index.
@pytest.mark.parametrize("op", [name for name in OPERATORS if name != "scatter_mean"])
def test_meta_tensors_give_the_shape_and_dtype(op):
    got = OPERATORS[op](data(), lambda array: torch.tensor(array).to("meta"))
    want = OPERATORS[op](data(), torch.tensor)
    assert (got.is_meta, got.shape, got.dtype) == (True, want.shape, want.dtype)


@pytest.mark.parametrize("op", [name for name in DIFFERENTIABLE if name != "scatter_mean"])
def test_a_meta_argument_never_leaves_a_real_result_unwritten(op):
    def run(devices):
        return OPERATORS[op](data(), lambda array: torch.tensor(array).to(next(devices)))

    with pytest.raises(ValueError, match=f"^{op}: .* must be on cpu, got meta$"):
        run(itertools.chain(["cpu"], itertools.repeat("meta")))


@pytest.mark.filterwarnings("ignore")  # PyTorch's own, about forward mode
def test_tangents_and_vmap_are_refused():
    x, forward_ad = torch.ones(2, 3), torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(ValueError, match="dy must have no tangent"):
        tw.softmax_grad(forward_ad.make_dual(x, x), x)
    with pytest.raises(TypeError, match="dy must be a tensor with memory of its own"):
        torch.vmap(lambda t: tw.softmax_grad(t, t))(x)


@pytest.mark.filterwarnings("ignore")  # PyTorch's own, about forward mode
def test_a_compiled_function_refuses_tangents_and_never_drops_them():
    x, forward_ad = torch.ones(2, 3), torch.autograd.forward_ad

    def function(dy):
        return tw.softmax_grad(dy, x)

    def with_tangent(dy):
        return function(dy), torch.func.jvp(function, (dy,), (dy,))

    with pytest.raises(ValueError, match="dy must have no tangent"):
        torch.compile(with_tangent, backend="aot_eager")(x)
    compiled = torch.compile(function, backend="aot_eager")
    want = compiled(x)
    with forward_ad.dual_level():
        assert torch.equal(compiled(x), want)
        with pytest.raises(ValueError, match="dy must have no tangent"):
            compiled(forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # PyTorch's, about the loop
def test_vmap_loops_over_a_scatter_or_a_softmax_inside_a_compiled_function():
    def function(x):
        dx = tw.softmax_grad(x, x, out=x.clone())
        return tw.scatter_sum(dx, torch.tensor([0, 1, 0, 1]), 0, dim_size=2)

    x = torch.rand(3, 4, generator=torch.Generator().manual_seed(0))
    got = torch.compile(torch.vmap(function), fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(got, torch.stack([function(row) for row in x]))


def test_func_grad_is_refused_with_a_way_out():
    from tilewright.torch import HyperConnection, MXLinear

    x = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
    for function in (
        lambda t: tw.softmax_grad(t, t),
        lambda t: tw.scatter_mean(t, torch.tensor([0, 1, 0, 1]), 0),
        MXLinear(tw.mx_quantize(x, "e2m1")),
        HyperConnection(torch.tanh, 32, 4),
    ):
        with pytest.raises(NotImplementedError, match=r"torch\.func\.grad.*torch\.autograd\.grad"):
            torch.func.vjp(function, x)
        assert torch.autograd.functional.jacobian(function, x).any()


def test_a_trace_records_the_call_and_not_its_result():
    traced = make_fx(lambda t: tw.softmax_grad(t, t))(torch.ones(2, 3))
    assert traced(torch.full((2, 3), 2.0)).tolist() == [[-20] * 3] * 2


def test_autograd_notices_a_write_to_out():
    weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * saved).sum()
    tw.scatter_mean_div(saved, torch.tensor(2), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_numpy_weights_serve_pytorch_activations_whatever_the_default_device():
    a, b = torch.ones(1, 2), tw.mx_quantize(np.ones((3, 2), np.float32), "e2m1")
    with torch.device("meta"):
        assert torch.equal(tw.mx_matmul(a, b), torch.full((1, 3), 2.0, device="cpu"))


def test_flushing_subnormals_in_pytorch_changes_nothing():
    tiny = np.full(8, 1e-40, np.float32)
    torch.set_flush_denormal(True)
    try:
        out = tw.scatter_mean_div(tiny, np.ones(8, np.float32))
    finally:
        torch.set_flush_denormal(False)
    assert out.tobytes() == tiny.tobytes()


def test_arrays_are_not_copied():
    dy, y = np.ones((2, 512, 2048), BF16)[:, :, 5:-5]
    tracemalloc.start()
    tw.softmax_grad(dy, y, out=dy)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < dy.nbytes / 100


def test_it_works_without_pytorch():
    done = run_python(
        "import sys; sys.modules['torch'] = None\n"
        "from tilewright.cli import main\n"
        "sys.exit(main(['demo']) or main(['bench', 'calls']))"
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("PASS") == 7


def test_a_forked_child_may_be_the_first_to_import_it():
    done = run_python(
        "import os, signal, torch\n"
        "torch.set_num_threads(2)\n"
        "ones = torch.ones(1 << 22).exp()\n"
        "if os.fork() == 0:\n"
        "    signal.alarm(60)\n"
        "    import tilewright\n"
        "    os._exit(int(tilewright.non_finite_check([ones])))\n"
        "print(os.wait()[1])"
    )
    assert done.stdout == "0\n"


def test_the_environment_chooses_the_instruction_set():
    info = "import sys; from tilewright.cli import main; sys.exit(main(['info']))"
    for isa in tw._core.machine_info()["supported_isas"]:
        assert f"instruction set  {isa} " in run_python(info, TILEWRIGHT_ISA=isa).stdout
    done = run_python(info, TILEWRIGHT_ISA="sve")
    assert done.returncode == 2
    assert "TILEWRIGHT_ISA must name an instruction set that this CPU has" in done.stderr
