"""The table of targets, and the sweep over sizes."""

import contextlib
import dataclasses
import itertools
import tempfile
from argparse import Namespace
from collections.abc import Collection, Iterator
from typing import Any

from benchmarks import cases, peers
from benchmarks.measuring import Timing, agrees, as_arrays, check, interleave, shown
from benchmarks.peers import BUILT_IN, COPY, EXPORTED, EXTENSIONS, NUMPY, NUMPY_PATH, OPENVINO, OURS, TORCH, XLA
from ort_lite.export import export_library

Row = dict[str, Any]
_NEAR = 1.15
_LARGE_OUTPUT = 1 << 16  # bytes
_EMPTY = "empty"
_TURN_SECONDS = 0.004
_HUGE, _ROUNDS_WHEN_HUGE = 2 * 10**7, 3


def _measure(case: cases.Case, thread_counts: list[int], rounds: int, others: Collection[str]) -> Iterator[Row]:
    """``others`` names the peers to time beside ours and the built-in. NUMPY brings PyTorch."""
    inputs = case.make_inputs()
    model, feeds = peers.model_of(case, inputs)
    standard = peers.standard_model_of(case, inputs)
    contenders = {OURS: peers.ours(model, feeds), BUILT_IN: peers.stock(*standard)}
    expected = as_arrays(contenders[OURS](1)())
    in_standard = [array.transpose(0, 3, 1, 2) for array in expected] if case.is_channels_last else expected
    byte_count = sum(array.nbytes for array in expected)
    with tempfile.TemporaryDirectory() as folder:
        if COPY in others:
            contenders[COPY] = peers.plain_copy(byte_count)
        if EXPORTED in others:  # first, so that it runs close in time to ours
            export_library(model, f"{folder}/ops.so")
            contenders = {EXPORTED: peers.stock(model, feeds, f"{folder}/ops.so"), **contenders}
        if NUMPY in others:
            contenders |= {_EMPTY: peers.empty_run(), **peers.libraries(case, inputs)}
        if XLA in others and case.with_numpy and 1 in thread_counts:
            contenders |= peers.xla(case.with_numpy, inputs)
        if OPENVINO in others:
            contenders |= peers.under_openvino(*standard)
        if NUMPY_PATH in others:
            contenders[NUMPY_PATH] = peers.ours(model, feeds, "numpy")
        if EXTENSIONS in others:
            contenders[EXTENSIONS] = peers.under_extensions(case, inputs, expected)
        runtimes = contenders.keys() & {BUILT_IN, OPENVINO}
        wrong = sorted(name for name in runtimes if not agrees(contenders[name](1)(), in_standard))
        if wrong:  # the definition decides which is wrong
            check(OURS, expected, as_arrays(case.operator(*inputs, **case.attributes)))
        for name, threads in itertools.product(contenders.keys() - runtimes - {COPY, _EMPTY}, thread_counts):
            check(name, contenders[name](threads)(), expected)
        del expected, in_standard
        for threads in thread_counts:
            racing = {name: peer for name, peer in contenders.items() if name != XLA or threads == 1}
            with peers.on_one_core() if XLA in racing else contextlib.nullcontext():
                timings = interleave(racing, threads, rounds, turn_seconds=_TURN_SECONDS)
            yield _row(case, threads, byte_count, timings) | {"wrong": wrong}


def _row(case: cases.Case, threads: int, byte_count: int, timings: dict[str, Timing]) -> Row:
    empty = timings.pop(_EMPTY).seconds if _EMPTY in timings else 0
    ratios = {name: timing.over(timings[OURS]) for name, timing in timings.items()}
    charged = {name: timings[name].over(timings[OURS], empty) for name in (NUMPY, TORCH) if name in timings}
    targets = {BUILT_IN: case.targets[min(threads, 2) - 1]}
    if TORCH in ratios and case.charges_torch:
        ratios[TORCH] = charged[TORCH]
    if TORCH in ratios and case.torch_target and threads == 1:
        targets[TORCH] = case.torch_target
    is_met, is_near_copy = all(ratios[name] >= targets[name] for name in targets), ratios.get(COPY, 0) * _NEAR >= 1
    faster = [name for name, ratio in charged.items() if byte_count >= _LARGE_OUTPUT and ratio * _NEAR < 1]
    faster += [name for name in (XLA, OPENVINO) if ratios.get(name, 1) < 1]
    verdict = "met" if is_met else "as a copy" if is_near_copy else "MISSED"
    return {
        "case": case.title,
        "threads": threads,
        "bytes": byte_count,
        "timings": {name: dataclasses.asdict(timing) for name, timing in timings.items()},
        "ratios": ratios,
        "charged": [TORCH] if case.charges_torch else [],
        "targets": targets,
        "verdict": verdict + "".join(f", BEHIND {name}" for name in faster),
    }


def _measure_all(chosen: list[cases.Case], others: Collection[str], options: Namespace) -> list[Row]:
    return [
        row
        for case in shown((case for case in chosen if options.only in case.title), "Cases")
        for row in _measure(case, options.threads, options.rounds, [COPY] if options.quick else others)
    ]


def table(options: Namespace) -> list[Row]:
    """One case of each kind, beside every other library."""
    return _measure_all(cases.MAIN, [COPY, NUMPY, XLA, OPENVINO], options)


def variants(options: Namespace) -> list[Row]:
    """The table's neighbours: odd sizes, and other types."""
    return _measure_all(cases.ODD, [COPY, NUMPY], options) + _measure_all(cases.OTHER_TYPES, [COPY], options)


def paths(options: Namespace) -> list[Row]:
    """The other ways to run the same operators."""
    return _measure_all(cases.MAIN, [EXPORTED, NUMPY_PATH, EXTENSIONS], options)


def sweep(options: Namespace) -> list[Row]:
    sizes = [size for size in (round(10 ** (half / 2)) for half in range(17)) if size <= options.largest]
    rounds = {size: options.rounds if size < _HUGE else _ROUNDS_WHEN_HUGE for size in sizes}
    points = [(name, size) for name in cases.SWEEPS if options.only in name for size in sizes]
    return [
        {"sweep": name, "size": size, **row}
        for name, size in shown(points, "Sizes")
        for row in _measure(cases.SWEEPS[name](size), options.threads, rounds[size], others=())
    ]
