"""Names the mistake in a non-finite check.

One flag says little. So each mistake predicts the flag of every sample, and only one that gets all
of them right is named.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright._adapter import NUMPY_DTYPES
from tilewright._testbench.guesses import Cause
from tilewright._testbench.hardware import BLOCK_BYTES, VECTOR_BYTES, Hardware
from tilewright._testbench.raw_files import OTHER_HALF, doubles, rounded
from tilewright._testbench.tolerance import limits
from tilewright._types import Array

Tensors = Sequence[Array]


@dataclass(frozen=True)
class _Mistake(Cause):
    flags: Callable[[Tensors], object]
    """Whether a kernel with this mistake would set the flag."""


def _testing(test: Callable[[Array], Array]) -> Callable[[Tensors], bool]:
    return lambda tensors: any(test(tensor).any() for tensor in tensors)


def _non_finite(values: Array) -> Array:
    found: Array = ~np.isfinite(doubles(values))
    return found


def _unsigned_bits(values: Array) -> Array:
    bits: Array = values.view(f"u{values.itemsize}") << 1
    return bits


_is_set = _testing(_non_finite)


def _of_values(dtype: str) -> Iterator[_Mistake]:
    tests: list[tuple[str, str, Callable[[Array], Array]]] = [
        ("NaN missed", "only Inf is found: every comparison with NaN is false", np.isinf),
        ("Inf missed", "only NaN is found, and not Inf", np.isnan),
        ("-Inf missed", "NaN and +Inf are found, but not -Inf", lambda x: ~(x < np.inf)),
        ("+Inf missed", "NaN and -Inf are found, but not +Inf", lambda x: ~(x > -np.inf)),
        ("NaN and -Inf missed", "only +Inf is found", lambda x: x == np.inf),
        (
            "sign not masked",
            "values whose sign bit is set are missed",
            lambda x: _non_finite(x) & ~np.signbit(x),
        ),
        (
            "negative NaN missed",
            "a NaN whose sign bit is set is missed",
            lambda x: _non_finite(x) & ~(np.isnan(x) & np.signbit(x)),
        ),
        ("zeros flagged", "a zero sets the flag", lambda x: _non_finite(x) | (x == 0)),
    ]
    for name, text, test in tests:
        yield _Mistake(name, text, _testing(lambda x, test=test: test(doubles(x))))  # type: ignore[misc]
    tiny = float(limits(dtype).smallest_normal)
    yield _Mistake(
        "zeros flagged",
        "zeros and subnormals set the flag, as in a test for normal numbers",
        _testing(lambda x: _non_finite(x) | (np.abs(doubles(x)) < tiny)),
    )
    known = _unsigned_bits(rounded(np.array([np.nan, np.inf]), dtype))
    yield _Mistake(
        "one NaN only",
        "the bits are compared with one NaN's, but any mantissa other than 0 makes a NaN",
        _testing(lambda x: np.isin(_unsigned_bits(x), known)),
    )
    yield _Mistake(
        "finite values overflow",
        "the values are added up, and a sum of finite values can overflow",
        _testing(lambda x: _non_finite(rounded(doubles(x).sum(keepdims=True), dtype))),
    )
    if other := OTHER_HALF.get(dtype):
        yield _Mistake(
            "wrong 16-bit type",
            f"the values are read as {other}, but they are {dtype}",
            _testing(lambda x: _non_finite(x.view(NUMPY_DTYPES[other]))),
        )
    yield _Mistake(
        "largest values flagged",
        "the largest finite values set the flag, as when a bound is too low or a cast overflows",
        _testing(lambda x: ~(np.abs(doubles(x)) < 65504)),
    )


def _whole(size: int) -> Callable[[Tensors], bool]:
    return _testing(lambda x: _non_finite(x[: x.nbytes // size * size // x.itemsize]))


def _shared_among(cores: int) -> Callable[[Tensors], bool]:
    return _testing(lambda x: _non_finite(x[: len(x) // cores * cores]))


def _of_places(hardware: Hardware) -> Iterator[_Mistake]:
    tail = "tail left out"
    yield _Mistake(
        tail, "a tensor's last element is not read", _testing(lambda x: _non_finite(x[:-1]))
    )
    for size, unit in [(BLOCK_BYTES, "block"), (VECTOR_BYTES, "vector")]:
        text = f"what is left of a tensor after its last whole {size}-byte {unit} is not read"
        yield _Mistake(tail, text, _whole(size))
    for cores in hardware.core_counts:
        text = f"what is left when a tensor is divided among {cores} cores is not read"
        yield _Mistake(tail, text, _shared_among(cores))
    yield _Mistake(
        "first step only",
        "only as much of a tensor is read as fits the buffer",
        _testing(lambda x: _non_finite(x[: hardware.fast_memory // x.itemsize])),
    )
    yield _Mistake(
        "flag overwritten",
        "only a tensor's last step counts: each step overwrites the flag of those before it",
        _testing(lambda x: _non_finite(x[-hardware.fast_memory // x.itemsize // 2 :])),
    )
    yield _Mistake(
        "last tensor left out",
        "the last of several tensors is not read",
        lambda tensors: _is_set(tensors[:-1] or tensors),
    )
    yield _Mistake("first tensor only", "only the first tensor is read", lambda ts: _is_set(ts[:1]))
    yield _Mistake(
        "flag overwritten",
        "only the last tensor counts: each overwrites the flag of those before it",
        lambda tensors: _is_set(tensors[-1:]),
    )


def name_flag_cause(
    observed: Sequence[tuple[Tensors, float]], dtype: str, hardware: Hardware
) -> Cause | None:
    """`observed` has each sample's tensors, and the flag that the kernel gave."""
    flags = [flag for _, flag in observed]
    if set(flags) - {0, 1}:
        if set(flags) <= {0, float(np.int32(1).view(np.float32))}:
            return Cause("flag is an integer", "the flag is written as int32, but must be float32")
        if all(flag >= 0 and flag.is_integer() for flag in flags):
            return Cause("flags added up", "findings are added up, but the flag must stay at 1.0")
        return Cause("flag is not 0 or 1", "the flag must be exactly 0.0 or 1.0")
    if len(observed) < 2:
        return None
    mistakes = [
        _Mistake("flag never set", "the flag is 0 whatever the input", lambda tensors: False),
        _Mistake("flag always set", "the flag is 1 whatever the input", lambda tensors: True),
        *_of_values(dtype),
        *_of_places(hardware),
    ]
    with np.errstate(all="ignore"):
        for mistake in mistakes:
            if all(bool(mistake.flags(tensors)) == flag for tensors, flag in observed):
                return Cause(mistake.name, mistake.text)
    return None
