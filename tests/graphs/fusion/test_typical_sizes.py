"""Typical sizes decide which regions are worth compiling, and nothing else."""

import numpy as np
import onnx
import pytest

from ort_lite import InferenceSession, graphs
from support import normal, stock


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')


ROWS = parsed("(float[rows, 16] x, float[other, 16] z) => (float[rows, 16] y) { a = Neg(x) b = Abs(a) y = Add(b, z) }")


@pytest.mark.parametrize("name", ["rows", "other"])
def test_a_typical_size_makes_a_region_worth_compiling_and_other_sizes_still_run(name):
    assert not graphs.optimize(ROWS, fuse=True).changed
    rewrite = graphs.optimize(ROWS, fuse=True, dims={name: np.int64(4096)})
    assert len(rewrite.changed) == 1
    session = InferenceSession(rewrite.model)
    for rows in (0, 1, 5):
        feeds = {"x": normal(rows, 16), "z": normal(rows, 16, seed=1)}
        np.testing.assert_array_equal(session.run(None, feeds), stock(ROWS).run(None, feeds))


@pytest.mark.parametrize(
    ("dims", "error", "message"),
    [
        ({"row": 4}, ValueError, "'row', which no input of the model has; they have 'rows', 'other'"),
        ({"rows": -1}, ValueError, "-1 for 'rows', but a size must be from 0 to"),
        ({"rows": 2**40}, ValueError, "must be from 0 to"),
        ({"rows": 2.5}, TypeError, "must be a whole number"),
        ({"rows": True}, TypeError, "must be a whole number"),
        ([("rows", 4)], TypeError, "must map names to sizes"),
    ],
)
def test_bad_typical_sizes_are_errors(dims, error, message):
    with pytest.raises(error, match=message):
        graphs.optimize(ROWS, fuse=True, dims=dims)
