"""Programs with barriers: updates in place, memory that turns share, hoisting, and turns and tiles for the threads."""

import itertools

import numpy as np
import pytest
from compiling import assert_like_numpy, check, operator_for, run_on, session_of, with_numpy

from ort_lite import TensorSpec

_random = np.random.default_rng(0)


def normal(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def statements_of(function, *inputs):
    specs = [TensorSpec(x.dtype, [None] * x.ndim) for x in inputs]
    return operator_for(function, inputs).explain(*specs).partition("\nStatements\n")[2]


def inside_loops(statements):
    """The first loop's own line, and those of its body."""
    first, *others = statements.partition("  for turn")[2].splitlines()
    return "\n".join([first, *itertools.takewhile(lambda line: line.startswith("    "), others)])


def reversed_by_swaps(x):
    y = x.copy()
    for i in range(len(y) // 2):
        y[i], y[-1 - i] = y[-1 - i], y[i]
    return y


def rows_swapped(x):
    y = x.copy()
    for i in range(1, len(y)):
        row = y[i].copy()
        y[i] = y[i - 1]
        y[i - 1] = row + 1
    return y


def shifted_over_itself(x):
    y = x.copy()
    for i in range(len(y)):
        y[i, 1:] = y[i, :-1] + y[i, 1:]
        y[i] = y[i, ::-1]
        y[i] -= y[i].max()
    return y


def old_copy_read_later(x):
    y, total = x.copy(), x[0] * 0
    for i in range(len(y)):
        old = y.copy()
        y[i] = total
        if i + 2 < len(y):
            total += old[i + 2] + old[i]
    return y, total


def start_is_kept(x):
    start = np.tanh(x)
    y = start.copy()
    for i in range(1, len(y)):
        y[i] = y[i - 1] + start[i - 1]
    return y, start


def arrays_rotate(x):
    a, b, c = x[0], x[1], x[2]
    for row in x:
        a, b, c = b, c, np.tanh(a + row[::-1]) * b.sum()
    return a, b, c


def one_array_twice(x):
    a, b = x[0], x[1]
    for row in x:
        a = np.maximum(a, b) * 0.5 + row
        b = a.copy()
    return a, b


def arms_pick_other_arrays(x):
    a, b = x[0].copy(), x[1].copy()
    for row in x:
        if row[0] > 0:
            a[1:] = b[:-1]
        else:
            a, b = b + 1, a * 0.5
    return a, b


def grows_from_itself(x):
    kept = x[:1]
    for row in x:
        if row[0] > 0:
            kept = np.concatenate([kept, kept[-1:] + row, kept[:1]])
        elif len(kept) > 1:
            kept = kept[:-1]
    return kept


def scatters_its_own_values(x):
    y = x[0].copy()
    for row in x:
        places = (np.abs(row) * 7).astype(np.int64) % len(y)
        np.maximum.at(y, places, y[::-1] - 1)
        y[places[:3]] = y[:3]
    return y


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (reversed_by_swaps, (31,)),
        (shifted_over_itself, (12, 37)),
        (old_copy_read_later, (19,)),
        (arrays_rotate, (12, 21)),
        pytest.param(grows_from_itself, (40, 11), marks=pytest.mark.sweep),
        pytest.param(rows_swapped, (12, 37), marks=pytest.mark.sweep),
        pytest.param(start_is_kept, (12, 37), marks=pytest.mark.sweep),
        pytest.param(one_array_twice, (12, 21), marks=pytest.mark.sweep),
        pytest.param(arms_pick_other_arrays, (12, 21), marks=pytest.mark.sweep),
        pytest.param(scatters_its_own_values, (12, 21), marks=pytest.mark.sweep),
    ],
)
def test_an_array_is_overwritten_only_once_nothing_reads_it(function, shape):
    check(function, normal(*shape), shapes=["dynamic"], tolerance=20)


def test_swaps_copy_no_array():
    assert "allocate" not in inside_loops(statements_of(reversed_by_swaps, normal(31)))


def test_rows_are_appended_in_place():
    def positive_rows(x):
        kept = x[:0]
        for row in x:
            if row[0] > 0:
                kept = np.concatenate([kept, row[None]])
        return kept

    loop = inside_loops(statements_of(positive_rows, normal(30, 11)))
    assert "grow" in loop
    assert "allocate" not in loop


def test_hoisted_work_does_not_run_in_a_loop_of_no_turns():
    def weighted(x, w):
        total = np.float32(0)
        for value in x:
            total = total * w[3] + value * np.exp(w).sum()
        return total

    assert "once, before the loop" in statements_of(weighted, normal(9), normal(9))
    session = session_of(weighted, normal(9), normal(9), shapes="dynamic")
    assert run_on(session, normal(0), normal(0))[0] == 0
    with pytest.raises(Exception, match="IndexError: index 3 is out of bounds for axis 0 with size 2"):
        run_on(session, normal(1), normal(2))


