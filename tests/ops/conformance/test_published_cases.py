"""ONNX's node cases, and MindSpore Lite's unit-test vectors."""

import json
import re
import warnings

import numpy as np
import pytest
from onnx import helper
from onnx.backend.test.case import node as node_cases

from support import DOMAIN, node_model, outside_file


@pytest.fixture(scope="session")
def onnx_cases():
    import importlib

    with warnings.catch_warnings(action="ignore"):
        for module in ("gather", "pow", "logsoftmax"):  # collecting every operator's cases takes far longer
            importlib.import_module(f"{node_cases.__name__}.{module}")
    moved = [case for case in node_cases._NodeTestCases if re.match("test_(gather_(?!el)|pow|logsoftmax)", case.name)]
    return [case for case in moved if len(case.model.graph.node) == 1]


def test_onnx_node_cases(run, onnx_cases):
    assert len(onnx_cases) >= 36
    for case in onnx_cases:
        (node,), ((inputs, (expected,)),) = case.model.graph.node, case.data_sets
        attributes = {found.name: helper.get_attribute_value(found) for found in node.attribute}
        if node.op_type == "Gather":
            inputs = [*inputs, np.array(attributes.pop("axis", 0))]
        if run.has(*(np.asarray(x).dtype for x in inputs)):
            found = run({"Pow": "PowFusion"}.get(node.op_type, node.op_type), *inputs, **attributes)
            np.testing.assert_allclose(found, expected, case.rtol, case.atol, strict=True, err_msg=case.name)


def test_mindspore_vectors(run):
    cases = json.loads(outside_file("ORT_LITE_MINDSPORE_VECTORS", "MindSpore Lite's test vectors").read_text())
    assert len(cases) >= 27
    for case in cases:
        inputs, expected = (
            [np.reshape(np.array(x.get("data") or np.zeros(x["shape"]), x["dtype"]), x["shape"]) for x in case[side]]
            for side in ("inputs", "outputs")
        )
        attributes = dict(case["attrs"])
        if case["op"] == "Gather" and (axis := attributes.pop("axis")):
            inputs.append(np.array(axis, np.int32))
        for found, wanted in zip(run(case["op"], *inputs, outputs=len(expected), **attributes), expected, strict=True):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), case["name"]
            if case["kind"] == "numeric":
                np.testing.assert_allclose(found, wanted, 0, case["atol"], err_msg=case["name"])
        if case["kind"] == "shape" and run.path in ("compiled", "numpy"):
            model, _ = node_model(f"{DOMAIN}::{case['op']}", inputs, shapes="static", **attributes)
            assert run.open(model).get_outputs()[0].shape == list(expected[0].shape), case["name"]
