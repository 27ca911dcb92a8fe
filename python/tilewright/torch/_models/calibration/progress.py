"""Shows on standard error how far a calibration has come, and the time that is left."""

import time
from collections.abc import Callable
from typing import Literal, TypeAlias

from rich import progress
from rich.console import Console

Stage: TypeAlias = Literal[
    "sampling text", "rounding layers", "weighing layers", "widening layers", "checking"
]

_COSTS: dict[Stage, float] = {
    "sampling text": 10,
    "rounding layers": 9,
    "weighing layers": 4,
    "widening layers": 6,
    "checking": 2,
}
"""The stages' rough times on a CPU, relative to each other."""
_LINES = 20
"""The most that are printed where there is no terminal to draw a bar on."""


class Progress(progress.Progress):
    def __init__(self, stages: list[Stage], console: Console) -> None:
        super().__init__(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[left]}"),
            console=console,
            transient=True,
            disable=not (console.is_terminal or console.is_jupyter),
        )
        self._total = sum(_COSTS[stage] for stage in stages)
        self._task = self.add_task(stages[0], total=1, left="")
        self._done, self._lines, self._start = 0.0, 0, time.monotonic()

    def of(self, stage: Stage, total: float = 1) -> Callable[[float], None]:
        """Returns the function that hears of each further part of this stage's `total`."""
        return lambda part: self._add(stage, _COSTS[stage] / self._total * part / total)

    def _add(self, stage: Stage, share: float) -> None:
        self._done = done = min(self._done + share, 1)
        if not done:
            return
        minutes, seconds = divmod(round((time.monotonic() - self._start) * (1 / done - 1)), 60)
        left = f"about {minutes}:{seconds:02} left"
        self.update(self._task, description=stage, completed=done, left=left)
        if self.disable and int(done * _LINES) > self._lines:
            self._lines = int(done * _LINES)
            self.console.print(f"{stage}: {done:.0%}, {left}")
