"""A short run of the random calls, and proof that their guards and checks can fail."""

import resource
from collections import Counter

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tilewright as tw
from random_calls.draw import F64, is_float
from random_calls.guarded import Buffer
from random_calls.trial import OPERATORS, Trial
from stress import outcomes
from tilewright import _core

NAMES = [operator.__name__ for operator in OPERATORS]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:This process .* fork")


def test_random_calls():
    tally = Counter()
    for seed, outcome, complaint in outcomes(range(2000)):
        assert complaint is None, f"python tests/python/stress.py --first {seed} --calls 1"
        tally[outcome] += 1
    assert len(tally) == 5, f"some kind of call was never made: {tally}"


def trespass(seed):
    """Odd seeds make a kernel go one step too far."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    place, is_too_far = divmod(seed, 2)

    def lying(size, dtype, at_end=True, step=1):
        real = Buffer((size - is_too_far * step,), dtype, [1], at_end).array
        return as_strided(real if at_end else real[::-1], (size,))

    def short_scratch(op, _, shape, dtype):
        return lying(*shape, dtype, step=64) if op == "scratch" else np.empty(shape, dtype)

    ones = np.ones(64, "f")
    match place:
        case 0 | 1:
            tw.softmax_grad_front(lying(64, "f", at_end=place == 0), ones)
        case 2:
            tw.softmax_grad(ones, ones, out=lying(64, "f"))
        case 3:
            _core.allocate_with(short_scratch)
            tw.mx_quantize(ones[::-1], "e4m3")  # which copies it
    return "fine"


def test_a_guard_page_ends_the_call_and_the_crash_names_its_seed():
    wanted = [(s, "crashed", "SIGSEGV") if s % 2 else (s, "fine", None) for s in range(8)]
    assert list(outcomes(range(8), trespass, "fork")) == wanted


def trials(name, wanted):
    seeds = range(NAMES.index(name), 200 * len(NAMES), len(NAMES))
    return (trial for trial in map(Trial, seeds) if wanted(trial))


def is_ordinary(trial):
    arrays = [value for value in trial.case.arguments.values() if isinstance(value, np.ndarray)]
    is_full = all(array.size > 0 and 0 not in array.strides for array in arrays)
    return trial.kind == "valid" and is_full and not trial.draw.has_special_values


@pytest.mark.parametrize("name", dict.fromkeys(NAMES))
def test_one_wrong_element_is_noticed(name):
    trial = next(trials(name, lambda t: is_ordinary(t) and (t.leaves or not t.case.gradients)))
    outcome = trial.call()
    trial.judge(outcome)
    for array in (*outcome.results, *outcome.gradients):
        right = array.copy()
        if is_float(array.dtype):
            sizes = np.nan_to_num(abs(array.astype(F64)), posinf=0)
            at = sizes.argmax()
            array.flat[at] = float(array.flat[at]) + 0.1 * max(sizes.flat[at], 0.01)
        else:
            array.flat[-1] ^= 1
        with pytest.raises(AssertionError, match=r" is .*, not "):
            trial.judge(outcome)
        array[...] = right


def test_a_write_to_an_input_is_noticed():
    def faulty(y, **others):
        y.flat[0] = 77
        return tw.softmax_grad(y=y, **others)

    trial = next(trials("softmax_grad", lambda t: is_ordinary(t) and not t.for_torch))
    trial.case.function = faulty
    with pytest.raises(AssertionError, match="a stray write in or near y"):
        trial.run()


@pytest.mark.parametrize("position", [1, 5])
def test_a_write_between_or_after_the_elements_is_noticed(position):
    buffer = Buffer((3,), np.float32, [2], at_end=False)
    buffer.array[:] = 1
    assert buffer.is_unchanged_around()
    as_strided(buffer.array, (6,), (4,))[position] = 1
    assert not buffer.is_unchanged_around()


def test_a_bad_argument_that_is_accepted_or_follows_a_write_is_noticed():
    def late(out, **_):
        out.flat[0] = 77
        raise ValueError("softmax_grad: too late")

    def has_own_out(trial):
        out = trial.case.arguments["out"]
        return out is not None and out is not trial.case.arguments["dy"] and not trial.for_torch

    for function, complaint in [(dict, "it was not refused"), (late, "in or near out")]:
        trial = next(trials("softmax_grad", lambda t: is_ordinary(t) and has_own_out(t)))
        trial.case.function = function
        trial.kind, trial.draw.chance = "bad", lambda probability: probability > 0.3  # a bad `dim`
        with pytest.raises(AssertionError, match=complaint):
            trial.run()
