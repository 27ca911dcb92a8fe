"""The table that `tilewright bench` prints, a row at a time."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from tilewright.bench.timing import Measurement

_TIME_WIDTH = len("1234.567 ms")
_WIDTH_BESIDE_NAMES = 74  # The figures, and enough for a peer's name and time.


def _time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.2f} us" if seconds < 1e-4 else f"{seconds * 1e3:.3f} ms"


def _peers(row: Measurement) -> list[str]:
    timed = [
        f"{name} {_time(seconds)} ({row.speedups[name]:.2f}x)"
        + (f", less precise: {why}" if (why := row.less_precise_peers.get(name)) else "")
        for name, seconds in row.peer_seconds.items()
    ]
    return timed + [f"{name} failed: {reason}" for name, reason in row.failed_peers.items()]


class GrowingTable:
    """Prints its headings at once. The columns' widths are fixed, so that later rows line up."""

    def __init__(self, console: Console, names: Sequence[str], with_allocation: bool) -> None:
        self._console = console
        self._with_allocation = with_allocation
        longest = max(map(len, ["workload", *names]))
        self._name_width = min(longest, max(console.width - _WIDTH_BESIDE_NAMES, 18))
        console.print(self._empty(show_header=True))

    def _empty(self, show_header: bool = False) -> Table:
        table = Table(box=None, pad_edge=False, show_header=show_header)
        table.add_column("workload", width=self._name_width, overflow="fold")
        for heading in ("ours", *(["new out"] if self._with_allocation else []), "ceiling"):
            table.add_column(heading, justify="right", width=_TIME_WIDTH, no_wrap=True)
        table.add_column("of it", justify="right", width=len("of it"), no_wrap=True)
        table.add_column("peers (our speed-up)", overflow="fold")
        return table

    def print_row(self, row: Measurement) -> None:
        table = self._empty()
        table.add_row(
            row.workload,
            _time(row.seconds),
            *([_time(row.allocating_seconds)] if self._with_allocation else []),
            _time(row.ceiling_seconds),
            "" if row.share_of_ceiling is None else f"{row.share_of_ceiling:.0%}",
            "\n".join(_peers(row)),
        )
        self._console.print(table)
        if not row.correct:
            self._console.print(f"{row.workload} WRONG RESULT")

    def print_failure(self, name: str, reason: str) -> None:
        self._console.print(f"{name} FAILED: {reason}")
