"""Loss scaling in training, compared with PyTorch's scaler."""

import math
import pickle
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from backends import TIERS
from tilewright.torch import GradScaler, clip_grad_norm_


@pytest.fixture(params=["cpu", *(["cuda"] if TIERS else [])])
def where(request):
    with torch.device(request.param):
        yield request.param


def with_gradients(*gradients):
    parameters = [nn.Parameter(torch.zeros_like(g, layout=torch.strided)) for g in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return parameters


def ready_scaler(where, scale=4.0):
    scaler = GradScaler(where, init_scale=scale)
    scaler.scale(torch.ones(()))
    return scaler


def train(scaler_type, where, sparse, unscale_first, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, **options)
    scaler = scaler_type(where, 1000.0, 3.0, 0.25, growth_interval=2)
    states = []
    for step in range(10):
        optimizer.zero_grad()
        loss = model(torch.randint(9, (20,))).square().mean()
        scaler.scale(loss * {3: math.inf, 7: math.nan}.get(step, 1)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        states.append(scaler.state_dict())
        if scaler_type is GradScaler:
            assert len(scaler.culprits()) == (3 if step in (3, 7) else 0)
    return states, model.state_dict()


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize(("sparse", "fused"), [(False, False), (True, False), (False, True)])
def test_the_scaler_follows_pytorch(where, sparse, fused, unscale_first):
    got, want = (
        train(scaler_type, where, sparse, unscale_first, fused=fused)
        for scaler_type in (GradScaler, torch.amp.GradScaler)
    )
    assert got[0] == want[0]
    torch.testing.assert_close(got[1], want[1], rtol=0, atol=1e-6 if sparse else 0)


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("scale", "gradient", "weight", "culprits"),
    [
        (0.25, 2.0, -8.0, []),
        (0.25, 1e38, 0.0, [("w", 0, 1)]),
        (2.0**-140, 2.0**-139, 0.0, [("w", 0, 1)]),
        (0.0, 0.0, 0.0, [("w", 1, 0)]),
    ],
)
def test_a_step_is_skipped_if_unscaling_overflows(
    where, fused, unscale_first, scale, gradient, weight, culprits
):
    (parameter,) = with_gradients(torch.tensor([gradient]))
    optimizer = torch.optim.SGD([("w", parameter)], lr=1, fused=fused)
    scaler = ready_scaler(where, scale)
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert (parameter.item(), scaler.culprits()) == (weight, culprits)


@pytest.mark.parametrize("fused", [False, True])
def test_training_resumes_after_any_number_of_bad_steps(where, fused):
    parameter = nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.SGD([parameter], lr=1, fused=fused)
    scaler = ready_scaler(where)
    for slope in [math.nan] * 170 + [3.0, 2.0]:
        optimizer.zero_grad()
        scaler.scale(slope * parameter.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert parameter.tolist() == [-5] * 3


def test_culprits_across_optimisers_and_steps(where):
    model = nn.ModuleDict({name: nn.Linear(3, 1) for name in "ab"})
    optimizers = [
        torch.optim.SGD(model["a"].parameters()),
        torch.optim.SGD(model["b"].named_parameters()),
    ]
    scaler = ready_scaler(where)
    assert scaler.culprits(model) == []

    def step(a_bias, b_weight):
        model["a"].bias.grad, model["b"].weight.grad = map(torch.tensor, (a_bias, b_weight))
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()

    step([math.inf], [[math.nan, -math.inf, math.nan]])
    assert scaler.culprits(model) == [("b.weight", 2, 1), ("a.bias", 0, 1)]
    assert [c.name for c in scaler.culprits()] == ["weight", "param_groups[0]['params'][1]"]
    copy = pickle.loads(pickle.dumps(scaler))
    assert (copy.state_dict(), copy.culprits()) == (scaler.state_dict(), [])
    step([1.0], [[1.0, 2.0, 3.0]])
    assert scaler.culprits(model) == []


@pytest.mark.parametrize("source", [0, 2, 4])
def test_the_layer_that_overflowed_is_the_first_culprit(where, source):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 4) for _ in range(5)]
    # Groups such as those for weight decay say nothing of the layers' order.
    optimizer = torch.optim.SGD([{"params": layers[i].parameters()} for i in (3, 0, 4, 2, 1)])
    x = torch.randn(3, 4)
    for number, layer in enumerate(layers):
        x = layer(x)
        if number == source:
            x.register_hook(lambda gradient: gradient * math.inf)
    scaler = ready_scaler(where)
    scaler.scale(x.sum()).backward()
    scaler.step(optimizer)
    names = [culprit.name for culprit in scaler.culprits(nn.Sequential(*layers))]
    assert names == [f"{i}.{kind}" for i in range(source, -1, -1) for kind in ("bias", "weight")]


