"""`tilewright demo`: each operator once, checked and timed."""

import argparse
import statistics
import timeit
from typing import Any

from rich.table import Table

import tilewright as tw
from tilewright._testbench.judging import Rules, judge
from tilewright._testbench.operators.base import Sampled
from tilewright._testbench.operators.finite import NonFiniteCheck
from tilewright._testbench.operators.mhc import MhcPost
from tilewright._testbench.operators.mx import MxMatmul
from tilewright._testbench.operators.scatter import ScatterMean, ScatterMeanDiv
from tilewright._testbench.operators.softmax import SoftmaxGrad, SoftmaxGradFront
from tilewright._testbench.plants import Plant
from tilewright._testbench.samples import Recipe, Sample
from tilewright.cli.command import console, print_json
from tilewright.cli.device import Device, add_device_argument, open_device

SUMMARY = "run the five operators on generated samples, checked and timed"

_SAMPLES: list[Sampled] = [
    SoftmaxGradFront((960, 960), "float32"),
    SoftmaxGrad((960, 960), "float32"),
    NonFiniteCheck((90, 1025, 2_000_000), "float16"),
    MhcPost((64, 4, 4096), "bfloat16"),
    ScatterMeanDiv((200, 4000), "float32"),
    ScatterMean((50_000, 64, 1250), "float32"),
    MxMatmul((16, 1024, 2048), "float32"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)


def _seconds(sample: Sample, device: Device) -> float:
    inputs = device.put(sample.inputs)

    def call_and_wait() -> None:
        sample.op.call(inputs)
        tw.synchronize()

    return statistics.median(timeit.repeat(call_and_wait, number=1, repeat=15))


def _demonstrate(op: Sampled, device: Device) -> dict[str, Any]:
    sample = Recipe(op).make()
    verdict = judge(sample, device.compute(sample), Rules())
    passed, text = verdict.passed, verdict.summary
    if isinstance(op, NonFiniteCheck):  # Clean data alone would pass a check that never fires.
        planted = Recipe(op, plants=(Plant("t2", (-1,), "nan"),)).make()
        found = bool(device.compute(planted)[0] == 1)
        passed, text = (
            passed and found,
            f"{text}; a planted NaN is {'found' if found else 'missed'}",
        )
    head = {"op": op.name, "shape": op.shape, "dtype": op.dtype}
    return head | {"passed": passed, "result": text, "milliseconds": _seconds(sample, device) * 1e3}


def run(args: argparse.Namespace) -> int:
    device = open_device(args.device)
    rows = [_demonstrate(op, device) for op in _SAMPLES]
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
