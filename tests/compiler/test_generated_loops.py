"""What the scheduler and the emitter promise beyond numpy's results."""

import itertools
import runpy

import numpy as np
import pytest
from compiling import assert_like_numpy, check, operator_for, run_on, session_of, with_numpy
from hypothesis import given
from hypothesis import strategies as st

from ort_lite import TensorSpec
from ort_lite._compiler.program import sizes
from ort_lite._compiler.program.expressions import Symbol, Variable, substituted
from support import ROOT, assert_same, normal

CASES = {
    body.__name__: (body, inputs)
    for name in ("usual_bodies", "more_bodies")
    for body, inputs in runpy.run_path(ROOT / f"benchmarks/{name}.py")["CASES"].items()
}
QUICK = ("rms_norm", "group_norm_silu", "rotate_pairs", "attention", "sobel", "standardize_columns")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.sweep) for name in CASES]
)
def test_the_benchmarks_bodies_are_right_and_the_same_on_any_thread_count(name):
    body, inputs = CASES[name]
    one, three = (run_on(session_of(body, *inputs, kernels="compiled", threads=count), *inputs) for count in (1, 3))
    assert_like_numpy(one, with_numpy(body, *inputs), tolerance=5)
    assert [result.tobytes() for result in one] == [result.tobytes() for result in three]


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("name", ["pairwise_iou", "masked_softmax", "attention", "add_layer_norm", "group_norm_silu"])
def test_no_whole_intermediate_array_is_kept(name, is_open):
    body, inputs = CASES[name]
    specs = [TensorSpec(x.dtype, [None if is_open and size > 8 else size for size in x.shape]) for x in inputs]
    explained = operator_for(body, inputs).explain(*specs)
    assert "Materialized as whole arrays\n  none\n" in explained
    assert "threaded over" in explained and "vectorized" in explained


def test_a_square_of_pairs_that_no_memory_could_hold():
    x = np.arange(60_000, dtype=np.float32)
    session = session_of(
        lambda x: np.abs(x[:, None] - x).max(1), x[:9], shapes="dynamic", kernels="compiled", threads=2
    )
    assert_same(run_on(session, x)[0], np.maximum(x, x[-1] - x))


@pytest.mark.parametrize("axes", [(0, 1), 1])
def test_reductions_that_differ_only_in_axes_of_one_element(axes):
    def body(x):
        return x.max(axes, keepdims=True), (-x).max((1, 2), keepdims=True)

    check(body, normal(1, 300, 1), shapes=["static"], tolerance=0)


def test_division_by_a_scalar_is_exact():
    generator = np.random.default_rng(0)
    patterns = np.frombuffer(generator.bytes(4 * 20_000), np.float32)
    edges = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 1e-38, 2.0**-78, 3.4e38])
    x = np.concatenate([normal(20_000), normal(10_000) * np.float32(1e-23), np.sort(patterns), np.repeat(edges, 64)])
    below_powers = np.nextafter(np.float32([1, 2, 1024]), 0)
    divisors = np.concatenate([np.exp(8 * normal(100)), below_powers, patterns[:30], edges])[:, None]
    check(lambda x, divisors: x / divisors, x, divisors, shapes=["static"], tolerance=0)
    assert_same(run_on(session_of(lambda x: x / 3, x), x)[0], with_numpy(lambda x: x / 3, x)[0])
    whole = np.concatenate([np.arange(-70_000, 70_000), generator.integers(-(2**31), 2**31, 100_000)]).astype(np.int32)
    check(lambda x: [x.astype(np.float32) / d for d in (255, 3, 127.5, 32767)], whole, shapes=["static"], tolerance=0)


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (lambda x: x.sum(), [(300_001,)]),
        (lambda x: (x - x.mean(1, keepdims=True)).max((0, 2)), [(70, 3, 1001)]),
        (lambda x: x.min(0), [(30_001, 9)]),
        (lambda x: x.T * 2, [(75, 131)]),
        (lambda x, y: x @ y, [(29, 300), (300, 77)]),
        (lambda x: np.pad(x, 2)[1:-3, 3:-1] + x, [(9, 70)]),
    ],
)
def test_blocks_borders_and_remainders(body, shapes):
    check(body, *(normal(*shape) + 1 for shape in shapes), shapes=["static"])


