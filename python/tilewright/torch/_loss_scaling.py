"""Replacements for PyTorch's GradScaler and clip_grad_norm_."""

import inspect
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from tilewright import _core
from tilewright._finite import GradientReport
from tilewright._torch_private import never_compiled, require_grad_scaler_hooks
from tilewright.torch import _shards

require_grad_scaler_hooks()


def _gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The parameters' gradients, each made fit to be scaled in place.

    Sums that a sparse tensor or a DTensor has postponed are carried out, and a gradient whose
    elements share memory is copied. The result then replaces the parameter's `grad`.
    """
    gradients = []
    owners: dict[int, torch.Tensor] = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        summed = gradient.coalesce() if gradient.is_sparse else _shards.without_partial(gradient)
        if type(summed) is torch.Tensor and not summed.is_sparse and summed.numel() > 0:
            # If views of two parameters were added, autograd gives both the same tensor.
            borrowed = owners.setdefault(summed.data_ptr(), parameter) is not parameter
            if borrowed or summed.is_conj() or 0 in summed.stride():
                summed = summed.clone(memory_format=torch.contiguous_format)
        if summed is not gradient:
            parameter.grad = summed
        gradients.append(summed)
    return gradients


def _mark_written(gradients: list[torch.Tensor], groups: list[_shards.Group]) -> None:
    """Tells autograd of the writes. A DTensor and its shard each have their own version counter."""
    shards = [shard for group in groups if group.mesh is not None for shard in group.tensors]
    torch.autograd.graph.increment_version([*gradients, *shards])


class Culprit(NamedTuple):
    """A parameter whose gradient was not finite."""

    name: str
    nan_count: int
    inf_count: int


class _Check(NamedTuple):
    """The parameters of one optimiser that had gradients, and what those held."""

    parameters: list[torch.Tensor]
    optimizer: torch.optim.Optimizer
    report: GradientReport


def _names_in(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
    for number, group in enumerate(optimizer.param_groups):
        places = [f"param_groups[{number}]['params'][{i}]" for i in range(len(group["params"]))]
        yield from zip(group.get("param_names", places), group["params"], strict=False)


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, with its arguments, schedule and `state_dict`, and with `culprits`.

    It checks and unscales in one pass. With DTensor gradients, all ranks of their meshes skip the
    same steps. A step is also skipped if unscaling is what overflows, and the scale never backs off
    below 2^-126.
    """

    _checks: tuple[_Check, ...] = ()

    def culprits(self, model: torch.nn.Module | None = None) -> list[Culprit]:
        """The parameters whose gradients caused the latest step to be skipped; empty if it was not.

        The likely source comes first. The backward pass carries an overflow from its layer to every
        earlier one, so the list starts with the last parameter that was affected.

        The answer holds from `unscale_` or `step` until they are called for the next step. On a
        GPU, this waits for it. It involves no other rank.

        Args:
            model: Supplies the names, and the order of the layers. Without it the order is the
                optimisers'. So are the names, if they were given `named_parameters()`; otherwise
                the names are places in their `param_groups`.

        Returns:
            Each one's `.name`, `.nan_count` and `.inf_count`.
        """
        in_model = [] if model is None else list(model.named_parameters())
        depths = {id(parameter): depth for depth, (_, parameter) in enumerate(in_model)}
        found = []
        for parameters, optimizer, report in self._checks:
            names = {id(parameter): name for name, parameter in [*_names_in(optimizer), *in_model]}
            counts = zip(report.nan_count.tolist(), report.inf_count.tolist(), strict=True)
            # A parameter outside the model, such as a loss's temperature, is taken to follow it.
            found += [
                (depths.get(id(parameter), len(depths)), Culprit(names[id(parameter)], nans, infs))
                for parameter, (nans, infs) in zip(parameters, counts, strict=True)
                if nans or infs
            ]
        found.sort(key=lambda entry: entry[0])
        return [culprit for _, culprit in reversed(found)]

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        super().update(new_scale)
        if new_scale is None and self._scale is not None:
            # The reciprocal of a lower scale would soon be infinite, and then every step would be
            # skipped.
            self._scale.clamp_(min=torch.finfo(torch.float32).smallest_normal)

    def _check_inf_per_device(self, optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
        """Checks the gradients of a fused optimiser, which later divides them by `grad_scale`.

        Nothing checks that division, and it can overflow if the scale is below 1. So this check
        undoes such a scale, and leaves the optimiser to divide by 1. For any other scale it
        multiplies by 1, which writes nothing.
        """
        if "grad_scaler" in inspect.signature(optimizer.step).parameters:
            # Such an optimiser reads the scale for itself, and ignores `grad_scale`.
            return super()._check_inf_per_device(optimizer)
        scale, _ = self._check_scale_growth_tracker("step")
        factor = scale.reciprocal().clamp_(min=1)
        found = self._unscale_grads_(optimizer, factor, torch.zeros_like(scale), allow_fp16=True)
        self._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = found
        # PyTorch's `step` multiplies the scale by this attribute, and deletes it afterwards.
        grad_scale = factor * getattr(optimizer, "grad_scale", 1)
        optimizer.grad_scale = grad_scale  # type: ignore[attr-defined]
        return found

    # Both `unscale_` and `step` check the gradients through this method.
    @never_compiled
    @torch.no_grad()
    def _unscale_grads_(
        self,
        optimizer: torch.optim.Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        allow_fp16: bool,
    ) -> dict[torch.device, torch.Tensor]:
        if not any(state["found_inf_per_device"] for state in self._per_optimizer_states.values()):
            self._checks = ()  # This is the first check of a new step.
        everything = (value for group in optimizer.param_groups for value in group["params"])
        parameters = [parameter for parameter in everything if parameter.grad is not None]
        gradients = _gradients(parameters)
        if not gradients:
            return {}
        if not allow_fp16 and any(gradient.dtype == torch.float16 for gradient in gradients):
            raise ValueError(
                "GradScaler: gradients must be wider than float16, or unscaling would flush them "
                "to zero, got float16; keep the parameters in float32 and use autocast"
            )

        def unscale(local: _shards.Tensors) -> GradientReport:
            factor = inv_scale.to(local[0].device, non_blocking=local[0].is_cuda)
            no_norm = factor.new_zeros((), dtype=torch.float64)
            return GradientReport(no_norm, *_core.check_and_unscale(local, factor))

        groups = _shards.grouped(gradients)
        report = _shards.combined(groups, unscale)
        _mark_written(gradients, groups)
        self._checks += (_Check(parameters, optimizer, report),)
        return {found_inf.device: _shards.flag_of(report).to(found_inf.device)}

    def __getstate__(self) -> dict[str, Any]:
        # The checks refer to the parameters, which a pickle of the scaler should not hold.
        return super().__getstate__() | {"_checks": ()}


@never_compiled
@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """`torch.nn.utils.clip_grad_norm_`, with a norm that does not overflow on finite gradients.

        gradient *= min(1, max_norm / (norm + 1e-6))

    Args:
        parameters: Their gradients may be sparse, DTensors, or on several devices. With DTensors,
            every rank of their meshes must call.
        max_norm: At least 0.
        norm_type: The order of the norm: any positive number, or "inf".
        error_if_nonfinite: Raises RuntimeError, before changing anything, if the norm is NaN or
            infinite. On a GPU, that waits for it.
        foreach: Has no effect.

    Returns:
        The norm before clipping, as float64 of shape []. It is a replicated DTensor if all the
        gradients are DTensors on one mesh.
    """
    max_norm, norm_type = float(max_norm), float(norm_type)
    if not max_norm >= 0:
        raise ValueError(f"clip_grad_norm_: max_norm must be at least 0, got {max_norm}")
    if not norm_type > 0:
        raise ValueError(f"clip_grad_norm_: norm_type must be positive, got {norm_type}")
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if not listed and isinstance(parameters, Iterator):
        warnings.warn("clip_grad_norm_: parameters is a spent or empty iterator", stacklevel=5)

    gradients = _gradients(listed)
    # The Euclidean norm of complex numbers is that of their parts.
    split = norm_type == 2
    groups = _shards.grouped(
        [torch.view_as_real(g) if split and g.is_complex() else g for g in gradients]
    )
    norm: torch.Tensor = _shards.measured(groups, norm_type).norm
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(f"clip_grad_norm_: gradients must have a finite norm, got {float(norm)}")
    for group in groups:
        _core.clip_to_norm(group.tensors, norm.to(group.tensors[0].device), max_norm)
    _mark_written(gradients, groups)

    meshes = {group.mesh for group in groups}
    if len(meshes) != 1 or None in meshes:
        return norm
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(norm, meshes.pop(), run_check=False)
