"""ONNX's own node cases. Collecting them takes seconds, so the tests that use them share a process."""

import functools
import warnings

import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

MARKS = [pytest.mark.sweep, pytest.mark.xdist_group("node cases")]
# It also divides by the part of the last window that lies beyond the padding. The runtime and PyTorch do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@functools.cache
def onnx_cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases()


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