_N, _M = Symbol("n", 1, None), Symbol("m", 1, None)
_I, _J = Variable("i", _N.size), Variable("j", 4 * _M.size)
_OPERATIONS = {
    "+": (lambda a, b: a + b, lambda a, b: a + b),
    "-": (lambda a, b: a - b, lambda a, b: a - b),
    "*": (lambda a, b: a * b, lambda a, b: a * b),
    "max": (sizes.maximum, max),
    "min": (sizes.minimum, min),
    "//": (sizes.quotient, lambda a, b: a // b),
    "%": (sizes.remainder, lambda a, b: a % b),
}
_DIVISORS = st.sampled_from([2, 3, 4, _N, _M, ("*", 4, _M), ("+", _N, 1)])
_TREES = st.recursive(
    st.sampled_from([_N, _M, _I, _J]) | st.integers(-4, 4),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "-", "*", "max", "min"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, _DIVISORS)
    ),
    max_leaves=7,
)


def worked_out(tree, numbers=None):
    """As a size, or with plain integers for the unknowns."""
    if isinstance(tree, tuple):
        return _OPERATIONS[tree[0]][numbers is not None](worked_out(tree[1], numbers), worked_out(tree[2], numbers))
    return tree if isinstance(tree, int) else tree.size if numbers is None else numbers[tree]


@given(st.lists(_TREES, min_size=10, max_size=10))
def test_simplifying_an_index_keeps_its_value_and_proofs_hold(trees):
    for tree in trees:
        size = worked_out(tree)
        for n, m in itertools.product((1, 3), (1, 2)):
            for i, j in itertools.product({0, n - 1}, (0, 1, 4 * m - 1)):
                numbers = {_N: n, _M: m, _I: i, _J: j}
                expected = worked_out(tree, numbers)
                assert substituted(size, numbers) == expected
                assert expected >= 0 or not sizes.is_nonnegative(size)


TABLE = normal(7, 20)
IN_RANGE = [
    lambda table, at: table[at.clip(0, table.shape[0] - 1)],
    lambda table, at: table[at % table.shape[0]],
    lambda table, at: table[np.where(at > 0, at & 3, 2).astype(np.uint8) * 2],
    lambda table, at: table[np.clip(at / 3, 0, table.shape[0] - 1).astype(np.int32)],
]
MAY_STRAY = [
    lambda table, at: table[at.clip(0, table.shape[0])],
    lambda table, at: table[at.clip(0, 6) + 1],
    lambda table, at: table[at % 8],
    lambda table, at: table[np.minimum(at.clip(0, 200).astype(np.int8), 6)],
    lambda table, at: table[np.minimum(at.clip(0, 100).astype(np.int8) * 2, 6)],
    lambda table, at: table[np.where(at > 0, at, 0)],
    lambda table, at: table[np.ceil(np.clip(at / 3, 0, 6.5)).astype(np.int64)],
]
INDICES = np.array([-(2**63), -9, -1, 0, 3, 7, 70, 150, 2**63 - 1])


@pytest.mark.parametrize("body", IN_RANGE)
def test_an_index_that_is_known_to_be_in_range_is_not_checked(body):
    assert "= position(" not in operator_for(body, [TABLE, INDICES]).explain(TABLE, INDICES)
    check(body, TABLE, INDICES, shapes=["static"], tolerance=0)


@pytest.mark.parametrize("body", MAY_STRAY)
def test_any_other_is(body):
    with pytest.raises(IndexError):
        body(TABLE, INDICES)
    assert "= position(" in operator_for(body, [TABLE, INDICES], [TABLE]).explain(TABLE, INDICES)
    session = session_of(body, TABLE, INDICES, results=[TABLE], shapes="dynamic", kernels="compiled")
    with pytest.raises(Exception, match=r"IndexError: index \S+ is out of bounds"):
        run_on(session, TABLE, INDICES)


def test_a_product_of_many_blocks_of_terms_and_of_none():
    left, right = (np.round(4 * normal(*shape)) for shape in [(13, 700), (700, 70)])
    session = session_of(np.matmul, left, right, shapes="dynamic", kernels="compiled")
    for terms in (700, 512, 257, 9, 0):
        assert_same(run_on(session, left[:, :terms].copy(), right[:terms])[0], left[:, :terms] @ right[:terms])
