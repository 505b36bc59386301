"""Every elementwise function and reduction of a compiled body, lowered, against numpy on awkward numbers."""

import numpy as np
import pytest
from compiling import run_on, with_numpy
from lowering import lowered, stock_session

from ort_lite._compiler.vectors.vector import OVERLOADS

UFUNCS = sorted((f for f in OVERLOADS if isinstance(f, np.ufunc)), key=lambda f: f.__name__)
TYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"]
BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
CANCELLING = ("sin", "tan", "logaddexp")  # near their zeros, the error is that of a number near 1
USUAL = [("int64", 21), ("float32", 21)]
OTHERS = [(name, 21) for name in TYPES] + [("bool", 11), ("int16", 11), ("uint8", 11), ("float32", 11)]
CASES = USUAL + [pytest.param(*case, marks=pytest.mark.sweep) for case in OTHERS if case not in USUAL]


def awkward(dtype):
    dtype, generator = np.dtype(dtype), np.random.default_rng(0)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        ends = np.finfo(dtype)
        sizes = [0, ends.tiny, 1e-20, 1e-6, 0.01, 0.1, 0.5, 0.999, 1, 1.001, 1.5, np.pi / 2, 2, 2.5, np.pi, 8, 25, 89]
        sizes += [1000, 2**31, 1e19, ends.max, np.inf, *generator.uniform(0, 6, 12)]
        with np.errstate(over="ignore"):
            return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    ends = np.iinfo(dtype)
    sizes = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 39, 63, 64, 100, 2**31, 2**32 - 1, 2**32 + 5, 2**53 + 1]
    numbers = [n for size in sizes for n in (size, -size) if ends.min <= n <= ends.max] + [ends.min, ends.max]
    return np.append(np.array(numbers, dtype), generator.integers(ends.min, ends.max, 8, dtype))


def faults(bodies, *inputs, **settings):
    """One model has them all. Each float must be close by itself, unless it is subnormal."""

    def together(*arrays):
        return [body(*arrays) for body in bodies.values()]

    found = run_on(stock_session(lowered(together, inputs, **settings)), *inputs)
    wrong = {}
    for name, result, wanted in zip(bodies, found, with_numpy(together, *inputs), strict=True):
        assert (name, result.dtype, result.shape) == (name, wanted.dtype, wanted.shape)
        agrees = result == wanted
        if wanted.dtype.kind == "f":
            ends = np.finfo(wanted.dtype)
            with np.errstate(all="ignore"):
                floor = ends.eps if name in CANCELLING else ends.tiny
                agrees = np.isclose(result, wanted, 8 * ends.eps, floor, equal_nan=True)
        if not agrees.all():
            wrong[name] = [
                array[~agrees][:4].tolist() for array in (*inputs, result, wanted) if array.shape == agrees.shape
            ]
    return wrong


def takes(ufunc, dtype):
    try:
        return np.float16 not in ufunc.resolve_dtypes((np.dtype(dtype),) * ufunc.nin + (None,) * ufunc.nout)
    except TypeError:
        return False


def applying(ufunc):
    if ufunc is np.power:
        return lambda x, y: x ** (np.maximum(y, 0) if y.dtype.kind == "i" else y)
    if ufunc in (np.signbit, np.copysign):  # the sign of a NaN cannot be read
        return lambda x, y: np.logical_or(np.isnan(x), np.signbit(x)) if ufunc.nin == 1 else np.copysign(x, y) + 0 * y
    return lambda x, y: ufunc(*(x, y)[: ufunc.nin])


