"""The table of targets, and the sweep over sizes."""

import dataclasses
import itertools
import tempfile
from argparse import Namespace
from collections.abc import Collection, Iterator
from typing import Any

from benchmarks import cases, peers
from benchmarks.measuring import agrees, as_arrays, check, interleave, shown
from benchmarks.peers import BUILT_IN, COPY, EXPORTED, EXTENSIONS, NUMPY, NUMPY_PATH, OURS, TORCH
from ort_lite.export import export_library

Row = dict[str, Any]
_NEAR = 1.15
_LARGE_OUTPUT = 1 << 16  # bytes
_EMPTY = "empty"
_HUGE, _ROUNDS_WHEN_HUGE = 2 * 10**7, 3


def _measure(case: cases.Case, thread_counts: list[int], rounds: int, others: Collection[str]) -> Iterator[Row]:
    """``others`` names the peers to time beside ours and the built-in."""
    inputs = case.make_inputs()
    model, feeds = peers.model_of(case, inputs)
    contenders = {OURS: peers.ours(model, feeds), BUILT_IN: peers.built_in(case, inputs)}
    expected = as_arrays(contenders[OURS](1)())
    built_in_is_right = agrees(
        contenders[BUILT_IN](1)(),
        [array.transpose(0, 3, 1, 2) for array in expected] if case.is_channels_last else expected,
    )
    if not built_in_is_right:  # the definition decides which is wrong
        check(OURS, expected, as_arrays(case.operator(*inputs, **case.attributes)))
    byte_count = sum(array.nbytes for array in expected)
    with tempfile.TemporaryDirectory() as folder:
        if COPY in others:
            contenders[COPY] = peers.plain_copy(byte_count)
        if EXPORTED in others:  # first, so that it runs close in time to ours
            export_library(model, f"{folder}/ops.so")
            contenders = {EXPORTED: peers.stock(model, feeds, f"{folder}/ops.so"), **contenders}
        if NUMPY in others:
            contenders |= {_EMPTY: peers.empty_run(), **peers.libraries(case, inputs)}
        if NUMPY_PATH in others:
            contenders[NUMPY_PATH] = peers.ours(model, feeds, "numpy")
        if EXTENSIONS in others:
            contenders[EXTENSIONS] = peers.under_extensions(case, inputs, expected)
        for name, threads in itertools.product(contenders.keys() - {BUILT_IN, COPY, _EMPTY}, thread_counts):
            check(name, contenders[name](threads)(), expected)
        del expected
        for threads in thread_counts:
            timings = interleave(contenders, threads, rounds)
            yield _row(case, threads, byte_count, timings) | {"built-in is right": built_in_is_right}


def _row(case: cases.Case, threads: int, byte_count: int, timings: dict[str, Any]) -> Row:
    empty = timings.pop(_EMPTY).seconds if _EMPTY in timings else 0
    ratios = {name: timing.over(timings[OURS], empty * (name in (NUMPY, TORCH))) for name, timing in timings.items()}
    target, is_near_copy = case.targets[min(threads, 2) - 1], ratios.get(COPY, 0) * _NEAR >= 1
    verdict = "met" if ratios[BUILT_IN] >= target else "as a copy" if is_near_copy else "MISSED"
    faster = [name for name in (NUMPY, TORCH) if byte_count >= _LARGE_OUTPUT and ratios.get(name, 1) * _NEAR < 1]
    return {
        "case": case.title,
        "threads": threads,
        "bytes": byte_count,
        "timings": {name: dataclasses.asdict(timing) for name, timing in timings.items()},
        "ratios": ratios,
        "target": target,
        "verdict": verdict + "".join(f", BEHIND {name}" for name in faster),
    }


def table(options: Namespace) -> list[Row]:
    few, every = [COPY], [COPY, EXPORTED, NUMPY, NUMPY_PATH, EXTENSIONS]
    chosen = [(case, few if options.quick else every) for case in cases.MAIN]
    chosen += [(case, few if options.quick else [COPY, NUMPY]) for case in cases.ODD]
    chosen += [(case, few) for case in cases.OTHER_TYPES]
    return [
        row
        for case, others in shown((pair for pair in chosen if options.only in pair[0].title), "Cases")
        for row in _measure(case, options.threads, options.rounds, others)
    ]


def sweep(options: Namespace) -> list[Row]:
    sizes = [size for size in (round(10 ** (half / 2)) for half in range(17)) if size <= options.largest]
    rounds = {size: options.rounds if size < _HUGE else _ROUNDS_WHEN_HUGE for size in sizes}
    points = [(name, size) for name in cases.SWEEPS if options.only in name for size in sizes]
    return [
        {"sweep": name, "size": size, **row}
        for name, size in shown(points, "Sizes")
        for row in _measure(cases.SWEEPS[name](size), options.threads, rounds[size], others=())
    ]
