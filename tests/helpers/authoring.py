"""Shorthands for tests that define operators of their own."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

import ort_lite
from support import node_model, quiet_options

F32, I64 = NDArray[np.float32], NDArray[np.int64]
Float = TypeVar("Float", np.float16, np.float32, np.float64)


def session_for(operator, *inputs, outputs=1, shapes="dynamic", attributes=None, threads=1, **keywords):
    model, feeds = node_model(operator.schema.title, inputs, outputs, shapes, **(attributes or {}))
    return ort_lite.InferenceSession(model, quiet_options(threads), **keywords), feeds


def run(operator, *inputs, outputs=None, **keywords):
    session, feeds = session_for(operator, *inputs, outputs=outputs or 1, **keywords)
    results = session.run(None, feeds)
    return results if outputs else results[0]


def unary(body, **keywords):
    """An operator on float32 whose body is any function."""

    @ort_lite.onnx_op("test::Unary", **keywords)
    def operator(x: F32) -> F32:
        return body(x)

    return operator
