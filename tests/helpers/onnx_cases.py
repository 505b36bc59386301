"""ONNX's own node cases. Collecting them takes seconds, so the tests that use them share a process."""

import functools
import warnings

import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

MARKS = [pytest.mark.sweep, pytest.mark.xdist_group("node cases")]


@functools.cache
def onnx_cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases()


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
