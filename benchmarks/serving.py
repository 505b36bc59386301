"""What a server sees of each whole model: its start, its memory, requests of random shapes, and its steady speed.

A model is compiled once, into an empty cache that all its other measures then share. Each row is printed as it comes.
"""

import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks import fusion, report, zoo
from benchmarks.measuring import alternate
from ort_lite.export import compile_model

Row = dict[str, str]
Run = Callable[[zoo.Feeds], Any]
_STOCK, _OURS, _FOLDER = "stock", "ours", "folder"
_STEADY_SECONDS, _MOST_STEADY_ROUNDS = 2, 500
_QUICK_START, _QUICK_STARTS = 1, 3  # a start of under a second is tried three times
_SECONDS_TO_COMPILE = dict.fromkeys(zoo.FAMILIES["convolutional"], 30) | {"kokoro": 60}  # beyond stock's; else 20


class _Start(NamedTuple):
    seconds: float  # from the start of the process to its first result
    megabytes: float


class _Request(NamedTuple):
    sizes: dict[str, int]
    stock: float
    ours: float
    difference: float

    @property
    def share_of_limit(self) -> float:
        return self.ours / (2 * self.stock + 0.005)


def _marked(text: str, is_met: bool) -> str:
    return text if is_met else f"{text}, missed"


def _start(peer: str, path: str, feeds: Path, threads: int) -> _Start:
    command = [sys.executable, "-m", "benchmarks.fresh_process", peer, path, str(feeds), str(threads)]
    started = time.monotonic()  # one clock for all processes
    first_result, megabytes = map(float, subprocess.check_output(command, cwd=Path(__file__).parents[1]).split())
    return _Start(first_result - started, megabytes)


def _starts(model: zoo.Model, scratch: Path, threads: int) -> Row:
    np.savez(scratch / "feeds.npz", **model.inputs())
    start = functools.partial(_start, path=model.path(), feeds=scratch / "feeds.npz", threads=threads)
    cold, pairs = start(_OURS), [(start(_STOCK), start(_OURS))]
    if pairs[0][0].seconds < _QUICK_START:
        pairs += [(start(_STOCK), start(_OURS)) for _ in range(_QUICK_STARTS - 1)]
    stock, warm = (statistics.median_low(starts) for starts in zip(*pairs, strict=True))
    allowed = _SECONDS_TO_COMPILE.get(model.name, 20)
    return {
        "Stock's start, s": f"{stock.seconds:.2f}",
        "Warm, s": _marked(f"{warm.seconds:.2f}", warm.seconds <= 1.2 * stock.seconds + 0.3),
        "Cold, s": _marked(f"{cold.seconds:.1f}", cold.seconds <= stock.seconds + allowed),
        "Stock's peak, MB": f"{stock.megabytes:.0f}",
        "Ours, MB": _marked(f"{warm.megabytes:.0f}", warm.megabytes <= 1.15 * stock.megabytes + 50),
    }


def _timed(run: Run, feeds: zoo.Feeds) -> tuple[float, Any]:
    start = time.perf_counter()
    outputs = run(feeds)
    return time.perf_counter() - start, outputs


def _requests(model: zoo.Model, stock: Run, ours: Run) -> Iterator[_Request]:
    """Each is run once on each, but for those that the stock runtime refuses."""
    for sizes in model.random_sizes():
        feeds = model.inputs(**sizes)
        try:
            stock_seconds, expected = _timed(stock, feeds)
        except Exception:  # the runtime's errors have no common class
            if min(sizes.values()) > 3:
                raise
            continue
        seconds, outputs = _timed(ours, feeds)
        yield _Request(sizes, stock_seconds, seconds, model.difference(outputs, expected))


def _random_shapes(model: zoo.Model, stock: Run, ours: Run, options: Namespace) -> Row:
    deadline, served = time.perf_counter() + options.seconds, []
    for request in itertools.islice(_requests(model, stock, ours), options.requests):
        served.append(request)
        if time.perf_counter() > deadline:
            break
    worst = max(served, key=lambda request: request.share_of_limit)
    sizes = ", ".join(f"{name} {size}" for name, size in worst.sizes.items())
    difference = np.max([request.difference for request in served])
    return {
        "Requests": str(len(served)),
        "In all, stock's time over ours": f"{sum(x.stock for x in served) / sum(x.ours for x in served):.2f}",
        "Ours over stock's, at worst": f"{max(request.ours / request.stock for request in served):.2f}",
        "Nearest to its limit, ms": _marked(
            f"{worst.ours * 1e3:.1f} for {worst.stock * 1e3:.1f} ({sizes})", worst.share_of_limit <= 1
        ),
        "Difference": _marked(f"{difference:.0e}", difference <= model.tolerance),
    }


def _steady(model: zoo.Model, runs: dict[str, Run]) -> Row:
    feeds = model.inputs()
    calls = {name: functools.partial(run, feeds) for name, run in runs.items()}
    if not model.difference(calls[_FOLDER](), calls[_OURS]()) <= model.tolerance:
        raise AssertionError("the compiled folder gives another result")
    timings = alternate(calls, _MOST_STEADY_ROUNDS, _STEADY_SECONDS)
    gain, folder = timings[_STOCK].over(timings[_OURS]), timings[_FOLDER].over(timings[_OURS])
    return {
        "Steady, ms": f"{timings[_OURS].seconds * 1e3:.2f}",
        "Stock's time over ours": _marked(f"{gain:.2f}", gain >= 0.98),
        "The folder's over ours": _marked(f"{folder:.2f}", folder <= 1.05),
    }


def _measure(model: zoo.Model, scratch: Path, options: Namespace) -> Row:
    threads, folder = max(options.threads), scratch / "compiled"
    starts = _starts(model, scratch, threads)
    stock, ours = fusion.stock(model.path())(threads), fusion.ours(model.path())(threads)
    requests = _random_shapes(model, stock, ours, options)
    compile_model(model.path(), folder)
    from_folder = fusion.stock(str(folder / "model.onnx"), str(folder / "libmodel.so"))(threads)
    return (
        {"Model": model.title} | starts | requests | _steady(model, {_STOCK: stock, _OURS: ours, _FOLDER: from_folder})
    )


def serving(options: Namespace) -> list[Row]:
    """A figure that misses its target says so. A model that fails is reported, and the others are still measured."""
    rows = []
    for model in zoo.chosen(options.only):
        with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, ORT_LITE_CACHE=f"{scratch}/cache"):
            try:
                row = _measure(model, Path(scratch), options)
            except Exception:
                traceback.print_exc()
                row = {"Model": f"{model.title}, failed"}
        rows.append(row)
        report.print_last(rows)
    return rows
