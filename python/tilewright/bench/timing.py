"""Timing one workload against its peers and its ceiling."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from tilewright import _core
from tilewright._compare import Reference, Tolerance, compare
from tilewright.bench.environment import Environment, to_numpy

Call = Callable[[], Any]

ROUNDS = 25
TURN_SECONDS = 0.015


def over(function: Callable[..., Any], sets: Iterable[Sequence[Any]]) -> list[Call]:
    return [partial(function, *arguments) for arguments in sets]


def matches(result: Any, pairs: bytes, tolerance: Tolerance) -> bool:
    got = to_numpy(result)
    want = Reference.from_pairs(pairs, got.shape)
    return compare(got, want.value, tolerance, lambda: want.magnitude).wrong == 0


@dataclass
class Contest:
    """Each contender is a list of calls, one for each set of inputs, that take turns."""

    ours: list[Call]
    is_correct: Callable[[], bool]
    """Checks what the first of our calls left behind."""
    allocating: list[Call] = field(default_factory=list)
    peers: dict[str, list[Call]] = field(default_factory=dict)
    peer_work: dict[str, float] = field(default_factory=dict)
    """For a peer that does another job: how many times our work that is."""
    ceiling: tuple[Literal["read", "copy"], int] | None = None
    """The fewest bytes, read and written together."""

    @staticmethod
    def of(
        function: Callable[..., Any],
        sets: Sequence[Sequence[Any]],
        outs: Sequence[Any],
        is_correct: Callable[[], bool],
        ceiling: tuple[Literal["read", "copy"], int],
    ) -> "Contest":
        ours: list[Call] = [
            partial(function, *arguments, out=out)
            for arguments, out in zip(sets, outs, strict=True)
        ]
        return Contest(ours, is_correct, over(function, sets), ceiling=ceiling)


@dataclass(frozen=True)
class Workload:
    name: str
    prepare: Callable[[Environment], Contest]


@dataclass
class Measurement:
    workload: str
    correct: bool
    seconds: float
    allocating_seconds: float | None
    ceiling_seconds: float | None
    share_of_ceiling: float | None
    peer_seconds: dict[str, float]
    speedups: dict[str, float]
    failed_peers: dict[str, str]


def _ceilings(env: Environment, kind: str, nbytes: int) -> list[list[Call]]:
    source, target = env.memory
    length = nbytes // (4 if kind == "read" else 8) // 16 * 16
    available = len(source if kind == "read" else target)
    parts = [slice(at, at + length) for at in range(0, available - length + 1, length)]
    if kind == "read":
        reads = [_core.plain_read, *([env.torch.sum] if env.torch else [])]
        return [over(read, [(source[part],) for part in parts]) for read in reads]
    copies = [_core.plain_copy, *([lambda a, b: b.copy_(a)] if env.torch else [])]
    return [over(copy, [(source[part], target[part]) for part in parts]) for copy in copies]


class _Timer:
    def __init__(self, calls: list[Call]) -> None:
        self._calls = itertools.cycle(calls)
        self._times: list[float] = []
        self._turn(1)  # compiles, or faults pages in
        self._count = max(1, round(TURN_SECONDS / self._turn(1)))
        self._turn(min(len(calls), 4 * self._count))

    def _turn(self, count: int) -> float:
        start = time.perf_counter()
        for call in itertools.islice(self._calls, count):
            call()
        return (time.perf_counter() - start) / count

    def take_turn(self) -> None:
        self._times.append(self._turn(self._count))

    @property
    def seconds(self) -> float:
        return statistics.median(self._times)


def measure(workload: Workload, env: Environment) -> Measurement:
    contest = workload.prepare(env)
    ours = _Timer(contest.ours)
    allocating = _Timer(contest.allocating) if contest.allocating else None
    ceilings = (
        [_Timer(calls) for calls in _ceilings(env, *contest.ceiling)] if contest.ceiling else []
    )
    peers, failed = {}, {}
    for name, calls in contest.peers.items():
        try:
            peers[name] = _Timer(calls)
        except Exception as error:  # a peer that cannot run this workload is a result too
            failed[name] = f"{type(error).__name__}: {error}".splitlines()[0][:80]

    # In turns, so that a machine whose speed drifts slows every contender alike.
    for _ in range(ROUNDS):
        for timer in filter(None, [ours, *ceilings, allocating, *peers.values()]):
            timer.take_turn()

    ceiling = min((timer.seconds for timer in ceilings), default=None)
    peer_seconds = {name: t.seconds / contest.peer_work.get(name, 1) for name, t in peers.items()}
    return Measurement(
        workload=workload.name,
        correct=contest.is_correct(),
        seconds=ours.seconds,
        allocating_seconds=allocating.seconds if allocating else None,
        ceiling_seconds=ceiling,
        share_of_ceiling=ceiling / ours.seconds if ceiling else None,
        peer_seconds=peer_seconds,
        speedups={name: seconds / ours.seconds for name, seconds in peer_seconds.items()},
        failed_peers=failed,
    )
