"""The part of `tilewright quantize` that runs the model, and so needs PyTorch and transformers."""

from dataclasses import dataclass
from pathlib import Path

from tilewright._checkpoint.conversion import Conversion, Written
from tilewright.cli.command import UsageError, console, counted, printable
from tilewright.cli.comparison_table import print_comparison
from tilewright.torch._models.calibration.from_files import Calibration, OutputError, samples_for
from tilewright.torch._models.calibration.progress import Progress
from tilewright.torch._models.calibration.steps import stages_for
from tilewright.torch._quality import Quality


@dataclass(frozen=True)
class CalibrationReport:
    tokens: int
    """That the model was calibrated on."""
    bits: float
    """The average over the packed linear layers and experts, with their block scales."""
    uncalibrated: list[str]
    held_out: Quality | OutputError

    def print(self, original_bytes: int, quantized_bytes: int) -> None:
        print(f"calibrated on {counted(self.tokens, 'token')}; layers average {self.bits:.2f} bits")
        if names := self.uncalibrated:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            print(f"rounded {printable(names[0])}{others} to nearest: the text never reached it")
        print(f"\non {counted(self.held_out.tokens, 'other token')}:")
        if isinstance(self.held_out, Quality):
            print_comparison(original_bytes, quantized_bytes, self.held_out)
        else:
            print(f"the results change by {self.held_out.relative_error:.2%} of their norm")


class CalibratedConversion:
    """Making one checks that the model can be calibrated, and writes nothing.

    `layers_only` is `conversion` without the embeddings, which must stay as they are in the model
    that stands for the original.
    """

    def __init__(
        self, conversion: Conversion, layers_only: Conversion, text: str | None, bits: float | None
    ) -> None:
        if bits is not None and conversion.selection.is_gpt_oss:
            raise UsageError("--bits needs layers in MXFP8, which gpt-oss's layout cannot hold")
        self._conversion, self._layers_only, self._bits = conversion, layers_only, bits
        self._samples = samples_for(conversion.folder, text)

    def write(self, folder: Path) -> tuple[Written, CalibrationReport]:
        """`folder` is a staged one, so whatever lies beside it is deleted with its workspace."""
        (draft := folder.with_name("draft")).mkdir()
        stages = stages_for(self._samples is None, self._bits)
        with Progress([*stages, "checking"], console(stderr=True)) as progress:
            tables = self._conversion.formats.keys() - self._layers_only.formats.keys()
            calibration = Calibration(self._layers_only, tables, draft, progress)
            uncalibrated = calibration.run(self._samples, self._bits)
            written = self._conversion.write(folder, ready=calibration.weights())
            held_out = calibration.check(folder)
        return written, CalibrationReport(
            calibration.tokens, calibration.bits(), uncalibrated, held_out
        )
