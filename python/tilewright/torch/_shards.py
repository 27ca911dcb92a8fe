"""One report for tensors that lie on several devices or, as DTensors, on several ranks."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import torch

from tilewright import _core
from tilewright._finite import GradientReport
from tilewright._torch_private import when_ready

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

Tensors = tuple[torch.Tensor, ...]


def is_dtensor(tensor: torch.Tensor) -> TypeGuard["DTensor"]:
    # The module is slow to import, and there can be no DTensor unless someone has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def without_partial(tensor: torch.Tensor) -> torch.Tensor:
    """Carries out a DTensor's pending sums, because the terms' norms do not give the sum's."""
    if not is_dtensor(tensor) or not any(place.is_partial() for place in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    places = [Replicate() if place.is_partial() else place for place in tensor.placements]
    return tensor.redistribute(placements=places)


class Group(NamedTuple):
    """Tensors that one call can take, since they are on one device and spread in one way."""

    positions: list[int]
    """Where the tensors stand in the whole list."""
    tensors: Tensors
    """This rank's elements of each."""
    mesh: "DeviceMesh | None"
    """None for plain tensors, which every rank is taken to have whole."""
    sharded_axes: tuple[int, ...]


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    if is_dtensor(tensor):
        tensor = when_ready(tensor.to_local())
    return tensor.values() if tensor.is_sparse else tensor


def grouped(tensors: Sequence[torch.Tensor]) -> list[Group]:
    """The groups keep the order of the list, so that all ranks meet in the same collectives."""
    members: dict[tuple[torch.device, DeviceMesh | None, tuple[int, ...]], list[int]] = {}
    for position, tensor in enumerate(tensors):
        mesh, places = (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else (None, ())
        axes = tuple(axis for axis, place in enumerate(places) if not place.is_replicate())
        members.setdefault((tensor.device, mesh, axes), []).append(position)
    return [
        Group(positions, tuple(_elements(tensors[i]) for i in positions), mesh, axes)
        for (_, mesh, axes), positions in members.items()
    ]


def _across_ranks(
    own: GradientReport, mesh: "DeviceMesh", axis: int, norm_type: float | None
) -> GradientReport:
    """Joins the reports of the ranks along one axis of a mesh.

    With a `norm_type` the ranks hold shards, whose reports add up. Without one they hold replicas,
    and the worst of each figure is taken.
    """
    # The counts travel in one message with the norm, since float64 holds any count exactly.
    message = torch.cat([own.norm[None], own.nan_count.double(), own.inf_count.double()])
    message = message.to(mesh.device_type)
    gathered = message.new_empty(mesh.size(axis), len(message))
    torch.distributed.all_gather(list(gathered), message, mesh.get_group(axis))
    gathered = gathered.to(own.norm.device)
    norm = _core.gradient_report((gathered[:, 0],), norm_type or math.inf)[0]
    counts = gathered[:, 1:].long()
    return GradientReport(norm, *(counts.sum(0) if norm_type else counts.amax(0)).chunk(2))


def _joined(groups: list[Group], parts: list[GradientReport], norm_type: float) -> GradientReport:
    if len(parts) == 1:
        return parts[0]
    device = parts[0].norm.device
    norm = _core.gradient_report(tuple(part.norm.to(device) for part in parts), norm_type)[0]
    counts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for group, part in zip(groups, parts, strict=True):
        pairs = zip(part.nan_count.to(device), part.inf_count.to(device), strict=True)
        counts.update(zip(group.positions, pairs, strict=True))
    nans, infs = zip(*(counts[position] for position in range(len(counts))), strict=True)
    return GradientReport(norm, torch.stack(nans), torch.stack(infs))


def combined(
    groups: list[Group], measure: Callable[[Tensors], GradientReport], norm_type: float = 2.0
) -> GradientReport:
    """The report of the whole list, the same on every rank, from `measure` of each group."""
    if not groups:
        nans, infs = torch.zeros(2, 0, dtype=torch.int64)
        return GradientReport(torch.zeros((), dtype=torch.float64), nans, infs)
    parts = []
    for group in groups:
        part = measure(group.tensors)
        for axis in group.sharded_axes:
            assert group.mesh is not None
            part = _across_ranks(part, group.mesh, axis, norm_type)
        parts.append(part)
    whole = _joined(groups, parts, norm_type)

    # Replicas should be equal. If they are not, all ranks must still get the same report, or one
    # could skip a step that the others take.
    for mesh in dict.fromkeys(group.mesh for group in groups if group.mesh is not None):
        for axis in range(mesh.ndim):
            if not all(group.mesh == mesh and axis in group.sharded_axes for group in groups):
                whole = _across_ranks(whole, mesh, axis, None)
    return whole


def measured(groups: list[Group], norm_type: float) -> GradientReport:
    return combined(
        groups, lambda local: GradientReport(*_core.gradient_report(local, norm_type)), norm_type
    )


def report(tensors: Sequence[torch.Tensor], norm_type: float) -> GradientReport:
    return measured(grouped([without_partial(tensor) for tensor in tensors]), norm_type)


def flag_of(found: GradientReport) -> torch.Tensor:
    flag: torch.Tensor = (found.nan_count + found.inf_count).any().float()
    return flag
