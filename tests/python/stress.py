"""Makes seeded random calls, and prints each seed that fails or crashes. See docs/testing.md."""

import argparse
import faulthandler
import multiprocessing
import signal
import sys
import traceback
from collections import Counter
from functools import cache, partial
from importlib.machinery import PathFinder
from types import SimpleNamespace

HANG_SECONDS = 600
SKIPPED = "of another family, skipped"


@cache
def _use_extension(folder):
    """Makes the package, which must not be imported yet, run on another build of its extension."""
    spec = PathFinder.find_spec("tilewright._core", [folder])
    if spec is None:
        sys.exit(f"{folder} has no build of the extension")
    finder = SimpleNamespace(find_spec=lambda name, *_: spec if name == spec.name else None)
    sys.meta_path.insert(0, finder)


def random_call(seed, extension=None, isa=None, families=None):
    if extension:
        _use_extension(extension)

    import numpy as np

    from random_calls.trial import Trial

    with np.errstate(all="ignore"):
        trial = Trial(seed)
        if families and trial.operator.__module__.rpartition(".")[2] not in families:
            return SKIPPED
        trial.isa = isa or trial.isa
        try:
            return trial.run()
        except Exception as error:
            raise AssertionError(f"{type(error).__name__}: {error}\n    in {trial}") from error


def _work(attempt, seeds, pipe, verbose):
    faulthandler.enable()
    for seed in seeds:
        signal.alarm(HANG_SECONDS)
        try:
            pipe.send((attempt(seed), None))
        except Exception as error:
            pipe.send(("failed", traceback.format_exc() if verbose else str(error)))


def outcomes(seeds, attempt=random_call, start_method="spawn"):
    """Yields each seed, what became of it, and any complaint. A crash only ends a child process."""
    context = multiprocessing.get_context(start_method)
    while seeds:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(
            target=_work, args=(attempt, seeds, theirs, len(seeds) == 1), daemon=True
        )
        child.start()
        theirs.close()
        try:
            while seeds:
                yield seeds[0], *ours.recv()
                seeds = seeds[1:]
        except EOFError:
            child.join()
            status = child.exitcode
            yield seeds[0], "crashed", signal.Signals(-status).name if status < 0 else status
            seeds = seeds[1:]
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--families", nargs="+", help="skip the seeds of other operators")
    parser.add_argument("--isa", help="the instruction set of every call")
    parser.add_argument("--extension", help="a folder with another build of the extension")
    options = parser.parse_args()
    attempt = partial(
        random_call, extension=options.extension, isa=options.isa, families=options.families
    )
    if options.extension:
        _use_extension(options.extension)
    if options.isa:
        from tilewright import _core

        _core.use_isa(options.isa)  # a missing set should fail once, and not at every seed
    tally = Counter()
    seeds = range(options.first, options.first + options.calls)
    for seed, outcome, complaint in outcomes(seeds, attempt):
        tally[outcome] += 1
        if complaint is not None:
            print(f"seed {seed} {outcome}: {complaint}", flush=True)
    for outcome, count in tally.most_common():
        print(f"{count:7} {outcome}")
    ran_nothing = tally[SKIPPED] == len(seeds)
    return 1 if tally["failed"] or tally["crashed"] or ran_nothing else 0


if __name__ == "__main__":
    sys.exit(main())
