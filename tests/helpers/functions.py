"""The functions that round, each with its exact value and hard inputs. The tests and the benchmark share them."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ort_lite import erf, onnx_op
from ort_lite._compiler.maths import erfc, expit

Float = TypeVar("Float", np.float32, np.float64)


def anywhere(generator, dtype, count):
    """Random bit patterns, and dense samples where the functions bend, cancel, overflow or underflow."""
    size = count // 10
    patterns = np.frombuffer(generator.bytes(size * np.dtype(dtype).itemsize), dtype)
    dense = [generator.uniform(-limit, limit, size) for limit in (1, 2, 8, 30, 160, 1100)]
    small = np.exp2(generator.uniform(-np.finfo(dtype).nmant - 2, 1, size)) * generator.choice([-1, 1], size)
    angles = np.pi / 4 * generator.integers(1, 200_000, size) + generator.uniform(-1, 1, size) * (np.arange(size) % 2)
    return [np.concatenate([patterns, *dense, small, 1 + small, angles], dtype=dtype)]


def pairs(generator, dtype, count):
    """Unrelated numbers, and numbers of like size."""
    (x,), (y,) = anywhere(generator, dtype, count), anywhere(generator, dtype, count)
    return [x, np.where(generator.random(x.size) < 0.5, y, x * generator.uniform(-3, 3, x.size)).astype(dtype)]


def bases_and_exponents(generator, dtype, count):
    """Bases near 1 and anywhere, with exponents that spread the results over the whole range."""
    info = np.finfo(dtype)
    spread = generator.choice([0.001, 0.55, 4, info.maxexp - 1], count)
    base = np.exp2(generator.uniform(-1, 1, count) * spread).astype(dtype)
    return [base, (generator.uniform(info.minexp - info.nmant, info.maxexp, count) / np.log2(base)).astype(dtype)]


def from_libm(name, is_curved, elsewhere):
    """The C library's long double function, which numpy lacks. It is slow to ask, so only where it is curved."""
    library = ctypes.CDLL("libm.so.6")
    wide = type("wide", (ctypes.c_longdouble,), {})  # ctypes would round the plain type to a Python float
    function = ctypes.CFUNCTYPE(wide, ctypes.c_longdouble)((f"{name}l", library))

    def exact(x):
        result, curved = elsewhere(x).astype(x.dtype), is_curved(abs(x))
        items = x[curved].astype(float).tolist()
        if x.dtype == np.longdouble:
            result[curved] = np.frombuffer(b"".join(map(bytes, map(function, items))), np.longdouble)
        else:
            result[curved] = np.fromiter(map(getattr(math, name), items), float)
        return result

    return exact


exact_erf = from_libm(
    "erf",
    lambda size: (size > 1e-10) & (size < 7),
    lambda x: np.where(abs(x) < 1, x / np.sqrt(np.arctan(x.dtype.type(1))), np.sign(x)),
)
exact_erfc = from_libm("erfc", lambda size: (size > 1e-20) & (size < 28), lambda x: 1 - np.clip(x, -1, 1))


@dataclass
class Case:
    function: Callable
    exact: Callable | None = None  # of wider inputs; by default the function itself
    sample: Callable = anywhere
    least: float = 0  # a result counts as at least this large when its error is measured

    @property
    def is_unary(self):
        return self.sample is anywhere

    def expected(self, *inputs):
        with np.errstate(all="ignore"):
            wider = [x.astype(np.float64 if x.itemsize == 4 else np.longdouble) for x in inputs]
            return (self.exact or self.function)(*wider)

    def operator(self):
        function = self.function

        @onnx_op("test::Function", elementwise=True)
        def operator(x: NDArray[Float], y: NDArray[Float] | None = None) -> NDArray[Float]:
            return function(x) if y is None else function(x, y)

        return operator


_EXPONENTIAL = [np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.cbrt]
_HYPERBOLIC = [np.sinh, np.cosh, np.tanh, np.arcsinh, np.arccosh, np.arctanh]
_CIRCULAR = [np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan]
CASES = {function.__name__: Case(function) for function in _EXPONENTIAL + _HYPERBOLIC + _CIRCULAR} | {
    "erf": Case(erf, exact_erf),
    "erfc": Case(erfc, exact_erfc),
    "expit": Case(expit, lambda x: 1 / (1 + np.exp(-x))),
    "softplus": Case(lambda x: np.logaddexp(0, x)),
    "logaddexp": Case(np.logaddexp, sample=pairs, least=1),
    "arctan2": Case(np.arctan2, sample=pairs),
    "hypot": Case(np.hypot, sample=pairs),
    "pow": Case(np.power, sample=bases_and_exponents),
    "cube": Case(lambda x: x**3),
}
