"""The node that ``export`` writes for an operator that torch's exporter cannot translate."""

import functools
import json
from typing import Any

from numpy.typing import NDArray

from ort_lite import TensorSpec, onnx_op
from ort_lite._base.element_types import ALL_CODES, DType, from_code
from ort_lite.pytorch import _permitted
from ort_lite.pytorch._invocation import Input, Invocation

DOMAIN, OP_TYPE = "ort_lite.pytorch", "Call"


def written(arguments: dict[str, Any]) -> str:
    """As JSON, in which a float keeps all its digits."""
    return json.dumps(arguments, default=lambda found: {"input": found.position})


@functools.lru_cache(maxsize=4096)
def _invocation(operator: str, arguments: str) -> Invocation:
    name, _, overload_name = operator.partition(".")
    overload, given = _permitted.find(name, overload_name), json.loads(arguments)
    if not isinstance(given, dict):
        raise TypeError("attribute 'arguments' must be a JSON object")
    return Invocation(overload, {word: _with_inputs(value) for word, value in given.items()})


def _with_inputs(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_inputs(item) for item in value]
    return Input(int(value["input"])) if isinstance(value, dict) else value


def _types(*inputs: TensorSpec, operator: str, arguments: str, types: tuple[int, ...]) -> list[DType]:
    _invocation(operator, arguments)  # so that a refusal comes when the model loads
    if unknown := set(types) - set(ALL_CODES):
        raise ValueError(f"attribute 'types' has {unknown.pop()}, which is no type's code")
    return [from_code(code) for code in types]


@onnx_op(f"{DOMAIN}::{OP_TYPE}", output_types=_types)
def call_torch(
    *inputs: NDArray[Any], operator: str, arguments: str, types: tuple[int, ...], draw: int = 0
) -> list[NDArray[Any]]:
    """Calls one of torch's operators.

    Args:
        operator: Such as ``"aten::searchsorted.Tensor"``.
        arguments: A JSON object with each argument by name, and ``{"input": 0}`` for the first input.
        types: ONNX's code for each output's type.
        draw: Differs between calls that may be random, so that no optimizer merges them.
    """
    return _invocation(operator, arguments)(inputs)
