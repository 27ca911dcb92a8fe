"""What a mistake would look like in a result. The operators and `mistakes` both make these."""

from dataclasses import dataclass, field

from tilewright._testbench.tolerance import Exact
from tilewright._types import Array

ENOUGH = 8
"""Fewer wrong values than this may fit a loose guess by chance."""
STRAYS = 0.02
"""A fitting prediction may miss this share of the wrong elements, as where a kernel overflows."""


@dataclass(frozen=True)
class Cause:
    name: str
    """A few words that do not depend on the shape."""
    text: str
    variant: str = field(default="", kw_only=True)
    """It tells apart mistakes of one name, which a tiny sample may confuse."""


@dataclass(frozen=True)
class Prediction(Cause):
    """The result that a kernel with this mistake would give."""

    result: Exact
    has_gaps: bool = False
    """Whether a NaN in `result` stands for any value, as where a kernel reads out of bounds."""
    stored_as: str | None = None
    """The dtype that such a kernel writes, if it is not the golden file's."""


@dataclass(frozen=True)
class Region(Cause):
    """The elements that this mistake would spoil, with whatever values."""

    mask: Array
    """It broadcasts against the result."""
