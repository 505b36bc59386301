"""Times peers in turn, so that whatever disturbs one disturbs them all."""

import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from rich.console import Console
from rich.progress import track

from benchmarks.peers import NUMPY, TORCH, Call, Peer

Item = TypeVar("Item")
_TURN_SECONDS = 0.015
_SLOW_TURNS = 20  # a peer whose call outlasts so many turns gets three rounds only
_FEWEST_ROUNDS = 5
_PAUSE_SECONDS = 0.003  # for the last peer's threads to fall asleep


@dataclass(frozen=True)
class Timing:
    """``spread`` is the interquartile range of the rounds' medians, over their median."""

    seconds: float
    spread: float
    rounds: list[float]

    def over(self, other: "Timing", surcharge: float = 0) -> float:
        """The median of the rounds' own ratios, which cancels the machine's slow drifts."""
        return statistics.median(
            (own + surcharge) / theirs for own, theirs in zip(self.rounds, other.rounds, strict=False)
        )


def shown(items: Iterable[Item], description: str) -> Iterable[Item]:
    # It draws between items only: a drawing thread would disturb the timing.
    return track(list(items), description, auto_refresh=False, console=Console(stderr=True))


def take_turn(call: Call, seconds: float = _TURN_SECONDS) -> float:
    """The median time of a call."""
    durations: list[float] = []
    for measured in (False, True):  # the first pass warms the caches and grows the runtime's arena
        durations.clear()
        deadline = time.perf_counter() + seconds / (1 if measured else 3)
        while len(durations) < 2 or time.perf_counter() < deadline:
            start = time.perf_counter()
            call()
            durations.append(time.perf_counter() - start)
            if durations[-1] > _SLOW_TURNS * seconds and measured:
                break
    return statistics.median(durations)


def interleave(
    peers: Mapping[str, Peer], threads: int, rounds: int, patient: bool = False, turn_seconds: float = _TURN_SECONDS
) -> dict[str, Timing]:
    turns: dict[str, list[float]] = {name: [] for name in peers}
    for round_number in range(rounds):
        # There and back, so that the first peer never inherits the memory that the last has churned.
        for name, open_peer in reversed(list(peers.items())) if round_number % 2 else peers.items():
            if patient or len(turns[name]) < 3 or turns[name][0] < _SLOW_TURNS * turn_seconds:
                turns[name].append(take_turn(open_peer(threads), turn_seconds))
    return timings_of(turns)


def alternate(calls: Mapping[str, Call], most_rounds: int, seconds: float) -> dict[str, Timing]:
    """For whole models, which are too slow to open in each round: one call a turn, for about that many seconds."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()  # the runtime plans its memory in the first run, and allocates it in the second
    deadline = time.perf_counter() + seconds
    for round_number in range(most_rounds):
        if round_number >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, call in reversed(list(calls.items())) if round_number % 2 else calls.items():
            time.sleep(_PAUSE_SECONDS)
            start = time.perf_counter()
            call()
            turns[name].append(time.perf_counter() - start)
    return timings_of(turns)


def timings_of(turns: Mapping[str, list[float]]) -> dict[str, Timing]:
    quartiles = {name: np.percentile(durations, [25, 50, 75]) for name, durations in turns.items()}
    return {
        name: Timing(float(median), float((high - low) / median), turns[name])
        for name, (low, median, high) in quartiles.items()
    }


def as_arrays(results: Any) -> list[Any]:
    return [np.asarray(result) for result in (results if isinstance(results, list | tuple) else [results])]


def agrees(results: Any, expected: list[Any]) -> bool:
    for found, wanted in zip(as_arrays(results), expected, strict=True):
        tolerance = 2e-2 if wanted.dtype == np.float16 else 1e-3  # peers sum long rows in float32
        if found.shape != wanted.shape or not np.allclose(found, wanted, tolerance, tolerance):
            return False
    return True


def check(name: str, results: Any, expected: list[Any]) -> None:
    if name in (NUMPY, TORCH) and not all(array.flags.c_contiguous for array in as_arrays(results)):
        raise AssertionError(f"{name} returned a view")
    if not agrees(results, expected):
        raise AssertionError(f"{name} gives another result")
