"""`tilewright bench`: times the operators against their peers and the memory's bandwidth."""

import argparse
import importlib.util
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path

from rich.live import Live

from tilewright.bench import FAMILIES, GPU_FAMILIES, models
from tilewright.bench.environment import Environment
from tilewright.bench.gpu import GpuEnvironment
from tilewright.bench.timing import Workload, measure
from tilewright.cli.bench_table import GrowingTable
from tilewright.cli.command import UsageError, console, counted, print_json, printable
from tilewright.cli.device import add_device_argument, open_device

SUMMARY = "time the operators beside the installed peers and the memory ceiling"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "family",
        metavar="FAMILY",
        nargs="?",
        choices=[*FAMILIES, "models"],
        help=f"{', '.join(FAMILIES)}; or models, which runs only on request",
    )
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which is slow to start"
    )
    parser.add_argument(
        "--plot", metavar="FILE", type=Path, help="draw the rows as a chart: .png, .svg or .pdf"
    )
    add_device_argument(parser)


def _check_plot(path: Path) -> None:
    """Refuses a bad --plot now, so that a run of several minutes is not wasted."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot must end in .png, .svg or .pdf, got {path}")
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"--plot must name a file in a folder that exists, got {path}")
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install 'tilewright[plot]'")


def _workloads(args: argparse.Namespace) -> list[Workload]:
    if args.family == "models" and args.device == "cpu":
        if not all(map(importlib.util.find_spec, ("torch", "transformers", "peft"))):
            raise UsageError("the models need: pip install 'tilewright[models]' peft")
        return models.WORKLOADS + ([] if args.no_compile else models.COMPILED_WORKLOADS)
    families = FAMILIES if args.device == "cpu" else GPU_FAMILIES
    if args.family and args.family not in families:
        raise UsageError(f"FAMILY must be one of {', '.join(families)} on a GPU, got {args.family}")
    chosen = [args.family] if args.family else families
    return [workload for family in chosen for workload in families[family]]


def _showing(step: str) -> AbstractContextManager[object]:
    """Names the step on standard error: on a terminal, only for as long as it lasts."""
    errors = console(stderr=True)
    if errors.is_terminal:  # A refresh thread would disturb the timings.
        return Live(step, console=errors, transient=True, auto_refresh=False)
    errors.print(step)
    return nullcontext()


def _reason(error: Exception) -> str:
    """Only the first line, since PyTorch adds lines of advice to a GPU's errors."""
    return printable(f"{type(error).__name__}: {error}".partition("\n")[0])


def run(args: argparse.Namespace) -> int:
    workloads = _workloads(args)
    if args.plot:
        _check_plot(args.plot)
    device = open_device(args.device)
    environment = (GpuEnvironment if device.gpu else Environment)(compile_peers=not args.no_compile)
    machine = device.machine() | {"torch": environment.torch_version}
    peers = f"PyTorch {machine['torch']}" if machine["torch"] else "no peers: install PyTorch"

    # JSON comes only at the end. The rows then go to standard error, so that a crash spares them.
    report = console(stderr=args.json)
    report.print(f"{device}, {peers}.")
    job = "read" if device.gpu else "read or copy"
    report.print(f"The ceiling is a plain {job} of the fewest bytes that the job needs.")
    if environment.times_allocation:
        report.print("Speed-ups count our time with a new out, since the peers allocate theirs.")
    table = GrowingTable(report, [each.name for each in workloads], environment.times_allocation)
    rows, failures = [], {}
    for number, workload in enumerate(workloads, 1):
        try:
            with _showing(f"{number}/{len(workloads)} {workload.name}"):
                rows.append(measure(workload, environment))
        except Exception as error:
            failures[workload.name] = _reason(error)
            table.print_failure(workload.name, failures[workload.name])
        else:
            table.print_row(rows[-1])

    wrong = sum(not row.correct for row in rows)
    if failures or wrong:
        total = counted(len(workloads), "row")
        report.print(f"Of {total}, {len(failures)} failed and {wrong} gave a wrong result.")
    if args.json:
        print_json({"machine": machine, "rows": list(map(asdict, rows)), "failed_rows": failures})
    if args.plot and rows:
        from tilewright.bench.chart import draw

        draw(rows, f"{device}, {peers}", args.plot)
    return 1 if failures or wrong else 0
