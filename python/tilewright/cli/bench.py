"""`tilewright bench`: times the operators against their peers and the memory's bandwidth."""

import argparse
import importlib.util
from dataclasses import asdict
from pathlib import Path

from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from tilewright.bench import FAMILIES, GPU_FAMILIES, models
from tilewright.bench.environment import Environment
from tilewright.bench.gpu import GpuEnvironment
from tilewright.bench.timing import Measurement, Workload, measure
from tilewright.cli.command import UsageError, console, print_json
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


def _time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.2f} us" if seconds < 1e-4 else f"{seconds * 1e3:.3f} ms"


def _table(rows: list[Measurement], with_allocation: bool) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("workload")
    for heading in ("ours", *(["with new out"] if with_allocation else []), "ceiling", "of it"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("peers (our speed-up)")
    for row in rows:
        peers = [
            f"{name} {_time(seconds)} ({row.speedups[name]:.2f}x)"
            + (f", less precise: {why}" if (why := row.less_precise_peers.get(name)) else "")
            for name, seconds in row.peer_seconds.items()
        ]
        peers += [f"{name} failed: {reason}" for name, reason in row.failed_peers.items()]
        table.add_row(
            row.workload + ("" if row.correct else " WRONG RESULT"),
            _time(row.seconds),
            *([_time(row.allocating_seconds)] if with_allocation else []),
            _time(row.ceiling_seconds),
            "" if row.share_of_ceiling is None else f"{row.share_of_ceiling:.0%}",
            "\n".join(peers),
        )
    return table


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


def run(args: argparse.Namespace) -> int:
    workloads = _workloads(args)
    if args.plot:
        _check_plot(args.plot)
    device = open_device(args.device)
    errors = console(stderr=True)
    columns = SpinnerColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    label = TextColumn("{task.description}", markup=False)
    rows = []
    # Progress is redrawn only between workloads, since a refresh thread would disturb the timings.
    with Progress(*columns, label, console=errors, transient=True, auto_refresh=False) as progress:
        task = progress.add_task("starting", total=len(workloads))
        environment = (GpuEnvironment if device.gpu else Environment)(
            compile_peers=not args.no_compile
        )
        for done, workload in enumerate(workloads):
            progress.update(task, completed=done, description=workload.name, refresh=True)
            if not errors.is_terminal:
                errors.print(f"{done + 1}/{len(workloads)} {workload.name}")
            rows.append(measure(workload, environment))

    machine = device.machine() | {"torch": environment.torch_version}
    peers = f"PyTorch {machine['torch']}" if machine["torch"] else "no peers: install PyTorch"
    if args.json:
        print_json({"machine": machine, "rows": [asdict(row) for row in rows]})
    else:
        console().print(_table(rows, environment.times_allocation))
        print(f"{device}, {peers}.")
        job = "read" if device.gpu else "read or copy"
        print(f"The ceiling is a plain {job} of the fewest bytes that the job needs.")
        if environment.times_allocation:
            print("Speed-ups count our time with a new out, since the peers allocate theirs.")
    if args.plot:
        from tilewright.bench.chart import draw

        draw(rows, f"{device}, {peers}", args.plot)
    return 0 if all(row.correct for row in rows) else 1