def test_sparse_duplicates_are_summed_before_they_are_judged(where):
    def duplicates(value):
        with torch.sparse.check_sparse_tensor_invariants():  # or PyTorch warns
            return with_gradients(torch.sparse_coo_tensor([[1, 1]], [value, value], (3,)))

    scaler = ready_scaler(where)
    scaler.unscale_(torch.optim.SGD(duplicates(3e38)))
    assert [culprit.inf_count for culprit in scaler.culprits()] == [1]
    (parameter,) = duplicates(4.0)
    assert clip_grad_norm_(parameter, 2).item() == 8
    assert parameter.grad.to_dense().tolist() == pytest.approx([0, 2, 0])


def test_the_scaler_refuses_float16_and_can_be_disabled(where):
    optimizer = torch.optim.SGD(with_gradients(torch.ones(1, dtype=torch.float16)))
    with pytest.raises(ValueError, match="GradScaler: gradients must be wider than float16"):
        ready_scaler(where).unscale_(optimizer)
    disabled = GradScaler(where, enabled=False)
    disabled.step(optimizer)
    assert (disabled.culprits(), disabled.state_dict()) == ([], {})


def test_writes_are_visible_to_autograd(where):
    for write in (
        lambda parameters: clip_grad_norm_(parameters, 0.1),
        lambda parameters: ready_scaler(where).unscale_(torch.optim.SGD(parameters)),
    ):
        parameters = with_gradients(torch.ones(2), torch.ones(2))
        uses = [(parameter * parameter.grad).sum() for parameter in parameters]
        write(parameters)
        for use in uses:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                use.backward()


@pytest.mark.parametrize("max_norm", [0.7, 1e9])
@pytest.mark.parametrize("norm_type", [2, 1, 3.5, "inf"])
def test_clipping_matches_pytorch_in_float64(where, norm_type, max_norm):
    torch.manual_seed(0)
    gradients = [
        torch.randn(50, 70).T,
        torch.randn(40, 9).bfloat16()[:, ::2],
        torch.randn(100).half(),
        torch.randn(()).double(),
    ]
    wide = with_gradients(*(gradient.double().clone() for gradient in gradients))
    want = nn.utils.clip_grad_norm_(wide, max_norm, norm_type)
    parameters = [*with_gradients(*gradients), nn.Parameter(torch.ones(1))]
    got = clip_grad_norm_(iter(parameters), max_norm, norm_type)
    torch.testing.assert_close(got, want, rtol=5e-7, atol=0)
    for gradient, expected in zip(gradients, wide, strict=True):
        torch.testing.assert_close(gradient, expected.grad.to(gradient.dtype))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1e20, torch.float32),
        (3e38, torch.bfloat16),
        (6e4, torch.float16),
        (1e300, torch.float64),
        (1e20j, torch.complex64),
    ],
)
def test_clipping_does_not_overflow(where, value, dtype):
    (parameter,) = with_gradients(torch.full((100,), value, dtype=dtype))
    norm = clip_grad_norm_(parameter, 5, error_if_nonfinite=True)
    assert norm.item() == pytest.approx(10 * abs(value), rel=1e-2)
    assert parameter.grad.abs().tolist() == pytest.approx([0.5] * 100)


def test_clipping_refuses_before_it_writes(where):
    parameters = with_gradients(torch.tensor([3.0]), torch.tensor([math.inf]))
    with pytest.raises(RuntimeError, match="must have a finite norm, got inf"):
        clip_grad_norm_(parameters, 1, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="max_norm must be at least 0, got -1"):
        clip_grad_norm_(parameters, -1)
    with pytest.raises(ValueError, match="norm_type must be positive, got 0"):
        clip_grad_norm_(parameters, 1, 0)
    with pytest.raises(ValueError, match="must not share memory"):
        clip_grad_norm_(parameters[:1] * 2, 1)
    assert parameters[0].grad.item() == 3


def test_clipping_nothing():
    assert clip_grad_norm_([nn.Parameter(torch.ones(1))], 1).item() == 0
    with pytest.warns(UserWarning, match="spent or empty iterator"):
        clip_grad_norm_(iter([]), 1)


def test_the_example_skips_as_pytorch_does_and_names_the_parameter(capsys):
    example = Path(__file__).parents[2] / "examples/mixed_precision.py"
    results = runpy.run_path(str(example), run_name="__main__")["results"]
    assert results["tilewright"] == ([25], pytest.approx(results["PyTorch"][1], rel=1e-2))
    assert "step 25 skipped: the gradient of head.weight has" in capsys.readouterr().out


def test_shared_expanded_and_conjugated_gradients_are_scaled_once():
    first, second, expanded = (torch.nn.Parameter(torch.ones(4)) for _ in range(3))
    conjugated = torch.nn.Parameter(torch.ones(1, dtype=torch.cfloat))
    first.grad = torch.full((4,), 1.0)
    second.grad = first.grad.view(4)
    expanded.grad = torch.ones(1).expand(4)
    conjugated.grad = torch.tensor([2j]).conj()
    parameters = [first, second, expanded, conjugated]
    assert clip_grad_norm_(parameters, 2.0) == 4
    got = torch.cat([parameter.grad for parameter in parameters])
    torch.testing.assert_close(got, torch.tensor([0.5] * 12 + [-1j]))
