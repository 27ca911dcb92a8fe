"""The table in which `compare` and `quantize` set a quantised model beside its original."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich.filesize import decimal
from rich.table import Table

from tilewright.cli.command import console

if TYPE_CHECKING:
    from tilewright.torch._quality import Quality


def print_comparison(
    original_bytes: int,
    quantized_bytes: int,
    quality: "Quality",
    more_rows: Iterable[tuple[str, str, str, str]] = (),
) -> None:
    """Each of `more_rows` is a label, the original's cell, the quantised model's, and a ratio."""
    table = Table(box=None, pad_edge=False)
    table.add_column("")
    for heading in ("original", "quantised", "ratio"):
        table.add_column(heading, justify="right", no_wrap=True)
    shrunk = quantized_bytes / original_bytes
    table.add_row("size", decimal(original_bytes), decimal(quantized_bytes), f"{shrunk:.2f}")
    table.add_row("KL divergence", "", f"{quality.kl_divergence:.4f}")
    table.add_row("equal top tokens", "", f"{quality.equal_top_tokens:.1%}")
    before, after = quality.original_perplexity, quality.quantized_perplexity
    table.add_row("perplexity", f"{before:.2f}", f"{after:.2f}", f"{after / before:.2f}")
    for row in more_rows:
        table.add_row(*row)
    console().print(table)
