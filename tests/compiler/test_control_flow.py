"""Loops that stay loops, and branches on the data, against numpy. Each body gets one session for all its sizes."""

import itertools
import math
import re
from typing import NamedTuple

import generated_control_flow as generated
import numpy as np
import pytest
from compiling import assert_like_numpy, operator_for, run_on, session_of, with_numpy

from ort_lite import TensorSpec
from support import IS_SOAK

RNG = np.random.default_rng(0)
sweep = pytest.mark.sweep


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def agrees(function, *cases):
    """With numpy's results, or with its errors."""
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    assert "return" in program_of(function, *cases[0])
    compare(session_of(function, *cases[0], shapes="dynamic"), function, cases, 4)


def compare(session, function, cases, tolerance, message=None):
    for case in cases:
        try:
            expected = with_numpy(function, *case)
        except Exception as error:
            with pytest.raises(Exception, match=message or type(error).__name__):
                run_on(session, *case)
        else:
            assert_like_numpy(run_on(session, *case), expected, tolerance)


def program_of(function, *inputs, is_open=True):
    """It raises unless one program serves every size."""
    specs = [TensorSpec(x.dtype, [f"n{at}{axis}" for axis in range(x.ndim)]) for at, x in enumerate(inputs)]
    return operator_for(function, inputs).explain(*(specs if is_open else inputs))


def recurrence(x):
    y = np.empty_like(x)
    y[0] = x[0]
    for t in range(1, len(x)):
        y[t] = 0.25 * x[t] + 0.75 * y[t - 1]
    return y


def stacked_states(x):
    h, states = np.zeros(x.shape[1], np.float32), []
    for row in x:
        h = np.tanh(h + row)
        states.append(h)
    return np.stack(states, 1)


def state_that_starts_as_none(x):
    previous, total = None, 0
    for row in reversed(x):
        if previous is not None:
            total = total + abs(row - previous)
        previous = row
    return previous + total


def in_place_through_views(x):
    total = np.zeros((2, x.shape[1]), np.float32)
    first, second = total
    for i, (one, other) in enumerate(zip(x, x[:0:-1], strict=False), 1):
        first += one * i
        if other.sum() > 0:
            second[::2] -= other[::2]
    return total


def until_it_settles(x):
    steps = 0
    while np.abs(x).sum() > 1:
        x = x / 2
        steps += 1
    return x, np.int64(steps)


def comprehensions(x):
    rows = [row * sum(v for v in row if v > 0) for row in x if any(v > 1 for v in row)]
    return np.array(rows, np.float32).reshape(len(rows), x.shape[1])


def every_position(x):
    y = np.zeros(x.shape[::-1], np.float32)
    for i, j in itertools.product(range(len(x)), range(x.shape[1])):
        y[j, i] = x[i, j] if i != j else -1
    return y


def ragged_pieces(x):
    pieces = [x[:1]]
    for i in range(len(x)):
        if x[i, 0] > 0:
            pieces.append(x[:i])
    return np.concatenate(pieces), pieces[-1] * 2


class Cell:
    gain = np.float32(0.5)

    def run(self, x):
        h = np.zeros(x.shape[1:], x.dtype)
        for t in range(len(x)):
            h = self.gain * h + x[t] if x[t].sum() > 0 else h
        return h


CELL = Cell()


def in_a_method(x):
    return CELL.run(x)


class Gate:
    def step(self, row, h):
        return row if h is None else h / 2 + row


GATE = Gate()


def a_state_for_each_layer(x):
    states = [None, x.sum(0)]
    for row in x:
        for layer in range(2):
            states[layer] = row = GATE.step(row, states[layer])
    return states[1]


def nested_lists(x):
    table = [[x[i, j] * j for j in range(x.shape[1])] for i in range(len(x))]
    best = max(range(len(x)), key=lambda i: x[i].max())
    return np.array(table, np.float32)[best:]


OF_MATRICES = [recurrence, stacked_states, state_that_starts_as_none, in_place_through_views, until_it_settles]
OF_MATRICES += [comprehensions, every_position, ragged_pieces, in_a_method, a_state_for_each_layer, nested_lists]


def first_peak(x):
    for i in range(1, len(x) - 1):
        if x[i] < 0:
            continue
        if x[i - 1] < x[i] > x[i + 1] and not x[i] < 0.5:
            return np.array([i, 1])
    return np.array([-1, 0])


