"""The worst error of each vector function: over every float32, and over a sample for the rest."""

import runpy
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from benchmarks.measuring import shown
from ort_lite import InferenceSession, Operator, TensorSpec, erf, graphs, onnx_op, ops

Float = TypeVar("Float", np.float32, np.float64)
_FUNCTIONS: list[Any] = [np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sin, np.cos, erf]
_CHUNK = 1 << 16
_ulps = runpy.run_path(str(Path(__file__).parents[1] / "tests/support.py"))["ulps"]


def _operator_for(function: Callable[[Any], Any]) -> Operator[..., Any]:
    @onnx_op("benchmark::Function", elementwise=True)
    def operator(x: NDArray[Float]) -> NDArray[Float]:
        return function(x)

    return operator


def _exact_erf(x: Any) -> Any:
    """Outside this range the C library's answer is plain, and asking it for each would take too long."""
    exact, curved = np.where(abs(x) < 1, x * 2 / np.sqrt(np.pi), np.sign(x)), (abs(x) > 1e-9) & (abs(x) < 7)
    exact[curved] = erf(x[curved])
    return exact


def _every_float32(step: int) -> Iterator[list[Any]]:
    for start in range(0, 2**32, _CHUNK * step):
        yield [np.arange(start, start + _CHUNK * step, step, dtype=np.uint32).view(np.float32)]


def _sampled(dtype: Any, chunks: int) -> Iterator[list[Any]]:
    generator = np.random.default_rng(0)
    for chunk in range(chunks):
        limit = [None, 1, 8, 750, 1e5][chunk % 5]
        yield [generator.uniform(-limit, limit, _CHUNK) if limit else np.frombuffer(generator.bytes(8 * _CHUNK), dtype)]


def _power_pairs(dtype: Any, chunks: int) -> Iterator[list[Any]]:
    """Bases near 1 and anywhere, with exponents that spread the results over the whole range."""
    generator, info = np.random.default_rng(0), np.finfo(dtype)
    for chunk in range(chunks):
        base = np.exp2(generator.uniform(-1, 1, _CHUNK) * [0.001, 0.55, 4, info.maxexp - 1][chunk % 4]).astype(dtype)
        yield [base, (generator.uniform(info.minexp - info.nmant, info.maxexp, _CHUNK) / np.log2(base)).astype(dtype)]


def _worst(operator: Operator[..., Any], exact: Callable[..., Any], batches: Iterator[list[Any]]) -> str:
    session, worst, place = None, -1.0, ""
    for inputs in batches:
        session = session or InferenceSession(
            graphs.one_node_model(operator, *(TensorSpec(x.dtype, [None]) for x in inputs)),
            threads=1,
            kernels="compiled",
        )
        (found,) = session.run(None, {slot.name: x for slot, x in zip(operator.schema.inputs, inputs, strict=True)})
        wanted = exact(*(x.astype(np.float64 if x.itemsize == 4 else np.longdouble) for x in inputs))
        # One that equals the rounded answer is within half an ULP, and measuring those too is slow.
        suspects = np.flatnonzero((found != wanted.astype(found.dtype)) & ~(np.isnan(found) & np.isnan(wanted)))
        errors = _ulps(found[suspects], wanted[suspects])
        if errors.max(initial=-1) > worst:
            culprits = (x[suspects[errors.argmax()]] for x in np.broadcast_arrays(*inputs))
            worst, place = errors.max(), ", ".join(map(str, culprits))
    return f"{worst:.2f} at {place}" if place else "0.5"


def _with_exponent(exponent: float, batches: Iterator[list[Any]]) -> Iterator[list[Any]]:
    return ([x, np.full(1, exponent, x.dtype)] for (x,) in batches)


def accuracy(options: Namespace) -> list[dict[str, str]]:
    step, chunks = (1024, 10) if options.quick else (1, 300)
    trials: dict[str, tuple[Any, ...]] = {
        function.__name__: (function, _every_float32(step), _sampled(np.float64, chunks)) for function in _FUNCTIONS
    }
    trials["pow"] = np.float_power, _power_pairs(np.float32, 10 * chunks), _power_pairs(np.float64, chunks)
    trials["cube"] = (
        np.float_power,
        *(_with_exponent(3, x) for x in (_every_float32(step), _sampled(np.float64, chunks))),
    )
    rows = []
    with np.errstate(all="ignore"):
        for name in shown([name for name in trials if options.only in name], "Functions"):
            function, singles, doubles = trials[name]
            operator = ops.pow_fusion if function is np.float_power else _operator_for(function)
            single = _worst(operator, _exact_erf if function is erf else function, singles)
            double = "the C library's" if function is erf else _worst(operator, function, doubles)
            rows.append({"Function": name, "float32": single, "float64": double})
    return rows
