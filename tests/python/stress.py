"""Makes seeded random calls, and prints each seed that fails or crashes. See docs/testing.md."""

import argparse
import faulthandler
import multiprocessing
import signal
import sys
import traceback
from collections import Counter

HANG_SECONDS = 600


def random_call(seed):
    import numpy as np

    from random_calls.trial import Trial

    with np.errstate(all="ignore"):
        trial = Trial(seed)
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
    options = parser.parse_args()
    tally = Counter()
    for seed, outcome, complaint in outcomes(range(options.first, options.first + options.calls)):
        tally[outcome] += 1
        if complaint is not None:
            print(f"seed {seed} {outcome}: {complaint}", flush=True)
    for outcome, count in tally.most_common():
        print(f"{count:7} {outcome}")
    return 1 if tally["failed"] or tally["crashed"] else 0


if __name__ == "__main__":
    sys.exit(main())
