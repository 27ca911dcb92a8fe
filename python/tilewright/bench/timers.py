"""Timing one contender: a list of calls, one for each set of inputs, that take turns."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

Call = Callable[[], Any]


def over(function: Callable[..., Any], sets: Iterable[Sequence[Any]]) -> list[Call]:
    return [partial(function, *arguments) for arguments in sets]


@contextmanager
def capturing(torch: Any, stream: Any = None) -> Iterator[Any]:
    """Captures the block's work into the CUDA graph that it yields."""
    gc.collect()  # An old graph that was destroyed during the capture would spoil it.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        yield graph


class Timer(Protocol):
    def take_turn(self) -> None: ...

    @property
    def seconds(self) -> float:
        """For one call, in the median turn."""

    def result(self) -> Any:
        """That of the first call."""


class WallTimer:
    TURN_SECONDS = 0.015

    def __init__(self, calls: list[Call]) -> None:
        self._first = calls[0]
        self._calls = itertools.cycle(calls)
        self._times: list[float] = []
        self._turn(1)  # compiles, or faults pages in
        self._count = max(1, round(self.TURN_SECONDS / self._turn(1)))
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

    def result(self) -> Any:
        return self._first()


class GraphTimer:
    """Replays the calls as a CUDA graph, which leaves out the host's time to launch them."""

    TURN_SECONDS = 0.004

    def __init__(self, calls: list[Call], torch: Any, capture_stream: Any) -> None:
        self._cuda = torch.cuda
        torch.cuda.synchronize()  # the inputs were made on another stream
        with torch.cuda.stream(capture_stream):
            # The last call warms up, so that the first one's result can only come from a replay.
            calls[-1]()
            one_pass = len(calls) * self._elapsed(*self._enqueue(calls[-1]))
            captured = calls * max(1, round(self.TURN_SECONDS / one_pass))
            with capturing(torch, capture_stream) as self._graph:
                self._result = captured[0]()
                for call in captured[1:]:
                    call()
        self._count = len(captured)
        self._turns: list[tuple[Any, Any]] = []
        self._graph.replay()  # the first replay also uploads the graph

    def _enqueue(self, call: Call) -> tuple[Any, Any]:
        start, end = (self._cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        return start, end

    @staticmethod
    def _elapsed(start: Any, end: Any) -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def take_turn(self) -> None:
        # Nothing waits here, so the GPU never idles between a turn's first event and its graph.
        self._turns.append(self._enqueue(self._graph.replay))

    @property
    def seconds(self) -> float:
        return statistics.median(self._elapsed(*events) for events in self._turns) / self._count

    def result(self) -> Any:
        return self._result
