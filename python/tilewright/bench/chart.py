"""Every row that has a peer or a ceiling as a bar, those that we lose included."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, PercentFormatter

from tilewright.bench.timing import Measurement

_AHEAD, _BEHIND, _NEUTRAL = "#2a6f97", "#c8553d", "#9aa5ad"


def draw(rows: Sequence[Measurement], title: str, path: Path) -> None:
    rows = [row for row in rows if row.best_peer or row.share_of_ceiling] or rows
    figure = Figure(figsize=(11, 1.3 + 0.21 * len(rows)), layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False)
    against_peer, against_ceiling = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    speedups = [1.0]
    for y, row in enumerate(rows):
        if row.best_peer is not None:
            speedup = row.speedups[row.best_peer]
            speedups.append(speedup)
            against_peer.barh(y, speedup - 1, left=1, color=_AHEAD if speedup >= 1 else _BEHIND)
            label = f" {speedup:.2f}x {row.best_peer}"
            if row.best_peer in row.less_precise_peers:
                label += " (less precise)"
            against_peer.text(max(speedup, 1), y, label, va="center", fontsize=7)
        if row.share_of_ceiling is not None:
            against_ceiling.barh(y, row.share_of_ceiling, color=_NEUTRAL)

    labels = [row.workload + ("" if row.correct else " WRONG RESULT") for row in rows]
    against_peer.set_yticks(range(len(rows)), labels, fontsize=7)
    against_peer.set_ylim(len(rows) - 0.4, -0.6)
    against_peer.set_xscale("log")
    against_peer.set_xlim(min(speedups) / 1.5, max(speedups) * 4)
    against_peer.xaxis.set_major_locator(LogLocator(base=2))
    against_peer.xaxis.set_major_formatter(FormatStrFormatter("%gx"))
    against_peer.minorticks_off()
    against_peer.set_title("Speed-up over the best peer", fontsize=9)
    against_ceiling.xaxis.set_major_formatter(PercentFormatter(1))
    against_ceiling.set_title("Share of the memory ceiling", fontsize=9)
    for axes in (against_peer, against_ceiling):
        axes.axvline(1, color="black", linewidth=0.6)
        axes.tick_params(axis="x", labelsize=8)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=130)
