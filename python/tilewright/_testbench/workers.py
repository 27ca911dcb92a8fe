"""Which workers and steps of our plan would compute a result's wrong elements."""

import re
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from tilewright import _core
from tilewright._testbench.hardware import BLOCK_BYTES, Hardware
from tilewright._testbench.locating import runs_of, runs_text
from tilewright._testbench.operators.base import Operator
from tilewright._testbench.operators.finite import NonFiniteCheck
from tilewright._testbench.operators.mx import MxMatmul
from tilewright._testbench.operators.scatter import ScatterMean
from tilewright._testbench.operators.softmax import SoftmaxGradFront
from tilewright._testbench.samples import Sample
from tilewright._testbench.wording import counted
from tilewright._types import Array


class Share(TypedDict):
    first: int
    count: int
    description: str


class Plan(TypedDict):
    """A job is cut into *units*, and each worker gets a share of consecutive ones."""

    unit: str
    units: int
    workers: int
    tile: str
    tile_bytes: int
    notes: list[str]
    shares: list[Share]
    text: str


def cpu_plan(op: Operator, workers: int, fast_memory: int) -> Plan:
    plan: Plan = getattr(_core, f"{op.name}_plan")(*op.plan_arguments(), workers, fast_memory)
    return plan


@dataclass(frozen=True)
class WorkerSteps:
    worker: int
    steps: list[tuple[int, int]]
    """The ranges of its steps that are involved, counted from 0."""
    of_steps: int


@dataclass(frozen=True)
class Placement:
    workers: int
    tile: str
    involved: list[WorkerSteps]

    def __str__(self) -> str:
        if not self.involved:
            return "no worker has any of them"
        numbers = np.array([each.worker for each in self.involved])
        who = f"worker{'s' * (len(numbers) > 1)} {runs_text(runs_of(numbers))} of {self.workers}"
        if all(each.steps == [(0, each.of_steps - 1)] for each in self.involved):
            when = "every step"
        elif all(each.steps == [(each.of_steps - 1,) * 2] for each in self.involved):
            when = f"only the last step (step {self.involved[0].of_steps - 1})"
        else:
            steps = [np.arange(a, b + 1) for each in self.involved for a, b in each.steps]
            distinct, most = np.unique(np.concatenate(steps)), self.involved[0].of_steps
            when = f"step{'s' * (len(distinct) > 1)} {runs_text(runs_of(distinct))} of {most}"
        return f"{who}, in {when}; a step is {self.tile}"


# A plan gives these sizes only in words.
_ROW_TILE = r"(\d+) (?:row|token)s? x (\d+) columns?"
_BLOCK_TILE = r"(\d+) blocks?"
_PRODUCT_TILE = r"(\d+) x \d+ x \d+ \(M x N x K\)"
_PRODUCT_SHARE = r"\d+ tiles?, from row \d+ column (\d+) to .*"
_SCATTER_PART = (
    r"a part (?:adds (\d+) rows? into a table|is (\d+) steps? over the sorted index)\b.*"
)


def _read(form: str, text: str) -> list[int]:
    """The numbers in `form`'s groups, with 0 for a group that took no part."""
    found = re.fullmatch(form, text)
    if not found:
        raise RuntimeError(f"cannot place errors in this plan: {text!r} does not match {form!r}")
    return list(map(int, found.groups("0")))


def _tiles_hit(wrong: Array, rows: Array, cols: Array) -> Array:
    """Whether each tile has a wrong element. `rows` and `cols` are the tiles' first indices."""
    hit: Array = np.logical_or.reduceat(np.logical_or.reduceat(wrong, cols, 1), rows, 0)
    return hit


def _row_units(op: Operator, plan: Plan, wrong: Array) -> tuple[Array, int]:
    rows, cols = op.shape[0], op.shape[-1]
    step, piece = _read(_ROW_TILE, plan["tile"])
    if isinstance(op, SoftmaxGradFront):  # Every column of a row adds to its sum.
        wrong = np.broadcast_to(wrong.any(1, keepdims=True), op.shape)
    wrong = np.asarray(wrong.reshape(rows, -1, cols).any(1))
    return _tiles_hit(wrong, np.arange(rows), np.arange(0, cols, piece)), step


def _product_units(op: MxMatmul, plan: Plan, wrong: Array) -> Array:
    m, n, _ = op.shape
    bands = np.arange(0, m, *_read(_PRODUCT_TILE, plan["tile"]))
    across = plan["units"] // len(bands)
    # Tiles differ in width. The shares give the edges at which workers start; others are even.
    known = {
        share["first"] % across: _read(_PRODUCT_SHARE, share["description"])[0]
        for share in plan["shares"]
    }
    tiles = sorted(known)
    edges = np.interp(np.arange(across), [*tiles, across], [*(known[i] for i in tiles), n])
    return _tiles_hit(wrong, bands, edges.astype(int))


def _scatter_units(op: ScatterMean, plan: Plan, wrong: Array, index: Array) -> tuple[Array, str]:
    """Also what a step is, in words."""
    _, cols, segments = op.shape
    slices = np.arange(0, cols, _read(_ROW_TILE, plan["tile"])[1])
    rows, steps = _read(_SCATTER_PART, plan["notes"][0])
    if steps:  # The steps are each segment's rows, and one to finish it.
        index = np.repeat(np.arange(segments), np.bincount(index, minlength=segments) + 1)
    hit = _tiles_hit(wrong, np.arange(segments), slices)[index]
    parts = np.arange(0, len(index), rows or steps)
    size = f"{steps} rows and segment ends" if steps else counted(rows, "row")
    return _tiles_hit(hit, parts, np.arange(len(slices))), f"a part of {size}"


def _block_units(masks: list[Array], itemsize: int) -> Array:
    per_block = BLOCK_BYTES // itemsize
    padded = [np.pad(mask, (0, -len(mask) % per_block)) for mask in masks]
    return np.asarray(np.concatenate(padded).reshape(-1, per_block).any(1))


def place(sample: Sample, wrong: Array | list[Array], hardware: Hardware) -> Placement:
    """For the non-finite check, `wrong` has a mask for each tensor."""
    op = sample.op
    plan = cpu_plan(op, hardware.core_counts[0], hardware.fast_memory)
    if 0 in op.shape and not isinstance(op, NonFiniteCheck):
        return Placement(plan["workers"], plan["tile"], [])
    # `hit` has an element for each of the smallest parts that the plan cuts the job into.
    per_step, tile = 1, plan["tile"]
    if isinstance(wrong, list):
        hit, (per_step,) = _block_units(wrong, op.files()["t0"].itemsize), _read(_BLOCK_TILE, tile)
    elif isinstance(op, MxMatmul):
        hit = _product_units(op, plan, wrong)
    elif isinstance(op, ScatterMean):
        hit, tile = _scatter_units(op, plan, wrong, sample.inputs["index"])
    else:
        hit, per_step = _row_units(op, plan, wrong)

    units, involved = hit.reshape(plan["units"], -1), []
    for worker, share in enumerate(plan["shares"]):
        own = units[share["first"] :][: share["count"]].ravel()
        if own.any():
            steps = runs_of(np.unique(np.flatnonzero(own) // per_step))
            involved.append(WorkerSteps(worker, steps, -(-len(own) // per_step)))
    return Placement(plan["workers"], tile, involved)
