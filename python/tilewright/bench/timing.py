"""Timing one workload against its peers and its ceiling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tilewright._adapter import to_numpy
from tilewright._compare import Reference, Tolerance, compare
from tilewright.bench.environment import Ceiling, Environment
from tilewright.bench.timers import Call, over

ROUNDS = 25


def matches(result: Any, pairs: bytes, tolerance: Tolerance) -> bool:
    got = to_numpy(result)
    want = Reference.from_pairs(pairs, got.shape)
    return compare(got, want.value, tolerance, lambda: want.magnitude).wrong == 0


@dataclass
class Contest:
    """Each contender is a list of calls, one for each set of inputs, that take turns."""

    ours: list[Call]
    is_correct: Callable[[Any], bool]
    """Judges the result of the first of our calls."""
    allocating: list[Call] = field(default_factory=list)
    peers: dict[str, list[Call]] = field(default_factory=dict)
    peer_work: dict[str, float] = field(default_factory=dict)
    """For a peer that does another job: how many times our work that is."""
    ceiling: Ceiling | None = None
    rounds: int | None = None
    """Fewer than usual, for calls that take seconds."""

    @staticmethod
    def of(
        function: Callable[..., Any],
        sets: Sequence[Sequence[Any]],
        outs: Sequence[Any],
        is_correct: Callable[[Any], bool],
        ceiling: Ceiling,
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


def measure(workload: Workload, env: Environment) -> Measurement:
    contest = workload.prepare(env)
    ours = env.timer(contest.ours)
    times_allocation = env.times_allocation and contest.allocating
    allocating = env.timer(contest.allocating) if times_allocation else None
    ceilings = (
        [env.timer(calls) for calls in env.ceilings(contest.ceiling)] if contest.ceiling else []
    )
    peers, failed = {}, {}
    for name, calls in contest.peers.items():
        try:
            peers[name] = env.timer(calls)
        except Exception as error:  # a peer that cannot run this workload is a result too
            failed[name] = f"{type(error).__name__}: {error}".splitlines()[0][:80]

    # In turns, so that a machine whose speed drifts slows every contender alike.
    for _ in range(contest.rounds or ROUNDS):
        for timer in filter(None, [ours, *ceilings, allocating, *peers.values()]):
            timer.take_turn()

    ceiling = min((timer.seconds for timer in ceilings), default=None)
    peer_seconds = {name: t.seconds / contest.peer_work.get(name, 1) for name, t in peers.items()}
    return Measurement(
        workload=workload.name,
        correct=contest.is_correct(ours.result()),
        seconds=ours.seconds,
        allocating_seconds=allocating.seconds if allocating else None,
        ceiling_seconds=ceiling,
        share_of_ceiling=ceiling / ours.seconds if ceiling else None,
        peer_seconds=peer_seconds,
        speedups={name: seconds / ours.seconds for name, seconds in peer_seconds.items()},
        failed_peers=failed,
    )