@pytest.mark.sweep
def test_a_hoisted_read_waits_for_the_check_of_an_empty_axis():
    def sum_of_one(x, at, table):
        total = np.float32(0)
        for value in x:
            total += value * table[at[0]]
        return total

    session = session_of(sum_of_one, normal(9), np.array([2]), normal(9), shapes="dynamic")
    with pytest.raises(Exception, match="IndexError: axis 0 is empty"):
        run_on(session, normal(9), np.array([0]), normal(0))


def state_space_scan(x, decay, mix):
    state, y = np.zeros((len(x), *decay.shape), np.float32), np.empty_like(x)
    for t in range(x.shape[1]):
        state = state * np.exp(-np.abs(decay * x[:, t, :, None])) + x[:, t, :, None]
        y[:, t] = (state * mix[:, t, None, :]).sum(-1)
    return y, state


def filtered(x):
    y, last = np.empty_like(x), x[:, 0]
    for t in range(x.shape[1]):
        last = y[:, t] = last * 0.5 + x[:, t]
    return y, last


def shifted_products(x):
    y = np.zeros((len(x), x.shape[3], *x.shape[2:]), np.float32)
    for shift in range(x.shape[3]):
        y[:, shift, :, shift:] = (x[..., shift:] * x[..., : x.shape[3] - shift]).sum(1)
    return y


def running_sums(x):
    y = x.copy()
    for channel in range(len(y)):
        for n in range(1, y.shape[1]):
            y[channel, n] += y[channel, n - 1] * 0.5
    return y


@pytest.mark.parametrize(
    ("function", "shapes", "others"),
    [
        (filtered, [(9, 20, 300)], [(0, 4, 70)]),
        pytest.param(
            state_space_scan,
            [(3, 20, 150), (150, 13), (3, 20, 13)],
            [(0, 4, 70), (70, 9), (0, 4, 9)],
            marks=pytest.mark.sweep,
        ),
        pytest.param(shifted_products, [(2, 9, 11, 40)], [(1, 3, 0, 2)], marks=pytest.mark.sweep),
        (running_sums, [(50, 3000)], [(1, 0)]),
    ],
)
def test_threads_share_what_is_independent(function, shapes, others):
    inputs = [normal(*shape) for shape in shapes]
    assert "threaded" in inside_loops(statements_of(function, *inputs)).splitlines()[0]
    one, several = (session_of(function, *inputs, shapes="dynamic", threads=threads) for threads in (1, 3))
    assert_like_numpy(run_on(one, *inputs), with_numpy(function, *inputs), tolerance=10)
    assert_like_numpy(run_on(several, *inputs), run_on(one, *inputs), tolerance=0)
    empty = [normal(*shape) for shape in others]
    assert_like_numpy(run_on(several, *empty), with_numpy(function, *empty))


def mixes_neighbours(x):
    y = x.copy()
    for t in range(1, len(y)):
        y[t] = np.roll(y[t - 1], 1) + y[t]
    return y


def overlapping_rows(x):
    y = x.copy()
    for i in range(len(y) - 1):
        y[i : i + 2] += y[i].max()
    return y


def transposed_state(x):
    state = x[:, : len(x)]
    for t in range(len(x)):
        state = state.T * 0.5 + x[t, : len(x)]
    return state


@pytest.mark.parametrize(
    "function",
    [overlapping_rows, *(pytest.param(x, marks=pytest.mark.sweep) for x in (mixes_neighbours, transposed_state))],
)
def test_turns_and_axes_that_depend_on_each_other_keep_their_order(function):
    x = normal(70, 2500)
    assert "threaded" not in inside_loops(statements_of(function, x)).splitlines()[0]
    session = session_of(function, x, shapes="dynamic", threads=3)
    assert_like_numpy(run_on(session, x), with_numpy(function, x), tolerance=10)


@pytest.mark.sweep
def test_the_earliest_turns_error_is_reported_on_any_count_of_threads():
    def looked_up(table, places):
        y = np.zeros(places.shape, np.float32)
        for i in range(len(places)):
            for j in range(places.shape[1]):
                y[i, j] = table[places[i, j]]
        return y

    table, places = normal(10), np.zeros((64, 4000), np.int64)
    session = session_of(looked_up, table, places, shapes="dynamic", threads=3)
    places[20, -1], places[21:, 0] = 77, 99
    with pytest.raises(Exception, match="IndexError: index 77 is out of bounds"):
        run_on(session, table, places)
