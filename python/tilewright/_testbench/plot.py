"""Draws where a result is wrong."""

import io
import textwrap

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from tilewright._testbench.judging import Verdict, non_finite_masks
from tilewright._testbench.samples import Sample
from tilewright._testbench.tolerance import Comparison
from tilewright._testbench.wording import commas
from tilewright._types import Array

_RIGHT, _WRONG, _ZERO, _NON_FINITE, _INK = "#e9edf0", "#c8553d", "#2a6f97", "#8e24aa", "#5f6b73"
_MOST_CELLS = 160
"""Along each axis. A cell shows the worst of its elements, so that a single error stays visible."""
_MOST_POINTS = 4000


def _cell_edges(size: int) -> Array:
    return np.append(np.arange(0, size, -(-size // _MOST_CELLS)), size)


def _worst_in_cells(values: Array, rows: Array, cols: Array) -> Array:
    worst: Array = np.maximum.reduceat(np.maximum.reduceat(values, cols[:-1], 1), rows[:-1], 0)
    return worst


def _draw_map(
    figure: Figure, axes: dict[str, Axes], found: Comparison, names: tuple[str, ...]
) -> None:
    shape = found.got.shape
    got, error, allowed, wrong = (
        part.reshape(-1, shape[-1]) for part in (found.got, found.error, found.allowed, found.wrong)
    )
    rows, cols = map(_cell_edges, wrong.shape)
    # A result of three axes has its streams inside its tokens, so the scale counts tokens.
    y, x = rows / (len(wrong) // shape[0]) - 0.5, cols - 0.5
    special = {"zero": (got == 0, _ZERO), "NaN or Inf": (~np.isfinite(got), _NON_FINITE)}
    other = wrong & (got != 0) & np.isfinite(got)
    with np.errstate(all="ignore"):
        excess = _worst_in_cells(np.where(other, np.minimum(error / allowed, 1e9), 0), rows, cols)

    area, legend = axes["map"], [Patch(color=_RIGHT, label="right")]
    area.fill_between(x[[0, -1]], y[0], y[-1], color=_RIGHT, linewidth=0)
    if excess.any():
        colours = ListedColormap(colormaps["YlOrRd"](np.linspace(0.3, 1, 64)))
        norm = LogNorm(1, max(excess.max(), 10))
        mesh = area.pcolormesh(x, y, np.ma.masked_equal(excess, 0), cmap=colours, norm=norm)
        mesh.set_rasterized(True)
        label = "error / allowed error"
        figure.colorbar(mesh, ax=area, label=label, location="bottom", aspect=40, pad=0.02)
    for label, (members, colour) in special.items():
        if (cells := _worst_in_cells(wrong & members, rows, cols)).any():
            marks = np.ma.masked_equal(cells.astype(int), 0)
            area.pcolormesh(x, y, marks, cmap=ListedColormap([colour])).set_rasterized(True)
            legend.append(Patch(color=colour, label=label))
    legend += [Patch(color=_WRONG, label="wrong")] * bool(excess.any())
    figure.legend(handles=legend, loc="outside lower left", ncols=4, frameon=False)
    # The margin keeps the frame off the first and last cells, where errors are most common.
    dx, dy = (x[-1] - x[0]) / 100, (y[-1] - y[0]) / 100
    area.set(xlim=(x[0] - dx, x[-1] + dx), ylim=(y[-1] + dy, y[0] - dy))
    area.set(xlabel=names[-1], ylabel=", then ".join(names[:-1]))
    for axis in (area.xaxis, area.yaxis):
        axis.set_major_locator(MaxNLocator(8, steps=[1, 2, 4, 8], integer=True, min_n_ticks=1))

    top, side = axes["columns"], axes["rows"]
    top.sharex(area)
    side.sharey(area)
    top.stairs(100 * np.maximum.reduceat(wrong.mean(0), cols[:-1]), x, fill=True, color=_INK)
    shares = 100 * np.maximum.reduceat(wrong.mean(1), rows[:-1])
    side.stairs(shares, y, fill=True, color=_INK, orientation="horizontal")
    top.set(ylabel="% wrong", ylim=(0, None))
    side.set(xlabel="% wrong", xlim=(0, None))
    top.tick_params(labelbottom=False)
    side.tick_params(labelleft=False)


def _draw_values(axes: Axes, found: Comparison) -> None:
    """A wrong factor shows as another line, and misplaced values as a cloud."""
    finite = np.isfinite(found.got) & np.isfinite(found.want)
    zero = found.got == 0
    for members, colour in [
        (~found.wrong, "#b4bec5"),
        (found.wrong & ~zero, _WRONG),
        (found.wrong & zero, _ZERO),
    ]:
        chosen = np.flatnonzero(members & finite)
        chosen = np.random.default_rng(0).choice(chosen, min(len(chosen), _MOST_POINTS), False)
        size = 6 if len(chosen) > 100 else 24
        axes.scatter(found.want.flat[chosen], found.got.flat[chosen], size, colour, linewidths=0)
    axes.set(xlabel="want", ylabel="got")
    sizes = np.abs(found.want[finite & (found.want != 0)])
    if sizes.size and sizes.max() > 1000 * np.median(sizes):
        # Scales that lie far apart would crowd nearly every point into the origin.
        threshold = 10 ** np.floor(np.log10(np.quantile(sizes, 0.05)))
        axes.set_xscale("symlog", linthresh=threshold, linscale=4)
        axes.set_yscale("symlog", linthresh=threshold, linscale=4)
        axes.locator_params(numticks=7)
    else:
        axes.axline((0, 0), slope=1, color=_INK, linewidth=0.6, zorder=0)


def _draw_tensors(axes: Axes, sample: Sample) -> None:
    masks = non_finite_masks(sample)
    axes.barh(range(len(masks)), [len(mask) for mask in masks], left=-0.5, color=_RIGHT)
    for tensor, mask in enumerate(masks):
        found = np.flatnonzero(mask)
        found = found[:: len(found) // _MOST_POINTS + 1]
        axes.scatter(found, np.full(len(found), tensor), 120, _NON_FINITE, marker="|", linewidths=3)
    axes.set(xlabel="element; marks are NaN or Inf", ylabel="tensor", ylim=(len(masks) - 0.4, -0.6))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def draw(sample: Sample, verdict: Verdict, file_format: str) -> bytes:
    op, found = sample.op, verdict.comparison
    figure = Figure(figsize=(11, 6.5 if found else 4), layout="constrained")
    title = [f"{'PASS' if verdict.passed else 'FAIL'} {op.name} {commas(op.shape)} {op.dtype}"]
    title += textwrap.wrap(verdict.summary, 130, max_lines=2)
    title += textwrap.wrap(f"cause: {verdict.cause.text}", 130) if verdict.cause else []
    figure.suptitle("\n".join(title), x=0.01, ha="left", fontsize=10, parse_math=False)
    if found is None:
        _draw_tensors(figure.subplots(), sample)
    elif found.got.size:
        layout = [["columns", ".", "values"], ["map", "rows", "values"]]
        axes = figure.subplot_mosaic(layout, width_ratios=[6, 1, 4], height_ratios=[1, 6])  # type: ignore[arg-type]
        _draw_map(figure, axes, found, sample.graded_op.result_axes)
        _draw_values(axes["values"], found)
    for each in figure.axes:
        each.spines[["top", "right"]].set_visible(False)
    picture = io.BytesIO()
    figure.savefig(picture, format=file_format, dpi=110)
    return picture.getvalue()
