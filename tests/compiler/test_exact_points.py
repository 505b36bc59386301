"""Where a function's value is a number that the type holds, compiled code gives that number."""

import math
import platform

import numpy as np
import pytest
from compiling import run_on, session_of
from lowering import lowered, stock_session
from scipy.special import erf, erfc, expit

INF, PI = math.inf, math.pi
WHOLE, TENS = range(-100, 101), range(11)
TRIPLES = [(m * m - n * n, 2 * m * n, m * m + n * n) for m in range(2, 40) for n in range(m)]
POWERS = [(x, y, x**y) for x in range(-20, 21) for y in range(25) if abs(x) ** y <= 2**24]
ROOTS = [(x**y, 1 / y, x) for x in range(1, 60) for y in (2, 4)]
ANY = [0, 0.3, -7, 1e30, INF, -INF, math.nan]

# The operands, and then the result. A multiple of pi stands for the nearest number of the type.
POINTS = {
    np.exp: [(0, 1), (1e-30, 1), (-INF, 0)],
    np.exp2: [(k, 2.0**k) for k in range(-149, 128)],
    np.expm1: [(0, 0), (-50, -1), (-INF, -1)],
    np.log: [(1, 0), (0, -INF)],
    np.log2: [(2.0**k, k) for k in range(-149, 128)],
    np.log10: [(10**k, k) for k in TENS],
    np.log1p: [(0, 0), (-1, -INF)],
    np.sqrt: [(k * k, abs(k)) for k in WHOLE],
    np.cbrt: [(k**3 * 8.0**shift, k * 2.0**shift) for k in WHOLE for shift in (-20, 0, 9)],
    np.sin: [(0, 0), *((k * PI / 2, (-1) ** (k // 2)) for k in range(-99, 100, 2))],
    np.cos: [(1e-9, 1), *((k * PI, (-1) ** k) for k in WHOLE)],
    np.tan: [(0, 0)],
    np.arcsin: [(0, 0), (1, PI / 2), (-1, -PI / 2)],
    np.arccos: [(1, 0), (0, PI / 2), (-1, PI)],
    np.arctan: [(0, 0), (1, PI / 4), (-1, -PI / 4), (INF, PI / 2), (-1e30, -PI / 2)],
    np.sinh: [(0, 0)],
    np.cosh: [(0, 1), (1e-9, 1)],
    np.tanh: [(0, 0), (20, 1), (-20, -1), (1e30, 1), (-INF, -1)],
    np.arcsinh: [(0, 0)],
    np.arccosh: [(1, 0)],
    np.arctanh: [(0, 0), (1, INF), (-1, -INF)],
    np.sinc: [(0, 1)],
    np.deg2rad: [(180, PI), (90, PI / 2)],
    np.rad2deg: [(PI, 180), (PI / 2, 90)],
    erf: [(0, 0), (6, 1), (-6, -1), (1e30, 1), (-INF, -1)],
    erfc: [(0, 1), (-6, 2), (40, 0), (INF, 0), (-INF, 2)],
    expit: [(0, 0.5), (40, 1), (-800, 0), (INF, 1), (-INF, 0)],
    np.hypot: [*TRIPLES, (0, 0, 0), (0, -0.3, 0.3)],
    np.power: [*POWERS, *ROOTS, *((2, k, 2.0**k) for k in WHOLE), *((x, 0, 1) for x in ANY), *((1, y, 1) for y in ANY)]
    + [(x, 1, x) for x in np.linspace(0.01, 90, 300)],
    np.logaddexp: [(0, -INF, 0), (-INF, 0.3, 0.3), (3, -800, 3), (-INF, -INF, -INF)],
    np.arctan2: [(y * 3, x * 3, math.atan2(y, x)) for y in (-1, 0, 1) for x in (-1, 0, 1)],
}
RANGES = {np.sin: (-1, 1), np.cos: (-1, 1), np.tanh: (-1, 1), erf: (-1, 1), erfc: (0, 2), expit: (0, 1)}
RANGES |= {np.cosh: (1, INF), np.expm1: (-1, INF), np.arctan: (-PI / 2, PI / 2), np.sinc: (-1, 1)}


def swept(*values):
    return [pytest.param(value, marks=pytest.mark.sweep) for value in values]


def results_of(function, inputs, level, monkeypatch):
    if level == "standard":
        return run_on(stock_session(lowered(function, inputs)), *inputs)
    if level != "native" and platform.machine() != "x86_64":
        pytest.skip("the levels are those of x86-64")
    monkeypatch.setenv("ORT_LITE_CPU", level)
    return run_on(session_of(function, *inputs, kernels="compiled"), *inputs)


@pytest.mark.parametrize("level", ["native", *swept("baseline", "standard")])
@pytest.mark.parametrize("dtype", [np.float32, *swept(np.float64)])
def test_exact_points_are_exact(level, dtype, monkeypatch):
    # The runtime's own Atan is an ULP off at 1.
    functions = [f for f in POINTS if (f, level, dtype) != (np.arctan, "standard", np.float32)]
    tables = [np.array(POINTS[function], dtype).T.copy() for function in functions]

    def every_function(*operands):
        remaining = iter(operands)
        return [f(*(next(remaining) for _ in table[1:])) for f, table in zip(functions, tables, strict=True)]

    inputs = [row for table in tables for row in table[:-1]]
    results = results_of(every_function, inputs, level, monkeypatch)
    wrong = {
        function.__name__: np.vstack([table, found]).T[found != table[-1]][:4].tolist()
        for function, table, found in zip(functions, tables, results, strict=True)
    }
    assert {name: points for name, points in wrong.items() if points} == {}


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("level", ["native", "baseline"])
def test_results_stay_in_their_ranges(level, dtype, monkeypatch):
    generator, count = np.random.default_rng(0), 200_000
    offsets = generator.choice([-1, 1], count) * np.exp2(generator.uniform(-32, 0, count))
    peaks = PI / 2 * generator.integers(-9, 10, count) + offsets
    x = np.concatenate([peaks, offsets, generator.uniform(-40, 40, count), 1 / offsets], dtype=dtype)
    results = results_of(lambda x: [function(x) for function in RANGES], [x], level, monkeypatch)
    outside = {
        function.__name__: x[(found < dtype(low)) | (found > dtype(high))][:4].tolist()
        for (function, (low, high)), found in zip(RANGES.items(), results, strict=True)
    }
    assert {name: points for name, points in outside.items() if points} == {}
