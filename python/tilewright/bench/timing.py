"""Timing one workload against its peers and its ceiling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tilewright.bench.environment import Ceiling, Environment
from tilewright.bench.timers import Call, over

ROUNDS = 25


@dataclass(frozen=True)
class Peer:
    """One that needs more said than its calls."""

    prepare: Callable[[], list[Call]]
    share_of_job: float = 1
    """How many times our work it does. Its time is scaled by that."""
    less_precise: str | None = None
    """What it keeps fewer bits of than we do."""
    is_yardstick: bool = False
    """It gives a rate to compare with, but could not do the job."""


@dataclass
class Contest:
    """Each contender is a list of calls, one for each set of inputs, that take turns."""

    ours: list[Call]
    is_correct: Callable[[Any], bool]
    """Judges the result of the first of our calls."""
    allocating: list[Call] = field(default_factory=list)
    peers: dict[str, list[Call] | Peer] = field(default_factory=dict)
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
    less_precise_peers: dict[str, str]
    failed_peers: dict[str, str]
    best_peer: str | None
    """The fastest that does the job, even if it is less precise."""


def measure(workload: Workload, env: Environment) -> Measurement:
    contest = workload.prepare(env)
    ours = env.timer(contest.ours)
    times_allocation = env.times_allocation and contest.allocating
    allocating = env.timer(contest.allocating) if times_allocation else None
    ceilings = (
        [env.timer(calls) for calls in env.ceilings(contest.ceiling)] if contest.ceiling else []
    )
    described = {
        name: peer if isinstance(peer, Peer) else Peer(peer.copy)
        for name, peer in contest.peers.items()
    }
    peers, failed = {}, {}
    for name, peer in described.items():
        try:
            peers[name] = env.timer(peer.prepare())
        except Exception as error:  # a peer that cannot run this workload is a result too
            failed[name] = f"{type(error).__name__}: {error}".splitlines()[0][:80]

    # In turns, so that a machine whose speed drifts slows every contender alike.
    for _ in range(contest.rounds or ROUNDS):
        for timer in filter(None, [ours, *ceilings, allocating, *peers.values()]):
            timer.take_turn()

    ceiling = min((timer.seconds for timer in ceilings), default=None)
    peer_seconds = {name: t.seconds / described[name].share_of_job for name, t in peers.items()}
    less_precise = {name: why for name in peers if (why := described[name].less_precise)}
    rivals = [name for name in peers if not described[name].is_yardstick]
    like_theirs = allocating or ours  # the peers allocate their results
    return Measurement(
        workload=workload.name,
        correct=contest.is_correct(ours.result()),
        seconds=ours.seconds,
        allocating_seconds=allocating.seconds if allocating else None,
        ceiling_seconds=ceiling,
        share_of_ceiling=ceiling / ours.seconds if ceiling else None,
        peer_seconds=peer_seconds,
        speedups={name: seconds / like_theirs.seconds for name, seconds in peer_seconds.items()},
        less_precise_peers=less_precise,
        failed_peers=failed,
        best_peer=min(rivals, key=peer_seconds.__getitem__, default=None),
    )