@pytest.mark.parametrize(("dtype", "opset"), CASES)
def test_every_ufunc(dtype, opset):
    x, y = (grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype)))
    ufuncs = [f for f in UFUNCS if f.nout == 1 and takes(f, dtype) and (opset >= 18 or f not in BITWISE)]
    if x.dtype.kind != "f":  # the others cast to a float first
        ufuncs = [f for f in ufuncs if with_numpy(applying(f), x, y)[0].dtype.kind != "f"]
    bodies = {ufunc.__name__: applying(ufunc) for ufunc in ufuncs} | {"where": lambda x, y: np.where(x > y, y, x)}
    assert faults(bodies, x, y, opset=opset) == {}


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "opset"), [case for case in OTHERS if "int" in case[0]])
def test_integers_with_constants(dtype, opset):
    bodies = {
        "quotient": lambda x: x // 7,
        "remainder": lambda x: x % 7,
        "by zero": lambda x: x // 0 + x % 0,
        "mask": lambda x: x & 15,
        "shifts": lambda x: (x >> 3) + (x << 5) + (x >> 70) + (x << 70),
        "powers": lambda x: x**39 + x**0,
        "clip": lambda x: np.clip(x, 3, 100),
        "view": lambda x: x.view(f"u{x.itemsize}"),
        "signed beside unsigned": lambda x: x.astype(np.int64) < x[::-1].astype(np.uint64),
        "unsigned beside signed": lambda x: x.astype(np.uint64) <= x[::-1].astype(np.int64),
    }
    bodies |= {name: lambda x, name=name: x.astype(name) for name in TYPES}
    bodies |= {f"through {name}": lambda x, name=name: x.astype(name).astype(x.dtype) for name in TYPES[:-2]}
    assert faults(bodies, awkward(dtype), opset=opset) == {}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_saturate_as_integers(dtype):
    x = awkward(dtype)
    found = run_on(stock_session(lowered(lambda x: [x.astype(name) for name in TYPES[1:-2]], [x])), x)
    for result in found:
        ends = np.iinfo(result.dtype)
        assert result.tolist() == [0 if n != n else int(min(max(n, ends.min), ends.max)) for n in x.tolist()]


def test_casts_in_a_row_each_round():
    bodies = {
        "half": lambda x: x.astype(np.float16).astype(np.float32),
        "half arithmetic": lambda x: (x.astype(np.float16) * np.float16(3))[::-1].astype(np.float32) + 1,
        "half reshaped": lambda x: (x + 1).astype(np.float16)[None].astype(np.float32) + 1,
        "bool": lambda x: x.astype(bool).astype(np.float32),
    }
    assert faults(bodies, awkward("float32")) == {}


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.sweep)])
def test_special_functions(dtype):
    special = pytest.importorskip("scipy.special")
    x = awkward(dtype)
    functions = (special.erf, special.erfc, special.expit)
    found = run_on(stock_session(lowered(lambda x: [function(x) for function in functions], [x])), x)
    for result, function in zip(found, functions, strict=True):
        np.testing.assert_allclose(result, function(x), 2e-6 if dtype == "float32" else 2e-13, np.finfo(dtype).tiny)


@pytest.mark.parametrize(("dtype", "opset"), CASES)
def test_reductions(dtype, opset):
    generator = np.random.default_rng(1)
    x = generator.choice(awkward(dtype), (3, 5, 19))
    if x.dtype.kind == "f":  # sums and products that no order of operations rounds
        x = generator.choice([0.5, -1, 2, -4, np.nan, np.inf, -np.inf], x.shape, p=[0.235] * 4 + [0.02] * 3).astype(
            dtype
        )
        x[1, 1] = -np.inf
    bodies = {
        f"{name} {axis}": lambda x, name=name, axis=axis: getattr(np, name)(x, axis=axis)
        for name in ("sum", "prod", "max", "min", "any", "all", "argmax", "argmin", "cumsum", "cumprod")
        for axis in ((1, 2) if name[:3] in ("arg", "cum") else (0, 2, (0, 2)))
    }
    bodies["running maximum"] = lambda x: np.maximum.accumulate(x, 2)
    bodies["sum in its own type"] = lambda x: x.sum(1, x.dtype)
    bodies["matmul"] = lambda x: x @ x[0].T
    bodies["scaled matmul"] = lambda x: (x[0] * 2) @ x[1].T * 4
    assert faults(bodies, x, opset=opset) == {}
