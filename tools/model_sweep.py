"""Packs, saves and loads a tiny model of each type in transformers, here and with transformers
alone, and exits with 1 if any gives other results or if we refuse what we wrote.

Each line has the CPU time, and a letter for each step. The three groups are the command's output,
that model saved again, and the output of quantize_. In each group come the writing, then loading by
tilewright, by transformers, and by transformers with dequantize=True. The share of the parameters
that the command and quantize_ pack follows, with ≠ if they pack different layers.

    . right    r refused    0 nothing to pack    - not reached    W wrong    F failed
"""

import argparse
import gc
import json
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path

# Some default configs name a backbone on the hub. The libraries read these as they are imported.
os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "OMP_NUM_THREADS": "1"}
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "python"))

import torch
import tqdm
import transformers

import round_trip as trips
import tilewright
from tilewright._checkpoint.guessed_architecture import guessable_types, guessable_types_file
from tiny_models import model_types

WRITERS = ("command", "resave", "quantize_")
READERS = ("", "/tilewright", "/transformers", "/dequantize")
LETTERS = {
    trips.RIGHT: ".",
    trips.REFUSED: "r",
    trips.NOTHING_TO_PACK: "0",
    trips.WRONG: "W",
    trips.FAILED: "F",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", metavar="TYPE", help="such as llama (default: all)")
    parser.add_argument(
        "--format", choices=trips.FORMATS, default="mxfp4", help="mixed takes all three in turn"
    )
    parser.add_argument("--embeddings", action="store_true", help="pack those and the head too")
    parser.add_argument(
        "--keep", choices=trips.KEEPS, help="leave one layer, or all experts, dense"
    )
    parser.add_argument("--seed", type=int, default=0, help="picks the layer to keep")
    parser.add_argument("--dense-only", action="store_true", help="only try the tiny models")
    parser.add_argument(
        "--guessable", action="store_true", help="update which of the types need no transformers"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every verdict there")
    parser.add_argument("--seconds", type=int, default=30, help="of CPU time for each type")
    parser.add_argument("--gigabytes", type=int, default=4, help="of memory for each type")
    args = parser.parse_args()
    if unknown := sorted(set(args.types) - set(model_types())):
        parser.error(f"transformers has no model type {', '.join(unknown)}")
    if args.guessable and (args.dense_only or args.keep):
        parser.error("--guessable needs a sweep without --dense-only and --keep")
    return args


def work(model_type: str, folder: Path, args: argparse.Namespace, pipe: Connection) -> None:
    """Sends the result so far once the dense model has loaded, and the whole result at the end."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (args.seconds, args.seconds))
    resource.setrlimit(resource.RLIMIT_DATA, (args.gigabytes << 30,) * 2)
    signal.alarm(20 * args.seconds)  # A deadlock uses no CPU time.
    result = trips.Result(model_type, args.format, args.embeddings)
    reference = trips.dense_reference(result, folder / "dense")
    pipe.send(result)
    if reference and not args.dense_only:
        trips.pack_and_load(result, reference, folder, args.keep, args.seed)
        pipe.send(result)


def in_a_child(model_type: str, args: argparse.Namespace) -> trips.Result:
    """A fork has the libraries imported already, and takes a crash or a leak away with it."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    result = None
    with tempfile.TemporaryDirectory() as folder, receiver:
        child = multiprocessing.get_context("fork").Process(
            target=work, args=(model_type, Path(folder), args, sender)
        )
        child.start()
        sender.close()
        try:
            while True:
                result = receiver.recv()
        except EOFError:
            child.join()
    ending = f"the process ended with status {child.exitcode}"
    if result is None:
        return trips.Result(model_type, skipped=("crashes or passes a limit when dense", ending))
    if child.exitcode:
        result.steps["process"] = trips.Step(trips.FAILED, ending)
    return result


def children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def describe(result: trips.Result) -> str:
    if result.skipped:
        return "skipped: {}: {:.240}".format(*result.skipped)
    if not result.steps:
        kind = "  a mixture" if result.is_mixture else ""
        return f"{result.model_class}({', '.join(result.inputs)}){kind}"
    letters = {name: LETTERS[step.verdict] for name, step in result.steps.items()}
    groups = ["".join(letters.get(w + r, "-") for r in READERS) for w in WRITERS]
    shares = [
        f"{result.steps[name].share:4.0%}" if name in result.steps else "   -"
        for name in ("command/tilewright", "quantize_")
    ]
    faults = [f"{name}: {step.message:.160}" for name, step in result.faults.items()]
    sign = "≠" if result.same_layers is False else " "
    return f"{' '.join(groups)}  packed {shares[0]} {sign}{shares[1]}  {''.join(faults[:1])}"


def summarise(results: list[trips.Result]) -> None:
    tried = [result for result in results if not result.skipped]
    print(f"\n{len(tried)} of {len(results)} types were tried")
    for reason, count in Counter(r.skipped[0] for r in results if r.skipped).most_common():
        print(f"{count:5} skipped: {reason}")
    for name in (writer + reader for writer in WRITERS for reader in READERS):
        if counts := Counter(r.steps[name].verdict for r in tried if name in r.steps):
            print(f"{name:24}", ", ".join(f"{n} {verdict}" for verdict, n in counts.most_common()))
    if differing := sum(result.same_layers is False for result in tried):
        print(f"the command and quantize_ pack different layers of {differing} types")
    faulty = [result.model_type for result in tried if result.faults]
    print(f"{len(faulty)} with faults", *faulty)


def update_guessable(results: list[trips.Result], embeddings: bool) -> None:
    """Types that were not tried stay as they are listed, if transformers still has them."""
    untried = set(model_types()) - {result.model_type for result in results}
    types = untried & guessable_types(embeddings)
    types |= {result.model_type for result in results if result.is_guessable}
    file = guessable_types_file(embeddings)
    file.write_text("\n".join([file.read_text().splitlines()[0], *sorted(types), ""]))


def main() -> int:
    args = parse_arguments()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")  # Each step records its own.
    tqdm.tqdm.monitor_interval = 0  # Its thread could hold a lock as we fork.
    torch.set_num_threads(1)
    tilewright.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:  # The children inherit all that this imports.
        trips.round_trip("llama", Path(folder))
    gc.freeze()  # Otherwise each child's collector would copy every page of the parent.

    results = []
    for model_type in args.types or model_types():
        start = children_seconds()
        results.append(in_a_child(model_type, args))
        seconds = children_seconds() - start
        print(f"{model_type:32} {seconds:4.1f} s  {describe(results[-1])}".rstrip(), flush=True)
    gc.unfreeze()
    summarise(results)
    if args.json:
        args.json.write_text(json.dumps([asdict(result) for result in results], indent=1))
    if args.guessable:
        update_guessable(results, args.embeddings)
    return int(any(result.faults for result in results))


if __name__ == "__main__":
    sys.exit(main())
