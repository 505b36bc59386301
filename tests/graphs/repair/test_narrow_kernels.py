"""A large node of a narrow type, which a session repairs with a compiled kernel and a file with casts."""

import numpy as np
import pytest
from repairing import BFLOAT16, assert_close, check_repair, one_node, served

from ort_lite import graphs
from ort_lite.graphs._repair.compiled import BOUND_BY_MEMORY
from support import normal, stock

EVERY = np.arange(1 << 16, dtype=np.uint16).view(BFLOAT16)


def is_on_a_compiled_kernel(model):
    return ["on a compiled kernel" in found.remedy for found in graphs.inspect(model).problems] == [True]


@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
def test_every_bfloat16_is_rounded_to_the_nearest(kernels):
    """Half as much again is a tie for half of them, and overflows for the largest."""
    factors = np.array([[1.5], [1.0078125], [-0.3]], BFLOAT16)
    model, feeds = one_node("Mul", [EVERY], 21, [factors])
    assert is_on_a_compiled_kernel(model)
    with np.errstate(all="ignore"):
        expected = (EVERY.astype("f") * factors.astype("f")).astype(BFLOAT16).astype("f")
    assert_close(served(model, kernels=kernels).run(None, feeds), [expected])


def test_a_large_sum_and_a_large_minimum():
    model, feeds = one_node("ReduceSum", [np.ones((8, 2048), BFLOAT16)], 21, [np.array([1])])
    assert is_on_a_compiled_kernel(model)
    check_repair(model, feeds, np.full((8, 1), 2048, "f"))
    whole = EVERY.view(np.int16)
    model, feeds = one_node("Min", [whole, whole[::-1].copy()], 21)
    assert is_on_a_compiled_kernel(model)
    check_repair(model, feeds, np.minimum(whole, whole[::-1]))


def test_a_small_node_is_not_compiled():
    assert not is_on_a_compiled_kernel(one_node("Neg", [EVERY[:100]], 21)[0])


X, OTHER = (normal(2, 8, 32, 32, dtype=BFLOAT16, seed=seed) for seed in range(2))
BY_CHANNEL, BY_COLUMN = [abs(OTHER[0, :, 0, at]) for at in range(4)], OTHER[0, 0, 0]
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
WEIGHTS = {
    **dict.fromkeys(("Add", "Div", "Max", "Mean", "Min", "Mul", "PRelu", "Sub", "Sum", *COMPARISONS), (OTHER,)),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), (np.array([1, -1]),)),
    "BatchNormalization": BY_CHANNEL,
    "Clip": [np.array(-0.5, BFLOAT16)],
    "InstanceNormalization": BY_CHANNEL[:2],
    "LayerNormalization": [BY_COLUMN, BY_COLUMN],
    "RMSNormalization": [BY_COLUMN],
}


@pytest.mark.sweep
@pytest.mark.parametrize("op_type", sorted(BOUND_BY_MEMORY - {"Where"}))
def test_the_compiled_kernel_agrees_with_the_casts(op_type):
    model, feeds = one_node(op_type, [X], 23, WEIGHTS.get(op_type, ()))
    if not graphs.inspect(model).problems:
        pytest.skip("this runtime has the kernel")
    assert is_on_a_compiled_kernel(model)
    (found,), (expected,) = served(model).run(None, feeds), stock(graphs.repair(model).model).run(None, feeds)
    np.testing.assert_allclose(found, expected, 2**-7, 1e-6, strict=True)