def search_with_else(x):
    for i in range(len(x) - 1, -1, -2):
        if x[i] > 1.5:
            found = x[i] * i
            break
    else:
        found = np.float32(-1)
    return found


def best_so_far(x):
    best, at = -math.inf, 0
    for i, value in enumerate(x):
        if value > best:
            best, at = value, i
    return np.array([best, at], np.float64)


def last_index(x):
    for i in range(len(x)):
        doubled = 2 * x[i]
    return doubled + i


def builtins_on_elements(x):
    y = np.zeros((len(x), 6))
    for i in range(len(x)):
        v = x[i] * 5
        whole, rest = divmod(int(v), 3)
        y[i] = whole, rest, round(v), min(max(v, -1), 2.5), math.floor(v) % 4, math.atan2(abs(v), float(v))
    return y


def insertion_sort(x):
    y = x.copy()
    for i in range(1, len(y)):
        value, j = y[i], i - 1
        while j >= 0 and y[j] > value:
            y[j + 1] = y[j]
            j -= 1
        y[j + 1] = value
    return y


def swapped_rows(x):
    previous, current = np.zeros(len(x) + 1, np.float32), np.zeros(len(x) + 1, np.float32)
    for a in x:
        current[0] = previous[0] + 1
        for j in range(len(x)):
            current[j + 1] = min(previous[j + 1], current[j], previous[j]) + abs(a - x[::-1][j])
        previous, current = current, previous
    return previous


def shrinking(x):
    kept = []
    while x.size and len(kept) < 5:
        kept.append(x[0])
        x = x[1:][x[1:] > x[0] - 1]
    return np.array(kept, np.float32), x


class Run(NamedTuple):
    start: int
    length: int


def runs(x):
    found, run = [], None
    for i in range(len(x)):
        if x[i] > 0:
            run = Run(i, 1) if run is None else Run(run.start, run.length + 1)
        elif run is not None:
            found.append(run)
            run = None
    return np.array(found, np.int64).reshape(-1, 2)


def with_a_stack(x):
    stack, spans = [], np.zeros(len(x), np.int64)
    for i in range(len(x)):
        while stack and x[stack[-1]] <= x[i]:
            stack.pop()
        spans[i] = i - stack[-1] if stack else i + 1
        stack.append(i)
    return spans


def counted_while(x):
    total, i = np.float32(0), 0

    def add(value):
        nonlocal total
        total += value

    while (i := i + 2) < len(x):
        add(x[i])
    return total


def raising(x):
    if x.sum() > 100:
        raise OverflowError
    for i in range(len(x)):
        if x[i] < -50:
            raise ValueError(f"item {i} is too small")
    return x[int(abs(x[0]))]


def collapsed(x):
    kept, previous = [], None
    for token in np.rint(x).astype(np.int16).tolist():
        if token != previous and token not in (0, -2):
            kept += [token]
        previous = token
    return np.array(kept, np.int64)


def escape_time(x):
    z, c = 0j, complex(x[0], x[-1])
    for turn in itertools.count():
        z = z * z + c
        if abs(z) > 2 or turn == 6:
            return np.array([turn, z.real])


OF_VECTORS = [collapsed, escape_time]
OF_VECTORS += [first_peak, search_with_else, best_so_far, last_index, builtins_on_elements, insertion_sort]
OF_VECTORS += [swapped_rows, shrinking, runs, with_a_stack, counted_while, raising]
QUICK = (recurrence, first_peak)


def marked(functions):
    return [pytest.param(function, marks=() if function in QUICK else sweep) for function in functions]


@pytest.mark.parametrize("function", marked(OF_MATRICES))
def test_matrices(function):
    cases = [floats(*shape) for shape in [(20, 19), (3, 2), (1, 1), (0, 4)]]
    agrees(function, *cases)


@pytest.mark.parametrize("function", marked(OF_VECTORS))
def test_vectors(function):
    cases = [floats(size) for size in (40, 23, 5, 2, 1, 0)]
    agrees(function, *cases, np.float32([200, 1]), np.float32([1, -60]), np.float32([7, 1]))


def test_a_python_number_keeps_its_rules_until_it_is_replaced():
    def below_the_largest(x):
        largest = 0
        for value in x:
            largest = max(largest, value)
        return np.int64(largest - 1), np.int64(largest + 255)

    agrees(below_the_largest, np.uint8([3, 9]), np.uint8([0, 0]), np.uint8([]))


