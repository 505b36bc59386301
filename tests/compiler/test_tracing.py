"""What ``compiled=True`` makes of the Python around the arrays: views, sizes, globals, and what it refuses."""

import collections
import functools
import itertools
import math
import os
import types

import numpy as np
import pytest
from compiling import assert_like_numpy, check, run_on, session_of, with_numpy

from ort_lite import require
from support import normal

X, WIDER, PLACES = normal(5, 6), normal(7, 9, seed=1), np.array([0, 5, 2, 3, 1])
TABLES = collections.namedtuple("Tables", "weights")(normal(9))


def named(*rows):
    return pytest.mark.parametrize("body", rows, ids=lambda body: body.__name__)


@functools.lru_cache
def ramp(count):
    return np.arange(count, dtype=np.float32) * count


def with_lru_cache(x):
    return x * ramp(x.shape[1]) + ramp(3)[x.argmax() % 3]


RAMPS = {}


def with_own_cache(x):
    if x.shape[1] not in RAMPS:
        RAMPS[x.shape[1]] = np.arange(x.shape[1], dtype=np.float32)
    return x * RAMPS[x.shape[1]]


def size_as_text(x):
    return x * {"6": 2}.get(f"{x.shape[1]}", 3)


def negated(x):
    return -x


def function_identity(x):
    return (lambda chosen: x + 1 if chosen is negated else x)(negated) + choose(negated, x)


def choose(function, x):
    return x if function is negated else x * 5


def tables(x):
    upper = np.zeros((3, 3), np.float32)
    upper[np.triu_indices(3, 1)] = 1
    return x[:, :3] @ upper, TABLES.weights[x.argmax(1)]


def single_bool(x):
    y = x.copy()
    y[x[0, 0] > 0] += 1
    y[x[0, 0] < 0] = 7
    return y, x.sum().cumsum(-1), np.tensordot(x, x)


def constant_masks(x):
    y = x[:2, :3].copy()
    y[np.array([[True, False, True], [False, True, True]])] = x[0, :4]
    return y, x[:3][[True, False, True]]


def python_integers(x):
    return x * 2 ** -len(x), round(x[0, 0], 1)


def writes_through_a_reshaped_result(x):
    y = x[::-1, 1::2] * 2
    y.reshape(-1)[::2] = 9
    return y


@named(
    writes_through_a_reshaped_result,
    constant_masks,
    python_integers,
    with_lru_cache,
    with_own_cache,
    size_as_text,
    function_identity,
    tables,
    single_bool,
)
def test_each_run_gives_what_numpy_does_at_its_own_sizes(body):
    session = session_of(body, X, shapes="dynamic")
    for x in (WIDER, X):
        assert_like_numpy(run_on(session, x), with_numpy(body, x))


def divisor_that_holds_the_size(x, y):
    return y[0].reshape(x.shape[1] * y.shape[1], -1, 2) + 1


