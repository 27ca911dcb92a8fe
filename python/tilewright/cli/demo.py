import argparse
import statistics
import tempfile
import timeit
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Table

import tilewright as tw
from tilewright.cli import operators
from tilewright.cli.check import check_sample
from tilewright.cli.command import console, print_json
from tilewright.cli.device import Device, add_device_argument, open_device
from tilewright.cli.samples import read_inputs, write_sample

SUMMARY = "run the five operators on generated sample folders, checked and timed"

_SAMPLES: list[operators.Sampled] = [
    operators.SoftmaxGradFront((960, 960), "float32"),
    operators.SoftmaxGrad((960, 960), "float32"),
    operators.NonFiniteCheck((90, 1025, 2_000_000), "float16"),
    operators.MhcPost((64, 4, 4096), "bfloat16"),
    operators.ScatterMeanDiv((200, 4000), "float32"),
    operators.ScatterMean((50_000, 64, 1250), "float32"),
    operators.MxMatmul((16, 1024, 2048), "float32"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)


def _seconds(op: operators.Sampled, inputs: operators.Tensors) -> float:
    def call_and_wait() -> None:
        op.call(inputs)
        tw.synchronize()

    return statistics.median(timeit.repeat(call_and_wait, number=1, repeat=15))


def _demonstrate(op: operators.Sampled, folder: Path, device: Device) -> dict[str, Any]:
    write_sample(op, folder, seed=0)
    verdict = check_sample(op, folder, device)
    inputs = read_inputs(op, folder)
    seconds = _seconds(op, device.put(inputs))
    passed, text = verdict.passed, verdict.text
    if isinstance(op, operators.NonFiniteCheck):  # a flag that is never set would pass so far
        list(inputs.values())[-1][-1] = np.nan
        found = op.run(inputs, device)[0] == 1
        passed, text = (
            passed and found,
            f"{text}; a planted NaN is {'found' if found else 'missed'}",
        )
    head = {"op": op.name, "shape": op.shape, "dtype": op.dtype}
    return head | {"passed": bool(passed), "result": text, "milliseconds": seconds * 1e3}


def run(args: argparse.Namespace) -> int:
    device = open_device(args.device)
    with tempfile.TemporaryDirectory(prefix="tilewright-") as root:
        rows = [_demonstrate(op, Path(root, op.name), device) for op in _SAMPLES]
    if args.json:
        print_json({"machine": device.machine(), "operators": rows})
    else:
        table = Table("operator", "shape", "dtype", "ms", "", "result", box=None, pad_edge=False)
        table.columns[3].justify = "right"
        for column in table.columns[:-1]:
            column.no_wrap = True
        for row in rows:
            shape, status = ",".join(map(str, row["shape"])), "PASS" if row["passed"] else "FAIL"
            time = f"{row['milliseconds']:.3f}"
            table.add_row(row["op"], shape, row["dtype"], time, status, row["result"])
        console().print(table)
        if device.gpu:
            print("A time is one call and the wait for it, with the inputs on the GPU already.")
        print(f"{device}, warm caches.", end=" ")
        print("`tilewright bench` times large inputs against peers.")
    return 0 if all(row["passed"] for row in rows) else 1
