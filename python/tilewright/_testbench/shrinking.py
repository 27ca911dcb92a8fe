"""Finds a small sample on which a kernel fails in the same way as on a large one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright._testbench.operators.base import Graded
from tilewright._testbench.samples import Recipe
from tilewright._testbench.verifying import Case, Pins, Trial

MOST_RUNS = 40
_RUNS_FOR_A_HANG = 14
"""A hang takes the whole timeout, so three of them use up the budget."""


def _symptom(trial: Trial) -> tuple[object, ...]:
    cause = trial.verdict.cause
    return trial.verdict.passed, cause and (cause.name, cause.variant)


@dataclass
class _Search:
    smallest: Trial
    attempt: Callable[[Case], Trial]
    runs_left: int = MOST_RUNS

    def fails_alike(self, recipe: Recipe) -> bool:
        """If so, it becomes the smallest. The cause must stay, as tiny samples fit many causes."""
        files = recipe.op.files()
        if self.runs_left <= 0 or not all(p.fits(files[p.input].shape) for p in recipe.plants):
            return False
        trial = self.attempt(Case(recipe, "shrunk"))
        self.runs_left -= _RUNS_FOR_A_HANG if trial.hung else 1
        if _symptom(trial) != _symptom(self.smallest):
            return False
        self.smallest = trial
        return True

    def shrink_axis(self, axis: int) -> None:
        recipe = self.smallest.case.recipe
        shape = recipe.op.shape

        def fails_at(size: int) -> bool:
            op = replace(recipe.op, shape=(*shape[:axis], size, *shape[axis + 1 :]))
            return self.fails_alike(replace(recipe, op=op))

        # A bug of alignment depends on a size's lowest bits, so the first search is over sizes
        # that keep those. The second looks between two of them for the exact edge.
        size = shape[axis]
        alike = {
            size % 2**bits + extra * 2**bits
            for bits in range(size.bit_length())
            for extra in (0, 1)
        }
        ladder = sorted(rung for rung in {1, 2, *alike} if 0 < rung < size)
        passing = 0
        while ladder:
            middle = len(ladder) // 2 if passing else 0
            if fails_at(ladder[middle]):
                size, ladder = ladder[middle], ladder[:middle]
            else:
                passing, ladder = ladder[middle], ladder[middle + 1 :]
        while size - passing > 1:
            middle = (passing + size) // 2
            passing, size = (passing, middle) if fails_at(middle) else (middle, size)

    def drop_tensors(self) -> None:
        """Keeps the planted tensors of a non-finite check, if need be with the first or last."""
        recipe = self.smallest.case.recipe
        shape, planted = recipe.op.shape, {int(plant.input[1:]) for plant in recipe.plants} or {0}
        for kept in map(sorted, (planted, planted | {0}, planted | {len(shape) - 1})):
            op = replace(recipe.op, shape=tuple(shape[tensor] for tensor in kept))
            plants = (replace(p, input=f"t{kept.index(int(p.input[1:]))}") for p in recipe.plants)
            if len(kept) < len(shape) and self.fails_alike(Recipe(op, recipe.seed, tuple(plants))):
                return


def shrink(failure: Trial, attempt: Callable[[Case], Trial], pins: Pins = ()) -> Trial:
    search = _Search(failure, attempt)
    if not isinstance(failure.case.recipe.op, Graded):
        search.drop_tensors()
    for axis in range(len(search.smallest.case.recipe.op.shape)):
        if not (pins and pins[axis]):
            search.shrink_axis(axis)
    return search.smallest