def sizes_that_read_alike(x, y):
    (a, b), (c, d, _) = x.shape, y.shape
    y = y.reshape(b // 2 * c * c, -1) + 1
    y = y.reshape(-1, c, b // 2) + 1
    return y.reshape(a * b, d * c) + 1


@named(divisor_that_holds_the_size, sizes_that_read_alike)
def test_reshapes_whose_sizes_depend_on_each_other(body):
    cases = [(normal(6, 4), normal(2, 4, 24)), (normal(12, 2), normal(1, 3, 24)), (normal(6, 4), normal(3, 18, 24))]
    session = session_of(body, *cases[0], shapes="dynamic")
    for inputs in cases:
        assert_like_numpy(run_on(session, *inputs), with_numpy(body, *inputs))


def test_sizes_that_pass_through_floats_are_pythons():
    def body(x):
        n = len(x)
        sizes = [round(n / 2), round(n * 0.75 - 1), math.ceil(n / 4.0 + 0.5), int((n + 1) / 2.0)]
        return np.array(sizes), np.arange(0.5, n, 0.75), np.arange(float(n), -1, -2, dtype=np.float32)

    session = session_of(body, normal(9), shapes="dynamic")
    for count in range(5, 17):
        assert_like_numpy(run_on(session, normal(count)), body(normal(count)), tolerance=0)


STATE = types.SimpleNamespace(count=0, generator=np.random.default_rng(0))
CALLS, COUNTS, COUNTER, EARLIER = 0, [0], itertools.count(), {}


def counts_in_an_object(x):
    STATE.count += 1
    return x + STATE.count


def counts_in_a_list(x):
    COUNTS[0] += 1
    return x + COUNTS[0]


def counts_in_a_global(x):
    global CALLS
    CALLS += 1
    return x + CALLS


def keeps_its_input(x):
    earlier, EARLIER["x"] = EARLIER.get("x", x), x.copy()
    return x - earlier


def writes_to_a_row_that_the_data_picks(x):
    y = x.copy()
    row = y[x[:, 0].argmax()]
    row += 1
    return y


def writes_to_a_reshaped_gather(x):
    y = x[:, x.argmax(1)]
    y.reshape(-1)[0] = 9
    return y


def writes_to_a_reshaped_einsum(x):
    y = np.einsum("bi,bk->kbi", x, x)
    y.reshape(-1)[0] = 9
    return y


def asserts_on_data(x):
    assert np.isfinite(x).all()  # which pytest has compiled to other code than its source gives
    return x


def catches_the_refusal(x):
    try:
        return np.unwrap(x)
    except TypeError:
        return x


HERE = r".*test_tracing.py:\d+ in "


@pytest.mark.parametrize("shapes", ["static", "dynamic", "unknown"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (counts_in_an_object, "called again.* has no state"),
        (counts_in_a_list, "called again.* has no state"),
        (lambda x: x + next(COUNTER), "called again.* has no state"),
        (lambda x: x + STATE.generator.normal(), "called again.* no random numbers"),
        (lambda x: x + int.from_bytes(os.urandom(3)), "called again.* no random numbers"),
        (lambda x: x + np.random.rand(), "a random number.* pass it as an input" + HERE),
        (counts_in_a_global, "called again.* has no state"),
        (keeps_its_input, "kept from an earlier call.* has no state" + HERE),
        (writes_to_a_reshaped_gather, rf"a write{HERE}writes.* write to a \.copy"),
        (writes_to_a_reshaped_einsum, rf"a write{HERE}writes.* write to a \.copy"),
        (asserts_on_data, "this test of the data.* whose source can be read" + HERE),
        (catches_the_refusal, "np.unwrap cannot be compiled; .* leave the body to numpy" + HERE),
        (lambda x: x * [1, 2][x.argmax()], "the data as a Python number.* use numpy's functions" + HERE),
        (lambda x: np.histogram(x, "auto")[1], "bins='auto'.* give a count of bins" + HERE),
    ],
    ids=lambda row: getattr(row, "__name__", ""),
)
def test_what_cannot_be_right_is_refused_at_load(body, message, shapes):
    with pytest.raises(Exception, match=message):
        session_of(body, X, results=[X], shapes=shapes)


@pytest.mark.parametrize("shapes", ["static", "dynamic"])
def test_a_write_reaches_the_row_that_the_data_picks(shapes):
    body = writes_to_a_row_that_the_data_picks
    assert_like_numpy(run_on(session_of(body, X, shapes=shapes), X), [body(X)], tolerance=0)


def even_rows(x, unused):
    require(x.shape[1] % 2 == 0, f"rows of {x.shape[1]} in {{}}, shape {x.shape}", "pairs")
    return x


def asserts_on_sizes(x, places):
    assert places.shape == x.shape[:1], f"got {places.shape}"
    return x


@pytest.mark.parametrize(
    ("body", "failures"),
    [
        (lambda x, i: x[:, i], [(X, PLACES + 2, "index 7 is out of bounds for axis 1 with size 6" + HERE)]),
        (lambda x, i: x[:, -i], [(X, PLACES * 2, "index -10 is out of bounds for axis 1 with size 6")]),
        (lambda x, i: x.T * i, [(WIDER, PLACES, r"\[9, 7\] and \[5\]" + HERE)]),
        (even_rows, [(WIDER[:, :n], PLACES, rf"rows of {n} in pairs, shape \(7, {n}\)") for n in (9, 7)]),
        (asserts_on_sizes, [(WIDER, np.arange(n), rf"(?s)AssertionError: got \({n},\)" + HERE) for n in (5, 6)]),
    ],
    ids=lambda row: getattr(row, "__name__", ""),
)
def test_an_error_shows_the_values_of_its_own_run(body, failures):
    session = session_of(body, X, PLACES, shapes="dynamic")
    for x, places, message in failures:
        with pytest.raises(Exception, match=message):
            run_on(session, x.copy(), places)
    assert_like_numpy(run_on(session, X, PLACES), with_numpy(body, X, PLACES))


def test_expit_of_a_constant():
    special = pytest.importorskip("scipy.special")
    check(lambda x: x * special.expit(TABLES.weights), WIDER, shapes=["static"])