def test_an_error_shows_its_values_and_its_line():
    session = session_of(raising, floats(3) / 9, shapes="dynamic")
    with pytest.raises(Exception, match=r"ValueError: item 2 is too small \(.*test_control_flow.py:\d+ in raising"):
        run_on(session, np.float32([0, 0, -60]))


def test_a_body_in_a_notebook_may_assert():
    body = generated.in_a_cell("def body(x):\n    assert x.sum() > 0, 'too low'\n    return x\n")
    agrees(body, np.float32([1, 2]), np.float32([-3, 2]))


def test_a_long_fixed_loop_stays_a_loop_and_a_short_one_does_not():
    assert "= loop(" in program_of(recurrence, floats(1000, 4), is_open=False)
    assert "= loop(" not in program_of(recurrence, floats(4, 4), is_open=False)


def test_a_short_loop_of_many_reductions_stays_a_loop():
    def balanced(x):
        for _ in range(16):
            x = x / x.sum(0)
            x = x / x.sum(1, keepdims=True)
        return x

    assert "= loop(" in program_of(balanced, floats(9, 9))


def test_short_loops_that_write_a_grid_of_pixels_stay_a_loop():
    def pooled(x):
        y = np.empty((len(x), 8, 8), x.dtype)
        for i in range(8):
            for j in range(8):
                y[:, i, j] = x[:, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2].max((1, 2))
        return y

    x = floats(3, 16, 16)
    assert "= loop(" in program_of(pooled, x, is_open=False)
    np.testing.assert_array_equal(run_on(session_of(pooled, x), x)[0], pooled(x))


def test_a_fixed_loop_that_cannot_stay_one_is_unrolled():
    weights = {f"w{i}": i / 7 for i in range(20)}

    def weighted(x):
        total = x * 0
        for i in range(20):
            total += weights[f"w{i}"] * x
        return total

    agrees(weighted, floats(9))


@sweep
def test_python_computes_the_large_integers_of_a_fixed_loop():
    def series(x):
        y, factorial = np.ones(x.shape), 1
        for k in range(1, 24):
            factorial *= k
            y += x * (1 / factorial)
        for k in range(18):
            y += x * 2**-k
        return y

    agrees(series, floats(9).astype(np.float64))


def test_a_loop_over_an_open_size_that_cannot_stay_one_compiles_for_each_size():
    def numbered(x):
        return np.array([{0: 5}.get(i, i) for i in range(len(x))]) * x

    compare(session_of(numbered, floats(3), shapes="dynamic"), numbered, [(floats(3),), (floats(5),)], 1)


def test_unpacking_checks_the_length_of_an_open_axis():
    def area(boxes):
        left, right = boxes.T
        return right - left

    agrees(area, floats(9, 2), floats(9, 3))


def test_a_helper_appends_to_the_list_that_it_is_given():
    def add(parts, x):
        parts.append(x)

    def doubled(x):
        parts = [x]
        add(parts, x)
        return np.concatenate(parts)

    agrees(doubled, floats(9))


def run_lengths(x):
    counts = []
    for i in range(len(x)):
        if i and x[i] * x[i - 1] > 0:
            counts[-1] += 1
        else:
            counts.append(1)
    return np.array(counts, np.int64)


