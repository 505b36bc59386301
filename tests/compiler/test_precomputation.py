"""Which steps leave a program because they depend on weights alone."""

import numpy as np
import pytest

from ort_lite._compiler.program import precomputation, steps, unpacking
from ort_lite._compiler.program.constant_folding import array_of
from ort_lite._compiler.program.substitution import Substitution
from ort_lite._compiler.tracing import bodies
from support import assert_same, f32, normal


def traced(function, *inputs):
    operands = tuple(bodies.Operand(f"x{at}", x.dtype, x.shape) for at, x in enumerate(inputs))
    (program,) = bodies.programs(bodies.Body(lambda arrays: [function(*arrays).step], operands), "usual")
    return program


def result_of(step, inputs):
    found = (found for found in steps.in_order([step]) if isinstance(found, steps.Input))
    return array_of(Substitution({x: steps.constant(inputs[x.position]) for x in found})(step))


@pytest.mark.parametrize(
    ("function", "weights", "precomputed"),
    [
        (lambda x, w: x * (1 / w), [normal(6)], [(6,)]),
        (lambda x, v, w: x * (v / np.sqrt(w * w + 1)) + v, [normal(6), normal(6, seed=1)], [(6,)]),
        (lambda x, w: x + w.T, [normal(6, 4)], [(4, 6)]),
        (lambda x, w: x + np.exp(w).sum(), [normal(9)], [(1,)]),
        (lambda x, w: x * np.broadcast_to(-w, (4, 6)), [normal(6)], [(6,)]),
        (lambda x, v, w: x + v[:, None] * w, [normal(4), normal(6)], []),
        (lambda x, w: x * (w.astype(np.float32) * 2), [normal(4, 6, dtype=np.float16)], []),
        (lambda x, w: x * w[2:8], [normal(9)], []),
    ],
    ids=["reciprocal", "scale", "transposed", "sum", "broadcast", "outer product", "widened", "slice"],
)
def test_what_makes_no_more_data_is_precomputed(function, weights, precomputed):
    inputs = [normal(4, 6), *weights]
    program = traced(function, *inputs)
    operands = precomputation.operands_of(program, range(1, len(inputs)))
    wanted = [operand for operand in operands if isinstance(operand, steps.Step)]
    assert [step.shape for step in wanted] == precomputed
    values = dict(precomputation.values_of(wanted, inputs.__getitem__))
    given = [inputs[operand] if isinstance(operand, int) else values[operand] for operand in operands]
    assert_same(result_of(precomputation.taking(program, operands).outputs[0], given), function(*inputs))


def padded(w):
    return np.concatenate([np.zeros((2, 1, 5), np.float32), w[:, ::-1], w[:, :1] * 2], axis=1).reshape(2, 3, 2, 5).T


@pytest.mark.parametrize(
    ("pack", "is_undone"),
    [
        (padded, True),
        (lambda w: np.concatenate([w[:, 1::2].ravel(), w[:, ::2].T.ravel()]), True),
        (lambda w: np.take(w, [4, 0, 0, 2, 1, 3], axis=2), True),
        (lambda w: np.take(w, [4, 0, 0, 2, 1], axis=2), False),
        (lambda w: w.astype(np.float16).T, False),
        (lambda w: w.T * 2, False),
    ],
)
def test_a_weight_can_be_unpacked_if_its_elements_have_only_moved(pack, is_undone):
    (step,) = traced(pack, w := normal(2, 4, 5)).outputs
    found = unpacking.inputs_from({step: steps.constant(pack(w))})
    assert list(found) == ([0] if is_undone else [])
    if is_undone:
        assert_same(array_of(found[0]), w)


def test_only_subnormal_numbers_become_zero():
    given = np.tile(f32([1e-39, -1e-45, 1.2e-38, -3, np.nan, np.inf, 0]), 20_000)
    wanted = np.tile(f32([0, 0, 1.2e-38, -3, np.nan, np.inf, 0]), 20_000)
    assert_same(precomputation.without_subnormals(given), wanted)
