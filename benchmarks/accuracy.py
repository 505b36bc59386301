"""The worst error of each vector function: over every float32, and over a sample for the rest."""

import runpy
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import shown
from ort_lite import InferenceSession, TensorSpec, graphs

_TESTS = Path(__file__).parents[1] / "tests/helpers"
_CHUNK = 1 << 16
_ulps = runpy.run_path(str(_TESTS / "support.py"))["ulps"]
_CASES = runpy.run_path(str(_TESTS / "functions.py"))["CASES"]


def _every_float32() -> Iterator[list[Any]]:
    for start in range(0, 2**32, _CHUNK):
        yield [np.arange(start, start + _CHUNK, dtype=np.uint32).view(np.float32)]


def _sampled(sample: Callable[..., list[Any]], dtype: Any, chunks: int) -> Iterator[list[Any]]:
    generator = np.random.default_rng(0)
    return (sample(generator, dtype, _CHUNK) for _ in range(chunks))


def _worst(case: Any, batches: Iterator[list[Any]]) -> str:
    operator, session, worst, place = case.operator(), None, -1.0, ""
    for inputs in batches:
        session = session or InferenceSession(
            graphs.one_node_model(operator, *(TensorSpec(x.dtype, [None]) for x in inputs)),
            threads=1,
            kernels="compiled",
        )
        (found,) = session.run(None, {slot.name: x for slot, x in zip(operator.schema.inputs, inputs, strict=False)})
        wanted = case.expected(*inputs)
        # One that equals the rounded answer is within half an ULP, and measuring those too is slow.
        suspects = np.flatnonzero((found != wanted.astype(found.dtype)) & ~(np.isnan(found) & np.isnan(wanted)))
        errors = _ulps(found[suspects], wanted[suspects], case.least)
        if errors.max(initial=-1) > worst:
            culprits = (x[suspects[errors.argmax()]] for x in np.broadcast_arrays(*inputs))
            worst, place = errors.max(), ", ".join(map(str, culprits))
    return f"{worst:.2f} at {place}" if place else "0.5"


def accuracy(options: Namespace) -> list[dict[str, str]]:
    chunks = 40 if options.quick else 300
    rows = []
    with np.errstate(all="ignore"):
        for name in shown([name for name in _CASES if options.only in name], "Functions"):
            case = _CASES[name]
            is_exhaustive = case.is_unary and not options.quick
            singles = _every_float32() if is_exhaustive else _sampled(case.sample, np.float32, 10 * chunks)
            doubles = _sampled(case.sample, np.float64, chunks)
            rows.append({"Function": name, "float32": _worst(case, singles), "float64": _worst(case, doubles)})
    return rows
