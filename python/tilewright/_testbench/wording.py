"""Numbers and shapes in words."""

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def the_first(count: int, noun: str) -> str:
    return f"the first {noun if count == 1 else counted(count, noun)}"


def the_last(count: int, noun: str) -> str:
    return f"the last {noun if count == 1 else counted(count, noun)}"


def commas(sizes: Iterable[int]) -> str:
    """As `--shape` takes them."""
    return ",".join(map(str, sizes))
