"""The scatter family as PyTorch operators."""

import pytest
import torch

import tilewright as tw
from torch_checks import Recorder


def every_kind(x, index, indptr, size):
    plan = tw.ScatterPlan(index, size)
    smallest, arg = tw.scatter_min(x, index, 0, dim_size=size)
    count = tw.scatter_sum(torch.ones_like(index), plan)
    parts = [
        smallest + arg,
        tw.scatter_mean(x, plan, 0),
        tw.scatter_mul(x, index, 0, torch.ones_like(smallest)),
        tw.scatter_std(x, plan, 0),
        tw.scatter_logsumexp(x, index, 0, dim_size=size),
        tw.scatter_sum(
            tw.scatter_softmax(x, plan, 0) * tw.scatter_log_softmax(x, plan, 0), plan, 0
        ),
        tw.segment_max_csr(x * tw.gather_coo(smallest, index), indptr)[0],
        tw.segment_sum_csr(tw.gather_csr(smallest, indptr, torch.empty_like(x)) * x, indptr),
        tw.scatter_mean_div(smallest, count),
    ]
    return torch.stack(parts)


def arguments(device, rows=12, size=4, width=3):
    generator = torch.Generator().manual_seed(rows)
    x = torch.randn(rows, width, generator=generator)
    index = torch.randint(size, (rows,), generator=generator)
    indptr = torch.searchsorted(index.sort().values, torch.arange(size + 1))
    where = "cpu" if device.name == "numpy" else device.name
    return x.to(where).requires_grad_(), index.to(where), indptr.to(where), size


def with_gradient(function, x, *rest):
    result = function(x, *rest)
    return result, torch.autograd.grad((result**2).sum(), x)[0]


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # from within opcheck
def test_opcheck(device):
    x, index, indptr, size = arguments(device)
    with Recorder() as recorder:
        with_gradient(every_kind, x, index, indptr, size)
    kinds = {(op, *(a for a in args if isinstance(a, str))): args for op, args in recorder.calls}
    names = {op.name().removeprefix("tilewright::") for op, *_ in kinds}
    assert names >= {"scatter", "gather", "scatter_backward", "scatter_softmax", "scatter_mean_div"}
    kinds[torch.ops.tilewright.scatter_plan.default,] = index, size
    for (op, *_), args in kinds.items():
        differentiable = "backward" not in op.name()
        fresh = [
            a.detach().clone().requires_grad_(differentiable and a.is_floating_point())
            if torch.is_tensor(a)
            else a
            for a in args
        ]
        torch.library.opcheck(op, fresh)


def test_one_compiled_graph_serves_every_shape(device):
    torch.compiler.reset()
    compiled = torch.compile(every_kind, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in [(12, 4, 3), (31, 7, 5)]:
            inputs = arguments(device, *sizes)
            torch.testing.assert_close(
                with_gradient(compiled, *inputs), with_gradient(every_kind, *inputs)
            )


@pytest.mark.parametrize("dim_size", [5, None])
def test_scatter_min_compiles(device, dim_size):
    torch.compiler.reset()
    x, index, *_ = arguments(device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        got = torch.compile(tw.scatter_min, fullgraph=True, backend="aot_eager")(
            x, index, 0, dim_size=dim_size
        )
    torch.testing.assert_close(got, tw.scatter_min(x.detach(), index, 0, dim_size=dim_size))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_size_may_be_a_tensor(device, fullgraph):
    def sums(x, index):
        size = index.max() + 1
        return tw.scatter_add(x, index, 0, dim_size=size) + tw.scatter_add(
            x, tw.ScatterPlan(index, size), 0
        )

    torch.compiler.reset()
    x, index, *_ = arguments(device)
    with torch._dynamo.config.patch(capture_scalar_outputs=fullgraph):
        got = torch.compile(sums, fullgraph=fullgraph, backend="aot_eager")(x.detach(), index)
    torch.testing.assert_close(got, sums(x.detach(), index))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_without_gradients_skips_the_dispatcher(device, mode):
    inputs = arguments(device)
    want = every_kind(*inputs).detach()
    with torch.autocast(inputs[0].device.type):
        assert torch.equal(every_kind(*inputs), want)
    with mode(), Recorder() as recorder:
        assert torch.equal(every_kind(*inputs), want)
    assert recorder.calls == []


def test_second_derivatives_are_right_or_refused(device):
    x, index, indptr, size = arguments(device)
    x = x.detach().double().requires_grad_()
    for linear in [
        lambda x: tw.scatter_sum(x, index, 0) ** 2,
        lambda x: tw.segment_mean_csr(x, indptr) ** 2,
        lambda x: tw.gather_coo(x[:size], index) ** 2,
    ]:
        assert torch.autograd.gradgradcheck(linear, x)
    for curved in [tw.scatter_mul, tw.scatter_std, tw.scatter_logsumexp, tw.scatter_softmax]:
        (first,) = torch.autograd.grad(curved(x, index, 0).sum(), x, create_graph=True)
        with pytest.raises(NotImplementedError, match="has no derivative"):
            first.sum().backward()


def test_div_has_gradients_to_both_even_in_place(device):
    x, *_ = arguments(device, rows=4)
    count = torch.tensor([2.0, 0, 3, 0.5], device=x.device, requires_grad=True)
    sums = x.clone()
    got = tw.scatter_mean_div(sums, count, out=sums)
    wide = [tensor.detach().double().requires_grad_() for tensor in (x, count)]
    want = wide[0] / wide[1].where(wide[1] != 0, 1)[:, None]
    ours = torch.autograd.grad((got**2).sum(), [x, count])
    theirs = torch.autograd.grad((want**2).sum(), wide)
    torch.testing.assert_close(ours, [gradient.float() for gradient in theirs])
