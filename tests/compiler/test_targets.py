"""Processors that this one cannot stand in for."""

import dataclasses

import numpy as np
import pytest

from ort_lite import ops
from ort_lite._compiler.machine import loader
from ort_lite._compiler.maths import polynomials
from ort_lite._compiler.vectors import target
from ort_lite.testing import check_op
from support import f32, normal

pytestmark = pytest.mark.slow
EXAMPLES = [
    (ops.log_softmax, [normal(5, 9, 37)], {"axis": 1}),
    (ops.log_softmax, [normal(70, 500)], {}),
    (ops.gather, [normal(5, 40), np.arange(33), np.array(1)], {}),
    (ops.unstack, [normal(70, 3)], {"axis": 1}),
    (ops.pow_fusion, [abs(normal(5, 37)), normal(37)], {}),
    (
        ops.roi_pooling,
        [normal(1, 140, 6, 7), f32([[0, 1, 1, 4, 5]])],
        {"pooled_h": 3, "pooled_w": 4, "box_order": "xyxy", "layout": "NCHW"},
    ),
]
ONE_EACH = pytest.mark.parametrize(
    ("operator", "inputs", "attributes"), EXAMPLES[1:], ids=lambda value: getattr(value, "__name__", "")
)


def test_every_operator_has_an_example():
    assert {operator.__name__ for operator, *_ in EXAMPLES} == set(ops.__all__)


@ONE_EACH
def test_the_kernels_can_be_cached(operator, inputs, attributes):
    kernel = operator._specialize([x.dtype for x in inputs], operator.schema.complete_attributes(attributes))
    assert loader.key_of(kernel, target.native_target()).startswith("kernel_")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"), EXAMPLES, ids=lambda value: getattr(value, "__name__", "")
)
def test_the_kernels_are_right_at_the_width_of_avx512(monkeypatch, operator, inputs, attributes):
    """LLVM splits such vectors for this processor, so the same loops and tails run here."""
    wide = dataclasses.replace(target.native_target(), vector_bytes=64)
    monkeypatch.setattr(loader, "session_target", lambda: wide)
    monkeypatch.setattr(
        polynomials, "scheduling_barrier", lambda x: x
    )  # it names registers, which are not that wide here
    monkeypatch.setattr(operator.schema.__class__, "type_combinations", lambda schema: iter(()))
    check_op(operator, *inputs, threads=[2], **attributes)
