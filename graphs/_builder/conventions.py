"""What the builder does for a built-in operator beyond what its schema says."""

from collections.abc import Mapping
from typing import Any

from ort_lite._custom_ops.operator import AnyOperator

# Attributes whose default suits only some callers, with the choices to offer.
_MUST_BE_NAMED: dict[str, dict[str, str]] = {
    "ai.ortlite::ROIPooling": {"box_order": "'xyxy' for ONNX and torchvision, or 'yxyx' for MindSpore Lite"},
}
# The runtime's inference cannot count a node's outputs, so this attribute repeats the count.
_COUNTS_OUTPUTS = {"ai.ortlite::Unstack": "num"}


def check_named(operator: AnyOperator, attributes: Mapping[str, Any]) -> None:
    for name, choices in _MUST_BE_NAMED.get(operator.schema.title, {}).items():
        if name not in attributes:
            raise TypeError(f"name {name}: {choices}")


def implied_attributes(operator: AnyOperator, output_count: int) -> dict[str, Any]:
    name = _COUNTS_OUTPUTS.get(operator.schema.title)
    return {name: output_count} if name else {}
