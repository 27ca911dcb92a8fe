"""Two gloo processes run every scenario once, and the tests compare what each of them saw."""

import math
import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

import tilewright as tw
from tilewright.torch import GradScaler, clip_grad_norm_
from two_ranks import join_two_ranks, run_two_ranks

SCALE = 8.0
SHAPES = {"sharded": (5, 3), "empty shard": (1, 4), "replica": (3,), "partial": (2,), "plain": (2,)}


def whole_gradients():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1))


def batch(rank):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(rank))


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def optimizer_for(model, wrapper=None):
    if wrapper == "fsdp fused":
        return torch.optim.Adam(model.parameters(), lr=1, eps=1, fused=True)
    return torch.optim.SGD(model.parameters(), lr=1, foreach=False)


def take_step(model, scaler, wrapper=None):
    optimizer = optimizer_for(model, wrapper)
    scaler.unscale_(optimizer)
    norm = clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()
    return {
        "norm": whole(norm).item(),
        "scale": scaler.get_scale(),
        "culprits": [tuple(culprit) for culprit in scaler.culprits(model)],
        "parameters": [whole(parameter) for parameter in model.parameters()],
    }


def wrapped_step(wrapper, mesh, spoiled):
    from torch.distributed.fsdp import fully_shard

    rank, model = distributed.get_rank(), small_model()
    wrapped = nn.parallel.DistributedDataParallel(model) if wrapper == "ddp" else model
    if wrapper != "ddp":
        fully_shard(model, mesh=mesh)
    elif spoiled and rank == 1:
        model[0].bias.register_hook(lambda g: g.index_fill(0, torch.tensor(4), math.inf))
    scaler = GradScaler("cpu", init_scale=SCALE)
    scaler.scale(wrapped(batch(rank)).square().mean()).backward()
    if wrapper != "ddp" and spoiled and rank == 1:
        model[0].bias.grad.to_local()[-1] = math.inf
    return take_step(model, scaler, wrapper)


def placed_step(mesh, spoiled):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    model = nn.ParameterDict()
    outer = [Replicate()] * (mesh.ndim - 1)
    for name, gradient in whole_gradients().items():
        value, gradient = torch.zeros_like(gradient), gradient * SCALE
        places = [*outer, Shard(0) if "shard" in name else Replicate()]
        if name != "plain":
            value, gradient = (distribute_tensor(t, mesh, places) for t in (value, gradient))
        if name == "partial":
            gradient = DTensor.from_local(gradient.to_local() / 2, mesh, [*outer, Partial()])
        if name == spoiled and distributed.get_rank() == int(name != "empty shard"):
            (gradient if name == "plain" else gradient.to_local()).view(-1)[0] = math.inf
        model[name] = nn.Parameter(value)
        model[name].grad = gradient
    gradients = [parameter.grad for parameter in model.values()]
    report, flag = tw.gradient_report(gradients), tw.non_finite_check(gradients)
    scaler = GradScaler("cpu", init_scale=SCALE)
    scaler.scale(torch.ones(()))
    seen = {"report": [part.tolist() for part in report], "flag": flag.tolist()}
    return seen | take_step(model, scaler)


def run_rank(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh

    join_two_ranks(rank, folder)
    meshes = {axes: init_device_mesh("cpu", (1, 2)[-axes:]) for axes in (1, 2)}
    seen = {}
    for wrapper in ("ddp", "fsdp", "fsdp fused"):
        for spoiled in (False, True):
            seen[wrapper, spoiled] = wrapped_step(wrapper, meshes[1], spoiled)
    for axes, mesh in meshes.items():
        for spoiled in (None, *SHAPES):
            seen[axes, spoiled] = placed_step(mesh, spoiled)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(seen))
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def agreed(tmp_path_factory):
    """Returns what the ranks saw in a scenario, after checking that it is the same to the bit."""
    folder = tmp_path_factory.mktemp("ranks")
    first, second = run_two_ranks(__file__, folder)

    def scenario(*key):
        assert first[key]["culprits"] == second[key]["culprits"]
        numbers = [{**seen[key], "culprits": 0} for seen in (first, second)]
        torch.testing.assert_close(*numbers, rtol=0, atol=0, equal_nan=True)
        return first[key]

    return scenario


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp fused"])
def test_a_clean_step_is_that_of_one_process(agreed, wrapper):
    model = small_model()
    model(torch.cat([batch(0), batch(1)])).square().mean().backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
    optimizer_for(model, wrapper).step()
    seen = agreed(wrapper, False)
    assert (seen["norm"], seen["scale"], seen["culprits"]) == (pytest.approx(norm), SCALE, [])
    torch.testing.assert_close(seen["parameters"], [*model.parameters()])


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp fused"])
def test_an_inf_on_one_rank_stops_both(agreed, wrapper):
    seen = agreed(wrapper, True)
    assert (seen["scale"], seen["culprits"]) == (SCALE / 2, [("0.bias", 0, 1)])
    torch.testing.assert_close(seen["parameters"], [*small_model().parameters()], rtol=0, atol=0)


@pytest.mark.parametrize("mesh_axes", [1, 2])
def test_each_element_counts_once_whatever_its_placement(agreed, mesh_axes):
    gradients = whole_gradients().values()
    norm = torch.cat([gradient.double().flatten() for gradient in gradients]).norm().item()
    seen = agreed(mesh_axes, None)
    assert (seen["norm"], seen["flag"]) == (pytest.approx(norm), [0])
    assert seen["report"] == [pytest.approx(norm * SCALE), [0] * 5, [0] * 5]
    torch.testing.assert_close(seen["parameters"], [-g * 0.5 / norm for g in gradients])


@pytest.mark.parametrize("mesh_axes", [1, 2])
@pytest.mark.parametrize("spoiled", SHAPES)
def test_an_inf_on_one_rank_is_found_in_any_placement(agreed, mesh_axes, spoiled):
    seen = agreed(mesh_axes, spoiled)
    assert (seen["scale"], seen["culprits"], seen["flag"]) == (SCALE / 2, [(spoiled, 0, 1)], [1])
    assert seen["report"] == [math.inf, [0] * 5, [int(name == spoiled) for name in SHAPES]]
    assert not any(parameter.any() for parameter in seen["parameters"])


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
