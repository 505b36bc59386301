"""Arithmetic on open sizes against Python's own. The inputs are empty, so that a size can be large."""

import math
import random

import numpy as np
import pytest
from compiling import operator_for, run_on, session_of
from lowering import lowered, stock_session

from ort_lite.export import export_library
from support import IS_SOAK, node_model, stock

SIZES = [0, 1, 2, 3, 7, 9, 64, 125, 216, 243, 1000, 46341, 65536, 10**5, 2**21, 3037000500, 2**32, 10**12, 2**47 - 1]
WHOLE = [1, 2, 3, 7, -3, 10, 255, 1000, 2654435761, 2**31, 2**53 + 1, 2**62, -(2**63), 2**64, 10**30]
FRACTIONS = [0.5, 0.75, 0.1, -1.5, 1 / 3, 2.0, 1e-9, 1e18]
# {i} stands for an integer, {f} for a float, and {k} for a small constant.
FORMS = {
    "i": [
        *("{i} + {i}", "{i} - {i}", "{i} * {i}", "{i} * {i}", "{i} // {i}", "{i} % {i}", "{i} ** {k}", "-{i}", "~{i}"),
        *("{i} << {k}", "{i} >> {k}", "{k} ** ({i} % 70)", "1 << {i} % 70", "{i} & {i}", "{i} ^ {i}", "abs({i})"),
        *("min({i}, {i})", "max({i}, {i})", "({i} < {i}) * 1", "({i} == {i}) + 0", "({i} >= {f}) * 1"),
        *("int({f})", "round({f})", "math.floor({f})", "math.ceil({f})", "pow({i}, {k}, 1009)"),
    ],
    "f": [
        *("{i} / {i}", "{i} / {i}", "{i} * {f}", "{f} + {i}", "{f} - {f}", "{f} / {i}", "{f} // {i}", "{i} % {f}"),
        *("float({i})", "abs({i}) ** (1 / 3)", "abs({f}) ** 0.5", "{i} ** -2", "10 ** ({i} % 9 / 4)", "min({f}, {f})"),
        *(f"math.{name}(abs({{i}}) + 1)" for name in ("sqrt", "log", "log2", "log10", "sin", "cos", "tan")),
        *("math.log(abs({i}) + 1, 10)", "math.exp(-abs({f}))", "math.tanh({f})", "math.erf({f})"),
    ],
}


def formula(generator, kind, depth):
    if depth == 0 or generator.random() < 0.1:
        return f"({generator.choice(FRACTIONS if kind == 'f' else [*WHOLE, *'nm' * 20])})"
    first, *rest = generator.choice(FORMS[kind]).split("{")
    for piece in rest:
        first += str(generator.randrange(6)) if piece[0] == "k" else formula(generator, piece[0], depth - 1)
        first += piece[2:]
    return f"({first})"


def body_of(text):
    """The value as a float64, and its low bits too if it is an integer."""
    source = f"""def body(x, y):
        n, m = x.shape[1], y.shape[1]
        value = {text}
        return np.full(1, float(value)), np.full(1, value % 1021 if isinstance(value, int) else 0)"""
    namespace = {"np": np, "math": math, "__name__": __name__}
    exec(source, namespace)
    return namespace["body"]


def of_sizes(*sizes):
    return [np.zeros((0, size), np.uint8) for size in sizes]


EXAMPLE, RESULTS = of_sizes(9, 9), [np.zeros(1), np.zeros(1, np.int64)]


def assert_as_python(session, text, sizes, may_fail=None, tolerance=0):
    """Returns whether both gave a result."""
    inputs = of_sizes(*sizes)
    try:
        expected = body_of(text)(*inputs)
    except (ArithmeticError, ValueError):
        if not tolerance:  # a standard form takes its inputs to be valid
            with pytest.raises(Exception, match=r"ZeroDivisionError|ValueError|OverflowError"):
                run_on(session, *inputs)
        return False
    try:
        found = run_on(session, *inputs)
    except Exception as error:
        if may_fail and may_fail in str(error):
            return False
        raise
    np.testing.assert_allclose(found, expected, tolerance, err_msg=f"{text} at {sizes}")
    return True


def session_for(text):
    return session_of(body_of(text), *EXAMPLE, results=RESULTS, shapes="dynamic", kernels="compiled")


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("12 / (n**2 * (n**2 - 1))", (100_000, 1)),
        ("n**5 + (1 << m)", (100_000, 80)),
        ("n // m**2 // m**2 + (n * m > 2**70)", (2**40, 2**16)),
        ("(n * 6364136223846793005 + m) % 2**64", (1000, 9)),
        ("int(n ** (1 / 3)) + math.log(m, 10)", (216, 1000)),
        ("int(np.float64(n) ** (1 / 3)) + 10 ** (m / 4)", (216, 9)),
        ("int(math.log2(n * m - 1)) + math.ceil(math.sqrt(m))", (2**30, 2**30)),
        ("math.floor((n * m - 1) / m)", (2**28, 2**28)),
        ("(n * m + 1) / 3", (2**27, 2**26)),
    ],
)
def test_a_session_gives_pythons_result(text, sizes):
    assert assert_as_python(session_for(text), text, sizes)


def test_sizes_that_fit_share_one_kernel():
    calls = []
    session = session_of(lambda x: calls.append(1) or np.full(1, x.shape[1] ** 3), EXAMPLE[0], shapes="dynamic")
    count = len(calls)
    assert [run_on(session, *of_sizes(n))[0].item() for n in (10, 1000, 10**6)] == [10**3, 10**9, 10**18]
    assert len(calls) == count


WRAPPING = ["12 / (n**2 * (n**2 - 1))", "n**5", "n * 2**40 * m", "int(n * 1e15)", "m // n**2 // n**2"]


@pytest.mark.parametrize("text", WRAPPING)
def test_a_standard_form_fails_where_it_would_wrap(text):
    session = stock_session(lowered(body_of(text), EXAMPLE, is_open=True))
    assert assert_as_python(session, text, (1000, 10))
    with pytest.raises(Exception, match="out of data bounds"):
        run_on(session, *of_sizes(100_000, 1000))


def library_for(text, folder):
    model, _ = node_model(
        operator_for(body_of(text), EXAMPLE, RESULTS, f"{folder.name}::Sizes").schema.title, EXAMPLE, 2
    )
    export_library(model, folder / "sizes.so", cpu="native")
    return stock(model, folder / "sizes.so")


@pytest.mark.slow
@pytest.mark.sweep
def test_a_library_fails_where_it_would_wrap(tmp_path):
    text = f"{WRAPPING[0]} + int(m ** (1 / 3)) + m**5"
    session = library_for(text, tmp_path)
    assert assert_as_python(session, text, (1000, 216))
    for sizes in [(100_000, 9), (9, 100_000)]:
        with pytest.raises(Exception, match=r"OverflowError: .*<string>:3"):
            run_on(session, *of_sizes(*sizes))


def generated(seed):
    generator = random.Random(seed)
    text = formula(generator, generator.choice("iif"), generator.choice([2, 3, 3, 4]))
    return text, [generator.choices(SIZES, k=2) for _ in range(4)]


@pytest.mark.parametrize("seed", range(1000 if IS_SOAK else 10))
def test_generated_arithmetic_in_a_session(seed):
    text, samples = generated(seed)
    try:
        session = session_for(text)
    except Exception:  # which must be because no sizes suit it
        for sizes in samples:
            with pytest.raises((ArithmeticError, ValueError)):
                body_of(text)(*of_sizes(*sizes))
        return
    for sizes in samples:
        assert_as_python(session, text, sizes)
