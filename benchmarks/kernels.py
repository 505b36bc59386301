"""The table of targets, and the sweep over sizes."""

import dataclasses
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from benchmarks import cases, peers
from benchmarks.measuring import agrees, as_arrays, check, interleave, shown
from benchmarks.peers import BUILT_IN, COPY, EXPORTED, EXTENSIONS, NUMPY, NUMPY_PATH, OURS, TORCH
from ort_lite.export import export_library

Row = dict[str, Any]
_NEAR_COPY = 1.15


def _measure(case: cases.Case, options: Namespace, every_peer: bool) -> Iterator[Row]:
    inputs = case.make_inputs()
    model, feeds = peers.model_of(case, inputs)
    contenders = {OURS: peers.ours(model, feeds), BUILT_IN: peers.built_in(case, inputs)}
    expected = as_arrays(contenders[OURS](1)())
    is_exact = agrees(contenders[BUILT_IN](1)(), expected)
    if not is_exact:  # the definition decides which is wrong
        check(OURS, expected, as_arrays(case.operator(*inputs, **case.attributes)))
    with tempfile.TemporaryDirectory() as folder:
        if every_peer:
            export_library(model, f"{folder}/ops.so")
            contenders[EXPORTED] = peers.stock(model, feeds, f"{folder}/ops.so")
            contenders |= peers.libraries(case, inputs)
            contenders |= {
                NUMPY_PATH: peers.ours(model, feeds, "numpy"),
                EXTENSIONS: peers.under_extensions(case, inputs, expected),
            }
        for name in contenders.keys() - {OURS, BUILT_IN}:
            check(name, contenders[name](1)(), expected)
        byte_count = sum(array.nbytes for array in expected)
        del expected
        contenders |= {COPY: peers.plain_copy(byte_count), "empty": peers.empty_run()}
        # Close peers run close in time.
        order = [name for name in (EXPORTED, OURS, BUILT_IN, COPY) if name in contenders]
        contenders = {name: contenders[name] for name in (*order, *contenders)}
        for threads in options.threads:
            timings = interleave(contenders, threads, options.rounds)
            yield _row(case, threads, byte_count, timings) | {"built-in is right": is_exact}


def _row(case: cases.Case, threads: int, byte_count: int, timings: dict[str, Any]) -> Row:
    empty = timings.pop("empty").seconds
    ratios = {name: timing.over(timings[OURS], empty * (name in (NUMPY, TORCH))) for name, timing in timings.items()}
    target = case.targets[min(threads, 2) - 1]
    verdict = "met" if ratios[BUILT_IN] >= target else "as a copy" if ratios[COPY] * _NEAR_COPY >= 1 else "MISSED"
    return {
        "case": case.title,
        "threads": threads,
        "bytes": byte_count,
        "timings": {name: dataclasses.asdict(timing) for name, timing in timings.items()},
        "ratios": ratios,
        "target": target,
        "verdict": verdict,
    }


def table(options: Namespace) -> list[Row]:
    chosen = [(case, not options.quick) for case in cases.MAIN] + [
        (case, False) for case in cases.ODD + cases.OTHER_TYPES
    ]
    chosen = [pair for pair in chosen if options.only in pair[0].title]
    return [row for case, every_peer in shown(chosen, "Cases") for row in _measure(case, options, every_peer)]


def sweep(options: Namespace) -> list[Row]:
    sizes = [size for size in (round(10 ** (half / 2)) for half in range(17)) if size <= options.largest]
    points = [(name, size) for name in cases.SWEEPS if options.only in name for size in sizes]
    return [
        {"sweep": name, "size": size, **row}
        for name, size in shown(points, "Sizes")
        for row in _measure(cases.SWEEPS[name](size), options, every_peer=False)
    ]
