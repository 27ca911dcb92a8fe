"""The `--device` option: where a command computes."""

import argparse
import re
from dataclasses import dataclass
from typing import Any

import tilewright as tw
from tilewright import _core
from tilewright._adapter import to_numpy, to_torch
from tilewright._testbench.samples import Sample
from tilewright._types import Array
from tilewright.cli.command import UsageError


def _name(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", text):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:N, got {text!r}")
    return text


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=_name, default="cpu", help="cpu (the default), cuda or cuda:N"
    )


@dataclass(frozen=True)
class Device:
    gpu: dict[str, Any] | None = None
    """An entry of `gpu_info()`, or None for the CPU."""

    def put(self, arrays: dict[str, Array]) -> dict[str, Any]:
        if self.gpu is None:
            return arrays
        device = f"cuda:{self.gpu['index']}"
        return {name: to_torch(array, device) for name, array in arrays.items()}

    def compute(self, sample: Sample) -> Array:
        """Our own result, laid out like the golden file."""
        result = sample.op.call(self.put(sample.inputs))
        tw.synchronize()
        return sample.op.lay_out(to_numpy(result))

    def machine(self) -> dict[str, Any]:
        return _core.machine_info() | {"gpu": self.gpu}

    def __str__(self) -> str:
        if self.gpu is None:
            return "{isa}, {threads} threads".format(**_core.machine_info())
        return "{name}, {tier} kernels".format(**self.gpu)


def open_device(name: str) -> Device:
    """A GPU also becomes PyTorch's current one."""
    if name == "cpu":
        return Device()

    # PyTorch takes seconds to import, so what can be refused without it comes first.
    info, index = _core.gpu_info(), int(name.partition(":")[2] or 0)
    if not info["gpus"]:
        raise UsageError(f"--device {name} needs a GPU: {info['reason']}")
    gpus = {gpu["index"]: gpu for gpu in info["gpus"]}
    if index not in gpus:
        present = ", ".join(f"cuda:{number}" for number in gpus)
        raise UsageError(f"--device {name} names no GPU: this machine has {present}")
    try:
        import torch
    except ImportError as error:
        raise UsageError(f"--device {name} needs PyTorch: {error}") from None
    if torch.version.cuda is None:
        raise UsageError(f"--device {name} needs a PyTorch with CUDA, got {torch.__version__}")
    torch.cuda.set_device(index)
    return Device(gpus[index])
