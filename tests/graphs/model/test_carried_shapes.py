"""A Loop's body may declare the shapes of its first turn, or of the input that the exporter traced."""

import numpy as np
import onnx
import onnxruntime
import pytest

from ort_lite import InferenceSession, graphs
from support import normal

ADD_ENDS = "a = Gather(v, zero)  b = Gather(v, last)  ends = Add(a, b)"


def looping(step, first="float[2, 600]", opset=18):
    return onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": {opset}]>
        g ({first} x, int64[?] rows) => (float[] y)
        <int64 turns = {{3}}, bool go = {{1}}, int64 zero = {{0}}, int64 last = {{-1}}>
        {{ y = Loop(turns, go, x) <body = turn (int64 i, bool c, float[2, 600] v) => (bool d, float[] w)
          {{ d = Identity(c)  {step} }}> }}"""
    )


def rewritten_and_checked(rewrite, model, x):
    feeds, result = {"x": x, "rows": np.array([0, 1, 0])}, rewrite(model)
    disabled = {"GatherSliceToSplitFusion"}  # it trusts the declaration
    found = InferenceSession(result.model, kernels="numpy", disabled_optimizers=disabled).run(None, feeds)[0]
    stock = onnxruntime.InferenceSession(model.SerializeToString(), disabled_optimizers=disabled)
    np.testing.assert_allclose(found, stock.run(None, feeds)[0], 1e-5, strict=True)
    return result


@pytest.mark.parametrize(
    ("step", "first", "rows"),
    [("more = Gather(v, rows)  w = Add(more, ends)", "float[2, 600]", 2), ("w = Add(v, ends)", "float[N, 600]", 3)],
    ids=["a later turn", "the first turn"],
)
def test_a_size_may_differ_from_the_declared_one(step, first, rows):
    rewritten_and_checked(graphs.optimize, looping(f"{ADD_ENDS}  {step}", first), normal(rows, 600))


def test_the_rank_may_change():
    step = "s = LogSoftmax <axis = 1> (v)  u = Unsqueeze <axes = [-1]> (s)  w = Concat <axis = -1> (u, u)"
    rewritten_and_checked(graphs.move_to_domain, looping(step, opset=11), normal(2, 600))


def test_a_shape_that_every_turn_keeps_is_used():
    result = rewritten_and_checked(graphs.optimize, looping(f"{ADD_ENDS}  w = Add(v, ends)"), normal(2, 600))
    assert [decision.note for decision in result.changed] == ["ai.ortlite::Unstack"]