def extended(x):
    kept, signs = [], []
    for i in range(len(x)):
        kept.extend(x[:i][x[:i] > x[i]])
        signs.insert(i // 2, int(x[i] > 0))
        if x[i] > 1:
            signs.clear()
    both = [7] + signs + signs.copy()  # noqa: RUF005
    return np.array(kept, np.float32), np.array(both), np.array(signs, np.int64)


def replaced_rows(x):
    rows = []
    for i in range(len(x)):
        rows.extend(np.stack([x, -x]))
        rows[i] = rows[-1] * x[i]
    return np.stack(rows)


def rows_with_zeros(x):
    rows = [(0, 1, np.float64(2))]
    for value in x.astype(np.float64):
        rows.append((value, 0, -value))
        rows.append((0, x[0], value))
    return np.array(rows)


@pytest.mark.parametrize(
    "function", [run_lengths, rows_with_zeros, *(pytest.param(f, marks=sweep) for f in (extended, replaced_rows))]
)
def test_other_changes_to_a_list_that_grows(function):
    agrees(function, *map(floats, (9, 0, 1, 40)))


def test_a_scalar_must_fit_the_signed_integers_that_it_is_stored_in():
    def stored(x, k):
        y, wrapped = np.zeros((3, len(x)), np.int8), np.zeros(len(x), np.uint8)
        for i in range(len(x)):
            y[0, i], y[1, i], y[2, i], wrapped[i] = x[i], k[i], max(-1, x[i]), k[i]
        return y, wrapped

    cases = [(np.float32([x]), np.int64([k])) for x, k in ((-128.5, -128), (127.9, 127), (128, 0), (0, -129))]
    agrees(stored, *cases, (np.float32([np.inf]), np.int64([0])))


def test_the_largest_of_an_array_that_a_loop_carries():
    def greedy(x):
        x, found = x.copy(), []
        for _ in range(len(x)):
            i, j = np.unravel_index(x.argmax(), x.shape)
            found.append((i, j))
            x[i] = x[:, j] = -np.inf
        return np.array(found)

    agrees(greedy, floats(9, 40).round(), floats(1, 1), np.where(floats(9, 40) > 2, np.float32("nan"), 0), floats(2, 0))


TOTALS = {"sum": 0}


class Counter:
    count = 0

    def step(self):
        self.count += 1


def into_a_dictionary(x):
    seen = {"count": 0}
    while x.sum() > 1:
        x, seen["count"] = x / 2, seen["count"] + 1
    return x * seen["count"]


def into_a_global(x):
    if x[0] > 0:
        TOTALS["sum"] = 1
    return x


def into_an_attribute(x):
    counter = Counter()
    if x[0] > 0:
        counter.step()
    return x * counter.count


def from_an_iterator(x):
    gains = iter([2, 3])
    if x[0] > 0:
        x = x * next(gains)
    return x * next(gains)


def through_a_chosen_array(x):
    one, other = x + 1, x + 2
    chosen = one if x[0] > 0 else other
    chosen[0] = 0
    return one


def after_it_was_appended(x):
    h, states = x * 1, []
    while len(states) < 2 or h.sum() > 100:
        states.append(h)
        h -= 1
    return np.stack(states)


def one_row_for_all(x):
    rows, row = [], [0, 0]
    while len(rows) < 2 or x.sum() > 100:
        row[0], x = x[0], x / 2
        rows.append(row)
    return np.array(rows, np.float32)[0]


def longer_after_it_was_appended(x):
    rows = []
    if x[0] > 0:
        rows.append((row := [x[0]],))
        row.append(x[1])
    return np.array(rows).ravel()


def changed_after_the_branch(x):
    rows, row = [], [x[1]]
    if x[0] > 0:
        row = [x[0]]
        rows.append(row)
    row[0] = x[2]
    return np.array(rows).ravel()


def list_plus_array(x):
    items = [x[1]]
    if x[0] > 0:
        items.append(x[0])
    items += x[:1]
    return np.array(items)


def matched(x):
    positive = x if x[0] > 0 else None
    match positive:
        case None:
            return -x
    return x


def caught(x):
    try:
        if x[0] > 0:
            raise KeyError
    except KeyError:
        return -x
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (into_a_dictionary, "a change to a dict"),
        (into_a_global, "a change to a dict"),
        (into_an_attribute, "a change to a Counter"),
        (from_an_iterator, "an iterator from outside"),
        (through_a_chosen_array, "may be another array too"),
        (after_it_was_appended, "may be another array too"),
        (one_row_for_all, "after it was appended"),
        (longer_after_it_was_appended, "after it was appended"),
        (changed_after_the_branch, "after it was appended"),
        (list_plus_array, "this use of a list"),
        (matched, "may make None"),
        (caught, "catching an error"),
    ],
)
def test_what_cannot_be_carried_is_refused(function, reason):
    x = floats(9)
    with pytest.raises(Exception, match=rf"(?s)(?=.*{reason}).*test_control_flow.py:\d+( in {function.__name__}|\))"):
        session_of(function, x, results=(x,), shapes="dynamic")


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=sweep) for seed in range(600 if IS_SOAK else 2)])
def test_random_bodies(seed):
    source, body = generated.generate(seed)
    cases = list(generated.inputs_for(seed))
    print(source)
    operator = operator_for(body, cases[0], generated.TYPES)
    try:
        operator.explain(*(TensorSpec(x.dtype, ["n", "k"][: x.ndim]) for x in cases[0]))
    except (TypeError, ValueError) as error:
        if re.search("may be another array too|may be an input|depends on sizes that are open", str(error)):
            pytest.skip(f"it writes to an array that may have another name: {error}")
        raise
    compare(session_of(body, *cases[0], results=generated.TYPES, shapes="dynamic"), body, cases, 0, "Error")
