import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from support import assert_same, f32, normal


def check(run, x, axis, **attributes):
    results = run("Unstack", x, axis=axis, outputs=x.shape[axis], **attributes)
    assert {result.shape for result in results} == {tuple(np.delete(x.shape, axis))}
    assert_same(np.stack(results, axis), x)


def test_an_axis_of_length_one_gives_one_output(run):
    (result,) = run("Unstack", f32([[1, 2]]), outputs=1)
    assert_same(result, f32([1, 2]))


def test_refusals(run):
    x = normal(3, 2)
    run.refuses("the node has 2 outputs, but must have the axis length, 3", "Unstack", x, outputs=2, at_load=True)
    run.refuses("num is 2, but must be the axis length, 3", "Unstack", x, outputs=2, num=2, at_load=True)
    run.refuses("(has 2 outputs|outputs, but)", "Unstack", x, outputs=2, num=3, at_load=True)
    run.refuses("axis -3 is out of range for rank 2", "Unstack", x, outputs=3, axis=-3, at_load=True)
    run.refuses("must have rank 1 or more", "Unstack", f32(1), outputs=1, at_load=True)
    run.refuses("must have the axis length, 0", "Unstack", x[:0], outputs=1, at_load=True)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.float16, np.int16, np.float32, np.int64, object])
@pytest.mark.parametrize("planes", [2, 3, 4, 5])
def test_every_type_and_tail(run, dtype, planes):
    for rows in (0, 1, 15, 64, 65, 131):
        numbers = np.random.default_rng(rows).integers(0, 2 if dtype is np.bool_ else 250, (rows, planes))
        check(run, numbers.astype(str if dtype is object else dtype).astype(dtype), 1)


@given(array_shapes(max_dims=4, max_side=7), st.data())
def test_stacking_the_outputs_gives_the_input(run, shape, draws):
    axis = draws.draw(st.integers(-len(shape), len(shape) - 1))
    check(run, normal(*shape), axis, **draws.draw(st.sampled_from([{}, {"num": shape[axis]}])))


@pytest.mark.parametrize("shape", [(50_001, 3), (20_001, 7), (301, 3, 101), (1, 2, 70_001), (3, 1, 40_000), (9, 300)])
def test_work_that_threads_share(run, shape):
    check(run, normal(*shape), 1)
