"""Checks a model that the stock runtime refuses in each of the three places that repair it."""

import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

from ort_lite import InferenceSession, LoadError, graphs
from support import declared, model_of, stock

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def opset_of(model):
    return next(found.version for found in model.opset_import if not found.domain)


def parsed(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {text}')


def served(model, **keywords):
    with warnings.catch_warnings(record=True, action="always") as caught:
        session = InferenceSession(model, **keywords)
    assert len(caught) == 1, [str(warning.message) for warning in caught]
    return session


def one_node(op_type, inputs, opset, constants=(), outputs=1, **attributes):
    """A model and its feeds. ``constants`` are further inputs. The feeds have float32 for bfloat16, which it casts."""
    feeds, nodes, names = {}, [], []
    for position, x in enumerate(inputs):
        names.append(name := f"x{position}")
        feeds[name] = x.astype(np.float32) if x.dtype == BFLOAT16 else x
        if x.dtype == BFLOAT16:
            nodes.append(helper.make_node("Cast", [name], [f"{name}_narrow"], to=onnx.TensorProto.BFLOAT16))
            names[-1] = f"{name}_narrow"
    weights = {f"c{position}": x for position, x in enumerate(constants) if x is not None}
    names += ["" if x is None else f"c{position}" for position, x in enumerate(constants)]
    results = [f"y{position}" for position in range(outputs)]
    nodes.append(helper.make_node(op_type, names, results, "the_node", **attributes))
    if inputs and inputs[0].dtype == BFLOAT16:
        nodes.append(helper.make_node("Cast", ["y0"], ["wide"], to=onnx.TensorProto.FLOAT))
        results[0] = "wide"
    return model_of(nodes, feeds, [*map(declared, results)], weights, opset=opset), feeds


def assert_close(found, expected, tolerance=0):
    assert len(found) == len(expected)
    for result, wanted in zip(found, map(np.asarray, expected), strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(result, wanted, strict=True)


def check_repair(model, feeds, *expected, tolerance=0, on_stock=True):
    """Returns the session and the rewrite. Without ``on_stock``, the repaired file must say that it needs ort-lite."""
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        stock(model)
    with pytest.raises(LoadError, match="fallback=True"):
        InferenceSession(model, fallback=False)
    problems = graphs.inspect(model).problems
    assert {problem.path for problem in problems} == {"repaired"}, problems
    session = served(model, kernels="compiled")
    assert_close(session.run(None, feeds), expected, tolerance)
    listed = [(found.name, found.op_type, found.path) for found in session.custom_nodes()]
    assert listed == [(found.name, found.op_type, found.path) for found in problems if found.op_type]
    rewrite = graphs.repair(model)
    if on_stock:
        assert rewrite.changed and not rewrite.left
        assert_close(stock(rewrite.model).run(None, feeds), expected, tolerance)
    else:
        assert rewrite.left and all("it needs ort-lite" in decision.note for decision in rewrite.left)
        assert_close(served(rewrite.model).run(None, feeds), expected, tolerance)
    return session, rewrite
