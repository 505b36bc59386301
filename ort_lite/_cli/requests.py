"""Requests of many shapes, from the ranges of ``--dim``, as a server gets them."""

import itertools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnxruntime

from ort_lite._base.runtime_errors import plain_message
from ort_lite._cli.display import duration_text, print_table
from ort_lite._cli.inputs import Feeds
from ort_lite._cli.sizes import sizes_text

_LEAST_REQUESTS, _MOST_REQUESTS = 20, 200


class Request(NamedTuple):
    sizes: dict[str, int]
    durations: list[float]  # of each session


def serve(
    sessions: Mapping[str, onnxruntime.InferenceSession], feeds: Feeds, seconds: float
) -> Iterator[tuple[Request, list[Any]]]:
    """Each session answers each request once, with no warming up. Also gives their results."""
    deadline = time.perf_counter() + seconds * len(sessions)
    for count, sizes in enumerate(itertools.islice(feeds.sizes.drawn(), _MOST_REQUESTS)):
        if count >= _LEAST_REQUESTS and time.perf_counter() > deadline:
            return
        arrays, durations, results = feeds.with_sizes(sizes), [], []
        for label, session in sessions.items():
            start = time.perf_counter()
            try:
                results.append(session.run(None, arrays))
            except Exception as error:
                raise RuntimeError(f"with {sizes_text(sizes)} ({label}): {plain_message(error)}") from error
            durations.append(time.perf_counter() - start)
        yield Request(sizes, durations), results


def print_requests(labels: Sequence[str], requests: Sequence[Request]) -> None:
    """A speed is the first one's time over each one's."""
    rows: list[tuple[str, ...]] = []
    first = [request.durations[0] for request in requests]
    for label, own in zip(labels, zip(*(request.durations for request in requests), strict=True), strict=True):
        speeds = [theirs / duration for theirs, duration in zip(first, own, strict=True)]
        worst, lowest = requests[own.index(max(own))], requests[speeds.index(min(speeds))]
        times = duration_text(statistics.median(own)), f"{duration_text(max(own))} at {sizes_text(worst.sizes)}"
        lowest_speed = f"{min(speeds):.2f} at {sizes_text(lowest.sizes)}" if rows else ""
        rows.append((label, *times, f"{sum(first) / sum(own):.2f}", lowest_speed))
    headings = ["model", "median", "worst", "speed", "lowest speed"]
    print_table(f"{len(requests)} requests of many shapes", headings, rows)
